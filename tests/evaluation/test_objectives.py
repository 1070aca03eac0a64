import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

from fakes import attempt, evaluation_of
from promptvet.evaluation.comparison import compare
from promptvet.evaluation.objectives import MacroF1
from promptvet.records import CaseResult
from promptvet_metrics import Case

F1 = MacroF1("macro-F1", "output", ignore_case=False)


def results(expected, given):
    cases = [Case(str(n), "q", label) for n, label in enumerate(expected)]
    return [
        CaseResult(case, tuple(attempt(case, 0, output=output) for output in outputs), {})
        for case, outputs in zip(cases, given, strict=True)
    ]


def labelled(project, labels, holdout):
    for name, start, each in (("train.jsonl", 0, labels), ("holdout.jsonl", 100, holdout)):
        project.write(name, [{"input": f"ticket number {n}", "expected": x} for n, x in enumerate(each, start)])


@pytest.mark.parametrize(
    ("expected", "given", "value"),
    [
        ("AAAAAAAABB", "AAAAAAAAAA", (16 / 18 + 0) / 2),
        ("AAAAAAAABB", "AAAAABBBBB", (10 / 13 + 4 / 7) / 2),
        ("是是否否", "是?否否", (2 / 3 + 1) / 2),
    ],
)
def test_macro_f1(expected, given, value):
    assert F1.value(results(expected, given)) == pytest.approx(value)


@given(st.lists(st.tuples(st.sampled_from("ABC"), st.text("ABCX", min_size=2, max_size=2)), min_size=1))
def test_macro_f1_is_scikit_learns_value(rows):
    found = results(*zip(*rows, strict=True))
    expected, given = zip(*((label, output) for label, outputs in rows for output in outputs), strict=True)
    assert F1.value(found) == pytest.approx(f1_score(expected, given, labels=sorted(set(expected)), average="macro"))


@pytest.mark.parametrize(("fixed", "proven"), [(4, False), (6, True)])
def test_a_gain_in_macro_f1_needs_the_permutation_test(fixed, proven):
    """With only gains, the test's p is 2 ** -fixed: 0.0625, then 0.016."""
    expected = "A" * 20 + "B" * 10
    sides = results(expected, "A" * 30), results(expected, "A" * (30 - fixed) + "B" * fixed)
    low, _ = compare(*map(evaluation_of, sides), F1).bootstrap_f1(lambda result: result.group, 0.05)
    assert (low > 0) == proven


def test_always_a_loses_to_a_candidate_with_lower_accuracy(project, server):
    labelled(project, "AAAAAAAABB", "AAAAAAAABB" * 10)
    project.configure(objective="macro_f1")
    project.variants("BOLD")
    server.script = lambda r: "B" if "BOLD" in r.prompt and r.number % 10 >= 5 else "A"
    result = project.optimize().json
    before, after = (result[side]["train"] for side in ("baseline", "winner"))
    assert [(each["score"], round(each["objective"], 3)) for each in (before, after)] == [(0.8, 0.444), (0.7, 0.670)]
    assert (result["verdict"], round(result["gain"]["mean"], 3)) == ("confirmed", 0.226)
    assert after["confusion"] == {"A": {"A": 5, "B": 3}, "B": {"B": 2}}
    assert "B 0 20" in " ".join(project.run("show").out.split())


def test_recall_is_raised_under_its_cap_and_confirmed_on_the_positives(project, server):
    labelled(project, ["yes", "no"] * 20, ["yes", "no"] * 20)
    project.configure(objective={"recall": "yes", "max_false_positive_rate": 0.1})
    project.variants("ALWAYS", "AT THE CAP", "CAREFUL")

    def script(request):
        positive, n = request.number % 2 == 0, request.number % 100
        says = {"ALWAYS": True, "AT THE CAP": positive or n < 4, "CAREFUL": positive and n < 30}
        return "yes" if says.get(request.prompt) else "no"

    server.script = script
    result = project.optimize().json
    assert (result["verdict"], result["winner"]["prompts"]["main"]) == ("confirmed", "CAREFUL")
    assert (result["gain"]["mean"], result["gain"]["better"]) == (0.75, 15)

    project.write("prompt.md", "ALWAYS")
    ran = project.eval()
    assert (ran.code, ran.json["summary"]["objective"], ran.json["summary"]["vetoes"]) == (
        1,
        1,
        {"false_positives": 20},
    )


@pytest.mark.parametrize(("ignore_case", "value"), [(True, 1), (False, 0)])
def test_labels_match_as_the_equals_metric_does(project, server, ignore_case, value):
    project.configure(objective="macro_f1", metrics={"m": {"type": "equals", "ignore_case": ignore_case}})
    server.script = lambda request: request.label.upper()
    assert project.eval().json["summary"]["objective"] == value


def test_a_list_is_no_label(project):
    labelled(project, ["A", ["A", "B"]], "AB")
    project.configure(objective="macro_f1")
    project.refuses("train.jsonl:2: macro-F1 needs one label")
