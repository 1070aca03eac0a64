"""promptvet's benchmarks. Run `python -m experiments.benchmarks --help` from the repository's root.

Each module here is one benchmark, with `add_arguments(parser)` and `run(options)`. What they share is in `harness/`.
`tasks/` has their experiments, `recorded/` the models' replies for each task, and `published/` the results that a
replay must match. docs/benchmarks.md gives the figures.
"""
