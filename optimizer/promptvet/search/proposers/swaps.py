"""Failed cases replace the examples whose label the model gives too often."""

from collections import Counter
from collections.abc import Mapping, Sequence

from promptvet.analysis.confusion import shortfall_by_label
from promptvet.search.proposers.context import Context
from promptvet.search.recipe import Example

SWAPS = (1, 4)
# How many failures of its label an example is expected to cure, as a share of all failures.
CURED_SHARE = 1 / 7


def swap(context: Context, shown: Sequence[Example], pool: Mapping[str, Example], most: int) -> list[Example] | None:
    """The new ones go first or last, where they count most. A label's only example is the last to leave."""
    random, labels = context.random, context.task.labels
    failures = [each for each in context.failures() if each.case.id not in context.parent.example_ids]
    failed = [pool[each.case.id] for each in random.sample(failures, len(failures)) if each.case.id in pool]
    if not failed:
        return None
    need = shortfall_by_label(failures, [(each.answer, labels[each.case.id]) for each in shown], labels)
    step = CURED_SHARE * len(failures)
    kept, new = list(shown), list[Example]()
    for _ in range(min(random.randint(*SWAPS), len(failed), most)):
        entrant = max(failed, key=lambda each: need[labels[each.case.id]])
        failed.remove(entrant)
        new.append(entrant)
        need[labels[entrant.case.id]] -= step
        if len(kept) + len(new) > most:
            counts = Counter(labels[each.case.id] for each in kept + new)
            # Of one label's examples the latest sways the model most. Without labels, any may be at fault.
            order = kept[::-1] if len(counts) > 1 else random.sample(kept, len(kept))
            leaver = min(order, key=lambda each: (counts[label := labels[each.case.id]] == 1, need[label]))
            kept.remove(leaver)
            need[labels[leaver.case.id]] += step
    return random.choice([kept + new, new + kept])
