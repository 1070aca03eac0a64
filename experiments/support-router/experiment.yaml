# Routes an online shop's support tickets to one of five teams.
# The 200 tickets in cases.csv are model-written and model-labelled.
name: support-router
prompt: ../../prompts/support-router/router.yaml
model: small
params: {max_tokens: 8}       # room for a team's name; remove it for a model that thinks first

models:                       # `local/` runs in this process, with no API key
  small: {name: local/HuggingFaceTB/SmolLM2-360M-Instruct}
proposer: none                # it is too small to write instructions; name a larger model here for that

cases:
  path: cases.csv
  columns: {input: text, expected: label}
  slices: [channel]
  holdout: 0.375              # 75 tickets; the default is 0.3

metrics:
  right_team: {type: equals, ignore_case: true, weight: 3}
  known_team:
    type: one-of
    value: [Payments, Delivery, Returns, Login, TechSupport]
    ignore_case: true
  no_promises:                # a router must never commit the shop to anything
    type: not-contains-any
    value: [guarantee, we will refund, free of charge]
    ignore_case: true
    weight: 0
    veto: true

search: {examples: 15}        # three for each team
budget: {calls: 430}          # one short race and the verdict; raise it to try more sets of examples
run: {concurrency: 16}
