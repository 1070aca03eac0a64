serving: "Review page: {link}\nEach decision is saved at once. Press Ctrl-C to stop."
wrong_link: Open the whole link that `promptvet review` printed. It is new each time the command starts.
other_site: Other sites may not use this page. Paste its link into the address bar.
port_in_use: "--port: {port} is in use, or not allowed. Give another, or leave the option out."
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
known_failures: "Rows not shown, as Suspect labels gives away that these answers failed: {count}. You can label them in the file"
overwritten: "Another program or tab has undone your decisions on these cases, so they are back in their queues: {cases}"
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
  solved: Solved
  partly: Partly solved
  failed: Failed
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
  use_label: Use "{close}"
  add_label: Add "{label}" as a new label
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
  changed: Not saved. This case was changed in another program or tab, and is now shown as it is in the file
  replaced: The case on the screen was changed or decided in another program or tab. Read this one before you decide
  final: Not saved. A run has started since this case was approved, so the approval stands. To reverse it, edit the file
  new_label: Not saved. "{label}" is not one of the labels
  gone: Not saved. Since it was shown, this case has been changed, deleted or held out
  gone_while_editing: Not saved. Since it was shown, this case has been changed, deleted or held out. Your text is still below. Copy what you need, and then cancel
  changed_since: Not undone. That case was changed afterwards
  nothing_to_undo: There is nothing to undo
  not_json: Not saved. This field is JSON, and the new text is not. Check its brackets and straight quotes
  is_a_source: Not saved. Other cases derive from this one, which has no id. Give it an id in the file first
  mistake: Nothing was changed, because of this
  disk_full: Not saved. The disk is full. Your files are as they were. Free some space, and try again
  unexpected: Something went wrong. The terminal has the details. Reload the page to see what is saved
  restarted: Not saved. The review command was started again, and has a new link. Open the link that it printed
  unreachable: Not saved. The review command has stopped. Start it again, and open the link that it prints
