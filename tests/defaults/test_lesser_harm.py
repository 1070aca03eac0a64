"""The advice where the baseline breaks a veto too."""

import re
import shlex
from pathlib import Path

import pytest

import promptvet
from support import kinds, tickets

VETO = "no promises"


@pytest.fixture
def project(project):
    veto = {"type": "not-contains", "value": "guarantee", "veto": True, "weight": 0}
    project.configure(metrics={"correct": {"type": "contains"}, VETO: veto})
    project.variants("EDIT")
    return project


def script(project, old, new, is_right=lambda number: True):
    """The two prompts make a promise on the tickets in `old` and `new`. The new one is right where `is_right`."""

    def reply(request):
        is_new = "EDIT" in request.prompt
        answer = request.label if not is_new or is_right(request.number) else "unsure"
        return answer + (" guarantee" if request.number in (new if is_new else old) else "")

    project.server.script = reply


def vet(**options):
    return promptvet.vet("experiment.yaml", prompts="variant0.md", **options)


def command_in(text):
    return re.search(r"promptvet (export [^`\n]*)", text)[1]


MANY = [*range(25), *range(100, 130)]


@pytest.mark.parametrize("lang", ["en", "zh"])
@pytest.mark.parametrize("command", [["optimize"], ["vet", "--prompt", "variant0.md"]])
@pytest.mark.parametrize(
    ("old", "new", "counts", "is_proven"),
    [
        (MANY, [1, 101, 102], [(25, 1), (30, 2)], True),
        (MANY, [1], [(25, 1)], True),
        (MANY, [101], [(30, 1)], True),
        ([1, 2, 101, 102], [101], [(2, 1)], False),
    ],
)
def test_the_printed_command_ships_the_lesser_harm(project, lang, command, old, new, counts, is_proven):
    script(project, old, new)
    ran = project.run(command[0], "experiment.yaml", *command[1:], "--lang", lang)
    result = promptvet.show()
    both = [reason.arguments for reason in result.reasons if reason.kind == "verdict.both_break"]
    assert (ran.code, result.verdict) == (1, "vetoed")
    assert [(arguments["baseline"], arguments["winner"]) for arguments in both] == counts
    (advice,) = {command_in(line) for line in [*ran.out.splitlines(), *result.reasons] if "promptvet export" in line}
    assert ("--unconfirmed" not in advice, "veto: no-worse" in ran.out) == (is_proven, True)
    assert project.run(*shlex.split(advice)).code == 0
    assert Path("prompt.md").read_text() == "EDIT"


@pytest.mark.parametrize("saved", [None, "saved.json"])
def test_a_search_keeps_the_lesser_harm_though_it_scores_less(project, saved):
    script(project, range(5), [1], is_right=lambda number: number not in range(10, 16))
    if saved:
        project.eval("--split", "all", "--save-baseline", saved)
    result = promptvet.optimize("experiment.yaml", baseline=saved)
    assert result.winner.train.score < result.baseline.train.score
    assert "verdict.lesser_harm" in kinds(result.reasons)


@pytest.mark.slow
def test_confirm_and_the_reports_advise_it_until_a_later_run_finds_worse(project):
    script(project, [*MANY, *range(200, 220)], [101, 201, *range(300, 400)])
    first = vet()
    second = promptvet.confirm(cases=project.write("fresh.jsonl", tickets(range(200, 240))))
    for name in ("report.md", "report.html"):
        assert f"promptvet export {second.run} --accept-veto" in promptvet.report(out=name).read_text()
    assert project.run(*shlex.split(command_in("\n".join(second.reasons)))).code == 0

    project.write("prompt.md", "Route the ticket.")
    third = promptvet.confirm(cases=project.write("more.jsonl", tickets(range(300, 400))))
    assert "verdict.lesser_harm" not in kinds(third.reasons)
    assert f"promptvet report {third.run}" in promptvet.report(first.run, out="report.md").read_text()


@pytest.mark.parametrize(
    ("old", "new", "is_right", "options"),
    [
        ([1, 2, 101], [1, 101, 102], lambda number: True, {}),
        ([1, 101], [1, 101], lambda number: True, {}),
        ([1, 2, 101, 102], [1, 101], lambda number: number < 100, {}),
        (MANY, [1], lambda number: True, {"train_only": True}),
    ],
    ids=["worse when held out", "no better at all", "regressed", "train only"],
)
def test_no_command_is_given_where_there_is_no_lesser_harm_to_export(project, old, new, is_right, options):
    script(project, old, new, is_right)
    result = vet(**options)
    assert (result.verdict, "verdict.both_break" in kinds(result.reasons)) == ("vetoed", True)
    assert "promptvet export" not in project.run("show").out
