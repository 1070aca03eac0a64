agent: {recorded: said}
cases: {path: cases.csv, holdout: 0}
metrics:
  correct: {type: equals}
objective: macro_f1
gate: {max_drop: 0.05}
tracking: {uri: "nowhere://"}
