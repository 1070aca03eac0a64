# A benchmark copies this folder, and draws the two case files.
name: facility
prompt: prompt.yaml
model: frontier
cases: {train: train.jsonl, holdout: holdout.jsonl}
metrics:
  urgency: {type: python, value: "checks.py:urgency"}
  sentiment: {type: python, value: "checks.py:sentiment"}
  categories: {type: python, value: "checks.py:categories"}
