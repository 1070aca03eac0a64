"""The anchor, which stops small losses from adding up.

Each "no worse" tolerates a loss of up to the margin, so a chain of them could lose any amount. The finalist must
therefore also be within the margin of the anchor: an earlier version, whose held-out scores the lock file keeps.

    version   confirmed as   anchor afterwards
    v1                       v1, from the first test with a margin
    v2        no worse       v1
    v3        better         v3
    v4        no worse       v3
    v5        no worse       v4, if it was tested with `--reset-anchor`

Where the anchor has no score for a case, it gets the baseline's score plus what the baseline is known to have lost. So
fresh cases do not erase the losses so far. A version is identified by its `version_key`.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from promptvet.cases.identity import wording_hash
from promptvet.cases.lock import Anchor
from promptvet.evaluation.comparison import GroupOf, Paired, bounded_mean
from promptvet.results import AnchorTest, Gain
from promptvet.stats import by_group
from promptvet.verdict.locks import Locks
from promptvet_metrics import Case
from promptvet_metrics.records import digest, normal

DIGITS = 6


def score_key(case: Case) -> str:
    """Returns the key of a case's score in an anchor. The case's text must be all that the agent is shown."""
    return digest([wording_hash(case.text), normal(case.expected)], 12)


def anchor_for(locks: Locks, baseline: str, scoring: str, keys: Iterable[str]) -> Anchor | None:
    """Returns the anchor for a change to the version `baseline`, if there is one.

    It is the latest anchor that the baseline descends from. Another experiment's anchor counts too, if it has the same
    `scoring` and a case with one of these `keys`, as a copy of this experiment does. A baseline that was edited without
    a verdict descends from none, and gets the experiment's latest anchor that has shipped.
    """
    wanted = set(keys)
    others = [anchor for lock in locks.others for anchor in lock.anchors]
    of_copies = [anchor for anchor in others if anchor.scoring == scoring and not wanted.isdisjoint(anchor.scores)]
    anchors = [anchor for anchor in [*locks.own.anchors, *of_copies] if baseline in anchor.losses]
    anchors = anchors or [anchor for anchor in locks.own.anchors if anchor.has_shipped]
    return max(anchors, key=lambda anchor: anchor.updated, default=None)


def is_outdated(anchor: Anchor, baseline: str, scoring: str) -> bool:
    """Returns whether the anchor's scores cannot be compared with new ones, and the baseline cannot renew them."""
    return anchor.scoring != scoring and anchor.version != baseline


@dataclass(frozen=True)
class Anchoring:
    """One look's use of the anchor. `baseline` and `finalist` are versions, and `scoring` hashes how they were scored.

    `paired` has both sides' results on the `cases`. With `reset`, the baseline takes the place of any anchor. Scores
    that are `relative`, as a pairwise judge's are to the baseline, mean nothing in a later run, so none is kept.
    """

    run: str
    locks: Locks
    baseline: str
    finalist: str
    scoring: str
    paired: Paired
    cases: Sequence[Case]
    reset: bool
    relative: bool

    def test(self, group_of: GroupOf, alpha: float) -> AnchorTest:
        """Compares the finalist with the anchor, unless that is the baseline."""
        anchor = self._anchor
        if anchor.version == self.baseline:
            return AnchorTest(run=anchor.run, reset=self.reset)
        differences = []
        for pair in self.paired.counted.pairs:
            # Where the baseline has an error, the pair has ties, and so only the baseline can be compared with.
            if pair.before.error:
                difference = self.paired.objective.point(pair.after) - self.paired.objective.point(pair.before)
            else:
                difference = self._after[pair.id] - anchor.scores[self._keys[pair.id]]
            differences.append((group_of(pair.after), max(-1, difference)))
        return AnchorTest(run=anchor.run, gain=bounded_mean(by_group(differences), alpha))

    def record_margin_test(self, confirmed_gain: Gain | None) -> None:
        """Records the anchor after a test with a margin. A finalist that was confirmed has its gain over the anchor."""
        anchor = self._anchor
        losses = dict(anchor.losses)
        if confirmed_gain:
            losses.setdefault(self.finalist, round(max(0, -confirmed_gain.mean), DIGITS))
        self._save(anchor.model_copy(update={"losses": losses, "has_shipped": True}), self._stored)

    def record_better(self) -> None:
        """Records the finalist as the anchor of any change to it, now that it is confirmed as better."""
        earlier = [anchor for anchor in self.locks.own.anchors if anchor.version == self.finalist]
        if not any(anchor.scoring == self.scoring for anchor in earlier):
            self._save(self._new(self.finalist, self._by_key(self._after)), None)

    def _save(self, anchor: Anchor, stored: Anchor | None) -> None:
        if self.relative:
            anchor = anchor.model_copy(update={"scores": {}})
        if anchor != stored:
            self.locks.own.add_anchors([anchor.model_copy(update={"updated": time.time()})])

    @cached_property
    def _stored(self) -> Anchor | None:
        return None if self.reset else anchor_for(self.locks, self.baseline, self.scoring, self._keys.values())

    @cached_property
    def _anchor(self) -> Anchor:
        """The anchor, with a score for every case that the baseline answered."""
        before = {pair.id: self.paired.objective.point(pair.before) for pair in self.paired.counted.pairs}
        stored = self._stored
        if not stored or stored.scoring != self.scoring:
            return self._new(self.baseline, self._by_key(before))
        latest_loss = list(stored.losses.values())[-1]
        lost = stored.losses.get(self.baseline, latest_loss)
        estimated = self._by_key({case_id: point + lost for case_id, point in before.items()})
        return stored.model_copy(update={"scores": dict(sorted((estimated | stored.scores).items()))})

    @cached_property
    def _after(self) -> dict[str, float]:
        return {pair.id: round(self.paired.objective.point(pair.after), DIGITS) for pair in self.paired.counted.pairs}

    @cached_property
    def _keys(self) -> dict[str, str]:
        return {case.id: score_key(case) for case in self.cases}

    def _by_key(self, scores: Mapping[str, float]) -> dict[str, float]:
        """Returns scores by `score_key`, without the ties. Copies of a case share a key, and get their mean."""
        by_key = defaultdict(list)
        for pair in self.paired.counted.pairs:
            if not pair.before.error:
                by_key[self._keys[pair.id]].append(scores[pair.id])
        return {key: round(fmean(by_key[key]), DIGITS) for key in sorted(by_key)}

    def _new(self, version: str, scores: dict[str, float]) -> Anchor:
        return Anchor(run=self.run, updated=time.time(), scoring=self.scoring, losses={version: 0}, scores=scores)
