import logging
import re
import threading

import pytest
from promptvet.runs.warning_log import keeping_warnings, warnings_so_far

import promptvet
from promptvet.runs import session
from support import Raw, form, right_when, tickets

log = logging.getLogger("promptvet.anywhere")
REFUSAL = "Sorry, I can't help with that."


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
    assert ("one and the same answer" in ran.err) == (command[0] != "eval")
    shown = refuser.run("show").out
    assert [each for each in printed(ran) if each not in shown] == []


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"train_only": True}, {"baseline": "old.json"}])
def test_vet_warns_that_refusing_pays_and_that_the_judge_is_uncalibrated(refuser, options):
    if "baseline" in options:
        refuser.eval("--split", "all", "--save-baseline", "old.json")
    warnings = str(promptvet.vet("experiment.yaml", prompts="variant0.md", **options).warnings)
    assert "A fixed refusal" in warnings
    assert "is uncalibrated" in warnings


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
    assert (result.verdict, result.spent.calls) == ("confirmed", least)
    assert "A fixed refusal" in str(result.warnings)


@pytest.mark.slow
def test_a_confirm_keeps_the_doubts_of_its_search(refuser):
    refuser.optimize()
    refuser.write("fresh.jsonl", tickets(range(200, 210)))
    assert "is the model under test" in str(promptvet.confirm(cases="fresh.jsonl").warnings)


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
    session.Mirror.return_value.finish.side_effect = lambda wait: log.warning("Too late.")
    assert promptvet.evaluate("experiment.yaml").warnings == promptvet.show().warnings == ["Too late."]


def test_a_program_that_turns_the_log_down_gets_warnings_only_in_the_result(caplog):
    caplog.set_level(logging.ERROR, "promptvet")
    caplog.handler.setLevel(logging.NOTSET)
    with keeping_warnings():
        log.warning("%d cases", 3)
        assert [each.say() for each in warnings_so_far()] == ["3 cases"]
    assert (caplog.records, logging.getLogger("promptvet").level) == ([], logging.ERROR)


def test_a_program_with_no_logging_still_sees_warnings(monkeypatch, capsys):
    monkeypatch.setattr(logging.getLogger("promptvet"), "propagate", False)
    monkeypatch.setattr(logging.getLogger("promptvet"), "handlers", [])
    with keeping_warnings():
        log.warning("Look out.")
    assert capsys.readouterr().err == "Look out.\n"


def test_a_run_on_another_thread_keeps_its_warnings_to_itself():
    with keeping_warnings():
        other = threading.Thread(target=keeping_warnings()(lambda: log.warning("Not ours.")))
        other.start()
        other.join()
        assert warnings_so_far() == []
