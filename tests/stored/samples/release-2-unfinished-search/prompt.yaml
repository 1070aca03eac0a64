- content: Route the ticket.
  role: system
