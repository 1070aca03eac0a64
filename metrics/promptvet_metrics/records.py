"""The data that metrics work on, and the helpers for that data which all of promptvet shares.

A metric reads a `Case` (one test input) and a `Transcript` (what the agent did with it), and returns a `Score`. After
these records come helpers for text, for JSON values, for spreadsheet cells, and for `{{field}}` placeholders.

    >>> case = Case("1", "Where is my parcel?", expected="shipping", fields={"order": {"id": 42}})
    >>> fill("Order {{order.id}} goes to {{expected}}", case)
    'Order 42 goes to shipping'
"""

import ast
import hashlib
import json
import math
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from promptvet_metrics.reasons import Reason

Message = dict[str, Any]
"""A chat message in OpenAI's format."""

Part = dict[str, Any]
"""One part of a message's content, such as a text or an image."""

ATTACHMENT_MARK = re.compile(r" ?\[attachment \d{20}\]")
"""What stands for an attachment in a hashed text. It is a number, so that fuzzy matching never overlooks it."""

REPLY_GAP = "\n\n"
"""What separates the replies of a conversation where they are joined into one text."""


class MetricError(Exception):
    """Raised when a metric cannot score a case. That is an error, never a score of 0."""


class ParsedInput(list[Message]):
    """Messages that were parsed out of a case's input. Stored hashes cover the `original`, and not the messages."""

    # `original` has a default, as `dataclasses.asdict` rebuilds a list from its items alone.
    def __init__(self, messages: Iterable[Message], original: str | list[Message] = "") -> None:
        super().__init__(messages)
        self.original = original


@dataclass(frozen=True)
class Case:
    """One test case: an input, which is a text or a conversation, and the expected answer.

    `fields` holds the other columns of the case's row in its file.
    """

    id: str
    input: str | list[Message]
    expected: Any = None
    fields: Mapping[str, Any] = field(default_factory=dict)

    @property
    def messages(self) -> list[Message]:
        """The input as chat messages."""
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input

    @property
    def attachments(self) -> list[Part]:
        """The images and PDFs that go with the input, each with its `path`. See `attachments.py`."""
        if isinstance(self.input, str):
            return []
        return [part for message in self.input for part in wrap_in_list(message.get("content")) if is_attachment(part)]

    @property
    def attachment_marks(self) -> str:
        """A text that identifies the attachments by their content, or "" if there are none."""
        return "".join(f" [attachment {int(part['sha256'][:16], 16):020}]" for part in self.attachments)

    @property
    def text(self) -> str:
        """The input as text, without its attachments. A conversation has one line for each turn."""
        if isinstance(self.input, str):
            return self.input
        if len(self.input) == 1 and self.attachments:
            return text_in(self.input)
        return "\n".join(f"{message['role']}: {text_in(message)}" for message in self.input)

    @property
    def hashed_input(self) -> str | list[Message]:
        """The input in the form that ids, locks and baseline files hash, which must never change."""
        if marks := self.attachment_marks:
            return self.text + marks
        return self.input.original if isinstance(self.input, ParsedInput) else self.input

    @property
    def hashed_text(self) -> str:
        """`hashed_input` as text, which must never change either. It is not for a model to read."""
        if isinstance(self.hashed_input, str):
            return self.hashed_input
        return "\n".join(f"{message['role']}: {message.get('content') or ''}" for message in self.hashed_input)

    def get(self, name: str) -> Any:
        """Returns a field by name or dotted path, or None if the case lacks it."""
        return reach({**self.fields, "id": self.id, "input": self.text, "expected": self.expected}, name)


@dataclass(frozen=True)
class Transcript:
    """What an agent did with a case. Usage and cost are None where they are unknown.

    Attributes:
        output: The final answer.
        messages: The chat messages of the attempt, with the agent's tool calls and their results.
        data: Any other values that the agent reports, for metrics to read.
        input_tokens: Includes the tokens read from the provider's prompt cache, and those written to it.
        output_tokens: Includes the thinking. `reasoning_tokens` is that part, where a chat API reports it.
        truncated: Whether the output was cut short.
        model: The model that the agent says it used.
        tools: The tools that were declared to the agent, in OpenAI's format.
        answered_at: When the last reply came, in seconds since the epoch.
        replies: For a conversation that is scored as a whole, all the agent's replies. `output` is the last, or the
            last two if either may be the answer.
        out_of_turns: Whether the conversation reached its turn limit while the user still had more to say.
    """

    output: str
    messages: list[Message] = field(default_factory=list)
    data: Mapping[str, Any] = field(default_factory=dict)
    input_tokens: int | None = None
    output_tokens: int | None = None
    usd: float | None = None
    latency_ms: float | None = None
    truncated: bool = False
    model: str | None = None
    tools: list[dict[str, Any]] = field(default_factory=list)
    cached_input_tokens: int | None = None
    cache_write_tokens: int | None = None
    answered_at: float | None = field(default=None, compare=False)
    reasoning_tokens: int | None = field(default=None, compare=False)
    replies: tuple[str, ...] = ()
    out_of_turns: bool = False


@dataclass(frozen=True)
class Score:
    """A number from 0 to 1, and a reason that says what to fix.

    `judges` holds each LLM judge's score, by model, and `fields` the score of each field of a structured answer.
    A built-in metric's reason is a `Reason`, which can be translated. A judge's or a user's words are plain text.
    """

    value: float
    reason: str = ""
    judges: Mapping[str, float] = field(default_factory=dict, hash=False)
    fields: Mapping[str, float] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        if not 0 <= self.value <= 1:
            raise ValueError(Reason("metric_error.score_range", value=self.value))
        object.__setattr__(self, "value", float(self.value))
        # `str` leaves a Reason as it is.
        object.__setattr__(self, "reason", storable(str(self.reason)))


def is_attachment(part: Any) -> bool:
    """Returns whether a part of a message is a reference to an attached file."""
    match part:
        case {"type": "attachment", "field": str(), "path": str(), "media_type": str(), "sha256": str(sha256)}:
            return bool(re.fullmatch("[0-9a-f]{64}", sha256))
    return False


def reach(row: Mapping[str, Any], path: str) -> Any:
    """Returns the value under a key, or else along a dotted path of keys and list positions. None if it is absent."""
    if path in row:
        return row[path]
    value: Any = row
    for step in path.split("."):
        if isinstance(value, Mapping):
            value = value.get(step)
        elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            return None
    return value


def labels_of(cases: Sequence[Case]) -> dict[str, str]:
    """Returns the class label of each case, by id. The label is `expected`, as text.

    If there are more than half as many labels as cases, the task is not classification, and every label is "".
    """
    labels = {case.id: "" if case.expected is None else str(case.expected).strip() for case in cases}
    if 2 * len(set(labels.values())) > len(cases):
        return dict.fromkeys(labels, "")
    return labels


# --- Text ---


def as_text(value: Any) -> str:
    """Returns a string as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def text_in(content: Any) -> str:
    """Returns the text in a message, or in its parts, in any provider's format. Pictures and calls are left out."""
    if isinstance(content, list):
        return "\n".join(filter(None, map(text_in, content)))
    if not isinstance(content, Mapping):
        return "" if content is None else as_text(content)
    inner = next((content[key] for key in ("text", "content", "parts") if content.get(key) is not None), None)
    is_data = isinstance(inner, Mapping) and not text_in(inner)
    return as_text(inner) if is_data else text_in(inner)


def storable(text: str) -> str:
    """Returns a text or a `Reason` with "?" for each lone surrogate, which cannot be stored or printed as UTF-8."""
    cleaned = text.encode(errors="replace").decode()
    if cleaned == text:
        return text
    return text.map_text(storable) if isinstance(text, Reason) else cleaned


def normal(value: Any, ignore_case: bool = False) -> str:
    """Returns a value as the text that is compared: trimmed, and in Unicode's composed form."""
    text = unicodedata.normalize("NFC", as_text(value)).strip()
    return text.casefold() if ignore_case else text


def is_empty(value: Any) -> bool:
    """Returns whether a value is missing or blank. An empty list, 0 and false are not empty."""
    return value is None or (isinstance(value, str) and not value.strip())


def excerpt(value: Any, limit: int = 120) -> str:
    """Returns a value as text for a message, cut with an ellipsis after `limit` characters."""
    text = normal(value)
    return f"{text[:limit]}…" if len(text) > limit else text


def quote(value: Any, limit: int = 120) -> str:
    """Returns a value's excerpt in double quotes."""
    return f'"{excerpt(value, limit)}"'


def one_line(text: str) -> str:
    """Returns the text with each run of whitespace as one space."""
    return " ".join(text.split())


def is_chinese(text: str) -> bool:
    """Returns whether Chinese characters outnumber Latin words and kana. A few English names do not tip the count."""
    characters = re.findall(r"[\u4e00-\u9fff]", text)
    other_words = re.findall(r"[A-Za-z]+|[\u3040-\u30ff]", text)
    return len(characters) > len(other_words)


def numbered(items: Iterable[str]) -> str:
    """Returns the items as a numbered list, one on each line."""
    return "\n".join(f"{number}. {item}" for number, item in enumerate(items, 1))


def listed(values: Iterable[Any]) -> str:
    """Returns the values as text, with commas between them."""
    return ", ".join(map(normal, values))


def join_reasons(reasons: Sequence[Reason]) -> Reason:
    """Returns one or more reasons as one, with semicolons between them."""
    return reasons[0] if len(reasons) == 1 else Reason("list.semicolons", items=list(reasons))


# --- JSON values ---

# The deepest nesting of lists and objects that is accepted. It keeps recursive code within Python's stack.
MAX_DEPTH = 100


def parse_json(text: str) -> Any:
    """Parses strict JSON, which has no NaN or Infinity. Raises ValueError if it is invalid or too deeply nested."""

    def refuse(constant: str) -> None:
        raise ValueError(Reason("json.parse_constant", name=constant))

    try:
        value = json.loads(text, parse_constant=refuse)
    except RecursionError:
        raise ValueError(Reason("json.parse_depth")) from None
    if is_too_deep(value):
        raise ValueError(Reason("json.parse_depth"))
    return value


def replace_surrogates(value: Any) -> Any:
    """Returns a JSON value with each lone surrogate replaced by "?".

    Cutting an emoji in half leaves a lone surrogate, which cannot be stored as UTF-8.
    """
    return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))


def is_too_deep(value: Any) -> bool:
    """Returns whether lists and objects are nested past the limit. It does not recurse, so any depth is safe."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, (list, dict))]
        if not containers:
            return False
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    return True


def same_json(left: Any, right: Any, ignore_case: bool = False) -> bool:
    """Returns whether two JSON values are equal. Key order is ignored, 5 equals 5.0, and true is not 1."""
    if isinstance(left, Mapping) and isinstance(right, Mapping):
        return left.keys() == right.keys() and all(same_json(left[key], right[key], ignore_case) for key in left)
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(
            same_json(item, right[index], ignore_case) for index, item in enumerate(left)
        )
    if isinstance(left, str) and isinstance(right, str):
        return normal(left, ignore_case) == normal(right, ignore_case)
    return isinstance(left, bool) == isinstance(right, bool) and bool(left == right)


def wrap_in_list(value: Any) -> list[Any]:
    """Returns a list as it is, and any other value as a list of one."""
    return value if isinstance(value, list) else [value]


def digest(value: Any, length: int = 16) -> str:
    """Returns a hash of a JSON value. Stored files hold these hashes, so the method must never change."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:length]


# --- Spreadsheet cells, in which booleans, lists and objects all arrive as text ---

TRUTHS = {
    **dict.fromkeys(("true", "yes", "y", "是", "对"), True),
    **dict.fromkeys(("false", "no", "n", "否", "不是", "错"), False),
}
# A spreadsheet turns a typed `true` into `TRUE`.
SHEET_TRUTHS = ("TRUE", "FALSE")

# Text that was probably meant as a list: it starts like a list of quoted items, or has commas between brackets.
_LIST_LIKE = re.compile(r"\s*\[(?:\s*[\"'“‘{].*|[^\[\]]*[,，、][^\[\]]*\]\s*)", re.DOTALL)

# How a container starts as Python prints it. (1, 2) and {1, 2} are more likely mathematics.
_PRINTED_START = re.compile(r"""\[|[({]\s*['"]|\{\s*-?\d+:""")
# A quoted text, or the gap between two items, where NumPy prints no comma.
_TEXT_OR_GAP = re.compile(
    r"""(?P<text>'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|(?<=[\w.'")\]}])\s++(?=[\w'"(\[{]|-\d)"""
)
# The types whose values print as a call, as in array(['a'], dtype=object).
_PRINTED_TYPE = re.compile(r"np\.\w+|array|list|Timestamp")
_PRINTED_NAMES = {"nan": None, "np.nan": None, "NaT": None, "np.True_": True, "np.False_": False}
# Python's parser warns of oddities in code, but a cell is not the user's code.
warnings.filterwarnings("ignore", module="<cell>")


def truth(value: Any) -> bool | None:
    """Returns the boolean that a cell means, or None if it is not a word for yes or no."""
    return TRUTHS.get(normal(value, ignore_case=True))


def from_json(value: Any) -> Any:
    """Returns the list or object that a text holds as JSON, and any other value as it is.

    Use it for whatever a model or an agent said, and for what is hashed. For a user's data, use `from_cell`.
    """
    if isinstance(value, str) and value.strip()[:1] + value.strip()[-1:] in ("[]", "{}"):
        with suppress(ValueError):
            return parse_json(value)
    return value


def from_cell(value: Any) -> Any:
    """Returns the list or object that a cell holds, as JSON or as pandas writes it, and any other value as it is.

    >>> from_cell('["a", "b"]'), from_cell("['a', 'b']"), from_cell("['a' 'b']"), from_cell("[see above]")
    (['a', 'b'], ['a', 'b'], ['a', 'b'], '[see above]')
    """
    value = from_json(value)
    text = value.strip() if isinstance(value, str) else ""
    if _PRINTED_START.match(text) and text.endswith(("]", "}", ")")):
        with_commas = _TEXT_OR_GAP.sub(lambda match: match["text"] or ",", text)
        with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
            parsed = _printed_value(ast.parse(with_commas, "<cell>", "eval").body)
            if isinstance(parsed, (list, dict)) and not is_too_deep(parsed):
                return parsed
    return value


def _printed_value(node: ast.expr | None) -> Any:
    """Returns the JSON value that Python printed as this expression. Nothing is run. Raises ValueError."""
    match node:
        case ast.List() | ast.Tuple() | ast.Set():
            return [_printed_value(item) for item in node.elts]
        case ast.Dict():
            pairs = zip(node.keys, node.values, strict=True)
            return {as_text(_printed_value(key)): _printed_value(item) for key, item in pairs}
        case ast.Call(args=[argument]) if _PRINTED_TYPE.fullmatch(ast.unparse(node.func)):
            return _printed_value(argument)
        case ast.Name() | ast.Attribute() if ast.unparse(node) in _PRINTED_NAMES:
            return _PRINTED_NAMES[ast.unparse(node)]
        case ast.Constant() | ast.UnaryOp():
            value = ast.literal_eval(node)
            if isinstance(value, str):
                return storable(value)
            if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
                return value
    raise ValueError("not a JSON value")


def as_list(value: Any) -> list[Any]:
    """Returns a list from a list, a cell that holds one, or a single item. Raises ValueError for a malformed one."""
    value = from_cell(value)
    if isinstance(value, str) and _LIST_LIKE.fullmatch(value):
        raise ValueError(Reason("metric_option.not_a_list", value=quote(value)))
    return wrap_in_list(value)


def as_phrases(value: Any) -> list[str]:
    """Returns a list of texts to look for. Raises ValueError for a blank one, which would be found everywhere."""
    items = as_list(value)
    if any(is_empty(item) or isinstance(item, (list, Mapping)) for item in items):
        raise ValueError(Reason("metric_option.blank_item", items=as_text(items)))
    return [normal(item) for item in items]


# --- Placeholders ---

# `{{name}}`, which stands for a field of the case. The group is the name.
PLACEHOLDER = re.compile(r"\{\{ *(\w[\w .-]*?) *\}\}")


def fields_in(template: Any) -> list[str]:
    """Returns the names of the placeholders in a text, or at any depth of a list or an object."""
    if isinstance(template, Mapping):
        template = list(template.values())
    if isinstance(template, list):
        return [name for item in template for name in fields_in(item)]
    return PLACEHOLDER.findall(template) if isinstance(template, str) else []


def fill(template: Any, case: Case, escape: Callable[[str], str] = str) -> Any:
    """Returns the template with its placeholders replaced by the case's fields, in one pass.

    A text that is only a placeholder keeps the field's type. Elsewhere, `escape` is applied to the field's text.
    """
    if isinstance(template, Mapping):
        return {key: fill(item, case, escape) for key, item in template.items()}
    if isinstance(template, list):
        return [fill(item, case, escape) for item in template]
    if not isinstance(template, str):
        return template
    if whole := PLACEHOLDER.fullmatch(template):
        return case.get(whole[1])
    return PLACEHOLDER.sub(lambda match: escape(as_text(case.get(match[1]))), template)
