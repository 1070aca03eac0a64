import io
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl.chart import BarChart, Reference
from openpyxl.styles import Font
from openpyxl.worksheet.datavalidation import DataValidation

from promptvet.cases.files import CaseFile, Layout, case_file
from promptvet.errors import InputError

SHEET = "xl/worksheets/sheet1.xml"


def edited(name, content, index, encoding="utf-8-sig", **changes):
    file = case_file(Path(name), Layout(["input"], encoding))
    stored = content.encode() if isinstance(content, str) else content
    changes = {tuple(key.split("__")): value for key, value in changes.items()}
    new, _ = file.edit(stored, file.rows_in(stored), index, changes)
    return new.decode() if isinstance(content, str) else new


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.csv", '\ufeffMy cases\r\n\r\nnote;input;expected\r\n"a;\r\nb"; one ;x\r\n\r\n"say ""hi""";two; OLD'),
        ("c.csv", '"input","expected"\r"one","x"\r"two","OLD"\r'),
        ("c.tsv", "input\texpected\tnote\none\tx\t\n5\" pipe\tOLD\t'=1\n"),
        ("c.jsonl", '{"input":"\\u4e00","n":1.10}\r\n\r\n{ "expected" : "OLD", "input":"expected", "n": NaN }'),
        (
            "c.json",
            '\ufeff[\n\t{"input": "[one]"},\n\t{"v": {"expected": 1e3},\n\t "expected": "OLD", "input": "two"}]',
        ),
        ("c.json", '{"input": "one"}\n{"input": "two", "expected": "OLD"}\n'),
        (
            "c.yaml",
            "\ufeff# 头\r\n- input: &a one 😀\r\n\r\n-   input: *a\r\n    expected: OLD  # why\r\n    n: 1.10\r\n",
        ),
        ("c.yaml", "---\n- {input: one}\n- {input: two, expected: OLD, n: 007} # why\n"),
    ],
)
def test_only_the_value_changes(name, text):
    assert edited(name, text, 1, expected="new") == text.replace("OLD", "new")


@pytest.mark.parametrize(
    ("encoding", "codec", "mark"),
    [("gbk", "gbk", ""), ("utf-16", "utf-16-le", "\ufeff"), ("utf-16", "utf-16-be", "\ufeff")],
)
def test_the_encoding_stays(encoding, codec, mark):
    text = mark + "input,expected\n问题,旧\n"
    assert edited("c.csv", text.encode(codec), 0, encoding, expected="新") == text.replace("旧", "新").encode(codec)


def test_a_character_that_the_encoding_lacks_is_refused():
    with pytest.raises(InputError, match="gbk cannot hold '😀'"):
        edited("c.csv", "input\n问题\n".encode("gbk"), 0, "gbk", input="😀")


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("c.csv", "Title\ninput,n\na,1\n\ninput,n\nb,2", "Title\ninput,n,new\na,1,yes\n\ninput,n,new\nb,2,"),
        ("c.csv", "input,,\na,,\nb\n", "input,new,\na,yes,\nb,\n"),
        ("c.jsonl", '{"input":"a","n":1}\n', '{"input":"a","n":1,"new":"yes"}\n'),
        ("c.json", '[{\n  "input": "a"\n}]', '[{\n  "input": "a",\n  "new": "yes"\n}]'),
        ("c.yaml", "- input: a # c\n\n# next\n- input: b", "- input: a # c\n  new: 'yes'\n\n# next\n- input: b"),
        ("c.yaml", "- input: a\n  tags:\n  - x\n", "- input: a\n  tags:\n  - x\n  new: 'yes'\n"),
        ("c.yaml", "- input: |\n    a", "- new: 'yes'\n  input: |\n    a"),
        ("c.yaml", "- {input: a}", '- {input: a, new: "yes"}'),
        ("c.yaml", "- input: a\n  new:\n  n: 1\n", "- input: a\n  new: 'yes'\n  n: 1\n"),
    ],
)
def test_a_field_that_the_row_lacks_is_added(name, before, after):
    assert edited(name, before, 0, new="yes") == after


def test_a_nested_value_is_changed_in_place():
    text = '{"input": "q", "vars": {"a": "OLD", "b": 2}}'
    assert edited("c.jsonl", text, 0, vars__a="new") == text.replace("OLD", "new")


def test_a_yaml_value_from_an_anchor_changes_for_one_case_or_not_at_all():
    text = "- &base {input: a, expected: &label x}\n- <<: *base\n  input: b\n- {input: c, expected: *label}\n"
    assert edited("c.yaml", text, 1, expected="new") == text.replace("input: b\n", "input: b\n  expected: new\n")
    assert edited("c.yaml", text, 2, expected="new") == text.replace("*label", "new")
    with pytest.raises(InputError, match=r"c\.yaml:1: cannot be changed by itself"):
        edited("c.yaml", text, 0, expected="new")


@pytest.mark.parametrize(("rest", "written"), [("", "|-\n    a\n    b"), ("  ", '"a\\nb"  '), (" # c", '"a\\nb" # c')])
def test_lines_of_text_in_yaml_take_in_nothing_that_followed_the_old_value(rest, written):
    assert edited("c.yaml", f"- input: old{rest}\n", 0, input="a\nb") == f"- input: {written}\n"


def test_a_formula_in_a_csv_cell_is_written_as_text():
    assert edited("c.csv", "input\na\n", 0, input="=1+1") == "input\n'=1+1\n"


TEXTS = (
    st.text(st.sampled_from(list("ab1 \n\t,;\"'=#:-|>{[\\&<中😀\x85\u2028\x07")), min_size=1)
    .map(str.strip)
    .filter(bool)
)


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".json", ".yaml", ".xlsx"])
@given(old=TEXTS, new=TEXTS, index=st.integers(0, 1))
def test_any_text_reads_back_as_typed(suffix, old, new, index):
    rows, path = [{"input": old, "expected": old}] * 2, Path(f"c{suffix}")
    content = case_file(path).create(rows)
    found = case_file(path).rows_in(edited(path.name, content, index, expected=new, note=new))
    assert found[index].values == {"input": old, "expected": new, "note": new}


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".yaml"])
@given(
    edits=st.lists(st.tuples(st.integers(0, 3), st.sampled_from(["input", "note"]), TEXTS), min_size=1, max_size=4),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8-sig", "utf-16", "gb18030"]),
)
def test_editing_a_rows_own_lines_gives_what_editing_the_whole_file_does(suffix, edits, line_end, encoding):
    file = case_file(Path(f"c{suffix}"), Layout(encoding=encoding))
    text = case_file(file.path).create([{"input": "中"}, {"input": "a\nb"}] * 2).decode("utf-8-sig")
    content = re.sub(r"\r?\n", line_end, text).encode(encoding)
    rows = file.rows_in(content)
    for index, name, value in edits:
        wanted, wanted_rows = CaseFile.edit(file, content, rows, index, {(name,): value})
        content, rows = file.edit(content, rows, index, {(name,): value})
        assert content == wanted
        assert [(row.place, row.values) for row in rows] == [(row.place, row.values) for row in wanted_rows]


def test_a_csv_file_is_read_past_the_part_that_is_searched_for_its_header():
    rows = [{"input": f"{number}\n" + "x" * 700_000} for number in range(3)]
    file = case_file(Path("c.csv"))
    content = file.create(rows)
    assert [row.values for row in file.rows_in(content)] == rows
    with pytest.raises(InputError, match="is not utf-8 text"):
        file.rows_in(content + b"\xff")


def workbook(prepare=lambda sheet: None):
    book = openpyxl.Workbook()
    for row in (["Cases"], ["note", "input", "expected"], [None, "one", "x"], [7, "two", "y", None, "aside"]):
        book.active.append(row)
    book.active["C3"].font = Font(bold=True)
    book.active.add_data_validation(DataValidation(type="list", formula1='"x,y"', sqref="C3:C4"))
    totals, chart = book.create_sheet("Totals"), BarChart()
    totals["A1"] = '=COUNTIF(Sheet!C:C,"x")'
    chart.add_data(Reference(totals, 1, 1))
    totals.add_chart(chart)
    prepare(book.active)
    book.save(content := io.BytesIO())
    return content.getvalue()


def parts(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def repacked(content, name, change):
    with zipfile.ZipFile(new := io.BytesIO(), "w") as archive:
        for each, part in parts(content).items():
            archive.writestr(each, change(part) if each == name else part)
    return new.getvalue()


def test_a_workbook_keeps_all_but_the_cell():
    before = workbook()
    old, new = parts(before), parts(after := edited("c.xlsx", before, 0, expected="=1+1"))
    for each in (old, new):
        each[SHEET] = re.sub(rb'<c r="C3".*?</c>', b"", each[SHEET])
    cell = openpyxl.load_workbook(io.BytesIO(after)).active["C3"]
    assert old == new
    assert (cell.value, cell.data_type, cell.font.bold) == ("=1+1", "s", True)


def test_a_new_column_goes_past_all_that_the_sheet_holds():
    after = edited("c.xlsx", workbook(), 0, new="yes", note="first")
    rows = list(openpyxl.load_workbook(io.BytesIO(after), read_only=True).active.values)
    assert rows[1:3] == [("note", "input", "expected", None, None, "new"), ("first", "one", "x", None, None, "yes")]


def test_formulas_are_calculated_again_when_the_workbook_is_opened():
    before = repacked(workbook(), "xl/workbook.xml", lambda xml: xml.replace(b'fullCalcOnLoad="1"', b""))
    assert b'fullCalcOnLoad="1"' in parts(edited("c.xlsx", before, 0, expected="y"))["xl/workbook.xml"]


def test_a_sheet_whose_tags_have_a_prefix_is_edited():
    def prefixed(xml):
        return re.sub(rb"<(/?)(?=\w)", rb"<\1x:", xml).replace(b"xmlns=", b"xmlns:x=")

    after = edited("c.xlsx", repacked(workbook(), SHEET, prefixed), 1, expected="new")
    assert openpyxl.load_workbook(io.BytesIO(after)).active["C4"].value == "new"


@pytest.mark.parametrize("index", [0, 1])
def test_a_label_that_is_merged_over_two_cases_is_refused(index):
    with pytest.raises(InputError, match="cannot be changed by itself"):
        edited("c.xlsx", workbook(lambda sheet: sheet.merge_cells("C3:C4")), index, expected="new")


def test_a_formula_is_never_overwritten():
    before = repacked(workbook(), SHEET, lambda xml: xml.replace(b"<v>7</v>", b"<f>3+4</f><v>7</v>"))
    with pytest.raises(InputError, match="cell A4 is a formula"):
        edited("c.xlsx", before, 1, note="8")


def saved_by_libreoffice(content, folder):
    if not (program := shutil.which("soffice")):
        pytest.skip("there is no LibreOffice (soffice) on the PATH")
    (folder / "c.xlsx").write_bytes(content)
    options = ["--headless", f"-env:UserInstallation={(folder / 'profile').as_uri()}", "--convert-to", "xlsx"]
    subprocess.run([program, *options, "--outdir", "saved", "c.xlsx"], cwd=folder, check=True, capture_output=True)
    return (folder / "saved" / "c.xlsx").read_bytes()


@pytest.mark.slow
def test_a_workbook_makes_a_round_trip_through_libreoffice(tmp_path):
    file = case_file(Path("c.xlsx"))
    texts = ["=1+1", "007", "TRUE", "2026-03-01", "退款 😀 <&>", "two\n lines", "bell\x07", "1" * 20]
    content = file.append(workbook(), [{"input": text, "expected": "x"} for text in texts])
    content = edited("c.xlsx", content, 1, expected="x", promptvet_status="approved")
    wanted = [row.values for row in file.rows_in(content)]
    assert [row["input"] for row in wanted] == ["one", "two", *texts]

    content = saved_by_libreoffice(content, tmp_path)
    assert b"LibreOffice" in parts(content)["docProps/app.xml"]
    assert [row.values for row in file.rows_in(content)] == wanted
    content = edited("c.xlsx", content, 0, expected="y", promptvet_status="rejected")
    content = file.append(content, [wanted[2]])
    wanted = [wanted[0] | {"expected": "y", "promptvet_status": "rejected"}, *wanted[1:], wanted[2]]

    for version in (content, saved_by_libreoffice(content, tmp_path)):
        assert [row.values for row in file.rows_in(version)] == wanted
        sheet, totals = openpyxl.load_workbook(io.BytesIO(version))
        assert (sheet["A1"].value, sheet["E4"].value, sheet["C3"].font.bold) == ("Cases", "aside", True)
        assert [rule.formula1 for rule in sheet.data_validations.dataValidation] == ['"x,y"']
        assert totals["A1"].value == '=COUNTIF(Sheet!C:C,"x")'
        assert "xl/charts/chart1.xml" in parts(version)
