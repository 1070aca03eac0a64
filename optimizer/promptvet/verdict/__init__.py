"""The rules that decide whether a new prompt is really better, from its results on held-out cases.

`holdout` says which cases count as unseen, `looks` how repeated significance tests share alpha, `evidence` what is
measured, and `decision` what that proves. `shown`, `anchor` and `findings` carry the past into a new verdict, and
`locks` stores it. `gate` and `baseline_file` are the lighter check that `eval` makes in CI.
"""
