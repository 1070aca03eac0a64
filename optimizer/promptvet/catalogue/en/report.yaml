# The first screen
space: " "
"on": {holdout: "{0:,} held-out cases", train: "{0:,} train cases", all: "{0:,} cases"}
score_label: "{0}, old → new version, on {1}"
score_label_alone: "{0} of the current version, on {1}"
moves: {better: "{0:,} better", worse: "{0:,} worse", failing: "{0:,} fail", error: "{0:,} with an error"}
moves_label: "Of {0}, new version against old"
moves_label_alone: "Of {0}, with the current version"
violations_label: "Violations of {0}, on {1}"
usd_label: "Cost of 1,000 cases, measured on {0}"
tokens_label: "Tokens for 1,000 cases, measured on {0}"
unknown: unknown
flips: Fixed and broken by the new version
flips_alone: What the current version fails
flip_columns: [Metric, Fixed, Broken, Still failing]
flip_columns_alone: [Metric, Failing]
flips_note: "Counted on {0}."
flips_errors: Those with an error are left out.
more_metrics: "Other metrics that fail or changed: {0}."
more: The evidence, the next step and the cases are below ↓
changes: What changed
unset: not set
same_prompt: The prompt is the same.
same_wording: The wording is the same.
examples: "Examples: {0} before, {1} after"
examples_added: "Examples added: {1}"
folded: {same: "{0:,} characters are unchanged", removed: "{0:,} more characters are removed"}
whole: {added: "only in the new version, {0:,} characters", removed: "only in the old version, {0:,} characters"}
code_changes: The code
more_files: "Other files: {0:,}"
more_lines: "The HTML report has {0:,} more lines of this diff."
new_prompt: The whole new prompt
current_prompt: The current version
unfold: "Show all {0:,} characters"

# The verdict
evidence: Evidence and next step
run: Run
spent: "{calls:,} model calls"
cached: " (+{calls:,} cached)"
next: "Next:"
warnings: Warnings
other_warnings: Other warnings

# Figures
train: Train
holdout: Held out
all: All
before: Before
after: After
challengers: Challengers
version: Version
current_version: Current version
old_version: Old version
challenger_columns: [Gain, Veto violations, Errors, "Cost of 1,000", "Tokens for 1,000", Latency in ms]
challengers_note: These figures are on the train cases. Each gain is over the first row, without the cases that the prompt quotes. The new version is marked ✓.
vetoes: Vetoes
vetoes_note: A veto is a rule that must hold. Its figures count the cases that break it, for the old version (before) and the new one (after) alone.
vetoes_note_alone: A veto is a rule that must hold. Its figures count the cases that break it, for the current version alone.
vetoes_errors: The verdict also counts each error that only the new version has.
unsafe: "Candidates that were not chosen, and break a veto more often than the baseline: {0}"
unsafe_columns: [Candidate, Veto violations, Train cases scored]
metrics: Metrics
metrics_alone: Metrics of the current version
errors_note: In the score and the pass rate, an error counts as 0, and the old version's counts for both. A metric's own mean leaves out the cases with errors.
errors_note_alone: The means leave out the cases with errors.
slices: Score by slice
more_slices: "The HTML report has {0} more slices."
score: Score
pass_rate: Pass rate
usd_per_1000: Cost of 1,000 cases
tokens_per_1000: Tokens for 1,000 cases
cases: Cases
errors: Errors
gain: Gain
gain_text: "On held-out cases the new version gains {mean:+.3f} over the old, with a {level:.4g}% interval of {low:+.3f} to {high:+.3f}: {better} got better and {worse} worse."
case_by_case: "Counted one by one, and not by group, {better} held-out cases went up and {worse} down."
gain_on_train: " On the train cases that its prompt does not quote, that is {:+.3f}."
gain_despite_veto: No gain makes up for a broken veto.
gain_note: Scores run from 0 to 1. The new version was chosen on the train cases, so only the held-out ones are evidence.
gain_axis: Gain over the old version
history: "{0} over earlier versions"
history_note: The latest runs with the same metrics, oldest first. The number of cases is in brackets. The cases may differ between rows, so this is no proof of a gain.
baseline: baseline
this_run: this run

# The search
learned: What the search learned, on train
trial: "Trial {0}"
fixed: "Fixed {0}:"
broke: "Broke {0}:"
piece_columns: [What it added, Worth, Violations prevented, Train cases]
pieces: {rule: Rule, example: Example}
pieces_note: Its worth is how much the objective falls without it.
unweighed: 'The worth of {0} of the added rules and examples was not measured, so some may be needless.'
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
front: On train, no other trial is as good, cheap and fast as these
front_columns: [Trial, Score, Cases, "Cost of 1,000", Tokens a case, Latency in ms]
diagnosis: Why the new version still fails train cases
diagnosis_alone: Why the current version fails train cases
count: "Cases: {0}"
where:
  prompt: Probably the prompt
  knowledge: "Probably the knowledge: a needed fact was never retrieved"
  rule_or_tool: "Probably a rule or a tool: it failed, or no prompt changed the outcome"
  case: "Perhaps the case's expected answer is wrong: every candidate gives the same other answer"

# The cases
listing: Cases
listing_note: Every case that changed or fails a metric is here, with violations and worse cases first. Its marks, and the filters, describe the new version.
listing_note_alone: Every case on which the current version fails a metric is here, with violations first.
short_listing: "The new version, case by case:"
hidden: "{count:,} held-out cases give only their id and scores, and no text or slice, so that they can still test your next edit. `promptvet report {run} --reveal --out report.html` shows them, but they then count as train for every later `vet`, and for a search that you guide or whose prompt you edit."
sealed: "{count:,} sealed cases give only their id and scores. With the key, `promptvet report {run} --reveal --out report.html` shows them or, if a veto is broken, only those that break it. What it shows then counts as train."
revealed: "This report reveals {count:,} held-out cases. They now count as train for every later `vet`, and for a search with `guidance`, `prompts` or an edited prompt."
needs_scripts: "Scripts are off here, so the filters do not work, and only the first {0} cases open."
find: Find text
controls: {direction: Direction, split: Split, metric: Metric, veto: Veto, slice: Slice, flag: Flag}
reset: Clear
showing: Shown
directions: {worse: Worse, broken: Newly failing, better: Better, moved: Metrics moved, error: Error, failing: Failing, flawed: Passes with a failed metric, passing: Passing}
if_compared: {error: Error in both versions, failing: Fails in both versions}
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
  moves: {better: "{0:,} up", worse: "{0:,} down", failing: "{0:,} fail", error: "{0:,} with an error"}
  directions: {worse: Down, better: Up, moved: Metrics moved, error: Error, failing: Failing, flawed: Passes with a failed metric, passing: Passing}
  gain_text: "On held-out cases the change from the old version to the new is {mean:+.3f}, with a {level:.4g}% interval of {low:+.3f} to {high:+.3f}: {better} went up and {worse} down."
