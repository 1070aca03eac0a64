# An agent in JavaScript that sorts product reviews. It needs Node.js 18 or later, and any chat model will do.
# The reviews are model-written and model-labelled.
name: node-agent
prompt: ../../prompts/node-agent/review.json
agent: {command: [node, agent.mjs]}
model: main
models:
  main:                       # any OpenAI-compatible server; this is Ollama's address
    name: qwen2.5:14b
    base_url: http://localhost:11434/v1
    # For a hosted one, set OPENAI_API_KEY, which the agent reads, and add `api_key_env: OPENAI_API_KEY`.

cases:
  path: cases.csv
  columns: {input: review, expected: label}

metrics:
  sentiment: {type: equals}
search: {examples: 6}
budget: {calls: 300}
