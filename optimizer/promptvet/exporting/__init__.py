"""Hands the winner over to the agent's repository."""
