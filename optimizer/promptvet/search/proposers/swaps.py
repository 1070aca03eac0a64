"""Failed cases replace the examples whose label the model gives too often.

Most of a small model's errors are one label given too often. On intent tasks, this swap gained several points.
Replacing examples of the failed case's own label gained nothing, and nor did moving the missed labels to the end.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from promptvet.analysis.confusion import shortfall_by_label
from promptvet.search.proposers.context import Context
from promptvet.search.recipe import Example

# The fewest and the most examples that one swap replaces.
SWAPS = (1, 4)
# How many failures of its label an example is expected to cure, as a share of all failures.
CURED_SHARE = 1 / 7


def swap(context: Context, shown: Sequence[Example], pool: Mapping[str, Example], most: int) -> list[Example] | None:
    """New examples go first or last, which help about equally. A label's only example is removed last."""
    random, labels = context.random, context.task.labels
    failures = [each for each in context.failures() if each.case.id not in context.parent.example_ids]
    failed = [pool[each.case.id] for each in random.sample(failures, len(failures)) if each.case.id in pool]
    if not failed:
        return None
    need = shortfall_by_label(failures, [(each.answer, labels[each.case.id]) for each in shown], labels)
    step = CURED_SHARE * len(failures)
    kept, new = list(shown), list[Example]()
    for _ in range(min(random.randint(*SWAPS), len(failed), most)):
        added = max(failed, key=lambda each: need[labels[each.case.id]])
        failed.remove(added)
        new.append(added)
        need[labels[added.case.id]] -= step
        if len(kept) + len(new) > most:
            counts = Counter(labels[each.case.id] for each in kept + new)
            # A label's last example sways the model most, so it goes first. Without labels, any may be at fault.
            order = kept[::-1] if len(counts) > 1 else random.sample(kept, len(kept))
            removed = min(order, key=lambda each: (counts[label := labels[each.case.id]] == 1, need[label]))
            kept.remove(removed)
            need[labels[removed.case.id]] += step
    return random.choice([kept + new, new + kept])
