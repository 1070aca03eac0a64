- role: system
  content: >-
    Extract the slots from the request as a JSON object on one line. Use the keys that apply: location_name,
    movie_name, movie_type, object_location_type, object_type, spatial_relation, timeRange. Reply with the JSON alone.
- role: user
  content: "Request: {{input}}\nJSON:"
