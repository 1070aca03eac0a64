"""The search for a better prompt. It gets the train cases and a way to score on them, and never a held-out case.

A strategy (`strategies/`) is given a `Task`, which describes the experiment. It asks proposers (`proposers/`) for new
candidates, and scores them through a `Scorer`, which applies the validity checks and the budget. A `Ranking` says which
of two candidates is better. The strategy returns one finalist, which the verdict then tests on the held-out cases.
"""
