"""Finds personal data and credentials in the cases from a production log, and replaces each with its stand-in.

>>> masker = Masker(b"a secret key")
>>> (case,) = masker.mask_cases([{"input": "Call 138 0013 8000", "output": "Calling 13800138000"}])
>>> case["input"] == "Call 138 0013 8000", case["input"].replace(" ", "")[-11:] == case["output"][-11:]
(False, True)
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from promptvet.cases.importing.source import Fields
from promptvet.cases.importing.stand_ins import StandIns, passes_luhn
from promptvet.models.credentials import (
    KEY_NAME,
    LINK,
    NAME_START,
    PASSWORD_NAME,
    TO_ASCII,
    is_placeholder,
    keys_in,
    named_secrets_in,
)
from promptvet_metrics.records import as_text, from_cell

_LATIN = "a-z0-9à-öø-ž"
_BIRTHDAY = r"[0-9]{2}[ -]?(?:0[1-9]|1[0-2])(?:0[1-9]|[12][0-9]|3[01])"
# The patterns for each kind of personal data, in the order that they are applied.
PERSONAL_DATA = {
    "email": [
        rf"(?<![{_LATIN}._%+-])[{_LATIN}._%+-]{{1,64}}@(?![0-9]x\.)(?:[{_LATIN}-]{{1,63}}\.){{1,8}}[a-z]{{2,24}}"
    ],
    "id": [
        rf"[1-9][0-9]{{5}}[ -]?(?:19|20){_BIRTHDAY}[ -]?[0-9]{{3}}[0-9x]",  # China, 18 digits
        rf"[1-8][0-9]{{5}}{_BIRTHDAY}[0-9]{{3}}",  # China, 15 digits
        r"[0-9]{3}-[0-9]{2}-[0-9]{4}",  # US Social Security
    ],
    "card": [
        r"[2-6][0-9]{12,18}",
        r"62[0-9]{4} [0-9]{13}",
        r"[2-6][0-9]{3}(?:[ -][0-9]{4}){3}[ -][0-9]{3}",
        r"[2-6][0-9]{3}(?:[ -][0-9]{4}){3}",
        r"3[0-9]{3}[ -][0-9]{6}[ -][0-9]{4,5}",
    ],
    "phone": [
        r"(?:\(?(?:\+|00)?86\)?[ -]?)?1[3-9][0-9][ .-]?[0-9]{4}[ .-]?[0-9]{4}",  # China, mobile
        r"[48]00[ -]?[0-9]{3}[ -]?[0-9]{4}",  # Service numbers
        r"\+1[ .-]?\(?[2-9][0-9]{2}\)?[ .-]?[0-9]{3}[ .-]?[0-9]{4}",  # North America, with +1
        r"\+(?![0-9]+\.[0-9]{1,2}(?![0-9.]))[1-9](?:[ .()-]{0,2}[0-9]){7,13}",  # International, but not an amount
        r"(?:\(0[0-9]{2,3}\) ?|0[1-9][0-9]{1,2}[ -]?)[2-9][0-9]{2,3}[ -]?[0-9]{4}",  # China, landline
        r"(?:1[ .-])?(?:\([2-9][0-9]{2}\) ?|[2-9][0-9]{2}[ .-])[0-9]{3}[ .-][0-9]{4}",  # North America
    ],
}

_NAMED_KINDS = ("account", "credential")
KINDS = (*PERSONAL_DATA, *_NAMED_KINDS)

_ACCOUNT_NAME = (
    r"(?:account|acct|a/c|routing)(?:[ _-]?(?:number|num|no\.?|id))?|iban|card[ _-]?(?:number|no\.?)"
    r"|[账帐][户号](?:号码?)?|卡号"
)
# An amount of money or a date is no account number.
_NAMED_ACCOUNT = re.compile(
    rf"{NAME_START}(?:{_ACCOUNT_NAME}){LINK}(?![0-9]{{4}}-[0-9]{{2}}-[0-9]{{2}}(?![0-9-]))"
    r"(?P<value>[a-z_-]*+[0-9]{2}[a-z0-9_]*+(?:-[0-9]++|(?: [0-9]{3,}+)+(?: [0-9]{2}\b)?)*+)"
    r"(?![.,][0-9]| ?多?(?:[美港欧日]?元(?!旦)|块|万(?![分一])|人民币|积分"
    r"|(?:dollars|euros|yuan|usd|rmb|cny|points)\b))",
    re.IGNORECASE,
)
_IBAN = re.compile(r"(?<![A-Za-z0-9])[A-Z]{2}[0-9]{2}(?: ?[A-Z0-9]{4}){2,7}(?: ?[0-9]{1,3})?(?![A-Za-z0-9])")
# The name of a secret, which a field's name ends in or a question asks for.
_NAME = rf"(?:{PASSWORD_NAME}|{KEY_NAME}|{_ACCOUNT_NAME})"
_ENDS_IN_NAME = re.compile(rf"{NAME_START}{_NAME}$", re.IGNORECASE)
_MENTIONED_NAME = re.compile(rf"(?<![a-z]){_NAME}(?![a-z])", re.IGNORECASE)
_WORD_START = re.compile(r"(?<![A-Za-z0-9])(?=([!-~][ -~]{3}))")
_DIGIT_GROUPS = re.compile(r"(?<![A-Za-z0-9])[0-9]+(?:[ -][0-9]+)*")
# The last digits of a number, as a reply quotes them.
_TAIL = re.compile(
    r"((?:尾号|尾数|[后末][四4]位|end(?:ing|s)(?: in| with)?|last (?:four|4)|[*•x]{3})[^\d\n]{0,12})(\d{4})(?!\d)",
    re.IGNORECASE,
)
# A string or a number, in JSON or as Python prints it. A colon after it makes it a key.
_LITERAL = re.compile(r"""("(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+'|(?<![\w.])[0-9][0-9.]*)(\s*:)?""", re.DOTALL)
_WRITTEN_CHARACTER = re.compile(r"\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)|.", re.DOTALL)
_ROLES = ("user", "assistant", "tool", "function")
# A shorter secret, or one that is an ordinary word, is looked for only in the case that names it.
MIN_DISTINCTIVE_CHARS = 6


class Found(NamedTuple):
    start: int
    end: int
    kind: str


class Masker:
    """Replaces private values with stand-ins that depend on the secret `key`. `counts` has how many, by kind."""

    def __init__(self, key: bytes) -> None:
        self.counts = Counter(dict.fromkeys(KINDS, 0))
        self._stand_ins = StandIns(key)
        # Cached, since each row of a conversation repeats the earlier ones.
        self._find = cache(_find)

    def mask_cases(self, cases: Sequence[Fields]) -> list[Fields]:
        """Returns the cases with every field masked. An id that holds a private value is dropped.

        Only the words around it show that a number is a password or an account. So these are gathered first, and then
        also masked where they stand alone, as in a reply that repeats one.
        """
        private = [self._private_values(fields) for fields in cases]
        named = [[(value, kind) for value, kind in values.items() if kind in _NAMED_KINDS] for values in private]
        distinctive = _KnownValues(
            (value, kind)
            for values in named
            for value, kind in values
            if len(value) >= MIN_DISTINCTIVE_CHARS and not value.isalpha()
        )
        masked_cases = []
        for fields, values, named_values in zip(cases, private, named, strict=True):
            mask_text = partial(self._mask_text, [distinctive, _KnownValues(named_values)], self._tails(values))
            masked = _map_texts({name: value for name, value in fields.items() if name != "id"}, mask_text)
            if "id" in fields and not _is_private_id(str(fields["id"]), distinctive):
                masked = {"id": fields["id"], **masked}
            masked_cases.append(masked)
        return masked_cases

    def _private_values(self, fields: Fields) -> dict[str, str]:
        """Returns the kind of each private value in a case."""
        values = {}

        def gather(text: str, name: str) -> str:
            for start, end, kind in self._find(text, name):
                values[text[start:end].translate(TO_ASCII)] = kind
            return text

        _map_texts({name: from_cell(value) for name, value in fields.items()}, gather)
        return values

    def _tails(self, values: dict[str, str]) -> dict[str, str]:
        """Maps the last four digits of each number to those of its stand-in."""
        return {
            re.sub(r"\D", "", value)[-4:]: re.sub(r"\D", "", self._stand_ins.of(kind, value))[-4:]
            for value, kind in values.items()
            if kind not in ("email", "credential")
        }

    def _mask_text(self, known: Sequence["_KnownValues"], tails: dict[str, str], text: str, name: str) -> str:
        found = [*self._find(text, name), *(place for values in known for place in values.found_in(text))]
        pieces = []
        position = 0
        for start, end, kind in _without_overlaps(found):
            self.counts[kind] += 1
            value = text[start:end]
            stand_in = self._stand_ins.of(kind, value.translate(TO_ASCII))
            pieces += [text[position:start], *map(_as_wide_as, stand_in, value)]
            position = end
        masked = "".join(pieces) + text[position:]
        return _TAIL.sub(lambda match: match[1] + tails.get(match[2], match[2]), masked) if tails else masked


class _KnownValues:
    """Values, each with its kind, to look for in texts. A number is found however its digits are grouped."""

    def __init__(self, values: Iterable[tuple[str, str]]) -> None:
        self._by_start: defaultdict[str, dict[str, str]] = defaultdict(dict)
        self._numbers = {}
        for value, kind in values:
            self._by_start[value[:4]][value] = kind
            self._numbers[re.sub("[ -]", "", value)] = kind
        self._lengths = sorted({len(value) for values in self._by_start.values() for value in values}, reverse=True)

    def found_in(self, text: str) -> Iterator[Found]:
        """Yields each place where a value stands as a whole word."""
        if not self._by_start:
            return
        text = text.translate(TO_ASCII)
        for word in _WORD_START.finditer(text):
            if values := self._by_start.get(word[1]):
                for end in (word.start() + length for length in self._lengths):
                    kind = end <= len(text) and values.get(text[word.start() : end])
                    if kind and not re.match("[A-Za-z0-9]", text[end : end + 1]):
                        yield Found(word.start(), end, kind)
        for number in _DIGIT_GROUPS.finditer(text):
            if kind := self._numbers.get(re.sub("[ -]", "", number[0])):
                yield Found(*number.span(), kind)


def _map_texts(value: Any, change: Callable[[str, str], str], name: str = "") -> Any:
    """Returns the value with `change` applied to each text and number, at any depth.

    `change` also gets the name of the secret that the text's field is for, if any, as `_find` takes it.
    """
    if isinstance(value, dict):
        changed = {}
        for key, item in value.items():
            # Someone's password may be "user" or "input", which must not change a case's structure.
            new_key = key if key.isalpha() else change(key, "")
            is_role = key == "role" and item in _ROLES
            changed[new_key] = item if is_role else _map_texts(item, change, name if key == "content" else key)
        return changed
    if isinstance(value, list):
        names = [name, *(_asked_for(item) or name for item in value)]
        return [_map_texts(item, change, item_name) for item, item_name in zip(value, names, strict=False)]
    if not isinstance(value, (str, int, float)) or isinstance(value, bool):
        return value
    if isinstance(value, str) and from_cell(value) is not value:
        return _map_literals(value, change, name)
    text = change(str(value), name if _ENDS_IN_NAME.search(name.removesuffix("?")) else "")
    if text == str(value):
        return value
    return int(text) if isinstance(value, int) and text.isdecimal() else text


def _map_literals(text: str, change: Callable[[str, str], str], name: str) -> str:
    """Applies `change` inside a text that holds a list or an object, such as a tool call's arguments.

    Only the characters that change are rewritten. So the text keeps its layout, and is valid JSON only if it was.
    """

    def changed(literal: re.Match[str]) -> str:
        nonlocal name
        quote = "" if literal[1][0].isdigit() else literal[1][0]
        written = _WRITTEN_CHARACTER.findall(literal[1].removeprefix(quote).removesuffix(quote))
        old = "".join(map(_unescaped, written))
        if literal[2]:
            name = old
            new = old if old.isalpha() else change(old, "")
        else:
            new = old if name == "role" and old in _ROLES else _map_texts(old, change, name)
        characters = (kept if before == after else after for kept, before, after in zip(written, old, new, strict=True))
        return quote + "".join(characters) + quote + (literal[2] or "")

    return _LITERAL.sub(changed, text)


def _unescaped(written: str) -> str:
    """Returns the character that is written like this in a string."""
    if len(written) > 2:
        return chr(int(written[2:], 16))
    return {r"\n": "\n", r"\r": "\r", r"\t": "\t"}.get(written, written[-1])


def _asked_for(message: Any) -> str:
    """Returns what the next message may be the value of, as "password?" after "What is your password?"."""
    if not isinstance(message, dict) or message.get("role") != "assistant":
        return ""
    names = _MENTIONED_NAME.findall(as_text(message.get("content")))
    return f"{names[-1]}?" if names else ""


def _find(text: str, name: str) -> list[Found]:
    """Returns the private values in a text. `name` is that of its field, or ends in "?" if it was only asked for."""
    text = text.translate(TO_ASCII)
    label = f"{name.removesuffix('?')}: " if name else ""
    is_password_field = re.search(f"(?:{PASSWORD_NAME})$", name, re.IGNORECASE)
    if is_password_field and re.fullmatch("(?=.*[A-Za-z0-9])[ -~]{4,}", text) and not is_placeholder(text):
        return [Found(0, len(text), "credential")]

    labelled = label + text
    personal = [
        Found(*match.span(), kind)
        for kind, pattern in (_patterns() if re.search("[0-9@]", text) else [])
        for match in pattern.finditer(labelled)
        if kind != "card" or _is_card_number(match[0])
    ]
    secrets = named_secrets_in(labelled, any_word=not name.endswith("?"))
    accounts = [match.span("value") for match in _NAMED_ACCOUNT.finditer(labelled)]
    exact = {(start, end) for start, end, _ in personal}
    found = [
        *(Found(*span, "credential") for span in keys_in(labelled)),
        # A phone number that serves as a password still gets a phone number's stand-in.
        *(Found(*span, "credential") for span in secrets if span not in exact),
        *(Found(*match.span(), "account") for match in _IBAN.finditer(labelled) if _is_iban(match[0])),
        *personal,
        *(Found(start, end, "account") for start, end in accounts if end - start >= MIN_DISTINCTIVE_CHARS),
    ]
    shift = len(label)
    return [
        Found(start - shift, end - shift, kind)
        for start, end, kind in _without_overlaps(found)
        if start >= shift and re.search("[A-Za-z0-9]", labelled[start:end])
    ]


def _without_overlaps(found: Sequence[Found]) -> list[Found]:
    """Returns the places in the order of the text. Of two that overlap, the one that is listed first is kept."""
    taken: set[int] = set()
    kept = []
    for place in found:
        if taken.isdisjoint(range(place.start, place.end)):
            taken.update(range(place.start, place.end))
            kept.append(place)
    return sorted(kept)


def _is_private_id(case_id: str, known: _KnownValues) -> bool:
    """Returns whether an id holds a private value, as "chat_13800138000" does."""
    # A random trace id may contain a long run of digits, so a number counts only if it is a whole part of the id.
    return any(
        kind == "email" or end - start == len(word)
        for word in {case_id, *re.split("[_:/]", case_id)}
        for start, end, kind in [*_find(word, ""), *known.found_in(word)]
    )


def _as_wide_as(character: str, original: str) -> str:
    """Returns an ASCII character in the full-width form, if the one that it replaces had that."""
    if character == original.translate(TO_ASCII):
        return original
    return chr(ord(character) + 0xFEE0) if ord(original) in TO_ASCII else character


@cache
def _patterns() -> list[tuple[str, re.Pattern[str]]]:
    """Returns the compiled patterns with their kinds. A number must not be part of a longer one, or of a decimal."""
    compiled = []
    for kind, patterns in PERSONAL_DATA.items():
        for pattern in patterns:
            bounded = pattern if kind == "email" else rf"(?<![0-9])(?<!0\.)(?:{pattern})(?![0-9])"
            compiled.append((kind, re.compile(bounded, re.IGNORECASE)))
    return compiled


def _is_card_number(number: str) -> bool:
    """Returns whether the number passes the Luhn check, or is UnionPay's (62…), whose numbers do not all pass it."""
    digits = re.sub("[ -]", "", number)
    return (digits.startswith("62") and len(digits) in (16, 19)) or passes_luhn(digits)


def _is_iban(number: str) -> bool:
    """Returns whether an international bank account number has the right check digits."""
    compact = number.replace(" ", "")
    return int("".join(str(int(character, 36)) for character in compact[4:] + compact[:4])) % 97 == 1
