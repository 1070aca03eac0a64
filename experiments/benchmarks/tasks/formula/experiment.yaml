# A benchmark copies this folder, and draws the two case files.
name: formula
prompt: prompt.yaml
model: frontier
cases: {train: train.jsonl, holdout: holdout.jsonl}
metrics:
  answer: {type: python, value: "checks.py:answer"}
