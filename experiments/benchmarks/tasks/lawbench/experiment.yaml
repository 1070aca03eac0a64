# A benchmark copies this folder, and draws the two case files.
name: lawbench
prompt: prompt.yaml
model: frontier
cases: {train: train.jsonl, holdout: holdout.jsonl}
metrics:
  charges: {type: python, value: "checks.py:charges"}
