# A DSPy module that triages bug reports in two steps. Its signatures are tuned where they are.
# It needs a model that follows DSPy's reply format, so a stronger one than the local SmolLM2 models.
# The reports are model-written and model-labelled: high loses data or money or leaks it, medium breaks a
# feature, and low is cosmetic. The first prompts do not say so.
name: dspy-program
prompt:
  summarise: program.py::Summarise.__doc__
  rank: program.py::Prioritise.__doc__
  levels: program.py::Prioritise.priority       # the field's `desc`
agent:
  python: "program.py:triage"
  args: {report: "{{input}}"}
model: main                   # the one that program.py calls, so change both together. It also proposes
models:
  main:                       # any OpenAI-compatible server; this is Ollama's address
    name: qwen2.5:14b
    base_url: http://localhost:11434/v1
    # For a hosted one, set OPENAI_BASE_URL and OPENAI_API_KEY for the program, and add `api_key_env: OPENAI_API_KEY`.

cases:
  path: cases.csv
  columns: {input: report, expected: priority}

metrics:
  priority: {type: equals, of: data.priority, weight: 3}
  summary_length: {type: length, of: data.summary, max: 120}
run: {concurrency: 4}
budget: {calls: 500}
