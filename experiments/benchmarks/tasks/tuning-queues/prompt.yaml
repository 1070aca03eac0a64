- role: system
  content: >-
    Route a bank customer's message to one queue: cash, compliance, disputes, sales or travel.
    Reply with the queue's name alone.
- role: user
  content: "Message: \"{{input}}\"\nReply with the queue's name alone."
