"""The held-out cases that a finalist's prompt has seen. A person who edits it by hand can read them all."""

from collections.abc import Sequence

from promptvet.cases.fields import Simulated
from promptvet.cases.identity import CaseIdentity, bare, copies_among
from promptvet.config.prompts import quoted_in
from promptvet_metrics import Case


def given_away(text: str, baseline: str, cases: Sequence[Case], identity: CaseIdentity) -> set[str]:
    """The ids of those that `text` quotes and the baseline does not, with their near copies and their groups.

    A quotation may differ in case, spaces and punctuation. One that has a line to itself may also be short, or have
    a few letters changed.
    """
    goals = [Case(case.id, case.goal) for case in cases if isinstance(case, Simulated)]
    quoted = set()
    for told in (cases, goals):
        inputs = [Case(case.id, bare(case.text)) for case in told]
        quoted |= quoted_in(text, told, baseline) | quoted_in(bare(text), inputs, bare(baseline))
    lines = [Case("", each) for each in sorted(set(text.splitlines()) - set(baseline.splitlines())) if each.strip()]
    copies = copies_among([Case(case.id, identity.as_text(case).text) for case in cases], lines)
    quoted |= {case.id for case, found in zip(cases, copies, strict=True) if found}
    observations = identity.observations(cases) if quoted else {}
    spoilt = {observations[each] for each in quoted}
    return {name for name, observation in observations.items() if observation in spoilt}
