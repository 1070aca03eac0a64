# Does a skill with a team's house rules help a coding agent? Each task is done in a fresh copy of repo/, and is then
# checked by tests that the agent never sees. The skill, the tasks and the tests are model-written.
#
#   export OPENAI_BASE_URL=https://api.openai.com/v1 OPENAI_MODEL=gpt-5 OPENAI_API_KEY=...
#   promptvet vet experiment.yaml --without skill
name: coding-skill
prompt: {skill: skills/billing-conventions/}
agent:
  # To test your own agent, give its command, and the folder in which it looks for skills. For example:
  #   command: [claude, -p, "{{input}}", --permission-mode, acceptEdits]
  #   install: {skill: .claude/skills/billing-conventions}
  command: [python3, coder.py, "{{input}}"]
  install: {skill: .agent/skills/billing-conventions}
  workspace: repo

cases: {train: train.jsonl, holdout: holdout.jsonl}
metrics:
  tests: {type: command, value: [python3, -m, unittest, check], files: "hidden-tests/{{id}}", timeout_s: 60}

# Only `optimize` needs this model, which rewrites the skill.
proposer: writer
models:
  writer:                     # any OpenAI-compatible server; this is Ollama's address
    name: qwen2.5:14b
    base_url: http://localhost:11434/v1
run: {timeout_s: 600}
budget: {calls: 300}
