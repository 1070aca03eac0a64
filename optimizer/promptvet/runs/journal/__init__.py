"""The journal, which is the source of truth for every run."""
