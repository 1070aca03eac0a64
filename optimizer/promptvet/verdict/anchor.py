"""The anchor, which stops small losses from adding up.

Each "no worse" tolerates a loss of up to the margin, so a chain of them could lose any amount. The finalist must
therefore also be within the margin of the anchor: an earlier version, whose held-out scores the lock file keeps.

    version   confirmed as   anchor afterwards
    v1                       v1, from the first test with a margin
    v2        no worse       v1
    v3        better         v3
    v4        no worse       v3
    v5        no worse       v4, if it was tested with `--reset-anchor`

A case that the anchor never met gets the baseline's score, the first time that it is tested. A version is known by its
`finalist_key`.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from promptvet.cases.identity import wording_hash
from promptvet.cases.lock import Anchor
from promptvet.evaluation.comparison import GroupOf, Paired, bounded_mean
from promptvet.results import AnchorTest
from promptvet.stats import by_group
from promptvet.verdict.locks import Locks
from promptvet_metrics import Case
from promptvet_metrics.records import digest, normal

DIGITS = 6


def score_key(case: Case) -> str:
    """Returns the key of a case's score in an anchor. The case's text must be all that the agent is shown."""
    return digest([wording_hash(case.text), normal(case.expected)], 12)


def anchor_for(locks: Locks, baseline: str, keys: Iterable[str]) -> Anchor | None:
    """Returns the anchor for a change to the version `baseline`, on the cases with these keys, if there is one.

    It is the latest that the baseline descends from, in any lock. If the baseline was edited without a verdict, it is
    the experiment's own latest. A winner that beat this very baseline has not shipped, so it is no anchor yet.
    """
    wanted = set(keys)
    anchors = [anchor for lock in locks.all for anchor in lock.anchors if baseline in anchor.versions]
    anchors = anchors or [anchor for anchor in locks.own.anchors if anchor.beaten != baseline]
    on_these_cases = [anchor for anchor in anchors if not wanted.isdisjoint(anchor.scores)]
    return max(on_these_cases, key=lambda anchor: anchor.updated, default=None)


def is_outdated(anchor: Anchor, baseline: str, scoring: str) -> bool:
    """Returns whether the anchor's scores cannot be compared with new ones, and the baseline cannot renew them."""
    return anchor.scoring != scoring and anchor.versions[0] != baseline


@dataclass(frozen=True)
class Anchoring:
    """One look's use of the anchor. `baseline` and `finalist` are versions, and `scoring` hashes how they were scored.

    `paired` has both sides' results on the `cases`. With `reset`, the baseline takes the place of any anchor.
    """

    run: str
    locks: Locks
    baseline: str
    finalist: str
    scoring: str
    paired: Paired
    cases: Sequence[Case]
    reset: bool

    def test(self, group_of: GroupOf, alpha: float) -> AnchorTest:
        """Compares the finalist with the anchor, unless that is the baseline."""
        anchor = self._anchor
        if anchor.versions[0] == self.baseline:
            return AnchorTest(run=anchor.run, reset=self.reset)
        differences = []
        for pair in self.paired.counted.pairs:
            # As against the baseline, a case on which the baseline has an error is a tie.
            before = self._after[pair.id] if pair.before.error else anchor.scores[self._keys[pair.id]]
            differences.append((group_of(pair.after), self._after[pair.id] - before))
        return AnchorTest(run=anchor.run, gain=bounded_mean(by_group(differences), alpha))

    def keep(self, is_confirmed: bool) -> None:
        """Records the anchor after a test with a margin. A confirmed finalist descends from it."""
        anchor = self._anchor
        if is_confirmed and self.finalist not in anchor.versions:
            anchor = anchor.model_copy(update={"versions": [*anchor.versions, self.finalist]})
        if anchor != self._stored:
            self.locks.own.add_anchors([anchor.model_copy(update={"updated": time.time()})])

    def replace(self) -> None:
        """Records the finalist as the anchor, now that it is confirmed as better."""
        anchor = self._new(self.finalist, self._by_key(self._after))
        anchor.beaten = self.baseline
        is_repeat = any(
            (old.versions[0], old.scores) == (self.finalist, anchor.scores) for old in self.locks.own.anchors
        )
        if not is_repeat:
            self.locks.own.add_anchors([anchor])

    @cached_property
    def _stored(self) -> Anchor | None:
        return None if self.reset else anchor_for(self.locks, self.baseline, self._keys.values())

    @cached_property
    def _anchor(self) -> Anchor:
        """The anchor, with a score for every case that the baseline answered."""
        point = self.paired.objective.point
        scores = self._by_key({pair.id: round(point(pair.before), DIGITS) for pair in self.paired.counted.pairs})
        stored = self._stored
        if not stored or stored.scoring != self.scoring:
            return self._new(self.baseline, scores)
        return stored.model_copy(update={"scores": dict(sorted((scores | stored.scores).items()))})

    @cached_property
    def _after(self) -> dict[str, float]:
        return {pair.id: round(self.paired.objective.point(pair.after), DIGITS) for pair in self.paired.counted.pairs}

    @cached_property
    def _keys(self) -> dict[str, str]:
        return {case.id: score_key(case) for case in self.cases}

    def _by_key(self, scores: Mapping[str, float]) -> dict[str, float]:
        """Returns scores by `score_key`, without the ties. Copies of a case share a key, and get their mean."""
        answered = [pair.id for pair in self.paired.counted.pairs if not pair.before.error]
        keyed = sorted((self._keys[case_id], scores[case_id]) for case_id in answered)
        means = [draw.difference for draw in by_group(keyed, DIGITS)]
        return dict(zip(dict(keyed), means, strict=True))

    def _new(self, version: str, scores: dict[str, float]) -> Anchor:
        return Anchor(run=self.run, updated=time.time(), scoring=self.scoring, versions=[version], scores=scores)
