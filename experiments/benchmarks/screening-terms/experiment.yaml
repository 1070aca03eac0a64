# tasks.py copies this folder and draws the two case files.
name: screening-slots
prompt: prompt.yaml
model: local/HuggingFaceTB/SmolLM3-3B
params: {temperature: 0, max_tokens: 80}
cases: {train: train.jsonl, holdout: holdout.jsonl}
metrics:
  slots: {type: json-match, allow_fence: true}
