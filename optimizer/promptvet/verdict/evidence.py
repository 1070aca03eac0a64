"""Turns a finalist's results on held-out cases into a verdict: counts the look, gathers the evidence, and decides.

The finalist is the candidate that was picked on the train cases, and a look is one significance test of it on held-out
cases. The pipeline runs the finalist and the baseline (the two "sides") on those cases, and passes the results to
`HoldoutTest.judge`. A veto is a metric that acts as a hard rule, and a breach is a broken veto.

Earlier looks at the same finalist are included, so trying again cannot erase a bad result. For example, if `optimize`
tested a finalist on 40 cases and `confirm` brings 60 fresh ones, the verdict rests on all 100, at half the alpha.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, harmonic_mean

from promptvet.cases.fields import is_generated, slice_value
from promptvet.cases.identity import copies_among, input_hash, observations
from promptvet.cases.split import CaseSet
from promptvet.config.prompts import Candidate, Content
from promptvet.config.settings import Settings
from promptvet.errors import some
from promptvet.evaluation.comparison import GroupOf, Measure, Paired, VetoCount, compare, count_vetoes, in_attempts
from promptvet.evaluation.scoring import Scoring
from promptvet.notices import Notice
from promptvet.records import CaseResult, Evaluation
from promptvet.results import AnchorTest, Gain, Saving
from promptvet.stats import by_group, is_below_zero, mean_over_cases, significant_losses, standard_error, winners_curse
from promptvet.verdict.anchor import Anchoring
from promptvet.verdict.decision import (
    Breach,
    Claim,
    Decision,
    Evidence,
    Objections,
    decide,
    held_out_loss,
    next_look_power,
)
from promptvet.verdict.findings import (
    departed_losses,
    lasting_breaches,
    looks_at,
    losses_in,
    objections,
    with_losses_on,
)
from promptvet.verdict.locks import Locks, update_locks
from promptvet.verdict.looks import (
    JudgedCase,
    Look,
    LookCounter,
    PastRuns,
    Sides,
    alpha_at,
    evidence_hash,
    finalist_key,
    scoring_parts,
    version_key,
)
from promptvet.verdict.power import Power, measured_noise
from promptvet.verdict.shown import add_shown
from promptvet_metrics import Case
from promptvet_metrics.records import digest

FindDoubts = Callable[[Sides], Sequence[Notice]]
"""Returns what casts doubt on both sides' results on all the cases that a look judges."""


@dataclass(frozen=True)
class Finalist:
    """The one candidate that goes on to the held-out cases, with what the train cases showed of it."""

    train: Sides
    train_gain: float
    """The gain over the baseline on train, without the cases that the finalist's prompt quotes."""
    train_breaches: list[Breach]
    trials: int
    """How many candidates were compared to pick the finalist, the baseline included."""
    train_losses: Sequence[Notice] = ()
    """Why the train cases refute the claim, if they do."""
    on_shown: Sides | None = None
    """The results on the sealed cases that have been shown, which unlike others are not among those on train."""


@dataclass(frozen=True)
class _Pooled:
    """Both sides' results on the `judged` cases, from this run and from earlier looks at the same finalist."""

    holdout: Sides
    judged: list[JudgedCase]
    past_looks: list[Look]
    doubts: Sequence[Notice]


@dataclass(frozen=True)
class Judgement:
    """The outcome of a look. `holdout` has the results on every case that was judged, in this look or earlier ones."""

    decision: Decision
    gain: Gain
    saving: Saving | None
    anchor: AnchorTest | None
    holdout: Sides
    look: Look
    power: Power


@dataclass(frozen=True)
class HoldoutTest:
    """One run's significance test of a claim, such as "the finalist is better".

    `train_keys` are hashes of the train cases' contents and groups, as they were when the finalist was picked.
    `fingerprint` has a hash of each part of the experiment. `is_of_split` is False when the cases come from a file
    given to `confirm`. `can_add_cases` is False when the baseline is saved scores, which cannot answer new cases.
    `shown` are the held-out cases that have been shown, and `prompts` is the experiment's own prompt.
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
    prompts: Mapping[str, Content]
    shown: Sequence[Case] = ()
    is_sealed: bool = False
    resets_anchor: bool = False
    replaces_anchor: bool = True
    """Whether a finalist that is confirmed as better becomes the anchor. It does not for `vet --without`."""

    def judge(self, finalist: Finalist, asked: Sides, find_doubts: FindDoubts = lambda sides: ()) -> Judgement:
        """Records a look in the lock file, and returns its verdict. `asked` are the results that this run just got."""
        past_looks = self.past.looks()
        key = self._finalist_key(asked.winner.candidate)
        holdout, judged = self._with_earlier_cases(asked, [look for look in past_looks if look.finalist_key == key])
        pooled = _Pooled(holdout, judged, past_looks, find_doubts(holdout))
        return update_locks(self.lock_path, lambda locks: self._take_look(finalist, asked, pooled, locks))

    def _take_look(self, finalist: Finalist, asked: Sides, pooled: _Pooled, locks: Locks) -> Judgement:
        """Returns the verdict at the alpha that the `locks` allow, and adds what it finds to the experiment's own."""
        holdout, judged = pooled.holdout, pooled.judged
        baseline, winner = asked.baseline.candidate, asked.winner.candidate
        key = self._finalist_key(winner)
        hashed = evidence_hash(holdout, self.fingerprint)
        counter = LookCounter(asked.winner.cases, self.cases.identity, locks, pooled.past_looks)
        number = counter.number_of(key, hashed)

        paired = compare(holdout.baseline, holdout.winner, self.scoring.objective)
        on_train = compare(*finalist.train, self.scoring.objective)
        anchoring = Anchoring(
            run=self.run,
            locks=locks,
            baseline=version_key(baseline, self.settings),
            finalist=version_key(winner, self.settings),
            scoring=digest(scoring_parts(self.fingerprint)),
            paired=paired,
            cases=[case.as_case() for case in judged],
            reset=self.resets_anchor,
            relative=self.scoring.is_against_baseline,
        )
        alpha = alpha_at(number, self.settings.confirm.alpha)
        evidence = self._measure(finalist, on_train, pooled, anchoring, alpha)
        evidence = self._with_history(evidence, finalist, pooled, locks)
        decision = decide(evidence, self.claim).because(*self._remarks(on_train, evidence, number, judged))

        # The user did not choose to see a case that breaks a veto, so a loss on it is not held against later finalists.
        violators = {case.id: case for case in judged if decision.shows(holdout.winner.results[case.id])}
        if self.is_sealed:
            violators = {}
        was_far_apart = any(doubt.kind == "verdict.far_apart" for doubt in pooled.doubts)
        look = Look(
            run=self.run,
            number=number,
            is_of_split=self.is_of_split,
            baseline_id=baseline.id,
            finalist_id=winner.id,
            finalist_key=key,
            version=anchoring.finalist,
            evidence_hash=hashed,
            scored_by=scoring_parts(self.fingerprint),
            template=self.fingerprint["template"],
            cases=judged,
            cases_hash=digest(judged),
            losses=losses_in(paired.where(lambda pair: pair.id not in violators)),
            veto_rules=self._veto_rules(),
            breaches=lasting_breaches(decision, holdout.winner),
            is_regressed=held_out_loss(evidence, self.claim) is not None,
            is_stale=was_far_apart or any(side.lost_attempts for side in asked),
        )
        counter.add(look.as_locked())
        add_shown(locks.own, violators.values(), self.prompts)
        if evidence.anchor:
            gain_over_anchor = evidence.anchor.gain or evidence.gain
            anchoring.record_margin_test(gain_over_anchor if decision.verdict == "confirmed" else None)
        elif decision.verdict == "confirmed" and self.replaces_anchor:
            anchoring.record_better()
        power = replace(
            next_look_power(evidence, self.claim),
            repeat=self.settings.confirm_repeat,
            # Cases from earlier looks may have had another number of attempts.
            seen_repeat=harmonic_mean([len(result.attempts) for result in holdout.winner.results.values()]),
            noise=measured_noise(paired),
        )
        return Judgement(decision, evidence.gain, evidence.saving, evidence.anchor, holdout, look, power)

    def _count_vetoes(self, sides: Sides) -> list[VetoCount]:
        """Counts violations as `run.repeat` attempts would find them, so that `confirm.repeat` moves no allowance."""
        attempts, objective = self.settings.run.repeat, self.scoring.objective
        counts = count_vetoes(self.scoring.vetoes, sides.winner, sides.baseline)
        if all(len(result.attempts) <= attempts for result in sides.winner.results.values()):
            return counts
        return [count if count.rule is True else in_attempts(count, *sides, objective, attempts) for count in counts]

    def _finalist_key(self, candidate: Candidate) -> str:
        return finalist_key(candidate, self.settings.model_name(candidate.model), self.fingerprint)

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
            # A new column can change a case's group, though it is still the same case.
            extra_cases = [case for case in extra_cases if case.id not in judged or judged[case.id].text != case.text]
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
        train = [self.cases.identity.as_text(case) for case in [*self.cases.train, *self.shown]]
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
        self, finalist: Finalist, on_train: Paired, pooled: _Pooled, anchoring: Anchoring, alpha: float
    ) -> Evidence:
        """Compares the finalist with the baseline and the anchor on the held-out cases, at this look's alpha."""
        observation_of = observations(anchoring.cases, {case.id: case.group for case in pooled.judged})

        def group_of(result: CaseResult) -> str:
            return observation_of[result.case.id]

        paired = anchoring.paired
        train_error = standard_error(on_train.differences())
        return Evidence(
            gain=paired.bounded_gain(group_of, alpha),
            draws=paired.draws(group_of),
            cases=len(pooled.judged),
            observation_of=observation_of,
            vetoes=self._count_vetoes(pooled.holdout),
            worse_slices=worse_slices(paired, self.settings.cases.slices, group_of, alpha, self.claim.margin),
            saving=None if self.claim.needs_gain else proven_saving(paired, group_of, alpha),
            anchor=None if self.claim.needs_gain else anchoring.test(group_of, alpha),
            doubts=pooled.doubts,
            train_breaches=finalist.train_breaches,
            train_losses=finalist.train_losses,
            train_gain=finalist.train_gain,
            train_luck=winners_curse(train_error, finalist.trials - 1, self.settings.confirm.alpha),
            can_add_cases=self.can_add_cases,
        )

    def _with_history(self, evidence: Evidence, finalist: Finalist, pooled: _Pooled, locks: Locks) -> Evidence:
        """Adds what earlier looks found, and the finalist's losses and violations on the cases that have been shown."""
        baseline, winner = finalist.on_shown or finalist.train
        wordings = {case.id: self.cases.identity.wording(case) for case in self.shown if case.id in winner.results}
        shown = Sides(baseline.on(wordings), winner.on(wordings))
        departed = departed_losses(pooled.judged, pooled.past_looks, locks, baseline.candidate.id)
        losses = with_losses_on(departed, compare(*shown, self.scoring.objective), wordings)
        with_shown = Sides(*map(_together, pooled.holdout, shown))
        return replace(
            evidence,
            objections=self._objections(finalist, pooled.past_looks, locks),
            departed=by_group(losses.values()),
            vetoes_with_shown=self._count_vetoes(with_shown),
        )

    def _objections(self, finalist: Finalist, past_looks: Sequence[Look], locks: Locks) -> Objections:
        baseline, winner = (side.candidate for side in finalist.train)
        key, version = self._finalist_key(winner), version_key(winner, self.settings)
        looks = [look.as_locked() for look in past_looks if look.finalist_key == key or look.version == version]
        looks += looks_at(key, version, (look for lock in locks.all for look in lock.looks))
        return objections(looks, baseline.id, digest(scoring_parts(self.fingerprint)), self._veto_rules().values())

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
        if anchor := evidence.anchor:
            if anchor.reset:
                yield Notice("verdict.anchor_reset")
            elif anchor.gain and anchor.gain.low > self.claim.bar:
                yield Notice("verdict.within_anchor", run=anchor.run, mean=anchor.gain.mean, low=anchor.gain.low)
        if look_number > 1:
            yield Notice("verdict.later_look", number=look_number, alpha=evidence.gain.alpha)
        if earlier := sum(not case.was_asked for case in judged):
            yield Notice("verdict.earlier_cases", cases=earlier)
        independent = len(set(evidence.observation_of.values()))
        if independent < len(judged):
            yield Notice("verdict.grouped", cases=len(judged), observations=independent)


def _together(held_out: Evaluation, shown: Evaluation) -> Evaluation:
    """Returns one side's results on both sets of cases. The fresh cases of a `confirm` may reuse the others' ids."""
    renamed = {f"{case_id} (shown)": result for case_id, result in shown.results.items()}
    return Evaluation(held_out.candidate, held_out.results | renamed)


def judged_case(result: CaseResult, text: str, is_generated: bool, was_asked: bool) -> JudgedCase:
    """Returns what later looks need to know of a case. `text` is all that the agent was shown."""
    first = result.attempts[0]
    hashed = input_hash(Case(first.id, first.input))
    return JudgedCase(first.id, text, first.expected, hashed, result.group, is_generated, was_asked)


def worse_slices(paired: Paired, fields: Sequence[str], group_of: GroupOf, alpha: float, margin: float) -> list[str]:
    """Returns the slices that lose significantly more than `margin`, each with its mean change.

    A slice is the cases that have one value of one of the `fields`. Holm's correction allows for there being several.
    """
    members = defaultdict(list)
    for field in fields:
        for pair in paired.counted.pairs:
            members[f"{field} = {slice_value(pair.before.case, field)}"].append(pair)
    draws = {name: replace(paired, pairs=pairs).draws(group_of) for name, pairs in members.items()}
    return [f"{name} ({mean_over_cases(draws[name]):+.3f})" for name in significant_losses(draws, alpha, margin)]


def proven_saving(paired: Paired, group_of: GroupOf, alpha: float) -> Saving | None:
    """Returns how much less the finalist costs, if a sign-flip test on the paired costs shows that it does.

    Costs are in USD, on the cases in which every reply has a price. If there is no such case, they are in tokens.
    """
    known = paired.where(lambda pair: all(map(_has_known_usage, pair)))
    priced = known.where(lambda pair: all(usage.usd is not None for result in pair for usage in result.usages))
    is_priced = bool(priced.pairs)
    known = priced if is_priced else known
    cost: Measure = _mean_usd if is_priced else _mean_tokens
    if not known.pairs:
        return None
    saved = -fmean(known.differences(cost))
    if saved <= 0 or not is_below_zero(known.draws(group_of, cost), alpha):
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
