"""Describes a change for a result: its diff of the code, the cases that it flips, and what a part or a model costs."""

import re
from collections.abc import Iterator
from statistics import fmean
from typing import Literal

from promptvet.cases.identity import bare
from promptvet.config.parts import belongs_to
from promptvet.config.prompts import quoted_in, text_of
from promptvet.evaluation.comparison import Paired
from promptvet.models.credentials import credentials_in
from promptvet.models.secrets import Secrets
from promptvet.notices import Notice
from promptvet.records import Evaluation
from promptvet.results import Gain, PartCost, TrainFlip
from promptvet.verdict.holdout import lines_of_diff
from promptvet_metrics import Case
from promptvet_metrics.attachments import known_by_text

# A result keeps this much of each file's diff, and of the whole.
MAX_FILE_DIFF_CHARS = 20_000
MAX_DIFF_CHARS = 200_000
OMITTED = "…"
# The end of a diff's header for a table, a file named for cases or keys, or a hidden file that is not git's own.
_PRIVATE_FILE = re.compile(
    r"""(?ix) ( \.(jsonl|ndjson|csv|tsv|env|pem|key) | /\.(?!git)[^/]+
              | (cases|holdout|secret|credential)[^/]*\.(json|ya?ml|toml|ini|txt) ) "?$"""
)
# A smaller change in cost may be chance, and is no reason for or against a model.
NOTABLE_COST_CHANGE = 0.1


def shown_diff(diff: str, held_out: list[Case], secrets: Secrets) -> str:
    """Returns a git diff as a result may show it. Of a file that may hold cases or keys, it has only the name."""
    cases = [Case(case.id, bare(case.text)) for case in known_by_text(held_out)]
    text = ""
    for file in f"\n{diff.rstrip()}".split("\ndiff --git ")[1:]:
        header, hunk_mark, hunks = file.partition("\n@@")
        hunks = hunk_mark + hunks
        room = MAX_FILE_DIFF_CHARS
        if len(text) > MAX_DIFF_CHARS or _PRIVATE_FILE.search(header.partition("\n")[0]) or _quotes(hunks, cases):
            room = 0
        if len(hunks) > room:
            hunks = hunks[:room].rpartition("\n")[0] + f"\n {OMITTED}"
        text += f"diff --git {header}{hunks}\n"
    text = str(secrets.hide(text))
    for start, end in reversed(credentials_in(text)):
        text = text[:start] + OMITTED + text[end:]
    return text


def _quotes(hunks: str, cases: list[Case]) -> bool:
    return any(quoted_in(bare("".join(lines_of_diff(hunks, signs))), cases, "") for signs in ("+ ", "- "))


def train_flips(paired: Paired) -> list[TrainFlip]:
    """Returns the cases that a challenger broke, and then those that it fixed."""
    pairs = {pair.id: pair for pair in paired.pairs}

    def flip(case_id: str, change: Literal["fixed", "broke"]) -> TrainFlip:
        before, after = (result.worst.model_copy(update={"steps": ()}) for result in pairs[case_id])
        return TrainFlip(id=case_id, change=change, before=before, after=after)

    return [flip(case_id, "broke") for case_id in paired.broken] + [flip(case_id, "fixed") for case_id in paired.fixed]


def part_cost(part: str, without: Evaluation, with_it: Evaluation) -> PartCost:
    """Returns what a part costs, from both sides' results on the same cases."""
    sides = without, with_it
    texts = [text_of(content) for name, content in with_it.candidate.prompts.items() if belongs_to(name, part)]
    tokens, usd = ((without.cost(priced), with_it.cost(priced)) for priced in (False, True))
    before_ms, after_ms = (side.latency_ms for side in sides)
    reports_usage = all(side.tokens for side in sides)
    return PartCost(
        part=part,
        chars=sum(map(len, texts)),
        tokens=tokens if reports_usage else None,
        usd=usd if reports_usage and all(side.usd is not None for side in sides) else None,
        latency_ms=None if before_ms is None or after_ms is None else (before_ms, after_ms),
    )


def remarks_on_part(cost: PartCost, gain: Gain | None) -> Iterator[Notice]:
    """Yields what a part adds to the score on the held-out cases, and what it costs."""
    if gain:
        yield Notice("vet.part_adds", part=cost.part, gain=gain.mean, low=gain.low, high=gain.high)
    costs = [Notice("vet.part_chars", part=cost.part, chars=cost.chars)]
    if cost.latency_ms:
        costs.append(Notice("vet.part_seconds", before=cost.latency_ms[0] / 1000, after=cost.latency_ms[1] / 1000))
    if cost.tokens:
        costs.append(Notice("vet.part_tokens", before=cost.tokens[0], after=cost.tokens[1]))
    else:
        costs.append(Notice("vet.part_no_usage"))
    if cost.usd:
        costs.append(Notice("vet.part_usd", before=1000 * cost.usd[0], after=1000 * cost.usd[1]))
    yield Notice("list.sentences", items=costs)


def mean_usd(evaluation: Evaluation) -> float | None:
    """Returns the mean cost of the replies that have one, or None if none has."""
    costs = [usage.usd for usage in evaluation.usages if usage.usd is not None]
    return fmean(costs) if costs else None


def model_cost(before: Evaluation, after: Evaluation) -> Notice | None:
    """Returns what each side costs on the cases that both answered, if their models differ.

    Its kind says whether the new model costs notably more, notably less, or neither as far as is known.
    """
    # Saved scores have no usage, so against them there is only the new price to give.
    if before.candidate.model == after.candidate.model or not (before.usages or mean_usd(after)):
        return None
    both = {result.case.id for result in before.answered} & {result.case.id for result in after.answered}
    sides = [side.on(sorted(both)) if both else side for side in (before, after)]
    old, new = (_cost_of_1000(side) for side in sides)
    old_usd, new_usd = map(mean_usd, sides)
    change = new_usd / old_usd - 1 if old_usd and new_usd is not None else 0
    if abs(change) < NOTABLE_COST_CHANGE:
        return Notice("vet.model_cost", before=old, after=new)
    return Notice("vet.costs_more" if change > 0 else "vet.costs_less", before=old, after=new, change=abs(change))


def _cost_of_1000(side: Evaluation) -> Notice:
    usd, model = mean_usd(side), side.candidate.model or Notice("phrase.who_agent")
    if usd is not None:
        return Notice("vet.usd_on", model=model, usd=f"{1000 * usd:,.{2 if usd >= 1e-4 else 4}f}")
    if side.tokens:
        return Notice("vet.tokens_on", model=model, tokens=1000 * side.cost(priced=False))
    return Notice("vet.unknown_on")
