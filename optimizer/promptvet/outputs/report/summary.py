"""Prepares the report's first screen, which can be handed to a client.

It says whether to ship and why, the score and the cost before and after, and what was fixed. It has no id, flag, config
key or significance level, so it does not quote a result's reasons or warnings. It has a plain sentence for each kind of
them instead, in the catalogue's `summary` section, and they follow in full further down.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from promptvet.notices import Notice, kind_of, words
from promptvet.outputs import wording
from promptvet.outputs.report.case_list import CaseFilters, failed_metrics
from promptvet.outputs.report.figures import Cost, ReportTables, SplitResults, TableColumn, Versions
from promptvet.records import worst_by_id
from promptvet.results import EvalResult, OptimizeResult, TrialResult
from promptvet.runs.journal.records import Run
from promptvet.verdict.decision import way_to_ship

HARMFUL_VERDICTS = ("vetoed", "regressed")
# A rise in cost of this share or more is also said in words.
NOTABLE_RISE = 0.1

Words = Mapping[str, Any]
"""The report's labels in its language: the `report` section of the message catalogue."""

# The headline


@dataclass(frozen=True)
class Headline:
    """The top of a report: the conclusion in a few words.

    Attributes:
        tone: Sets the page's accent colour.
        lead: A sentence to show before the result's own reasons.
        next_step: Advice to show instead of the usual advice for the result.
    """

    title: Notice
    tone: Literal["good", "unproven", "bad", "plain"]
    lead: Notice | None = None
    next_step: Notice | None = None


def headline_of(run: Run, latest: Run, versions: Versions, tables: ReportTables) -> Headline:
    """Returns a run's headline. `latest` is the most recent run that tested the same winner."""
    if overturned := _overturned_headline(run, latest):
        return overturned
    headline = _own_headline(run, versions, tables)
    if isinstance(run.result, OptimizeResult) and run.tunes_rubric:
        return replace(headline, next_step=wording.step_after_tuning(run.result.verdict, run.id))
    return headline


def _overturned_headline(run: Run, latest: Run) -> Headline | None:
    """Returns a warning headline if a later run found the same winner harmful, and otherwise None.

    `export` refuses such a winner, so the report must not advise shipping it.
    """
    if not run.findings or not latest.findings:
        return None
    later_verdict = latest.findings.decision.verdict
    if later_verdict not in HARMFUL_VERDICTS:
        return None
    could_ship, can_ship = (way_to_ship(found.decision, run.id) for found in (run.findings, latest.findings))
    if run.findings.decision.verdict in HARMFUL_VERDICTS and (can_ship or not could_ship):
        return None
    lead = Notice("headline.later_verdict", run=latest.id, verdict=Notice(f"outcome.{later_verdict}"))
    return Headline(Notice("headline.overturned"), "bad", lead, next_step=Notice("next.overturned", run=latest.id))


def _own_headline(run: Run, versions: Versions, tables: ReportTables) -> Headline:
    result = run.result
    if isinstance(result, EvalResult):
        return _eval_headline(result)
    assert result and run.findings
    match result.verdict:
        case "confirmed" if result.gain and result.gain.low <= 0 and _is_costlier_model(versions, tables):
            return Headline(Notice("headline.costlier"), "plain")
        case "confirmed":
            return Headline(Notice(f"headline.{result.claim}"), "good")
        case "vetoed":
            vetoes = ", ".join(dict.fromkeys(breach.veto for breach in run.findings.decision.breaches))
            if wording.lesser_harm(result):
                return Headline(Notice("headline.lesser_harm", vetoes=vetoes), "bad")
            if wording.is_vetoed_by_errors(result):
                return Headline(Notice("headline.vetoed_by_errors", vetoes=vetoes), "bad")
            return Headline(Notice("headline.vetoed" if versions.old else "headline.own_veto", vetoes=vetoes), "bad")
        case "regressed":
            return Headline(Notice("headline.regressed"), "bad")
        case "unchanged":
            return Headline(Notice("headline.unchanged"), "plain")
        case "inconclusive" if not result.winner:
            return Headline(Notice("headline.train_only"), "unproven")
        case "inconclusive" if result.gain and wording.is_short_of_min_gain(result):
            lead = Notice("headline.short_of_min_gain", low=result.gain.low)
            return Headline(Notice("headline.inconclusive"), "unproven", lead)
        case verdict:
            return Headline(Notice(f"headline.{verdict}"), "unproven")


def _is_costlier_model(versions: Versions, tables: ReportTables) -> bool:
    assert versions.old
    rise = _notable_rise(tables)
    return versions.old.model != versions.new.model and rise is not None and rise.kind == "summary.more_usd"


def _eval_headline(result: EvalResult) -> Headline:
    if result.outcome != "passed":
        return Headline(Notice(f"headline.{result.outcome}"), "bad")
    failing = sum(not attempt.passed for attempt in worst_by_id(result.cases).values())
    lead = Notice("headline.some_fail" if failing else "headline.all_pass", cases=result.summary.cases, failing=failing)
    if failing == result.summary.cases:
        return Headline(Notice("headline.all_fail"), "bad", lead)
    if not result.gated:
        return Headline(Notice("headline.scored"), "plain", lead)
    return Headline(Notice("headline.passed"), "plain" if failing else "good", lead)


# Plain sentences


def in_plain_words(run: Run, headline: Headline, tables: ReportTables, unsafe: Sequence[TrialResult]) -> list[Notice]:
    """Returns why the headline is what it is. If the reason has no plain sentence, the headline's own stands in."""
    result = run.result
    assert result
    cases = tables.columns[0].summary.cases
    if isinstance(result, EvalResult):
        return _plainly(result.reasons, cases) or _plainly([headline.title], cases)

    causes = [headline.lead, headline.title] if headline.lead else [*result.reasons[:1], headline.title]
    sentences = _plainly(causes, cases)[:1]
    if kind_of(sentences[0]) == "summary.unproven" and result.claim != "better":
        sentences = [Notice("summary.unproven_margin", cases=cases)]
    sentences += _plainly(reason for reason in result.reasons if kind_of(reason) == "verdict.vetoed_before")
    if rise := _notable_rise(tables):
        sentences.append(rise)
    if unsafe and not tables.columns[0].when:
        sentences.append(Notice("summary.unsafe_trials", count=len(unsafe)))
    return sentences


def cautions(warnings: Sequence[str]) -> list[Notice]:
    """Returns the warnings that put the scores in doubt, in plain words, and then how many warnings there are."""
    return [*_plainly(warnings), Notice("summary.warnings", count=len(warnings))] if warnings else []


def _plainly(notices: Iterable[str], cases: int = 0) -> list[Notice]:
    """Returns the plain sentence for each notice that has one: "summary.overfit" for "verdict.overfit", and so on."""
    keys = dict.fromkeys((kind_of(notice) or "").partition(".")[2] for notice in notices)
    known = words("summary")
    return list(dict.fromkeys(Notice(f"summary.{key}", cases=cases) for key in keys if key in known))


# Figures


class KeyFigure(NamedTuple):
    """A figure in large type, above its `label`. Each of its `parts` is a text, and a link to its cases or None."""

    name: str
    parts: list[tuple[str, str | None]]
    label: str
    is_bad: bool = False


def key_figures(
    run: Run, versions: Versions, tables: ReportTables, filters: CaseFilters, labels: Words
) -> Iterator[KeyFigure]:
    """Yields the score, the counts of cases, each veto with violations and the cost. Each label names its cases."""

    def where(column: TableColumn) -> str:
        return str(labels["on"][column.split].format(column.summary.cases))

    first = tables.columns[0]
    sides = [column for column in tables.columns if column.split == first.split]
    scores = " → ".join(figure(column.summary.objective) for column in sides)
    label = labels["score_label" if first.when else "score_label_alone"]
    yield KeyFigure("score", [(scores, None)], label.format(objective_name(run, labels), where(first)))

    of_split = {} if first.split == "all" else {"split": first.split}
    directions = ["better", "worse"] if first.when else ["failing", *(["error"] if first.summary.errors else [])]
    counts = [
        (
            labels["moves"][direction].format(len(filters.ids(direction=direction, **of_split))),
            filters.link(direction=direction, **of_split),
        )
        for direction in directions
    ]
    yield KeyFigure("moves", counts, labels["moves_label" if first.when else "moves_label_alone"].format(where(first)))

    for veto in tables.vetoes:
        for split in dict.fromkeys(column.split for column in tables.columns):
            columns = [column for column in tables.columns if column.split == split]
            violations = [column.summary.vetoes.get(veto.name, 0) for column in columns]
            if violations[-1]:
                link = filters.link(veto=veto.name, **({} if split == "all" else {"split": split}))
                label = labels["violations_label"].format(veto.name, where(columns[0]))
                yield KeyFigure(
                    "veto", [(" → ".join(map(str, violations)), link)], label, is_bad=veto.name in run.broken_vetoes()
                )

    if versions.old:
        before, after = _costs(tables)
        yield from _cost_figures(
            before.cost, after.cost, versions.old.model != versions.new.model, where(after), labels
        )


def _cost_figures(before: Cost, after: Cost, is_other_model: bool, where: str, labels: Words) -> Iterator[KeyFigure]:
    """Yields the cost in dollars, and in tokens if that is not known for both versions.

    Tokens alone say nothing of what another model costs, so a change of model always has the first, even as unknown.
    """

    def compared(name: str, old: float | None, new: float | None, form: str) -> KeyFigure:
        text = " → ".join(labels["unknown"] if value is None else figure(value, form) for value in (old, new))
        change = _change(old, new)
        parts: list[tuple[str, str | None]] = [(text if change is None else f"{text} ({change:+z.0%})", None)]
        return KeyFigure(name, parts, labels[f"{name}_label"].format(where), is_bad=(change or 0) >= NOTABLE_RISE)

    if is_other_model or before.usd is not None or after.usd is not None:
        yield compared("usd", before.usd, after.usd, "$")
    if None in (before.usd, after.usd) and (before.tokens or after.tokens):
        yield compared("tokens", before.tokens, after.tokens, ",.0f")


def _costs(tables: ReportTables) -> list[TableColumn]:
    """Returns the two versions' columns on the first split that has a cost, or [] if there is one version."""
    compared = [column for column in tables.columns if column.when]
    split = next((column.split for column in compared if column.cost != Cost()), tables.columns[0].split)
    return [column for column in compared if column.split == split]


def _notable_rise(tables: ReportTables) -> Notice | None:
    """Returns how much more the new version costs, if that is notable: in dollars, or else in tokens."""
    if not (columns := _costs(tables)):
        return None
    before, after = (column.cost for column in columns)
    is_priced = before.usd is not None and after.usd is not None
    rise = _change(before.usd, after.usd) if is_priced else _change(before.tokens, after.tokens)
    if rise is None or rise < NOTABLE_RISE:
        return None
    return Notice("summary.more_usd" if is_priced else "summary.more_tokens", rise=rise)


def _change(before: float | None, after: float | None) -> float | None:
    """Returns a relative change, or None if either figure is unknown or the first is 0."""
    return round(after / before - 1, 9) if before and after is not None else None


def metric_flips(split: SplitResults) -> dict[str, Counter[str]]:
    """Counts the cases on which each metric is "fixed", "broken" or still "failing", the most changed metric first.

    A case with an error in either version is left out.
    """
    flips: dict[str, Counter[str]] = defaultdict(Counter)
    for after in split.after.answered:
        before = split.before.results.get(after.case.id) if split.before else after
        if not before or before.error:
            continue
        old, new = failed_metrics(before), failed_metrics(after)
        for name in after.metrics:
            if name in before.metrics and (name in old or name in new):
                flips[name]["fixed" if name not in new else "failing" if name in old else "broken"] += 1
    return dict(sorted(flips.items(), key=lambda item: (-item[1]["fixed"] - item[1]["broken"], -item[1].total())))


def objective_name(run: Run, labels: Words) -> str:
    """Returns the name of the run's objective, in the report's language if it is the score or the pass rate."""
    return str(labels[run.objective]) if run.objective in ("score", "pass_rate") else run.objective


def figure(value: float | None, form: str = ".3f") -> str:
    """Returns a number in a format, or as dollars if that is "$". A small sum keeps three significant digits."""
    if value is None:
        return "–"
    if form != "$":
        return format(value, form)
    decimals = 2 - math.floor(math.log10(value)) if 0 < value < 1 else 2
    return f"${value:,.{decimals}f}"
