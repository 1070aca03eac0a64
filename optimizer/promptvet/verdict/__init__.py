"""The verdict's rules.

`holdout` says which cases count as unseen, `looks` how repeated tests share alpha, `evidence` what is measured, and
`decision` what that proves. `gate` and `baseline_file` are the lighter check that `eval` makes in CI.
"""
