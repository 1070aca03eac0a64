out_of_turns: '{count:d} of {conversations:d} conversations reached `simulated_user.max_turns`, and are scored as they stand.'
no_goal: '{count:d} cases have no "{field}", so they get one reply and no simulated user. The first is at {place}.'
