"""The key to sealed cases, and encryption with it: Fernet, under a key that scrypt derives. Both are `cryptography`'s.

The user's key is any text. Each sealed file has a random salt of its own, which also serves as its id.
"""

import base64
import inspect
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, wraps
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cryptography.fernet import Fernet

KEY_VARIABLE = "PROMPTVET_KEY"
MIN_KEY_CHARS = 8

# The key, once for each block that withholds it. Blocks may be nested, or overlap in several threads.
_withheld: list[str] = []
_mutex = threading.Lock()


def holders_key() -> str | None:
    """Returns the key, if this process was given one."""
    return (_withheld[-1] if _withheld else os.environ.get(KEY_VARIABLE, "")).strip() or None


@contextmanager
def key_withheld(new_key: str | None = None) -> Iterator[None]:
    """Takes the key out of the environment, where an agent or a metric would find it. `holders_key` still has it.

    A `new_key` stands in for it within the block.
    """
    with _mutex:
        given = os.environ.pop(KEY_VARIABLE, _withheld[-1] if _withheld else "")
        _withheld.append(new_key or given)
    try:
        yield
    finally:
        with _mutex:
            _withheld.pop()
            if given and not _withheld:
                os.environ[KEY_VARIABLE] = given


def withholding_key(command: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a command that runs under `key_withheld`. If it is a context manager, so does its block."""
    if not inspect.isgeneratorfunction(inspect.unwrap(command)):
        return key_withheld()(command)

    @contextmanager
    @wraps(command)
    def block(*arguments: Any, **options: Any) -> Iterator[Any]:
        with key_withheld(), command(*arguments, **options) as value:
            yield value

    return block


class Cipher:
    """Authenticated encryption under one key and one `salt`."""

    def __init__(self, key: str, salt: str) -> None:
        self.salt = salt
        self._fernet = _fernet(key, salt)

    def encrypt(self, content: bytes) -> str:
        """Returns the content as a token of ASCII text."""
        return self._fernet.encrypt(content).decode()

    def decrypt(self, token: str) -> bytes | None:
        """Returns a token's content, or None if the key is wrong or the token has been changed."""
        from cryptography.fernet import InvalidToken

        try:
            return self._fernet.decrypt(token.encode())
        except InvalidToken:
            return None


# Cached, since scrypt is slow on purpose.
@lru_cache(maxsize=8)
def _fernet(key: str, salt: str) -> "Fernet":
    # Imported late, so that only those with a key wait for it.
    from cryptography.fernet import Fernet
    from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

    derived = Scrypt(salt.encode(), length=32, n=2**15, r=8, p=1).derive(key.encode(errors="surrogateescape"))
    return Fernet(base64.urlsafe_b64encode(derived))
