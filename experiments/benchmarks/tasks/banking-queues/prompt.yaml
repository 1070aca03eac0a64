- role: system
  content: >-
    Route a bank customer's message to one queue: accounts, cards, payments, retention or security.
    Reply with the queue's name alone.
- role: user
  content: "Message: \"{{input}}\"\nReply with the queue's name alone."
