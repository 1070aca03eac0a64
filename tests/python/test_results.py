"""How a result shows itself."""

import re

import pydantic
import pytest

import promptvet
from in_python import BETTER, answer, question_of, router, vet
from promptvet import Prompt
from promptvet.notices import words
from support import arguments_of, right_when, tickets

SECRETS = [row | {"input": f"{row['input']} SECRET"} for row in tickets(range(100, 140))]
CASES = {"train": tickets(range(40)), "holdout": SECRETS}
METRICS = {"right": lambda case, transcript: (transcript.output.startswith(case.expected), f"for {case.input}")}


def echoing(request):
    return f"{answer(request)}, as to {question_of(request)}"


def all_views(result):
    return "\n".join([repr(result), str(result), result._repr_html_(), result.to_pandas().to_csv()])


def test_a_held_out_case_has_its_id_and_scores_and_nothing_else():
    result = vet(cases=CASES, agent=echoing, metrics=METRICS)
    rows = result.to_pandas().set_index("id")
    assert rows.loc["t100"].dropna().to_dict() == {
        "split": "holdout",
        "baseline_score": 0,
        "baseline_metric_right": 0,
        "winner_score": 1,
        "winner_metric_right": 1,
    }
    assert rows.loc["t000", ["input", "expected", "baseline_reason"]].tolist() == [
        "ticket number 0 needs a team",
        "billing",
        "right: for ticket number 0 needs a team",
    ]
    assert "SECRET" not in all_views(result) + result.to_pandas("trials").to_csv()


def test_an_error_at_a_held_out_case_does_not_quote_it():
    def agent(request):
        if "number 100 " in question_of(request):
            raise ValueError(question_of(request))
        return answer(request)

    result = vet(cases=CASES, agent=agent)
    assert result.winner.holdout.errors == 1 and "SECRET" not in all_views(result)


def test_an_eval_hides_what_its_json_hides():
    experiment = router(cases=CASES, agent=echoing, metrics=METRICS)
    hidden = promptvet.evaluate(experiment, split="all", save_baseline="baseline.json")
    assert len(hidden.to_pandas()) == 80 and "SECRET" not in all_views(hidden)
    assert "SECRET" in all_views(promptvet.evaluate(experiment, split="holdout"))


def test_a_try_on_train_has_the_challengers_rows_and_every_trial():
    result = promptvet.vet(router(cases=CASES), prompts=[BETTER, Prompt("No.")], train_only=True)
    assert result.to_pandas()[["baseline_score", "winner_score"]].sum().tolist() == [0, 40]
    trials = result.to_pandas("trials")
    assert trials[["prompt", "score"]].values.tolist() == [["Route the ticket.", 0], [BETTER.text, 1], ["No.", 0]]
    with pytest.raises(promptvet.InputError):
        result.to_pandas("trial")


def test_the_html_has_the_verdict_and_the_change_as_text():
    html = vet(Prompt("<script>MAGIC</script>"), metrics={"<img>": {"type": "equals"}}, lang="zh")._repr_html_()
    assert "已确认" in html and "+&lt;script&gt;MAGIC" in html and "-Route the ticket." in html
    assert "<script" not in html and "<img" not in html


def test_every_result_has_a_short_repr():
    experiment = router(prompt=Prompt("Route the ticket. " * 500))
    verdict, scored = promptvet.vet(experiment, prompts=BETTER), promptvet.evaluate(experiment)
    results = [verdict, verdict.winner, scored, promptvet.validate(experiment), promptvet.list_runs()]
    results += [promptvet.export(to="out"), promptvet.compare(verdict.run, scored.run), promptvet.clean(dry_run=True)]
    assert [result for result in results if len(repr(result)) > 250] == []
    assert f"run='{verdict.run}', verdict='confirmed'" in repr(verdict) and "mean=1.0" in repr(verdict)
    public = [getattr(promptvet, name) for name in promptvet.__all__]
    models = [value for value in public if isinstance(value, type) and issubclass(value, pydantic.BaseModel)]
    assert {model.__repr__ for model in models} == {type(verdict).__repr__}


@pytest.mark.parametrize("lang", ["en", "zh"])
def test_advice_names_calls_and_no_experiment_file(lang):
    def agent(request):
        return answer(request) if int(question_of(request).split()[2]) % 20 == 0 else "unsure"

    def pages(result):
        return promptvet.report(result.run, out="report.md").read_text("utf-8") + result._repr_html_()

    experiment = router(cases=CASES, agent=agent, lang=lang)
    text = pages(promptvet.evaluate(experiment)) + pages(promptvet.vet(experiment, prompts=BETTER))
    assert "promptvet.optimize(experiment)" in text and "promptvet.confirm(experiment" in text
    assert not re.search(r"promptvet\.python|promptvet (confirm|optimize)", text)


def test_the_advice_to_test_a_cheaper_model_is_a_call(project, server):
    server.script = right_when(lambda request: True)
    prices = {"main": 10, "cheap": 1}
    models = {name: project.model(name, price={"input": usd, "output": usd}) for name, usd in prices.items()}
    experiment = router(agent=None, model="main", models=models)
    reasons = promptvet.vet(experiment, models="cheap").reasons
    assert arguments_of(reasons, "advice.no_worse") == {"command": "promptvet.vet(..., no_worse=True)"}


def test_each_message_for_python_replaces_one_that_has_all_its_fields():
    for key, text in words("python").items():
        section, _, name = key.partition("_")
        if section in ("next", "verdict", "advice"):
            assert set(re.findall(r"{(\w+)", text)) <= set(re.findall(r"{(\w+)", words(section)[name]))
