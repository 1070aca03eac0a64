"""Whatever goes into the journal comes back equal, however it is split into blobs."""

import json
import math
from contextlib import closing
from dataclasses import replace
from datetime import date
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fakes import attempt, evaluation_of, numbered, outcome, scoring_with
from promptvet.config.prompts import Candidate
from promptvet.evaluation.summary import summarize
from promptvet.models.prices import Receipt
from promptvet.notices import AS_DATA, Notice, say, to_data
from promptvet.records import CaseResult, MetricResult, TurnResult, Usage
from promptvet.results import EvalResult, OptimizeResult, Side, Spent, Tracking, TrialResult
from promptvet.runs.journal.records import Dropped, Endpoint, Findings, Run
from promptvet.runs.journal.store import Journal
from promptvet.runs.journal.tables import CASES_PER_BATCH, LONG_TEXT_CHARS
from promptvet.verdict.decision import Breach, Decision
from promptvet.verdict.evidence import judged_case
from promptvet.verdict.looks import Look
from promptvet_metrics import Case, Transcript

LIKE_A_REFERENCE = ["\0", "\x001", "\x002", "\x00999", "\x001 and more", '"\\u00001"', "\\u00001", '"\x001"']
SHORT = st.sampled_from([*LIKE_A_REFERENCE, '"', "[1]", "退货 🙂", "a\r\n\u2028b"]) | st.text(max_size=4)
TEXT = SHORT | st.builds(str.ljust, SHORT, st.sampled_from([LONG_TEXT_CHARS - 1, LONG_TEXT_CHARS, 3000]), st.just("长"))
SCALAR = TEXT | st.sampled_from([None, True, 0, 2**70, 0.1, -1e300])
MAPPING = st.dictionaries(SHORT, SCALAR | st.lists(SCALAR, max_size=2), max_size=2)
MESSAGES = st.lists(st.fixed_dictionaries({"role": st.just("user"), "content": TEXT}), max_size=2)
NOTICE = st.builds(
    lambda name, text: Notice("list.semicolons", items=[Notice("list.named", name=name, reason=text), text]),
    SHORT,
    TEXT,
)
SAID = NOTICE | TEXT.filter(bool)
METRICS = st.dictionaries(
    SHORT,
    st.builds(MetricResult, score=st.floats(0, 1), passed=st.booleans(), reason=SAID, judges=st.just({"j": 0.5})),
    max_size=1,
)
USAGE = st.sampled_from([None, Usage(), Usage(tokens=0, usd=0.5, latency_ms=1.5, model="m", answered_at=1.7e9)])
CANDIDATE = st.builds(Candidate, st.fixed_dictionaries({"main": TEXT | MESSAGES}), st.none() | SHORT, MAPPING)
RECEIPT = st.builds(
    Receipt,
    run=st.just("run"),
    role=st.just("agent"),
    model=st.sampled_from([None, "main"]),
    reply=st.builds(Transcript, TEXT, MESSAGES, MAPPING, st.none() | st.just(0), replies=st.tuples(TEXT)),
    usd=st.floats(0, 1),
    error=st.none() | SAID,
)
SPENT = Spent(calls=1, cached=0, input_tokens=0, output_tokens=0, usd=None, seconds=0.5, shares=[])
SUMMARY = summarize(evaluation_of([]), scoring_with(), [])


@st.composite
def case_results(draw, case_id):
    case = Case(case_id, draw(TEXT | MESSAGES), draw(SCALAR | MAPPING), {"tier": draw(SHORT)})
    reply = st.fixed_dictionaries(
        {
            "output": TEXT,
            "data": MAPPING,
            "error": st.none() | SAID,
            "metrics": METRICS,
            "turns": st.lists(
                st.builds(TurnResult, input=TEXT, output=TEXT, data=MAPPING, metrics=METRICS), max_size=1
            ),
            "usage": USAGE,
            "outage": st.booleans(),
            "calls": st.integers(0, 2),
        }
    )
    replies = draw(st.lists(reply, min_size=1, max_size=2))
    attempts = [attempt(case, 0.5, attempt=n, slices=case.fields, **fields) for n, fields in enumerate(replies)]
    return CaseResult(case, tuple(attempts), {"leak": draw(st.booleans())})


@st.composite
def evaluations(draw):
    ids = draw(st.lists(SHORT, min_size=1, max_size=2, unique=True))
    return replace(evaluation_of(draw(case_results(case_id)) for case_id in sorted(ids)), candidate=draw(CANDIDATE))


def in_memory():
    return closing(Journal(Path(), file=":memory:"))


def run_of(kind, **fields):
    usual = {"id": "run", "name": "name", "experiment": "e.yaml", "started": 1.5, "fingerprint": {"metrics": "m"}}
    more = {"objective": "score", "objective_fields": {}, "files": {}, "export_to": None, "tracking_uri": "nowhere://"}
    return Run(kind=kind, **usual | more | fields)


def fields_of(candidate):
    return {"prompts": candidate.prompts, "model": candidate.model, "params": candidate.params}


def eval_run(evaluation, reasons=()):
    result = EvalResult(
        run="run",
        split="all",
        **fields_of(evaluation.candidate),
        passed=not reasons,
        reasons=list(reasons),
        summary=SUMMARY,
        spent=SPENT,
        cases=evaluation.attempts,
        newly_failing=[],
        diagnosis=[],
        mlflow=Tracking(uri="nowhere://"),
    )
    return run_of("eval", result=result, evaluation=evaluation, held_out=list(evaluation.results)[:1])


def stored(run):
    with in_memory() as journal:
        journal.save_finished(run)
        return journal.run(run.id)


def as_data(*records):
    """A notice equals its English, so equal records may still have lost their notices' kinds and arguments."""
    return [record.model_dump(context=AS_DATA) for record in records]


@given(st.lists(RECEIPT, min_size=1, max_size=3))
def test_replies(receipts):
    with in_memory() as journal:
        for number, receipt in enumerate(receipts):
            journal.save_reply(f"key {number}", receipt)
        found = [journal.find_reply(f"key {number}", "run") for number in range(len(receipts))]
        assert found == journal.receipts("run") == receipts
        assert [to_data(receipt.error) for receipt in found] == [to_data(receipt.error) for receipt in receipts]
        assert len(journal.failures("run")) == sum(receipt.error is not None for receipt in receipts)


@given(evaluations(), st.lists(SAID, max_size=2), SAID)
def test_an_eval(evaluation, reasons, warning):
    run = eval_run(evaluation, reasons)
    run.add_warnings([warning])
    found = stored(run)
    assert found == run
    assert as_data(found.result) == as_data(run.result)


@given(evaluations(), SAID, SAID)
def test_a_trial(evaluation, change, why):
    trial = TrialResult(
        number=1,
        candidate=evaluation.candidate.id,
        parent=0,
        proposer="given",
        change=change,
        **fields_of(evaluation.candidate),
        calls=2,
        kept=True,
        why=why,
        summary=SUMMARY,
        tokens=3,
        usd=None,
        cases=evaluation.attempts,
    )
    with in_memory() as journal:
        journal.save_trial("run", trial.model_copy(update={"kept": False}), evaluation_of([]))
        journal.save_trial("run", trial, evaluation)
        assert journal.trials("run") == [trial]
        assert as_data(*journal.trials("run")) == as_data(trial)


@given(evaluations(), evaluations(), SAID, TEXT)
def test_a_verdict_with_all_that_it_rests_on(first, second, said, text):
    breach = Breach(veto="leak", held_out=True, violations=1, baseline_violations=0, description=said)
    decision = Decision(verdict="vetoed", without_vetoes="regressed", breaches=[breach], reasons=[said])
    look = Look(
        run="run",
        number=2,
        is_of_split=True,
        baseline_id="a",
        finalist_id="b",
        finalist_key="key",
        cases_hash="same",
        evidence_hash="evidence",
        scored_by={"metrics": "m"},
        template="t",
        cases=[judged_case(result, text, is_generated=True, was_asked=False) for result in first.results.values()],
        losses=dict.fromkeys(first.results, -0.5),
        veto_rules={"leak": "rule"},
        breaches=[breach],
        is_regressed=True,
    )
    findings = Findings(
        decision=decision,
        train_gain=0.25,
        train_keys=[text],
        train={"baseline": first, "winner": second},
        holdout={"baseline": second, "winner": first},
        look=look,
        endpoint=Endpoint(name="openai/m", id="m", base_url=None),
        dropped=[Dropped(proposer="rewrite", why=said)],
    )
    side = Side(**fields_of(first.candidate), train=SUMMARY, holdout=SUMMARY)
    result = OptimizeResult(
        run="run",
        verdict="vetoed",
        reasons=[said],
        baseline=side,
        winner=side,
        gain=None,
        trials=2,
        spent=SPENT,
        mlflow=Tracking(uri="nowhere://"),
    )
    run = run_of("optimize", result=result, findings=findings, inherited=second.candidate.prompts)
    with in_memory() as journal:
        journal.save_finished(run)
        found = journal.run("run")
        assert (found, journal.looks(), journal.holdout_results("run")) == (run, [look], (second, first))
        assert journal.train_keys() == {text}
        assert journal.train_cases() == [replace(case, fields={}) for case in first.cases]
    kept = found.findings
    assert as_data(found.result, kept.decision, *kept.look.breaches, *kept.dropped) == as_data(
        result, decision, breach, *findings.dropped
    )


@pytest.mark.parametrize(("value", "in_json"), [(math.nan, None), (math.inf, None), (date(2026, 1, 2), "2026-01-02")])
def test_a_value_that_json_lacks_comes_back_as_the_json_of_the_result_gives_it(value, in_json):
    case = Case("a", "question", [value])
    run = eval_run(evaluation_of([CaseResult(case, (attempt(case, 1, data={"value": value}),), {})]))
    found = stored(run).result
    assert (found.cases[0].expected, found.cases[0].data) == ([in_json], {"value": in_json})
    assert json.loads(found.model_dump_json()) == json.loads(run.result.model_dump_json())
    with in_memory() as journal:
        journal.save_reply("key", Receipt("run", "agent", None, Transcript("", data={"value": value}), 0))
        assert journal.find_reply("key", "run").reply.data == {"value": in_json}


@pytest.mark.parametrize("figure", [math.nan, math.inf])
def test_a_notice_whose_figure_json_lacks_can_still_be_said(figure):
    notice = Notice("phrase.scored", score=figure)
    (reason,) = stored(eval_run(evaluation_of([]), [notice])).result.reasons
    assert (reason, say(reason, "zh")) == (notice, say(notice, "zh"))


def test_an_evaluation_of_several_batches_is_read_whole_or_in_part():
    cases = numbered(range(1000, 1001 + CASES_PER_BATCH))
    evaluation = evaluation_of(outcome(case, float(case is not cases[-1])) for case in cases)
    with in_memory() as journal:
        journal.save_finished(eval_run(evaluation))
        assert journal.run("run").evaluation == evaluation
        assert journal.run("run", max_attempts=3).result.cases == evaluation.attempts[:3]
        assert journal.failed_attempts("run", skip=3, limit=5) == evaluation.attempts[-1:]
