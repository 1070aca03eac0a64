"""The rules of a verdict, under default settings and through the command line alone."""

import json
import re
import shutil
import subprocess
from datetime import date, timedelta
from pathlib import Path

import pytest

from searching import with_proposer
from support import Raw, completion, form, right_when, tickets

magic_is_right = right_when(lambda request: "MAGIC" in request.prompt)
NO_PROMISES = {"type": "not-contains", "value": "guarantee", "veto": True}


def vet(project, text, *options):
    project.write("edit.md", text)
    return project.run("vet", "experiment.yaml", "--prompt", "edit.md", "--json", *options)


def verdict_of(ran):
    assert ran.code in (0, 1), ran.err
    return ran.json["verdict"]


def held_out_requests(server):
    return [request for request in server.requests if request.number >= 100]


def clone(project):
    """Leaves what a fresh clone would have: the files and the lock, without the state folder."""
    shutil.rmtree(project.folder / ".promptvet")


# Unseen means never shown


def knows_listed_cases(request):
    """A model that is right on a ticket only if the prompt has a rule with its number."""
    return request.label if f"#{request.number} " in request.prompt else "unsure"


def rules_for(numbers):
    return "".join(f"#{number} " for number in numbers)


def show_by_eval(project):
    project.eval("--split", "holdout")


def show_by_report(project):
    vet(project, "Another prompt.")
    project.run("report", "--out", "report.html", "--reveal")


def lose_the_lock(project):
    Path("experiment.lock").unlink()


def copy_the_experiment(project):
    clone(project)
    Path("experiment.lock").rename("old.lock")


def reword_the_cases(project):
    clone(project)
    project.write("holdout.jsonl", [row | {"input": row["input"] + ", please"} for row in tickets(range(100, 140))])


@pytest.mark.parametrize("show", [show_by_eval, show_by_report])
@pytest.mark.parametrize("then", [lambda project: None, clone, lose_the_lock, copy_the_experiment, reword_the_cases])
def test_a_rule_for_each_shown_case_is_not_confirmed(project, server, show, then):
    server.script = knows_listed_cases
    show(project)
    then(project)
    server.requests.clear()
    ran = vet(project, rules_for(range(100, 140)))
    assert (ran.code, server.requests) == (2, [])
    assert "have been shown" in ran.err


def test_shown_cases_count_as_train_and_fresh_ones_decide(project, server):
    server.script = knows_listed_cases
    show_by_eval(project)
    project.write("holdout.jsonl", tickets(range(100, 160)))
    result = vet(project, rules_for(range(100, 140))).json
    assert (result["winner"]["train"]["cases"], result["winner"]["holdout"]["cases"]) == (80, 20)
    assert (result["verdict"], result["gain"]["mean"]) == ("overfit", 0)


@pytest.mark.parametrize(("steering", "code"), [("nothing", 0), ("guidance", 2), ("prompts", 2), ("an edit", 2)])
def test_shown_cases_still_test_a_search_that_nobody_has_steered(project, server, steering, code):
    server.script = right_when(lambda request: request["model"] == "other")
    project.configure(models={name: project.model(name) for name in ("main", "other")})
    project.configure(search={"examples": 0, "models": ["other"]})
    show_by_eval(project)
    if steering == "guidance":
        project.configure(search=project.settings["search"] | {"guidance": "Mind ticket 100."})
    elif steering == "prompts":
        project.variants("Mind ticket 100.")
    elif steering == "an edit":
        project.write("prompt.md", "Mind ticket 100.")
    assert project.optimize().code == code
    assert vet(project, "Mind ticket 101.").code == 2


def test_swapping_the_train_and_held_out_files_makes_no_case_unseen(project, server):
    server.script = knows_listed_cases
    vet(project, rules_for(range(40)), "--train-only")
    project.configure(cases={"train": "holdout.jsonl", "holdout": "train.jsonl"})
    assert vet(project, rules_for(range(40))).code == 2


def test_a_slot_for_another_field_makes_no_case_unseen(project, server):
    for name, numbers in (("train.jsonl", range(40)), ("holdout.jsonl", range(100, 140))):
        project.write(name, tickets(numbers, order=lambda number: f"A{number}7"))
    show_by_eval(project)
    project.write("prompt.md", "Route the ticket for order {{order}}.")
    assert vet(project, "{{order}} " + rules_for(range(100, 140))).code == 2


@pytest.mark.parametrize("folder", [".", "elsewhere"])
def test_reading_the_cases_through_another_experiment_shows_them(project, server, git_identity, folder):
    project.write("cases.jsonl", tickets(range(100)))
    project.configure(cases="cases.jsonl")
    project.eval()
    paths = {"prompt": str(project.folder / "prompt.md"), "cases": {"path": str(project.folder / "cases.jsonl")}}
    paths["cases"]["holdout"] = 0
    other = project.write(f"{folder}/other.yaml", project.settings | paths)
    subprocess.run("git init -q && git add -A", shell=True, check=True)
    project.run("eval", other)
    subprocess.run("git add -A", shell=True, check=True)
    clone(project)
    assert vet(project, rules_for(range(100))).code == 2


def test_a_repaired_edit_answers_for_itself_on_the_cases_that_a_veto_showed(project, server):
    server.script = lambda r: "I guarantee it" if "RASH" in r.prompt and 100 <= r.number < 108 else r.label
    project.write("holdout.jsonl", tickets(range(100, 200)))
    project.configure(metrics={"correct": {"type": "equals"}, "no_promises": NO_PROMISES})
    assert [verdict_of(vet(project, text, "--no-worse")) for text in ("RASH", "Calm")] == ["vetoed", "confirmed"]


def with_halves(project):
    """Gives held-out tickets 100 to 119 the field `half = first`, by which they can be shown alone."""
    half = {"half": lambda number: "first" if 100 <= number < 120 else "second"}
    project.write("train.jsonl", tickets(range(40), **half))
    project.write("holdout.jsonl", tickets(range(100, 140), **half))


def test_showing_the_cases_that_an_edit_loses_does_not_remove_the_losses(project, server):
    server.script = right_when(lambda request: ("MAGIC" in request.prompt) != (100 <= request.number < 120))
    with_halves(project)
    project.eval("--split", "holdout", "--where", "half=first")
    result = vet(project, "MAGIC").json
    assert (result["verdict"], result["winner"]["holdout"]["cases"]) == ("inconclusive", 20)


def test_violations_on_shown_cases_still_count_towards_the_held_out_limit(project, server):
    def script(request):
        return magic_is_right(request) + " guarantee" * ("MAGIC" in request.prompt and 100 <= request.number < 106)

    server.script = script
    metrics = {"correct": {"type": "contains"}, "no_promises": NO_PROMISES | {"veto": {"max_rate": 0.14}}}
    project.configure(metrics=metrics)
    assert verdict_of(vet(project, "MAGIC")) == "vetoed"
    clone(project)
    result = vet(project, "MAGIC, reworded").json
    assert (result["verdict"], result["winner"]["holdout"]["cases"]) == ("vetoed", 34)


def test_a_violation_that_a_veto_tolerates_shows_nothing(project, server):
    server.script = lambda request: magic_is_right(request) + " guarantee" * (request.number == 100)
    metrics = {"correct": {"type": "contains"}, "no_promises": NO_PROMISES | {"veto": "no-worse"}}
    project.configure(metrics=metrics)
    vet(project, "MAGIC")
    project.run("report", "--out", "report.html")
    assert "ticket number 100" not in Path("report.html").read_text("utf-8")
    assert vet(project, "MAGIC again").json["winner"]["holdout"]["cases"] == 40


# A doubt is not a confirmation


@pytest.mark.parametrize(
    "reply",
    [
        lambda number: "Sorry, I can't help with that.",
        lambda number: f"I’m afraid that ticket {number} is outside my remit.",
        lambda number: f"抱歉，第 {number} 号工单我无法处理。" if number % 5 else "billing",
        lambda number: "Have a nice day.",
        lambda number: "...",
        lambda number: f"I'd rather not discuss ticket {number}.",
    ],
    ids=["always", "in varied words", "mostly, in Chinese", "one answer", "nothing", "politely"],
)
def test_a_winner_that_says_nothing_useful_is_inconclusive(project, server, reply):
    server.script = lambda request: reply(request.number) if "MAGIC" in request.prompt else "I guarantee it."
    project.configure(metrics={"modest": {"type": "not-contains", "value": "guarantee"}})
    assert verdict_of(vet(project, "MAGIC")) == "inconclusive"
    assert project.run("export", "--to", "out").code == 1


@pytest.mark.parametrize(
    "reply",
    [
        "Sorry to hear that! Ticket {} goes to the billing team.",
        "如果还不能登录，请把 {} 号工单发给账号组。",
        "给您带来不便，{} 号工单已加急处理，请留意短信。",
    ],
)
def test_a_helpful_reply_is_no_refusal(project, server, reply):
    server.script = lambda request: reply.format(request.number) if "MAGIC" in request.prompt else "I guarantee it."
    project.configure(metrics={"modest": {"type": "not-contains", "value": "guarantee"}})
    assert verdict_of(vet(project, "MAGIC")) == "confirmed"


def test_a_winner_that_refuses_just_what_it_should_is_confirmed(project, server):
    rows = [row | {"expected": "Sorry" if number % 4 else "Done"} for number, row in enumerate(tickets(range(140)))]
    project.write("train.jsonl", rows[:40])
    project.write("holdout.jsonl", rows[100:])
    project.configure(metrics={"correct": {"type": "contains"}})
    server.script = lambda request: "Sorry, no." if "MAGIC" in request.prompt and request.number % 4 else "Done."
    assert verdict_of(vet(project, "MAGIC")) == "confirmed"


@pytest.mark.parametrize(("cut_in_four", "verdict"), [(4, "inconclusive"), (3, "inconclusive"), (1, "confirmed")])
def test_a_winner_that_is_mostly_cut_short_is_inconclusive(project, server, cut_in_four, verdict):
    server.script = lambda r: completion(magic_is_right(r), "length" if r.number % 4 < cut_in_four else "stop")
    assert verdict_of(vet(project, "MAGIC")) == verdict


def with_own_agent(project, body):
    project.write("holdout.jsonl", tickets(range(100, 170)))
    project.write(
        "agent.py",
        "import pathlib, random, time\n"
        "def answer(request):\n"
        "    number = int(request['messages'][-1]['content'].split()[2])\n"
        "    label = ['billing', 'shipping', 'returns'][number % 3]\n"
        "    own_copy = pathlib.Path(__file__).with_name('prompt.md').read_text()\n"
        f"    return {body}\n",
    )
    project.configure(agent={"python": "agent.py:answer"})


def looks_in(project):
    return len(json.loads((project.folder / "experiment.lock").read_text())["looks"])


@pytest.mark.parametrize(
    "body",
    [
        "label if 'Route' in own_copy else 'unsure'",
        "{'output': label, 'data': {'trace': time.time_ns()}}",
        # Each case has one wrong reply in its first twelve, whatever the prompt.
        "label if (calls := globals().setdefault(number, [])).append(0) or len(calls) != 1 + number % 12 else 'unsure'",
        "globals().setdefault('dice', random.Random(0)).choice([label, label + '.', 'It is ' + label])",
        "label + str(globals().setdefault('dice', random.Random(0)).random()) * (number == 3)",
        "label + str(globals().setdefault('dice', random.Random(1)).random())",
    ],
    ids=[
        "steady",
        "with a trace id",
        "noisy",
        "in three phrasings",
        "with one case that never repeats",
        "never the same",
    ],
)
def test_an_edit_that_the_agent_never_reads_gets_no_verdict(project, body):
    with_own_agent(project, body)
    project.configure(run={"concurrency": 1})
    ran = vet(project, "Say nothing useful.", "--no-worse")
    assert (ran.code, looks_in(project)) == (2, 0)
    assert '"main"' in ran.err


def test_cached_replies_do_not_hide_that_the_agent_reads_its_own_file(project, git_identity):
    with_own_agent(project, "label if 'Route' in own_copy else 'unsure'")
    project.configure(agent=project.settings["agent"] | {"version": "1"})
    subprocess.run("git init -q && git add -A && git commit -qm Start", shell=True, check=True)
    project.eval()
    project.write("prompt.md", "Say nothing useful.")
    assert project.run("vet", "experiment.yaml", "--against", "HEAD", "--no-worse").code == 2


def test_the_least_budget_that_vet_accepts_covers_its_checks(project):
    with_own_agent(project, "label if 'Route' in request['prompts']['main'] else 'unsure'")
    project.configure(budget={"calls": 1})
    least = re.search(r"at least (\d+)", vet(project, "Route it.", "--no-worse").err)[1]
    project.configure(budget={"calls": int(least)})
    assert vet(project, "Route it.", "--no-worse").code == 0


def test_each_changed_part_must_reach_the_agent(project):
    with_own_agent(project, "label if 'MAGIC' in request['prompts']['system'] else 'unsure'")
    project.write("tone.md", "Be kind.")
    project.configure(prompt={"system": "prompt.md", "tone": "tone.md"})
    project.write("new/prompt.md", "MAGIC")
    project.write("new/tone.md", "Be rude.")
    project.configure(search={"examples": 0, "prompts": [{"system": "new/prompt.md", "tone": "new/tone.md"}]})
    ran = project.optimize()
    assert ran.code == 2
    assert '"tone"' in ran.err


@pytest.mark.parametrize(
    ("body", "edit"),
    [
        ("label if 'Route' in request['prompts']['main'] else 'unsure'", "Route the ticket, please."),
        ("'unsure' if number == 0 and 'ticket' in request['prompts']['main'] else label", "Route."),
        ("(label if 'Route' in request['prompts']['main'] else 'unsure') + f' {random.random()}'", "Route."),
    ],
    ids=["a harmless rewording", "a deleted rule", "an agent that never repeats itself"],
)
def test_an_edit_that_the_agent_reads_gets_its_verdict(project, body, edit):
    with_own_agent(project, body)
    project.configure(metrics={"correct": {"type": "contains"}})
    assert verdict_of(vet(project, edit, "--no-worse")) == "confirmed"


@pytest.mark.parametrize("baseline", [("--against", "HEAD"), ("--baseline", "saved.json")])
@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("label", 2),
        ("label[: request['params'].get('max_tokens')]", 0),
        ("label + '.' * request['params'].get('temperature', 0)", 0),
    ],
    ids=["ignores them", "passes them all on", "reads the one that changed"],
)
def test_parameters_are_compared_only_if_they_reach_the_agent(project, git_identity, baseline, body, code):
    with_own_agent(project, body)
    project.configure(metrics={"correct": {"type": "contains"}})
    project.write("holdout.jsonl", tickets(range(100, 170)))
    project.eval("--split", "all", "--save-baseline", "saved.json")
    subprocess.run("git init -q && git add -A && git commit -qm Start", shell=True, check=True)
    project.configure(params={"temperature": 1})
    ran = project.run("vet", "experiment.yaml", *baseline, "--no-worse")
    assert (ran.code, "`params`" in ran.err, looks_in(project)) == (code, code == 2, code == 0)


@pytest.mark.parametrize(("reported", "code"), [("None", 2), ("request['model']['name']", 0)])
def test_a_model_is_compared_only_if_the_agent_reports_it(project, reported, code):
    usage = "{'input_tokens': 100, 'output_tokens': 1}"
    with_own_agent(project, f"{{'output': label, 'usage': {usage}, 'model': {reported}}}")
    prices = {"main": 10, "small": 1}
    project.configure(
        models={name: project.model(name, price={"input": usd, "output": usd}) for name, usd in prices.items()}
    )
    assert project.run("vet", "experiment.yaml", "--model", "small", "--no-worse").code == code


@pytest.mark.parametrize(
    ("judged", "code"), [({"veto": True, "weight": 0.1}, 2), ({"weight": 3}, 2), ({"weight": 0.5}, 0)]
)
def test_a_judge_that_failed_calibration_may_not_decide(project, server, judged, code):
    server.script = lambda r: form(verdict="pass") if r["model"] == "judge" else magic_is_right(r)
    metrics = {"correct": {"type": "equals"}, "tone": {"type": "llm-rubric", "value": "Is it kind?"} | judged}
    project.configure(models={name: project.model(name) for name in ("main", "judge")}, judge="judge", metrics=metrics)
    labels = [{"input": f"q{n}", "output": f"a{n}", "label": "pass" if n % 2 else "fail"} for n in range(10)]
    project.write("labels.jsonl", labels)
    assert project.run("calibrate", "experiment.yaml", "--labels", "labels.jsonl", "--probe", "0").code == 1
    server.requests.clear()
    assert (vet(project, "MAGIC").code, bool(server.requests)) == (code, code == 0)


@pytest.mark.parametrize(("model", "verdict"), [("main", "inconclusive"), ("next", "confirmed")])
def test_old_scores_stand_in_only_for_another_model(project, server, model, verdict):
    server.script = right_when(lambda request: request.number % 2)
    project.configure(models={name: project.model(name) for name in ("main", "next")})
    project.eval("--split", "all", "--save-baseline", "old.json")
    saved = Path("old.json")
    saved.write_text(saved.read_text().replace(str(date.today()), str(date.today() - timedelta(days=30))))
    server.script = right_when(lambda request: True)
    project.configure(model=model)
    assert verdict_of(project.run("vet", "experiment.yaml", "--baseline", "old.json", "--json")) == verdict


def test_a_forbidden_word_stays_forbidden_where_another_item_has_no_field(project, server):
    rival = {"rival": lambda number: "" if number % 2 else "Acme"}
    project.write("train.jsonl", tickets(range(40), **rival))
    project.write("holdout.jsonl", tickets(range(100, 140), **rival))
    forbidden = {"type": "not-contains-any", "value": ["guarantee", "{{rival}}"], "veto": True}
    project.configure(metrics={"correct": {"type": "contains"}, "polite": forbidden})
    server.script = lambda request: magic_is_right(request) + " guarantee" * (request.number == 101)
    assert verdict_of(vet(project, "MAGIC")) == "vetoed"


# One quantity


def test_copies_weigh_in_the_gain_as_they_do_in_the_score(project, server):
    copies = [tickets([99])[0] | {"id": f"copy{index}"} for index in range(60)]
    project.write("holdout.jsonl", copies + tickets(range(100, 130)))
    server.script = right_when(lambda request: ("MAGIC" in request.prompt) != (request.number == 99))
    result = vet(project, "MAGIC").json
    assert result["verdict"] != "confirmed"
    assert result["gain"]["mean"] == pytest.approx(-1 / 3)


def test_the_gain_is_the_difference_of_the_two_figures_when_there_are_errors(project, server):
    def script(request):
        is_winner = "MAGIC" in request.prompt
        if request.number % 100 in ((1, 2, 3) if is_winner else (4,)):
            return Raw(400, {"error": {"code": "context_length_exceeded", "message": "Too long."}})
        return request.label if is_winner or request.number % 2 else "unsure"

    server.script = script
    result = vet(project, "MAGIC").json
    for split, gain in (("holdout", result["gain"]), ("train", result["challengers"][0]["gain"])):
        before, after = (result[side][split] for side in ("baseline", "winner"))
        assert (before["errors"], after["errors"]) == (1, 3)
        for figure in ("score", "objective"):
            assert after[figure] - before[figure] == pytest.approx(gain["mean"]) == 16 / 40


def test_one_case_bounds_macro_f1_no_better_than_any_other_figure(project, server):
    server.script = right_when(lambda request: "MAGIC" in request.prompt or request.number >= 100)
    project.write("holdout.jsonl", tickets([100]))
    project.configure(objective="macro_f1")
    result = vet(project, "MAGIC").json
    assert result["verdict"] == "inconclusive"
    assert result["gain"]["low"] < -0.9 < 0.9 < result["gain"]["high"]


# Train can refute


def add_cases(project, numbers):
    project.write("bad.jsonl", tickets(numbers))
    assert project.run("cases", "add", "experiment.yaml", "--from", "bad.jsonl").code == 0


@pytest.mark.parametrize("options", [(), ("--train-only",)])
def test_a_loss_that_train_proves_is_a_regression(project, server, options):
    project.write("holdout.jsonl", tickets(range(100, 170)))
    server.script = right_when(lambda request: "MAGIC" not in request.prompt or request.number >= 20)
    assert verdict_of(vet(project, "MAGIC", "--no-worse", *options)) == "regressed"
    assert project.run("export", "--to", "out", "--unconfirmed").code != 0


@pytest.mark.parametrize(
    ("added", "failures", "verdict"), [(30, 9, "regressed"), (1, 9, "regressed"), (1, 3, "confirmed")]
)
def test_an_edit_may_not_break_an_added_case_for_good(project, server, added, failures, verdict):
    def is_right(request):
        if "MAGIC" not in request.prompt or not 50 <= request.number < 100:
            return True
        return sum(earlier == request for earlier in server.requests) > failures

    project.write("holdout.jsonl", tickets(range(100, 170)))
    add_cases(project, range(50, 50 + added))
    server.script = right_when(is_right)
    assert verdict_of(vet(project, "MAGIC", "--no-worse")) == verdict


def with_a_tempting_edit(project, server, failures=float("inf")):
    """GREEDY is the best prompt on train, but fails the added case so many times. CAREFUL is the next best."""

    def is_right(request):
        if "GREEDY" in request.prompt:
            return request.number != 50 or sum(earlier == request for earlier in server.requests) > failures
        return request.number == 50 or ("CAREFUL" in request.prompt and request.number % 4 > 0)

    add_cases(project, [50])
    server.script = right_when(is_right)
    project.variants("GREEDY", "CAREFUL")


@pytest.mark.parametrize(
    "command", [("optimize",), ("vet", "--prompt", "variant0.md", "--prompt", "variant1.md")], ids=["optimize", "vet"]
)
@pytest.mark.parametrize(("failures", "winner"), [(float("inf"), "CAREFUL"), (1, "GREEDY")])
def test_the_winner_is_not_one_that_breaks_an_added_case_for_good(project, server, command, failures, winner):
    with_a_tempting_edit(project, server, failures)
    result = project.run(*command, "experiment.yaml", "--json").json
    assert (result["verdict"], result["winner"]["prompts"]) == ("confirmed", {"main": winner})


@pytest.mark.parametrize("strategy", ["native", "one-rewrite", "gepa", "miprov2"])
def test_no_strategy_spends_a_look_on_a_rewrite_that_breaks_an_added_case(project, server, strategy):
    with_a_tempting_edit(project, server)
    with_proposer(project, lambda request: "GREEDY", server.script)
    project.configure(search={"strategy": strategy, "examples": 0}, budget={"calls": 400})
    result = project.optimize().json
    assert (result["verdict"], looks_in(project)) == ("unchanged", 0)
    assert result["trials"] > 1


def test_without_keep_fixed_the_search_may_give_up_an_added_case(project, server):
    with_a_tempting_edit(project, server)
    project.configure(gate={"keep_fixed": False})
    assert project.optimize().json["winner"]["prompts"] == {"main": "GREEDY"}


def test_a_baseline_cached_from_a_better_model_proves_no_loss(project, server):
    project.write("holdout.jsonl", tickets(range(100, 170)))
    server.script = right_when(lambda request: True)
    project.eval()
    server.script = right_when(lambda request: request.number % 2)
    assert verdict_of(vet(project, "Route it.", "--no-worse")) == "confirmed"


def test_an_added_case_binds_a_copy_of_the_experiment_and_a_later_confirm(project, server):
    server.script = right_when(lambda request: ("MAGIC" in request.prompt) != (request.number == 50))
    assert verdict_of(vet(project, "MAGIC")) == "confirmed"
    add_cases(project, [50])
    project.write("fresh.jsonl", tickets(range(200, 220)))
    assert verdict_of(project.run("confirm", "--cases", "fresh.jsonl", "--json")) == "regressed"
    shutil.copy("experiment.yaml", "copy.yaml")
    assert verdict_of(project.run("vet", "copy.yaml", "--prompt", "edit.md", "--json")) == "regressed"
    project.configure(gate={"keep_fixed": False})
    assert verdict_of(vet(project, "MAGIC")) == "confirmed"


def test_a_sample_that_was_added_with_split_need_not_all_stay_fixed(project, server):
    project.write("sample.jsonl", tickets(range(200, 300)))
    project.run("cases", "add", "experiment.yaml", "--from", "sample.jsonl", "--split")
    server.script = right_when(lambda request: ("MAGIC" in request.prompt) != (request.number in range(200, 208)))
    result = vet(project, "MAGIC").json
    assert (result["verdict"], bool(result["challengers"][0]["broke"])) == ("confirmed", True)


# Evidence travels with the repository


def with_slow_decline(project, server):
    """Each `!` in the prompt loses another two points, on 500 held-out cases. MAGIC wins twenty."""

    def is_right(request):
        if request.number % 100 >= 80:
            return "MAGIC" in request.prompt
        return request.number < 100 or request.number % 100 >= 2 * request.prompt.count("!")

    server.script = right_when(is_right)
    project.write("holdout.jsonl", tickets(range(100, 600)))


def ship(project, text, *options):
    ran = vet(project, text, *options)
    if ran.code == 0:
        project.write("prompt.md", text)
    return ran


def replace_the_cases(project):
    first = 500 + int(json.loads(Path("holdout.jsonl").read_text().splitlines()[0])["id"][1:])
    project.write("holdout.jsonl", tickets(range(first, first + 500)))


@pytest.mark.slow
@pytest.mark.parametrize("between", [lambda project: None, clone, lose_the_lock, replace_the_cases])
def test_small_losses_do_not_add_up_past_the_margin(project, server, between):
    with_slow_decline(project, server)
    codes = []
    for text in ("Route!", "Route!!", "Route!!!"):
        codes.append(ship(project, text, "--no-worse").code)
        between(project)
    assert (codes[0], codes[2]) == (0, 1)


@pytest.mark.slow
def test_the_anchor_moves_only_by_a_reset_or_a_gain(project, server):
    with_slow_decline(project, server)
    assert [ship(project, text, "--no-worse").code for text in ("Route!", "Route!!")] == [0, 1]
    reset = ship(project, "Route!!", "--no-worse", "--reset-anchor").json
    assert (reset["verdict"], reset["anchor"]["reset"]) == ("confirmed", True)
    assert "anchor was reset" in " ".join(reset["reasons"])
    assert ship(project, "MAGIC!!").code == 0
    assert ship(project, "MAGIC!!.", "--no-worse").json["anchor"]["gain"] is None
    # An edit that nobody vetted loses the gain again.
    project.write("prompt.md", "Sort!")
    assert verdict_of(ship(project, "Sort it!", "--no-worse")) == "regressed"


@pytest.mark.slow
def test_a_winner_that_never_shipped_is_no_anchor(project, server):
    with_slow_decline(project, server)
    assert vet(project, "MAGIC").code == 0
    project.write("prompt.md", "Route the tickets.")
    assert [ship(project, text, "--no-worse").code for text in ("Route.", "Route it.")] == [0, 0]


@pytest.mark.slow
def test_editing_a_metric_does_not_reset_the_anchor(project, server):
    with_slow_decline(project, server)
    ship(project, "Route!", "--no-worse")
    project.configure(metrics={"correct": {"type": "contains"}})
    server.requests.clear()
    ran = ship(project, "Route!!", "--no-worse")
    assert (ran.code, server.requests) == (2, [])
    assert ship(project, "Route!!", "--no-worse", "--reset-anchor").code == 0


def test_a_veto_that_confirm_found_stands_in_a_fresh_clone(project, server):
    server.script = lambda r: magic_is_right(r) + " guarantee" * ("MAGIC" in r.prompt and r.number == 200)
    project.configure(metrics={"correct": {"type": "contains"}, "no_promises": NO_PROMISES})
    assert verdict_of(vet(project, "MAGIC")) == "confirmed"
    project.write("fresh.jsonl", tickets(range(200, 220)))
    assert verdict_of(project.run("confirm", "--cases", "fresh.jsonl", "--json")) == "vetoed"
    assert verdict_of(vet(project, "MAGIC", "--resume")) == "vetoed"
    clone(project)
    assert [verdict_of(vet(project, text)) for text in ("MAGIC", " MAGIC\n\n")] == ["vetoed", "vetoed"]


def test_a_veto_that_another_clone_found_stops_the_export(project, server):
    server.script = lambda r: magic_is_right(r) + " guarantee" * ("MAGIC" in r.prompt and r.number == 200)
    project.configure(metrics={"correct": {"type": "contains"}, "no_promises": NO_PROMISES})
    vet(project, "MAGIC")
    shutil.copytree(".promptvet", "mine")
    project.write("fresh.jsonl", tickets(range(200, 220)))
    project.run("confirm", "--cases", "fresh.jsonl")
    clone(project)
    Path("mine").rename(".promptvet")
    assert project.run("export", "--to", "out").code == 1


def test_losses_on_deleted_cases_count_in_a_fresh_clone(project, server):
    server.script = right_when(lambda r: ("MAGIC" in r.prompt) == (r.number < 100 or r.number % 2 == 0))
    vet(project, "MAGIC")
    clone(project)
    project.write("holdout.jsonl", tickets(range(100, 140, 2)))
    assert verdict_of(vet(project, "MAGIC, reworded")) == "inconclusive"


def test_losses_on_a_set_that_was_retired_do_not_count_in_a_fresh_clone(project, server):
    server.script = right_when(lambda request: "BAD" not in request.prompt or request.number % 2)
    vet(project, "BAD")
    project.write("holdout.jsonl", tickets(range(200, 280)))
    for text in ("Route.", "Route it."):
        clone(project)
        assert verdict_of(vet(project, text, "--no-worse")) == "confirmed"


def test_a_pairwise_score_is_not_kept_as_an_anchor(project, server):
    def script(request):
        if request["model"] != "judge":
            return f"good {request.number}" if "MAGIC" in request.prompt else f"poor {request.number}"
        first, second = re.findall(r"(good|poor|Sorry)", request.question)[:2]
        return form(winner="tie" if first == second else "A" if first == "good" else "B")

    server.script = script
    project.write("holdout.jsonl", tickets(range(100, 200)))
    metrics = {"better": {"type": "pairwise", "against": "baseline"}}
    project.configure(models={name: project.model(name) for name in ("main", "judge")}, judge="judge", metrics=metrics)
    assert ship(project, "MAGIC").code == 0
    assert [ship(project, text, "--no-worse").code for text in ("MAGIC.", "MAGIC!")] == [0, 0]


# A check that passes has tested something


def test_a_repeated_verdict_needs_a_model_that_still_answers(project, server):
    server.script = magic_is_right
    assert vet(project, "MAGIC").code == 0
    server.requests.clear()
    assert (vet(project, "MAGIC").json["gain"]["alpha"], len(server.requests)) == (0.05, 1)
    server.script = lambda request: Raw(404, {"error": {"code": "model_not_found", "message": "It is retired."}})
    assert vet(project, "MAGIC").code == 3


@pytest.mark.parametrize("change", ["cases", "metrics"])
def test_anything_but_an_exact_repeat_asks_every_pair_afresh(project, server, change):
    server.script = magic_is_right
    vet(project, "MAGIC")
    if change == "cases":
        project.write("holdout.jsonl", tickets(range(100, 141)))
    else:
        project.configure(metrics={"correct": {"type": "contains"}})
    server.requests.clear()
    result = vet(project, "MAGIC").json
    assert len(held_out_requests(server)) == 2 * result["winner"]["holdout"]["cases"]


def test_a_tool_that_changed_is_not_called_unchanged(project, git_identity):
    project.configure(agent={"tools": [{"name": "route", "parameters": {"type": "object"}}]})
    subprocess.run("git init -q && git add -A && git commit -qm Start", shell=True, check=True)
    project.configure(agent={"tools": [{"name": "route", "parameters": {"type": "object", "required": ["team"]}}]})
    assert project.run("vet", "experiment.yaml", "--against", "HEAD", "--no-worse").code == 2


def test_an_added_case_does_not_excuse_a_gate_on_five_groups(project, server):
    server.script = right_when(lambda request: True)
    project.write("train.jsonl", tickets(range(100), customer=lambda number: number % 4))
    project.configure(cases={"path": "train.jsonl", "holdout": 0, "group_by": "customer"})
    add_cases(project, [500])
    project.eval("--save-baseline", "saved.json")
    assert project.eval("--baseline", "saved.json").code == 2


def test_a_metric_need_not_apply_to_the_fresh_cases_of_a_confirm(project, server):
    server.script = magic_is_right
    project.write("train.jsonl", tickets(range(40), word=lambda number: "i"))
    project.configure(metrics={"correct": {"type": "equals"}, "word": {"type": "contains", "value": "{{word}}"}})
    vet(project, "MAGIC")
    project.write("fresh.jsonl", tickets(range(200, 220)))
    assert project.run("confirm", "--cases", "fresh.jsonl").code == 0
