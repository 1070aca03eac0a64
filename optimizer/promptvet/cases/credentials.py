"""Finds API keys and passwords in text, for masking on import and for the scan before an export.

detect-secrets supplies the formats of many providers' keys. Only its patterns are used, so nothing is ever verified
over the network. It is made for source code, so this file adds what people write in prose, in English and Chinese:

    >>> text = "我的密码是Tr0ub4dor，but my password is incorrect"
    >>> [text[start:end] for start, end in credentials_in(text)]
    ['Tr0ub4dor']
"""

import re
from collections.abc import Iterable, Iterator
from functools import cache

Span = tuple[int, int]

PASSWORD_NAME = r"pass(?:word|wd|code|phrase)|pwd?|pin(?:[ _-]?(?:code|number))?|密码|口令"
KEY_NAME = r"(?:api|access|secret|auth|private|app|licen[cs]e)[ _-]?key|secret|token|bearer|密钥|秘钥|令牌"
# A name may end a longer one, as in "db_password", "accessToken" or WiFi密码.
NAME_START = r"(?:(?<![a-z])|(?![a-z])|(?-i:(?<=[a-z])(?=[A-Z])))"
# What stands between a name and its value, as in "password for the portal is: " or 密码改成了.
LINK = (
    r"(?:(?<![a-z])|(?![a-z0-9_@/.-]))"  # The name is a whole word.
    r"""(?:["`*]|'(?!s )){0,2}(?: (?:for|of|on|I) [\w.@ -]{1,30}?(?= is| was|:))?(?:我|已经?|现在){0,2}"""
    r"(?P<link>(?:[ \t]{0,3}(?:[:：=#]|- |(?:is|['’]s|was|to|now|still)\b|就?是|为|改成|改为|设成|设置?为|了)){0,3})"
    r"""[ \t*]{0,4}(?P<quote>["'`“‘「]?)"""
)
# The start of a key, which names its provider and is no secret.
KEY_PREFIX = re.compile(
    r"(?:sk-(?:proj-|svcacct-|ant-\w+-|or-v1-)?|[rs]k_(?:live|test)_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|pypi-"
    r"|hf_|gsk_|xai-|pplx-|npm_|whsec_|A[KS]IA|AIza|LTAI|AKID|SG\.|eyJ)"
)

_NAMED = re.compile(
    rf"{NAME_START}(?:(?P<password>{PASSWORD_NAME})|{KEY_NAME}){LINK}"
    r"""(?![?.:)/-])(?=(?P<value>[!#-&(-+\--9:<-_a-~]{4,1000}))""",
    re.IGNORECASE,
)
# These are keys only if they look random. They cover the model providers, whom detect-secrets mostly lacks.
_PREFIXED = re.compile(rf"(?<![A-Za-z0-9]){KEY_PREFIX.pattern}[\w-]{{16,}}(?:\.[\w-]{{16,}})*", re.ASCII)
_PRIVATE_KEY = re.compile(
    r"BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY[A-Z ]{0,6}-*\s*(?:[\w-]+: .*\s+)*([A-Za-z0-9+/=\s\\]{40,})"
)
_LONG_WORD = re.compile(r"[!-~]{16,4000}")
_REST_OF_WORD = re.compile(r"[A-Za-z0-9_-]*")
# detect-secrets reads this much before a long word, for a name such as `aws_secret_key =`.
_CHARS_BEFORE = 50
# These match public addresses, ordinary capitalised words, and a key's heading with no key under it.
_UNUSED_DETECTORS = ("IPPublicDetector", "ArtifactoryDetector", "PrivateKeyDetector")

_PLACEHOLDER = re.compile(
    r"^[<{\[(%]|^\$[A-Z_{(]+\W*$|^\$\{|\.\.\.|\*{3}|^[A-Z]+(?:_[A-Z]+)+$"
    r"|(?i:x{6}|^x+$|(?<![a-z])(?:your|placeholder|redacted)(?![a-z])|^(?:pass|password|secret)$)"
)
# A length, a date, an address or a call, as in "password: 8-20 characters".
_NO_SECRET = re.compile(
    r"\d\d?-(?:\d\d?|[a-z]+)$|\d{4}-\d\d-\d\d|https?:|[\w.+-]+@[a-z0-9.-]+\.[a-z]{2,}$|[a-z_.]+[(\[]"
)
# What people say about a password, as in "my password is wrong".
_DESCRIPTION = re.compile(
    r".*(?:ed|ing|ble|ive|al|ly|ent|ant|ory|ect|lid|ure|ten|own|less)"
    r"|wrong|right|short|long|weak|strong|lost|gone|fine|okay|good|same|safe|empty|blank|stolen|broken|private"
    r"|continue|proceed|login|unlock|confirm|verify"
    r"|reset|change|again|please|help|issue|problem|error|here|there|that|this|what|none|null|true|false|string",
    re.IGNORECASE,
)


def credentials_in(text: str) -> list[Span]:
    """Returns where the text clearly holds a key or a password, in order. A placeholder is neither."""
    return _merged([*keys_in(text), *named_secrets_in(text, guess=False)])


def keys_in(text: str) -> list[Span]:
    """Returns where the text holds a key that its format gives away."""
    words = [word.span() for word in _LONG_WORD.finditer(text)]
    if not words:
        return []
    spans = [match.span(1) for match in _PRIVATE_KEY.finditer(text)]
    spans += [match.span() for match in _PREFIXED.finditer(text) if _looks_random(match[0][3:])]
    for start, end in words:
        for pattern in _known_formats():
            for match in pattern.finditer(text, max(0, start - _CHARS_BEFORE), end + 1):
                # A pattern's group is the secret, unless it is only the prefix.
                if pattern.groups and match.start(1) > match.start():
                    spans.append(match.span(1))
                elif not re.match("[A-Za-z0-9]", text[match.start() - 1 : match.start()]):
                    rest = _REST_OF_WORD.match(text, match.end())
                    spans.append((match.start(), rest.end() if rest else match.end()))
    return [(start, end) for start, end in _merged(spans) if not is_placeholder(text[start:end])]


def named_secrets_in(text: str, guess: bool) -> Iterator[Span]:
    """Yields where the text gives the value of something that it calls a password or a key.

    With `guess`, an ordinary word can be a password too, if it ends its sentence and does not describe one.
    """
    for match in _NAMED.finditer(text):
        # In a URL, the next parameter is no part of the value.
        value = re.split(r"&\w+=", match["value"])[0].rstrip(".:)]}>?!")
        start = match.start("value")
        end = start + len(value)
        if len(value) < 4 or is_placeholder(match["value"]) or is_placeholder(value) or _NO_SECRET.match(value):
            continue
        if not match["password"]:
            is_secret = len(value) >= 8 and _looks_random(value)
        elif re.search(r"\d|[@#$%^&*+=~!].|[a-z][A-Z].*[a-z][A-Z]", value):
            is_secret = True
        else:
            ends_sentence = not re.match(r" (?!and\b)[A-Za-z]", text[end : end + 5])
            is_stated = match["link"].strip() in ("is", "是", "=") and (bool(match["quote"]) or match["link"] == "=")
            is_likely = is_stated or (guess and bool(match["link"]) and ends_sentence)
            is_secret = is_likely and not _DESCRIPTION.fullmatch(value)
        if is_secret:
            yield start, end


def is_placeholder(value: str) -> bool:
    """Returns whether a value only shows where a secret would go, as "sk-...", "<token>" and YOUR_API_KEY do."""
    return bool(_PLACEHOLDER.search(value))


def _looks_random(value: str) -> bool:
    """Tells a key from words joined by hyphens: a part of it is very long, or mixes letters with digits."""
    return any(
        len(part) >= 24 or (len(part) >= 6 and not part.isalpha()) or len(re.findall("[a-z][A-Z]", part)) >= 4
        for part in re.findall("[A-Za-z0-9]+", value)
    )


def _merged(spans: Iterable[Span]) -> list[Span]:
    """Returns the spans in order, with those that overlap joined."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


@cache
def _known_formats() -> list[re.Pattern[str]]:
    """Returns the patterns of detect-secrets."""
    # Imported late: it loads an HTTP client, which takes a tenth of a second.
    from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class

    detectors = get_mapping_from_secret_type_to_class().values()
    used = [detector for detector in detectors if detector.__name__ not in _UNUSED_DETECTORS]
    return [pattern for detector in used for pattern in getattr(detector, "denylist", ())]
