"""The sets by which related cases are merged."""

from random import Random

import pytest
from scipy.cluster.hierarchy import DisjointSet

from promptvet.cases.disjoint_sets import DisjointSets


@pytest.mark.parametrize("seed", range(10))
def test_the_sets_are_scipys_in_the_order_of_their_items(seed):
    rng = Random(seed)
    items = rng.sample(range(100), 40)
    ours, theirs = DisjointSets(items), DisjointSet(items)
    for _ in range(30):
        one, other = rng.choices(items, k=2)
        assert ours.connected(one, other) == theirs.connected(one, other)
        ours.merge(one, other)
        theirs.merge(one, other)
        assert ours.subset(one) == theirs.subset(one)
    expected = [sorted(members, key=items.index) for members in theirs.subsets()]
    assert ours.sets() == sorted(expected, key=lambda members: items.index(members[0]))
