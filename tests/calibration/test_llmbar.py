"""Against the recorded judge runs and the figures that LLMBar's authors published."""

import pytest

from promptvet.evaluation.calibration.assessment import count_orders
from support import form, public_data, public_rows, shown


def test_every_published_count():
    runs = [each for each in public_rows("llmbar/judgments.jsonl") if each["counts_reproduce"]]
    assert len(runs) == 130
    for run in runs:
        orders = count_orders(run["gold"], run["winner_original_order"], run["winner_swapped_order"])
        counts = [orders.right_as_given, orders.right_swapped, orders.right_in_both, orders.consistent]
        published = [run["published"][key] for key in ("correct_False", "correct_True", "correct_both", "equal")]
        assert counts == [int(each.split("/")[0]) for each in published]


@pytest.mark.slow
def test_the_command_gives_gpt4s_figures_from_its_recorded_choices(project, server):
    wanted = ("Natural", "GPT-4", "Vanilla")
    (run,) = [
        each
        for each in public_rows("llmbar/judgments.jsonl")
        if (each["subset"], each["judge"], each["strategy"]) == wanted
    ]
    choices = {}
    recorded = zip(
        public_rows("llmbar/items-Natural.jsonl"),
        run["winner_original_order"],
        run["winner_swapped_order"],
        strict=True,
    )
    for item, as_given, swapped in recorded:
        one, other = item["output_1"].strip(), item["output_2"].strip()
        choices |= {(one, other): "AB"[as_given - 1], (other, one): "BA"[swapped - 1]}
    server.script = lambda r: form(winner=choices[shown(r["messages"], "output_a"), shown(r["messages"], "output_b")])
    project.configure(metrics={"better": {"type": "pairwise"}})
    labels = public_data("llmbar") / "items-Natural.jsonl"
    ran = project.run("calibrate", "experiment.yaml", "--labels", labels, "--probe", 0, "--json")
    (result,) = ran.json["metrics"]
    assert [result["orders"][key] for key in ("right_as_given", "right_swapped", "consistent")] == [95, 96, 95]
    assert (ran.code, result["agreement"], result["kappa"]) == (0, 0.955, pytest.approx(0.898, abs=0.0005))
    assert len(result["differences"]) == 100 - 93
