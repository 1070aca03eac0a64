- role: system
  content: >-
    A court must put this trademark in a class: generic, descriptive, suggestive, arbitrary or fanciful. Reply with the
    class alone.
- role: user
  content: "{{input}}\nReply with the class alone."
