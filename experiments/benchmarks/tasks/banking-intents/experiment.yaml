# A benchmark copies this folder, and draws the two case files.
name: banking-intents
prompt: prompt.yaml
model: local/HuggingFaceTB/SmolLM2-360M-Instruct
params: {temperature: 0, max_tokens: 10}
cases:
  train: train.jsonl
  holdout: holdout.jsonl
  columns: {input: text, expected: label}
metrics:
  intent: {type: equals}
run: {concurrency: 32}
