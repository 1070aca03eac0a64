"""A small workbook may name a huge range. Reading it costs only what it stores."""

import io
import zipfile

import openpyxl
import pytest

from promptvet.cases import sheets, workbook
from promptvet.cases.files import case_file
from promptvet.errors import InputError

END = "</sheetData>"
ROWS = [{"input": "a", "expected": "x"}, {"input": "b", "expected": "y"}]


@pytest.fixture
def edited(tmp_path):
    """A workbook of ROWS, with one replacement in its sheet's XML."""

    def edit(old, new):
        book = openpyxl.Workbook()
        for row in [ROWS[0], *(each.values() for each in ROWS)]:
            book.active.append(list(row))
        book.save(plain := io.BytesIO())
        with zipfile.ZipFile(plain) as source, zipfile.ZipFile(tmp_path / "c.xlsx", "w") as copy:
            for name in source.namelist():
                copy.writestr(name, source.read(name).decode().replace(old, new if "sheet1" in name else old))
        return tmp_path / "c.xlsx"

    return edit


def merging(cells):
    return f'{END}<mergeCells><mergeCell ref="{cells}"/></mergeCells>'


def read(path):
    return [row.values for row in case_file(path).read()]


LINKED = f'{END}<hyperlinks><hyperlink ref="D1:XFD1048576" location="Sheet!A1"/></hyperlinks>'
FAR_CELL = f'<row r="1048576"><c r="XFD1048576"><v>1</v></c></row>{END}'


@pytest.mark.parametrize("xml", [merging("D1:F1048576"), merging("C1:XFD1048576"), LINKED, FAR_CELL])
def test_a_huge_range_beside_the_table_changes_nothing(edited, xml):
    assert read(edited(END, xml)) == ROWS


@pytest.mark.parametrize("size", ["A1:XFD1048576", "A1"])
def test_the_size_that_a_sheet_claims_is_ignored(edited, size):
    assert read(edited('<dimension ref="A1:B3"', f'<dimension ref="{size}"')) == ROWS


def test_a_label_merged_to_the_last_row_hides_what_is_under_it_and_makes_no_rows(edited):
    assert read(edited(END, merging("B2:B1048576"))) == [row | {"expected": "x"} for row in ROWS]


@pytest.mark.parametrize("xml", [merging("D1:F1048576"), FAR_CELL])
def test_adding_to_a_sheet_that_is_used_to_its_last_row_is_refused(edited, xml):
    path = edited(END, xml)
    with pytest.raises(InputError, match=r"at most 1,048,576 rows.*--to"):
        case_file(path).append(path.read_bytes(), [{"input": "c"}])


@pytest.mark.parametrize(
    "xml",
    [
        LINKED,
        f'<row r="4" ht="30"/><row r="6"/>{END}',
        f'<row r="4"></row><row r="5"><c r="B5" s="0"/><c r="D5" s="0"/></row>{END}',
        f"<row><c/></row><row/>{END}",
        f'<row r="900"><c r="A900" s="0"/></row>{END}',
    ],
)
def test_rows_are_added_among_empty_ones(edited, xml):
    path = edited(END, xml)
    added = [{"input": f"<{number}> & co", "expected": "z"} for number in range(3)]
    path.write_bytes(case_file(path).append(path.read_bytes(), added))
    assert read(path) == ROWS + added
    sheet = openpyxl.load_workbook(path, read_only=True).active
    assert list(sheet.values)[3:6] == [tuple(row.values()) for row in added]


@pytest.mark.parametrize("module", [sheets, workbook], ids=["stored", "rows by columns"])
def test_too_many_cells_are_refused(edited, monkeypatch, module):
    monkeypatch.setattr(module, "MAX_CELLS", 3)
    with pytest.raises(InputError, match="over 3 cells"):
        read(edited(END, END))


def test_rows_that_reach_far_to_the_right_count_towards_a_limit(edited, monkeypatch):
    monkeypatch.setattr(sheets, "MAX_PADDED_CELLS", 20_000)
    far_rows = [f'<row r="{row}"><c r="XFD{row}" s="0"/></row>' for row in (4, 5)]
    assert read(edited(END, far_rows[0] + END)) == ROWS
    with pytest.raises(InputError, match="over 20,000 cells, counting the empty ones"):
        read(edited(END, "".join(far_rows) + END))


@pytest.mark.parametrize(
    "rows",
    [
        '<row r="9"><c r="A9"><v>1</v></c></row><row r="8"><c r="A8"><v>2</v></c></row>',
        '<row r="9"><c r="B9"><v>1</v></c><c r="A9"><v>2</v></c></row>',
        '<row r="99999999999"><c r="A99999999999"><v>1</v></c></row>',
    ],
    ids=["rows out of order", "cells out of order", "past the last row"],
)
def test_a_misplaced_cell_is_refused_and_never_dropped(edited, rows):
    with pytest.raises(InputError, match="is not an xlsx workbook"):
        read(edited(END, rows + END))


@pytest.mark.parametrize(
    "cell", ['<c r="A9" t="s"><v>99</v></c>', '<c r="A9" s="99"><v>1</v></c>', '<c r="ZZZ9"><v>1</v></c>']
)
def test_a_damaged_cell_is_refused_in_words(edited, cell):
    with pytest.raises(InputError, match="is not an xlsx workbook"):
        read(edited(END, f'<row r="9">{cell}</row>{END}'))


@pytest.mark.parametrize(("saved", "text"), [("<v>yes</v>", "yes"), ("<v></v>", "")])
def test_a_formula_reads_as_its_saved_result(edited, saved, text):
    row = f'<row r="4"><c r="A4"><v>7</v></c><c r="B4" t="str"><f>C1</f>{saved}</c></row>'
    assert read(edited(END, row + END))[-1] == {"input": "7", "expected": text}
