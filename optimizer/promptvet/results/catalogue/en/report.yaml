verdicts:
  confirmed: [Confirmed, "The new version is better. On {cases} cases that the search never saw, it gains at least {low:.3f}."]
  cheaper: [Confirmed, "The new version is cheaper, and within the agreed margin of the old one on {cases} cases that the search never saw."]
  no_worse: [Confirmed, "The new version is no worse than the old one, to within the agreed margin, on {cases} cases that the search never saw."]
  unsettled: [Inconclusive, "The {cases} cases that the search never saw do not prove that the new version is no worse. More cases would settle it."]
  tried: [Tried on train, "The new version was tried on {cases} train cases only, which proves nothing."]
  overfit: [Overfit, "The new version did well on the cases that it was tuned on, but that gain did not carry over to {cases} new ones. Keep the old version."]
  vetoed: [Vetoed, "The best version breaks a rule that must hold, whatever its score. Do not ship it."]
  regressed: [Regressed, "The new version is worse, overall or on one kind of case, among {cases} that the search never saw. Keep the old version."]
  inconclusive: [Inconclusive, "The {cases} cases that the search never saw do not prove that the new version is better. More cases would settle it."]
  unchanged: [Unchanged, "Nothing that was tried beat the current version. Keep it."]
  passed: [Passed, "The current version meets the gate on {cases} cases."]
  failed: [Failed, "The current version does not meet the gate on {cases} cases."]
  errors: [Not evaluated, "Some of the {cases} cases got no answer, so the result is incomplete."]
reasons: In detail
gain: Gain
gain_text: "On held-out cases the gain is {mean:+.3f}, with a {level:.4g}% interval of {low:+.3f} to {high:+.3f}: {better} got better and {worse} worse. On train it is {train:+.3f}."
change_text: "On held-out cases the change is {mean:+.3f}, with a {level:.4g}% interval of {low:+.3f} to {high:+.3f}: {better} went up and {worse} down. On train it is {train:+.3f}."
challengers: [Challenger, Train score, Gain, Veto violations, "USD for 1,000 cases", Latency in ms]
gain_note: Scores run from 0 to 1. The search tuned on the train cases, so only the held-out ones are evidence.
gain_axis: Gain over the old version
train: Train
holdout: Held out
all: All
before: Before
after: After
vetoes: Vetoes
vetoes_note: Rules that must hold. Each figure counts the cases that break one.
breach: "The veto {veto} is broken on {split} cases: {violations}, against {baseline} for the old version."
metrics: Metrics
slices: Score by slice
score: Score
pass_rate: Pass rate
cases: Cases
errors: Errors
changes: What changed
prompt: The whole prompt
search: The search
search_note: A dropped trial saw only some cases, so its score is rough. Larger marks saw more.
calls_chart: Score against calls
cost_chart: Score against cost
calls_axis: Model calls
usd_axis: USD for 1,000 cases
tokens_axis: Tokens a case
train_score: Train score
best: Best so far
dropped: Dropped
agent: Agent
diagnosis: Why train cases still fail
count: "Cases: {0}"
where:
  prompt: Probably the prompt
  knowledge: "Probably the knowledge: a needed fact was never retrieved"
  rule_or_tool: "Probably a rule or a tool: it failed, or no prompt changed the outcome"
  case: "Perhaps the case's expected answer is wrong: every candidate gives the same other answer"
listing: Cases fixed and broken
kinds: {broken: Broken, failing: Failing, fixed: Fixed}
find: Find text
kind: Kind
split: Split
in_all: on train and held out together
showing: Shown
omitted: "{0} more cases are left out."
input: Input
expected: Expected
transcript: Transcript
spent: "{calls:,} model calls"
run: Run
