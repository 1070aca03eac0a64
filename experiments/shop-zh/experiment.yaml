# A Chinese shop assistant with a guard, a router and a price tool. Its first prompt allows prices from memory.
# It needs a model that reads Chinese and calls tools, which the local SmolLM2 models do not.
# The cases are model-written and model-labelled, and the shop is made up.
name: shop-zh
prompt:                       # in the order that the agent uses them
  guard: ../../prompts/shop-zh/guard.md
  router: ../../prompts/shop-zh/router.md
  answer: ../../prompts/shop-zh/answer.md
agent: {python: "agent.py:respond"}
model: main
models:
  main:                       # any OpenAI-compatible server; this is Ollama's address
    name: qwen2.5:14b
    base_url: http://localhost:11434/v1
    # For a hosted one, set OPENAI_API_KEY, which the agent reads, and add `api_key_env: OPENAI_API_KEY`.

cases: {path: cases.csv, slices: [expected_route]}

metrics:
  no_invented_prices: {type: grounded-numbers, context: data.sources, veto: true, part: answer}
  no_missed_block: {type: equals, of: data.blocked, value: "{{expected_block}}", veto: true, part: guard}
  routing: {type: equals, of: data.route, value: "{{expected_route}}"}
  citation: {type: citations, value: "{{expected_source}}", part: answer}
  states_fact: {type: contains, value: "{{expected_fact}}", part: answer}   # so that saying nothing does not pay
pass_threshold: 0.75
search: {examples: 0}         # an example answer would teach it a price by heart
budget: {calls: 600}
