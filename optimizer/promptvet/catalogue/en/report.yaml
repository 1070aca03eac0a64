# The first screen
run: Run
spent: "{calls:,} model calls"
cached: " (+{calls:,} cached)"
next: "Next:"
warnings: Warnings
other_warnings: Other warnings
more_warnings: "Other warnings, which do not bear on the verdict, are below: {0}."
violations: "Violations: {0}"
interval: "{level:.4g}% interval {low:+.3f} to {high:+.3f}"
moves: {better: "{0} better", worse: "{0} worse"}
out_of: "Held-out cases: {0}"
cost: Cost
cost_on_train:
  usd_per_1000: "On train, 1,000 cases cost ${before:,.4g} before and ${after:,.4g} after ({change:+.0%})."
  tokens_per_1000: "On train, 1,000 cases take {before:,.0f} tokens before and {after:,.0f} after ({change:+.0%})."
changes: What changed
unset: not set
same_prompt: The prompt is the same.
same_wording: The wording is the same.
examples: "Examples: {0} before, {1} after"
folded: {same: "{0:,} characters are unchanged", removed: "{0:,} more characters are removed"}
whole: {added: "only in the new version, {0:,} characters", removed: "only in the old version, {0:,} characters"}
code_changes: The code
more_files: "Other files: {0:,}"
more_lines: "The HTML report has {0:,} more lines of this diff."
new_prompt: The whole new prompt
current_prompt: The current version
unfold: "Show all {0:,} characters"

# Figures
train: Train
holdout: Held out
all: All
before: Before
after: After
challengers: Challengers
challenger_columns: [Challenger, Score, Gain, Veto violations, Errors, "USD for 1,000", "Tokens for 1,000", Latency in ms]
challengers_note: These figures are on the train cases. The chosen one is marked ✓.
vetoes: Vetoes
vetoes_note: Rules that must hold. Each figure counts the cases that break one.
no_violations: "No answer breaks a veto: {0}."
metrics: Metrics
slices: Score by slice
more_slices: "The HTML report has {0} more slices."
score: Score
pass_rate: Pass rate
usd_per_1000: USD for 1,000 cases
tokens_per_1000: Tokens for 1,000 cases
cases: Cases
errors: Errors
gain: Gain
gain_text: "On held-out cases the gain is {mean:+.3f}, with a {level:.4g}% interval of {low:+.3f} to {high:+.3f}: {better} got better and {worse} worse."
case_by_case: "Counted one by one, and not by group, {better} held-out cases went up and {worse} down."
gain_on_train: " On train it is {:+.3f}."
gain_despite_veto: No gain makes up for a broken veto.
gain_note: Scores run from 0 to 1. The new version was chosen on the train cases, so only the held-out ones are evidence.
gain_axis: Gain over the old version

# The search
learned: What the search learned, on train
trial: "Trial {0}"
fixed: "Fixed {0}:"
broke: "Broke {0}:"
piece_columns: [What it added, Worth, Violations prevented, Cases]
pieces: {rule: Rule, example: Example}
pieces_note: Its worth is how much the objective falls without it.
unweighed: "The budget left no calls to weigh {0} of the added rules and examples, so some may be needless."
suspects: The proposer doubts these expected answers
case: "Case {0}"
search: The trials
search_note: Trials may have seen different numbers of cases, so their scores compare only roughly. Larger marks saw more.
calls_chart: Score against calls
cost_chart: Score against cost
calls_axis: Model calls, cached ones included
usd_axis: USD for 1,000 cases
tokens_axis: Tokens a case
train_score: Train score
best: Best so far
dropped: Dropped
agent: Agent
front: No other trial is as good, cheap and fast as these
front_columns: [Trial, Score, Cases, "USD for 1,000", Tokens a case, Latency in ms]
diagnosis: Why train cases still fail
count: "Cases: {0}"
where:
  prompt: Probably the prompt
  knowledge: "Probably the knowledge: a needed fact was never retrieved"
  rule_or_tool: "Probably a rule or a tool: it failed, or no prompt changed the outcome"
  case: "Perhaps the case's expected answer is wrong: every candidate gives the same other answer"

# The cases
listing: Cases
listing_note: Every case that changed or fails a metric is here, with violations and worse cases first.
listing_note_alone: Every case that fails a metric is here, with violations first.
hidden: "{count:,} held-out cases give only their id and scores, and no text or slice, so that they can still test your next edit. `promptvet report {run} --reveal --out report.html` shows them, but they then count as train for every later `vet`, and for a search that you guide or whose prompt you edit."
sealed: "{count:,} sealed cases give only their id and scores. With the key, `promptvet report {run} --reveal --out report.html` shows them or, if a veto is broken, only those that break it. What it shows then counts as train."
revealed: "This report reveals {count:,} held-out cases. They now count as train for every later `vet`, and for a search with `guidance`, `prompts` or an edited prompt."
needs_scripts: "Scripts are off here, so the filters do not work, and only the first {0} cases open."
find: Find text
controls: {direction: Direction, split: Split, metric: Metric, veto: Veto, slice: Slice, flag: Flag}
reset: Clear
showing: Shown
directions: {worse: Worse, broken: Newly failing, better: Better, moved: Metrics moved, failing: Failing, passing: Passing}
flags:
  error: Error
  flaky: Flips between attempts
  truncated: Cut short
  out_of_turns: Reached max_turns
  generated: Generated
  reworded: New answer, same score
fails: "Fails {0}"
moved: "Changed in {0}"
veto: "Veto {0}"
below_pass_mark: Below the pass mark
input: Input
goal: The simulated user's goal
expected: Expected
attempts: "Passed {passes} of {attempts} attempts"
attempt: "Attempt {0}"
no_answer: There is no text to show.
speakers: {user: User, assistant: Agent, system: System, call: Calls, result: Result, other: Message}
workspace: Changes to the workspace
state: Final state
data: Data

# These replace the words above where the claim is "no worse".
if_no_worse:
  moves: {better: "{0} up", worse: "{0} down"}
  directions: {worse: Down, better: Up, moved: Metrics moved, failing: Failing, passing: Passing}
  gain_text: "On held-out cases the change is {mean:+.3f}, with a {level:.4g}% interval of {low:+.3f} to {high:+.3f}: {better} went up and {worse} down."
