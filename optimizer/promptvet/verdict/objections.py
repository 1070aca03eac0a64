"""What an earlier look found against a finalist. It stands, whatever other cases show."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from promptvet.evaluation.scoring import Scoring
from promptvet.hashing import digest
from promptvet.runs.journal.records import Run
from promptvet.verdict.past import PastLook, past_looks
from promptvet.verdict.records import Breach


@dataclass(frozen=True)
class Objections:
    """`breaches` are broken vetoes, each with the run that saw it. `regressed_in` is a run that proved a loss."""

    breaches: list[tuple[str, Breach]] = field(default_factory=list)
    regressed_in: str | None = None


def veto_hashes(scoring: Scoring) -> dict[str, str]:
    return {name: digest(scoring.names[name].identity()) for name in scoring.vetoes if name in scoring.names}


def standing_objections(looks: Sequence[PastLook], run: Run, baseline_id: str, scoring: Scoring) -> Objections:
    """From `looks` at this finalist. An objection lapses only when the rule that raised it is changed."""
    rules, breaches, regressed_in = set(veto_hashes(scoring).values()), dict[str, tuple[str, Breach]](), None
    for look in looks:
        scored_alike, own_rules = (
            look.run.scored_by == run.scored_by,
            look.record.look.vetoes if look.record.look else {},
        )
        for each in look.record.decision.breaches:
            if (
                each.held_out
                and (scored_alike or own_rules.get(each.veto) in rules)
                and not _is_only_errors(each, look)
            ):
                breaches.setdefault(each.veto, (look.run.id, each))
        if scored_alike and look.baseline.id == baseline_id and look.record.decision.without_vetoes == "regressed":
            regressed_in = regressed_in or look.run.id
    return Objections(list(breaches.values()), regressed_in)


def latest_look_at_winner(run: Run, searches: Sequence[Run]) -> Run:
    """It has judged all that the earlier ones saw."""
    keys = [each.finalist_key for each in past_looks([run])]
    return next((each.run for each in reversed(past_looks(searches)) if each.finalist_key in keys), run)


def _is_only_errors(breach: Breach, look: PastLook) -> bool:
    """An error breaks every veto for as long as the case has no answer, and no longer."""
    results = look.record.holdout["winner"]
    errors = {each.id for each in results if each.error}
    return len(errors) >= breach.violations and not any(breach.veto in each.vetoes for each in results)
