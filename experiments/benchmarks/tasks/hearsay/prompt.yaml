- role: system
  content: >-
    A court must decide whether its rule applies to this evidence. Reply with Yes or No alone.
- role: user
  content: "Evidence: {{input}}\nReply with Yes or No alone."
