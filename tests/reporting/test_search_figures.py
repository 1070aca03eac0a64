"""What a result says of the search: its sample, its blind score, what it left unspent, and a useless proposer."""

import html
import re
from random import Random

import pytest

from chinese import english_in
from promptvet.cases.lock import read_lock
from promptvet.cases.sealed import Cipher
from promptvet.runs.journal.store import open_journal
from promptvet.runs.preflight.loading import open_experiment
from promptvet.runs.scrubbing import scrub_held_out
from reviews import Page, texts
from searching import chat_prompt, learns_from_turns, tagged, with_proposer
from support import right_when, stored_text, tickets

RARE_PART_AGENT = """
def respond(request):
    number = int(request["messages"][-1]["content"].split()[2])
    prompt = request["prompts"]["rare" if number == 259 else "main"]
    return {"output": ["billing", "shipping", "returns"][number % 3] if "MAGIC" in prompt else "unsure"}
"""


def search(project, agent=lambda request: "MAGIC" in request.prompt, reply="Route it by MAGIC."):
    project.write("train.jsonl", tickets(range(200, 400)))
    with_proposer(project, tagged(reply), right_when(agent))
    return project.optimize().json


def views(project, lang="en"):
    """The text of the terminal and of both reports, without the markup of code."""
    shown = [project.run("show", "--lang", lang).out]
    for name in ("r.md", "r.html"):
        assert project.run("report", "--out", name, "--lang", lang).code == 0
        shown.append(html.unescape((project.folder / name).read_text("utf-8")))
    return [re.sub("`|</?code>", "", text) for text in shown]


def test_every_view_gives_the_sample_the_blind_score_and_the_unspent_calls(project):
    result = search(project)
    assert result["blind"] == {"trial": result["winner_trial"], "cases": 32, "baseline": 0, "winner": 1}
    for text in views(project):
        assert "a sample: 48 of the 200 train cases." in text
        assert "Blind score: 0.000 → 1.000, on 32 train cases that the proposer had not read." in text
        assert f"stopped with {result['unspent_calls']:,} calls left under budget.calls" in text
        assert "did not help" not in text
    in_chinese = views(project, "zh")
    for text in in_chinese:
        assert "200 条训练用例中的 48 条" in text and "盲测得分：0.000 → 1.000" in text
        assert f"还剩 {result['unspent_calls']:,} 次调用" in text
    assert not english_in("\n".join(re.findall(".*(?:抽样|盲测|还剩).*", in_chinese[0])))


def test_a_blind_score_from_before_later_changes_names_its_trial(project):
    def reply(request):
        has_read_all = len(set(re.findall(r"ticket number \d+", request.question))) == 200
        return tagged("Route it by MAGIC." if has_read_all else "Route it by HALF.")(request)

    project.write("train.jsonl", tickets(range(200, 400)))
    with_proposer(project, reply, right_when(lambda r: "MAGIC" in r.prompt or ("HALF" in r.prompt and r.number % 4)))
    result = project.optimize().json
    assert result["blind"]["trial"] != result["winner_trial"]
    for text in views(project):
        assert f"(trial {result['blind']['trial']}, before the later changes)" in text


def test_a_confirm_keeps_the_sample_and_the_blind_score(project):
    run = search(project)["run"]
    project.write("fresh.jsonl", tickets(range(500, 540)))
    assert project.run("confirm", run, "--cases", "fresh.jsonl").code == 0
    for text in views(project):
        assert "48 of the 200" in text and "had not read." in text and "calls left" not in text


def test_a_useless_proposer_is_named_and_more_budget_is_not_advised(project):
    assert search(project, agent=lambda request: request.number % 2)["verdict"] == "unchanged"
    for text in views(project):
        assert "The proposer did not help" in text and "calls left" in text
        assert "Blind score" not in text and "larger budget" not in text


def test_a_useless_proposer_is_named_when_examples_win(project):
    chat_prompt(project)
    with_proposer(project, tagged("Route it well."), learns_from_turns)
    assert project.optimize().json["verdict"] == "confirmed"
    for text in views(project):
        assert "The proposer did not help" in text and "a sample" not in text


@pytest.mark.parametrize("budget", [{"calls": 330}, {"usd": 0.01}])
def test_a_strategy_that_fills_its_budget_claims_nothing_unspent(project, budget):
    chat_prompt(project)
    project.configure(
        models={"main": project.model("main", price={"input": 1, "output": 1})},
        params={"max_tokens": 8},
        search={"strategy": "random-examples", "examples": 6},
        budget=budget,
    )
    project.server.script = learns_from_turns
    result = project.optimize().json
    assert result["trials"] > 1 and result["unspent_calls"] is None
    assert not any("calls left" in text for text in views(project))


def test_a_case_that_the_proposer_read_is_never_held_out_though_it_was_not_scored(project):
    project.write("all.jsonl", tickets(range(200)))
    project.configure(cases={"path": "all.jsonl"})
    with_proposer(project, tagged("Route it by MAGIC."), right_when(lambda request: "MAGIC" in request.prompt))
    scored = project.optimize().json["baseline"]["train"]["cases"]
    train = read_lock(project.folder / "experiment.lock").train
    assert scored < len(train)

    project.configure(cases={"path": "all.jsonl", "holdout": 1})
    assert project.run("validate", "experiment.yaml", "--json").json["train"] == len(train)


def test_a_near_copy_of_a_deleted_case_that_was_read_and_not_scored_is_not_unseen(project):
    with_proposer(project, tagged("Route it by MAGIC."), right_when(lambda request: "MAGIC" in request.prompt))
    random = Random(0)
    rows = [row | {"input": f"{row['input']} {random.randbytes(40).hex()}"} for row in tickets(range(200, 400))]
    project.write("train.jsonl", rows)
    project.optimize()
    asked = {request.question for request in project.server.requests}
    unscored = next(row for row in rows if row["input"] not in asked)
    with open_journal() as journal:
        assert sorted(case.text for case in journal.train_cases()) == sorted(row["input"] for row in rows)

    project.write("train.jsonl", [row for row in rows if row is not unscored])
    project.write("fresh.jsonl", [unscored | {"id": "copy", "input": unscored["input"] + " now"}])
    assert "every case repeats one" in project.run("confirm", "--cases", "fresh.jsonl").err


def unscored_suspect(project):
    """Runs a search whose proposer doubts every label, and returns a case that it read and that was not scored."""
    doubts = "\n".join(f"{number}: against the policy" for number in range(1, 61))
    reply = f"<suspects>{doubts}</suspects><new_instruction>Route it by MAGIC.</new_instruction>"
    project.write("train.jsonl", tickets(range(200, 260)))
    project.configure(search={"strategy": "one-rewrite"})
    with_proposer(project, lambda request: reply, right_when(lambda request: "MAGIC" in request.prompt))
    suspect = project.optimize().json["suspects"][0]
    assert suspect["input"] not in {request.question for request in project.server.requests}
    return suspect


def test_a_suspect_that_was_not_scored_can_be_reviewed(project):
    suspect = unscored_suspect(project)
    card = next(card for card in Page().cards("suspects") if card["id"] == suspect["id"])
    assert texts(card) == {"input": suspect["input"], "expected": suspect["expected"]}


def test_a_seal_scrubs_a_suspect_that_was_not_scored(project):
    suspect = unscored_suspect(project)
    loaded = open_experiment("experiment.yaml", searching=False)
    case = next(case for case in loaded.cases.train if case.id == suspect["id"])
    assert case.text in stored_text(project.folder / ".promptvet")
    scrub_held_out([case], loaded.cases.identity, Cipher("a key", "a salt"))
    assert case.text not in stored_text(project.folder / ".promptvet")


def test_a_part_that_no_case_of_the_sample_reaches_is_not_called_ignored(project):
    project.write("agent.py", RARE_PART_AGENT)
    project.write("rare.md", "Handle the rare ticket.")
    project.write("train.jsonl", tickets(range(200, 260)))
    project.configure(
        prompt={"main": "prompt.md", "rare": "rare.md"},
        agent={"python": "agent.py:respond"},
        search={"strategy": "one-rewrite"},
    )
    with_proposer(project, tagged("Route it by MAGIC."), lambda request: "unused")
    result = project.optimize().json
    assert result["verdict"] == "confirmed"
    with open_journal() as journal:
        assert "t259" not in journal.run(result["run"]).findings.train["winner"].results
