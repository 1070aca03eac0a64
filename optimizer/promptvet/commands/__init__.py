"""One file for each command. Their functions are the public Python API."""
