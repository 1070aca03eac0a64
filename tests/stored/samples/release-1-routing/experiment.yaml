prompt: prompt.md
model: main
models:
  main:
    name: openai/main
    base_url: http://scripted.test/v1
    price:
      input: 1
      output: 2
proposer: none
cases:
  train: train.jsonl
  holdout: holdout.jsonl
  slices:
  - tier
metrics:
  correct:
    type: contains
    weight: 3
  no_promises:
    type: not-contains
    value: guarantee
    veto: true
search:
  examples: 0
  prompts:
  - bold.md
run:
  concurrency: 1
