"""Converts PDF and Word files to Markdown for `--docs`, with their headings and tables.

The libraries are in the `docs` extra, so `documents` imports this file only when it meets such a file.
"""

import io
import logging
import re
import statistics
import unicodedata
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import docx
import pdfplumber
from docx.table import Table

from promptvet.config.files import MAX_FILE_BYTES

Cells = list[str]

# A line of a PDF is a heading if its letters are this many times the usual size.
HEADING_SIZE = 1.15
# A page that is mostly a picture is a scan, unless it has more characters than a scanner's watermark.
MAX_CHARS_ON_A_SCAN = 50
# A footer and a running head may stand between the two halves of a table that crosses pages.
MAX_LINES_BETWEEN_PAGES = 3
# The characters that a font does not name, and symbol fonts' bullets.
_UNREADABLE = re.compile(r"\(cid:\d+\)|[\0\ue000-\uf8ff]")
# Some programs write a Chinese character as the radical that looks the same.
_RADICAL = re.compile("[\u2f00-\u2fdf]")
# Where a line was wrapped: in a cell, and in the middle of a sentence in Chinese or in Latin script.
_WRAPPED_CELL = re.compile("(?<=[\u3000-\u9fff\uff00-\uffef])\n|\n(?=[\u3000-\u9fff\uff00-\uffef])")
_WRAPPED_CHINESE = re.compile(r"(?<=\S{15}[\u4e00-\u9fff，、])\n(?=[\u4e00-\u9fff])")
_WRAPPED_LATIN = re.compile(r"(?<=[^\n]{20}[a-z,])\n(?=[a-z])")
# A paragraph's text as Word shows it once tracked changes are accepted. `Fallback` is a second copy of a text box.
_WORD_TEXT = "(.//w:t | .//w:r/w:tab | .//w:br)[not(ancestor::w:moveFrom or ancestor::*[local-name()='Fallback'])]"

# It warns of harmless faults in a file, many times for each page.
logging.getLogger("pdfminer").setLevel(logging.ERROR)


def pdf_pages(content: bytes) -> list[str | None]:
    """Returns each page as Markdown, or None for a scan. Only a table with ruled cells is known to be one."""
    pages: list[str | None] = []
    header: list[Cells] = []
    columns: list[int] = []
    lines_since_table = 0
    with pdfplumber.open(io.BytesIO(content)) as pdf:
        for page in pdf.pages:
            blocks = []
            for is_table, items in groupby(_lines_and_tables(page), lambda item: not isinstance(item, str)):
                if not is_table:
                    lines = list(items)
                    blocks.append("\n".join(lines))
                    lines_since_table += len(lines) if "\n## " not in blocks[-1] else MAX_LINES_BETWEEN_PAGES + 1
                    continue
                for table in items:
                    edges = sorted({round(cell[0]) for cell in table.cells})
                    is_first = not any(block.startswith("|") for block in blocks)
                    continues = is_first and edges == columns and lines_since_table <= MAX_LINES_BETWEEN_PAGES
                    rows = _pdf_cells(table)
                    if continues and not any(row in header for row in rows[:2]):
                        rows = [*header, *rows]
                    blocks.append(_markdown_table(rows))
                    header, columns, lines_since_table = _header_rows(rows), edges, 0
            text = _readable("\n\n".join(blocks))
            is_picture = sum(image["width"] * image["height"] for image in page.images) > page.width * page.height / 2
            pages.append(None if is_picture and len(text) <= MAX_CHARS_ON_A_SCAN else text)
            page.close()
    return pages


def _lines_and_tables(page: Any) -> Iterator[Any]:
    """Yields a page's lines as Markdown, in the order that they were written, and each table in its place."""
    tables = page.find_tables()
    usual_size = statistics.mode([round(char["size"]) for char in page.chars] or [0])
    for table in tables:
        page = page.outside_bbox(table.bbox, strict=False)
    # The order of writing keeps two columns of text apart.
    for line in page.extract_text_lines(use_text_flow=True):
        while tables and tables[0].bbox[1] < line["top"]:
            yield tables.pop(0)
        is_heading = min(char["size"] for char in line["chars"]) > usual_size * HEADING_SIZE
        yield f"\n## {line['text']}\n" if is_heading else line["text"]
    yield from tables


def _pdf_cells(table: Any) -> list[Cells]:
    """Returns a table's rows. A merged cell's text is repeated in each place that it covers, as for a Word file."""
    texts: dict[Any, str] = {}
    for row, cells in zip(table.rows, table.extract(), strict=True):
        texts |= {box: _WRAPPED_CELL.sub("", text) for box, text in zip(row.cells, cells, strict=True) if box}

    def text_at(x: float, y: float) -> str:
        return next((text for box, text in texts.items() if box[0] <= x < box[2] and box[1] <= y < box[3]), "")

    lefts = sorted({box[0] for box in texts})
    return [
        [texts[box] if box else text_at(left, row.bbox[1]) for box, left in zip(row.cells, lefts, strict=True)]
        for row in table.rows
    ]


def _readable(text: str) -> str:
    text = _RADICAL.sub(lambda radical: unicodedata.normalize("NFKC", radical[0]), text)
    return _WRAPPED_CHINESE.sub("", _WRAPPED_LATIN.sub(" ", _UNREADABLE.sub("", text))).strip()


def word_text(content: bytes) -> str:
    """Returns the body of a DOCX file as Markdown. Raises ValueError if it unpacks to more than a file may hold."""
    if sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(content)).infolist()) > MAX_FILE_BYTES:
        raise ValueError(f"it unpacks to over {MAX_FILE_BYTES:,} bytes")
    document = docx.Document(io.BytesIO(content))
    styles = {style.style_id: style.name or "" for style in document.styles}
    blocks = []
    # At any depth, since a content control wraps the paragraphs in it.
    for element in document.element.body.xpath("(.//w:p | .//w:tbl)[not(ancestor::w:p or ancestor::w:tbl)]"):
        if element.tag.endswith("}tbl"):
            rows = Table(element, document).rows
            cells = [[""] * row.grid_cols_before + [_text_in(cell._tc) for cell in row.cells] for row in rows]
            blocks.append(_markdown_table(cells))
        elif text := _text_in(element):
            blocks.append(_marker(element, styles) + text)
    return "\n\n".join(blocks)


def _text_in(element: Any) -> str:
    pieces = groupby(element.xpath(_WORD_TEXT), lambda piece: next(piece.iterancestors("{*}p"), None))
    return "\n".join("".join(piece.text or " " for piece in paragraph) for _, paragraph in pieces).strip()


def _marker(paragraph: Any, styles: Mapping[str, str]) -> str:
    """Returns what starts a paragraph in Markdown. Word stores its own styles' names in English, in any language."""
    style = styles.get(paragraph.style, "").lower()
    if heading := re.fullmatch(r"title|heading ([1-6])", style):
        return "#" * int(heading[1] or 1) + " "
    return "- " if style.startswith("list") or paragraph.xpath("./w:pPr/w:numPr") else ""


def _header_rows(rows: Sequence[Cells]) -> list[Cells]:
    """Returns the rows that name a table's columns. There are several if the first column's name spans them."""
    named = [row for row in rows if len(set(row)) > 1]
    return next((list(group) for _, group in groupby(named, lambda row: row[0])), [])


def _markdown_table(rows: Sequence[Cells]) -> str:
    """Returns a table with one row of column names. A row above those that is all one cell is a title."""
    header = _header_rows(rows)
    start = rows.index(header[0]) if header else len(rows)
    titles = [row[0] for row in rows[:start] if row]
    if not header:
        return "\n\n".join(titles)
    names = [" ".join(dict.fromkeys(column)) for column in zip(*header, strict=False)]
    lines = [names, ["---"] * len(names), *rows[start + len(header) :]]
    table = "\n".join("| " + " | ".join(map(_table_cell, cells)) + " |" for cells in lines)
    return "\n\n".join([*titles, table])


def _table_cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")
