# A benchmark copies this folder, and draws the two case files.
name: assistant-tools
prompt: prompt.yaml
model: local/HuggingFaceTB/SmolLM3-3B
params: {temperature: 0, max_tokens: 40}
agent:
  max_steps: 1
  tools:
    - name: open_library
      description: Opens the user's library.
      parameters: &name {type: object, properties: {name: {type: string}}, required: [name]}
    - name: search_catalog
      description: Searches the catalog.
      parameters: *name
    - name: find_place
      description: Looks up a place.
      parameters: *name
cases: {train: train.jsonl, holdout: holdout.jsonl}
metrics:
  call: {type: tool-trajectory}
