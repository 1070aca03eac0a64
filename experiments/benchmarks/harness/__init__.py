"""What the benchmarks share. Only `simulation.py` and `patches.py` reach into promptvet's search and runs."""
