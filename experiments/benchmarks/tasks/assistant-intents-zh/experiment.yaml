# `drafts` copies this folder and drafts its cases. The intents are those of xSID that have 25 requests or more.
name: assistant-intents-zh
prompt: prompt.yaml
model: local/HuggingFaceTB/SmolLM3-3B
params: {temperature: 0, max_tokens: 8}
cases: {train: train.jsonl, holdout: holdout.jsonl}
metrics:
  intent: {type: equals}
