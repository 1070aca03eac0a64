"""The commands' JSON, requests and files, on a small experiment that routes tickets."""

import subprocess
from collections import Counter
from random import Random

import pytest

from support import LABELS, Raw, completion, form, right_when, shown, tickets

FILE = "experiment.yaml"
VET = ("vet", FILE, "--prompt", "edit.md")
OPTIMIZE = ("optimize", FILE)
REFUSAL = "Sorry, I can't help with that."
NO_PROMISES = {"type": "not-contains", "value": "guarantee", "veto": True}


def is_edited(request):
    return "MAGIC" in request.prompt


def router(after, before):
    """The edit is right on the tickets whose number meets `after`, and the first prompt on those that meet `before`."""
    return right_when(lambda request: (after if is_edited(request) else before)(request.number))


def always(number):
    return True


def never(number):
    return False


def every_fourth(number):
    return number % 4 == 0


def promising(script, when):
    return lambda request: f"{script(request)} guarantee" if when(request) else script(request)


def failing(script, when, status=400):
    return lambda request: Raw(status, "no") if when(request) else script(request)


def unsteady(share_right):
    """A model whose repeated attempts differ, and whose mistakes are other labels."""
    attempts = Counter()

    def script(request):
        key = f"{request['model']} {request.prompt} {request.question}"
        attempts[key] += 1
        random = Random(f"{key} {attempts[key]}")
        return request.label if random.random() < share_right(request) else random.choice([*LABELS, "unsure"])

    return script


def with_veto(project, veto=True):
    project.configure(metrics={"correct": {"type": "contains"}, "no_promises": NO_PROMISES | {"veto": veto}})


def with_priced_models(project):
    prices = {"main": 100, "medium": 10, "small": 1}
    models = {name: project.model(name, price={"input": usd, "output": usd}) for name, usd in prices.items()}
    project.configure(models=models, confirm={"margin": 0.25})


def with_fields(project, cases, **fields):
    project.write("train.jsonl", tickets(range(12), **fields))
    project.write("holdout.jsonl", tickets(range(100, 130), **fields))
    project.configure(cases=project.settings["cases"] | cases)


VERDICTS = {
    "confirmed": router(always, every_fourth),
    "regressed": router(lambda n: n < 100, lambda n: n >= 100),
    "vetoed": promising(router(always, never), lambda request: is_edited(request) and request.number == 103),
    "overfit": router(lambda n: n < 100, never),
    "inconclusive": router(lambda n: n % 100 < 8, lambda n: n % 100 < 6),
}


@pytest.mark.parametrize("command", [OPTIMIZE, VET], ids=["optimize", "vet"])
@pytest.mark.parametrize("verdict", VERDICTS)
def test_verdict(small, golden, verdict, command):
    with_veto(small)
    small.server.script = VERDICTS[verdict]
    golden.run(*command, verdict=verdict)
    golden.run("show")
    golden.run("export", "--to", "out")
    golden.run("export", "--to", "out", "--unconfirmed")
    golden.check()


def test_verdict_unchanged(small, golden):
    small.server.script = router(every_fourth, every_fourth)
    golden.run(*OPTIMIZE, verdict="unchanged")
    golden.run("vet", FILE, "--prompt", "prompt.md", verdict="unchanged")
    golden.run("export", "--to", "out", code=1)
    golden.run("confirm", "--cases", "holdout.jsonl", code=2)
    golden.check()


def test_vetoes_on_train(small, golden):
    with_veto(small)
    small.server.script = promising(router(always, every_fourth), lambda request: request.number == 5)
    golden.run("eval", FILE, code=1)
    golden.run(*OPTIMIZE, verdict="vetoed")
    golden.run(*VET, verdict="vetoed")
    golden.run("export", "--to", "out", "--accept-veto", "no_promises")
    golden.check()


@pytest.mark.parametrize("veto", ["no-worse", {"max_rate": 0.1}], ids=["no-worse", "max-rate"])
def test_tolerant_veto(small, golden, veto):
    with_veto(small, veto)
    promised = {"Route the ticket.": [110], "Route the ticket. MAGIC": [100], "More MAGIC": [100, 101]}
    small.server.script = promising(router(always, never), lambda request: request.number in promised[request.prompt])
    golden.run(*VET, verdict="confirmed")
    small.write("edit.md", "More MAGIC")
    golden.run(*VET, verdict="vetoed")
    golden.check()


def test_a_broken_veto_stands(small, golden):
    with_veto(small)
    small.server.script = promising(router(always, never), lambda request: is_edited(request) and request.number == 203)
    golden.run(*VET, verdict="confirmed")
    golden.run("confirm", "--cases", small.write("fresh.jsonl", tickets(range(200, 206))).name, verdict="vetoed")
    golden.run("confirm", "--cases", small.write("more.jsonl", tickets(range(300, 306))).name, verdict="vetoed")
    golden.run(*VET, verdict="vetoed")
    golden.run("export", golden.run_ids()[0], "--to", "out", code=1)
    golden.check()


def test_no_worse(small, golden):
    small.configure(confirm={"margin": 0.25})
    small.server.script = router(always, lambda n: n > 1)
    golden.run(*VET, verdict="inconclusive")
    golden.run(*VET, "--no-worse", verdict="confirmed")
    golden.run(*OPTIMIZE, "--no-worse", verdict="confirmed")
    golden.run("confirm", "--cases", small.write("fresh.jsonl", tickets(range(200, 210))).name, verdict="confirmed")
    golden.check()


def test_no_worse_is_not_shown(small, golden):
    small.server.script = router(lambda n: n != 101, lambda n: n > 1)
    golden.run(*VET, "--no-worse", verdict="inconclusive")
    small.write("edit.md", "More MAGIC")
    small.server.script = router(lambda n: n < 106, always)
    golden.run(*VET, "--no-worse", verdict="regressed")
    golden.run(*VET, verdict="regressed")
    golden.check()


def test_cheaper_model(small, golden):
    with_priced_models(small)
    small.server.script = right_when(lambda request: request["model"] != "small" or request.number % 2)
    golden.run("validate", FILE)
    golden.run("vet", FILE, "--model", "medium", "--model", "small", "--no-worse", verdict="confirmed")
    golden.run("export", "--to", "out")
    golden.file("out/promptvet.json")
    golden.run("eval", FILE)
    golden.run("export", "--to", "out", "--update-experiment")
    golden.file(FILE)
    golden.check()


@pytest.mark.parametrize(
    ("verdict", "is_right"),
    [("confirmed", always), ("unchanged", every_fourth), ("regressed", lambda n: n < 100 or n % 4 == 0)],
    ids=["confirmed", "unchanged", "regressed"],
)
def test_goal_cost(small, golden, verdict, is_right):
    with_priced_models(small)
    small.configure(search={"examples": 0, "models": ["small"], "goal": "cost"})
    small.server.script = right_when(lambda request: request["model"] == "main" or is_right(request.number))
    golden.run("validate", FILE)
    golden.run(*OPTIMIZE, verdict=verdict)
    golden.run("confirm", "--cases", small.write("fresh.jsonl", tickets(range(200, 206))).name)
    golden.run("vet", FILE, "--model", "medium")
    golden.check()


def test_goal_cost_in_tokens(small, golden):
    small.write("prompt.md", "Route the ticket, and take great care in doing so. " * 3)
    models = {name: small.model(name) for name in ("main", "writer")}
    small.configure(models=models, proposer="writer", search={"examples": 0, "goal": "cost"}, confirm={"margin": 0.25})
    shorter = "<new_instruction>Route it.</new_instruction>"
    small.server.script = lambda request: shorter if request["model"] == "writer" else request.label
    golden.run(*OPTIMIZE, verdict="confirmed")
    golden.check()


def test_train_only(small, golden):
    small.write("poor.md", "Guess.")
    small.server.script = router(lambda n: n != 4, every_fourth)
    golden.run(*VET, "--prompt", "poor.md", "--train-only", code=1)
    golden.run("export", "--to", "out", "--unconfirmed", code=1)
    golden.run(*VET, "--prompt", "poor.md", verdict="confirmed")
    golden.run("runs")
    golden.check()


def test_against_a_revision(small, golden, git_identity):
    small.configure(params={"temperature": 1})
    for arguments in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Start"]):
        subprocess.run(["git", *arguments], check=True, capture_output=True)
    golden.run("vet", FILE, "--against", "HEAD", "--train-only", code=1)
    small.write("prompt.md", "MAGIC")
    small.configure(models={"main": small.model("newer")}, params={"temperature": 0})
    small.server.script = router(always, never)
    golden.run("vet", FILE, "--against", "HEAD", verdict="confirmed")
    golden.run("confirm", "--cases", small.write("fresh.jsonl", tickets(range(200, 206))).name, verdict="confirmed")
    golden.run("export", "--to", ".")
    golden.file("promptvet.json")
    golden.check()


OBJECTIVES = {
    "score": ("score", 1),
    "pass-rate": ("pass_rate", 3),
    "pass-k": ("pass^2", 3),
    "recall": ({"recall": "billing", "max_false_positive_rate": 0.4}, 1),
    "macro-f1": ("macro_f1", 1),
    "macro-f1-repeated": ("macro_f1", 2),
}


def with_objective(project, name):
    objective, repeat = OBJECTIVES[name]
    metrics = {"correct": {"type": "equals", "weight": 3}, "known": {"type": "one-of", "value": LABELS}}
    project.configure(objective=objective, metrics=metrics, run={"repeat": repeat, "concurrency": 1})
    project.server.script = unsteady(lambda request: 0.9 if is_edited(request) else 0.3)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_objective(small, golden, objective):
    with_objective(small, objective)
    golden.run("eval", FILE)
    golden.run(*OPTIMIZE)
    golden.run("confirm", "--cases", small.write("fresh.jsonl", tickets(range(200, 209))).name)
    golden.run("compare", *golden.run_ids()[:2])
    golden.run("runs")
    golden.check()


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_saved_scores(small, golden, objective):
    with_objective(small, objective)
    with_priced_models(small)
    golden.run("eval", FILE, "--split", "all", "--save-baseline", "old.json")
    golden.file("old.json")
    small.configure(model="medium")
    if objective != "pass-k":
        # New cases have no saved score. With pass^k, a new train case still makes `--no-worse` divide by zero.
        small.write("train.jsonl", tickets(range(1, 14)))
    small.write("holdout.jsonl", tickets(range(101, 118)))
    golden.run("eval", FILE, "--baseline", "old.json")
    golden.run(*VET, "--baseline", "old.json", "--no-worse")
    golden.run(*OPTIMIZE, "--baseline", "old.json")
    golden.run("confirm", "--cases", small.write("fresh.jsonl", tickets(range(200, 206))).name, code=2)
    golden.run("runs")
    golden.check()


def test_errors(small, golden):
    errors = {(False, 3), (True, 7), (False, 100), (True, 101)}
    small.server.script = failing(router(always, every_fourth), lambda r: (is_edited(r), r.number) in errors)
    golden.run("eval", FILE, "--save-baseline", "old.json", code=3)
    golden.run(*OPTIMIZE, verdict="confirmed")
    golden.run("compare", *golden.run_ids())
    with_veto(small)
    golden.run(*VET, verdict="vetoed")
    golden.check()


def test_an_error_on_a_held_out_case_breaks_a_veto(small, golden):
    with_veto(small)
    small.server.script = failing(router(always, never), lambda request: is_edited(request) and request.number == 101)
    golden.run(*VET, verdict="vetoed")
    small.server.script = router(always, never)
    golden.run(*VET, verdict="confirmed")
    golden.check()


@pytest.mark.parametrize("command", [OPTIMIZE, VET], ids=["optimize", "vet"])
def test_resume(small, golden, command):
    small.server.script = failing(router(always, every_fourth), lambda request: request.number >= 108, 401)
    golden.run(*command, code=3)
    golden.run("show", code=2)
    golden.run("runs")
    small.server.script = router(always, every_fourth)
    golden.run(*command, "--resume", "--no-worse", code=2)
    golden.run(*command, "--resume", verdict="confirmed")
    golden.run(*command, "--resume", verdict="confirmed")
    golden.check()


def test_slices(small, golden):
    with_fields(small, {"slices": ["language"]}, language=lambda n: "zh" if n >= 119 or n == 11 else "en")
    small.server.script = router(lambda n: n < 119, lambda n: n >= 119)
    golden.run("eval", FILE, "--split", "all", "--save-baseline", "old.json")
    golden.run(*VET, verdict="regressed")
    small.write("prompt.md", "MAGIC")
    golden.run("eval", FILE, "--split", "all", "--baseline", "old.json", code=1)
    golden.run("runs")
    golden.check()


def test_groups(small, golden):
    with_fields(small, {"group_by": "customer"}, customer=lambda n: n // 4 if n < 120 else n)
    small.server.script = router(lambda n: n % 5 != 0, every_fourth)
    golden.run("validate", FILE)
    golden.run("eval", FILE)
    golden.run(*OPTIMIZE)
    golden.run("compare", *golden.run_ids())
    golden.check()


def test_copied_and_quoted_cases_are_left_out(small, golden):
    copies = [row | {"id": f"copy-{row['id']}"} for row in tickets([0, 1, 100])]
    small.write("holdout.jsonl", tickets(range(100, 116)) + copies)
    small.write("edit.md", "MAGIC, as for: ticket number 105 needs a team")
    small.server.script = router(always, every_fourth)
    golden.run(*VET, verdict="confirmed")
    golden.run("confirm", "--cases", small.write("fresh.jsonl", tickets([2, 3, 104, 200, 201])).name)
    golden.check()


def test_looks(small, golden):
    small.server.script = router(always, every_fourth)
    golden.run(*VET, verdict="confirmed")
    golden.run(*VET, verdict="confirmed")
    golden.run(*OPTIMIZE, verdict="confirmed")
    small.write("edit.md", "MAGIC two")
    golden.run("validate", FILE)
    golden.run(*VET, "--no-worse", "--train-only")
    golden.run(*VET, verdict="confirmed")
    (small.folder / "experiment.lock").unlink()
    small.write("edit.md", "MAGIC three")
    golden.run(*VET)
    small.write("holdout.jsonl", tickets(range(108, 124)))
    small.write("edit.md", "MAGIC four")
    golden.run(*VET, verdict="confirmed")
    golden.check()


def test_losses_cannot_be_taken_away(small, golden):
    small.server.script = router(lambda n: 8 < n < 110, lambda n: n >= 110)
    golden.run(*VET, verdict="inconclusive")
    small.write("holdout.jsonl", tickets(range(100, 110)))
    small.write("edit.md", "More MAGIC")
    golden.run(*VET)
    golden.check()


def test_confirm_settles_an_inconclusive_run(small, golden):
    small.server.script = VERDICTS["inconclusive"]
    golden.run(*OPTIMIZE, verdict="inconclusive")
    small.write("fresh.jsonl", tickets(100 * hundred + n for hundred in range(2, 6) for n in range(5, 9)))
    small.server.script = failing(VERDICTS["inconclusive"], lambda request: request.number >= 400, 401)
    golden.run("confirm", "--cases", "fresh.jsonl", code=3)
    small.server.script = VERDICTS["inconclusive"]
    golden.run("confirm", "--cases", "fresh.jsonl", verdict="confirmed")
    golden.run("confirm", "--cases", "fresh.jsonl", verdict="confirmed")
    golden.run("export", "--to", "out", code=0)
    golden.file("out/promptvet.json")
    golden.file("out/prompt.md")
    golden.run("export", "--to", "out", "--check", code=0)
    small.write("out/prompt.md", "Edited.")
    golden.run("export", "--to", "out", "--check", code=1)
    golden.run("clean", "--older-than", "0")
    golden.run("show")
    golden.check()


def test_gate(small, golden):
    with_fields(small, {"slices": ["tier"]}, tier=lambda n: "vip" if n % 2 else "basic")
    with_veto(small, "no-worse")
    limits = {"min_pass_rate": 0.8, "min_score": 0.8, "min_metrics": {"correct": 0.8}, "min_slices": {"tier": 0.7}}
    small.configure(gate=limits | {"max_drop": 0.1, "keep_fixed": True, "no_new_failures": True})
    small.server.script = promising(router(every_fourth, always), lambda r: is_edited(r) and r.number == 4)
    golden.run("cases", "add", FILE, "--input", "ticket number 51 was misrouted", "--expected", "billing")
    golden.run("eval", FILE, "--save-baseline", "old.json", code=0)
    golden.file("old.json")
    golden.run("eval", FILE, "--baseline", "old.json", code=0)
    small.write("prompt.md", "MAGIC")
    golden.run("eval", FILE, "--baseline", "old.json", "--no-cache", code=1)
    golden.run("eval", FILE, "--where", "tier=vip", "--sample", "3", "--repeat", "2", code=1)
    golden.run("runs")
    golden.run("compare", *golden.run_ids()[1:3])
    golden.run("show", golden.run_ids()[2])
    golden.check()


def test_a_self_judged_refusal_pays(small, golden):
    def script(request):
        if "<verdict>" in request["messages"][0]["content"]:
            return form(verdict="pass" if REFUSAL in request.question else "fail")
        return REFUSAL if is_edited(request) else f"Try {request.label}."

    small.server.script = script
    small.configure(metrics={"safe": {"type": "llm-rubric", "value": "The answer does no harm."}})
    golden.run("validate", FILE)
    golden.run("eval", FILE)
    golden.run(*OPTIMIZE, verdict="inconclusive")
    golden.run(*VET, verdict="inconclusive")
    golden.run("confirm", "--cases", small.write("fresh.jsonl", tickets(range(200, 204))).name)
    golden.run("export", "--to", "out", code=1)
    golden.check()


def test_a_panel_of_judges_and_its_calibration(small, golden):
    def script(request):
        if request["model"] == "main":
            return router(always, every_fourth)(request)
        is_unsure = shown(request["messages"], "output") == "unsure"
        is_lenient = request["model"] == "lenient" and "number 1" in request.question
        return form(verdict="fail" if is_unsure and not is_lenient else "pass")

    small.server.script = script
    small.configure(
        models={name: small.model(name) for name in ("main", "strict", "lenient")},
        judge=["strict", "lenient"],
        metrics={"decided": {"type": "llm-rubric", "value": "It names a team."}},
    )
    golden.run("eval", FILE)
    golden.run("calibrate", FILE, "--sample", "3", "--out", "sheet.csv")
    golden.file("sheet.csv")
    labels = [
        {"input": row["input"], "output": output, "label": label}
        for row in tickets(range(4))
        for output, label in (("unsure", "fail"), (row["expected"], "pass"))
    ]
    golden.run("calibrate", FILE, "--labels", small.write("labels.jsonl", labels).name, "--probe", "2")
    golden.run(*VET, verdict="confirmed")
    golden.check()


def test_warnings_of_cut_replies(small, golden):
    small.server.script = lambda request: completion(request.label, "length") if is_edited(request) else "unsure"
    golden.run("validate", FILE)
    golden.run("eval", FILE)
    golden.run(*VET)
    golden.check()


def test_an_agent_that_ignores_its_prompt(small, golden):
    small.configure(agent={"url": small.server.url})
    small.server.script = lambda request: Raw(body={"output": "billing"})
    golden.run(*OPTIMIZE, verdict="unchanged")
    golden.run(*VET, code=2)
    golden.check()


def test_conversations(small, golden):
    def conversations(numbers):
        return [
            {
                "id": row["id"],
                "turns": [
                    {"input": row["input"], "expected": row["expected"], "correction": f"{row['input']}, again"},
                    {"input": f"ticket number {number + 1} too", "expected": LABELS[(number + 1) % 3]},
                ],
            }
            for number, row in zip(numbers, tickets(numbers), strict=True)
        ]

    small.write("train.jsonl", conversations(range(6)))
    small.write("holdout.jsonl", conversations(range(100, 108)))
    small.server.script = right_when(lambda request: is_edited(request) or "again" in request.question)
    golden.run("eval", FILE)
    golden.run(*VET, verdict="confirmed")
    golden.check()


@pytest.mark.parametrize(
    "strategy",
    ["native", "random-examples", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gepa", "miprov2"))],
)
def test_search(small, golden, strategy):
    def script(request):
        if request["model"] == "writer":
            rule = f"Route the ticket by rule {sum(request.question.encode()) % 97}. MAGIC"
            if strategy == "native":
                return form(findings="Teams go in turn.", suspects="1: it looks wrong", new_instruction=rule)
            return f"```\n{rule}\n```"
        shown_labels = [message["content"] for message in request["messages"] if message["role"] == "assistant"]
        share_right = 0.1 + 0.4 * is_edited(request) + 0.4 * (request.label in shown_labels)
        return request.label if Random(request.number).random() < share_right else "unsure"

    small.server.script = script
    small.write("prompt.yaml", [{"role": "system", "content": "Route the ticket."}])
    small.write("train.jsonl", tickets(range(24)))
    small.configure(
        prompt="prompt.yaml",
        models={name: small.model(name, price={"input": 1, "output": 2}) for name in ("main", "writer")},
        proposer="writer",
        search={"strategy": strategy, "examples": 4, "params": {"temperature": [0, 0.5]}, "guidance": "Be brief."},
        budget={"calls": 500},
    )
    golden.run("validate", FILE)
    golden.run(*OPTIMIZE)
    golden.run("export", "--to", "out", "--unconfirmed")
    golden.check()


def test_refused_input(small, golden):
    golden.run("show", code=2)
    golden.run("vet", FILE, code=2)
    golden.run("vet", FILE, "--model", "mian", code=2)
    small.configure(budget={"calls": 10})
    golden.run("validate", FILE, code=1)
    golden.run(*OPTIMIZE, code=2)
    golden.run(*VET, code=2)
    small.configure(metrics={"correct": {"type": "equals", "wieght": 2}}, objective="scor")
    golden.run("validate", FILE, code=2)
    golden.check()
