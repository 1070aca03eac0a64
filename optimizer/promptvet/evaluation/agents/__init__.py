"""Agents: each runs a candidate on a case and returns a transcript."""
