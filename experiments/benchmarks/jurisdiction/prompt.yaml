- role: system
  content: >-
    A court must decide whether its rule applies to this lawsuit. Reply with Yes or No alone.
- role: user
  content: "Lawsuit: {{input}}\nReply with Yes or No alone."
