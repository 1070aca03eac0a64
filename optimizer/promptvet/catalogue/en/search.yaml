unusable: '{count} of the proposer''s {replies} replies could not be used. For example: {why}.'
no_place_for_examples: '`random-examples` tried nothing, since no part takes few-shot examples. Use the native strategy or, to allow them in a skill or an instruction file, set `search.examples`.'
proposer_dropped: 'The proposer was dropped: none of its {replies} replies gave a better prompt, in {calls} calls. If it is a weak model, name a stronger one in `proposer`. If it is a strong one, raise `budget.calls`: it gets only a small share of them until it wins.'
