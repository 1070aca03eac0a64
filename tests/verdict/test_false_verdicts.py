"""Ordinary things that a user does, none of which may turn into a `confirmed` that is not true."""

import json
import shutil
import time
from pathlib import Path

import pytest

import promptvet
from support import Raw, arguments_of, completion, right_when, tickets
from timing import TIMES_OUT, with_instant_time_outs

PUNCTUATIONS = ["", ".", "!", "?", "。", "！", "？", "...", "!!", "??", " !", "~"]
magic_is_right = right_when(lambda request: "MAGIC" in request.prompt)


def confirm(project, rows, *run):
    project.write("fresh.jsonl", rows)
    return project.run("confirm", *run, "--cases", "fresh.jsonl", "--json")


def promising_on(numbers):
    return lambda r: magic_is_right(r) + " guarantee" * ("MAGIC" in r.prompt and r.number in numbers)


def with_veto(project):
    no_promises = {"type": "not-contains", "value": "guarantee", "veto": True}
    project.configure(metrics={"correct": {"type": "contains"}, "no_promises": no_promises})


def with_full_stops(rows):
    return [row | {"input": row["input"] + "."} for row in rows]


def test_a_broken_veto_stands_after_clean_cases(project, server):
    server.script = promising_on({100, 101, 102})
    with_veto(project)
    project.variants("MAGIC")
    assert project.optimize().json["verdict"] == "vetoed"
    result = confirm(project, tickets(range(200, 220))).json
    assert (result["verdict"], result["winner"]["holdout"]["cases"]) == ("vetoed", 60)
    assert project.run("export", "--to", "out", "--unconfirmed").code == 1


def test_a_broken_veto_stands_after_its_cases_are_deleted(project, server):
    server.script = promising_on({100, 101, 102})
    with_veto(project)
    project.variants("MAGIC")
    project.optimize()
    project.write("holdout.jsonl", tickets(range(200, 240)))
    assert project.optimize().json["verdict"] == "vetoed"


def test_a_confirmed_run_is_not_exported_once_its_winner_has_broken_a_veto(project, server):
    server.script = promising_on({200})
    with_veto(project)
    project.variants("MAGIC")
    first = project.optimize().json
    assert (first["verdict"], confirm(project, tickets(range(200, 220))).json["verdict"]) == ("confirmed", "vetoed")
    assert project.run("export", first["run"], "--to", "out").code == 1


def test_a_slice_that_regressed_stands_after_cases_of_other_slices(project, server):
    language = {"language": lambda n: "zh" if 130 <= n < 140 else "en"}
    project.write("train.jsonl", tickets(range(40), **language))
    project.write("holdout.jsonl", tickets(range(100, 140), **language))
    project.configure(cases=project.settings["cases"] | {"slices": ["language"]})
    server.script = right_when(lambda r: ("MAGIC" in r.prompt) != (130 <= r.number < 140))
    project.variants("MAGIC")
    assert project.optimize().json["verdict"] == "regressed"
    assert confirm(project, tickets(range(200, 240), **language)).json["verdict"] == "regressed"


def test_a_baseline_cached_before_the_model_improved_is_no_control(project, server):
    server.script = right_when(lambda r: r.number % 10 < 6)
    project.eval("--split", "all", "--save-baseline", "saved.json")
    server.script = right_when(lambda r: r.number % 10 < 9)
    project.variants("Route the ticket, please.")
    result = project.optimize().json
    assert result["gain"]["mean"] == 0
    assert result["verdict"] != "confirmed"


def test_the_two_sides_are_asked_in_turn(project, server):
    server.script = magic_is_right
    project.configure(run={"concurrency": 1})
    project.variants("MAGIC")
    project.optimize()
    held_out = [(r.number, "MAGIC" in r.prompt) for r in server.requests if r.number >= 100]
    assert held_out == [(number, side) for number in range(100, 140) for side in (False, True)]


def test_a_second_finalist_meets_a_fresh_baseline_and_an_exact_repeat_pays_for_one_call(project, server):
    server.script = magic_is_right
    calls = []
    for text in ("MAGIC one", "MAGIC two", "MAGIC two"):
        project.variants(text)
        server.requests.clear()
        project.optimize()
        calls.append(sum(request.number >= 100 for request in server.requests))
    assert calls == [80, 80, 1]


def test_a_late_resume_is_inconclusive_and_the_next_run_asks_afresh(project, server, monkeypatch):
    server.script = lambda r: Raw(401, "no") if r.number == 120 and "MAGIC" in r.prompt else magic_is_right(r)
    project.configure(run={"concurrency": 1})
    project.variants("MAGIC")
    assert project.optimize().code == 3
    server.script, now = magic_is_right, time.time
    monkeypatch.setattr(time, "time", lambda: now() + 72 * 3600)
    result = promptvet.optimize("experiment.yaml", resume=True)
    assert result.verdict == "inconclusive"
    assert arguments_of(result.reasons, "verdict.far_apart") == {"cases": 1, "hours": pytest.approx(72, abs=0.5)}
    again = promptvet.optimize("experiment.yaml")
    assert (again.verdict, again.spent.calls, again.gain.alpha) == ("confirmed", 80, 0.05)


def punctuated(numbers):
    return [
        row | {"id": f"{row['id']}-{index}", "input": row["input"] + mark}
        for row in tickets(numbers)
        for index, mark in enumerate(PUNCTUATIONS)
    ]


def test_three_questions_in_twelve_punctuations_are_three_observations(project, server):
    server.script = magic_is_right
    project.write("holdout.jsonl", punctuated(range(100, 103)))
    project.variants("MAGIC")
    result = project.optimize().json
    assert (result["verdict"], result["gain"]["better"]) == ("inconclusive", 3)


def test_near_copies_in_a_confirm_are_one_observation_with_those_already_met(project, server):
    server.script = magic_is_right
    project.write("holdout.jsonl", tickets(range(100, 103)))
    project.variants("MAGIC")
    project.optimize()
    result = confirm(project, punctuated(range(100, 104))).json
    assert (result["verdict"], result["gain"]["better"]) == ("inconclusive", 4)


def test_train_cases_with_a_full_stop_added_are_not_fresh(project, server):
    server.script = right_when(lambda r: "MAGIC" in r.prompt and r.number < 100)
    project.variants("MAGIC")
    project.optimize()
    ran = confirm(project, with_full_stops(tickets(range(40))))
    assert ran.code == 2
    assert "Give fresh cases" in ran.err


def test_a_held_out_file_of_near_copies_of_train_cases_proves_nothing(project, server):
    server.script = right_when(lambda r: "MAGIC" in r.prompt and r.number < 100)
    copies = [row | {"id": f"copy{row['id']}"} for row in with_full_stops(tickets(range(30)))]
    project.write("holdout.jsonl", tickets(range(100, 110)) + copies)
    project.variants("MAGIC")
    assert project.optimize().json["gain"]["better"] == 0


@pytest.mark.parametrize(("cheaper_on", "verdict"), [(36, "inconclusive"), (60, "confirmed")])
def test_cheaper_is_a_claim_that_is_tested(project, server, cheaper_on, verdict):
    def script(request):
        is_cheap = request.number < 100 + cheaper_on
        tokens = 100 if "Route" in request.prompt else 50 if is_cheap else 150
        return completion(request.label, input_tokens=tokens)

    server.script = script
    project.write("holdout.jsonl", tickets(range(100, 170)))
    project.variants("Sort.", goal="cost")
    assert project.optimize().json["verdict"] == verdict


def take_three_looks(project, server):
    server.script = magic_is_right
    for text in ("MAGIC one", "MAGIC two", "MAGIC three"):
        project.variants(text)
        project.optimize()
    project.variants("MAGIC four")


def copy_it(project):
    return shutil.copy("experiment.yaml", "other.yaml")


def copy_it_to_another_folder(project):
    shutil.copytree(".", "elsewhere", ignore=shutil.ignore_patterns(".promptvet", "*.lock", "elsewhere"))
    return "elsewhere/experiment.yaml"


def rename_it_and_lose_the_journal(project):
    shutil.rmtree(".promptvet")
    return Path("experiment.yaml").rename("other.yaml")


def delete_its_lock(project):
    Path("experiment.lock").unlink()


def revert_its_lock(project):
    project.write("experiment.lock", json.dumps({"format": 1}))


def add_full_stops(project):
    project.write("holdout.jsonl", with_full_stops(tickets(range(100, 140))))


def add_full_stops_and_delete_its_lock(project):
    add_full_stops(project)
    delete_its_lock(project)


def confirm_on_other_cases(project):
    confirm(project, tickets(range(200, 260)))


@pytest.mark.parametrize(
    "trick",
    [
        copy_it,
        copy_it_to_another_folder,
        rename_it_and_lose_the_journal,
        delete_its_lock,
        revert_its_lock,
        add_full_stops,
        add_full_stops_and_delete_its_lock,
        confirm_on_other_cases,
    ],
)
def test_the_look_after_three_is_the_fourth(project, server, trick):
    take_three_looks(project, server)
    ran = project.run("optimize", trick(project) or "experiment.yaml", "--json")
    assert ran.json["gain"]["alpha"] == 0.00625
    assert arguments_of(promptvet.show().warnings, "warning.looks") == {"looks": 3, "alpha": 0.00625}


@pytest.mark.parametrize("name", ["cost.yaml", "elsewhere/cost.yaml"])
def test_a_copied_experiment_takes_over_the_split(project, server, name):
    server.script = magic_is_right
    project.write("cases.jsonl", tickets(range(100)))
    project.configure(cases={"path": str(project.folder / "cases.jsonl")}, prompt=str(project.folder / "prompt.md"))
    project.run("validate", "experiment.yaml")
    project.write("cases.jsonl", tickets(range(200)))
    project.optimize()
    project.run("validate", project.write(name, Path("experiment.yaml").read_text()))
    first, second = (json.loads(Path(each).with_suffix(".lock").read_text()) for each in ("experiment.yaml", name))
    assert second["holdout"] == first["holdout"]


@pytest.mark.parametrize("second", ["MAGIC", "MAGIC, reworded"])
def test_moving_the_cases_that_a_winner_lost_to_train_does_not_confirm_it(project, server, second):
    server.script = right_when(lambda r: ("MAGIC" in r.prompt) == (r.number < 100 or r.number % 2 == 0))
    project.variants("MAGIC")
    assert project.optimize().json["gain"]["mean"] == 0
    project.write("train.jsonl", tickets([*range(40), *range(101, 140, 2)]))
    project.write("holdout.jsonl", tickets(range(100, 140, 2)))
    project.variants(second)
    result = project.optimize().json
    assert result["verdict"] == "inconclusive"
    assert arguments_of(promptvet.show().reasons[:1], "verdict.losses_removed") == {"cases": 20}


def test_a_gap_that_the_luck_of_the_best_explains_is_not_called_overfit(project, server):
    def is_right(request):
        lost, won = (range(6), range(6, 18)) if request.number < 100 else (range(100, 101), range(101, 103))
        return request.number in (won if "MAGIC" in request.prompt else lost)

    server.script = right_when(is_right)
    project.write("holdout.jsonl", tickets(range(100, 200)))
    project.variants("MAGIC", "Second.", "Third.")
    result = project.optimize().json
    assert result["winner"]["train"]["score"] - result["baseline"]["train"]["score"] > result["gain"]["high"]
    assert result["verdict"] == "inconclusive"


@pytest.mark.parametrize("status", [None, 503])
def test_one_held_out_case_that_never_answers_is_that_case_s_error(project, server, status):
    server.script = lambda r: Raw(status, "no") if r.number == 117 else magic_is_right(r)
    project.variants("MAGIC")
    result = project.optimize().json
    assert (result["verdict"], result["gain"]["better"], result["winner"]["holdout"]["errors"]) == ("confirmed", 39, 1)


def test_one_held_out_case_that_always_times_out_is_that_case_s_error(project, server, monkeypatch):
    with_instant_time_outs(monkeypatch)
    server.script = lambda r: TIMES_OUT if r.number == 117 else magic_is_right(r)
    project.variants("MAGIC")
    assert project.optimize().json["verdict"] == "confirmed"


def test_an_interrupted_confirm_pays_for_no_call_again(project, server):
    def agent(request):
        number, prompt = request.number, request["prompts"]["main"]
        if number >= 230 and is_down:
            return Raw(401, "no")
        answered.append((number, prompt))
        return Raw(body={"output": request.label if "MAGIC" in prompt else "unsure"})

    server.script, answered, is_down = agent, [], True
    project.configure(agent={"url": server.url})
    project.variants("MAGIC")
    project.optimize()
    assert confirm(project, tickets(range(200, 240))).code == 3
    is_down = False
    assert confirm(project, tickets(range(200, 240))).json["verdict"] == "confirmed"
    assert len(answered) == len(set(answered)) == 240
