prompt: prompt.md
model: main
models:
  main:
    name: openai/main
    base_url: http://scripted.test/v1
    price:
      input: 100
      output: 100
  cheap:
    name: openai/cheap
    base_url: http://scripted.test/v1
    price:
      input: 1
      output: 1
proposer: none
cases:
  train: train.jsonl
  holdout: holdout.jsonl
metrics:
  correct:
    type: equals
search:
  examples: 0
  models:
  - cheap
  goal: cost
run:
  concurrency: 1
confirm:
  margin: 0.4
