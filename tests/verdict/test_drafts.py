"""No draft, and nothing that derives from a train case, reaches a verdict."""

import random

import pytest

import promptvet
from promptvet.cases.split import record_train_use
from promptvet.runs.journal.store import open_journal
from promptvet.runs.preflight.loading import open_experiment
from support import arguments_of, right_when, tickets
from vetting import vet

STATUS, SOURCE = "promptvet_status", "promptvet_source"


def marked(numbers, status="draft", **fields):
    return [row | {STATUS: status} | fields for row in tickets(numbers)]


def derived(numbers, source):
    return [row | {SOURCE: source} for row in tickets(numbers)]


def cases_of(project, rows=None):
    if rows is not None:
        project.write("cases.jsonl", rows)
        project.configure(cases="cases.jsonl")
    return open_experiment("experiment.yaml", searching=False).cases


def ids(cases):
    return {case.id for case in cases}


def judged(project, ran):
    """The numbers of the tickets that a verdict rests on."""
    with open_journal() as journal:
        return {int(case_id[1:]) for case_id in journal.holdout_results(ran.json["run"]).winner.results}


@pytest.fixture
def improvable(project):
    project.variants("Route it well.")
    project.server.script = right_when(lambda request: "well" in request.prompt)
    return project


def test_a_draft_is_train_and_a_rejected_case_is_nowhere(project):
    cases = cases_of(project, tickets(range(20)) + marked(range(20, 60)) + marked(range(60, 70), " Rejected "))
    assert len(cases.all) == 60
    assert len(cases.holdout) == 10
    assert ids(cases.holdout) < {f"t{n:03}" for n in range(20)}


def test_an_unused_draft_can_be_held_out_once_approved(project):
    assert not cases_of(project, marked(range(60))).holdout
    assert len(cases_of(project, marked(range(60), "approved")).holdout) == 30


@pytest.mark.parametrize("edit", [{}, {"input": "quite another wording"}, {"id": "renamed"}])
def test_a_used_draft_stays_in_train_with_no_journal(project, edit):
    cases_of(project, marked(range(1)))
    project.eval()
    project.run("clean", "--older-than", 0)
    project.write("train.jsonl", tickets(range(1, 3)))
    project.write("holdout.jsonl", [*tickets(range(100, 103)), marked(range(1), "approved")[0] | edit])
    project.configure(cases={"train": "train.jsonl", "holdout": "holdout.jsonl"})
    assert ids(cases_of(project).holdout) == {"t100", "t101", "t102"}


def test_only_the_drafts_that_were_scored_count_as_used(project):
    cases_of(project, marked(range(40)))
    scored = {each["id"] for each in project.eval("--sample", 10).json["cases"]}
    held_out = ids(cases_of(project, marked(range(40), "approved")).holdout)
    assert len(held_out) == 20
    assert not held_out & scored


def test_a_draft_that_another_experiment_used_stays_in_train(project):
    cases_of(project, marked(range(20)))
    project.eval()
    project.write("cases.jsonl", marked(range(20), "approved"))
    project.write("copy.yaml", project.settings)
    assert not open_experiment("copy.yaml", searching=False).cases.holdout


def test_approving_keeps_the_id_and_moves_no_other_case(project):
    rows = [{"input": row["input"], "expected": row["expected"]} for row in tickets(range(40))]
    before = cases_of(project, rows[:30] + [row | {STATUS: "draft"} for row in rows[30:]])
    after = cases_of(project, rows[:30] + [row | {STATUS: "approved", "expected": "other"} for row in rows[30:]])
    assert ids(before.all) == ids(after.all)
    assert ids(before.holdout) <= ids(after.holdout)


def test_using_a_draft_changes_nothing_that_a_resume_depends_on(project):
    held_out = cases_of(project, tickets(range(20))).holdout[0].id
    cases_of(project, tickets(range(20)) + marked([50], **{SOURCE: held_out}))
    before = open_experiment("experiment.yaml", searching=False).fingerprint()
    project.eval()
    assert open_experiment("experiment.yaml", searching=False).fingerprint() == before


def test_the_source_of_a_used_draft_stays_in_train_when_the_draft_is_gone(project):
    held_out = cases_of(project, tickets(range(20))).holdout[0].id
    cases_of(project, tickets(range(20)) + marked([50], **{SOURCE: held_out}))
    project.eval()
    assert held_out in ids(cases_of(project, tickets(range(20))).train)


def test_what_derives_from_a_deleted_train_case_is_train(project):
    source = cases_of(project, tickets(range(4))).train[0].id
    rows = [row for row in tickets(range(4)) if row["id"] != source] + derived([50], source) + tickets(range(60, 62))
    assert "t050" in ids(cases_of(project, rows).train)


def test_cases_from_one_source_are_one_observation(project):
    project.write("holdout.jsonl", tickets([100, 101]) + derived([102], "t100") + derived([103], "t102"))
    assert len(set(cases_of(project).observations.values())) == 2


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({STATUS: "aproved"}, "is not a status. Write draft, approved or rejected"),
        ({STATUS: True}, "is not a status"),
        ({"promptvet_staus": "draft"}, 'Did you mean "promptvet_status"'),
        ({SOURCE: ["a", "b"]}, "must be one id"),
    ],
)
def test_a_bad_status_or_source_is_refused_with_its_place(project, fields, message):
    project.write("train.jsonl", [*tickets([0]), tickets([1])[0] | fields])
    project.refuses("train.jsonl:2", message)


def test_a_status_is_read_under_a_header_in_any_case(project):
    project.write("c.csv", "input,expected,Promptvet Status\n" + "".join(f"q{n},a,DRAFT\n" for n in range(9)))
    project.configure(cases="c.csv")
    assert not cases_of(project).holdout


def test_only_rejected_cases_or_only_drafts_get_advice(project):
    project.write("holdout.jsonl", marked(range(100, 140)))
    project.refuses("Drafts serve train only")
    project.write("train.jsonl", marked(range(5), "rejected"))
    project.refuses("every case to train on is rejected")


@pytest.mark.slow
def test_own_fields_reach_no_agent_and_no_prompt(project):
    project.write("agent.py", "def run(request):\n    return str(request)\n")
    project.configure(agent={"python": "agent.py:run"})
    cases_of(project, marked(range(3), promptvet_source="t000", promptvet_tests="a rule", promptvet_doubt="billing"))
    assert not any("promptvet_" in each["output"] for each in project.eval().json["cases"])
    project.write("prompt.md", "Route it: {{promptvet_doubt}}")
    project.configure(agent=None)
    project.refuses("Remove the placeholder", command="eval")


@pytest.mark.parametrize("seed", range(12))
def test_through_any_edits_no_confirmable_case_was_a_used_draft_or_derives_from_train(project, seed):
    chance, rows, used = random.Random(seed), {}, set()
    own_file = seed % 2
    for _ in range(5):
        for number in chance.sample(range(60), 14):
            source = {SOURCE: f"t{chance.randrange(60):03}"} if chance.random() < 0.3 else {}
            rows[number] = rows.get(number, tickets([number])[0] | source) | {
                STATUS: chance.choice(["draft", "approved", "approved", "", "rejected"])
            }
        del rows[chance.choice(list(rows))]
        project.write("train.jsonl", tickets([98]) + [row for n, row in rows.items() if n % 3 == 0])
        project.write("holdout.jsonl", tickets([99]) + [row for n, row in rows.items() if n % 3])
        project.configure(**({} if own_file else {"cases": ["train.jsonl", "holdout.jsonl"]}))
        experiment = open_experiment("experiment.yaml", searching=False)
        sources = {row["id"]: row.get(SOURCE) for row in rows.values()}
        for case in experiment.cases.confirmable:
            assert case.get(STATUS) in (None, "", "approved")
            ancestor = case.id
            for _ in rows:
                assert ancestor not in used | ids(experiment.cases.train)
                ancestor = sources.get(ancestor)
        drafts = [case for case in experiment.cases.train if case.get(STATUS) == "draft" and chance.random() < 0.5]
        record_train_use(drafts, experiment.cases, experiment.lock_path)
        used |= ids(drafts)


UNFIT = marked(range(200, 205)) + marked(range(205, 210), "rejected") + derived([210], "t001") + derived([211], "t210")


@pytest.mark.parametrize("route", ["optimize", "vet", "saved scores"])
@pytest.mark.parametrize("own_file", [False, True])
def test_no_verdict_rests_on_a_draft_or_on_what_derives_from_train(improvable, route, own_file):
    project = improvable
    if own_file:
        project.write("holdout.jsonl", tickets(range(100, 140)) + UNFIT)
    else:
        cases_of(project, tickets(range(40)))
        source = cases_of(project).train[0].id
        cases_of(project, tickets(range(40)) + [r | {SOURCE: source} if r["id"] == "t210" else r for r in UNFIT])
    if route == "saved scores":
        project.eval("--split", "all", "--save-baseline", "old.json")
    options = ["--baseline", "old.json"] * (route == "saved scores")
    ran = project.optimize() if route == "optimize" else vet(project, "--prompt", "variant0.md", *options)
    assert ran.json["verdict"] == "confirmed"
    assert max(judged(project, ran)) < 200
    assert not any(205 <= request.number < 210 for request in project.server.requests)


def test_confirm_takes_only_approved_cases_and_counts_the_generated(improvable):
    project, generated = improvable, {"promptvet_generator": "writer"}
    project.write("train.jsonl", tickets(range(40)) + marked([300]))
    project.write("holdout.jsonl", tickets(range(100, 110)) + marked(range(110, 113), "approved", **generated))
    first = project.optimize().json
    assert first["generated_cases"] == 3
    project.write("fresh.jsonl", UNFIT + marked([300], "approved"))
    ran = project.run("confirm", "--cases", "fresh.jsonl")
    assert (ran.code, "every case is a draft" in ran.err) == (2, True)
    project.write("fresh.jsonl", UNFIT + marked([300, 400, 401], "approved", **generated))
    ran = project.run("confirm", "--cases", "fresh.jsonl", "--json")
    assert judged(project, ran) == {*range(100, 113), 400, 401}
    assert ran.json["generated_cases"] == 5
    reasons = promptvet.show().reasons
    assert arguments_of(reasons, "verdict.generated") == {"generated": 5, "cases": 15}
    assert arguments_of(reasons, "verdict.drafts_left_out") == {"cases": 8}


def test_in_a_split_of_ones_own_a_searched_source_counts_after_it_is_deleted(improvable):
    improvable.optimize()
    improvable.write("train.jsonl", tickets(range(1, 40)))
    improvable.write("holdout.jsonl", tickets([100]) + derived([101], "t000"))
    assert ids(cases_of(improvable).confirmable) == {"t100"}


def test_what_add_with_split_holds_out_is_all_that_the_verdict_gains(improvable):
    improvable.write("new.jsonl", UNFIT + tickets([150]))
    assert improvable.run("cases", "add", "experiment.yaml", "--from", "new.jsonl", "--split").code == 0
    assert judged(improvable, improvable.optimize()) == {*range(100, 140), 150}


def test_a_held_out_case_that_was_scored_as_train_beside_its_draft_stays_in_train(project):
    source = cases_of(project, tickets(range(20))).holdout[0].id
    cases_of(project, tickets(range(20)) + marked([50], **{SOURCE: source}))
    assert [each["id"] for each in project.eval("--where", f"id={source}").json["cases"]] == [source]
    assert source in ids(cases_of(project, tickets(range(20)) + marked([50], "rejected")).train)


@pytest.mark.parametrize("command", [["optimize"], ["vet", "--prompt", "edit.md"]], ids=lambda words: words[0])
def test_a_mistyped_source_of_a_held_out_case_is_warned_of(improvable, command):
    improvable.write("edit.md", "Route it well.")
    improvable.write("train.jsonl", tickets(range(20)))
    others = tickets(range(22, 40))
    improvable.write("holdout.jsonl", derived([20], "mistyped") + derived([21], others[0]["id"]) + others)
    improvable.configure(cases={"train": "train.jsonl", "holdout": "holdout.jsonl"})
    improvable.run(command[0], "experiment.yaml", *command[1:])
    warning = arguments_of(promptvet.show().warnings, "warning.unknown_sources")
    assert warning == {"count": 1, "places": "holdout.jsonl:1"}
