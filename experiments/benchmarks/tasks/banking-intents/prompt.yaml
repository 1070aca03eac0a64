- role: system
  content: >-
    Classify the question. Reply with one of: card_arrival, lost_or_stolen_card, exchange_rate, change_pin,
    request_refund, terminate_account.
