import json
import sqlite3
from contextlib import closing
from pathlib import Path

import promptvet
from golden.steady import serve_at_fixed_address
from promptvet.runs.journal.store import open_journal
from stored.restoring import model, restore
from support import kinds


def test_the_best_prompt_of_an_earlier_release_s_search_is_not_lost_on_a_resume(project, server, monkeypatch):
    """That release searched another way, so the resumed search would not come upon the same prompt by itself."""
    restore("release-1-unfinished-optimize", project.folder)
    serve_at_fixed_address(server, monkeypatch)
    server.script = model
    with open_journal() as journal:
        (run,) = journal.run_ids()
        *_, best = (trial for trial in journal.trials(run) if trial.kept)

    result = promptvet.optimize("experiment.yaml", resume=True)

    assert (result.run, result.verdict, result.winner.prompts) == (run, "confirmed", best.prompts)
    assert kinds(lesson.change for lesson in result.learned) == ["trial.change_inherited"]
    assert min(request.number for request in server.requests) >= 100


def test_a_held_out_test_that_had_begun_ends_with_the_same_winner_whatever_a_search_would_find(
    project, server, monkeypatch
):
    """The stored winner is made imperfect on train, and the budget is raised, so a search would go on from it."""
    restore("release-2-unfinished-optimize", project.folder)
    with closing(sqlite3.connect(".promptvet/journal.db")) as db, db:
        db.execute("UPDATE replies SET reply = replace(reply, 'returns', 'unsure') WHERE key NOT LIKE 'pair %'")
    experiment = Path("experiment.yaml")
    experiment.write_text(experiment.read_text().replace("calls: 200", "calls: 2000"))
    serve_at_fixed_address(server, monkeypatch)
    server.script = model
    with open_journal() as journal:
        (run,) = journal.run_ids()
        *_, best = (trial for trial in journal.trials(run) if trial.kept)

    result = promptvet.optimize("experiment.yaml", resume=True)

    assert (result.run, result.winner.prompts, result.trials) == (run, best.prompts, 2)
    assert result.winner.train.score < 1
    assert [request["model"] for request in server.requests] == ["main"] * 8
    assert min(request.number for request in server.requests) >= 100
    assert [look["number"] for look in json.loads(Path("experiment.lock").read_text())["looks"]] == [1]


def test_what_an_earlier_release_s_search_paid_for_is_not_counted_as_unspent(project, server, monkeypatch):
    restore("release-1-unfinished-optimize", project.folder)
    serve_at_fixed_address(server, monkeypatch)
    server.script = model
    result = promptvet.optimize("experiment.yaml", resume=True)
    assert 0 < result.unspent_calls <= 200 - result.spent.calls
