# Reads five fields from scans of invoices, in English and Chinese. The prompt leaves out the house rules:
# the form of a date, currency codes, and that a credit note's total is negative.
# The 60 scans are made up. A script drew them, and wrote the expected answers from the same values.
name: invoices
prompt: ../../prompts/invoices/system.md
model: main
models:
  main:                       # it must read images and PDFs; set OPENAI_API_KEY, or name another
    name: openai/gpt-5-mini

cases:
  path: cases.jsonl
  attachments: [scan]         # each case is only a file, so it has no `input`
  slices: [country]
  holdout: 0.4

metrics:
  right: {type: json-match, allow_fence: true}   # also reports the accuracy on each field
pass_threshold: 1             # an invoice passes only if every field is right
objective: pass_rate

budget: {calls: 600}
