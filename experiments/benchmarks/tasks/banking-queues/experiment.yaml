# A benchmark copies this folder, and draws the two case files.
name: banking-queues
prompt: prompt.yaml
model: local/HuggingFaceTB/SmolLM3-3B
params: {temperature: 0, max_tokens: 6, stop: ["\n", ":", ".", ","]}
cases: {train: train.jsonl, holdout: holdout.jsonl}
metrics:
  queue: {type: equals, ignore_case: true}
