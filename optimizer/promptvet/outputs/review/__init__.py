"""The local page on which a person approves drafts and imported cases, checks suspect labels, and labels answers."""
