"""Turns a finalist's results on held-out cases into a verdict: counts the look, gathers the evidence, and decides.

The finalist is the candidate that was picked on the train cases, and a look is one significance test of it on held-out
cases. The pipeline runs the finalist and the baseline (the two "sides") on those cases, and passes the results to
`HoldoutTest.judge`. A veto is a metric that acts as a hard rule, and a breach is a broken veto.

Earlier looks at the same finalist are included, so trying again cannot erase a bad result. For example, if `optimize`
tested a finalist on 40 cases and `confirm` brings 60 fresh ones, the verdict rests on all 100, at half the alpha.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from promptvet.cases.fields import is_generated, slice_value
from promptvet.cases.identity import copies_among, input_hash, observations, wording_hash
from promptvet.cases.lock import open_lock, other_locks
from promptvet.cases.split import CaseSet
from promptvet.config.settings import Settings
from promptvet.errors import some
from promptvet.evaluation.comparison import GroupOf, Measure, Paired, compare, count_vetoes
from promptvet.evaluation.objectives import BY_SCORE
from promptvet.evaluation.scoring import Scoring
from promptvet.notices import Notice
from promptvet.records import CaseResult, Evaluation
from promptvet.results import Gain, Saving
from promptvet.stats import by_group, is_below_zero, significant_losses, standard_error, winners_curse
from promptvet.verdict.decision import Breach, Claim, Decision, Evidence, Objections, decide
from promptvet.verdict.looks import (
    JudgedCase,
    Look,
    LookCounter,
    PastRuns,
    Sides,
    alpha_at,
    by_cases,
    evidence_hash,
    finalist_key,
    scoring_parts,
)
from promptvet_metrics import Case
from promptvet_metrics.records import digest


@dataclass(frozen=True)
class Finalist:
    """The one candidate that goes on to the held-out cases, with what the train cases showed of it."""

    train: Sides
    train_gain: float
    """The gain over the baseline on train, without the cases that the finalist's prompt quotes."""
    train_breaches: list[Breach]
    trials: int
    """How many candidates were compared to pick the finalist, the baseline included."""


@dataclass(frozen=True)
class Judgement:
    """The outcome of a look. `holdout` has the results on every case that was judged, in this look or earlier ones."""

    decision: Decision
    gain: Gain
    saving: Saving | None
    holdout: Sides
    look: Look


@dataclass(frozen=True)
class HoldoutTest:
    """One run's significance test of a claim, such as "the finalist is better".

    `train_keys` are hashes of the train cases' contents and groups, as they were when the finalist was picked.
    `fingerprint` has a hash of each part of the experiment. `is_of_split` is False when the cases come from a file
    given to `confirm`. `can_add_cases` is False when the baseline is saved scores, which cannot answer new cases.
    """

    run: str
    claim: Claim
    settings: Settings
    scoring: Scoring
    cases: CaseSet
    train_keys: Collection[str]
    lock_path: Path
    fingerprint: Mapping[str, str]
    past: PastRuns
    is_of_split: bool
    can_add_cases: bool

    def judge(self, finalist: Finalist, asked: Sides) -> Judgement:
        """Records a look in the lock file, and returns its verdict. `asked` are the results that this run just got."""
        baseline, winner = asked.baseline.candidate, asked.winner.candidate
        model_name = self.settings.endpoint(winner.model).name if winner.model else None
        key = finalist_key(winner, model_name, self.fingerprint)

        with open_lock(self.lock_path) as lock:
            past_looks = self.past.looks()
            finalist_looks = [look for look in past_looks if look.finalist_key == key]
            holdout, judged = self._with_earlier_cases(asked, finalist_looks)
            hashed = evidence_hash(holdout, self.fingerprint)
            others = other_locks(self.lock_path)
            counter = LookCounter(asked.winner.cases, self.cases.identity, lock, others, past_looks)
            number = counter.add(self.run, key, hashed)

        on_train = compare(*finalist.train, self.scoring.objective)
        evidence = replace(
            self._measure(finalist, on_train, holdout, judged, alpha_at(number, self.settings.confirm.alpha)),
            objections=self._objections(finalist_looks, baseline.id),
            # A finalist that has become the baseline has shipped, and its losses are no longer in question.
            departed=departed_differences(judged, [look for look in past_looks if look.finalist_id != baseline.id]),
        )
        decision = decide(evidence, self.claim).because(*self._remarks(on_train, evidence, number, judged))
        look = Look(
            run=self.run,
            number=number,
            is_of_split=self.is_of_split,
            baseline_id=baseline.id,
            finalist_id=winner.id,
            finalist_key=key,
            evidence_hash=hashed,
            scored_by=scoring_parts(self.fingerprint),
            template=self.fingerprint["template"],
            cases=judged,
            cases_hash=digest(judged),
            losses=losses_in(holdout),
            veto_rules=self._veto_rules(),
            breaches=lasting_breaches(decision, holdout.winner),
            is_regressed=decision.without_vetoes == "regressed",
        )
        return Judgement(decision, evidence.gain, evidence.saving, holdout, look)

    def _with_earlier_cases(self, asked: Sides, finalist_looks: Sequence[Look]) -> tuple[Sides, list[JudgedCase]]:
        """Merges this run's results with those of earlier looks at the finalist. Returns the results and their cases.

        An earlier look is used only if it had the same baseline, scoring and template. A case that a search has since
        seen in train is left out. A case that was run in several looks counts once, with its latest replies.
        """
        identity = self.cases.identity
        merged = Sides(*(Evaluation(side.candidate, dict(side.results)) for side in asked))
        judged = {
            case_id: judged_case(result, identity.as_text(result.case).text, is_generated(result.case), was_asked=True)
            for case_id, result in asked.winner.results.items()
        }
        conditions = asked.baseline.candidate.id, scoring_parts(self.fingerprint), self.fingerprint["template"]
        for look in reversed(finalist_looks):
            if (look.baseline_id, look.scored_by, look.template) != conditions:
                continue
            already_judged = {(case.input_hash, case.group) for case in judged.values()}
            extra_cases = [case for case in look.cases if (case.input_hash, case.group) not in already_judged]
            extra_cases = self._not_seen_in_train(extra_cases)
            if not extra_cases:
                continue
            stored = self.past.holdout_results(look.run)
            for case in extra_cases:
                # Two case files may use the same id for different cases.
                name = f"{case.id} ({look.run})" if case.id in judged else case.id
                judged[name] = case._replace(id=name, was_asked=False)
                for side, earlier in zip(merged, stored, strict=True):
                    side.results[name] = self._earlier_result(earlier.results[case.id], name)
        return Sides(merged.baseline.sorted(), merged.winner.sorted()), [judged[name] for name in sorted(judged)]

    def _not_seen_in_train(self, cases: list[JudgedCase]) -> list[JudgedCase]:
        """Returns the cases that neither share a group with a train case nor copy one."""
        cases = [case for case in cases if case.group not in self.train_keys]
        if not cases:
            return []
        train = [self.cases.identity.as_text(case) for case in self.cases.train]
        copies = copies_among([case.as_case() for case in cases], train)
        return [case for case, in_train in zip(cases, copies, strict=True) if not in_train]

    def _earlier_result(self, stored: CaseResult, name: str) -> CaseResult:
        """Returns a case's result from an earlier look, under the id `name`."""
        attempts = [attempt.model_copy(update={"id": name}) for attempt in stored.attempts]
        vetoes = stored.vetoes | self.scoring.objective.vetoes(stored.case, attempts)
        if stored.error:
            # The case's fields are not stored, so assume, to be safe, that every metric's veto applies to it.
            vetoes = {veto: False for veto in self.scoring.vetoes if veto in self.scoring.metric_by_name} | vetoes
        return CaseResult.from_attempts(attempts, vetoes)

    def _measure(
        self, finalist: Finalist, on_train: Paired, holdout: Sides, judged: Sequence[JudgedCase], alpha: float
    ) -> Evidence:
        """Compares the two sides on the held-out cases, at this look's alpha."""
        observation_of = observations([case.as_case() for case in judged], {case.id: case.group for case in judged})

        def group_of(result: CaseResult) -> str:
            return observation_of[result.case.id]

        paired = compare(holdout.baseline, holdout.winner, self.scoring.objective)
        train_error = standard_error(on_train.differences())
        return Evidence(
            gain=paired.bounded_gain(group_of, alpha, is_non_inferiority=bool(self.claim.margin)),
            differences=paired.grouped_differences(group_of),
            cases=len(judged),
            observation_of=observation_of,
            vetoes=count_vetoes(self.scoring.vetoes, holdout.winner, holdout.baseline),
            worse_slices=worse_slices(paired, self.settings.cases.slices, group_of, alpha, self.claim.margin),
            saving=None if self.claim.needs_gain else proven_saving(paired, group_of, alpha),
            train_breaches=finalist.train_breaches,
            train_gain=finalist.train_gain,
            train_luck=winners_curse(train_error, finalist.trials - 1, self.settings.confirm.alpha),
            can_add_cases=self.can_add_cases,
        )

    def _objections(self, finalist_looks: Sequence[Look], baseline_id: str) -> Objections:
        """Returns what earlier looks found against the finalist.

        A broken veto keeps counting until that veto's metric is changed. A `regressed` verdict keeps counting until the
        baseline or the scoring is changed.
        """
        rules = set(self._veto_rules().values())
        standing: dict[str, tuple[str, Breach]] = {}
        regressed_in = None
        for look in finalist_looks:
            is_scored_alike = look.scored_by == scoring_parts(self.fingerprint)
            for breach in look.breaches:
                if is_scored_alike or look.veto_rules.get(breach.veto) in rules:
                    standing.setdefault(breach.veto, (look.run, breach))
            if is_scored_alike and look.baseline_id == baseline_id and look.is_regressed:
                regressed_in = regressed_in or look.run
        return Objections(list(standing.values()), regressed_in)

    def _veto_rules(self) -> dict[str, str]:
        """Returns a hash of each veto's metric, by which a later look recognises the veto even under another name."""
        metrics = self.scoring.metric_by_name
        return {name: digest(metrics[name].identity()) for name in self.scoring.vetoes if name in metrics}

    def _remarks(
        self, on_train: Paired, evidence: Evidence, look_number: int, judged: Sequence[JudgedCase]
    ) -> Iterator[Notice]:
        """Yields what a reader should know beside the verdict's own reason. None of it changes the verdict."""
        if evidence.saving:
            yield _saving_notice(evidence.saving)
        if self.claim.name == "no_worse":
            # Where a change is only no worse, the cases that it fixes are the reason to ship it.
            if fixed := on_train.fixed:
                yield Notice("verdict.fixes", count=len(fixed), cases=some(fixed))
            if broken := on_train.broken:
                yield Notice("verdict.breaks", count=len(broken), cases=some(broken))
        if look_number > 1:
            yield Notice("verdict.later_look", number=look_number, alpha=evidence.gain.alpha)
        if earlier := sum(not case.was_asked for case in judged):
            yield Notice("verdict.earlier_cases", cases=earlier)
        independent = len(set(evidence.observation_of.values()))
        if independent < len(judged):
            yield Notice("verdict.grouped", cases=len(judged), observations=independent)


def judged_case(result: CaseResult, text: str, is_generated: bool, was_asked: bool) -> JudgedCase:
    """Returns what later looks need to know of a case. `text` is all that the agent was shown."""
    first = result.attempts[0]
    hashed = input_hash(Case(first.id, first.input))
    return JudgedCase(first.id, text, first.expected, hashed, result.group, is_generated, was_asked)


def losses_in(holdout: Sides) -> dict[str, float]:
    """Returns the change in score, by id, on each case that the finalist lost."""
    paired = compare(holdout.baseline, holdout.winner, BY_SCORE)
    changes = zip(paired.pairs, paired.differences(), strict=True)
    return {pair.id: change for pair, change in changes if change < 0}


def lasting_breaches(decision: Decision, winner: Evaluation) -> list[Breach]:
    """Returns the held-out breaches that will still count against the finalist in later looks.

    A case with an error counts as a violation of each of its vetoes. A breach that consists only of such cases does
    not last, since a later run may get clean answers to them.
    """

    def is_only_errors(breach: Breach) -> bool:
        was_seen = any(breach.veto in result.violations for result in winner.results.values())
        return not was_seen and len(winner.errors) >= breach.violations

    return [breach for breach in decision.breaches if breach.held_out and not is_only_errors(breach)]


def departed_differences(judged: Sequence[JudgedCase], looks: Sequence[Look]) -> list[float]:
    """Returns the score changes on cases that were in an earlier look with the `judged` ones, but have since left.

    A case leaves by moving to train or being deleted. Removing the cases that a finalist lost would overstate its gain,
    and that of any similar candidate, so those losses still count. A gain counts as 0. There is one value for each
    group.
    """
    present = [case.as_case() for case in judged]
    gone_since: dict[str, list[JudgedCase]] = {}
    for same_case_looks in by_cases(looks):
        earlier = same_case_looks[0].cases
        copies = copies_among([case.as_case() for case in earlier], present)
        # A look that shares no case with this one was of another set altogether.
        gone = [case for case, remaining in zip(earlier, copies, strict=True) if not remaining] if any(copies) else []
        gone_since |= {look.run: gone for look in same_case_looks}

    latest: dict[str, tuple[str, float]] = {}
    for look in looks:
        for case in gone_since[look.run]:
            latest[wording_hash(case.text)] = case.group, look.losses.get(case.id, 0)
    return by_group(latest.values())


def worse_slices(paired: Paired, fields: Sequence[str], group_of: GroupOf, alpha: float, margin: float) -> list[str]:
    """Returns the slices that lose significantly more than `margin`, each with its mean change.

    A slice is the cases that have one value of one of the `fields`. Holm's correction allows for there being several.
    """
    members = defaultdict(list)
    for field in fields:
        for pair in paired.counted.pairs:
            members[f"{field} = {slice_value(pair.before.case, field)}"].append(pair)
    differences = {name: replace(paired, pairs=pairs).grouped_differences(group_of) for name, pairs in members.items()}
    return [f"{name} ({fmean(differences[name]):+.3f})" for name in significant_losses(differences, alpha, margin)]


def proven_saving(paired: Paired, group_of: GroupOf, alpha: float) -> Saving | None:
    """Returns how much less the finalist costs, if a sign-flip test on the paired costs shows that it does.

    Costs are in USD if every reply has a price, and otherwise in tokens.
    """
    known = paired.where(lambda pair: all(map(_has_known_usage, pair)))
    is_priced = all(usage.usd is not None for pair in known.pairs for result in pair for usage in result.usages)
    cost: Measure = _mean_usd if is_priced else _mean_tokens
    if not known.pairs:
        return None
    saved = -fmean(known.differences(cost))
    if saved <= 0 or not is_below_zero(known.grouped_differences(group_of, cost), alpha):
        return None
    return Saving(
        percent=round(100 * saved / fmean(cost(pair.before) for pair in known.pairs), 2),
        usd_per_1000=round(1000 * saved, 10) if is_priced else None,
        tokens_per_1000=None if is_priced else round(1000 * saved),
    )


def _has_known_usage(result: CaseResult) -> bool:
    """Returns whether the case's cost is known. An error or a missing token count must not look like a saving."""
    return not result.error and bool(result.usages) and all(usage.tokens is not None for usage in result.usages)


def _mean_usd(result: CaseResult) -> float:
    return fmean(usage.usd or 0 for usage in result.usages)


def _mean_tokens(result: CaseResult) -> float:
    return fmean(usage.tokens or 0 for usage in result.usages)


def _saving_notice(saving: Saving) -> Notice:
    if saving.usd_per_1000 is None:
        return Notice("verdict.saves_tokens", percent=saving.percent, tokens=saving.tokens_per_1000 or 0)
    usd = f"{saving.usd_per_1000:,.2f}" if saving.usd_per_1000 >= 1 else f"{saving.usd_per_1000:.3g}"
    return Notice("verdict.saves_usd", percent=saving.percent, usd=usd)
