"""The journal: the SQLite database of runs and cached model replies, and the source of truth for every run.

`store` is its interface, `records` has its types, and `tables` its format. `migration` upgrades an older journal, and
`upkeep` shrinks one. `hiding` removes the text of held-out cases from what leaves the journal.
"""
