"""`compare`: two runs side by side."""

from collections.abc import Iterator, Sequence

from promptvet.errors import InputError
from promptvet.gate.pairing import Pairing
from promptvet.gate.versions import ALPHA, best_of, pair_runs, version_of
from promptvet.journal.lookup import finished_result
from promptvet.journal.records import Run
from promptvet.journal.store import open_journal
from promptvet.prompts.content import diff
from promptvet.results import changed_settings
from promptvet.results.attempts import worst_by_id
from promptvet.results.history import Comparison, Flip, Move
from promptvet.results.reasons import english


def compare(before: str, after: str) -> Comparison:
    """A search stands for its winner. This is no verdict: it counts no look at the held-out cases."""
    with open_journal(create=False) as journal:
        old, new = journal.run(before), journal.run(after)
        for run in (old, new):
            finished_result(journal, run)
    pairing = pair_runs(old, new)
    if not (gain := pairing.gain(ALPHA)):
        raise InputError(f"Runs {before} and {after} share no scored case. Run `eval` on the same cases for both.")
    earlier, later, drops = worst_by_id(old.final_cases()), worst_by_id(new.final_cases()), pairing.drops(ALPHA)

    def flips(ids: Sequence[str]) -> list[Flip]:
        pairs = [(earlier[each], later[each]) for each in ids]
        return [Flip(id=b.id, input=b.input, before=a.output, after=b.output, reason=a.why or b.why) for a, b in pairs]

    return Comparison(
        before=version_of(old, None),
        after=version_of(new, old),
        cases=len(pairing.pairs),
        gain=gain,
        changes={k: Move(before=v.before, after=v.after, regressed=k in drops) for k, v in pairing.changes.items()},
        fixed=flips(pairing.fixed),
        broken=flips(pairing.broken),
        diff=diff(best_of(old).prompts, best_of(new).prompts),
        settings=changed_settings(best_of(old), best_of(new)),
        warnings=list(_doubts(old, new, pairing)),
    )


def _doubts(old: Run, new: Run, pairing: Pairing) -> Iterator[str]:
    if old.scored_by != new.scored_by:
        yield english("warning.other_metrics")
    for run in (old, new):
        tuned = {each.id for each in run.findings.train.get("winner", [])} if run.findings else set()
        if count := len(tuned & pairing.pairs.keys()):
            yield english("warning.tuned_on", run=run.id, count=count)
