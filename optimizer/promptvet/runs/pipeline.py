"""The one pipeline behind `optimize`, `vet` and `confirm`.

    plan ──► selector ──► one finalist ──► paired run on unseen cases ──► verdict ──► journal

The plan says what is claimed (better, no worse or cheaper), and against which baseline. The selector picks one
candidate, the finalist, from train cases alone. The baseline and the finalist (the two "sides") are then run on the
held-out cases, and `verdict/evidence.py` judges the results. That test is called a look. The journal is the database of
runs. Results call the finalist the "winner".

A run gives no verdict at all, and raises EvaluationError, if no unseen case counts for the objective, if the baseline
has too many errors, or if errors come from an outage. It raises InputError if the user's own agent ignores the change
(`train_checks.py`), or if a judge that has failed its calibration could decide the verdict.
"""

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

from promptvet.config.loading import command_for
from promptvet.config.prompts import Candidate
from promptvet.config.settings import Budget
from promptvet.errors import EvaluationError, OutOfBudget, some
from promptvet.models.retrying import DEAD_AFTER
from promptvet.models.routing import model_id
from promptvet.notices import Notice, Warnings, kind_of
from promptvet.records import Attempt, Evaluation, ExampleBlock
from promptvet.results import OptimizeResult, Side, VetResult
from promptvet.runs.advice import after_look, cheaper_instead
from promptvet.runs.changes import model_cost, part_cost, remarks_on_part, shown_diff
from promptvet.runs.doubts import doubts_about
from promptvet.runs.experiment import Plan
from promptvet.runs.journal.hiding import safe_error
from promptvet.runs.journal.records import Dropped, Endpoint, Findings, Run
from promptvet.runs.journal.store import Journal, open_journal, stored_result
from promptvet.runs.preflight.judges import check_judges
from promptvet.runs.preflight.warnings import check_repeat
from promptvet.runs.session import Session, Watcher, open_session
from promptvet.runs.train_checks import check_agent_follows, losses_on_train
from promptvet.verdict.decision import Decision, way_to_ship
from promptvet.verdict.evidence import Finalist, HoldoutTest, Judgement
from promptvet.verdict.holdout import UnseenCases
from promptvet.verdict.looks import Sides, pair_scope, repeated_runs
from promptvet_metrics import Case

# With errors on a larger share of its cases, the baseline is not a fair control.
MAX_BASELINE_ERRORS = 0.05


@dataclass(frozen=True)
class Nomination:
    """A finalist that is ready to be tested on the `unseen` cases. `side` has its train figures, for the result."""

    finalist: Finalist
    side: Side
    unseen: UnseenCases
    noise: float | None = None
    """The agent's noise on train, as `measured_noise` gives it."""


@dataclass(frozen=True)
class Selection:
    """What a selector found on the train cases."""

    outcome: Nomination | Decision
    """The finalist to test, or a verdict that was reached without held-out cases, which is never `confirmed`."""
    baseline: Evaluation
    best: Evaluation
    baseline_side: Side
    train_gain: float
    train_keys: list[str]
    """Hashes of the train cases' contents and groups, as they were when the finalist was picked."""
    trials: int
    dropped: list[Dropped] = field(default_factory=list)
    remarks: Sequence[str] = ()
    """What a reader of the verdict should know about the selection."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """The result's further fields, such as the `diagnosis`, or a `vet`'s `challengers`."""
    unscored: list[Case] = field(default_factory=list)
    """As in `Findings`. Like the scored train cases, no copy of one can count as unseen."""
    example_blocks: dict[str, ExampleBlock] = field(default_factory=dict)
    """As in `Findings`."""


class Selector(Protocol):
    """Picks the one candidate that goes on to the held-out cases. `selectors.py` lists the selectors."""

    def check(self, plan: Plan) -> None:
        """Raises InputError if the plan cannot end in a verdict."""
        ...

    def start(self, plan: Plan, journal: Journal, warnings: Warnings) -> Run:
        """Returns a new run, or the run to resume. A resumed run may already have finished."""
        ...

    def budget(self, plan: Plan) -> Budget:
        """Returns the caps on the whole run."""
        ...

    def select(self, plan: Plan, session: Session) -> Selection:
        """Picks the finalist. No held-out case may influence the choice."""
        ...


def run_pipeline(plan: Plan, selector: Selector, warnings: Warnings, watcher: Watcher | None) -> OptimizeResult:
    """Runs a plan, and returns its result whatever the verdict.

    Raises EvaluationError if no verdict is possible. The replies that were paid for are kept, for a resume.
    """
    check_judges(plan.experiment)
    check_repeat(plan.experiment)
    selector.check(plan)
    with open_journal(cipher=plan.experiment.cipher) as journal:
        run = selector.start(plan, journal, warnings)
        if not run.result:
            with open_session(plan.experiment, journal, run, selector.budget(plan), warnings, watcher) as session:
                try:
                    _conclude(plan, session, selector.select(plan, session))
                except EvaluationError as error:
                    raise _with_advice_to_resume(error, plan, run) from None
        return stored_result(journal, run, OptimizeResult)


def _conclude(plan: Plan, session: Session, selection: Selection) -> None:
    """Tests the finalist, if there is one, and finishes the run with its result."""
    experiment = plan.experiment
    baseline_side = selection.baseline_side
    train = {"baseline": selection.baseline}
    judgement, winner_side, endpoint = None, None, None
    if isinstance(selection.outcome, Decision):
        decision = selection.outcome
    else:
        nomination = selection.outcome
        judgement, decision = _test_finalist(plan, session, nomination, set(selection.train_keys))
        train["winner"] = nomination.finalist.train.winner
        before, after = (experiment.summarize(side, judgement.holdout.baseline) for side in judgement.holdout)
        baseline_side = baseline_side.model_copy(update={"holdout": before})
        winner_side = nomination.side.model_copy(update={"holdout": after})
        if winner_side.model:
            model = experiment.settings.endpoint(winner_side.model)
            endpoint = Endpoint(name=model.name, id=model_id(model), base_url=model.base_url)
    cost = None
    if plan.baseline.without:
        measured = (
            judgement.holdout if judgement and not selection.best.results else (selection.baseline, selection.best)
        )
        cost = part_cost(plan.baseline.without, *measured)
        decision = decision.because(*remarks_on_part(cost, judgement.gain if judgement else None))
    if remark := model_cost(*(judgement.holdout if judgement else (selection.baseline, selection.best))):
        decision = decision.because(remark)
    if winner_side:
        decision = decision.because(*way_to_ship(decision, session.run.id))
    code_diff = plan.baseline.code_diff
    held_out = [*experiment.cases.holdout, *(experiment.shown if experiment.is_sealed else ())]
    decision = decision.because(*plan.baseline.remarks(experiment.cases.all), *selection.remarks)

    session.run.findings = Findings(
        decision=decision,
        train_gain=selection.train_gain,
        train_keys=selection.train_keys,
        train=train,
        holdout=judgement.holdout._asdict() if judgement else {},
        look=judgement.look if judgement else None,
        endpoint=endpoint,
        dropped=selection.dropped,
        unscored=selection.unscored,
        example_blocks=selection.example_blocks,
    )
    details = dict(selection.details)
    if (unspent := details.get("unspent_calls")) and (cap := session.ledger.budget.calls):
        # A search that an earlier release began has also paid for calls that this one did not replay.
        details["unspent_calls"] = min(unspent, cap - session.ledger.paid.calls)
    result_type = VetResult if "challengers" in selection.details else OptimizeResult
    result = result_type(
        run=session.run.id,
        verdict=decision.verdict,
        claim=plan.claim.name,
        reasons=decision.reasons,
        baseline=baseline_side,
        winner=winner_side,
        gain=judgement.gain if judgement else None,
        saving=judgement.saving if judgement else None,
        anchor=judgement.anchor if judgement else None,
        code_diff=code_diff and shown_diff(code_diff, held_out, session.gateway.secrets),
        without=cost,
        saved_scores=plan.baseline.origin,
        generated_cases=sum(case.is_generated for case in judgement.look.cases) if judgement else 0,
        trials=selection.trials,
        spent=session.ledger.spent(),
        mlflow=session.journal.tracking(session.run),
        **details,
    )
    session.finish(result)


def _test_finalist(
    plan: Plan, session: Session, nomination: Nomination, train_keys: set[str]
) -> tuple[Judgement, Decision]:
    """Takes one look: runs both sides on the unseen cases, and judges the finalist on those and any earlier looks'."""
    experiment = plan.experiment
    finalist = nomination.finalist.train.winner.candidate
    code_diff = plan.baseline.code_diff or ""
    unseen = nomination.unseen.without_quoted(plan.baseline.candidate, finalist, experiment.cases.identity, code_diff)
    if not any(map(experiment.scoring.objective.counts, unseen.cases)):
        if code_diff:
            files = some(re.findall(r"(?m)^\+\+\+ b/(.*)", code_diff))
            raise EvaluationError(Notice("stopped.quotes_every_case", files=files))
        raise EvaluationError(Notice("stopped.seen_every_case"))

    train = nomination.finalist.train
    # A `confirm` tests an earlier run's winner, whose agent was checked then.
    checks_agent = not session.run.search
    # `holdout: 1` may leave no train case, or only a few that the change does not bear on.
    checks_on_train = train.winner.answered and experiment.settings.cases.holdout != 1
    with _fresh_replies(plan, session, finalist, unseen.cases):
        if checks_agent and checks_on_train:
            check_agent_follows(plan, session, train)
        train_losses = losses_on_train(plan, session, train)
        asked = _ask_pairs(plan, session, finalist, unseen.cases)
        if checks_agent and not checks_on_train:
            on_all_cases = (
                Evaluation(new.candidate, old.results | new.results) for old, new in zip(train, asked, strict=True)
            )
            with session.at_held_out():
                check_agent_follows(plan, session, Sides(*on_all_cases))
        on_shown = None
        if experiment.is_sealed and experiment.shown:
            work = [(side.candidate, experiment.shown) for side in asked]
            on_shown = Sides(*session.evaluate("confirm", work, lambda attempt: attempt.outage))
    test = HoldoutTest(
        run=session.run.id,
        claim=plan.claim,
        settings=experiment.settings,
        scoring=experiment.scoring,
        cases=experiment.cases,
        train_keys=train_keys,
        lock_path=experiment.lock_path,
        fingerprint=session.run.fingerprint,
        past=session.journal,
        is_of_split=not session.run.cases_file,
        can_add_cases=plan.baseline.is_called,
        prompts=experiment.baseline.prompts,
        shown=experiment.shown,
        is_sealed=experiment.is_sealed,
        resets_anchor=plan.resets_anchor,
        replaces_anchor=not plan.baseline.without,
    )
    find_doubts = session.at_held_out()(partial(doubts_about, plan, session, asked))
    tested = replace(nomination.finalist, train_losses=train_losses, on_shown=on_shown)
    judgement = test.judge(tested, asked, find_doubts)
    decision, power = judgement.decision, judgement.power
    if kind_of(decision.reasons[0]) == "verdict.unproven":
        if power.noise is None:
            power = replace(power, noise=nomination.noise)
        unproven, *others = decision.reasons
        if advice := cheaper_instead(plan, session, judgement.holdout, judgement.gain.mean):
            first: list[str] = [Notice("verdict.only_cheaper", cases=power.cases, mean=judgement.gain.mean), advice]
        else:
            first = [unproven, *after_look(plan, session, power)]
        decision = decision.model_copy(update={"reasons": [*first, *others]})
    return judgement, decision.because(*_remarks_on_cases(unseen, judgement))


def _fresh_replies(
    plan: Plan, session: Session, finalist: Candidate, cases: Sequence[Case]
) -> AbstractContextManager[None]:
    """Returns a block in which every call is made afresh, unless this run is resumed or exactly repeats a verdict."""
    pair = plan.baseline.candidate.id, finalist.id
    texts = [plan.experiment.cases.identity.as_text(case) for case in cases]
    repeated = repeated_runs(session.journal.looks(), pair, session.run.fingerprint, texts)
    return session.replies.scope(pair_scope(*pair, plan.own_repeat), repeated)


def _remarks_on_cases(unseen: UnseenCases, judgement: Judgement) -> Iterator[Notice]:
    """Yields notices about the held-out cases that were left out, were generated, or had errors."""
    judged = judgement.look.cases
    if unseen.repeats:
        yield Notice("verdict.left_out", cases=unseen.repeats)
    if unseen.ineligible:
        yield Notice("verdict.drafts_left_out", cases=unseen.ineligible)
    if generated := sum(case.is_generated for case in judged):
        yield Notice("verdict.generated", generated=generated, cases=len(judged))
    if errors := judgement.holdout.baseline.errors:
        yield Notice("verdict.baseline_errors", cases=len(errors))
    if errors := judgement.holdout.winner.errors:
        yield Notice("verdict.winner_errors", cases=len(errors))


def _ask_pairs(plan: Plan, session: Session, finalist: Candidate, cases: Sequence[Case]) -> Sides:
    """Runs the baseline and the finalist on each case, interleaved so that both answer at about the same time.

    Raises EvaluationError if errors prevent a fair comparison.
    """

    def may_be_transient(attempt: Attempt) -> bool:
        return attempt.outage or bool(plan.experiment.settings.agent.is_own and attempt.error)

    baseline = plan.baseline
    called = [baseline.candidate, finalist] if baseline.is_called else [finalist]
    work = [(candidate, [case]) for case in cases for candidate in called]
    per_case = session.evaluate("confirm", work, may_be_transient, plan.own_repeat)

    def gathered(candidate: Candidate) -> Evaluation:
        of_candidate = [evaluation for evaluation in per_case if evaluation.candidate is candidate]
        return Evaluation(
            candidate,
            {case_id: result for evaluation in of_candidate for case_id, result in evaluation.results.items()},
        )

    winner = gathered(finalist)
    asked = Sides(baseline.saved_results(winner.results) or gathered(baseline.candidate), winner)
    _check_no_outage(session, asked, baseline.is_called)
    check_baseline(session, asked.baseline, held_out=True)
    _check_still_answers(session, winner)
    return asked


def _check_still_answers(session: Session, winner: Evaluation) -> None:
    """If all the winner's replies are from earlier runs, makes one fresh call. Raises EvaluationError if that fails."""
    if not winner.answered or any((usage.answered_at or 0) >= session.run.started for usage in winner.usages):
        return
    if error := _probe(session, winner.candidate, _last_answered(winner)):
        raise EvaluationError(Notice("stopped.no_longer_answers", error=error))


def _probe(session: Session, candidate: Candidate, case: Case) -> str | None:
    """Repeats a request that was answered before, and returns its error, if any."""
    # An attempt with a number that no run has used is never found in the cache.
    with session.at_held_out():
        attempt = session.evaluator.attempt(candidate, case, time.time_ns())
    if not attempt.error:
        return None
    session.journal.retry_failures(session.run.id)
    return safe_error(attempt.error, case, session.experiment.is_sealed)


def has_too_many_errors(baseline: Evaluation, held_out: bool = False) -> bool:
    """Returns whether the baseline has errors on too large a share of its cases.

    One is always allowed, so that a case that always fails does not stop every run on a small set.
    """
    errors, cases = baseline.errors, len(baseline.results)
    # More attempts must not make the same rate of errors count for more.
    failed = sum(result.error_rate for result in errors) if held_out else len(errors)
    return failed > max(1, MAX_BASELINE_ERRORS * cases) or (bool(errors) and failed == cases)


def check_baseline(session: Session, baseline: Evaluation, held_out: bool = False) -> None:
    """Raises EvaluationError if the baseline has too many errors to be compared with."""
    if has_too_many_errors(baseline, held_out):
        errors, cases = baseline.errors, len(baseline.results)
        session.journal.retry_failures(session.run.id)
        case, error = errors[0].case, str(errors[0].error)
        where = Notice("stopped.side_train")
        if held_out:
            where, error = Notice("stopped.side_held_out"), safe_error(error, case, session.experiment.is_sealed)
        raise EvaluationError(
            Notice("stopped.baseline_errors", errors=len(errors), cases=cases, side=where, case=case.id, error=error)
        )


def _check_no_outage(session: Session, asked: Sides, is_baseline_called: bool) -> None:
    """Raises EvaluationError if the errors may come from an outage, and not from their cases.

    To find out, it sends a probe: a repeat of a request that was answered before. If that fails, there is an outage.
    """
    lost = [attempt for side in asked for attempt in side.lost_attempts]
    # The evaluator retries lost calls only while they are fewer than this. Any more count as an outage.
    if len(lost) >= DEAD_AFTER / 2:
        case = asked.winner.results[lost[0].id].case
        error = safe_error(str(lost[0].error), case, session.experiment.is_sealed)
        raise EvaluationError(Notice("stopped.outage", count=len(lost), error=error))
    # With no budget left for a probe, the errors stand. They count against the finalist, and tie for the baseline.
    with suppress(OutOfBudget):
        for candidate, case in _probes(asked, is_baseline_called):
            if cause := _probe(session, candidate, case):
                raise EvaluationError(Notice("stopped.outage_began", cause=cause))


def _probes(asked: Sides, is_baseline_called: bool) -> Iterator[tuple[Candidate, Case]]:
    """Yields requests that were answered before, and would fail now if the errors came from an outage.

    If only the finalist failed a case, the probe is the baseline on that case. If a side lost a call to an outage, the
    probe is that side's last answered case. A saved baseline cannot be called, so then only the finalist is probed.
    """
    baseline, winner = asked
    if not is_baseline_called:
        if winner.errors:
            yield winner.candidate, _last_answered(winner)
        return
    failed_by_winner_only = [result.case for result in winner.errors if not baseline.results[result.case.id].error]
    if failed_by_winner_only:
        yield baseline.candidate, failed_by_winner_only[-1]
    for side in asked:
        if side.lost_attempts:
            yield side.candidate, _last_answered(side)


def _last_answered(evaluation: Evaluation) -> Case:
    return (evaluation.answered or evaluation.errors)[-1].case


def _with_advice_to_resume(error: EvaluationError, plan: Plan, run: Run) -> EvaluationError:
    """Adds the `--resume` command to an error. `confirm` and `calibrate` have none, and are just run again."""
    if run.kind == "confirm" or run.tunes_rubric:
        return error
    command = command_for(run.kind, plan.experiment.source.path, run.options, "resume")
    return EvaluationError(Notice("stopped.resume", error=error, command=command))
