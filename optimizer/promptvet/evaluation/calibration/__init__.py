"""Measures judges against people's labels."""
