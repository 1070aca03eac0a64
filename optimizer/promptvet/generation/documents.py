"""The user's documents, as passages."""

import glob
import logging
import mimetypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from semantic_text_splitter import MarkdownSplitter, TextSplitter

from promptvet.cases.own_fields import PASSAGE
from promptvet.errors import InputError, Problems
from promptvet.files.text import read_text
from promptvet.hashing import digest
from promptvet.prompts.quoting import quoted_in
from promptvet.results.reasons import reason
from promptvet_metrics import Case

log = logging.getLogger(__name__)

PASSAGE_CHARS = (300, 1000)
PASSAGES_PER_REQUEST = 25
AS_TEXT = "Save it as UTF-8 text or Markdown"


@dataclass(frozen=True)
class Passage:
    """`place` is its file and line."""

    place: str
    text: str

    @property
    def key(self) -> str:
        return f"p-{digest(self.text, 10)}"


def read_passages(
    patterns: Sequence[str], is_case_file: Callable[[Path], bool], held_out: Sequence[Case]
) -> list[Passage]:
    """None from a case file of the experiment, none that quotes a held-out case, and none that one was drafted from."""
    files, problems = list[Path](), Problems()
    for pattern in patterns:
        if not (found := _files(pattern)):
            problems.append(
                f'--docs: no file matches "{pattern}". Give a file, a folder or a glob such as "docs/*.md".'
            )
        files += found
    passages: dict[str, Passage] = {}
    for path in dict.fromkeys(files):
        if is_case_file(path):
            log.warning(reason("generate.not_a_document", file=str(path)))
            continue
        with problems.collect():
            passages |= {each.text: each for each in _split(path) if each.text not in passages}
    problems.raise_any()
    used = [case.get(PASSAGE) for case in held_out]
    if spoilt := [each for each in passages.values() if each.key in used or quoted_in(each.text, held_out, "")]:
        log.warning(reason("generate.passages_held_out", count=len(spoilt), place=spoilt[0].place))
    for each in spoilt:
        del passages[each.text]
    if patterns and not passages:
        raise InputError("--docs: the files hold no text to write cases about. Give others.")
    return list(passages.values())


def share_of(passages: Sequence[Passage], request: int) -> list[Passage]:
    """All of them if they fit in one request. Otherwise each request gets others, from all over the documents."""
    stride = -(-len(passages) // PASSAGES_PER_REQUEST) or 1
    return list(passages[request % stride :: stride])


def listed(passages: Sequence[Passage]) -> str:
    return "\n".join(f'<passage number="{n}">\n{each.text}\n</passage>' for n, each in enumerate(passages, 1))


def _files(pattern: str) -> list[Path]:
    if Path(pattern).is_file():
        return [Path(pattern)]
    pattern = f"{glob.escape(pattern)}/**" if Path(pattern).is_dir() else pattern
    found = glob.glob(pattern, recursive=True)  # noqa: PTH207 (may be absolute)
    return [path for path in map(Path, sorted(found)) if path.is_file() and not _is_a_picture(path)]


def _is_a_picture(path: Path) -> bool:
    return (mimetypes.guess_type(path.name)[0] or "").startswith("image/")


def _split(path: Path) -> list[Passage]:
    text = read_text(path, advice=AS_TEXT)
    if "\0" in text or text.startswith("%PDF"):
        raise InputError(f"{path}: is not text. {AS_TEXT}.")
    is_markdown = path.suffix.lower() in (".md", ".markdown", ".mdx")
    splitter = MarkdownSplitter(PASSAGE_CHARS) if is_markdown else TextSplitter(PASSAGE_CHARS)
    passages, line, counted = [], 1, 0
    for start, chunk in splitter.chunk_indices(text):
        line, counted = line + text.count("\n", counted, start), start
        passages.append(Passage(f"{path.as_posix()}:{line}", chunk))
    return passages
