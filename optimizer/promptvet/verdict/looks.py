"""Counts how often held-out cases have been used, to correct for repeated testing.

A look is one significance test of a finalist, the candidate that was picked on train. Someone who keeps testing new
finalists on the same cases will get a false `confirmed` in the end, so each look gets half the alpha of the one before:
0.05, 0.025, 0.0125 and so on. The count goes up both for the cases and for the finalist, and the higher one holds.

Renaming an experiment must not reset the count. So it is the highest that any record has: the locks that `locks.py`
gathers, or the journal, which is the database of past runs.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from statistics import median_low
from typing import Any, NamedTuple, Protocol

from pydantic import SkipValidation

from promptvet.cases.identity import CaseIdentity, copies_among, input_hash, wording_hash
from promptvet.cases.lock import LockedLook, LookFindings, StandingVeto
from promptvet.config.prompts import Candidate, texts_of
from promptvet.config.settings import Settings
from promptvet.records import CaseResult, Evaluation, Record
from promptvet.verdict.decision import Breach
from promptvet.verdict.locks import Locks
from promptvet_metrics import Case
from promptvet_metrics.records import as_text, digest

# The parts of an experiment's fingerprint that give a score its meaning.
SCORING_PARTS = ("metrics", "judge", "pass_threshold", "objective", "simulated_user", "embedder")
# How many of a look's cases the lock lists, to recognise their set by.
SAMPLED_CASES = 16


class Sides(NamedTuple):
    """The baseline's and the finalist's results on the same cases. Results call the finalist the `winner`."""

    baseline: Evaluation
    winner: Evaluation


class JudgedCase(NamedTuple):
    """What the journal keeps of a case that a look judged, so that later looks can recognise it."""

    id: str
    text: str
    """All that the agent was shown, as one text."""
    expected: Any
    input_hash: str
    group: str
    is_generated: bool
    """Whether a model wrote the case."""
    was_asked: bool
    """Whether this look ran the case. If not, its results came from an earlier look at the same finalist."""

    def as_case(self) -> Case:
        """Returns the case in the form that `copies_among` compares."""
        return Case(self.id, self.text, self.expected)


class Look(Record, frozen=True):
    """What the journal remembers of one look, beside both sides' results."""

    run: str
    number: int
    is_of_split: bool
    """Whether its cases were an experiment's held-out split, and not a file given to `confirm`."""
    baseline_id: str
    finalist_id: str
    finalist_key: str
    """A hash from `finalist_key`. Unlike the id, it stays the same when the model's alias is renamed."""
    version: str = ""
    """The finalist's `version_key`. A look from an earlier release has none."""
    evidence_hash: str
    """A hash of both sides' replies, from `evidence_hash`. Another look with the same hash is an exact repeat."""
    scored_by: dict[str, str]
    """The hashes of the scoring settings, from `scoring_parts`."""
    template: str
    """A hash of the experiment's `template`, or "" in a look that is `only_counted`."""
    cases: SkipValidation[Sequence[JudgedCase]]
    cases_hash: str
    """A hash of `cases`. Work that depends only on the cases is done once for all the looks with the same hash."""
    losses: dict[str, float]
    """The change in the objective, by id, on each case that the finalist lost."""
    veto_rules: dict[str, str]
    """A hash of each veto's metric."""
    breaches: list[Breach]
    """The vetoes that the finalist was seen to break on held-out cases."""
    is_regressed: bool
    """Whether the held-out cases proved a loss."""
    is_stale: bool = False
    """Whether a repeat must not reuse its replies: the sides were asked far apart, or an outage left gaps."""

    def only_counted(self) -> "Look":
        """Returns a copy that still counts, with its findings, but whose results and replies no later look may use."""
        return self.model_copy(update={"template": ""})

    def as_locked(self) -> LockedLook:
        """Returns the look as a lock file keeps it, without a date."""
        not_lost = [case for case in self.cases if case.id not in self.losses] if self.losses else []
        findings = LookFindings(
            baseline_id=self.baseline_id,
            finalist_id=self.finalist_id,
            version=self.version,
            scoring=digest(self.scored_by),
            regressed=self.is_regressed,
            vetoes=[
                StandingVeto(
                    veto=breach.veto,
                    rule=self.veto_rules.get(breach.veto),
                    violations=breach.violations,
                    baseline_violations=breach.baseline_violations,
                    description=breach.description,
                )
                for breach in self.breaches
            ],
            losses={wording_hash(case.text): self.losses[case.id] for case in self.cases if case.id in self.losses},
            others=sorted(wording_hash(case.text) for case in not_lost)[:SAMPLED_CASES],
        )
        return LockedLook(
            run=self.run,
            date="",
            number=self.number,
            evidence=self.evidence_hash,
            finalist=self.finalist_key,
            findings=findings if findings.regressed or findings.vetoes or findings.losses else None,
        )


class PastRuns(Protocol):
    """What the verdict needs to know of earlier runs. The journal provides it."""

    def looks(self) -> list[Look]:
        """Returns every look, oldest first."""
        ...

    def holdout_results(self, run: str) -> Sides:
        """Returns both sides' results in a run's look."""
        ...

    def train_cases(self) -> list[Case]:
        """Returns the cases that any search or `vet` has had in train."""
        ...

    def train_keys(self) -> set[str]:
        """Returns the content and group hashes (`CaseIdentity.keys`) of all the `train_cases`."""
        ...

    def evaluated_in_train(self, only_in_python: bool = False) -> list[CaseResult]:
        """Returns a result for each case that an `eval`, or one of an `Experiment`, has scored in train."""
        ...

    def experiments(self, kinds: Collection[str] = ()) -> list[str]:
        """Returns the paths of the experiments that have a run, of any kind or of one of these."""
        ...


def alpha_at(look: int, alpha: float) -> float:
    """Returns the alpha of the nth look. The alphas add up to less than twice `alpha`, however many looks are taken.

    >>> [alpha_at(look, 0.05) for look in (1, 2, 3)]
    [0.05, 0.025, 0.0125]
    """
    return alpha / 2.0 ** (look - 1)


def scoring_parts(fingerprint: Mapping[str, str]) -> dict[str, str]:
    """Returns the hashes in an experiment's fingerprint that must match for two runs' scores to be comparable."""
    return {part: fingerprint[part] for part in SCORING_PARTS if part in fingerprint}


def finalist_key(finalist: Candidate, model_name: str | None, fingerprint: Mapping[str, str]) -> str:
    """Returns a hash of what would be shipped, whatever the experiment and the model's alias are called."""
    return digest([finalist.prompts, model_name, finalist.params, fingerprint["agent"], *finalist.extras])


def version_key(candidate: Candidate, settings: Settings) -> str:
    """Returns a hash of a version that, unlike `finalist_key`, ignores spacing and where the agent's code is."""
    texts = {part: ["".join(text.split()) for text in texts_of(content)] for part, content in candidate.prompts.items()}
    model_name = settings.model_name(candidate.model)
    return digest([texts, model_name, candidate.params, settings.agent.version, *candidate.extras])


def evidence_hash(sides: Sides, fingerprint: Mapping[str, str]) -> str:
    """Returns a hash of who was compared, how they were scored, and all that they answered."""
    answers = [[[attempt.id, attempt.output, attempt.score] for attempt in side.attempts] for side in sides]
    return digest([sides.baseline.candidate.id, sides.winner.candidate.id, scoring_parts(fingerprint), answers])


def pair_scope(baseline_id: str, finalist_id: str, repeat: int | None = None) -> str:
    """Returns the cache namespace for the held-out replies of one baseline and finalist. No other pair shares it.

    Nor does a look with a `repeat` of its own, which is no exact repeat, and so must ask afresh.
    """
    pair = [baseline_id, finalist_id]
    return f"pair {digest([*pair, repeat] if repeat else pair)}"


def repeated_runs(
    looks: Sequence[Look], pair: tuple[str, str], fingerprint: Mapping[str, str], texts: Sequence[Case]
) -> list[str]:
    """Returns the runs, latest first, of which a new look is an exact repeat, so that it may reuse their replies.

    They tested the same `pair` of baseline and finalist, by id, on the cases with these `texts`, and scored them alike.
    """
    conditions = pair, scoring_parts(fingerprint), fingerprint["template"]
    wanted = {(case.id, case.text, as_text(case.expected)) for case in texts}
    runs = []
    for look in reversed(looks):
        if ((look.baseline_id, look.finalist_id), look.scored_by, look.template) != conditions:
            continue
        if {(case.id, case.text, as_text(case.expected)) for case in look.cases if case.was_asked} == wanted:
            if look.is_stale:
                break
            runs.append(look.run)
    return runs


def by_cases(looks: Sequence[Look]) -> list[list[Look]]:
    """Groups the looks that judged the very same cases."""
    groups = defaultdict(list)
    for look in looks:
        groups[look.cases_hash].append(look)
    return list(groups.values())


@dataclass(frozen=True)
class LookCounter:
    """Counts the looks that some held-out `cases` have had, in the locks and in the journal's `past` looks."""

    cases: Sequence[Case]
    identity: CaseIdentity
    locks: Locks
    past: Sequence[Look]

    @property
    def next_number(self) -> int:
        """The number of the next look at these cases: one more than the median case has had.

        So once at least half of the cases are new, it is 1 again.
        """
        return 1 + median_low(self._counts or [0])

    @property
    def new_cases_needed(self) -> int:
        """How many new cases must be added to make the next look the first. With 30 used and 10 unused, it is 20."""
        used = sum(count > 0 for count in self._counts)
        unused = len(self.cases) - used
        return max(0, used - unused)

    def number_of(self, finalist_key: str, evidence: str) -> int:
        """Returns the number of a look at a finalist: the higher of the cases' next look and the finalist's.

        An exact repeat, which has the same `evidence` hash, reveals nothing new, so it keeps its earlier number.
        """
        if repeated := [number for number, hashed, _ in self._earlier if hashed == evidence]:
            return max(repeated)
        at_finalist = max((number for number, _, finalist in self._earlier if finalist == finalist_key), default=0)
        return max(self.next_number, at_finalist + 1)

    def add(self, look: LockedLook) -> None:
        """Records a look in the experiment's own lock. An exact repeat is not counted, but keeps what it found."""
        lock = self.locks.own
        self._fill_in_findings()
        if not any(hashed == look.evidence for _, hashed, _ in self._earlier):
            wordings = map(self.identity.wording, self.cases)
            counts = {wording: count + 1 for wording, count in zip(wordings, self._counts, strict=True)}
            lock.looked_at = dict(sorted((lock.looked_at | counts).items()))
        elif not look.findings:
            return
        first = next((old for old in lock.looks if old.evidence == look.evidence), None)
        if first:
            first.finalist = look.finalist
            first.findings = look.findings
        else:
            lock.looks.append(look.model_copy(update={"date": date.today().isoformat()}))

    def _fill_in_findings(self) -> None:
        """Copies into the lock the vetoes and losses that an earlier release kept only in the journal."""
        harmful = {look.run: look for look in self.past if look.breaches or look.is_regressed}
        for locked in self.locks.own.looks:
            if locked.run in harmful and not locked.findings:
                locked.finalist = harmful[locked.run].finalist_key
                locked.findings = harmful[locked.run].as_locked().findings

    @cached_property
    def _counts(self) -> list[int]:
        """How many looks each case, or a near copy of it, has had."""
        in_journal = self._counts_in_journal()
        return [max(count, self._count_in_locks(case)) for case, count in zip(self.cases, in_journal, strict=True)]

    def _counts_in_journal(self) -> list[int]:
        """Returns, for each case, how many different looks in the journal ran it or a near copy of it."""
        past_cases = _looks_by_case(self.past)
        texts = [self.identity.as_text(case) for case in self.cases]
        counts = []
        for copies in copies_among(texts, [case for case, _ in past_cases]):
            looks = {look for index in copies for look in past_cases[index][1]}
            counts.append(len(looks))
        return counts

    def _count_in_locks(self, case: Case) -> int:
        """Returns the most looks that any lock file records for a case."""
        # Lock entries from format 1 are keyed by the input hash. Before the prompt had a slot, the input was all.
        keys = self.identity.wording(case), input_hash(case), wording_hash(case.hashed_text)
        return max(lock.looked_at.get(key, 0) for lock in self.locks.all for key in keys)

    @cached_property
    def _earlier(self) -> list[tuple[int, str, str | None]]:
        """The number, evidence hash and finalist key of each look in the locks and in the journal."""
        locked = [look for lock in self.locks.all for look in lock.looks]
        numbers = {look.run: look.number for look in locked}
        # If both have a run's look, the higher number counts.
        return [(look.number, look.evidence, look.finalist) for look in locked] + [
            (max(look.number, numbers.get(look.run, 1)), look.evidence_hash, look.finalist_key) for look in self.past
        ]


def _looks_by_case(looks: Sequence[Look]) -> list[tuple[Case, set[str]]]:
    """Returns each distinct case that these looks ran, with the set of their evidence hashes.

    Exact repeats have the same hash, so they count once.
    """
    by_text: dict[tuple[str, str], tuple[Case, set[str]]] = {}
    for same_case_looks in by_cases(looks):
        hashes = {look.evidence_hash for look in same_case_looks}
        for case in same_case_looks[0].cases:
            if case.was_asked:
                _, seen_by = by_text.setdefault((case.text, str(case.expected)), (case.as_case(), set()))
                seen_by |= hashes
    return list(by_text.values())
