"""Picks some of the cases, by a field's value."""

from collections import defaultdict
from collections.abc import Sequence

from promptvet.cases.tables import header_key
from promptvet.errors import InputError, some, suggest
from promptvet_metrics import Case
from promptvet_metrics.values import from_cell, is_empty, normal


def field_named(name: str, cases: Sequence[Case], option: str) -> str:
    """The cases' own spelling of a field."""
    if any(case.get(name) is not None for case in cases):
        return name
    fields = {header_key(each): each for case in cases for each in case.fields}
    if header_key(name) not in fields:
        raise InputError(f'{option}: no case has "{name}". {suggest(name, fields.values(), "fields")}')
    return fields[header_key(name)]


def assignment(text: str, option: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or not name.strip():
        raise InputError(f'{option}: "{text}" is not FIELD=VALUE. Write it as category=billing.')
    return name.strip(), value


def matching(cases: Sequence[Case], conditions: Sequence[str]) -> list[Case]:
    """Those that have, for each field that is named, one of the values given for it."""
    wanted = defaultdict(set)
    for name, value in (assignment(each, "--where") for each in conditions):
        wanted[field_named(name, cases, "--where")].add(normal(value))
    chosen = list(cases)
    for name, values in wanted.items():
        present = {each for case in cases for each in _values(case, name)}
        if unknown := values - present:
            raise InputError(f"--where: no case has {name}={min(unknown)}. Values include: {some(sorted(present))}.")
        chosen = [case for case in chosen if values & _values(case, name)]
    if not chosen:
        raise InputError("--where: no case meets all of the conditions. Drop one.")
    return chosen


def _values(case: Case, name: str) -> set[str]:
    value = case.id if name == "id" else from_cell(case.get(name))
    return {"" if is_empty(each) else normal(each) for each in (value if isinstance(value, list) else [value])}
