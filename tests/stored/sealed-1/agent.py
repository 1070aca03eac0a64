def team_of(ticket):
    return "billing"
