"""Drafts cases with a model: a plan, batches of writing, and a blind check of each expected answer."""
