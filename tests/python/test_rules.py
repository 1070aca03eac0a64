"""The split, the looks, the shown cases and the standing vetoes belong to the cases, and not to a cell or a name."""

import json
import random
import shutil

import pandas as pd
import pytest

import promptvet
from in_python import BETTER, answer, question_of, router, vet
from promptvet import InputError, Prompt
from promptvet.config import loading
from support import tickets


def inputs(result, split):
    frame = result.to_pandas()
    return set(frame[frame.split == split].id)


def without_ids(numbers):
    return pd.DataFrame(tickets(numbers)).drop(columns="id")


@pytest.mark.parametrize("change", ["nothing", "restart", "name", "rows", "no lock", "no journal", "functions"])
def test_nothing_restores_alpha_or_holds_out_a_train_case(change, folder):
    frame = without_ids(range(80))
    first = vet(cases=frame)
    trained = inputs(first, "train")
    keys = {"cases": frame}
    if change in ("name", "rows", "no lock", "no journal"):
        keys["name"] = "renamed"
    match change:
        case "restart":
            loading._latest.clear()
        case "rows":
            keys["cases"] = pd.concat([without_ids(range(80, 84)), frame.iloc[3:].sample(frac=1, random_state=0)])
        case "no lock":
            (folder / "router.promptvet.lock").unlink()
        case "no journal":
            shutil.rmtree(folder / ".promptvet")
        case "functions":
            keys |= {"agent": lambda request: answer(request), "metrics": {"same": {"type": "equals"}}}
    second = vet(Prompt("Another. MAGIC"), **keys)
    assert (first.gain.alpha, second.gain.alpha) == (0.05, 0.025)
    assert not trained & inputs(second, "holdout")


def test_ids_that_are_positions_move_no_case():
    def numbered(numbers):
        return without_ids(numbers).rename_axis("id")

    first = vet(cases=numbered(range(80))).to_pandas()
    second = vet(Prompt("Another. MAGIC"), cases=numbered(range(79, -1, -1)))
    assert set(first.input.dropna()) == set(second.to_pandas().input.dropna())
    assert second.gain.alpha == 0.025


@pytest.mark.parametrize("change", ["nothing", "a new column", "groups", "to a file"])
@pytest.mark.parametrize(
    "first_use", [promptvet.evaluate, lambda experiment: promptvet.vet(experiment, prompts=BETTER)]
)
def test_dealing_the_cases_out_again_holds_out_none_that_was_in_train(first_use, change, project, folder):
    rows = tickets(range(120))
    first_use(router(cases={"train": rows[:40], "holdout": rows[40:]}))
    trained = {row["id"] for row in rows[:40]}
    random.Random(0).shuffle(rows)
    if change != "nothing":
        rows = [row | {"customer": number} for number, row in enumerate(rows)]
    cases = {"train": rows[:40], "holdout": rows[40:]}
    experiment = router(cases=cases | ({"group_by": "customer"} if change == "groups" else {}))
    if change == "to a file":
        files = {side: str(project.write(f"{side}.jsonl", some)) for side, some in cases.items()}
        experiment = folder / "router.yaml"
        experiment.write_text(json.dumps(project.settings | {"cases": files, "prompt": "../prompt.md"}))
    held_out = inputs(promptvet.vet(experiment, prompts=BETTER), "holdout")
    assert held_out == {row["id"] for row in rows[40:]} - trained


def test_cases_that_an_eval_has_shown_confirm_nothing():
    sample = tickets(range(200, 220))
    promptvet.evaluate(router(cases={"path": sample, "holdout": 0}))
    result = vet()
    confirmed = promptvet.confirm(result.run, cases=sample + tickets(range(300, 305)))
    assert confirmed.winner.holdout.cases == result.winner.holdout.cases + 5


def test_an_experiment_keeps_its_lock_when_the_working_folder_changes(tmp_path_factory, monkeypatch):
    experiment = router()
    promptvet.vet(experiment, prompts=BETTER)
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    assert promptvet.vet(experiment, prompts=Prompt("Another. MAGIC")).gain.alpha == 0.025


@pytest.mark.parametrize("version", [None, 1])
def test_an_agent_whose_options_were_edited_gains_nothing_from_its_earlier_replies(version):
    options = {"model": "strong"}

    def agent(request):
        return answer(request) if options["model"] == "strong" else request["prompts"]["main"]

    def cell(held_out):
        cases = {"train": tickets(range(40)), "holdout": tickets(range(100, 100 + held_out))}
        return vet(agent={"python": agent, "version": version}, cases=cases)

    assert cell(40).verdict == "confirmed"
    options["model"] = "weak"
    assert cell(10).gain.better == 0


def test_what_an_agent_remembers_is_no_edit():
    def note(log, request):
        log.append(question_of(request))

    asked = []
    experiment = router(agent=lambda request: note(asked, request) or answer(request))
    promptvet.vet(experiment, prompts=BETTER)
    for start, cases in ((200, 40), (300, 50)):
        assert promptvet.confirm(experiment, cases=tickets(range(start, start + 10))).winner.holdout.cases == cases


@pytest.mark.parametrize("show", ["eval", "reveal"])
def test_shown_cases_count_as_train_under_any_name(show):
    if show == "eval":
        promptvet.evaluate(router(), split="all")
    else:
        promptvet.report(vet().run, out="report.html", reveal=True)
    with pytest.raises(InputError, match="shown"):
        vet(Prompt("Another. MAGIC"), name="renamed")


def test_a_veto_stands_when_the_cell_is_run_again():
    cases = {"train": tickets(range(40)), "holdout": tickets(range(100, 160))}

    def cell(name, rude_to):
        seen = []

        def polite(case, transcript):
            seen.append(case.id)
            return transcript.output != "rude"

        def agent(request):
            is_rude = "MAGIC" in request["prompts"]["main"] and question_of(request).split()[2] == rude_to
            return "rude" if is_rude else answer(request)

        metrics = {"right": {"type": "equals"}, "polite": {"type": "python", "value": polite, "veto": True}}
        return vet(name=name, cases=cases, agent=agent, metrics=metrics)

    assert cell("router", rude_to="100").verdict == "vetoed"
    del cases["holdout"][0]
    assert cell("renamed", rude_to="").verdict == "vetoed"


def test_replies_are_reused_only_with_a_version_and_only_for_the_same_function():
    def calls(agent):
        return promptvet.evaluate(router(agent=agent)).spent.calls

    assert [calls(answer), calls(answer)] == [50, 50]
    assert [calls({"python": answer, "version": version}) for version in (1, 1, 2)] == [50, 0, 50]
    assert calls({"python": lambda request: "other", "version": 1}) == 50


def test_a_try_on_train_asks_the_baseline_again():
    assert len({promptvet.vet(router(), prompts=BETTER, train_only=True).spent.calls for _ in range(2)}) == 1


def test_an_edited_metric_scores_afresh_and_pools_with_no_earlier_look():
    def metrics(wanted):
        return {"right": lambda case, transcript: (transcript.output == case.expected) == wanted}

    agent = {"python": answer, "version": 1}
    assert vet(agent=agent, metrics=metrics(True)).verdict == "confirmed"
    edited = vet(agent=agent, metrics=metrics(False), cases=tickets(range(70)))
    assert (edited.verdict, edited.gain.mean, edited.gain.better) == ("regressed", -1, 0)


@pytest.mark.parametrize(
    "edit", [{"metrics": {"right": lambda case, transcript: True}}, {"agent": lambda request: "billing"}]
)
def test_after_an_edit_a_run_is_neither_resumed_nor_confirmed(edit):
    result = vet()
    edited = router(**edit)
    with pytest.raises(InputError, match=f"{next(iter(edit))} changed"):
        promptvet.vet(edited, prompts=BETTER, resume=True)
    with pytest.raises(InputError, match=f"{next(iter(edit))} changed"):
        promptvet.confirm(result.run, cases=tickets(range(200, 230)))


def test_a_variable_that_changes_after_the_experiment_is_made_counts_as_an_edit():
    limit = 20
    experiment = router(metrics={"short": lambda case, transcript: len(transcript.output) < limit})
    promptvet.evaluate(experiment, save_baseline="baseline.json")
    limit = 30
    with pytest.raises(InputError, match="metrics"):
        promptvet.evaluate(experiment, baseline="baseline.json")


def test_an_agent_that_ignores_its_prompt_gets_no_verdict():
    with pytest.raises(InputError, match="main"):
        vet(agent=lambda request: "billing")
