# `hosted` copies this folder, draws the two case files, and sets the models.
name: facility
prompt: prompt.yaml
cases: {train: train.jsonl, holdout: holdout.jsonl}
metrics:
  urgency: {type: python, value: "checks.py:urgency"}
  sentiment: {type: python, value: "checks.py:sentiment"}
  categories: {type: python, value: "checks.py:categories"}
