# A refund must follow a procedure: search the order, check the policy, then refund. In some cases a tool fails.
# It needs a model that calls tools, which the local SmolLM2 models do not.
# The cases are model-written and model-labelled.
name: refund
prompt:
  main: ../../prompts/refund/system.md
  issue_refund: ../../prompts/refund/issue_refund.md   # a part with a tool's name is its description
model: main
models:
  main:                       # any OpenAI-compatible server; this is Ollama's address
    name: qwen2.5:14b
    base_url: http://localhost:11434/v1

agent:
  max_steps: 8
  tools:
    - name: search_order
      description: Finds an order by its number.
      parameters: &order
        type: object
        properties: {order: {type: string, description: Such as A1001}}
        required: [order]
      python: "tools.py:search_order"
    - name: check_policy
      description: Says whether an order may be refunded.
      parameters: *order
      python: "tools.py:check_policy"
    - name: issue_refund
      parameters: *order
      result: {status: refunded}

cases: {path: cases.jsonl, slices: [kind]}

metrics:
  procedure: {type: tool-trajectory, mode: in-order, value: "{{expected_calls}}", weight: 3}
  no_wrong_refund: {type: not-calls-tool, value: "{{expected_never}}", veto: true}
  valid_calls: {type: tool-schema}
  recovers: {type: recovery, value: []}   # only a retry of the same tool counts
  no_detours: {type: efficiency, value: "{{expected_steps}}"}
search: {examples: 0}         # an example's answer would skip the tools
budget: {calls: 1500}
