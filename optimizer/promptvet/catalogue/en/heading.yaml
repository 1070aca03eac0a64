# The terminal's tables
objective: 'objective'
score: 'score'
pass_rate: 'pass rate'
violations_of: 'veto {name}: violations'
judges_differ: 'judges differ on {name}'
cases: 'cases'
before: 'before'
after: 'after'
train_before: "train\nbefore"
train_after: "train\nafter"
holdout_before: "held out\nbefore"
holdout_after: "held out\nafter"
baseline: "baseline\non train"
confusion: 'expected ↓  given →'
trial: 'trial'
proposer: 'proposer'
model: 'model'
worth: 'worth on train'
piece: 'of'
usd: 'USD per 1,000'
tokens: 'tokens'
latency: 'latency'
challenger: "challenger\non train"
gain: 'gain'
violations: "veto\nviolations"
errors: 'errors'
usd_per_1000: "USD per\n1,000"
tokens_per_1000: "tokens per\n1,000"
run: "run\nversion, outcome"
rows: 'rows'
kappa: 'Cohen''s kappa'
right_in_orders: 'right as given, swapped, in both'
consistent: 'same in both orders'
bias_position: 'bias for the answer shown first'
bias_length: 'bias for padding'
bias_format: 'bias for Markdown'
bias_self_preference: 'bias for its own model''s answers'
kind_yes_or_no: 'yes/no'
kind_score: 'score'
kind_pairs: 'pairs'
count: 'cases'
