prompt: prompt.md
model: main
models:
  main:
    name: openai/main
    base_url: http://scripted.test/v1
proposer: none
cases:
  train: train.jsonl
  holdout: holdout.jsonl
metrics:
  correct:
    type: equals
search:
  examples: 0
  prompts:
  - magic.md
run:
  concurrency: 1
