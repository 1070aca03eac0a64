"""Why cases fail, for the proposer and the report alike."""
