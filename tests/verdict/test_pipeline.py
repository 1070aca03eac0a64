"""What `run_pipeline` promises, whatever picks the finalist."""

from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from promptvet.cases.lock import Lock, read_lock
from promptvet.config.loading import source_from
from promptvet.errors import EvaluationError, InputError
from promptvet.models.retrying import DEAD_AFTER, TRIES
from promptvet.notices import Notice, Warnings
from promptvet.results import Side
from promptvet.runs.experiment import Baseline, Plan, claim_for
from promptvet.runs.journal.store import open_journal
from promptvet.runs.pipeline import Nomination, Selection, run_pipeline
from promptvet.runs.preflight.loading import load_experiment
from promptvet.runs.session import new_run
from promptvet.verdict.decision import without_challenger
from promptvet.verdict.evidence import Finalist
from promptvet.verdict.holdout import UnseenCases
from promptvet.verdict.looks import Sides
from support import Raw, arguments_of, kinds, right_when, tickets

magic_is_right = right_when(lambda request: "MAGIC" in request.prompt)


@dataclass
class FakeSelector:
    """Nominates a prompt for the first so many held-out cases, or none. `run` is the id of a run to go on with."""

    prompt: str | None = "MAGIC"
    cases: int = 10
    run: str | None = None

    def check(self, plan):
        if not self.cases:
            raise InputError("There is no case.")

    def start(self, plan, journal, warnings):
        return journal.run(self.run) if self.run else new_run("vet", plan.experiment, journal)

    def budget(self, plan):
        return plan.experiment.settings.budget

    def select(self, plan, session):
        experiment = plan.experiment
        candidates = [experiment.baseline, replace(experiment.baseline, prompts={"main": self.prompt or ""})]
        train = Sides(*session.evaluate("vet", [(candidate, experiment.cases.train[:1]) for candidate in candidates]))
        baseline_side, winner_side = (side_of(experiment, evaluation) for evaluation in train)
        outcome = without_challenger()
        if self.prompt:
            finalist = Finalist(train, train_gain=0, train_breaches=[], trials=2)
            outcome = Nomination(finalist, winner_side, UnseenCases(plan.testable[: self.cases]))
        remarks = [Notice("verdict.lost_calls", calls=3)]
        return Selection(outcome, *train, baseline_side, 0, train_keys=[], trials=2, remarks=remarks)


def side_of(experiment, train):
    candidate = train.candidate
    return Side(
        prompts=candidate.prompts, model=candidate.model, params={}, train=experiment.summarize(train), holdout=None
    )


@pytest.fixture
def load(project, server):
    """Loads the project's settings, with no experiment file."""
    Path("experiment.yaml").unlink()
    project.write("holdout.jsonl", tickets(range(100, 160)))
    server.script = magic_is_right

    def load(lock=None, **keys):
        source = source_from(project.settings | keys, Path("unwritten.yaml"))
        return load_experiment(source, lock or Lock(), searching=False)

    return load


@pytest.fixture
def run(load):
    def run(selector, **keys):
        experiment = load(**keys)
        plan = Plan(experiment, claim_for(experiment.settings), Baseline(experiment.baseline))
        return run_pipeline(plan, selector, Warnings(), None)

    return run


def looks():
    return read_lock(Path("unwritten.lock")).looks


def held_out(server):
    return sorted((request.number, request.prompt) for request in server.requests if request.number >= 100)


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("cases", [{"train": "train.jsonl", "holdout": "holdout.jsonl"}, "train.jsonl"])
def test_loading_needs_no_experiment_file_and_writes_nothing(project, load, cases):
    before = files_in(project.folder)
    experiment = load(cases=cases)
    assert (experiment.source.name, experiment.baseline.text) == ("unwritten", "Route the ticket.")
    assert experiment.cases.train and experiment.cases.holdout
    assert files_in(project.folder) == before


def test_loading_beside_a_journal_leaves_the_new_split_to_the_caller(project, load, run):
    run(FakeSelector())
    project.write("other.jsonl", tickets(range(200, 220)))
    before, lock = files_in(project.folder), Lock()
    experiment = load(lock, cases="other.jsonl")
    assert sorted(lock.holdout) == [case.id for case in experiment.cases.holdout] != []
    assert files_in(project.folder) == before


def test_both_sides_are_asked_the_nominated_cases_once_and_that_is_one_look(run, server):
    result = run(FakeSelector())
    assert (result.verdict, kinds(result.reasons)) == ("confirmed", ["verdict.better", "verdict.lost_calls"])
    assert held_out(server) == [(n, prompt) for n in range(100, 110) for prompt in ("MAGIC", "Route the ticket.")]
    assert (result.baseline.holdout.score, result.winner.holdout.score) == (0, 1)
    assert [look.run for look in looks()] == [result.run]


def test_with_no_finalist_no_held_out_case_is_touched(run, server):
    result = run(FakeSelector(prompt=None))
    assert (result.verdict, result.winner, held_out(server), looks()) == ("unchanged", None, [], [])


def test_a_plan_that_the_selector_refuses_starts_no_run(run, server):
    with pytest.raises(InputError):
        run(FakeSelector(cases=0))
    assert (server.requests, Path(".promptvet").exists()) == ([], False)


def test_a_finished_run_is_returned_as_it_is(run):
    first = run(FakeSelector())
    assert run(FakeSelector(prompt="Another.", run=first.run)) == first


def test_the_cases_that_a_finalist_quotes_are_not_asked(run, server):
    result = run(FakeSelector("MAGIC\nticket number 100 needs a team"))
    assert {number for number, _ in held_out(server)} == set(range(101, 110))
    assert arguments_of(result.reasons, "verdict.left_out") == {"cases": 1}


def test_a_finalist_that_quotes_every_case_gets_no_look(run, server):
    with pytest.raises(EvaluationError, match="has seen every case"):
        run(FakeSelector("MAGIC\nticket number 100 needs a team", cases=1))
    assert (held_out(server), looks()) == ([], [])


def test_another_finalist_meets_a_baseline_that_is_asked_afresh(run, server):
    run(FakeSelector())
    server.script = lambda request: request.label
    assert run(FakeSelector("More MAGIC")).gain.mean == 0


def refusing(condition, status=400):
    return lambda request: Raw(status, "no") if condition(request) else magic_is_right(request)


@pytest.mark.parametrize(("cases", "allowed"), [(10, 1), (60, 3)])
def test_the_baseline_may_have_errors_on_one_case_or_a_twentieth(run, server, cases, allowed):
    server.script = refusing(lambda request: "MAGIC" not in request.prompt and 100 <= request.number < 100 + allowed)
    assert arguments_of(run(FakeSelector(cases=cases)).reasons, "verdict.baseline_errors") == {"cases": allowed}

    server.script = refusing(lambda request: "MAGIC" not in request.prompt and 100 <= request.number <= 100 + allowed)
    with pytest.raises(EvaluationError, match="the baseline has errors"):
        run(FakeSelector("More MAGIC", cases=cases))
    assert len(looks()) == 1


def test_a_baseline_with_no_answer_at_all_is_no_control(run, server):
    server.script = refusing(lambda request: "MAGIC" not in request.prompt and request.number == 100)
    with pytest.raises(EvaluationError, match="the baseline has errors"):
        run(FakeSelector(cases=1))


def test_a_held_out_call_that_fails_every_try_is_asked_once_more(run, server):
    failures = [Raw(503)] * TRIES
    server.script = lambda request: failures.pop() if failures and request.number == 105 else magic_is_right(request)
    assert run(FakeSelector(), run={"concurrency": 1}).gain.better == 10


def test_many_unanswered_calls_are_an_outage_though_others_get_answers(run, server):
    server.script = refusing(
        lambda request: "MAGIC" in request.prompt and 0 <= request.number - 100 < DEAD_AFTER / 2, 503
    )
    with pytest.raises(EvaluationError, match="an outage left"):
        run(FakeSelector(), run={"concurrency": 1})
    assert looks() == []


def test_an_outage_of_the_finalist_s_model_alone_is_not_its_error(run, server):
    server.script = refusing(lambda request: "MAGIC" in request.prompt and len(server.requests) >= 22, 503)
    with pytest.raises(EvaluationError, match="an outage began"):
        run(FakeSelector(), run={"concurrency": 1})
    assert looks() == []


def test_an_error_of_the_finalist_alone_is_its_own_if_the_baseline_still_answers(run, server):
    server.script = refusing(lambda request: "MAGIC" in request.prompt and request.number == 109)
    assert arguments_of(run(FakeSelector()).reasons, "verdict.winner_errors") == {"cases": 1}


def test_an_outage_costs_no_look_and_the_stopped_run_goes_on(run, server):
    """The last of the 22 calls is the first to fail, so it looks like the finalist's own error."""
    server.script = refusing(lambda request: len(server.requests) >= 22)
    with pytest.raises(EvaluationError, match=r"(?s)an outage began.*--resume"):
        run(FakeSelector(), run={"concurrency": 1})
    with open_journal() as journal:
        (stopped,) = journal.headers()
    assert (stopped.state, looks()) == ("stopped", [])

    server.script = magic_is_right
    server.requests.clear()
    assert run(FakeSelector(run=stopped.id)).gain.better == 10
    assert held_out(server) == [(109, "MAGIC")]
