"""Finds API keys and passwords in text, for masking on import and to keep them out of a prompt that ships.

detect-secrets supplies the formats of many providers' keys. Only its patterns are used, so nothing is ever verified
over the network. It is made for source code, so this file adds what people write in prose, in English and Chinese:

    >>> text = "我的密码是Tr0ub4dor，but my password is incorrect"
    >>> [text[start:end] for start, end in credentials_in(text)]
    ['Tr0ub4dor']

An import masks whatever may be a secret. A prompt is refused only for what surely is one.
"""

import hashlib
import re
import string
from base64 import b64decode
from collections.abc import Iterable, Iterator
from functools import cache

from promptvet.errors import InputError
from promptvet.models.secrets import Secrets
from promptvet.notices import Notice

Span = tuple[int, int]

# Maps the full-width forms that Chinese keyboards type to ASCII. One character becomes one character, so a match in
# the mapped text has the same position in the original.
TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {0x3000: 0x20, 0xA0: 0x20, 0x2013: 0x2D}
# A credential's stand-in ends in a checksum of up to this many characters, so that an export can tell it is no secret.
MAX_CHECKSUM_CHARS = 6

PASSWORD_NAME = r"pass(?:word|wd|code|phrase)|pwd?|pin(?:[ _-]?(?:code|number))?|密码|口令"
KEY_NAME = (
    r"(?:api|access|secret|auth|private|app|client|licen[cs]e)[ _-]?(?:key|secret|token)"
    r"|secret|token|bearer|密钥|秘钥|令牌"
)
# A name may end a longer one, as in "db_password", "accessToken" or WiFi密码.
NAME_START = r"(?:(?<![a-z])|(?![a-z])|(?-i:(?<=[a-z])(?=[A-Z])))"
# What stands between a name and its value, as in "password for the portal is: " or 密码改成了.
LINK = (
    r"(?:(?<![a-z])|(?![a-z0-9_@/.-]))"  # The name is a whole word.
    r"""(?:["`*]|'(?!s )){0,2}(?: (?:for|of|on|I) [\w.@ -]{1,30}?(?= is| was|:))?"""
    r"(?:我|已经?|现在|应该|好像|可能|一直|默认|记得|[都也还就]| (?:should|will|would|must|might|may)(?= be)){0,3}"
    r"(?P<link>(?:[ \t]{0,3}(?:[-=]>|[:：=#]|- |(?:is|['’]s|was|be|to|now|still)\b"
    r"|是|为|[改换设]成|改为|设置?[为成]|了)){0,3})(?P<newline>(?<=[:是为s])[ \t\r]{0,3}\n\s{0,8})?"
    r"""[ \t*]{0,4}(?:[【《]|(?<![a-z])[(\[])?(?P<quote>["'`“‘「『]?)"""
)
# The start of a key, which names its provider and is no secret.
KEY_PREFIX = re.compile(
    r"(?:sk-(?:proj-|svcacct-|ant-\w+-|or-v1-)?|[rs]k_(?:live|test)_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|pypi-"
    r"|hf_|gsk_|xai-|pplx-|npm_|whsec_|A[KS]IA|AIza|LTAI|AKID|SG\.|eyJ)"
)

_NAMED = re.compile(
    rf"{NAME_START}(?:(?P<password>{PASSWORD_NAME})|{KEY_NAME}){LINK}"
    # A value in quotes runs to the closing one. Any other is one word.
    r"""(?=(?P<value>(?<=["'`“‘「『])(?![ ,;:])[ !#-&(-_a-~]{4,64}(?=["'`”’」』](?![a-z]))"""
    r"|(?![?.:)\]}>/-])(?:[a-z]+[,;](?=[a-z]*[0-9]))?[!#-&(-+\--9:<-_a-~]{4,1000}))",
    re.IGNORECASE,
)
# These are keys only if they look random. They cover the model providers, whom detect-secrets mostly lacks.
_PREFIXED = re.compile(rf"(?<![A-Za-z0-9]){KEY_PREFIX.pattern}[\w-]{{16,}}(?:\.[\w-]{{16,}})*", re.ASCII)
_PRIVATE_KEY = re.compile(
    r"BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY[A-Z ]{0,6}-*\s*(?:[\w-]+: .*\s+)*([A-Za-z0-9+/=\s\\]{40,})"
)
_BASIC_AUTH = re.compile(r"(?i:basic) +((?:[A-Za-z0-9+/]{4})+(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?)")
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
# What may follow a name such as "password", and is surely not its value.
_NO_SECRET = re.compile(
    r"\d\d?(?:[-~]\d\d?|\+|-[a-z]+)(?:$| )|(?i:min|max)\.? ?\d\d?\D*$|.*(?:a-z|A-Z|0-9)(?![A-Za-z0-9])"  # A rule
    r"|\d{1,4}-?(?:bits?|bytes?|mins?|hours?|days?)$|1Password\b"  # A size, a time or a product
    r"|\d{4}-\d\d-\d\d|v\d+\.\d|[a-z_.]+[(\[]|[A-Za-z_.]+[(\[]\D*$"  # A date, a version or a call
    r"|https?:|www\.|[\w.+-]+@[a-z0-9.-]+\.[a-z]{2,}$|[a-z0-9.-]+\.(?:[a-z]{2,}/|(?:com|cn|net|org|io)$)"  # An address
    r"|(?i:(?:(?:aes|sha|rsa|utf|base|tls|http|ios|gpio)-?(?:\d{1,3}|2048|4096)"  # A standard
    r"|md5|ed25519|sm[234]|2fa|oauth2|fido2|wpa[23]|pbkdf2|argon2i?d?|[bs]crypt)(?:[-/+]\w+)*$)"
)
# A value that is as likely to be something other than a secret.
_DOUBTFUL = re.compile(
    r"\d+(?:-\d+){2,}$|[A-Za-z]+(?:[+&/>][A-Za-z]+)+$|[A-Za-z]+\(\d+$"  # A phone number, "letters+digits" or a type
    r"|[A-Z]\D* \D*$|(?:.* ){4}"  # A message
    r"|(?=.* ).*\b(?:password|char(?:acter)?s|digits|string|value|field|the|an?|is|of|or|not|at|to|from)\b"
)
# The name of a variable in code, as in `password = user.password`.
_VARIABLE = re.compile(
    r"(?=.*[._])[\w.]*(?i:pass|pwd|secret|key|token)[A-Za-z_]*\d?|[a-z]+(?:[A-Z][a-z]{2,})+|[a-z]+_[a-z_]*\d?"
)
# The words before a name that make it a topic, as in "Forgot password: 4008123123".
_TOPIC = re.compile(
    r"(?:(?:forgot(?:ten)?|lost|reset|change|wrong|invalid)[ _-]?(?:your |a |the )?|忘记|忘了|重置|修改|找回)$",
    re.IGNORECASE,
)
# A password that everyone knows is no secret in a warning against it.
_WELL_KNOWN = re.compile(r"(?:abcd?|qwerty|admin|p[a@]ssw[o0]rd)?(?:1|123(?:4|45|456|45678|456789)?|(\d)\1+)?", re.I)
_WARNING = re.compile(
    r"(?:(?:never|not|n't|avoid) (?:use|set|accept|choose|allow)|\bif\b|weak|如果|弱"
    r"|(?:不[要能得可]|禁止|勿|别|避免)(?:把|将|使?用|设))[^,.;。\n]*$",
    re.IGNORECASE,
)
# What people say about a password, as in "my password is wrong".
_DESCRIPTION = re.compile(
    r".*(?:ed|ing|ble|ive|al|ly|ent|ant|ory|ect|lid|ure|ten|own|less)"
    r"|wrong|right|short|long|weak|strong|lost|gone|fine|okay|good|same|safe|empty|blank|stolen|broken|private"
    r"|continue|proceed|login|unlock|confirm|verify|too|not|very"
    r"|reset|change|again|please|help|issue|problem|error|here|there|that|this|what|none|null|true|false|string",
    re.IGNORECASE,
)


def check_no_credential(file: str, text: str, secrets: Secrets, source: str = "") -> None:
    """Raises InputError if a prompt's text may not ship. The error gives a line, and never the value.

    The line is that in `source`, the file's own text, if there is one.
    """
    if exposed := exposed_credentials(text, secrets):
        value = exposed[0]
        before, _, _ = (source if value in source else text).partition(value)
        raise InputError(Notice("export.credential", file=file, line=before.count("\n") + 1))


def exposed_credentials(text: str, secrets: Secrets | None = None) -> list[str]:
    """Returns the keys and passwords that keep a text from shipping, with those of the environment's `secrets`."""
    found = [text[start:end] for start, end in credentials_in(text)]
    exposed = [value for value in found if not is_stand_in(value.translate(TO_ASCII))]
    hidden = (Secrets() if secrets is None else secrets).hide(text)
    if hidden != text:
        words = [word[0] for word in re.finditer(r"[\w-]+", text) if not hidden.startswith(word[0], word.start())]
        exposed += [word for word in words if not is_placeholder(word)]
    return exposed


def credentials_in(text: str) -> list[Span]:
    """Returns where the text surely holds a key or a password, in order. A placeholder is neither."""
    text = text.translate(TO_ASCII)
    named = [span for match, span in _named_secrets(text, any_word=False) if _is_sure(match, text[slice(*span)])]
    return _merged([*keys_in(text), *named])


def keys_in(text: str) -> list[Span]:
    """Returns where the text holds a key that its format gives away."""
    spans = [match.span(1) for match in _PRIVATE_KEY.finditer(text)]
    spans += [match.span(1) for match in _BASIC_AUTH.finditer(text) if _is_encoded_login(match[1])]
    spans += [match.span() for match in _PREFIXED.finditer(text) if _looks_random(match[0][3:])]
    for word in _LONG_WORD.finditer(text):
        for pattern in _known_formats():
            for match in pattern.finditer(text, max(0, word.start() - _CHARS_BEFORE), word.end() + 1):
                # A pattern's group is the secret, unless it is only the prefix.
                if pattern.groups and match.start(1) > match.start():
                    spans.append(match.span(1))
                elif not re.match("[A-Za-z0-9]", text[match.start() - 1 : match.start()]):
                    rest = _REST_OF_WORD.match(text, match.end())
                    spans.append((match.start(), rest.end() if rest else match.end()))
    return [(start, end) for start, end in _merged(spans) if not is_placeholder(text[start:end])]


def named_secrets_in(text: str, any_word: bool) -> list[Span]:
    """Returns where the text may give the value of something that it calls a password or a key.

    With `any_word`, an ordinary word can be a password too, if it ends its sentence and does not describe one.
    """
    return [span for _, span in _named_secrets(text, any_word)]


def is_placeholder(value: str) -> bool:
    """Returns whether a value only shows where a secret would go, as "sk-...", "<token>" and YOUR_API_KEY do."""
    return bool(_PLACEHOLDER.search(value))


def is_stand_in(credential: str) -> bool:
    """Returns whether a key or a password is a stand-in from an import. This needs no secret key."""
    plain = "".join(filter(str.isalnum, credential[secret_start(credential) :]))
    return plain == with_checksum(plain)


def secret_start(credential: str) -> int:
    """Returns the position after a key's prefix, or 0 if it has none."""
    prefix = KEY_PREFIX.match(credential)
    return prefix.end() if prefix and credential[prefix.end() :].strip(string.punctuation) else 0


def drawn_like(plain: str, seed: bytes) -> str:
    """Returns random characters, each of the same class as the one in its place. Hexadecimal stays hexadecimal."""
    is_hexadecimal = len(plain) >= 16 and set(plain) <= set(string.hexdigits)
    letters = "abcdef" if is_hexadecimal else string.ascii_lowercase
    drawn = []
    for character, byte in zip(plain, hashlib.shake_256(seed).digest(len(plain)), strict=True):
        alphabet = string.digits if character.isdigit() else letters.upper() if character.isupper() else letters
        drawn.append(alphabet[byte % len(alphabet)])
    return "".join(drawn)


def with_checksum(plain: str) -> str:
    """Returns the text with its last characters replaced by ones that follow from the rest."""
    kept = len(plain) - min(MAX_CHECKSUM_CHARS, len(plain) // 2)
    return plain[:kept] + drawn_like(plain, plain[:kept].encode())[kept:]


def _named_secrets(text: str, any_word: bool) -> Iterator[tuple[re.Match[str], Span]]:
    """Yields each name that may have a secret after it, and the place of that secret."""
    for match in _NAMED.finditer(text):
        # In a URL, the next parameter is no part of the value.
        value = re.split(r"&\w+=", match["value"])[0].rstrip(".:)]}>?! ")
        start = match.start("value")
        end = start + len(value)
        link = match["link"].strip()
        if len(value) < 4 or is_placeholder(match["value"]) or is_placeholder(value) or _NO_SECRET.match(value):
            continue
        if not match["password"]:
            is_secret = len(value) >= 8 and " " not in value and _looks_random(value)
        elif match["password"].lower() == "pin" and not link:
            is_secret = value.isdecimal()
        elif re.search(r"\d|[@#$%^&*+=~!].|[a-z][A-Z].*[a-z][A-Z]", value):
            is_secret = True
        else:
            ends_sentence = not re.match(r" (?!and\b)[A-Za-z]", text[end : end + 5])
            is_stated = bool(link and match["quote"]) or match["link"] == "="
            is_likely = is_stated or (any_word and link not in ("", "be") and ends_sentence and not match["newline"])
            is_secret = is_likely and not all(map(_DESCRIPTION.fullmatch, value.split()))
        if is_secret:
            yield match, (start, end)


def _is_sure(match: re.Match[str], value: str) -> bool:
    """Returns whether a value after a name has no likely reading but as a secret."""
    name = (match["password"] or "").lower()
    before = match.string[max(0, match.start() - _CHARS_BEFORE) : match.start()]
    after = match.string[match.end("value") : match.end("value") + 2]
    if _DOUBTFUL.match(value) or (_WELL_KNOWN.fullmatch(value) and _WARNING.search(before)):
        return False
    is_code = match["link"].strip() == ":" or ("=" in match["link"] and not match["quote"])
    if is_code and _VARIABLE.fullmatch(value):
        return False
    if match["newline"] and (match["value"].endswith(":") or re.match(" [A-Za-z]", after)):
        return False
    if not name:
        # A token may be a coin or a piece of text, and a secret anything at all.
        return len(value) >= 16 or not re.match("secret(?![ _-]?key)|token|令牌", match[0], re.IGNORECASE)
    if name.startswith("pin"):
        # India's postcode is a PIN code of six digits.
        is_postcode = name.endswith("code") and len(value) == 6
        return value.isdecimal() and bool(match["link"]) and not is_postcode and not _WELL_KNOWN.fullmatch(value)
    if _TOPIC.search(before) and not re.search("to|为|成", match["link"]):
        return bool(re.search("[a-z]", value) and re.search(r"\d", value))
    return not re.match(r"\d{4} ?[年次天秒]", value + after)


def _is_encoded_login(encoded: str) -> bool:
    """Returns whether Base64 text holds "name:password", as in HTTP's basic authentication."""
    login = re.fullmatch(r"[ -9;-~]+:([ -~]*)", b64decode(encoded).decode("latin-1"))
    return bool(login and len(encoded) >= 8 and not is_placeholder(login[1]))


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
