import csv
import json
from pathlib import Path

import pytest

import promptvet
from promptvet.notices import kind_of
from support import form, shown, tickets

RUBRIC = {"type": "llm-rubric", "value": "Is good."}
SCALE = {"type": "scale", "value": {"quality": "How good it is"}}
PAIRWISE = {"type": "pairwise", "against": "baseline"}


def calibrate(project, metric, judge, rows, *options, name="labels.jsonl"):
    project.configure(metrics={"good": metric})
    project.server.script = lambda request: judge(lambda field: shown(request["messages"], field))
    if isinstance(rows, list):
        rows = [{"input": f"question {n}", **row} for n, row in enumerate(rows)]
    return project.run("calibrate", "experiment.yaml", "--labels", project.write(name, rows).name, "--json", *options)


def calibrated_again(**options):
    """The last `calibrate` through Python, whose result keeps its notices. Its replies are cached."""
    return promptvet.calibrate("experiment.yaml", labels="labels.jsonl", **options)


def judge_doubts():
    warnings = promptvet.validate("experiment.yaml").warnings
    return [warning.arguments["doubt"] for warning in warnings if kind_of(warning) == "warning.judge_of_weight"]


def passes_if(condition):
    return lambda field: form(verdict="pass" if condition(field("output")) else "fail")


def rows_of(*counts):
    return [{"output": output, "label": label} for output, label, count in counts for _ in range(count)]


FAIR = passes_if(lambda output: "good" in output)


@pytest.mark.parametrize(("misses", "agreement", "kappa", "code"), [(2, 0.8, 0.6, 0), (3, 0.7, 0.4, 1)])
def test_agreement_and_kappa(project, misses, agreement, kappa, code):
    rows = rows_of(("good", "pass", 5 - misses), ("bad", "通过", misses), ("bad", "FAIL", 5), ("bad", "", 1))
    ran = calibrate(project, RUBRIC, FAIR, rows)
    (result,) = ran.json["metrics"]
    assert (ran.code, result["agreement"], result["kappa"]) == (code, agreement, pytest.approx(kappa))
    assert [each["place"] for each in result["differences"]] == [f"labels.jsonl:{n}" for n in range(6 - misses, 6)]
    assert ran.json["skipped"] == 1
    assert f"agreement {agreement:.3f}" in " ".join(
        project.run("calibrate", "experiment.yaml", "--labels", "labels.jsonl").out.split()
    )


@pytest.mark.parametrize("labels", [[1, 2, 3, 4, 5], [0, 0.25, 0.5, 0.75, 1]])
@pytest.mark.parametrize(("ratings", "correlation", "code"), [("21345", 0.9, 0), ("31245", 0.7, 1), ("33333", None, 1)])
def test_scores_pass_by_rank_correlation(project, labels, ratings, correlation, code):
    """1 - 6 * sum(d ** 2) / (n ** 3 - n), with sums of 2 and 6."""
    rows = [{"output": rating, "label": label} for rating, label in zip(ratings, labels, strict=True)]
    ran = calibrate(project, SCALE, lambda field: form(rating_1=field("output")), rows, "--probe", 0)
    assert (ran.code, ran.json["metrics"][0]["correlation"]) == (code, pytest.approx(correlation))


def test_a_judge_that_passes_everything_is_called_out(project):
    ran = calibrate(project, RUBRIC, FAIR, rows_of(("good", "pass", 36), ("good", "fail", 4)))
    (warning,) = calibrated_again().warnings
    assert (warning.kind, warning.arguments["weakness"].kind) == ("calibration.caution", "calibration.weak_kappa")
    assert ran.json["warnings"] == [warning]


def test_an_error_is_no_verdict_and_no_calibration(project):
    ran = calibrate(
        project, RUBRIC, lambda f: "?" if f("output") == "odd" else FAIR(f), rows_of(("good", 1, 9), ("odd", 0, 1))
    )
    (result,) = ran.json["metrics"]
    assert (ran.code, result["errors"], result["agreement"], result["differences"][0]["score"]) == (3, 1, 1, None)
    (reason,) = calibrated_again().reasons
    assert (reason.kind, reason.arguments["place"]) == ("calibration.errors", "labels.jsonl:10")
    assert [doubt.kind for doubt in judge_doubts()] == ["calibration.doubt_uncalibrated"]


def test_a_calibration_holds_until_the_rubric_changes(project):
    calibrate(project, RUBRIC, FAIR, rows_of(("good", "fail", 2)))
    assert [doubt.kind for doubt in judge_doubts()] == ["calibration.doubt_failed"]
    calibrate(project, RUBRIC, FAIR, rows_of(("good", "pass", 2), ("bad", "fail", 2)))
    project.configure(metrics={"good": RUBRIC | {"weight": 3}})
    (doubt,) = judge_doubts()
    # The lock keeps the weakness as English text.
    assert (doubt.kind, "4 rows prove little" in doubt.arguments["weakness"]) == ("calibration.doubt_weak", True)
    project.configure(metrics={"good": RUBRIC | {"value": "Is great."}})
    assert [doubt.kind for doubt in judge_doubts()] == ["calibration.doubt_uncalibrated"]


def shifts(ran):
    return {name: bias["shift"] for name, bias in ran.json["metrics"][0]["biases"].items() if bias}


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        (lambda output: "good" in output, {"length": 0, "format": 0}),
        (lambda output: "good" in output or len(output) > 40, {"length": 1, "format": 0}),
        (lambda output: "good" in output or "**" in output, {"length": 0, "format": 1}),
    ],
)
def test_length_and_format_biases(project, condition, expected):
    ran = calibrate(project, RUBRIC, passes_if(condition), rows_of(("good", "pass", 4), ("不好。很差。", "fail", 4)))
    assert shifts(ran) == expected
    biased = [warning for warning in calibrated_again().warnings if warning.kind == "calibration.biased"]
    assert [warning.arguments["bias"].kind for warning in biased] == [
        f"calibration.bias_{name}" for name in expected if expected[name]
    ]


def test_self_preference(project):
    rows = [{"output": "good", "label": "fail", "model": "main"}, {"output": "bad", "label": "fail", "model": "other"}]
    rows += [{"output": "good", "label": "pass", "model": name} for name in ("openai/main", "other")]
    assert shifts(calibrate(project, RUBRIC, FAIR, rows, "--probe", 0)) == {"self_preference": 0.5}


PAIRS = [
    {"output_1": "good", "output_2": "poor", "preferred": "output_1", "model_1": "x", "model_2": "main"},
    {"output_1": "poor", "output_2": "good", "preferred": 2, "model_1": "main", "model_2": "x"},
    {"output_1": "poor", "output_2": "poor", "preferred": "tie"},
]


@pytest.mark.parametrize(
    ("picks_a", "agreement", "expected"),
    [
        (lambda a, b: a == "good", 1, {"position": 0, "length": 0, "format": 0, "self_preference": 0}),
        (lambda a, b: True, 0.5, {"position": 0.5, "length": 0, "format": 0, "self_preference": 0.5}),
        (lambda a, b: (len(a), b) > (len(b), a), 1, {"position": 0, "length": 1, "format": 1, "self_preference": 0}),
    ],
)
def test_pairs(project, picks_a, agreement, expected):
    ran = calibrate(project, PAIRWISE, lambda f: form(winner="BA"[picks_a(f("output_a"), f("output_b"))]), PAIRS)
    assert (ran.json["metrics"][0]["agreement"], shifts(ran), ran.json["skipped"]) == (agreement, expected, 1)


def test_a_rubric_can_be_measured_on_pairs(project):
    assert calibrate(project, RUBRIC, FAIR, PAIRS).json["metrics"][0]["agreement"] == 1


@pytest.mark.parametrize(
    ("metric", "text", "message"),
    [
        (RUBRIC, "input,output,label\nq,a,perhaps\n", 'labels.csv:2: the label "perhaps" is no verdict'),
        (RUBRIC, "input,output,label\nq,a,nan\nq,a,9\n", 'labels.csv:3: the label "9"'),
        (RUBRIC, "input,output,label\nq,a,\n", "no row has a label"),
        (RUBRIC, "input,answer,label\nq,a,pass\n", 'has no "output"'),
        (RUBRIC, "input,output,label\n,a,pass\n", '"input" is empty'),
        (RUBRIC, "input,output,metric,label\nq,a,god,pass\n", 'Did you mean "good"?'),
        (RUBRIC | {"value": "{{expected}}"}, "input,output,label\nq,a,pass\n", 'has no "expected"'),
        (SCALE, "input,output,label\nq,a,4\nq,b,0.5\n", "labels.csv:3: other labels of this metric run from 1 to 5"),
        (PAIRWISE, "input,output,label\nq,a,pass\n", "compares two answers"),
        (PAIRWISE, "input,output_1,output_2,label\nq,a,b,3\n", "names no output"),
        ({"type": "equals"}, "input,output,label\nq,a,pass\n", "none has a judge"),
    ],
)
def test_a_mistake_exits_2_before_any_call(project, server, metric, text, message):
    ran = calibrate(project, metric, FAIR, text, name="labels.csv")
    assert (ran.code, server.requests) == (2, [])
    assert message in ran.err


def sample(project, size, out):
    return project.run("calibrate", "experiment.yaml", "--sample", size, "--out", out)


@pytest.mark.slow
def test_the_sheet_favours_disputes_then_near_misses_then_both_verdicts(project, server):
    def script(request):
        if request["model"] == "main":
            return str(request.number)
        number = int(shown(request["messages"], "output"))
        return form(rating_1={7: 1 if request["model"] == "x" else 5, 8: 4, 9: 3, 10: 1}.get(number, 5))

    server.script = script
    models = {name: project.model(name) for name in ("main", "x", "y")}
    project.configure(metrics={"good": SCALE}, models=models, judge=["x", "y"])
    for size, wanted in ((1, {7}), (2, {7, 8}), (3, {7, 8, 9}), (5, {7, 8, 9, 10})):
        sample(project, size, f"{size}.json")
        rows = json.loads(Path(f"{size}.json").read_text())
        assert (len(rows), wanted - {int(row["output"]) for row in rows}) == (size, set())
    assert (list(rows[0]), rows[0]["label"]) == (["id", "metric", "input", "output", "label", "model"], "")
    assert all(request.number < 100 for request in server.requests if request["model"] == "main")


def test_a_labelled_sheet_reads_back_as_the_requests_that_were_judged(project, server):
    outputs = ["=1+1", "'=good", '- 好, "很好"\n第二行', "@good"]
    project.write("train.jsonl", tickets(range(4), context=lambda n: ["一", "二"]))
    project.configure(metrics={"good": {"type": "llm-rubric", "value": "Means {{expected}}."}})
    server.script = lambda r: form(verdict="pass") if shown(r["messages"], "rubric") else outputs[r.number]
    assert sample(project, 9, "sheet.csv").code == 0
    with Path("sheet.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert sorted(row["output"] for row in rows) == sorted(f"'{each}" for each in outputs)
    with Path("sheet.csv").open("w", encoding="gbk", newline="") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=";")
        writer.writeheader()
        writer.writerows(row | {"label": "是"} for row in rows)
    result = promptvet.calibrate("experiment.yaml", labels="sheet.csv", probe=0, encoding="gbk")
    assert (result.metrics[0].agreement, result.spent.calls, result.spent.cached) == (1, 0, 4)
    refused = sample(project, 9, "sheet.csv")
    assert (refused.code, "already exists" in refused.err) == (2, True)


def test_scores_that_rank_well_and_pass_the_wrong_answers_are_called_out(project):
    ran = calibrate(
        project, SCALE, lambda f: form(rating_1=f("output")), rows_of(("4", 1, 20), ("5", 2, 20)), "--probe", 0
    )
    weakness = calibrated_again(probe=0).warnings[0].arguments["weakness"]
    assert (ran.code, weakness.kind, weakness.arguments) == (0, "calibration.weak_threshold", {"agreement": 0})


def test_the_reason_for_a_pair_is_made_of_notices(project):
    calibrate(project, PAIRWISE, lambda field: form(winner="A"), PAIRS, "--probe", 0)
    reason = calibrated_again(probe=0).metrics[0].differences[0].reason
    assert [(item.kind, item.arguments["number"]) for item in reason.arguments["items"]] == [
        ("calibration.order", 1),
        ("calibration.order", 2),
    ]


def test_probes_that_pass_the_budget_lose_no_result(project):
    project.configure(budget={"calls": 5})
    ran = calibrate(project, RUBRIC, FAIR, rows_of(("good", 1, 2), ("bad", 0, 2)))
    assert (ran.code, shifts(ran), "length bias is not measured" in ran.err) == (0, {}, True)


def test_faithfulness_needs_each_rows_context(project):
    project.write("train.jsonl", tickets(range(4), context=str))
    assert 'has no "context"' in calibrate(project, {"type": "faithfulness"}, FAIR, rows_of(("a", 1, 1))).err


def test_a_sheet_of_pairs_says_which_answer_is_the_models(project, server):
    project.configure(metrics={"good": {"type": "pairwise"}})
    server.script = lambda r: form(winner="A") if shown(r["messages"], "criteria") else f"mine {r.number}"
    sample(project, 10, "pairs.json")
    for row in json.loads(Path("pairs.json").read_text()):
        assert [row[f"model_{n}"] == "main" for n in (1, 2)] == [row[f"output_{n}"].startswith("mine") for n in (1, 2)]


@pytest.mark.parametrize("labels", [["0", "0,25", "0,5", "0,75", "1,00"], ["0%", "25 %", "50%", "７５％", "100%"]])
@pytest.mark.parametrize(
    "totals", ["", "Total;;0,5", "平均分：;;0,5", ";;2,5", "合计;5;2,5", ";Average;=AVERAGE(C2:C6)"]
)
def test_labels_are_read_as_a_spreadsheet_shows_them_and_totals_are_none(project, labels, totals):
    lines = ["input;output;label", *(f"question {n};{n};{label}" for n, label in enumerate(labels, 1)), totals]
    ran = calibrate(project, SCALE, lambda field: form(rating_1=field("output")), "\n".join(lines), name="l.csv")
    (result,) = ran.json["metrics"]
    assert (result["rows"], result["correlation"], ran.json["skipped"]) == (5, pytest.approx(1), 0)


def test_an_answer_to_the_input_total_is_still_a_label(project):
    rows = [*rows_of(("good", "pass", 2), ("", "fail", 1)), {"input": "Total", "output": "bad", "label": "fail"}]
    assert calibrate(project, RUBRIC, FAIR, rows).json["metrics"][0]["rows"] == 4


def test_clean_removes_a_calibrations_replies(project):
    calibrate(project, RUBRIC, FAIR, rows_of(("good", "pass", 2), ("bad", "fail", 2)), "--probe", 0)
    assert [promptvet.clean(older_than=days).replies for days in (1, 0)] == [0, 4]
