"""Turns the rows of an experiment's case files into `Case` objects with unique ids.

`files` parses the formats into rows. `CaseReader` then picks the kind of case from a row's keys:

    {"input": "Where is my order?", "expected": "shipping"}       a plain Case
    {"turns": ["Hi", {"input": "Cancel it", "expected": "ok"}]}   a scripted Conversation
    {"goal": "Get a refund"}                                      a SimulatedCase, given a `simulated_user`

A row's other keys become the case's fields. The fields that may be shown to the agent are called variables. A row
without an id gets a hash of its input and variables as its id. The files of `cases.attachments` join the input.
"""

import glob
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

from promptvet.cases.attachments import attached, read_attachments
from promptvet.cases.fields import (
    OWN_FIELDS,
    TURN_METRICS_FIELD,
    Conversation,
    RecordedAttempts,
    SimulatedCase,
    Turn,
    check_own_fields,
    with_secret_goal,
)
from promptvet.cases.files import Layout, Row, case_file, header_key
from promptvet.config.settings import Cases, Columns
from promptvet.errors import InputError, Problems, at, suggest
from promptvet.notices import Notice
from promptvet_metrics import Case
from promptvet_metrics.attachments import media_in, with_paths
from promptvet_metrics.conversations import UnknownShape, conversation_in, to_openai, to_openai_where_known
from promptvet_metrics.records import (
    Message,
    ParsedInput,
    Part,
    as_text,
    digest,
    from_cell,
    from_json,
    is_empty,
    normal,
    reach,
    text_in,
)

# Common names for the user's message: INPUT_NAMES in programs, and INPUT_COLUMNS in case files.
INPUT_NAMES = ("input", "question", "query", "message", "user_input", "prompt", "text", "request")
INPUT_COLUMNS = (*INPUT_NAMES, "utterance", "问题", "输入", "用户问题")
_RIGHT = ("expected", "reference", "ground_truth", "gold", "golden", "correct", "ideal", "true")
_REPLY = ("output", "answer", "response", "reply", "result", "label", "intent")
_RIGHT_ZH = ("期望", "预期", "参考", "标准", "正确")
_REPLY_ZH = ("答案", "输出", "回答", "回复", "结果")
# Common names for the expected answer, the least ambiguous first: in a file that has `ground_truth`, a column called
# `answer` holds some model's output.
ANSWER_COLUMNS = (
    "expected",
    *(f"{right}_{reply}" for right in _RIGHT for reply in _REPLY),
    *(right + reply for right in _RIGHT_ZH for reply in _REPLY_ZH),
    *("ground_truth", "label", "answer", "target", "ideal", "intent", "reference", "gold", "答案", "标签", "期望"),
)
SCORING_FIELDS = ("metrics", "pass_threshold")
_TURN_TEXT_KEYS = ("input", "user", "content")
_PART_TYPES = {"text", "input_text", "image", "image_url", "input_image", "input_audio", "file", "document"}
_EXCEL_LOCK_PREFIX = "~$"

_FilesIn = Callable[[Mapping[str, Any]], list[Part]]
"""Returns the attachments that a row or a turn names."""


@dataclass(frozen=True)
class CaseEntry:
    """A case, and the file and line that it came from."""

    case: Case
    place: str


class CaseReader:
    """Reads an experiment's case files. One reader checks that ids are unique across all the files that it reads.

    Args:
        folder: The folder that relative paths start from.
        fields_used: The fields that the prompts and metrics refer to. Columns match them ignoring case and spacing.
        recorded: The field that holds recorded replies, if the experiment scores a log. Rows may then share an id, and
            become several attempts at one case.
        goal: The field that holds a simulated user's goal, if the experiment has a simulated user.
        labels: The labels that expected answers stand for, by their `header_key`, such as "pass" for "通过".
    """

    def __init__(
        self,
        settings: Cases,
        folder: Path,
        fields_used: Iterable[str],
        recorded: str | None,
        goal: str | None = None,
        labels: Mapping[str, str] = {},
    ) -> None:
        self._labels = labels
        self._settings = settings
        self._folder = folder
        self._recorded = recorded
        self._goal = goal
        used = [*settings.columns.model_dump().values(), *settings.slices, *fields_used, *SCORING_FIELDS, "turns"]
        used += filter(None, [settings.group_by, recorded, goal, *OWN_FIELDS, *settings.attachments])
        self._spellings = {header_key(name): name for path in used for name in (path, root(path))}
        input_columns = [settings.columns.input, "turns", *filter(None, [recorded, goal]), *settings.attachments]
        self.layout = Layout(input_columns, settings.encoding, encoding_option="cases.encoding", sheet=settings.sheet)
        self._places_by_id: dict[str, str] = {}
        self._copies: Counter[str] = Counter()

    def read(self, patterns: list[str]) -> list[CaseEntry]:
        """Returns the cases in the files that match the paths or globs, as `read_files` does."""
        return self.read_files(self.files(patterns))

    def read_files(self, files: Iterable[Path]) -> list[CaseEntry]:
        """Returns the cases in the files, rejected ones included. Raises InputError with every mistake in them."""
        entries = []
        problems = Problems()
        for path in files:
            with problems.collect():
                entries += self._entries((row, path) for row in case_file(path, self.layout).read())
        problems.raise_any()
        return self._by_case(entries)

    def read_rows(self, rows: Iterable[Row], files: Sequence[Path] = ()) -> list[CaseEntry]:
        """Returns the cases in rows, as `read_files` does. `files` has the case file that each was taken from."""
        return self._by_case(self._entries(zip_longest(rows, files)))

    def _by_case(self, all_entries: Iterable[CaseEntry]) -> list[CaseEntry]:
        entries_by_id = defaultdict(list)
        for entry in all_entries:
            entries_by_id[entry.case.id].append(entry)
        self._claim_ids(entries_by_id)
        return [_as_attempts(entries) if self._recorded else entries[0] for entries in entries_by_id.values()]

    def files(self, patterns: list[str]) -> list[Path]:
        """Returns the files that match the paths or globs. A pattern with no match is kept, so reading it fails."""
        return list(dict.fromkeys(path for pattern in patterns for path in self._matches(pattern)))

    def case(self, row: Row, file: Path | None = None) -> Case:
        """Returns the case in a row. Raises InputError for an invalid row, and the caller adds the file and line.

        The paths of attachments start beside the row's `file`. By default that is the experiment's case file which the
        row's place names, or else its first one.
        """
        if not isinstance(row.values, dict):
            raise InputError(Notice("case_row.not_a_case"))
        values = self.normalize_keys(row.values)
        check_own_fields(values)
        fields = self._settings.attachments
        folder = (file or self._file_of(row)).parent if fields else self._folder
        case = self._case_without_id(values, partial(read_attachments, fields=fields, folder=folder))
        given_id = reach(values, self._settings.columns.id)
        return replace(case, id=self._content_id(case) if is_empty(given_id) else normal(given_id))

    def normalize_keys(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the row with its keys spelled as in the experiment, as in "user_tier" for "User Tier".

        A key is left as it is if the row has another key with that spelling.
        """
        normalized: dict[str, Any] = {}
        for key, value in values.items():
            spelling = self._spellings.get(header_key(key), key)
            is_taken = spelling in values or spelling in normalized
            normalized[key if is_taken else spelling] = value
        return normalized

    def _file_of(self, row: Row) -> Path:
        return next((file for file in self._own_files if row.place.startswith(str(file))), self._own_files[0])

    @cached_property
    def _own_files(self) -> list[Path]:
        return self.files(self._settings.patterns) or [self._folder / "cases"]

    def _matches(self, pattern: str) -> list[Path]:
        if (self._folder / pattern).exists():
            return [self._folder / pattern]
        names = sorted(glob.glob(pattern, root_dir=self._folder, recursive=True))  # noqa: PTH207 (may be absolute)
        return [
            self._folder / name for name in names or [pattern] if not Path(name).name.startswith(_EXCEL_LOCK_PREFIX)
        ]

    def _entries(self, rows: Iterable[tuple[Row, Path | None]]) -> list[CaseEntry]:
        entries = []
        problems = Problems()
        for row, file in rows:
            with problems.collect(row.place):
                entries.append(CaseEntry(self.case(row, file), row.place))
        problems.raise_any()
        return entries

    def _claim_ids(self, entries_by_id: Mapping[str, list[CaseEntry]]) -> None:
        """Marks the ids as used. Raises InputError for an id read before, or shared by rows that are not recorded."""
        problems = Problems()
        for case_id, (first, *others) in entries_by_id.items():
            if case_id in self._places_by_id:
                problems.append(_id_clash(case_id, first.place, self._places_by_id[case_id]))
            elif others and not self._recorded:
                problems.append(_id_clash(case_id, others[0].place, first.place))
            self._places_by_id[case_id] = first.place
        problems.raise_any()

    def _case_without_id(self, values: dict[str, Any], files_in: _FilesIn) -> Case:
        """Returns the row as a simulated, scripted or plain case, with an empty id."""
        columns = self._settings.columns
        expected = reach(values, columns.expected)
        if is_empty(expected):
            expected = None
        elif self._labels:
            expected = self._labels.get(header_key(as_text(expected)), expected)
        files = files_in(values)
        is_simulated = self._goal and not (files and is_empty(reach(values, self._goal)))
        if self._goal and is_simulated and (simulated := _read_simulated(values, columns, expected, self._goal)):
            return replace(simulated, input=attached(simulated.input, files))
        if _has_turns(values):
            return _read_conversation(values, columns, expected, files_in)
        # A recorded conversation needs no input column, as its first question serves.
        question = None
        if self._recorded and reach(values, columns.input) is None:
            question = _first_question(reach(values, self._recorded))
        # A case with files needs no text, and its input column may hold their paths.
        is_only_files = files and (
            columns.input in self._settings.attachments or is_empty(reach(values, columns.input))
        )
        question = question or ("" if is_only_files else read_input(values, columns.input))
        return Case("", attached(question, files), expected, values)

    def _content_id(self, case: Case) -> str:
        """Returns an id for a row without one: a hash of its input and variables. Copies get "-2", "-3" and so on.

        The expected answer is not hashed, so correcting it keeps the id.
        """
        given = variables(with_paths(case), self._settings.columns)
        filled = {name: value for name, value in given.items() if value != ""}
        content = digest([with_secret_goal(case).hashed_input, filled], 12)
        self._copies[content] += 1
        return content if self._copies[content] == 1 else f"{content}-{self._copies[content]}"


def root(path: str) -> str:
    """Returns the top-level field of a dotted path, such as "order" for "order.id"."""
    return path.split(".")[0]


def is_variable(name: str, columns: Columns) -> bool:
    """Returns whether a field may reach the agent. The expected answer never does, under whatever name."""
    mapped = [columns.input, columns.expected, columns.id]
    reserved = {"input", "id", *SCORING_FIELDS, *OWN_FIELDS, *mapped, *map(root, mapped)}
    return not ({name, root(name)} & reserved or name.casefold().lstrip("_").startswith("expected"))


def variables(case: Case, columns: Columns) -> dict[str, Any]:
    """Returns the fields of a case, besides its input, that may reach the agent."""
    goal = case.goal_field if isinstance(case, SimulatedCase) else None
    return {name: value for name, value in case.fields.items() if is_variable(name, columns) and name != goal}


def columns_named(columns: Iterable[str], names: Sequence[str]) -> list[str]:
    """Returns the columns that match one of `names`, in the order of `names`. Case and separators are ignored.

    >>> columns_named(["Answer", "notes", "GroundTruth"], ["ground_truth", "answer"])
    ['GroundTruth', 'Answer']
    """
    columns_by_key = {_without_separators(column): column for column in columns}
    return [columns_by_key[key] for key in map(_without_separators, names) if key in columns_by_key]


def as_messages(value: Any) -> list[Message] | None:
    """Returns the value as chat messages, which a cell may hold as text. Returns None for anything else."""
    items = from_cell(value)
    if not isinstance(items, list) or not items:
        return None
    messages = []
    for item in items:
        if not isinstance(item, dict) or "role" not in item:
            return None
        is_number = isinstance(item.get("content"), (int, float))
        messages.append({**item, "content": as_text(item["content"])} if is_number else item)
    return messages


def read_input(values: Mapping[str, Any], column: str) -> str | list[Message]:
    """Returns a row's input, as text or chat messages. Raises InputError if it is missing, empty or neither."""
    value = reach(values, column)
    if value is None and root(column) not in values:
        raise InputError(Notice("case_row.no_input", name=column, advice=suggest(column, values, "fields")))
    if is_empty(value) or value == []:
        raise InputError(Notice("case_row.empty", name=column))
    if messages := as_messages(value):
        return ParsedInput(messages, value) if isinstance(from_json(value), str) else messages
    if _is_parts(from_cell(value)):
        return ParsedInput([{"role": "user", "content": from_cell(value)}], as_text(value))
    if isinstance(value, list) and conversation_in(value):
        try:
            if messages := to_openai(value):
                return messages
        except UnknownShape as error:
            raise InputError(Notice("case_row.unknown_shape", name=column, cause=str(error))) from None
    if isinstance(value, (list, dict)):
        raise InputError(Notice("case_row.not_text", name=column))
    return as_text(value)


def _is_parts(value: Any) -> bool:
    """Returns whether a value is one message's content in parts, as in [{"type": "text", "text": "Hi"}]."""
    if not isinstance(value, list) or not all(isinstance(part, dict) and "type" in part for part in value):
        return False
    kinds = {as_text(part["type"]) for part in value}
    return kinds <= _PART_TYPES and bool(text_in(value) or media_in([{"role": "user", "content": value}]))


def _first_question(recorded: Any) -> str | list[Message] | None:
    """Returns the user's first message in a recorded conversation of any shape."""
    # The unconverted messages are tried first: a case's id is a hash of this text, and must not change.
    for messages in (as_messages(recorded) or [], to_openai_where_known(conversation_in(recorded) or [])):
        for message in messages:
            if isinstance(message, dict) and message.get("role") == "user" and message.get("content"):
                text = as_text(message["content"])
                return ParsedInput([message], text) if isinstance(message["content"], list) else text
    return None


def _has_turns(values: Mapping[str, Any]) -> bool:
    turns = values.get("turns")
    if isinstance(turns, str):
        return turns.lstrip().startswith("[")
    return isinstance(turns, list) and bool(turns)


def _read_conversation(values: Mapping[str, Any], columns: Columns, expected: Any, files_in: _FilesIn) -> Conversation:
    """Returns the scripted conversation in a row that has `turns`.

    If the row also has an input, that input is the first turn. The row's `expected` applies to the last turn, unless
    that turn has an expected answer. An assistant message in the list is the reference reply to the turn before it.
    The row's attachments go with the first turn.
    """
    items = from_cell(values["turns"])
    if not isinstance(items, list):
        raise InputError(Notice("case_row.turns_not_a_list"))
    fields = {name: value for name, value in values.items() if name != "turns"}
    first_input = reach(values, columns.input)
    opening = [] if is_empty(first_input) else [{"input": first_input}]
    turns: list[Turn] = []
    # The numbers in errors are positions in the row's list, so the opening is number 0.
    for number, item in enumerate(opening + items, 1 - len(opening)):
        if not isinstance(item, dict):
            item = {"input": item}
        if item.get("role") == "assistant" and turns and not turns[-1].reference:
            turns[-1] = replace(turns[-1], reference=_text_or_none(item.get("content")))
        elif item.get("role", "user") == "user":
            files = files_in(item) if turns else files_in(values) + files_in(item)
            turns.append(_read_turn(item, fields, columns, number, files))
        else:
            raise InputError(Notice("case_row.turn_role", number=number))
    if not turns:
        raise InputError(Notice("case_row.empty", name="turns"))
    if turns[-1].case.expected is None:
        turns[-1] = replace(turns[-1], case=replace(turns[-1].case, expected=expected))
    turns = [_with_reference(turn) for turn in turns]
    messages = [message for turn in turns for message in turn.case.messages]
    original = [message for turn in turns for message in Case("", turn.case.hashed_input).messages]
    if original != messages:
        messages = ParsedInput(messages, original)
    return Conversation("", messages, turns[-1].case.expected, fields, tuple(turns))


def _read_turn(
    item: Mapping[str, Any], shared_fields: Mapping[str, Any], columns: Columns, number: int, files: list[Part]
) -> Turn:
    """Returns one user turn, whose keys override the conversation's `shared_fields`. `number` is for errors."""
    text_key = next((key for key in (*_TURN_TEXT_KEYS, columns.input) if not is_empty(item.get(key))), None)
    if not text_key and not files:
        raise InputError(Notice("case_row.turn_empty", number=number))
    if misplaced := item.keys() & {"tool_faults", "tool_results"}:
        raise InputError(Notice("case_row.turn_misplaced", number=number, name=min(misplaced)))
    fields = {**shared_fields, "correction": None}
    for name, value in item.items():
        if name not in (text_key, "role"):
            fields[TURN_METRICS_FIELD if name == "metrics" else name] = value
    answers = (reach(item, columns.expected), item.get("expected"))
    expected = next((answer for answer in answers if not is_empty(answer)), None)
    case = Case("", attached(read_input(item, text_key) if text_key else "", files), expected, fields)
    return Turn(case, _text_or_none(item.get("reference")), _text_or_none(item.get("correction")))


def _with_reference(turn: Turn) -> Turn:
    """Returns the turn with a reference reply: the one that it has, or else its expected answer if that is text."""
    if turn.reference:
        return turn
    return replace(turn, reference=turn.case.expected if isinstance(turn.case.expected, str) else None)


def _read_simulated(values: Mapping[str, Any], columns: Columns, expected: Any, field: str) -> SimulatedCase | None:
    """Returns the case for a simulated user whose goal is in `field`. None for an ordinary row, with no goal."""
    first_input = reach(values, columns.input)
    has_input = not is_empty(first_input) and first_input != []
    goal = reach(values, field)
    if is_empty(goal):
        if has_input or _has_turns(values):
            return None
        advice = Notice("case_row.fill_one_in") if field in values else suggest(field, values, "fields")
        raise InputError(Notice("case_row.no_goal", goal=field, input=columns.input, advice=advice))
    if _has_turns(values):
        raise InputError(Notice("case_row.turns_and_goal", goal=field))
    opening = read_input(values, columns.input) if has_input else ""
    goal_field = field if field in values else root(field)
    return SimulatedCase("", opening, expected, values, as_text(goal).strip(), goal_field)


def _as_attempts(entries: list[CaseEntry]) -> CaseEntry:
    """Merges recorded rows that share an id into one case."""
    first = entries[0].case
    rows = tuple(entry.case for entry in entries)
    return CaseEntry(RecordedAttempts(first.id, first.input, first.expected, first.fields, rows), entries[0].place)


def _id_clash(case_id: str, place: str, earlier_place: str) -> str:
    return at(place, Notice("case_row.id_clash", id=case_id, other=earlier_place))


def _text_or_none(value: Any) -> str | None:
    if _is_parts(value):
        return text_in(value)
    return None if is_empty(value) else as_text(value)


def _without_separators(name: str) -> str:
    return re.sub("[ -]", "", header_key(name))
