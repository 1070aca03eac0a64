"""The local page on which a person approves drafts, checks suspect labels, and labels answers."""
