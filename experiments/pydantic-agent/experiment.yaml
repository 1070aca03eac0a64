# A pydantic-ai agent with a tool and an output schema, tuned where it lives. First give it its own environment:
#
#     python -m venv .venv && .venv/bin/pip install -e .
#
# The messages are model-written and model-labelled. One is urgent only if its order is lost, however it sounds, and
# only the tool knows that. The first prompts do not say so.
name: pydantic-agent
prompt:
  instructions: desk.py::INSTRUCTIONS
  lookup: orders.py::lookup_order.__doc__
  urgent: desk.py::Triage.urgent
agent:
  python: "desk.py:agent.run_sync"
  args: ["{{input}}"]
  interpreter: .venv/bin/python
model: main                   # the one that desk.py calls, so change both together. It also proposes
models:
  main:                       # any OpenAI-compatible server that calls tools; this is Ollama's address
    name: qwen2.5:14b
    base_url: http://localhost:11434/v1
    # For a hosted one, set OPENAI_BASE_URL and OPENAI_API_KEY for the agent, and add `api_key_env: OPENAI_API_KEY`.

cases: {path: cases.jsonl}

metrics:
  triage: {type: json-match, weight: 3}
  looks_up: {type: calls-tool, value: lookup_order}
run: {concurrency: 4}
budget: {calls: 600}
