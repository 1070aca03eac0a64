"""An `Experiment` goes wherever an experiment's file does."""

import json
import re
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest

import promptvet
from in_python import BETTER, answer, router, vet
from promptvet import Experiment, InputError, Prompt
from promptvet.config import loading
from support import ROOT, form, kinds, right_when, tickets


def refusal(call, *arguments, **options):
    with pytest.raises(InputError) as caught:
        call(*arguments, **options)
    return caught.value.problems


def test_a_frame_and_two_functions_give_a_verdict_and_leave_only_the_lock(folder):
    result = vet(cases=pd.DataFrame(tickets(range(80))))
    assert (result.verdict, result.winner.prompts["main"]) == ("confirmed", BETTER.text)
    assert sorted(path.name for path in folder.iterdir()) == [".promptvet", "router.promptvet.lock"]


def test_a_search_sends_the_same_requests_and_gets_the_same_result_as_from_a_file(project, server, monkeypatch):
    is_right = right_when(lambda request: "MAGIC" in request.prompt or request.number % 4 == 0)
    server.script = lambda request: is_right(request) if request["model"] == "main" else "Route the ticket. MAGIC"
    project.write("cases.jsonl", tickets(range(80)))
    models = {"main": project.model("main"), "writer": project.model("writer")}
    project.configure(name="router", cases="cases.jsonl", models=models, proposer="writer", search={"examples": 2})

    def outcome(experiment):
        server.requests.clear()
        result = promptvet.optimize(experiment).model_dump(include={"verdict", "baseline", "winner", "gain", "trials"})
        return result, sorted(map(json.dumps, server.requests))

    objects = {"prompt": Prompt("Route the ticket."), "cases": pd.DataFrame(tickets(range(80)))}
    in_python = outcome(Experiment(**project.settings | objects))
    monkeypatch.chdir(project.folder)
    assert in_python == outcome("experiment.yaml")
    assert in_python[0]["verdict"] == "confirmed" and any('"writer"' in request for request in in_python[1])


def test_a_function_gets_the_request_that_one_in_a_file_does(project, monkeypatch):
    rows = tickets(range(6), plan=lambda n: n % 2 or None)
    keys = {"params": {"temperature": 0}, "metrics": {"right": {"type": "equals"}}}

    def outputs(experiment):
        return [attempt.output for attempt in promptvet.evaluate(experiment, split="all").cases]

    objects = {"prompt": Prompt("Route the ticket."), "cases": rows, "agent": json.dumps}
    in_python = outputs(Experiment(**project.settings | keys | objects))
    monkeypatch.chdir(project.folder)
    project.write("cases.jsonl", rows)
    project.write("agent.py", "from json import dumps")
    project.configure(cases="cases.jsonl", agent={"python": "agent.py:dumps"}, **keys)
    assert in_python == outputs("experiment.yaml")


@pytest.mark.parametrize(
    "keys",
    [
        {"search": {"sede": 1}},
        {"modle": "main"},
        {"confirm": {"alpha": 2}, "metrics": {"short": {"type": "length", "maxx": 3}}},
        {"metrics": {"right": {"type": "equal"}}},
        {"metrics": None},
        {"agent": {"python": "a.py:f", "url": "http://localhost"}},
    ],
)
def test_a_mistake_gets_the_error_that_it_gets_in_a_file(project, keys, monkeypatch):
    monkeypatch.chdir(project.folder)
    project.configure(**keys)
    from_file = refusal(promptvet.validate, "experiment.yaml")
    in_python = refusal(lambda: promptvet.validate(Experiment(**project.settings)))
    assert [problem.split(": ", 1)[1] for problem in in_python] == [problem.split(": ", 1)[1] for problem in from_file]
    assert in_python[0].startswith("Experiment(name='experiment'): ")


@pytest.mark.parametrize(
    ("keys", "kind"),
    [
        ({"model": answer}, "python.misplaced"),
        ({"params": {"response_format": Prompt}}, "python.misplaced"),
        ({"prompt": Prompt(Path("prompt.md"))}, "python.not_a_prompt"),
        ({"agent": {"python": answer, "args": ["{{input}}"]}}, "python.needs_agent_file"),
        ({"run": {"executor": "ray", "address": "head:1"}}, "python.needs_agent_file"),
    ],
)
def test_an_object_that_cannot_stand_there_is_refused_at_once(keys, kind):
    assert kinds(refusal(router, **keys)) == [kind]


def test_a_function_with_the_wrong_arguments_is_refused_before_any_call():
    problems = refusal(vet, agent=lambda prompt, question: "", metrics={"right": lambda output: True})
    assert "two arguments" in problems[0] and "one argument" in problems[1]


def test_a_string_is_a_path_and_a_prompt_is_never_read_from_a_file(folder):
    for text in ("Route the ticket.", "Route the ticket.\n" * 50, "请给工单分类" * 50):
        problems = [*refusal(vet, prompt=text), *refusal(vet, text), *refusal(vet, {"main": text})]
        assert kinds(problems) == ["python.text_as_path"] * 3
    assert "is empty" in refusal(vet, Prompt(" "))[0]
    for name in ("router.main.md", "Prompt 1"):
        (folder / name).write_text("Something else")
    result = vet()
    assert (result.baseline.prompts, result.winner.prompts) == ({"main": "Route the ticket."}, {"main": BETTER.text})


def test_a_prompt_can_be_a_part_a_variant_or_messages(folder):
    (folder / "tone.md").write_text("Be kind.")
    chat = [{"role": "system", "content": "Route it. MAGIC"}]
    parts = {"tone": Path("tone.md"), "route": Prompt([{"role": "system", "content": "Route it."}])}
    assert vet({"route": Prompt(chat)}, prompt=parts).winner.prompts == {"tone": "Be kind.", "route": chat}
    searched = promptvet.optimize(router(search={"prompts": [Prompt("No."), BETTER], "examples": 0}))
    assert searched.winner.prompts == {"main": BETTER.text}


def test_a_slot_that_no_case_fills_is_refused_in_messages(project):
    prompt = Prompt([{"role": "user", "content": "{{input}} is {{expected}}"}])
    experiment = Experiment(**project.settings | {"prompt": prompt, "cases": tickets(range(9))})
    assert "experiment.main.json[0]" in refusal(promptvet.validate, experiment)[0]


def test_a_file_experiment_takes_a_prompt_and_a_frame(project, server, monkeypatch):
    monkeypatch.chdir(project.folder)
    server.script = right_when(lambda request: "MAGIC" in request.prompt)
    result = promptvet.vet("experiment.yaml", prompts=BETTER)
    assert promptvet.confirm(result.run, cases=pd.DataFrame(tickets(range(200, 210)))).winner.holdout.cases == 50
    promptvet.export()
    assert Path("prompt.md").read_text() == BETTER.text


def test_an_experiment_stands_for_its_own_latest_run(folder):
    experiment = router()
    first = promptvet.vet(experiment, prompts=BETTER)
    vet(Prompt("Other. MAGIC"), name="other")
    assert promptvet.show(experiment).run == first.run
    assert first.run in promptvet.report(experiment, out="report.md").read_text()
    assert promptvet.confirm(experiment, cases=tickets(range(200, 210))).winner.holdout.cases == 40
    promptvet.export(experiment, to="prompts")
    assert (folder / "prompts" / "router.main.md").read_text() == BETTER.text


def test_experiments_with_one_name_each_find_their_own_run():
    def experiments():
        return router(), router(cases=tickets(range(300, 380)), agent=lambda request: answer(request))

    runs = [promptvet.vet(experiment, prompts=BETTER).run for experiment in experiments()]
    first, second = experiments()
    assert [promptvet.show(first).run, promptvet.show(second).run] == runs
    assert promptvet.export(first).run == runs[0]
    assert promptvet.confirm(first, cases=tickets(range(500, 510))).winner.holdout.cases == 40
    assert kinds(refusal(promptvet.show, router(name="other"))) == ["python.no_run"]


def test_an_export_warns_if_a_function_has_changed_since_the_verdict(caplog):
    result = vet()
    promptvet.export(result.run)
    assert "has changed" not in caplog.text
    promptvet.export(router(agent=lambda request: "billing"))
    assert f"`agent` has changed since run {result.run}" in caplog.text


def test_attachments_are_paths_from_the_working_folder(folder):
    from PIL import Image

    def scans(numbers):
        for number in numbers:
            Image.new("L", (4, 4), number).save(f"{number}.png")
        return pd.DataFrame({"scan": [Path(f"{number}.png") for number in numbers], "expected": list(numbers)})

    def agent(request):
        with Image.open(request["vars"]["scan"]) as image:
            return str(image.getpixel((0, 0))) if "MAGIC" in request["prompts"]["main"] else "unsure"

    cases = {"path": scans(range(70)), "attachments": ["scan"]}
    result = vet(cases=cases, agent=agent, metrics={"right": {"type": "equals"}})
    assert result.to_pandas().query("split == 'holdout'").input.isna().all()
    assert promptvet.confirm(result.run, cases=scans(range(70, 80))).gain.better == 40


def test_another_process_can_report_and_export_but_must_make_the_experiment_to_confirm(project, folder):
    result = vet(lang="zh")
    loading._latest.clear()
    assert project.run("report", "--out", "report.html", "--reveal").code == 0
    assert 'lang="zh' in (folder / "report.html").read_text("utf-8")
    assert (project.run("export").code, project.run("export", "--check").code) == (0, 0)
    assert (folder / "router.main.md").read_text() == BETTER.text
    fresh = tickets(range(200, 230))
    assert kinds(refusal(promptvet.confirm, result.run, cases=fresh)) == ["python.not_here"]
    router(lang="zh")
    assert promptvet.confirm(result.run, cases=fresh).verdict == "confirmed"


def test_an_export_overwrites_no_file_of_the_users(folder):
    (folder / "router.main.md").write_text("Mine")
    vet()
    with pytest.raises(promptvet.ExportRefused):
        promptvet.export()
    assert (folder / "router.main.md").read_text() == "Mine"


def test_what_needs_a_file_says_so():
    experiment = router()
    promptvet.vet(experiment, prompts=BETTER)
    problems = [
        *refusal(promptvet.seal, experiment),
        *refusal(promptvet.unseal, experiment),
        *refusal(promptvet.add_cases, experiment, input="Hi"),
        *refusal(promptvet.review(experiment).__enter__),
        *refusal(promptvet.vet, experiment, against="HEAD"),
        *refusal(promptvet.export, update_experiment=True),
    ]
    assert kinds(problems) == [*["python.needs_files"] * 4, "python.no_revision", "python.nothing_to_update"]


def test_a_case_can_be_added_where_the_cases_are_a_file(project):
    file = project.write("cases.jsonl", tickets(range(9)))
    promptvet.add_cases(router(cases=file), id="new", input="ticket number 99 is new", expected="billing")
    assert '"new"' in file.read_text()


def test_a_judge_is_calibrated_and_its_rubric_tuned_and_exported(project, server, folder):
    def reply(request):
        if request["model"] == "writer":
            return "It is STRICTLY polite."
        text = json.dumps(request["messages"])
        return form(verdict="fail" if "STRICTLY" in text and "rude" in text else "pass")

    server.script = reply
    words = ["rude", "kind"]
    rows = [{"input": f"ask {n} {n * 7919}", "output": words[n % 2], "label": n % 2 == 1} for n in range(120)]
    labels = project.write("labels.jsonl", rows)
    experiment = router(
        models={"main": project.model("main"), "writer": project.model("writer")},
        judge="main",
        proposer="writer",
        metrics={"polite": {"type": "llm-rubric", "value": "It is polite."}},
    )
    assert promptvet.sample_for_labels(experiment, size=3, out="sheet.csv").rows == 3
    assert not promptvet.calibrate(experiment, labels=labels, probe=0).passed
    tuned = promptvet.calibrate(experiment, labels=labels, improve=True)
    promptvet.export(tuned.run)
    assert "STRICTLY" in (folder / "router.rubric.md").read_text()


def test_cases_are_drafted_for_an_experiment_that_has_none(project):
    experiment = Experiment(**project.settings | {"prompt": Prompt("Route the ticket."), "cases": []})
    with suppress(promptvet.EvaluationError):  # The scripted model writes no case.
        promptvet.generate_cases(experiment, count=2, out="drafts.jsonl")
    assert "Route the ticket." in str(project.server.requests[0])


@pytest.mark.parametrize("page", ["README.md", "README.zh.md", "docs/python.md"])
def test_the_documented_example_gets_a_verdict(page):
    def agent(request):
        return answer(request | {"prompts": "MAGIC"}) if re.search("one word|一个词", str(request["prompts"])) else "?"

    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    (code,) = [block for block in blocks if "Experiment(" in block]
    exec(code, {"frame": pd.DataFrame(tickets(range(80))), "answer": agent})
    assert promptvet.show().verdict == "confirmed"


@pytest.mark.mlflow
def test_mlflow_gets_the_run_under_the_chosen_name():
    from mlflow import MlflowClient

    result = vet(tracking={"experiment": "chosen"})
    client = MlflowClient(result.mlflow.uri)
    assert client.get_experiment(result.mlflow.experiment_id).name == "chosen"
    assert client.get_run(result.mlflow.run_id).data.metrics["gain.mean"] == 1
