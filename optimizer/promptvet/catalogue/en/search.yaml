unusable: '{count} of the proposer''s {replies} replies could not be used. For example: {why}.'
no_place_for_examples: '`random-examples` tried nothing, since no part takes few-shot examples. Use the native strategy or, to allow them in a skill or an instruction file, set `search.examples`.'
proposer_useless: 'The proposer did not help: none of its {replies} replies gave a better prompt. If it is a weak model, name a stronger one in `proposer`.'
no_gain_blind: 'No rewrite proved better on the {cases:d} train cases that the proposer had not read. Rules that fit only the cases it read would not help on new ones.'
