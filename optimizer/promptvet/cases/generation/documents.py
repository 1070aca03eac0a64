"""Reads the user's documents (`--docs`), and splits them into passages that new test cases can be based on."""

import glob
import mimetypes
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from semantic_text_splitter import MarkdownSplitter, TextSplitter

from promptvet.cases.fields import PASSAGE_FIELD
from promptvet.config.files import read_bytes, read_text
from promptvet.config.prompts import MIN_QUOTED_BYTES
from promptvet.errors import InputError, Problems, some
from promptvet.notices import Notice, Warn
from promptvet_metrics import Case
from promptvet_metrics.records import digest, excerpt, normal

# The range of lengths that the splitter aims for.
PASSAGE_CHARS = (300, 1000)
# The splitter's time grows with the square of a text's length, so it gets this much at once.
WINDOW_CHARS = 100_000
# A shorter piece of a PDF or Word file, such as a heading or a footer, joins the next.
MIN_CONVERTED_CHARS = 50
MARKDOWN_SUFFIXES = (".md", ".markdown", ".mdx")
CONVERTED_SUFFIXES = (".pdf", ".docx")
# Word keeps such a file beside a document that is open.
LOCK_PREFIX = "~$"
# How an Office file starts if it has a password, or is in the format of Office 97.
_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"

_MARKDOWN_TABLE = re.compile(
    r"^(?:(?P<heading>#{1,6} .*+\n)\s*+)?"
    r"(?P<header>[^|\n]*+\|.*+\n(?=.*\|)(?=.*-)[-|:> \t]++\n)(?:[^|\n]*+\|.*+\n?)*+",
    re.MULTILINE,
)
_DELIMITED_TABLE = re.compile(r"\A\s*(?P<heading>)(?P<header>.*\n)(?s:.*)")


@dataclass(frozen=True)
class Passage:
    """A chunk of one of the user's documents.

    Attributes:
        place: Where it is, such as "docs/faq.md:12" or "docs/faq.pdf#page=3".
        text: The chunk, after its table's header if it starts inside a table.
        key: A hash of the chunk alone. A draft stores it, so that a later run recognises the passage.
    """

    place: str
    text: str
    key: str


def read_passages(
    patterns: Sequence[str], is_case_file: Callable[[Path], bool], held_out: Sequence[Case], warn: Warn
) -> list[Passage]:
    """Returns the passages of the documents that `--docs` names, without any that would show a held-out case.

    Raises InputError if there are none, or a file that is named by itself cannot be read. One that a folder or a glob
    merely holds is skipped with a warning.
    """
    problems = Problems()
    files: list[Path] = []
    for pattern in patterns:
        matches = _documents(pattern)
        if not matches:
            problems.append(Notice("generate.docs_no_match", pattern=pattern))
        files += matches
    problems.raise_any()
    _check_extra(files)

    passages: dict[str, Passage] = {}
    skipped = Problems()
    for path in dict.fromkeys(files):
        if is_case_file(path):
            warn(Notice("generate.not_a_document", file=str(path)))
            continue
        with (problems if path in map(Path, patterns) else skipped).collect():
            passages |= {passage.text: passage for passage in _passages_of(path, warn) if passage.text not in passages}
    problems.raise_any()
    safe = _without_held_out(list(passages.values()), held_out, warn)
    if patterns and not safe:
        raise InputError(*skipped, Notice("generate.docs_no_text"))
    for problem in skipped:
        warn(Notice("generate.docs_skipped", problem=problem))
    return safe


def _documents(pattern: str) -> list[Path]:
    """Returns the files that a path, folder or glob names. Images and lock files are skipped, unless named."""
    if Path(pattern).is_file():
        return [Path(pattern)]
    if Path(pattern).is_dir():
        pattern = f"{glob.escape(pattern)}/**"
    paths = map(Path, sorted(glob.glob(pattern, recursive=True)))  # noqa: PTH207 (may be absolute)
    return [path for path in paths if path.is_file() and not _is_picture(path) and path.name[:2] != LOCK_PREFIX]


def _is_picture(path: Path) -> bool:
    return (mimetypes.guess_type(path.name)[0] or "").startswith("image/")


def _check_extra(files: Sequence[Path]) -> None:
    """Raises InputError if a file needs the `docs` extra, and that is not installed."""
    if path := next((path for path in files if path.suffix.lower() in CONVERTED_SUFFIXES), None):
        try:
            import docx  # noqa: F401
            import pdfplumber  # noqa: F401
        except ImportError:
            raise InputError(Notice("generate.docs_extra", file=str(path))) from None


def _without_held_out(passages: Sequence[Passage], held_out: Sequence[Case], warn: Warn) -> list[Passage]:
    """Returns the passages that neither quote a held-out case nor were the source of one."""
    if not held_out:
        return list(passages)
    keys = {str(case.get(PASSAGE_FIELD)) for case in held_out}
    texts = [_squeezed(passage.text) for passage in passages]
    # One search of all the text for each case is far quicker than one of each passage.
    whole = "\n".join(texts)
    inputs = {_squeezed(case.text) for case in held_out if len(normal(case.text).encode()) >= MIN_QUOTED_BYTES}
    quoted = [text for text in inputs if text in whole]
    safe: list[Passage] = []
    leaking: list[Passage] = []
    for passage, text in zip(passages, texts, strict=True):
        leaks = passage.key in keys or any(quote in text for quote in quoted)
        (leaking if leaks else safe).append(passage)
    if leaking:
        warn(Notice("generate.passages_held_out", count=len(leaking), place=leaking[0].place))
    return safe


def _squeezed(text: str) -> str:
    """Returns a text without case or spaces, since a document may wrap its lines in the middle of a quote."""
    return "".join(normal(text, ignore_case=True).split())


def _passages_of(path: Path, warn: Warn) -> list[Passage]:
    """Returns a file's passages. Raises InputError if it cannot be read."""
    suffix = path.suffix.lower()
    if suffix in CONVERTED_SUFFIXES:
        passages: list[Passage] = []
        for place, part in _converted(path, warn).items():
            for _, text, _ in _split(part, ".md"):
                if passages and len(passages[-1].text) < MIN_CONVERTED_CHARS:
                    text = f"{passages.pop().text}\n\n{text}"
                passages.append(Passage(place, text, _key(text)))
        return passages
    whole = read_text(path, advice=Notice("generate.docs_save_as"))
    if "\0" in whole or whole.startswith("%PDF"):
        raise InputError(Notice("generate.docs_not_text", file=str(path), advice=Notice("generate.docs_save_as")))
    return [Passage(f"{path.as_posix()}:{line}", text, _key(chunk)) for line, text, chunk in _split(whole, suffix)]


def _key(text: str) -> str:
    return f"p-{digest(text, 10)}"


def _converted(path: Path, warn: Warn) -> dict[str, str]:
    """Returns a Word file, or each page of a PDF, as Markdown by its place. Raises InputError if there is no text."""
    from promptvet.cases.generation.pdf_docx import pdf_pages, word_text

    content = read_bytes(path)
    is_pdf = path.suffix.lower() == ".pdf"
    try:
        pages = pdf_pages(content) if is_pdf else [word_text(content)]
    except Exception as error:  # A damaged file can make the libraries raise anything.
        if "PDFPasswordIncorrect" in repr(error) or content.startswith(_OLE_SIGNATURE):
            raise InputError(Notice("generate.docs_locked", file=str(path))) from None
        raise InputError(Notice("generate.docs_damaged", file=str(path), error=excerpt(str(error), 80))) from None
    if not any(pages):
        raise InputError(Notice("generate.docs_scan", file=str(path)))
    if scans := [str(number) for number, page in enumerate(pages, 1) if page is None]:
        warn(Notice("generate.docs_scanned_pages", file=str(path), pages=some(scans)))
    name = path.as_posix()
    return {f"{name}#page={number}" if is_pdf else name: page for number, page in enumerate(pages, 1) if page}


def _split(text: str, suffix: str) -> Iterator[tuple[int, str, str]]:
    """Yields each chunk's line, the chunk after its table's header if it starts inside a table, and the chunk alone."""
    tables = (_DELIMITED_TABLE if suffix in (".csv", ".tsv") else _MARKDOWN_TABLE).finditer(text)
    table = next(tables, None)
    line = 1
    previous_start = 0
    for start, chunk in _chunks(text, suffix in MARKDOWN_SUFFIXES):
        line += text.count("\n", previous_start, start)
        previous_start = start
        while table and table.end() <= start:
            table = next(tables, None)
        shown = chunk
        if table and start >= table.start():
            end = start + len(chunk)
            if end <= table.end("header") < table.end():
                # It has none of the rows, and each passage that has some repeats it.
                continue
            shown = (table["heading"] or "") + table["header"] + text[max(start, table.end("header")) : end]
            shown = chunk if start == table.start() else shown
        yield line, shown, chunk


def _chunks(text: str, is_markdown: bool) -> Iterator[tuple[int, str]]:
    """Yields the start and the text of each chunk. A window starts at a chunk that is well inside the one before."""
    splitter = MarkdownSplitter(PASSAGE_CHARS) if is_markdown else TextSplitter(PASSAGE_CHARS)
    offset = 0
    while offset < len(text):
        window = text[offset : offset + WINDOW_CHARS]
        chunks = splitter.chunk_indices(window)
        cut = WINDOW_CHARS
        if offset + WINDOW_CHARS < len(text):
            starts = [start for start, _ in chunks if WINDOW_CHARS * 0.8 < start < WINDOW_CHARS * 0.95]
            # After a blank line, the Markdown is least likely to read differently without what came before.
            cut = max(starts, key=lambda start: (window.endswith("\n\n", 0, start), start), default=cut)
        yield from ((offset + start, chunk) for start, chunk in chunks if start < cut)
        offset += cut
