"""From the files that an experiment names to cases."""

import glob
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from promptvet.cases.formats import Layout, read_rows
from promptvet.cases.inputs import first_question, has_turns, read_conversation, read_input, read_simulated
from promptvet.cases.own_fields import OWN_FIELDS, check_own_fields
from promptvet.cases.shapes import Attempts, Simulated, with_goal
from promptvet.cases.tables import Row, header_key
from promptvet.errors import InputError, Problems
from promptvet.experiment.cases import Cases, Columns
from promptvet.hashing import digest
from promptvet_metrics.records import Case, Message, reach
from promptvet_metrics.values import is_empty, normal

EXCEL_LOCK = "~$"
SCORING_FIELDS = ("metrics", "pass_threshold")


@dataclass(frozen=True)
class Entry:
    """A case, and the file and line that it came from."""

    case: Case
    place: str


def root(path: str) -> str:
    return path.split(".")[0]


def is_variable(name: str, columns: Columns) -> bool:
    """Whether a field may reach the agent. The answer never does, under whatever name."""
    mapped = [columns.input, columns.expected, columns.id]
    taken = {"input", "id", *SCORING_FIELDS, *OWN_FIELDS, *mapped, *map(root, mapped)}
    return not ({name, root(name)} & taken or name.casefold().lstrip("_").startswith("expected"))


def variables(case: Case, columns: Columns) -> dict[str, Any]:
    goal = case.goal_field if isinstance(case, Simulated) else None
    return {name: value for name, value in case.fields.items() if is_variable(name, columns) and name != goal}


class CaseReader:
    """Reads all of an experiment's case files, so that ids are unique across them."""

    def __init__(
        self, settings: Cases, folder: Path, fields_used: Iterable[str], recorded: str | None, goal: str | None = None
    ) -> None:
        """With `recorded`, the field that holds replies, rows that share an id are attempts at one case.

        A row that fills the field `goal` is for a simulated user.
        """
        self._settings = settings
        self._folder = folder
        self._recorded = recorded
        self._goal = goal
        used = [*settings.columns.model_dump().values(), *settings.slices, *fields_used, *SCORING_FIELDS, "turns"]
        used += filter(None, [settings.group_by, recorded, goal, *OWN_FIELDS])
        self._spelling = {header_key(name): name for path in used for name in (path, root(path))}
        inputs = [settings.columns.input, "turns", *filter(None, [recorded, goal])]
        self.layout = Layout(inputs, settings.encoding, "cases.encoding", settings.sheet)
        self._places: dict[str, str] = {}
        self._copies: Counter[str] = Counter()

    def read(self, patterns: list[str]) -> list[Entry]:
        return self.read_files(self.files(patterns))

    def read_files(self, files: Iterable[Path]) -> list[Entry]:
        """Rejected cases are among them."""
        entries, problems = [], Problems()
        for path in files:
            with problems.collect():
                entries += self._read_file(path)
        problems.raise_any()
        by_id = defaultdict(list)
        for entry in entries:
            by_id[entry.case.id].append(entry)
        for case_id, (first, *others) in by_id.items():
            taken = [self._places[case_id]] if case_id in self._places else []
            if clash := taken or ([] if self._recorded else [each.place for each in others]):
                clashing = (first.place, clash[0]) if taken else (clash[0], first.place)
                problems.append(
                    f'{clashing[0]}: the id "{case_id}" is also used at {clashing[1]}. Give each case its own.'
                )
            self._places[case_id] = first.place
        problems.raise_any()
        return [_attempts(each) if self._recorded else each[0] for each in by_id.values()]

    def files(self, patterns: list[str]) -> list[Path]:
        return list(dict.fromkeys(path for pattern in patterns for path in self._files(pattern)))

    def _files(self, pattern: str) -> list[Path]:
        if (self._folder / pattern).exists():
            return [self._folder / pattern]
        found = glob.glob(pattern, root_dir=self._folder, recursive=True)  # noqa: PTH207 (may be absolute)
        return [
            self._folder / name for name in sorted(found) or [pattern] if not Path(name).name.startswith(EXCEL_LOCK)
        ]

    def _read_file(self, path: Path) -> list[Entry]:
        entries, problems = [], Problems()
        for row in read_rows(path, self.layout):
            with problems.collect(row.place):
                entries.append(Entry(self.case(row), row.place))
        problems.raise_any()
        return entries

    def case(self, row: Row) -> Case:
        if not isinstance(row.values, dict):
            raise InputError("is not a case. Write it as an object with `input` and `expected`.")
        values, columns = self.respelt(row.values), self._settings.columns
        check_own_fields(values)
        expected = reach(values, columns.expected)
        expected = None if is_empty(expected) else expected
        case: Case
        if self._goal and (simulated := read_simulated(values, columns, expected, self._goal)):
            case = simulated
        elif has_turns(values):
            case = read_conversation(values, columns, expected)
        else:
            case = Case("", self._input(values), expected, values)
        given = reach(values, columns.id)
        return replace(case, id=self._content_id(case) if is_empty(given) else normal(given))

    def _input(self, values: Mapping[str, Any]) -> str | list[Message]:
        """A recorded conversation needs no input column: its first question serves."""
        column = self._settings.columns.input
        is_missing = reach(values, column) is None
        question = first_question(reach(values, self._recorded)) if self._recorded and is_missing else None
        return question or read_input(values, column)

    def respelt(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Gives each key the spelling that the experiment uses, unless another key has it already."""
        respelt: dict[str, Any] = {}
        for key, value in values.items():
            name = self._spelling.get(header_key(key), key)
            respelt[key if name in values or name in respelt else name] = value
        return respelt

    def _content_id(self, case: Case) -> str:
        """Leaves out what is expected, so that correcting a label keeps the id."""
        filled = {name: value for name, value in variables(case, self._settings.columns).items() if value != ""}
        content = digest([with_goal(case).input, filled], 12)
        self._copies[content] += 1
        return content if self._copies[content] == 1 else f"{content}-{self._copies[content]}"


def _attempts(entries: list[Entry]) -> Entry:
    first, rows = entries[0].case, tuple(each.case for each in entries)
    return Entry(Attempts(first.id, first.input, first.expected, first.fields, rows), entries[0].place)
