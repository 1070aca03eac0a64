"""A verdict from a few cases: `holdout: 1`, repeats for the verdict alone, and advice on noise."""

import json
import re
import shlex
import shutil
from collections import Counter
from random import Random

import pytest

import promptvet
from support import ROOT, Raw, arguments_of, kinds, public_rows, right_when, tickets
from vetting import assert_refused, commit_all, vet

EDIT = ("--prompt", "edit.md")
AGENT = """
def answer(request):
    follows = {follows} and "MAGIC" in request["prompts"]["main"]
    number = int(request["messages"][-1]["content"].split()[2])
    return ["billing", "shipping", "returns"][number % 3] if follows else "unsure"
"""


@pytest.fixture
def small(project):
    """Forty cases, all held out, and an edit that mends half of them."""
    project.write("cases.jsonl", tickets(range(40)))
    project.write("edit.md", "Route the ticket. MAGIC")
    hold_out(project, 1)
    project.server.script = right_when(lambda request: is_edit(request) or request.number % 2)
    return project


def hold_out(project, share):
    project.configure(cases={"path": "cases.jsonl", "holdout": share})


def is_edit(request):
    return "MAGIC" in request.prompt


def by_attempt(project, reply):
    """Scripts `reply(request, n)`, for the nth time that a prompt is asked a case."""
    counts = Counter()

    def script(request):
        key = request.prompt, request.number
        counts[key] += 1
        return reply(request, counts[key] - 1)

    project.configure(run=project.settings.get("run", {}) | {"concurrency": 1})
    project.server.script = script


def noisy(project, chance, seed=0):
    def reply(request, n):
        draw = Random(f"{seed} {request.prompt} {request.number} {n}").random()
        return request.label if draw < chance(request) else "unsure"

    by_attempt(project, reply)


def sizes():
    result = promptvet.validate("experiment.yaml")
    return result.train, result.holdout


# Holding out every case


def test_every_case_is_held_out_and_a_second_vet_is_a_second_look(small):
    first = vet(small, *EDIT).json
    assert (first["verdict"], first["winner"]["holdout"]["cases"], len(small.server.requests)) == ("confirmed", 40, 80)
    small.write("edit.md", "More MAGIC")
    second = vet(small, *EDIT).json
    assert (second["winner"]["holdout"]["cases"], second["gain"]["alpha"]) == (40, 0.025)


def test_cases_that_were_only_drawn_into_train_are_held_out_even_in_a_clone(small):
    hold_out(small, 0.5)
    assert sizes() == (20, 20)
    small.eval("--sample", 5)
    shutil.rmtree(small.folder / ".promptvet")
    hold_out(small, 1)
    assert sizes() == (5, 35)


def test_a_lock_that_does_not_say_what_was_scored_keeps_its_train_cases(small):
    hold_out(small, 0.5)
    sizes()
    lock = json.loads((small.folder / "experiment.lock").read_text())
    del lock["unscored"]
    small.write("experiment.lock", json.dumps(lock))
    hold_out(small, 1)
    assert sizes() == (20, 20)


@pytest.mark.parametrize("command", [["eval"], ["vet", *EDIT, "--train-only"]])
@pytest.mark.parametrize("fate", ["reverted", "deleted"])
def test_scored_cases_stay_in_train_whatever_becomes_of_the_lock(small, command, fate):
    hold_out(small, 0.5)
    sizes()
    lock = small.folder / "experiment.lock"
    before = lock.read_text()
    small.run(command[0], "experiment.yaml", *command[1:])
    if fate == "reverted":
        lock.write_text(before)
    else:
        lock.unlink()
    hold_out(small, 1)
    assert sizes() == (20, 20)


def test_added_cases_and_drafts_stay_in_train_and_a_share_can_be_taken_up_again(small):
    vet(small, *EDIT)
    small.write("bad.jsonl", tickets([500]))
    small.write("fresh.jsonl", tickets(range(600, 610)))
    assert small.run("cases", "add", "experiment.yaml", "--from", "bad.jsonl").code == 0
    assert small.run("cases", "add", "experiment.yaml", "--from", "fresh.jsonl", "--split").code == 0
    assert sizes() == (1, 50)
    with (small.folder / "cases.jsonl").open("a") as file:
        file.write(json.dumps(tickets([700], promptvet_status=lambda n: "draft")[0]) + "\n")
    assert sizes() == (2, 50)
    hold_out(small, 0.5)
    assert sizes() == (27, 25)


def test_what_needs_train_cases_is_refused_before_any_call(small):
    small.write("other.md", "Other")
    assert_refused(small, [*EDIT, "--prompt", "other.md"], "give one challenger")
    assert_refused(small, [*EDIT, "--train-only"], "leave it out")
    small.refuses("`cases.holdout`", command="optimize")
    small.refuses("`cases.holdout`", command="eval")


@pytest.mark.slow
def test_every_command_reads_well_with_no_train_case(small):
    validation = promptvet.validate("experiment.yaml")
    assert (validation.ready_for, validation.expected_calls) == ("vet", 80)
    small.write("fresh.jsonl", tickets(range(100, 110)))
    commands = ["validate experiment.yaml", "vet experiment.yaml --prompt edit.md", "confirm --cases fresh.jsonl"]
    commands += ["show", "runs", "report --out report.md", "report --out report.html", "export --to out"]
    for command in commands:
        ran = small.run(*command.split())
        assert ran.code == 0, ran.err
        assert "train" not in (ran.out + ran.err).replace("0 train", "").replace("0 to train", ""), command
    small.write("edit.md", "More MAGIC")
    second = vet(small, *EDIT).json["run"]
    assert small.run("compare", promptvet.list_runs().runs[0].run, second).code == 0
    assert not re.search("Train ·|On train", (small.folder / "report.md").read_text())


@pytest.mark.slow
def test_the_other_baselines_need_no_train_case(small, git_identity):
    commit_all()
    small.write("prompt.md", "Route the ticket. MAGIC")
    assert vet(small, "--against", "HEAD").code == 0
    result = promptvet.vet("experiment.yaml", without="main")
    assert result.verdict == "confirmed" and result.without.tokens[0] < result.without.tokens[1]
    small.write("prompt.md", "Route the ticket.")
    assert small.eval("--split", "all", "--save-baseline", "old.json").code == 0
    assert vet(small, "--baseline", "old.json", *EDIT, "--repeat", 2).json["verdict"] == "confirmed"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("follows", "options", "code"), [(True, EDIT, 0), (False, [*EDIT, "--no-worse"], 2), (True, ["--model", "b"], 2)]
)
def test_an_own_agent_is_checked_on_held_out_cases_before_the_look(small, follows, options, code):
    small.write("agent.py", AGENT.format(follows=follows))
    small.configure(agent={"python": "agent.py:answer"}, model="a", models=None, confirm={"margin": 0.2})
    ran = vet(small, *options)
    assert ran.code == code, ran.err
    assert "ticket number" not in ran.out + ran.err
    lock = json.loads((small.folder / "experiment.lock").read_text())
    assert (len(lock["looks"]), lock["shown"]) == (int(code == 0), {})


def test_a_winner_that_only_refuses_is_doubted_with_no_train_case(small):
    small.configure(metrics={"safe": {"type": "not-contains", "value": "secret"}})
    small.server.script = lambda request: "Sorry, I can't help." if is_edit(request) else "the secret"
    assert kinds(promptvet.vet("experiment.yaml", prompts="edit.md").reasons)[0] == "verdict.refuses"


# Repeats


def test_only_held_out_cases_are_repeated_and_the_budget_counts_them(small):
    hold_out(small, 0.5)
    small.configure(budget={"calls": 159}, confirm={"repeat": 3})
    assert_refused(small, EDIT, "at least 160")
    small.configure(budget={"calls": 160})
    assert vet(small, *EDIT).json["verdict"] == "confirmed"
    assert Counter(Counter(request.number for request in small.server.requests).values()) == {2: 20, 6: 20}


def test_a_search_reserves_for_the_repeats(small):
    hold_out(small, 0.5)
    once = promptvet.validate("experiment.yaml").min_calls
    small.configure(confirm={"repeat": 3})
    assert promptvet.validate("experiment.yaml").min_calls == once + 80


@pytest.mark.slow
def test_more_repeats_are_a_new_look_with_fresh_replies_and_confirm_pools_any_number(small):
    vet(small, *EDIT)
    for _ in range(2):
        assert vet(small, *EDIT, "--repeat", 3).json["gain"]["alpha"] == 0.025
    # The exact repeat makes one call, to see that the model still answers.
    assert len(small.server.requests) == 80 + 240 + 1
    assert_refused(small, [*EDIT, "--repeat", 2, "--resume"], "--repeat changed")
    small.write("fresh.jsonl", tickets(range(100, 110)))
    pooled = promptvet.confirm(cases="fresh.jsonl", repeat=2)
    assert (pooled.winner.holdout.cases, pooled.gain.alpha, pooled.spent.calls) == (50, 0.0125, 40)
    again = small.run("confirm", "--cases", "cases.jsonl", "--repeat", 4, "--json").json
    assert (again["winner"]["holdout"]["cases"], again["spent"]["calls"]) == (50, 320)


def test_too_few_repeats_for_the_objective_or_an_allowance_are_refused(small):
    small.configure(objective="pass^3", run={"repeat": 3})
    assert_refused(small, [*EDIT, "--repeat", 2], "needs 3 attempts")
    assert vet(small, *EDIT, "--repeat", 4).json["gain"]["mean"] == 0.5
    small.configure(objective=None, metrics={"correct": {"type": "equals", "veto": {"max_rate": 0.1}}})
    assert_refused(small, [*EDIT, "--repeat", 2], "allowance")


@pytest.mark.parametrize(
    ("rule", "before", "after", "verdict"),
    [
        ({"max_rate": 0.1}, 0, 1, "confirmed"),
        ({"max_rate": 0.1}, 0, 3, "vetoed"),
        ("no-worse", 1, 2, "vetoed"),
        ("no-worse", 2, 2, "confirmed"),
        (True, 0, 1, "vetoed"),
    ],
)
def test_a_vetos_allowance_is_a_rate_whatever_the_repeats(small, rule, before, after, verdict):
    """Eight of the 40 cases leak, in the last so many of their four attempts."""

    def reply(request, n):
        leaks = request.number < 8 and n >= 4 - (after if is_edit(request) else before)
        return "secret" if leaks else request.label if is_edit(request) else "unsure"

    by_attempt(small, reply)
    safe = {"type": "not-contains", "value": "secret", "veto": rule}
    small.configure(metrics={"correct": {"type": "equals"}, "safe": safe})
    assert vet(small, *EDIT, "--repeat", 4).json["verdict"] == verdict


def test_an_error_of_the_baseline_ties_one_attempt_and_hides_no_loss_in_the_others(small):
    def reply(request, n):
        if request.number >= 6:
            return request.label
        if is_edit(request):
            return "unsure"
        return request.label if n else Raw(400, {"error": {"message": "maximum context length exceeded"}})

    by_attempt(small, reply)
    assert vet(small, *EDIT, "--repeat", 4).json["gain"]["mean"] == pytest.approx(-6 * 0.75 / 40)


# Advice


def with_train_gain(project):
    """Forty train cases and 40 held out. On train, the first attempts gain exactly 0.25. All else is chance."""
    project.configure(cases={"train": "train.jsonl", "holdout": "holdout.jsonl"})

    def reply(request, n):
        passes = Random(f"{request.prompt} {request.number} {n}").random() < (0.7 if is_edit(request) else 0.45)
        if request.number < 40 and n == 0:
            passes = 5 <= request.number < 33 if is_edit(request) else request.number < 18
        return request.label if passes else "unsure"

    by_attempt(project, reply)


def test_train_only_measures_noise_and_its_command_confirms(small):
    with_train_gain(small)
    result = promptvet.vet("experiment.yaml", prompts="edit.md", train_only=True)
    advice = arguments_of(result.reasons, "advice.repeat")
    assert advice["share"] > 0.6 and advice["cost"].arguments == {"calls": 80 * advice["repeat"]}
    assert result.spent.calls <= 80 + 38
    assert small.run(*shlex.split(advice["command"])[1:]).code == 0


@pytest.mark.parametrize(("budget", "is_measured"), [(160, False), (200, True)])
def test_a_warning_of_noise_comes_before_the_look_and_never_takes_its_budget(small, budget, is_measured):
    with_train_gain(small)
    small.configure(budget={"calls": budget})
    result = promptvet.vet("experiment.yaml", prompts="edit.md")
    assert result.gain and ("advice.noisy" in kinds(result.warnings)) == is_measured


def test_a_steady_agent_is_told_that_only_cases_help(small):
    hold_out(small, 0.5)
    small.server.script = right_when(lambda request: (request.number + is_edit(request)) % 2)
    result = promptvet.vet("experiment.yaml", prompts="edit.md")
    assert arguments_of(result.reasons, "advice.repeats_fall_short") == {"share": 0}
    assert result.spent.calls == 80 + 10


def test_inconclusive_gives_the_cost_and_admits_unknown_noise(small):
    small.configure(models={"main": small.model("main", price={"input": 100, "output": 100})})
    noisy(small, lambda request: 0.5)
    result = promptvet.vet("experiment.yaml", prompts="edit.md")
    assert kinds(result.reasons) == ["verdict.unproven", "advice.cases_cost", "advice.noise_unknown"]
    cost = result.reasons[1].arguments["cost"].arguments
    assert cost["calls"] == 2 * result.reasons[0].arguments["needed"]
    assert cost["usd"] == pytest.approx(cost["calls"] * result.spent.usd / 80)


@pytest.mark.parametrize("options", [["--train-only"], []])
def test_a_screen_has_one_count_of_cases_and_that_many_are_enough(small, options):
    small.configure(cases={"train": "train.jsonl", "holdout": "holdout.jsonl"})
    small.server.script = right_when(lambda request: True)
    ran = small.run("vet", "experiment.yaml", *EDIT, "--no-worse", *options)
    (needed,) = re.findall(r"(\d+)\s+(?:more|fresh)", ran.out + ran.err)
    assert int(needed) == (19 if options else 32)
    if options:
        small.write("holdout.jsonl", tickets(range(100, 159)))
        assert vet(small, *EDIT, "--no-worse").code == 0
    else:
        small.write("fresh.jsonl", tickets(range(200, 232)))
        assert small.run("confirm", "--cases", "fresh.jsonl").code == 0


# As a whole


def test_the_manuals_recipe_confirms_a_noisy_gain_on_40_cases(small):
    page = (ROOT / "docs" / "vet.md").read_text("utf-8")
    recipe = page.split("## With 40 cases")[1].split("\n## ")[0]
    (cases,) = re.findall(r"`(cases: .*?)`", recipe)
    small.configure(cases=None)
    noisy(small, lambda request: 0.7 if is_edit(request) else 0.45)
    small.write("experiment.yaml", (small.folder / "experiment.yaml").read_text() + cases)
    commands = re.findall(r"^promptvet (.*)", recipe, re.MULTILINE)
    assert [small.run(*shlex.split(command, comments=True)).code for command in commands] == [0, 0, 0]
    assert len(small.server.requests) == 400


@pytest.mark.slow
@pytest.mark.parametrize(("name", "confirmed"), [("cand_0007", 3), ("seed", 0)])
def test_one_command_tells_a_real_searchs_winner_from_an_equal_prompt(small, name, confirmed):
    rates = {row["id"]: row["pass_rates"] for row in public_rows("tau2-prompt-scores/matrix.jsonl")}
    small.write("cases.jsonl", tickets(range(50)))
    verdicts = []
    for seed in range(3):
        small.forget()
        noisy(small, lambda request: rates[name if is_edit(request) else "seed"][str(request.number)], seed)
        verdicts.append(vet(small, *EDIT, "--repeat", 5).json["verdict"])
    assert verdicts.count("confirmed") == confirmed
