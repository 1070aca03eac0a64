- role: system
  content: >-
    Pick the search term for a cinema listings site from the request. Reply with the term alone.
- role: user
  content: "Request: {{input}}\nReply with the search term alone."
