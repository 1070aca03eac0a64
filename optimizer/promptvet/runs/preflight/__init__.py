"""Preflight: the checks, warnings and estimates that come before a run's first scored call.

`loading.py` is the entry point. It reads an experiment, and runs `experiment_checks.py` and `case_checks.py` on it.
`warnings.py` and `judges.py` have the further checks before a verdict, and `eval_checks.py` those before an `eval`.
"""
