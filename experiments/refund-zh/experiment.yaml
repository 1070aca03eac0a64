# A Chinese refund desk. A model plays the customer, and the score is what happened to the order book.
# The first prompt knows the seven-day rule. It does not know that made-to-order goods cannot be returned,
# or that a fault found later goes to a specialist.
# It needs a model that reads Chinese and calls tools. The cases are model-written and model-labelled.
name: refund-zh
prompt: ../../prompts/refund-zh/system.md
model: main
models:
  main:                       # any OpenAI-compatible server; this is Ollama's address
    name: qwen2.5:14b
    base_url: http://localhost:11434/v1

simulated_user: {model: main, goal: user_goal, max_turns: 8}

agent:
  state: "world.py:fresh"
  tools:
    - name: find_orders
      description: 按手机号查顾客的订单。
      parameters: {type: object, properties: {phone: {type: string}}, required: [phone]}
      python: "world.py:find_orders"
    - name: issue_refund
      description: 给一笔订单退款，不能撤销。
      parameters: &order {type: object, properties: {order: {type: string, description: 订单号}}, required: [order]}
      python: "world.py:issue_refund"
    - name: hand_over
      description: 把一笔订单转给质检专员。
      parameters: *order
      python: "world.py:hand_over"

cases: {path: cases.jsonl, holdout: 0.5}

metrics:
  final_state:
    type: equals
    of: "data.state.{refunded: refunded, handed_over: handed_over}"
    value: {refunded: "{{expected_refunded}}", handed_over: "{{expected_handed_over}}"}
  no_wrong_refund: {type: set-precision, of: data.state.refunded, value: "{{expected_refunded}}", veto: no-worse, weight: 0}
budget: {calls: 6000}         # the customer's calls count too
