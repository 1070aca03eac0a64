"""What a run works with: its gateway and workers, its budget and its forecast."""
