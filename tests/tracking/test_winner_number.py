import promptvet
from support import right_when, tickets


def test_the_terminal_and_the_json_give_the_winners_trial_number(project, server):
    project.write("train.jsonl", tickets(range(8)))
    project.write("holdout.jsonl", tickets(range(100, 110)))
    project.variants("Nothing.", "MAGIC", "Nor this.")
    server.script = right_when(lambda request: "MAGIC" in request.prompt)

    assert "The winner is trial 2." in project.run("optimize", "experiment.yaml").out
    assert promptvet.show().winner_trial == 2
