unusable: '{count} of the proposer''s {replies} replies could not be used. For example: {why}.'
proposer_dropped: 'The proposer was dropped: none of its {replies} replies gave a better prompt, in {calls} calls. If it is a weak model, name a stronger one in `proposer`. If it is a strong one, raise `budget.calls`: it gets only a small share of them until it wins.'
