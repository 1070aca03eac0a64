"""The values that metrics compare: text, JSON, spreadsheet cells, and the `{{field}}` placeholders in them."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from promptvet_metrics.reasons import Reason
from promptvet_metrics.records import Case

MAX_DEPTH = 100
TRUTHS = {
    **dict.fromkeys(("true", "yes", "y", "是", "对"), True),
    **dict.fromkeys(("false", "no", "n", "否", "不是", "错"), False),
}
# A spreadsheet turns a typed `true` into `TRUE`.
SHEET_TRUTHS = ("TRUE", "FALSE")
PLACEHOLDER = re.compile(r"\{\{ *(\w[\w .-]*?) *\}\}")

# Text that starts like a list of quoted items, or has commas between brackets.
_LIST_LIKE = re.compile(r"\s*\[(?:\s*[\"'“‘{].*|[^\[\]]*[,，、][^\[\]]*\]\s*)", re.DOTALL)


def as_text(value: Any) -> str:
    """Returns a string as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def normal(value: Any, ignore_case: bool = False) -> str:
    """Returns a value as the text that is compared: trimmed, and in Unicode's composed form."""
    text = unicodedata.normalize("NFC", as_text(value)).strip()
    return text.casefold() if ignore_case else text


def truth(value: Any) -> bool | None:
    """Returns the boolean that a cell means, or None if it is not a word for yes or no."""
    return TRUTHS.get(normal(value, ignore_case=True))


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
    """Returns whether a text has more Chinese characters than other words, so English names in it do not matter."""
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


def whole_characters(value: Any) -> Any:
    """Returns a JSON value with each lone surrogate replaced by "?".

    One is left where an emoji is cut in half, and it cannot be stored.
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


def from_cell(value: Any) -> Any:
    """Returns the list or object that a spreadsheet cell holds as JSON text, and any other value as it is."""
    if isinstance(value, str) and value.strip()[:1] + value.strip()[-1:] in ("[]", "{}"):
        try:
            return parse_json(value)
        except ValueError:
            return value
    return value


def as_list(value: Any) -> list[Any]:
    """Returns a list from a list, a cell that holds one, or a single item. Raises ValueError for a malformed one."""
    value = from_cell(value)
    if isinstance(value, str) and _LIST_LIKE.fullmatch(value):
        raise ValueError(f'{quote(value)} is not a JSON list. Write it with straight double quotes: ["a", "b"]')
    return value if isinstance(value, list) else [value]


def as_phrases(value: Any) -> list[str]:
    """Returns a list of texts to look for. Raises ValueError for a blank one, which would be found everywhere."""
    items = as_list(value)
    if any(is_empty(item) or isinstance(item, (list, Mapping)) for item in items):
        raise ValueError(f"every item of {as_text(items)} must be text that is not blank. Quote it or remove it")
    return [normal(item) for item in items]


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
