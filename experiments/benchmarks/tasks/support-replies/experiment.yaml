# A benchmark copies this folder, and draws the two case files. The model is also the judge.
name: support-replies
prompt: prompt.yaml
model: frontier
cases: {train: train.jsonl, holdout: holdout.jsonl}
metrics:
  # The proposer is not shown a rubric that is in a file, so it learns the policy only from the judge's reasons.
  policy: {type: llm-rubric, value: "file://rubric.md"}
