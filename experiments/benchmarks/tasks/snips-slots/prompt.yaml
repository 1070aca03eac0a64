- role: system
  content: >-
    Extract the slots from the request as a JSON object. Use the keys that apply: artist, entity_name, music_item,
    playlist, playlist_owner. Reply with the JSON alone.
