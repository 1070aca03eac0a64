prompt: prompt.md
agent: {python: "agent.py:respond"}
cases: {path: cases.csv, holdout: 0.5}
metrics:
  correct: {type: equals}
search: {examples: 0, prompts: [better.md]}
tracking: {uri: "nowhere://"}
