"""Makes the stand-ins that replace private values in an imported log.

A stand-in has the shape of its value: digits for digits, letters for letters, and the same punctuation. So a metric
that looks for a phone number still finds one, and two different numbers still differ. It is drawn from a hash of the
value and a secret key. The key is never committed, so nobody can find a value by trying them all.
"""

import hashlib
import re
import secrets
from collections.abc import Iterator
from itertools import islice

from promptvet.cases.lock import exclusive_access
from promptvet.config.files import make_state_folder, read_bytes, write_files
from promptvet.models.credentials import drawn_like, secret_start, with_checksum

# The part of a phone number that is replaced. What comes before it is the country, and the area or the carrier.
PHONE_DIGITS = 7
# A very short value has few stand-ins. After this many tries it takes one that is in use.
MAX_TRIES = 1000


def masking_key() -> bytes:
    """Returns the project's secret key, which is made on first use and which git ignores."""
    path = make_state_folder() / "masking" / "key"
    with exclusive_access(path):
        if not path.exists():
            write_files({path.with_name(".gitignore"): "*\n"})
            path.parent.chmod(0o700)
            write_files({path: secrets.token_hex()})
        return read_bytes(path).strip()


class StandIns:
    """Gives each value its own stand-in. With the same `key`, a value gets the same one, however it is punctuated."""

    def __init__(self, key: bytes) -> None:
        self._key = key
        self._by_value: dict[tuple[str, str], str] = {}
        self._used: set[str] = set()

    def of(self, kind: str, value: str) -> str:
        """Returns the stand-in for a value of a kind, such as "phone"."""
        places = _replaced_places(kind, value)
        plain = "".join(value[place] for place in places)
        if kind == "email":
            plain = plain.lower()
        if (kind, plain) not in self._by_value:
            for candidate in islice(self._candidates(kind, plain), MAX_TRIES):
                if candidate != plain and candidate not in self._used:
                    break
            self._used.add(candidate)
            self._by_value[kind, plain] = candidate
        characters = list(value)
        for place, character in zip(places, self._by_value[kind, plain], strict=True):
            characters[place] = character
        return "".join(characters)

    def _candidates(self, kind: str, plain: str) -> Iterator[str]:
        """Yields random texts with the shape of `plain`, which is a value's letters and digits."""
        seed = self._key + plain.encode()
        while True:
            seed = hashlib.sha256(seed + self._key).digest()
            drawn = drawn_like(plain, seed)
            if kind == "credential":
                drawn = with_checksum(drawn)
            elif kind == "id" and len(plain) >= 15:
                drawn = _with_birthday(drawn, plain)
            elif kind == "card":
                drawn = plain[:2] + drawn[2:]
            # A number gains no leading zero, and a local phone number that could be dialled still can.
            lowest = "2" if kind == "phone" else "1"
            starts_alike = (drawn[0] >= lowest) == (plain[0] >= lowest)
            has_wrong_checksum = kind == "credential" and drawn != with_checksum(drawn)
            is_invalid_card = kind == "card" and not passes_luhn(drawn)
            if starts_alike and not has_wrong_checksum and not is_invalid_card:
                yield drawn


def passes_luhn(digits: str) -> bool:
    """Returns whether a number ends in the check digit that a card's number has."""
    total = 0
    for position, digit in enumerate(reversed(digits)):
        weighted = 2 * int(digit) if position % 2 else int(digit)
        total += weighted // 10 + weighted % 10
    return total % 10 == 0


def _replaced_places(kind: str, value: str) -> list[int]:
    """Returns the positions of the letters and digits to replace. Those that only say what kind it is are kept."""
    start, end = 0, len(value)
    if kind == "email":
        end = value.rindex(".")
    elif kind == "credential":
        start = secret_start(value)
    places = [place for place in range(start, end) if value[place].isalnum()]
    if kind == "id" or (kind == "account" and re.match(r"[A-Z]{2,4}-?\d", value)):
        return [place for place in places if value[place].isdigit()]
    return places[-PHONE_DIGITS:] if kind == "phone" else places


def _with_birthday(drawn: str, plain: str) -> str:
    """Returns the digits of a Chinese ID with a possible date of birth, in the same century."""
    year = 6 if len(plain) == 15 else 8
    month = int(drawn[year + 2 : year + 4]) % 12 + 1
    day = int(drawn[year + 4 : year + 6]) % 28 + 1
    return f"{plain[0]}{drawn[1:6]}{plain[6:year]}{drawn[year : year + 2]}{month:02}{day:02}{drawn[year + 6 :]}"
