"""Agents: each runs a candidate on a case, and returns a transcript.

`protocol` has the interface, `builtin` has promptvet's own agents, and `external` calls the user's agent.
"""
