prompt: prompt.yaml
model: main
models:
  main:
    name: openai/main
    base_url: http://scripted.test/v1
  writer:
    name: openai/writer
    base_url: http://scripted.test/v1
proposer: writer
cases:
  train: train.jsonl
  holdout: holdout.jsonl
metrics:
  correct:
    type: equals
search:
  examples: 3
run:
  concurrency: 1
budget:
  calls: 200
