"""Attachments: the images and PDFs that go with a case, and how they are sent to a model.

A case holds no file's content. Its user message has a reference to each file, as one of its parts:

    {"type": "attachment", "field": "scan", "path": "/cases/7.png", "media_type": "image/png", "sha256": "9f86…"}

References are what is stored. `with_files` replaces them by OpenAI's content parts just before a request is sent. A
model is never told a file's name, which may give the answer away, and which is no part of the case's identity.
"""

import base64
import hashlib
import io
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

from promptvet_metrics.reasons import Reason
from promptvet_metrics.records import Case, Message, MetricError, Part, is_attachment, normal, text_in

PDF = "application/pdf"
_INLINE_TYPES = ("image", "image_url", "input_image", "file", "input_file", "document")
# A preview fits a square of this many pixels. An image that does, and has few enough bytes, is its own preview.
PREVIEW_PIXELS = 1400
PREVIEW_BYTES = 200_000


def media_in(messages: Iterable[Message]) -> list[Part]:
    """Returns the images and files in the user's messages: attachments, and those that are written out in full."""
    contents = [message.get("content") for message in messages if message.get("role") == "user"]
    parts = [part for content in contents if isinstance(content, list) for part in content if isinstance(part, dict)]
    return [part for part in parts if is_attachment(part) or part.get("type") in _INLINE_TYPES]


def with_parts(message: Message, parts: Sequence[Part]) -> Message:
    """Returns a message with more parts at its end."""
    if not parts:
        return message
    content = message.get("content") or []
    written = content if isinstance(content, list) else [{"type": "text", "text": text_in(content)}]
    return {**message, "content": [*written, *parts]}


def with_files(messages: Iterable[Message]) -> list[Message]:
    """Returns the messages as a model takes them, with each attachment's content. Raises as `content_of` does."""
    return with_each(messages, lambda attachment: as_part(attachment, content_of(attachment)))


def with_each(messages: Iterable[Message], change: Callable[[Part], Part]) -> list[Message]:
    """Returns the messages with `change(attachment)` in place of each attachment."""
    changed = []
    for message in messages:
        parts = message.get("content")
        if isinstance(parts, list) and any(map(is_attachment, parts)):
            # Providers refuse an empty text, which a template leaves in a case that is only a file.
            parts = [part for part in parts if part != {"type": "text", "text": ""}]
            message = {**message, "content": [change(part) if is_attachment(part) else part for part in parts]}
        changed.append(message)
    return changed


def content_of(attachment: Part) -> bytes:
    """Returns the bytes of an attachment's file. Raises MetricError unless they are still those of the case."""
    path = Path(attachment["path"])
    with suppress(OSError):
        if path.is_file() and hashlib.sha256(content := path.read_bytes()).hexdigest() == attachment["sha256"]:
            return content
    raise MetricError(Reason("metric_error.attachment_changed", path=str(path)))


def found_near(attachment: Part, folder: Path) -> Part:
    """Returns an attachment with the path that its file has now, if it has moved with the project in `folder`.

    For /old/scans/7.png, it tries old/scans/7.png, scans/7.png and 7.png, from `folder` and from each folder above it.
    """
    names = Path(attachment["path"]).parts
    moved = (root.joinpath(*names[start:]) for root in (folder, *folder.parents) for start in range(1, len(names)))
    for path in chain([attachment["path"]], map(str, moved)):
        with suppress(MetricError):
            content_of(attachment | {"path": path})
            return attachment | {"path": path}
    return attachment


def by_content_alone(value: Any) -> Any:
    """Returns JSON values without the path of any attachment in them, so that they are equal wherever the files are."""
    if isinstance(value, dict):
        return value | {"path": ""} if is_attachment(value) else {k: by_content_alone(v) for k, v in value.items()}
    return list(map(by_content_alone, value)) if isinstance(value, list | tuple) else value


def is_same_input(first: str | list[Message], second: str | list[Message]) -> bool:
    """Returns whether two inputs say the same and have the same files, wherever those were."""
    return normal(by_content_alone(first)) == normal(by_content_alone(second))


def page_count(pdf: bytes) -> int:
    """Returns the number of a PDF's pages. Raises ValueError if it is damaged, or needs a password."""
    from pypdf import PdfReader

    # It logs each flaw that it reads past.
    logging.getLogger("pypdf").setLevel(logging.CRITICAL)
    try:
        return len(PdfReader(io.BytesIO(pdf)).pages)
    except Exception as error:  # A damaged file can make it raise almost anything.
        raise ValueError(error) from None


def as_part(attachment: Part, content: bytes) -> Part:
    """Returns an attachment with this content as a part of a message, in OpenAI's chat format."""
    url = data_url(attachment["media_type"], content)
    if attachment["media_type"] == PDF:
        return {"type": "file", "file": {"filename": neutral_name(attachment), "file_data": url}}
    return {"type": "image_url", "image_url": {"url": url}}


def data_url(media_type: str, content: bytes) -> str:
    """Returns a URL that holds the content."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def neutral_name(attachment: Part) -> str:
    """Returns a file name that depends only on the content, such as "9f86d081884c.png"."""
    return f"{attachment['sha256'][:12]}.{attachment['media_type'].partition('/')[2]}"


def preview(attachment: Part) -> tuple[str, bytes]:
    """Returns the media type and content of an attachment, shrunk if it is a large image. Raises as `content_of`."""
    content = content_of(attachment)
    smaller = attachment["media_type"] != PDF and _shrunk(Path(attachment["path"]), attachment["sha256"])
    return ("image/jpeg", smaller) if smaller else (attachment["media_type"], content)


@lru_cache(maxsize=256)
def _shrunk(path: Path, sha256: str) -> bytes | None:
    """Returns a large image as a smaller JPEG, and None for a small one. `sha256` keeps the cache up to date."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as image:
            if max(image.size) <= PREVIEW_PIXELS and path.stat().st_size <= PREVIEW_BYTES:
                return None
            image.thumbnail((PREVIEW_PIXELS, PREVIEW_PIXELS), reducing_gap=1)
            upright = ImageOps.exif_transpose(image).convert("RGBA")
    except OSError:
        raise MetricError(Reason("metric_error.attachment_changed", path=str(path))) from None
    # JPEG has no transparency, and would turn it black.
    on_white = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright)
    on_white.convert("RGB").save(jpeg := io.BytesIO(), "JPEG", quality=70)
    return jpeg.getvalue()


def with_paths(case: Case, path_of: Callable[[Part], str] = lambda attachment: "(attached)") -> Case:
    """Returns the case with other paths in the fields of its attachments. By default a placeholder gets no path."""
    if not case.attachments:
        return case
    paths = defaultdict(list)
    for attachment in case.attachments:
        paths[attachment["field"]].append(path_of(attachment))
    fields = case.fields
    for name, values in paths.items():
        fields = with_field(fields, name, values if isinstance(case.get(name), list) or values[1:] else values[0])
    return replace(case, fields=fields)


def with_field(fields: Mapping[str, Any], path: str, value: Any) -> dict[str, Any]:
    """Returns the fields with a new value under a name or a dotted path."""
    first, _, rest = path.partition(".")
    if path not in fields and rest and isinstance(fields.get(first), Mapping):
        return {**fields, first: with_field(fields[first], rest, value)}
    return {**fields, path: value}


def known_by_text(cases: Iterable[Case]) -> list[Case]:
    """Returns the cases that a text could quote. Words that go with various files, such as "Read this", are no case."""
    cases = list(cases)
    files_by_text = defaultdict(set)
    for case in cases:
        if case.attachments:
            files_by_text[case.text].add(case.attachment_marks)
    return [case for case in cases if not case.attachments or len(files_by_text[case.text]) == 1]


def with_names(case_input: str | list[Message]) -> str | list[Message]:
    """Returns an input for a person to read. One with attachments is a text, as in "[7.png] Read this"."""
    case = Case("", case_input)
    names = [f"[{Path(attachment['path']).name}]" for attachment in case.attachments]
    return " ".join([*names, case.text]).strip() if names else case_input
