"""What a case can hold beyond one input and its expected answer. The file has three parts:

1. The kinds of case with several steps: scripted conversations, simulated users, and repeated recordings.
2. promptvet's own fields, `promptvet_*`, which say where a case came from and whether it has been reviewed.
   `cases generate` writes drafts: cases from an LLM, which a person has yet to approve or reject.
3. Selecting cases by a field, for `--where` and for slices. A slice is the cases that share one value of a field.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from promptvet.cases.files import header_key
from promptvet.config.approval import APPROVED, IMPORTED_FIELD, STATUS_FIELD
from promptvet.errors import InputError, some, suggest
from promptvet.notices import Notice
from promptvet_metrics import Case
from promptvet_metrics.records import Message, from_cell, is_empty, normal, quote, wrap_in_list
from promptvet_metrics.rubrics import RUBRICS

# --- Cases with several steps ---

TURN_METRICS_FIELD = "turn_metrics"
"""The field that holds a single turn's metrics. The field `metrics` holds those of the whole conversation."""


@dataclass(frozen=True)
class Turn:
    """One user message in a scripted conversation.

    Attributes:
        case: The turn's input and expected answer. Its fields are the conversation's, overridden by the turn's.
        reference: An example of a correct reply to the message.
        correction: What the user says next if the agent's reply is wrong.
    """

    case: Case
    reference: str | None
    correction: str | None


@dataclass(frozen=True)
class Conversation(Case):
    """A case of several scripted turns. Its `input` is all of the user's messages."""

    turns: tuple[Turn, ...] = ()


@dataclass(frozen=True, kw_only=True)
class LabelledAnswer(Case):
    """A row of a label file, as a case for a judge. `expected` is its label.

    The judge is given only the case that was `answered`. `options` are those of the metric whose rubric is tested.
    """

    answered: Case
    options: dict[str, Any]

    def options_with(self, rubric: str) -> dict[str, Any]:
        """Returns the metric's options with a rubric of its own, which replaces a ready-made one that stands alone."""
        if "value" in self.options:
            return self.options | {"value": rubric}
        if rubric in RUBRICS[self.options["rubric"]]:
            return self.options
        return self.options | {"value": rubric, "rubric": None}


@dataclass(frozen=True)
class SimulatedCase(Case):
    """A conversation in which an LLM plays the user. `input` is the first message, and may be empty.

    Attributes:
        goal: What the simulated user wants. The agent must not see it.
        goal_field: The name of the field that `goal` was read from.
    """

    goal: str = ""
    goal_field: str = ""

    def user_calls(self, turns: int) -> int:
        """Returns the most calls to the simulated user: one per turn, and one to open if `input` is empty."""
        return turns if self.input else turns + 1

    def for_agent(self, messages: list[Message]) -> Conversation:
        """Returns the conversation so far as the agent may see it: with neither the goal nor what is expected."""
        fields = {name: value for name, value in self.fields.items() if name != self.goal_field}
        return Conversation(self.id, messages, None, fields)


@dataclass(frozen=True)
class RecordedAttempts(Case):
    """A case that was recorded several times, as `rows` with one id. Its input and fields are the first row's."""

    rows: tuple[Case, ...] = ()


def with_secret_goal(case: Case) -> Case:
    """Returns the case with a simulated user's goal appended to its input. Any other case is returned unchanged.

    The result must never reach the agent, which has to find out the goal by talking. It is for hashing, matching and
    recording cases, as simulated cases may differ only in their goals.
    """
    if not isinstance(case, SimulatedCase):
        return case
    return Case(case.id, f"{case.hashed_text}\n{case.goal}".strip(), case.expected, case.fields)


def rows_of(case: Case) -> tuple[Case, ...]:
    """Returns a case's recorded attempts, or else just the case."""
    return case.rows if isinstance(case, RecordedAttempts) else (case,)


def steps_of(case: Case) -> list[Case]:
    """Returns each part of a case that is scored by itself: every turn of every row."""
    steps = []
    for row in rows_of(case):
        if isinstance(row, Conversation):
            steps += [turn.case for turn in row.turns]
        else:
            steps.append(row)
    return steps


# --- promptvet's own fields ---

# The names of the fields. Those that the search reads too, STATUS_FIELD and IMPORTED_FIELD, are in `config.approval`.
SOURCE_FIELD = "promptvet_source"
"""The id of the case that this one was derived from."""
GENERATOR_FIELD = "promptvet_generator"
"""The model that wrote the case. The field stays after approval, so that a verdict can count generated cases."""
LABELLED_BY_FIELD = "promptvet_labelled_by"
"""Who wrote the expected answer: BY_MODEL, or BY_PERSON once someone has changed it."""
TESTS_FIELD = "promptvet_tests"
"""The rule or passage that a draft tests."""
PASSAGE_FIELD = "promptvet_passage"
"""A hash of the passage of a document that a draft was written from. Later runs recognise the passage by it."""
KIND_FIELD = "promptvet_kind"
"""The kind of input: ordinary, borderline, out-of-scope or misleading."""
DOUBT_FIELD = "promptvet_doubt"
"""The answer that a second, blind LLM call gave to a draft, if it disagrees with the expected answer."""
CHECKED_FIELD = "promptvet_checked"
"""Whether a person kept or corrected an expected answer that a search had doubted."""
OWN_FIELDS = (
    STATUS_FIELD,
    SOURCE_FIELD,
    GENERATOR_FIELD,
    LABELLED_BY_FIELD,
    TESTS_FIELD,
    PASSAGE_FIELD,
    KIND_FIELD,
    DOUBT_FIELD,
    CHECKED_FIELD,
    IMPORTED_FIELD,
)

# The values of STATUS_FIELD. A case without it is approved.
DRAFT = "draft"
REJECTED = "rejected"
STATUSES = (DRAFT, APPROVED, REJECTED)
# The values of LABELLED_BY_FIELD.
BY_MODEL = "model"
BY_PERSON = "person"


def status_of(case: Case) -> str:
    """Returns DRAFT, APPROVED or REJECTED."""
    return _status(case.fields)


def source_of(case: Case) -> str | None:
    """Returns the id of the case that this one was derived from, if any."""
    source = case.fields.get(SOURCE_FIELD)
    return None if is_empty(source) else normal(source)


def is_generated(case: Case) -> bool:
    """Returns whether a model wrote the case."""
    return not is_empty(case.fields.get(GENERATOR_FIELD))


def check_own_fields(row: Mapping[str, Any]) -> None:
    """Raises InputError for a mistake in promptvet's own fields, which could let a draft pass as approved."""
    for name in row:
        looks_like_ours = str(name).casefold().startswith("promptv") and name not in OWN_FIELDS
        if looks_like_ours and (meant := get_close_matches(name.casefold(), OWN_FIELDS, 1, cutoff=0.85)):
            raise InputError(Notice("case_row.mistyped_field", name=name, meant=meant[0]))
    if _status(row) not in STATUSES:
        raise InputError(Notice("case_row.bad_status", name=STATUS_FIELD, status=quote(row[STATUS_FIELD])))
    if isinstance(row.get(SOURCE_FIELD), (list, dict)):
        raise InputError(Notice("case_row.bad_source", name=SOURCE_FIELD))


def _status(row: Mapping[str, Any]) -> str:
    status = row.get(STATUS_FIELD)
    return APPROVED if is_empty(status) else normal(status, ignore_case=True)


# --- Selecting cases by a field ---

NO_VALUE = "(none)"
"""The name of the slice of the cases whose field is empty."""


def slice_value(case: Case, field: str) -> str:
    """Returns the slice that a case is in for a field, which is NO_VALUE if the field is empty."""
    value = case.get(field)
    return NO_VALUE if is_empty(value) else normal(value)


def field_named(name: str, cases: Sequence[Case], option: str) -> str:
    """Returns a field's name as the cases spell it, such as "Tier" for "tier".

    Raises InputError if no case has the field. The error names the command-line `option` that gave the name.
    """
    if any(case.get(name) is not None for case in cases):
        return name
    spellings = {header_key(field): field for case in cases for field in case.fields}
    if header_key(name) not in spellings:
        advice = suggest(name, spellings.values(), "fields")
        raise InputError(Notice("input.no_case_has", place=option, name=name, advice=advice))
    return spellings[header_key(name)]


def parse_assignment(text: str, option: str) -> tuple[str, str]:
    """Returns the field and the value in "FIELD=VALUE". Raises InputError, naming `option`, for any other text."""
    name, equals, value = text.partition("=")
    if not equals or not name.strip():
        raise InputError(Notice("option.not_an_assignment", option=option, text=text))
    return name.strip(), value


def filter_cases(cases: Sequence[Case], conditions: Sequence[str]) -> list[Case]:
    """Returns the cases that meet the `--where` conditions.

    Values of one field are alternatives, and different fields must all match: `["tier=1", "tier=2", "lang=en"]` selects
    the English cases of tier 1 or 2.

    Raises InputError for a field or value that no case has, or if no case is left.
    """
    wanted = defaultdict(set)
    for condition in conditions:
        name, value = parse_assignment(condition, "--where")
        wanted[field_named(name, cases, "--where")].add(normal(value))
    chosen = list(cases)
    for name, values in wanted.items():
        present = {value for case in cases for value in _values_of(case, name)}
        if unknown := values - present:
            known = some(sorted(present))
            raise InputError(Notice("option.where_unknown_value", name=name, value=min(unknown), values=known))
        chosen = [case for case in chosen if values & _values_of(case, name)]
    if not chosen:
        raise InputError(Notice("option.where_too_strict"))
    return chosen


def _values_of(case: Case, name: str) -> set[str]:
    """Returns a field's value or, for a list such as tags, each of its items."""
    value = case.id if name == "id" else from_cell(case.get(name))
    items = wrap_in_list(value)
    return {"" if is_empty(item) else normal(item) for item in items}
