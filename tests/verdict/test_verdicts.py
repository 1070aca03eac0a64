import json

import pytest

import promptvet
from support import Raw, arguments_of, kinds, right_when, tickets

NO_PROMISES = {"type": "not-contains", "value": "guarantee", "veto": True}


def better_where(condition, before=lambda number: False):
    """Prompts with MAGIC are right where `condition` holds, and others where `before` does."""
    return right_when(lambda request: (condition if "MAGIC" in request.prompt else before)(request.number))


def test_a_gain_that_holds_is_confirmed(project, server):
    server.script = better_where(lambda n: True, before=lambda n: n % 2)
    project.variants("Route it. MAGIC")
    ran = project.optimize()
    result = ran.json
    assert (ran.code, result["verdict"], result["trials"]) == (0, "confirmed", 2)
    assert result["winner"]["prompts"] == {"main": "Route it. MAGIC"}
    assert [result["gain"][key] for key in ("mean", "better", "worse", "alpha")] == [0.5, 20, 0, 0.05]
    assert result["baseline"]["holdout"]["score"] == 0.5
    assert result["winner"]["train"]["cases"] == 40
    assert result["spent"]["calls"] == len(server.requests) == 160
    assert project.run("show", "--json").json == result


@pytest.mark.parametrize(
    ("verdict", "after", "before"),
    [
        ("overfit", lambda n: n < 100, lambda n: False),
        ("regressed", lambda n: n < 100, lambda n: n >= 100),
        ("inconclusive", lambda n: n % 100 < 23, lambda n: n % 100 < 20),
    ],
)
def test_a_gain_on_train_alone_is_not_confirmed(project, server, verdict, after, before):
    server.script = better_where(after, before)
    project.variants("MAGIC")
    ran = project.optimize()
    assert (ran.code, ran.json["verdict"]) == (1, verdict)


def test_unchanged_leaves_the_held_out_cases_unused(project, server):
    project.variants("No better.")
    result = project.optimize().json
    assert (result["verdict"], result["winner"], result["gain"]) == ("unchanged", None, None)
    assert max(request.number for request in server.requests) < 100
    assert json.loads((project.folder / "experiment.lock").read_text())["looks"] == []


def script_with_promises(promised, right):
    def script(request):
        answer = request.label if right(request) else "unsure"
        return answer + " guarantee" * promised(request)

    return script


def with_veto(project, veto=True):
    project.configure(metrics={"correct": {"type": "contains"}, "no_promises": NO_PROMISES | {"veto": veto}})


@pytest.mark.parametrize("violating", range(0, 40, 7))
def test_the_top_scorer_loses_when_it_breaks_a_veto(project, server, violating):
    server.script = script_with_promises(
        promised=lambda r: "BOLD" in r.prompt and r.number == violating,
        right=lambda r: "BOLD" in r.prompt or ("SAFE" in r.prompt and r.number % 2),
    )
    with_veto(project)
    project.variants("BOLD", "SAFE")
    result = project.optimize().json
    assert (result["verdict"], result["winner"]["prompts"]["main"]) == ("confirmed", "SAFE")


@pytest.mark.parametrize(
    ("veto", "before", "after", "verdict"),
    [
        (True, [], [100], "vetoed"),
        ({"max_rate": 0.05}, [], [100, 101], "confirmed"),
        ({"max_rate": 0.05}, [], [100, 101, 102], "vetoed"),
        ("no-worse", [110], [100], "confirmed"),
        ("no-worse", [110], [100, 101], "vetoed"),
    ],
)
def test_each_kind_of_veto_on_held_out_cases(project, server, veto, before, after, verdict):
    server.script = script_with_promises(
        promised=lambda r: r.number in (after if "MAGIC" in r.prompt else before), right=lambda r: "MAGIC" in r.prompt
    )
    with_veto(project, veto)
    project.variants("MAGIC")
    result = project.optimize().json
    assert result["verdict"] == verdict
    assert result["gain"]["low"] > 0


def test_a_baseline_that_breaks_a_veto_is_repaired_first(project, server):
    server.script = script_with_promises(
        promised=lambda r: "SAFE" not in r.prompt and r.number == 5,
        right=lambda r: "SAFE" not in r.prompt or r.number % 4,
    )
    with_veto(project)
    project.variants("SAFE")
    assert project.optimize().json["winner"]["prompts"]["main"] == "SAFE"


def test_a_baseline_that_nothing_repairs_is_vetoed(project, server):
    server.script = lambda request: "guarantee"
    with_veto(project)
    result = project.optimize().json
    assert (result["verdict"], result["winner"], result["baseline"]["holdout"]) == ("vetoed", None, None)


def test_a_slice_that_is_significantly_worse_is_a_regression(project, server):
    language = {"language": lambda n: "zh" if n >= 130 else "en"}
    project.write("train.jsonl", tickets(range(40), **language))
    project.write("holdout.jsonl", tickets(range(100, 140), **language))
    project.configure(cases=project.settings["cases"] | {"slices": ["language"]})
    server.script = better_where(lambda n: n < 130, before=lambda n: n >= 130)
    project.variants("MAGIC")
    result = project.optimize().json
    assert result["gain"]["low"] > 0
    assert result["verdict"] == "regressed"
    assert arguments_of(promptvet.show().reasons[:1], "verdict.worse_slices") == {"slices": "language = zh (-1.000)"}


def test_a_group_is_one_observation(project, server):
    project.write("train.jsonl", tickets(range(40), customer=lambda n: n // 10))
    project.write("holdout.jsonl", tickets(range(100, 140), customer=lambda n: n // 10))
    project.configure(cases=project.settings["cases"] | {"group_by": "customer"})
    server.script = better_where(lambda n: True)
    project.variants("MAGIC")
    result = project.optimize().json
    assert (result["verdict"], result["gain"]["better"]) == ("inconclusive", 4)


def test_min_gain_raises_the_bar(project, server):
    server.script = better_where(lambda n: n % 2)
    project.configure(confirm={"min_gain": 0.45})
    project.variants("MAGIC")
    assert project.optimize().json["verdict"] == "inconclusive"


def test_held_out_copies_of_train_cases_are_left_out(project, server):
    copies = [row | {"id": f"copy{row['id']}"} for row in tickets(range(20))]
    project.write("holdout.jsonl", tickets(range(100, 120)) + copies)
    server.script = better_where(lambda n: n < 100)
    project.variants("MAGIC")
    result = project.optimize().json
    assert (result["verdict"], result["winner"]["holdout"]["cases"]) == ("overfit", 20)
    assert arguments_of(promptvet.show().reasons, "verdict.left_out") == {"cases": 20}


def test_each_further_look_halves_alpha_but_an_exact_repeat_is_free(project, server):
    server.script = better_where(lambda n: True)
    alphas = []
    for text in ("MAGIC one", "MAGIC one", "MAGIC two", "MAGIC three"):
        project.variants(text)
        alphas.append(project.optimize().json["gain"]["alpha"])
    project.write("holdout.jsonl", tickets(range(120, 160)))
    project.variants("MAGIC four")
    alphas.append(project.optimize().json["gain"]["alpha"])
    assert alphas == [0.05, 0.05, 0.025, 0.0125, 0.05]


def test_fresh_cases_settle_an_inconclusive_run(project, server):
    server.script = better_where(lambda n: n % 100 < 23, before=lambda n: n % 100 < 20 or n % 100 >= 40)
    project.variants("MAGIC")
    assert kinds(promptvet.optimize("experiment.yaml").reasons)[0] == "verdict.unproven"
    project.write("fresh.jsonl", tickets([*range(5), *(100 * k + n for k in range(2, 6) for n in range(40))]))
    ran = project.run("confirm", "--cases", "fresh.jsonl", "--json")
    assert (ran.code, ran.json["verdict"], ran.json["spent"]["calls"]) == (0, "confirmed", 320)
    assert project.run("export", "--to", "out").code == 0


def failing(script, condition, status=400):
    return lambda request: Raw(status, "no") if condition(request) else script(request)


def test_errors_never_help_the_challenger(project, server):
    always_on_easy = right_when(lambda r: r.number % 2 or ("MAGIC" in r.prompt and r.number % 4))
    server.script = failing(always_on_easy, lambda r: "MAGIC" in r.prompt and r.number % 2 == 0)
    project.variants("MAGIC")
    assert project.optimize().json["verdict"] == "unchanged"


def test_an_error_on_a_held_out_case_breaks_every_veto(project, server):
    server.script = failing(better_where(lambda n: True), lambda r: "MAGIC" in r.prompt and r.number == 100)
    with_veto(project)
    project.variants("MAGIC")
    assert project.optimize().json["verdict"] == "vetoed"


def test_a_case_where_the_baseline_has_an_error_is_a_tie(project, server):
    server.script = failing(better_where(lambda n: True), lambda r: "MAGIC" not in r.prompt and r.number == 100)
    project.variants("MAGIC")
    assert project.optimize().json["gain"]["better"] == 39


@pytest.mark.parametrize(
    ("condition", "status"), [(lambda r: r.number < 3, 400), (lambda r: r.number >= 100 and "MAGIC" in r.prompt, 503)]
)
def test_errors_can_leave_no_verdict_until_a_resume(project, server, condition, status):
    healthy = better_where(lambda n: True)
    server.script = failing(healthy, condition, status)
    project.variants("MAGIC")
    ran = project.optimize()
    assert (ran.code, "verdict" in ran.json, "--resume" in ran.err) == (3, False, True)
    server.script = healthy
    result = project.optimize("--resume").json
    assert (result["verdict"], result["spent"]["calls"], result["spent"]["cached"]) == ("confirmed", 160, 0)
