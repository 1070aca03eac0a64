"""Removes the text of held-out cases from a run, before any of it is printed or written outside the journal.

Whoever has read a held-out case can write a rule for it, and the case then proves nothing. So a hidden case keeps its
id and its scores, and loses its input, its fields, its expected answer, the replies and the reasons. `Run.visible`
applies this to a whole run.

An error may quote its case too. A hidden attempt always loses the cause. For an error that stops a run, `safe_error`
keeps a cause that does not quote the case, and `HidingWarnings` withholds any cause where the case is not known.

Sealed cases are hidden more strictly: so is every cause of an error, every value that only they have, and whatever is
printed while they are scored.
"""

import json
import logging
import os
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import TextIO, cast

from promptvet.cases.identity import bare
from promptvet.errors import EvaluationError, InputError, OutOfBudget
from promptvet.notices import Notice, Warnings, from_data, kind_of, to_data
from promptvet.records import Attempt, CaseResult, Evaluation
from promptvet.results import Summary
from promptvet_metrics import Case
from promptvet_metrics.records import as_text, is_empty, normal

# An error quotes a case if they share this many letters in a row, or if it holds a whole input or answer that is too
# long to be there by chance.
QUOTED_LETTERS = 12
MAX_CHANCE_BYTES = 3


@dataclass(frozen=True)
class HiddenCases:
    """The cases that a run must not show, by their `ids`.

    `results` has the run's result on each hidden case, and `others` on every other case. They are needed because the
    name of a slice or a label is only a class if several cases have it. If a single hidden case has it, it is that
    case's own text. If they are sealed, so is any name that no other case has.
    """

    ids: Collection[str]
    results: Sequence[CaseResult]
    others: Sequence[CaseResult]
    are_sealed: bool = False

    def attempts(self, attempts: Iterable[Attempt]) -> list[Attempt]:
        """Returns the attempts, without text at the hidden cases."""
        return [attempt.without_text() if attempt.id in self.ids else attempt for attempt in attempts]

    def evaluation(self, evaluation: Evaluation) -> Evaluation:
        """Returns the evaluation, without text at the hidden cases."""
        results = dict(evaluation.results)
        for case_id, result in evaluation.results.items():
            if case_id in self.ids:
                results[case_id] = CaseResult.from_attempts(self.attempts(result.attempts), result.vetoes)
        return Evaluation(evaluation.candidate, results)

    def summary(self, summary: Summary) -> Summary:
        """Returns the same figures, with a number for each slice's value or label that is a hidden case's own."""
        slices = {}
        for field, by_value in summary.slices.items():
            names = _stand_ins([value for value in by_value if f"{field} = {value}" in self.private_slices])
            slices[field] = {names.get(value, value): scores for value, scores in by_value.items()}
        confusion = summary.confusion
        if confusion:
            private = self._private(lambda result: [normal(result.case.expected, ignore_case=True)])
            names = _stand_ins([label for label in confusion if normal(label, ignore_case=True) in private])
            confusion = {
                names.get(expected, expected): {names.get(given, given): count for given, count in row.items()}
                for expected, row in confusion.items()
            }
        # The keys of an expected object may be data, such as people's names.
        own = self._private(lambda result: [key for metric in result.worst.metrics.values() for key in metric.fields])
        fields = {
            name: {key: by_key[key] for key in by_key if key not in own} for name, by_key in summary.fields.items()
        }
        return summary.model_copy(update={"slices": slices, "confusion": confusion, "fields": fields})

    def reason(self, reason: str) -> str:
        """Returns a reason without the name of a private slice, or the cause of an error at a hidden case."""
        if isinstance(reason, Notice) and reason.kind == "gate.errors" and reason.arguments["case"] in self.ids:
            return Notice(reason.kind, **reason.arguments | {"error": Notice("phrase.held_out_error")})
        data = json.dumps(to_data(reason))
        for name in sorted(self.private_slices, key=len, reverse=True):
            if (quoted := json.dumps(name)[1:-1]) in data:
                field, value = quoted.split(" = ", 1)
                data = re.sub(f"(?<={re.escape(field)} = ){re.escape(value)}(?![A-Za-z0-9])", "…", data)
        return cast(str, from_data(json.loads(data)))

    @cached_property
    def private_slices(self) -> set[str]:
        """The slices, named as in "city = Oslo", that would give away a hidden case's field."""
        return self._private(lambda result: [f"{field} = {value}" for field, value in result.worst.slices.items()])

    def _private(self, names_of: Callable[[CaseResult], list[str]]) -> set[str]:
        """Returns the names that only one hidden case has, or one group of related cases, and no other case."""
        groups = defaultdict(set)
        for result in self.results:
            for name in names_of(result):
                groups[name].add(result.group)
        private = {name for name, having in groups.items() if self.are_sealed or len(having) == 1}
        return private.difference(name for result in self.others for name in names_of(result)) if private else private


def is_hidden(attempt: Attempt) -> bool:
    """Returns whether an attempt has no text, as after `Attempt.without_text`."""
    return attempt.output is None and attempt == attempt.without_text()


def why_it_failed(attempt: Attempt) -> str:
    """Returns `Attempt.why`. A hidden attempt has no reasons, so it names the metrics that it failed."""
    failed = [name for name, metric in attempt.metrics.items() if not metric.passed]
    if failed and attempt.passed is False and is_hidden(attempt):
        return Notice("phrase.held_out_failure", metrics=", ".join(failed))
    return attempt.why


def safe_error(error: str, case: Case, is_sealed: bool = False) -> str:
    """Returns an error on a held-out case, or a stand-in if it quotes the case, as a server or a traceback may."""
    letters = bare(error)
    stretches = {letters[start : start + QUOTED_LETTERS] for start in range(len(letters) - QUOTED_LETTERS + 1)}
    essentials = [bare(as_text(value)) for value in (case.text, case.expected) if not is_empty(value)]
    texts = [*essentials, *(bare(as_text(value)) for value in case.fields.values())]
    holds_whole = any(len(text.encode()) > MAX_CHANCE_BYTES and text in letters for text in essentials)
    holds_stretch = any(stretch in text for text in texts for stretch in stretches)
    return Notice("phrase.held_out_error") if is_sealed or holds_whole or holds_stretch else error


class HidingWarnings(Warnings):
    """An `eval`'s warnings, which can withhold the causes of failures while hidden cases are being scored."""

    _is_hiding = False

    def add(self, warning: str) -> None:
        """Adds a warning, unless it is a model's own account of a failure at a hidden case."""
        if not (self._is_hiding and kind_of(warning) == "warning.useless_reply"):
            super().add(warning)

    @contextmanager
    def hiding_causes(self) -> Iterator[None]:
        """Within the block, keeps a failure's cause out of the warnings, and out of any error that stops the run."""
        self._is_hiding = True
        try:
            with without_cause(EvaluationError):
                yield
        finally:
            self._is_hiding = False


@contextmanager
def without_cause(kind: type[Exception]) -> Iterator[None]:
    """Replaces an error of this kind, which may quote a held-out case, by one that does not give the cause."""
    try:
        yield
    except OutOfBudget:
        raise
    except kind as error:
        if isinstance(error, InputError) and (kind_of(str(error)) or "").startswith("verdict."):
            # A finding that quotes no case, such as that the agent ignores its prompt.
            raise
        raise EvaluationError(Notice("stopped.held_out_error")) from None


@contextmanager
def silenced() -> Iterator[None]:
    """Discards all that this process, or one that it starts, prints, logs or warns of within the block."""
    streams = [stream for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__) if stream]
    with ExitStack() as stack:
        for stream in streams:
            stream.flush()
        for descriptor in (1, 2):
            original = os.dup(descriptor)
            stack.callback(os.close, original)
            stack.callback(os.dup2, original, descriptor)
            os.dup2(_nowhere().fileno(), descriptor)
        for stream in streams:
            stack.callback(stream.flush)
        stack.enter_context(redirect_stdout(_nowhere()))
        stack.enter_context(redirect_stderr(_nowhere()))
        stack.enter_context(warnings.catch_warnings(record=True))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        yield


# Never closed, since a metric may keep the stream that it found.
@cache
def _nowhere() -> TextIO:
    return Path(os.devnull).open("w", encoding="utf-8", errors="replace")


def _stand_ins(names: Sequence[str]) -> dict[str, str]:
    return {name: f"(hidden {number})" for number, name in enumerate(names, 1)}
