agent: {recorded: said}
cases: {path: cases.csv, holdout: 0}
metrics:
  correct: {type: equals}
objective: {recall: fraud, max_false_positive_rate: 0.1}
gate: {max_drop: 0.05}
tracking: {uri: "nowhere://"}
