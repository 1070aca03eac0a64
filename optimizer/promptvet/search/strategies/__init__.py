"""The ways to search. To add one, implement `search.strategy.Strategy` in a file here."""
