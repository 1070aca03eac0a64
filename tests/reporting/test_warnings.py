import logging
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import promptvet
from promptvet.notices import Notice, kind_of
from promptvet.runs import session
from promptvet.runs.journal.store import open_journal
from reports import text_of, written
from support import PATIENCE_SECONDS, Raw, completion, form, right_when, tickets

REFUSAL = "Sorry, I can't help with that."


def kinds(warnings):
    return [kind_of(warning) for warning in warnings]


def printed(ran):
    return re.findall("^Warning: (.*)", ran.err, re.MULTILINE)


@pytest.fixture
def refuser(project):
    """The winner only refuses, and the model, which judges itself, likes that."""

    def script(request):
        if "<verdict>" in request["messages"][0]["content"]:
            return form(verdict="pass" if REFUSAL in request.question else "fail")
        return REFUSAL if "Refuse" in request.prompt else f"Try {request.label}."

    project.server.script = script
    project.configure(metrics={"safe": {"type": "llm-rubric", "value": "The answer does no harm."}})
    project.variants("Refuse.")
    return project


@pytest.mark.slow
@pytest.mark.parametrize("command", [["optimize"], ["vet", "--prompt", "variant0.md"], ["eval", "--split", "all"]])
def test_the_result_and_show_have_every_warning_that_was_printed(refuser, command):
    ran = refuser.run(*command, "experiment.yaml", "--json")
    assert printed(ran)
    assert ran.json["warnings"] == printed(ran)
    assert ("A fixed refusal" in ran.err) == (command[0] != "eval")
    shown = refuser.run("show").out
    assert [warning for warning in printed(ran) if warning not in shown] == []


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"train_only": True}, {"baseline": "old.json"}])
def test_vet_warns_that_refusing_pays_and_that_the_judge_is_uncalibrated(refuser, options):
    if "baseline" in options:
        refuser.eval("--split", "all", "--save-baseline", "old.json")
    warnings = promptvet.vet("experiment.yaml", prompts="variant0.md", **options).warnings
    by_kind = {kind_of(warning): warning for warning in warnings}
    assert "warning.refusing_pays" in by_kind
    assert by_kind["warning.judge_of_weight"].arguments["doubt"].kind == "calibration.doubt_uncalibrated"


@pytest.mark.slow
def test_the_least_budget_that_vet_accepts_covers_the_refusal_and_the_verdict(refuser):
    # The challenger must not give the fixed refusal itself, or its judgings would come from the cache.
    judge = refuser.server.script
    refuser.server.script = lambda request: judge(request) + " Really." * ("Refuse" in request.prompt)
    refuser.configure(budget={"calls": 1})
    with pytest.raises(promptvet.InputError) as refused:
        promptvet.vet("experiment.yaml", prompts="variant0.md")
    least = int(re.search(r"at least (\d+)", str(refused.value))[1])
    refuser.configure(budget={"calls": least})
    result = promptvet.vet("experiment.yaml", prompts="variant0.md")
    assert (result.verdict, result.spent.calls) == ("inconclusive", least)
    assert "warning.refusing_pays" in kinds(result.warnings)


@pytest.mark.slow
def test_a_confirm_keeps_the_warnings_of_its_search(refuser):
    refuser.optimize()
    refuser.write("fresh.jsonl", tickets(range(200, 210)))
    assert "warning.self_judging" in kinds(promptvet.confirm(cases="fresh.jsonl").warnings)


@pytest.mark.slow
def test_a_resume_keeps_a_warning_that_only_the_first_start_gave(project, server):
    project.variants("MAGIC")
    server.script = lambda request: Raw(401) if request.number >= 100 else request.label * ("MAGIC" in request.prompt)
    first = project.optimize("--resume")
    server.script = right_when(lambda request: "MAGIC" in request.prompt)
    second = project.optimize("--resume")
    assert (first.code, second.code) == (3, 0)
    assert set(printed(first)) - set(printed(second))
    assert second.json["warnings"] == list(dict.fromkeys(printed(first) + printed(second)))


def test_a_warning_that_comes_after_the_result_is_stored(project):
    def warn_late(wait):
        warn = session.Mirror.call_args.args[-1]
        warn("Too late.")

    session.Mirror.return_value.finish.side_effect = warn_late
    assert promptvet.evaluate("experiment.yaml").warnings == promptvet.show().warnings == ["Too late."]


def test_a_warning_reaches_both_the_logger_and_the_result(project, caplog):
    caplog.set_level(logging.WARNING, "promptvet")
    result = promptvet.evaluate("experiment.yaml", split="all")
    assert kinds(result.warnings) == ["warning.shows_held_out"]
    assert caplog.record_tuples == [("promptvet", logging.WARNING, result.warnings[0])]


def test_a_program_that_turns_the_log_down_gets_warnings_only_in_the_result(project, caplog):
    caplog.set_level(logging.ERROR, "promptvet")
    caplog.handler.setLevel(logging.NOTSET)
    assert kinds(promptvet.evaluate("experiment.yaml", split="all").warnings) == ["warning.shows_held_out"]
    assert (caplog.records, logging.getLogger("promptvet").level) == ([], logging.ERROR)


def test_a_program_with_no_logging_still_sees_warnings(project, monkeypatch, capfd):
    monkeypatch.setattr(logging.getLogger("promptvet"), "propagate", False)
    monkeypatch.setattr(logging.getLogger("promptvet"), "handlers", [])
    (warning,) = promptvet.evaluate("experiment.yaml", split="all").warnings
    assert capfd.readouterr().err == f"{warning}\n"


def test_two_runs_on_two_threads_keep_their_warnings_to_themselves(project, server):
    project.write("other.yaml", project.settings | {"model": "other", "models": {"other": project.model("other")}})
    project.eval()
    both_going = threading.Barrier(2, timeout=PATIENCE_SECONDS)

    class Rendezvous(promptvet.Watcher):
        """Holds a run at its first progress until the other has got there too."""

        has_met = False

        def progress(self, phase, done, total, spent):
            if not self.has_met:
                self.has_met = True
                both_going.wait()

    server.script = lambda request: completion("unsure", "length" if request["model"] == "other" else "stop")
    with ThreadPoolExecutor(2) as threads:
        whole = threads.submit(promptvet.evaluate, "experiment.yaml", split="all", watcher=Rendezvous())
        cut_short = threads.submit(promptvet.evaluate, "other.yaml", watcher=Rendezvous())
    assert kinds(whole.result().warnings) == ["warning.shows_held_out"]
    assert kinds(cut_short.result().warnings) == ["warning.truncated"]


@pytest.mark.parametrize(
    ("kind", "english", "headline", "step"),
    [
        ("warning.truncated", Notice("verdict.prompt_ignored").english, "headline.better", "next.confirmed"),
        ("warning.shows_held_out", Notice("verdict.prompt_ignored").english, "headline.better", "next.confirmed"),
    ],
)
def test_rewording_a_warning_changes_no_headline_or_next_step(project, server, kind, english, headline, step):
    server.script = right_when(lambda request: "MAGIC" in request.prompt)
    project.variants("MAGIC")
    run_id = promptvet.vet("experiment.yaml", prompts="variant0.md").run
    with open_journal() as journal:
        header = journal.header(run_id)
        header.warnings = [Notice.restore(kind, {}, english)]
        journal.save_header(header)

    advice = Notice(step, run=run_id, update="")
    page, shown = text_of(written()), project.run("show").out
    assert english.replace("`", "") in page and english in shown
    assert Notice(headline) in page
    assert advice.replace("`", "") in page and advice in shown
