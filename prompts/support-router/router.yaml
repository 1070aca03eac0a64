- role: system
  content: |-
    You route an online shop's support tickets.
    Payments handles charges, cards and invoices. Delivery handles shipping and late or lost parcels. Returns handles exchanges and items sent back. Login handles passwords and account settings. TechSupport handles faults in products, the website or the app.
    Reply with the team's name only. One word: Payments, Delivery, Returns, Login or TechSupport.
- role: user
  content: |-
    Which team handles this ticket?
    {{input}}
