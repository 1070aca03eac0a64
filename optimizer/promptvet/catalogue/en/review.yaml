serving: "Review page: {link}\nEach decision is saved at once. Press Ctrl-C to stop."
title: Review
other_language: 中文
queues: {drafts: Drafts, imports: From logs, suspects: Suspect labels, answers: Answers to label}
task:
  drafts: Is this a fair case, and is what it expects right?
  imports: May this case be shown in a prompt? Edit out any name, address or other private detail
  suspects: Is the expected answer right?
  answers: How do you judge this answer? The judge's verdict is hidden
empty:
  drafts: There are no drafts. `promptvet cases generate` writes some
  imports: No case from a log is waiting for approval
  suspects: No label is in doubt. Doubts come from a search, so look again after `promptvet optimize`
  answers: There are no answers to label. With a judged metric, run `promptvet calibrate FILE --sample 50 --out labels.csv`, then reload this page
finished: All done here
then:
  drafts: Approved cases that no run has used can now be held out
  imports: A search can now use the approved cases as examples
  suspects: The next run uses the corrected labels
  answers: "To compare the judge with your labels, run:"
go_on: "Go on to: {queue}"
position: "{number} of {count}"
left: "{count} left"
withheld: "Rows not shown, as they are held-out cases: {count}"
open_elsewhere: "{files} seems to be open in a spreadsheet. Close it first, or saving it there will undo your work here"
saving: Saving…
saved: "Saved: {what}"
undone: Undone
actions:
  approve: Approve
  reject: Reject
  keep: Keep
  correct: Change the label
  edit: Edit
  take: Take the agent's answer
  pass: Pass
  fail: Fail
  first: Answer 1 is better
  second: Answer 2 is better
  tie: Tie
  "1": Very poor
  "2": Poor
  "3": Fair
  "4": Good
  "5": Very good
  undo: Undo
  back: Previous
  skip: Next
  save_approve: Save and approve
  save_correct: Save
  cancel: Cancel
  dismiss: OK
states: {approve: Approved, reject: Rejected, keep: Kept, correct: Corrected, labelled: Labelled}
roles:
  input: Input
  turns: Conversation
  expected: Expected
  rubric: A good answer
  context: Context
  answer: The agent's answer
  output: Answer
  output_1: Answer 1
  output_2: Answer 2
speakers: {user: User, assistant: Agent, system: System, tool: Tool, expected: Expected}
notes:
  doubt: The second check doubts this
  tests: Tests
  diagnosis: Every candidate gave the same answer, and it is not the expected one
  proposer: The proposer doubts this label
  criteria: Judge by
  inverted: Pass it only if this is NOT so
  faithful: Pass it only if the context supports every claim
kinds: {ordinary: ordinary, borderline: borderline, out-of-scope: out of scope, misleading: misleading}
relabel: Or choose another label
blank: (empty)
in_the_file: "In the file: {text}"
gone: No longer in the file as shown
held_out_row: Not shown, as this row answers a held-out case
errors:
  changed: Not saved. This case was changed in another program, and is now shown as it is in the file
  gone: Not saved. This case was changed or deleted in another program
  gone_while_editing: Not saved. This case was changed or deleted in another program. Your text is still below. Copy what you need, and then cancel
  changed_since: Not undone. That case was changed afterwards
  nothing_to_undo: There is nothing to undo
  not_json: Not saved. This field is JSON, and the new text is not. Check its brackets and straight quotes
  is_a_source: Not saved. Other cases derive from this one, which has no id. Give it an id in the file first
  mistake: Nothing was changed, because of this
  unreachable: Not saved. The review command has stopped. Start it again, and open the link that it prints
