"""From the rows of the files that an experiment names to cases."""

import glob
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from promptvet.cases.fields import (
    OWN_FIELDS,
    TURN_METRICS,
    Attempts,
    Conversation,
    Simulated,
    Turn,
    check_own_fields,
    with_goal,
)
from promptvet.cases.formats import Layout, read_rows
from promptvet.cases.tables import Row, header_key
from promptvet.config.settings import Cases, Columns
from promptvet.errors import InputError, Problems, suggest
from promptvet.hashing import digest
from promptvet.notices import Warn, log_warning
from promptvet_metrics import Case
from promptvet_metrics.conversations import UnknownShape, conversation_in, to_openai, to_openai_where_known
from promptvet_metrics.records import Message, reach
from promptvet_metrics.values import as_text, from_cell, is_empty, normal

# What a program most often calls the user's message.
INPUT_NAMES = ("input", "question", "query", "message", "user_input", "prompt", "text", "request")
INPUTS = (*INPUT_NAMES, "utterance", "问题", "输入", "用户问题")
_RIGHT = ("expected", "reference", "ground_truth", "gold", "golden", "correct", "ideal", "true")
_REPLY = ("output", "answer", "response", "reply", "result", "label", "intent")
# The surest first: beside a `ground_truth`, a column called `answer` holds what some model said.
ANSWERS = (
    "expected",
    *(f"{right}_{reply}" for right in _RIGHT for reply in _REPLY),
    *(
        right + reply
        for right in ("期望", "预期", "参考", "标准", "正确")
        for reply in ("答案", "输出", "回答", "回复", "结果")
    ),
    *("ground_truth", "label", "answer", "target", "ideal", "intent", "reference", "gold", "答案", "标签", "期望"),
)


def named(columns: Iterable[str], usual: Sequence[str]) -> list[str]:
    """Those that have one of the `usual` names, in its order, however their words are joined."""
    keys = {_joined(name): name for name in columns}
    return [keys[key] for each in usual if (key := _joined(each)) in keys]


def _joined(name: str) -> str:
    return re.sub("[ -]", "", header_key(name))


TEXT_KEYS = ("input", "user", "content")


def as_messages(value: Any) -> list[Message] | None:
    """Chat messages, which a cell may spell as JSON. None for anything else."""
    value = from_cell(value)
    if not isinstance(value, list) or not value or not all(isinstance(each, dict) and "role" in each for each in value):
        return None
    return [
        {**each, "content": as_text(each["content"])} if isinstance(each.get("content"), (int, float)) else each
        for each in value
    ]


def read_input(values: Mapping[str, Any], column: str) -> str | list[Message]:
    value = reach(values, column)
    if value is None and column.split(".")[0] not in values:
        raise InputError(f'has no "{column}". Set `cases.columns.input`. {suggest(column, values, "fields")}')
    if is_empty(value) or value == []:
        raise InputError(f'"{column}" is empty. Fill it in, or remove the case.')
    if messages := as_messages(value):
        return messages
    if isinstance(value, list) and conversation_in(value):
        try:
            if messages := to_openai(value):
                return messages
        except UnknownShape as error:
            raise InputError(f'"{column}": {error}.') from None
    if isinstance(value, (list, dict)):
        raise InputError(f'"{column}" must be text, or a list of {{role, content}} messages.')
    return as_text(value)


def first_question(recorded: Any) -> str | None:
    """The user's first message in a recorded conversation of any shape."""
    # As it is written, where that serves: a case's id is made from it.
    for messages in (as_messages(recorded) or [], to_openai_where_known(conversation_in(recorded) or [])):
        for each in messages:
            if isinstance(each, dict) and each.get("role") == "user" and each.get("content"):
                return as_text(each["content"])
    return None


def has_turns(values: Mapping[str, Any]) -> bool:
    turns = values.get("turns")
    return bool(turns) and (isinstance(turns, list) or (isinstance(turns, str) and turns.lstrip().startswith("[")))


def read_conversation(values: Mapping[str, Any], columns: Columns, expected: Any) -> Conversation:
    """A row's own input comes before its turns, and its `expected` is the last turn's."""
    if not isinstance(items := from_cell(values["turns"]), list):
        raise InputError('"turns" is not a JSON list. Write it as ["first message", {"input": "second"}].')
    fields = {key: value for key, value in values.items() if key != "turns"}
    opening = [] if is_empty(first := reach(values, columns.input)) else [{"input": first}]
    turns: list[Turn] = []
    for number, item in enumerate(opening + items, 1 - len(opening)):
        item = item if isinstance(item, dict) else {"input": item}
        if item.get("role") == "assistant" and turns and not turns[-1].reference:
            turns[-1] = replace(turns[-1], reference=_text(item.get("content")))
        elif item.get("role", "user") == "user":
            turns.append(_turn(item, fields, columns, number))
        else:
            raise InputError(f"turn {number}: must be the user's message, or the one reply that follows it.")
    if not turns:
        raise InputError('"turns" is empty. Fill it in, or remove the case.')
    if turns[-1].case.expected is None:
        turns[-1] = replace(turns[-1], case=replace(turns[-1].case, expected=expected))
    turns = [
        replace(t, reference=t.reference or (t.case.expected if isinstance(t.case.expected, str) else None))
        for t in turns
    ]
    said = [message for turn in turns for message in turn.case.messages]
    return Conversation("", said, turns[-1].case.expected, fields, tuple(turns))


def read_simulated(values: Mapping[str, Any], columns: Columns, expected: Any, field: str) -> Simulated | None:
    """None for a row with no goal, which is an ordinary case."""
    has_input = not is_empty(first := reach(values, columns.input)) and first != []
    if is_empty(goal := reach(values, field)):
        if has_input or has_turns(values):
            return None
        advice = "Fill one in, or remove the case." if field in values else suggest(field, values, "fields")
        raise InputError(f'has no "{field}" (`simulated_user.goal`) and no "{columns.input}". {advice}')
    if has_turns(values):
        raise InputError(f'has both "turns" and "{field}". A conversation is scripted or simulated: keep one.')
    opening = read_input(values, columns.input) if has_input else ""
    return Simulated(
        "", opening, expected, values, as_text(goal).strip(), field if field in values else field.split(".")[0]
    )


def _turn(item: Mapping[str, Any], shared: Mapping[str, Any], columns: Columns, number: int) -> Turn:
    key = next((each for each in (*TEXT_KEYS, columns.input) if not is_empty(item.get(each))), None)
    if not key:
        raise InputError(f'turn {number}: has no message. Give it an "input".')
    if misplaced := item.keys() & {"tool_faults", "tool_results"}:
        raise InputError(f'turn {number}: "{min(misplaced)}" holds for a whole case. Move it beside "turns".')
    own = {
        TURN_METRICS if name == "metrics" else name: each for name, each in item.items() if name not in (key, "role")
    }
    expected = next(
        (each for each in (reach(item, columns.expected), item.get("expected")) if not is_empty(each)), None
    )
    case = Case("", read_input(item, key), expected, {**shared, "correction": None, **own})
    return Turn(case, _text(item.get("reference")), _text(item.get("correction")))


def _text(value: Any) -> str | None:
    return None if is_empty(value) else as_text(value)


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
        self,
        settings: Cases,
        folder: Path,
        fields_used: Iterable[str],
        recorded: str | None,
        goal: str | None = None,
        warn: Warn = log_warning,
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
        self.layout = Layout(inputs, settings.encoding, "cases.encoding", settings.sheet, warn=warn)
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
