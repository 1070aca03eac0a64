"""The journal: the SQLite database of runs and cached model replies. It is the source of truth, and MLflow is a copy.

A run is one `eval`, `optimize`, `vet` or `confirm`. An evaluation is one candidate's results on many cases, and a trial
is a candidate tried on the train cases. The best is the winner, and a look is one significance test of it on held-out
cases. A receipt is one paid call: its reply or error, and its cost.
"""
