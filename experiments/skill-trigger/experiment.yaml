# A model loads a skill by its description alone, so the description is the prompt. This raises the share of
# fitting requests that load it, while at most one in ten of the others may.
# It needs a model that calls tools, which the local SmolLM2 models do not.
# The requests are model-written and model-labelled.
name: skill-trigger
prompt:
  main: ../../prompts/skill-trigger/system.md
  spreadsheets: ../../prompts/skill-trigger/skill.md
model: main
models:
  main:                       # any OpenAI-compatible server; this is Ollama's address
    name: qwen2.5:14b
    base_url: http://localhost:11434/v1

agent:
  max_steps: 2
  tools: [{name: spreadsheets, result: The skill is loaded. Say in one sentence what you will do.}]

cases:
  path: cases.csv
  columns: {input: request, expected: should_trigger}

metrics:
  triggered: {type: equals, of: &loaded "contains(data.called, 'spreadsheets')"}
objective: {recall: "true", max_false_positive_rate: 0.1, of: *loaded}
search: {frozen: [main]}
budget: {calls: 1000}
