import shlex
from pathlib import Path

import pytest

from reviews import JUDGES_WORDS, RUBRIC, Page, doubted, judged, lines, texts
from support import form, shown, tickets

SCALE = {"type": "scale", "value": {"tone": "How warm it is"}}


def answer(number, **more):
    return {"input": f"ticket number {number} needs a team", "output": f"reply {number}", **more}


@pytest.mark.slow
def test_labels_of_a_runs_answers_are_what_calibrate_reads(project):
    judged(project)
    project.eval("--split", "all")
    page = Page()
    assert sorted(page.ids("answers")) == [each["id"] for each in tickets(range(6))]
    assert not Path("experiment.labels.csv").exists()
    for card in page.cards("answers"):
        page.decide("answers", card, "pass" if card["id"] in ("t000", "t001", "t002", "t004") else "fail")
    command = shlex.split(Page().state().json["queues"]["answers"]["command"])
    (result,) = project.run(*command[1:], "--probe", 0, "--json").json["metrics"]
    assert (result["rows"], [each["id"] for each in result["differences"]]) == (6, ["t001"])


def test_the_latest_sample_is_the_one_to_label(project):
    judged(project)
    project.run("calibrate", "experiment.yaml", "--sample", 2, "--out", "mine.jsonl")
    Page().decide("answers", 1, "fail")
    assert [row["label"] for row in lines("mine.jsonl")] == ["", "fail"]


def test_the_label_file_is_not_named_like_a_case_file(project):
    judged(project)
    project.write("c.csv", "input\n" + "".join(f"{each['input']}\n" for each in tickets(range(4))))
    project.configure(cases={"path": "*.csv"})
    project.eval()
    Page().decide("answers", 0, "pass")
    assert list(Path().glob("*.csv")) == [Path("c.csv")]


def test_nothing_tells_a_passed_answer_from_a_failed_one(project):
    judged(project)
    project.eval()
    page = Page()
    cards = [
        {key: card[key] for key in card.keys() - {"key", "row", "id", "place", "fields"}}
        for card in page.cards("answers")
    ]
    assert cards == [cards[0]] * 6 and JUDGES_WORDS not in page.state().text
    assert {name for card in page.cards("answers") for name in texts(card)} == {"input", "context", "output"}


def test_a_column_with_the_judges_verdict_is_not_sent(project):
    judged(project)
    page = Page(project.write("l.jsonl", [answer(1, judge=JUDGES_WORDS, model="who wrote it")]))
    sent = page.state().text + page.decide("answers", 0, "pass").text
    assert JUDGES_WORDS not in sent and "who wrote it" not in sent


def test_an_answer_that_is_shown_as_a_suspects_is_not_to_be_labelled(project):
    project.write("train.jsonl", tickets(range(3)))
    doubted(project, "t001")
    project.configure(metrics={"good": RUBRIC})
    labels = project.write("l.jsonl", [answer(n, output="returns") for n in (0, 1)])
    assert Page(labels).ids("answers") == ["t000"]
    assert Page(labels).listing("answers")["known_failures"] == 1


def test_an_outcome_can_be_partly_solved(project):
    judged(project, {"type": "llm-rubric", "rubric": "outcome"})
    verdicts = ["solved", "solved", "partly solved", "failed"]
    project.server.script = lambda request: form("So.", verdict=verdicts[int(shown(request["messages"], "output")[-1])])
    page = Page(project.write("l.jsonl", [answer(0, label="pass"), answer(1), answer(2), answer(3)]))
    for number, action in enumerate(["solved", "partly", "failed"], 1):
        page.decide("answers", number, action)
    assert [card["state"] for card in page.cards("answers")] == ["solved", "solved", "partly", "failed"]
    assert [row["label"] for row in lines("l.jsonl")] == ["pass", *verdicts[1:]]
    (result,) = project.run("calibrate", "experiment.yaml", "--labels", "l.jsonl", "--probe", 0, "--json").json[
        "metrics"
    ]
    assert (result["rows"], result["differences"]) == (4, [])


@pytest.mark.parametrize(
    "asked",
    [
        "ticket number 100 needs a team",
        "Ticket number 100 needs a team!",
        [
            {"role": role, "content": text}
            for role, text in [("user", "ticket number 100 needs a team"), ("assistant", "?"), ("user", "now")]
        ],
    ],
)
def test_a_row_that_answers_a_held_out_case_is_withheld(project, asked):
    judged(project)
    page = Page(project.write("l.jsonl", [answer(100, input=asked, id="t001"), answer(1), answer(50)]))
    assert page.state().json["queues"]["answers"]["withheld"] == 1
    assert [texts(card)["output"] for card in page.cards("answers")] == ["reply 1", "reply 50"]


@pytest.mark.parametrize(
    ("metric", "so_far", "actions"),
    [
        (SCALE, "", "12345"),
        (SCALE, "pass", "passfail"),
        (SCALE, 0.5, "passfail"),
        (RUBRIC, 4, "12345"),
        (RUBRIC, 1, "passfail"),
    ],
)
def test_new_labels_are_on_the_scale_of_the_old(project, metric, so_far, actions):
    judged(project, metric)
    cards = Page(project.write("l.jsonl", [answer(0, label=so_far), answer(1)])).cards("answers")
    assert "".join(cards[1]["actions"]) == actions


def test_a_pair_is_labelled_in_the_files_own_column(project):
    judged(project, {"type": "pairwise", "against": "baseline"})
    page = Page(project.write("l.csv", "input,output_1,output_2,Preferred\n问,a,b,\n".encode("gbk")), "gbk")
    assert page.decide("answers", 0, "second").json["state"] == "second"
    assert page.decide("answers", 0, "pass").status_code == 409
    assert Path("l.csv").read_bytes().decode("gbk") == "input,output_1,output_2,Preferred\n问,a,b,2\n"


def test_a_bad_label_file_stops_only_its_own_queue_unless_it_was_asked_for(project):
    judged(project)
    project.write("experiment.labels.csv", "input,label\nhello,\n")
    assert 'labels.csv:2: has no "output"' in Page().state().json["label_problem"]
    ran = project.run("review", "experiment.yaml", "--labels", "experiment.labels.csv")
    assert (ran.code, ran.out) == (2, "") and 'has no "output"' in ran.err


def test_a_simulated_conversation_is_told_by_its_id(project):
    project.write("train.jsonl", [{"id": "a", "goal": "Get a refund."}])
    project.write("holdout.jsonl", [{"id": "b", "goal": "Find my parcel."}])
    project.configure(metrics={"good": RUBRIC}, simulated_user={"goal": "goal"})
    rows = [{"id": name, "input": [{"role": "user", "content": "Hello"}], "output": "Hi"} for name in "ab"]
    assert Page(project.write("l.jsonl", rows)).ids("answers") == ["a"]


@pytest.mark.parametrize("status", ["draft", "rejected"])
def test_no_answer_is_shown_to_a_case_that_one_key_would_hold_out(project, status):
    judged(project)
    project.write("holdout.jsonl", tickets([100], promptvet_status=lambda n: status))
    page = Page(project.write("l.jsonl", [answer(100), answer(1)]))
    assert [texts(card)["output"] for card in page.cards("answers")] == ["reply 1"]


def test_a_row_of_totals_is_no_card(project):
    judged(project)
    project.write("mine.jsonl", [{"input": "Total", "label": 0.5}, answer(1)])
    page = Page(labels="mine.jsonl")
    (card,) = page.cards("answers")
    page.decide("answers", card, "pass")
    assert [row["label"] for row in lines("mine.jsonl")] == [0.5, "pass"]
