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
