"""Finds and checks the files that a row names in the fields of `cases.attachments`.

`promptvet_metrics.attachments` describes the references that this makes, and sends their files to a model.
"""

import hashlib
import io
import re
import warnings
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from promptvet.errors import InputError
from promptvet.notices import Notice
from promptvet_metrics.attachments import PDF, page_count, with_parts
from promptvet_metrics.records import Message, Part, excerpt, from_cell, is_attachment, is_empty, reach, wrap_in_list

# The most that a case's files may hold together. Providers refuse a request of little more.
MAX_MEGABYTES = 20
MAX_MEGAPIXELS = 80
# Pillow's names for the formats that providers take. It calls some cameras' JPEG files "MPO".
_IMAGE_TYPES = {"PNG": "image/png", "JPEG": "image/jpeg", "MPO": "image/jpeg", "GIF": "image/gif", "WEBP": "image/webp"}


def read_attachments(values: Mapping[str, Any], fields: Sequence[str], folder: Path) -> list[Part]:
    """Returns a reference to each file in a row's `fields`. Raises InputError for one that cannot be sent."""
    attachments = []
    size = 0
    for field in fields:
        for written in _paths_in(reach(values, field), field):
            path = _find(written, field, folder)
            status = path.stat()
            size += status.st_size
            if size > MAX_MEGABYTES * 1_000_000:
                raise InputError(Notice("attachment.too_large", field=field, path=written, most=MAX_MEGABYTES))
            try:
                media_type, sha256 = _identify(path, status.st_size, status.st_ctime_ns)
            except ValueError:
                notice = Notice("attachment.unsupported", field=field, path=written, most=MAX_MEGAPIXELS)
                raise InputError(notice) from None
            reference = {"field": field, "path": str(path), "media_type": media_type, "sha256": sha256}
            attachments.append({"type": "attachment", **reference})
    return attachments


def attached(case_input: str | list[Message], attachments: Sequence[Part]) -> str | list[Message]:
    """Returns an input with the attachments at the end of the user's last message."""
    if not attachments:
        return case_input
    messages = [{"role": "user", "content": case_input}] if isinstance(case_input, str) else list(case_input)
    if not any(message["role"] == "user" for message in messages):
        messages.append({"role": "user"})
    last = max(index for index, message in enumerate(messages) if message["role"] == "user")
    messages[last] = with_parts(messages[last], attachments)
    return messages


def detached(case_input: str | list[Message]) -> str | list[Message]:
    """Returns an input as its row has it, without its attachments."""
    if isinstance(case_input, str):
        return case_input
    messages = []
    for message in case_input:
        parts = message.get("content")
        if isinstance(parts, list) and any(map(is_attachment, parts)):
            parts = [part for part in parts if not is_attachment(part)]
            is_text = all(isinstance(part, dict) and part.get("type") == "text" for part in parts)
            message = {**message, "content": "\n".join(part["text"] for part in parts) if is_text else parts}
            if len(case_input) == 1 and is_text:
                return str(message["content"])
        messages.append(message)
    return messages


def _paths_in(value: Any, field: str) -> list[str]:
    """Returns the paths in a field. A cell may hold a list, or a path on each line."""
    items = [item for item in wrap_in_list(from_cell(value)) if not is_empty(item)]
    for item in items:
        if not isinstance(item, str) or re.match(r"\s*(https?://|data:)", item):
            raise InputError(Notice("attachment.no_path", field=field, value=excerpt(item, 60)))
    return [line.strip() for item in items for line in item.splitlines() if line.strip()]


def _find(written: str, field: str, folder: Path) -> Path:
    """Returns the file at a path, which may be a file:// address, or have Windows' separators."""
    name = written.removeprefix("file://")
    for spelling in (name, unquote(name), name.replace("\\", "/")):
        try:
            path = (folder / spelling).resolve()
            if path.is_file():
                path.open("rb").close()
                return path
        except (OSError, ValueError, RuntimeError):
            continue
    raise InputError(Notice("attachment.missing", field=field, path=excerpt(written, 200), folder=str(folder)))


# Cached, since a command reads its cases several times. The size and the time tell when the file has changed.
@lru_cache(maxsize=100_000)
def _identify(path: Path, size: int, changed_ns: int) -> tuple[str, str]:
    """Returns a file's media type, by its content, and its hash. Raises ValueError if it is no whole image or PDF."""
    from PIL import Image

    content = path.read_bytes()
    sha256 = hashlib.sha256(content).hexdigest()
    if content[:1024].lstrip(b"\xef\xbb\xbf \r\n").startswith(b"%PDF-") and b"%%EOF" in content and page_count(content):
        return PDF, sha256
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(content), formats=["PNG", "JPEG", "GIF", "WEBP"])
            if image.width * image.height > MAX_MEGAPIXELS * 1_000_000:
                raise ValueError("too many pixels")
            if image.format == "PNG":
                image.verify()
            else:
                # Only decoding shows that such a file is whole. A JPEG decodes far sooner at a small size.
                image.draft(None, (1, 1))
                image.load()
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(error) from None
    return _IMAGE_TYPES[str(image.format)], sha256
