agent: {python: "agent.py:team_of", args: ["{{input}}"]}
cases: {train: train.jsonl, holdout: holdout.jsonl}
metrics:
  right: {type: equals}
  short: {type: python, value: "checks.py:is_short"}
