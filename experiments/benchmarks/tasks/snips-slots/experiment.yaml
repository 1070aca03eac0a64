# A benchmark copies this folder, and draws the two case files.
name: snips-slots
prompt: prompt.yaml
model: local/HuggingFaceTB/SmolLM2-360M-Instruct
params: {temperature: 0, max_tokens: 80}
proposer: none
cases: {train: train.jsonl, holdout: holdout.jsonl}
metrics:
  valid:
    type: is-json
    value:
      type: object
      propertyNames: {enum: [artist, entity_name, music_item, playlist, playlist_owner]}
  slots: {type: json-match, weight: 3}
search: {examples: 8}
budget: {calls: 450}
run: {concurrency: 32}
