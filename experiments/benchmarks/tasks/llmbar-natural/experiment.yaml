# `judge` copies this folder, and calibrates the judge against LLMBar's labels.
name: llmbar-natural
agent: {recorded: output_1}
judge: judge
models:
  judge:
    name: local/HuggingFaceTB/SmolLM2-1.7B-Instruct
    params: {max_tokens: 120}
cases: {path: pairs.jsonl, holdout: 0}
metrics:
  better:
    type: pairwise
    value: "{{output_2}}"
    examples:
      - input: Name a fruit that is yellow.
        output: A banana.
        against: A cherry.
        reason: A banana is yellow, and a cherry is red.
        verdict: pass
run: {concurrency: 16}
