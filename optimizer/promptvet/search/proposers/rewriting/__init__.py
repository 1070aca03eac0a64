"""New instructions, which the proposer model writes from all that the run knows."""
