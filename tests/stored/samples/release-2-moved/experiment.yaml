prompt: prompt.md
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
agent:
  python: agent.py:respond
  version: '1'
