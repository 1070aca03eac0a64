"""Selectors: the three ways to pick a finalist, the one candidate that is then tested on held-out cases.

    optimize    Search              the best prompt that a search finds (in `search_selector.py`)
    vet         GivenChallengers    the best of the prompts and models that the user gives
    confirm     EarlierWinner       the finalist of an earlier run

Each implements `pipeline.Selector`, and chooses from train cases alone. `selection.py` has their shared steps.

A trial is a candidate with its results on train, and the rivals are the trials other than the baseline. A look is one
significance test on held-out cases. A veto is a metric that acts as a hard rule, and a breach is a broken veto.
"""

import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import pstdev
from typing import Any, Literal

from promptvet.config.prompts import Candidate
from promptvet.config.settings import Budget
from promptvet.errors import EvaluationError, InputError, some
from promptvet.evaluation.comparison import compare, count_vetoes
from promptvet.notices import Notice, Warnings, kind_of, log, weight_of
from promptvet.records import Attempt, Evaluation
from promptvet.results import Challenger, OptimizeResult, VetResult
from promptvet.runs import doubts
from promptvet.runs.advice import before_look, cheaper_instead, power_from_train
from promptvet.runs.budget import calls_per_case, held_out_scorings
from promptvet.runs.changes import mean_usd, train_flips
from promptvet.runs.experiment import Experiment, Plan
from promptvet.runs.journal.records import Run
from promptvet.runs.journal.store import Journal
from promptvet.runs.pipeline import Nomination, Selection, check_baseline
from promptvet.runs.preflight.warnings import (
    PlannedLook,
    check_can_confirm,
    check_has_train,
    describe_power,
    next_look,
    vet_warnings,
)
from promptvet.runs.rival_models import rivals_may_fail
from promptvet.runs.selection import (
    breaches_on_train,
    coming_look,
    fair_comparison,
    lost_calls,
    nominate,
    selection_on_train,
    warn_of,
)
from promptvet.runs.session import Session, new_run, tracking_uri
from promptvet.runs.tracking.launcher import without_password
from promptvet.runs.train_checks import (
    ATTEMPTS,
    added_cases,
    check_agent_follows,
    losses_on_train,
    scorings_for_checks,
    why_breaks_added,
)
from promptvet.stats import ComingLook, shortfall
from promptvet.verdict.decision import Decision, on_train_alone, without_challenger
from promptvet.verdict.evidence import Finalist
from promptvet.verdict.holdout import UnseenCases
from promptvet.verdict.looks import Sides

# The remarks on a selection that `confirm` repeats.
CARRIED_REMARKS = ("search.sample", "vet.cannot_run")


@dataclass(frozen=True)
class Invocation:
    """How a command was called: its command-line `options`, and whether to `resume` its latest run."""

    kind: Literal["optimize", "vet"]
    options: list[str]
    resume: bool

    def start(
        self, plan: Plan, journal: Journal, warnings: Warnings, look: PlannedLook, selector_parts: Mapping[str, Any]
    ) -> Run:
        """Returns the run to resume, which may have finished, or else a new run.

        `selector_parts` are the selector's options, which must not have changed if the run is to be resumed.
        """
        fingerprint = plan.fingerprint(selector_parts)
        if self.resume:
            if run := self._run_to_resume(plan.experiment, journal, fingerprint):
                if run.result:
                    warnings.add(Notice("warning.finished", run=run.id))
                else:
                    # A run is deterministic given its replies, so a resume replays it from the cached replies.
                    journal.forget_trials(run.id)
                return run
            warnings.add(Notice("warning.nothing_to_resume"))

        run = new_run(self.kind, plan.experiment, journal)
        run.fingerprint = fingerprint
        run.options = self.options
        run.against, run.against_url = plan.baseline.revision, plan.baseline.url
        run.alpha = look.alpha
        if not plan.claim.needs_gain:
            # The choice of finalist depends on alpha, which halves with each look. A repeated run keeps the earlier
            # alpha, since choosing a different finalist would use up another look.
            earlier = journal.headers([self.kind], run.experiment)
            run.alpha = next((old.alpha for old in earlier if old.alpha and old.fingerprint == fingerprint), look.alpha)
        return run

    def _run_to_resume(self, experiment: Experiment, journal: Journal, fingerprint: Mapping[str, str]) -> Run | None:
        """Returns the experiment's latest run of this kind, if any. Raises InputError if its fingerprint differs."""
        path = experiment.source.path.resolve()
        journal.adopt_moved_runs(path, fingerprint)
        earlier = journal.run_ids([self.kind], str(path))
        if not earlier:
            return None
        run = journal.run(earlier[0])
        latest = journal.latest_test_of_winner(run)
        if latest.id != run.id and latest.findings and latest.findings.decision.verdict in ("vetoed", "regressed"):
            # A later run has overturned its verdict.
            return None
        new_options = [part for part in fingerprint if part.startswith("--") and part not in run.fingerprint]
        if changed := [
            part for part in (*run.fingerprint, *new_options) if fingerprint.get(part) != run.fingerprint.get(part)
        ]:
            options = Notice("option.resume_options", options=shlex.join(run.options)) if run.options else ""
            details = {"changed": some(changed), "run": run.id, "options": options}
            raise InputError(Notice("option.resume_changed", place=experiment.source.label, **details))
        if not journal.mirrored(run.id):
            run.tracking_uri = without_password(tracking_uri(experiment, journal))
        return run


@dataclass(frozen=True)
class GivenChallengers:
    """Scores the user's `challengers`, by name, on train, and picks the best. This is `vet`.

    With `train_only`, it names no finalist, so no held-out case is used.
    """

    invocation: Invocation
    challengers: dict[str, Candidate]
    train_only: bool

    def check(self, plan: Plan) -> None:
        """Raises InputError unless there are held-out cases to confirm on, and the budget covers every challenger."""
        if self.train_only:
            check_has_train(plan.experiment, fix=Notice("warning.no_train_to_try"))
        else:
            check_can_confirm(plan)
        if sum(not _is_baseline(plan, candidate) for candidate in self.challengers.values()) > 1:
            check_has_train(plan.experiment, fix=Notice("warning.no_train_to_choose"))
        if cap := plan.experiment.settings.budget.calls:
            self._check_budget(plan, cap)

    def _check_budget(self, plan: Plan, cap: int) -> None:
        """Raises InputError if `cap` calls cannot score every candidate on train, and then take one look."""
        experiment, train = plan.experiment, plan.experiment.cases.train
        called = {candidate.id for candidate in self.challengers.values()}
        if plan.baseline.is_called:
            called.add(plan.baseline.candidate.id)
        scorings = len(called) * len(train) + scorings_for_checks(experiment, plan.claim.needs_gain)
        if len(self.challengers) > 1 and added_cases(experiment):
            scorings += 2 * ATTEMPTS * len(self.challengers)
        if not self.train_only:
            scorings += held_out_scorings(
                experiment.settings, (2 if plan.baseline.is_called else 1) * len(plan.testable)
            )
        per_case = calls_per_case(experiment.settings, experiment.scoring, experiment.cases.typical)
        refusals = per_case.to_judge_refusals(len(train))
        if not self.train_only:
            refusals += per_case.to_judge_refusals(len(plan.testable))
        needed = math.ceil(scorings * per_case.usual + refusals)
        if cap < needed:
            place = experiment.source.place("budget", "calls")
            kind = "vet_error.budget_to_score" if self.train_only else "vet_error.budget_to_confirm"
            raise InputError(Notice(kind, place=place, calls=cap, needed=needed))

    def start(self, plan: Plan, journal: Journal, warnings: Warnings) -> Run:
        """Returns the run, and tells the user how large a gain the held-out cases can confirm."""
        look = next_look(plan, journal)
        parts = {
            "--train-only": self.train_only,
            "challengers": [candidate.id for candidate in self.challengers.values()],
        }
        run = self.invocation.start(plan, journal, warnings, look, parts)
        if not run.result:
            models = [candidate.model for candidate in self.challengers.values() if candidate.model]
            for warning in vet_warnings(plan, look, models):
                warnings.add(warning)
            outlook, is_weak = describe_power(plan, look)
            if is_weak:
                warnings.add(outlook)
            else:
                log.info(outlook)
        return run

    def budget(self, plan: Plan) -> Budget:
        """Returns the experiment's budget."""
        return plan.experiment.settings.budget

    def select(self, plan: Plan, session: Session) -> Selection:
        """Scores the baseline and every challenger on all train cases."""
        experiment = plan.experiment
        baseline = self._score_baseline(plan, session)
        new = [candidate for candidate in self.challengers.values() if candidate != baseline.candidate]
        with rivals_may_fail(session, (candidate.model for candidate in new), baseline.candidate) as rival_models:
            jobs = [(candidate, experiment.cases.train) for candidate in new]
            evaluations = session.evaluate("vet", jobs, _had_outage)
        by_candidate = {evaluation.candidate.id: evaluation for evaluation in [baseline, *evaluations]}
        by_name = {name: by_candidate[candidate.id] for name, candidate in self.challengers.items()}

        # A challenger that is the baseline under another name could only win by luck.
        rivals = [evaluation for evaluation in by_name.values() if not _is_baseline(plan, evaluation.candidate)]
        running = [rival for rival in rivals if not rival_models.why_lost(rival)]
        remarks = rival_models.remarks(rivals)
        if rivals and not running:
            session.journal.retry_failures(session.run.id)
            raise EvaluationError(Notice("vet.none_can_run", causes=remarks))
        best, passed_over = _choose(plan, session, baseline, running) if rivals else (baseline, {})
        for name, evaluation in by_name.items():
            if evaluation is not baseline:
                warn_of(session, doubts.truncation(evaluation))
                is_best = evaluation is best
                why = Notice("trial.why_chosen" if is_best else "trial.why_not_chosen")
                if not is_best and (broken := breaches_on_train(experiment, baseline, evaluation)):
                    veto, violations = broken[0].veto, broken[0].violations
                    why = Notice("trial.why_veto", veto=veto, violations=violations, cases=len(evaluation.results))
                why = rival_models.why_lost(evaluation) or passed_over.get(evaluation.candidate.id) or why
                number = len(session.trials)
                session.record_trial(
                    evaluation, number=number, parent=0, proposer="given", change=name, kept=is_best, why=why
                )

        remarks += lost_calls(running)
        gain = fair_comparison(experiment, baseline, best).gain
        outcome: Nomination | Decision
        if not rivals:
            outcome = without_challenger()
        elif self.train_only:
            outcome = _try_on_train(plan, session, Sides(baseline, best), gain)
        else:
            outcome = nominate(plan, baseline, best, gain, len(by_candidate))
            power = power_from_train(plan, session, Sides(baseline, best), next_look(plan, session.journal))
            if power:
                outcome = replace(outcome, noise=power.noise)
                if power.noise and not power.is_enough:
                    session.warn(Notice("advice.noisy"))
        rows = [
            _challenger_row(experiment, name, baseline, evaluation, chosen=bool(rivals) and evaluation is best)
            for name, evaluation in by_name.items()
        ]
        flips = train_flips(compare(baseline, best, experiment.scoring.objective)) if self.train_only else []
        details = {"challengers": rows, "flips": flips}
        return selection_on_train(session, outcome, baseline, best, gain, len(by_candidate), remarks, details)

    def _score_baseline(self, plan: Plan, session: Session) -> Evaluation:
        train = plan.experiment.cases.train
        baseline = plan.baseline.saved_results(case.id for case in train)
        if not baseline:
            (baseline,) = session.evaluate("baseline", [(plan.baseline.candidate, train)], _had_outage)
            check_baseline(session, baseline)
        warn_of(session, doubts.refusing_pays(session, baseline))
        change, why = Notice("trial.change_baseline"), Notice("trial.why_baseline")
        session.record_trial(baseline, number=0, parent=None, proposer="baseline", change=change, kept=True, why=why)
        return baseline


def _choose(
    plan: Plan, session: Session, baseline: Evaluation, rivals: Sequence[Evaluation]
) -> tuple[Evaluation, dict[str, Notice]]:
    """Returns the best rival that breaks no case from `cases add`, and why better ones were passed over, by id.

    If each breaks one, it is the best of all, so that the verdict says what is wrong.
    """
    look, added = coming_look(session), added_cases(plan.experiment)
    passed_over: dict[str, Notice] = {}
    while len(rivals) > 1 and (others := [rival for rival in rivals if rival.candidate.id not in passed_over]):
        best = best_challenger(plan, baseline, others, look)
        why = why_breaks_added(plan, session, added, Sides(baseline, best))
        if not why:
            return best, passed_over
        passed_over[best.candidate.id] = why
    return best_challenger(plan, baseline, rivals, look), {}


def _try_on_train(plan: Plan, session: Session, train: Sides, gain: float) -> Decision:
    """Returns the verdict of `--train-only`, with advice on the look unless train has refuted the challenger."""
    with session.replies.scope("fresh", reused_runs=[]):
        check_agent_follows(plan, session, train)
        losses = losses_on_train(plan, session, train)
    decision = on_train_alone(breaches_on_train(plan.experiment, *train), losses, gain)
    if decision.verdict != "inconclusive":
        return decision
    if advice := cheaper_instead(plan, session, train, gain):
        return decision.because(advice)
    look = next_look(plan, session.journal)
    power = power_from_train(plan, session, train, look)
    return decision.because(*before_look(plan, session, power, look)) if power else decision


def _had_outage(attempt: Attempt) -> bool:
    return attempt.outage


def _is_baseline(plan: Plan, candidate: Candidate) -> bool:
    """Returns whether a candidate sends exactly the baseline's requests, even if its model has another alias."""

    def sent(asked: Candidate) -> object:
        model = plan.experiment.settings.endpoint(asked.model) if asked.model else None
        return asked.prompts, asked.params, asked.extras, model and (model.name, model.base_url, model.command)

    return plan.baseline.is_called and sent(candidate) == sent(plan.baseline.candidate)


def best_challenger(plan: Plan, baseline: Evaluation, rivals: Sequence[Evaluation], look: ComingLook) -> Evaluation:
    """Returns the rival with the fewest violations over the vetoes' limits. The claim decides among those.

    For "better", the largest gain wins. For "no worse" and "cheaper", the cheapest rival that is likely to be confirmed
    wins. Tokens say little of what another model costs, so a rival with no price counts as dearer than any with one.
    """
    experiment, claim = plan.experiment, plan.claim

    def cost(evaluation: Evaluation, priced: bool) -> float:
        return round((mean_usd(evaluation) or 0) if priced else evaluation.cost(priced=False), 12)

    def rank(rival: Evaluation) -> tuple[float, ...]:
        """Returns a sort key that is lower for a better rival."""
        counts = count_vetoes(experiment.scoring.vetoes, rival, baseline)
        excess_violations = sum(max(0, len(count.violators) - count.allowed) for count in counts)
        paired = fair_comparison(experiment, baseline, rival)
        priced = mean_usd(rival) is not None
        if claim.needs_gain:
            return excess_violations, -paired.gain, not priced, cost(rival, priced)
        both_priced = priced and mean_usd(baseline) is not None
        saves_nothing = claim.needs_saving and cost(rival, both_priced) >= cost(baseline, both_priced)
        differences = paired.differences()
        chance = look.chance(paired.gain, pstdev(differences or [0]), len(differences))
        return excess_violations, saves_nothing, shortfall(chance), not priced, cost(rival, priced), -paired.gain

    return min(rivals, key=rank)


def _challenger_row(
    experiment: Experiment, name: str, baseline: Evaluation, challenger: Evaluation, chosen: bool
) -> Challenger:
    """Returns a challenger's row in the result. Its gain leaves out the cases that its prompt quotes."""
    fair = fair_comparison(experiment, baseline, challenger)
    on_all_cases = compare(baseline, challenger, experiment.scoring.objective)
    alpha, usd = experiment.settings.confirm.alpha, mean_usd(challenger)
    return Challenger(
        name=name,
        model=challenger.candidate.model,
        train=experiment.summarize(challenger, baseline),
        gain=fair.bounded_gain(lambda result: result.group, alpha) if fair.counted.pairs else None,
        usd_per_1000=None if usd is None else round(1000 * usd, 10),
        tokens_per_1000=round(1000 * challenger.cost(priced=False)),
        latency_ms=challenger.latency_ms,
        fixed=on_all_cases.fixed,
        broke=on_all_cases.broken,
        chosen=chosen,
    )


@dataclass(frozen=True)
class EarlierWinner:
    """Takes the winner of an `earlier` run, with its figures on train, to test on fresh cases. This is `confirm`.

    `unseen` are the cases in `file` that the winner's search has not seen.
    """

    earlier: Run
    file: Path
    unseen: UnseenCases

    def check(self, plan: Plan) -> None:
        """Raises InputError unless the file has a case that is unseen."""
        if self.unseen.cases:
            return
        if self.unseen.repeats:
            raise InputError(Notice("vet_error.all_seen", path=self.file))
        raise InputError(Notice("vet_error.all_drafts", path=self.file))

    def start(self, plan: Plan, journal: Journal, warnings: Warnings) -> Run:
        """Returns an unfinished run with the same winner and file, or else a new one."""
        search = self.earlier.search or self.earlier.id
        file = self.file.resolve()
        unfinished = [
            header.id
            for header in journal.headers(["confirm"])
            if header.state != "finished"
            and header.search == search
            and Path(header.cases_file or "").name == file.name
        ]
        run = journal.run(unfinished[0]) if unfinished else new_run("confirm", plan.experiment, journal)
        run.search = search
        run.cases_file = str(file)
        run.files = self.earlier.files
        run.places = self.earlier.places
        run.against, run.against_url = self.earlier.against, self.earlier.against_url
        # Warnings about the scores carry over. Those about the earlier command or its held-out cases do not.
        run.add_warnings(warning for warning in self.earlier.warnings if weight_of(warning) == "caveat")
        return run

    def budget(self, plan: Plan) -> Budget:
        """Returns the experiment's budget."""
        return plan.experiment.settings.budget

    def select(self, plan: Plan, session: Session) -> Selection:
        """Returns what the earlier run found on train. It makes no call."""
        result, findings = self.earlier.result, self.earlier.findings
        assert isinstance(result, OptimizeResult) and result.winner and findings
        finalist = Finalist(
            train=Sides(**findings.train),
            train_gain=findings.train_gain,
            train_breaches=[breach for breach in findings.decision.breaches if not breach.held_out],
            trials=result.trials,
        )
        carried_fields = ["diagnosis", "pieces", "front", "learned", "suspects", "blind"]
        if isinstance(result, VetResult):
            carried_fields.append("challengers")
        return Selection(
            outcome=Nomination(finalist, result.winner, self.unseen),
            baseline=findings.train["baseline"],
            best=findings.train["winner"],
            baseline_side=result.baseline,
            train_gain=findings.train_gain,
            train_keys=findings.train_keys,
            example_blocks=findings.example_blocks,
            trials=result.trials,
            dropped=findings.dropped,
            unscored=findings.unscored,
            remarks=[reason for reason in findings.decision.reasons if kind_of(reason) in CARRIED_REMARKS],
            details={name: getattr(result, name) for name in carried_fields},
        )
