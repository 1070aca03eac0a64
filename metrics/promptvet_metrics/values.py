"""Text, JSON values and the `{{field}}` placeholders in them."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from promptvet_metrics.records import Case

MOST_DEPTH = 100
TRUTHS = dict.fromkeys(("true", "yes", "y", "是", "对"), True) | dict.fromkeys(
    ("false", "no", "n", "否", "不是", "错"), False
)
# A spreadsheet turns a typed `true` into `TRUE`.
SHEET_TRUTHS = ("TRUE", "FALSE")
PLACEHOLDER = re.compile(r"\{\{ *(\w[\w .-]*?) *\}\}")


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def normal(value: Any, ignore_case: bool = False) -> str:
    """Text as it is compared: trimmed, and in Unicode's composed form."""
    text = unicodedata.normalize("NFC", as_text(value)).strip()
    return text.casefold() if ignore_case else text


def truth(value: Any) -> bool | None:
    """What a cell says, where a boolean is wanted. None if it is no word for yes or no."""
    return TRUTHS.get(normal(value, ignore_case=True))


def is_empty(value: Any) -> bool:
    """Missing or blank. An empty list, 0 and false are values."""
    return value is None or (isinstance(value, str) and not value.strip())


def quote(value: Any, limit: int = 120) -> str:
    text = normal(value)
    return f'"{text[:limit]}…"' if len(text) > limit else f'"{text}"'


def one_line(text: str) -> str:
    return " ".join(text.split())


def is_chinese(text: str) -> bool:
    """Whether it has more Chinese characters than other words, as a text with English names in it does."""
    return len(re.findall(r"[\u4e00-\u9fff]", text)) > len(re.findall(r"[A-Za-z]+|[\u3040-\u30ff]", text))


def numbered(items: Iterable[str]) -> str:
    return "\n".join(f"{number}. {item}" for number, item in enumerate(items, 1))


def listed(values: Iterable[Any]) -> str:
    return ", ".join(map(normal, values))


def parse_json(text: str) -> Any:
    """Reads strict JSON, which has no NaN or Infinity. Raises ValueError."""

    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not a JSON value")

    try:
        value = json.loads(text, parse_constant=refuse)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    if is_too_deep(value):
        raise ValueError("nested too deeply")
    return value


def whole_characters(value: Any) -> Any:
    """Half of a surrogate pair, which is left where an emoji is cut, cannot be stored. It becomes "?"."""
    return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MOST_DEPTH + 1):
        if not (nested := [each for each in level if isinstance(each, (list, dict))]):
            return False
        level = [item for each in nested for item in (each.values() if isinstance(each, dict) else each)]
    return True


def same_json(left: Any, right: Any, ignore_case: bool = False) -> bool:
    """Key order is nothing, 5 equals 5.0, and true is not 1."""
    if isinstance(left, Mapping) and isinstance(right, Mapping):
        return left.keys() == right.keys() and all(same_json(left[k], right[k], ignore_case) for k in left)
    if isinstance(left, list) and isinstance(right, list):
        pairs = zip(left, right, strict=False)
        return len(left) == len(right) and all(same_json(a, b, ignore_case) for a, b in pairs)
    if isinstance(left, str) and isinstance(right, str):
        return normal(left, ignore_case) == normal(right, ignore_case)
    return isinstance(left, bool) == isinstance(right, bool) and bool(left == right)


def from_cell(value: Any) -> Any:
    """The list or object that a spreadsheet cell spells as JSON; any other value as it is."""
    if isinstance(value, str) and value.strip()[:1] + value.strip()[-1:] in ("[]", "{}"):
        try:
            return parse_json(value)
        except ValueError:
            return value
    return value


def as_list(value: Any) -> list[Any]:
    """A list, a cell that spells one, or a single item. Raises ValueError for a misspelt list."""
    value = from_cell(value)
    if isinstance(value, str) and re.fullmatch(
        r"\s*\[(?:\s*[\"'“‘{].*|[^\[\]]*[,，、][^\[\]]*\]\s*)", value, re.DOTALL
    ):
        raise ValueError(f'{quote(value)} is not a JSON list. Write it with straight double quotes: ["a", "b"]')
    return value if isinstance(value, list) else [value]


def as_phrases(value: Any) -> list[str]:
    """A list of texts to look for. A blank one would be found everywhere, so it is refused."""
    items = as_list(value)
    if any(is_empty(item) or isinstance(item, (list, Mapping)) for item in items):
        raise ValueError(f"every item of {as_text(items)} must be text that is not blank. Quote it or remove it")
    return [normal(item) for item in items]


def fields_in(template: Any) -> list[str]:
    if isinstance(template, Mapping):
        template = list(template.values())
    if isinstance(template, list):
        return [name for item in template for name in fields_in(item)]
    return PLACEHOLDER.findall(template) if isinstance(template, str) else []


def fill(template: Any, case: Case, escape: Callable[[str], str] = str) -> Any:
    """Replaces placeholders in one pass. A text that is only a placeholder keeps the field's type."""
    if isinstance(template, Mapping):
        return {key: fill(item, case, escape) for key, item in template.items()}
    if isinstance(template, list):
        return [fill(item, case, escape) for item in template]
    if not isinstance(template, str):
        return template
    if whole := PLACEHOLDER.fullmatch(template):
        return case.get(whole[1])
    return PLACEHOLDER.sub(lambda found: escape(as_text(case.get(found[1]))), template)
