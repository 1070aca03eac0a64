"""Agents: each runs a candidate (the prompts, model and parameters under test) on a case, and returns a transcript.

`protocol` has the interface, `builtin` has promptvet's own agents, and `external` calls the user's agent.
"""
