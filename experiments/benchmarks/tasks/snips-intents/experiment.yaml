# A benchmark copies this folder, and draws the two case files.
name: snips-intents
prompt: prompt.yaml
model: local/HuggingFaceTB/SmolLM2-360M-Instruct
params: {temperature: 0, max_tokens: 10}
proposer: none
cases:
  train: train.jsonl
  holdout: holdout.jsonl
  columns: {input: text, expected: label}
metrics:
  intent: {type: equals}
budget: {calls: 1500}
run: {concurrency: 32}
