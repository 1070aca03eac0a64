from random import Random

from promptvet.runs.journal.store import open_journal
from promptvet.search.strategies import STRATEGIES
from searching import chat_prompt, learns_from_turns
from support import Raw


def test_the_best_prompt_of_an_earlier_release_s_search_is_not_lost_on_a_resume(project, server, monkeypatch):
    chat_prompt(project)
    project.configure(budget={"calls": 240}, run={"concurrency": 1})
    server.script = lambda request: Raw(401, "revoked") if request.number >= 100 else learns_from_turns(request)
    with monkeypatch.context() as earlier_release:
        earlier_release.setitem(STRATEGIES, "native", STRATEGIES["random-examples"])
        earlier_release.setattr("promptvet.search.strategies.Random", lambda seed: Random(99))
        assert project.optimize().code == 3
    with open_journal() as journal:
        journal.save_run(journal.run(journal.run_ids()[0]).model_copy(update={"alpha": None}))
    server.script = learns_from_turns
    server.requests.clear()
    assert project.optimize("--resume").json["verdict"] == "confirmed"
    assert [each for each in server.requests if each.number < 100] == []
