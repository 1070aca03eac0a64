import csv
import datetime
import io

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl.worksheet.table import Table

from promptvet.cases.files import FORMATS, Layout, case_file
from promptvet.config.files import write_files
from promptvet.errors import InputError
from promptvet_metrics import Case, Transcript, build_metric
from promptvet_metrics.records import from_cell

LAYOUT = Layout(["input"])
TEXT = st.one_of(
    st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\r\ufffe\uffff"), min_size=1),
    st.sampled_from(
        ["no", "0123", "12:30", "1e3", "TRUE", "=1+1", "'=A1", "-5", "@me", " a ", 'say "x";\ty|z', "null"]
    ),
).filter(str.strip)


def read(path, layout=LAYOUT):
    return [row.values for row in case_file(path, layout).read()]


def appended(path, rows):
    return case_file(path).append(path.read_bytes(), rows)


def workbook(tmp_path, rows, change=lambda sheet: None):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    change(book.active)
    book.save(tmp_path / "c.xlsx")
    return tmp_path / "c.xlsx"


@pytest.mark.parametrize("suffix", sorted(FORMATS.keys() - {".yml"}))
@given(texts=st.lists(st.tuples(TEXT, TEXT), min_size=2, max_size=3))
@pytest.mark.slow
def test_a_case_survives_being_written_and_appended(tmp_path_factory, suffix, texts):
    path = tmp_path_factory.mktemp("trip") / f"c{suffix}"
    rows = [{"input": one, "expected": other, "calls": [{"name": other, "args": {"n": 1}}]} for one, other in texts]
    write_files({path: case_file(path).create(rows[:1])})
    write_files({path: appended(path, rows[1:])})
    assert [row | {"calls": from_cell(row["calls"])} for row in read(path)] == rows


@pytest.mark.parametrize("text", ["=1+1", "+1", "-A1", "@SUM(A1)", "\t=1", '=HYPERLINK("x")'])
def test_text_that_looks_like_a_formula_is_written_as_text(tmp_path, text):
    cells = list(csv.reader(io.StringIO(case_file(tmp_path / "c.csv").create([{"input": "a", text: text}]).decode())))
    assert [row[1] for row in cells] == [f"'{text}"] * 2
    sheet = openpyxl.load_workbook(io.BytesIO(case_file(tmp_path / "c.xlsx").create([{"input": text}]))).active
    assert (sheet["A2"].value, sheet["A2"].data_type) == (text, "s")


def test_stray_spaces_go_and_quoted_ones_stay(tmp_path):
    (tmp_path / "c.csv").write_text('sep=;\ninput ; expected\n a b \u3000;x \n" c ";"y "\n')
    assert read(tmp_path / "c.csv") == [{"input": "a b", "expected": "x"}, {"input": " c ", "expected": "y "}]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.csv", "input,expected\n“a, b”,c\n", r"c.csv:2: has 3 cells.*Curly quotes"),
        ("c.csv", "input,expected,\nhi, there,a\n", "c.csv:2: has 3 cells, and the header has 2"),
        ("c.csv", "“input”,“expected”\n“a”,“c”\n", "Curly quotes"),
        ("c.csv", "input，expected\na，c\n", "Full-width commas"),
        ("c.jsonl", "{“input”: “a”}", "c.jsonl:1: is not JSON.*curly"),
        ("c.xlsx", "input\na", "is not an xlsx workbook"),
    ],
)
def test_an_ambiguous_file_names_the_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text, "utf-8")
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("value", "form", "text"),
    [
        (5.0, "General", "5"),
        (0.1 + 0.2, "General", "0.3"),
        (13800138000, "General", "13800138000"),
        (123, "0000", "0123"),
        (1.1, "0.00", "1.10"),
        (1.256, "0.0", "1.256"),
        (120034, "000\\-0000", "012-0034"),
        (1.5, "0.00_ ", "1.50"),
        ("col_x0041_b", "General", "col_x0041_b"),
        (0.07, "0%", "7%"),
        (True, "General", "TRUE"),
        (datetime.time(12, 30), "h:mm", "12:30"),
        (datetime.datetime(2026, 1, 2), "yyyy/m/d", "2026-01-02"),
        (" stray ", "General", "stray"),
        ("a_x000D_\nb", "General", "a\nb"),
    ],
)
def test_a_workbooks_cell_reads_as_the_text_that_it_shows(tmp_path, value, form, text):
    path = workbook(tmp_path, [["input"], [value]], lambda sheet: setattr(sheet["A2"], "number_format", form))
    assert read(path) == [{"input": text}]


def test_a_workbook_may_have_a_title_empty_rows_merged_labels_and_a_sheet_of_notes(tmp_path):
    def change(sheet):
        sheet.merge_cells("B1:C1")
        sheet.merge_cells("C4:C6")
        sheet["A90000"].number_format = "0.0"
        sheet.parent.create_sheet("notes").append(["Ask the team."])

    rows = [
        [None, "My cases"],
        [],
        [None, " Input ", "label"],
        [None, "a", "x"],
        [None, "b"],
        [None, "c"],
        [],
        [None, "d"],
    ]
    assert [tuple(row.values()) for row in read(workbook(tmp_path, rows, change))] == [
        *zip("abcd", ["x", "x", "x", ""], strict=True)
    ]


@pytest.mark.parametrize(
    ("value", "message"),
    [("=B1", "formula with no saved result"), ("#N/A", "the error #N/A"), (110101199003074514, "over 15 digits")],
)
def test_a_cell_that_lost_its_value_is_refused(tmp_path, value, message):
    with pytest.raises(InputError, match=rf"c.xlsx \[Sheet\]:2: cell A2: .*{message}"):
        read(workbook(tmp_path, [["input"], [value]]))


def test_two_sheets_of_cases_need_a_choice(tmp_path):
    path = workbook(tmp_path, [["input"], ["a"]], lambda sheet: sheet.parent.copy_worksheet(sheet).append(["b"]))
    with pytest.raises(InputError, match=r"several sheets.*cases\.sheet"):
        read(path)
    assert len(read(path, Layout(["input"], sheet="Sheet Copy"))) == 2


def test_a_workbook_with_formulas_is_appended_to_and_keeps_them(tmp_path):
    path = workbook(tmp_path, [["input"], ["a"]], lambda sheet: sheet.parent.create_sheet("sums").append(["=1+1"]))
    book = openpyxl.load_workbook(io.BytesIO(appended(path, [{"input": "b"}])))
    assert (book.active["A3"].value, book["sums"]["A1"].value) == ("b", "=1+1")


def test_a_range_that_is_formatted_as_a_table_grows_with_its_rows(tmp_path):
    table = Table(displayName="cases", ref="A1:A2")
    path = workbook(tmp_path, [["input"], ["a"]], lambda sheet: sheet.add_table(table))
    grown = openpyxl.load_workbook(io.BytesIO(appended(path, [{"input": "b"}] * 10))).active.tables["cases"]
    assert (grown.ref, grown.autoFilter.ref) == ("A1:A12", "A1:A12")


@pytest.mark.parametrize(("cell", "value"), [("TRUE", True), ("yes", True), ("是", True), ("No", False), ("否", False)])
def test_a_word_for_yes_or_no_equals_a_boolean(cell, value):
    metric = build_metric({"type": "equals", "of": "data.flag"})
    scores = [
        metric.score(Case("", "", cell), Transcript("", data={"flag": each})).value for each in (value, not value)
    ]
    assert scores == [1, 0]


@pytest.mark.slow
def test_recall_reads_a_sheets_booleans_and_text_labels_stay_text(project):
    project.write("c.csv", "input,expected\na,TRUE\nb,是\nc,yes\nd,否\n")
    project.write(
        "agent.py", "def respond(r): return {'output': 'x', 'data': {'on': r['messages'][0]['content'] < 'c'}}"
    )
    objective = {"recall": "true", "max_false_positive_rate": 0.1, "of": "data.on"}
    project.configure(cases={"path": "c.csv", "holdout": 0}, agent={"python": "agent.py:respond"}, objective=objective)
    assert project.eval().json["summary"]["confusion"] == {"true": {"true": 2, "false": 1}, "false": {"false": 1}}
    equals = build_metric({"type": "equals"})
    assert [equals.score(Case("", "", each), Transcript("true")).value for each in ("TRUE", "yes")] == [1, 0]


def test_text_that_yaml_would_swallow_is_refused(tmp_path):
    path = tmp_path / "c.yaml"
    path.write_text("- input: where is order #12")
    with pytest.raises(InputError, match=r"c\.yaml:1: YAML would drop"):
        read(path)
    path.write_text("- input: where is my order # a comment")
    assert len(read(path)) == 1


@pytest.mark.parametrize(
    "rows", ['"one\tx\ntwo 27"\ty\n', 'one\t"x\n\ntwo\ty\nthree\t27"\n', '"one\tx\t\r\n\ty\r\ntwo 27"\ty\r\n']
)
def test_a_stray_quote_that_swallows_rows_of_a_tsv_is_refused(tmp_path, rows):
    (tmp_path / "c.tsv").write_text("input\tb\nfine\tx\n" + rows)
    with pytest.raises(InputError, match=r"c\.tsv:3: .* row\(s\) below"):
        read(tmp_path / "c.tsv")


@pytest.mark.parametrize("cell", ["two\nlines", "def f():\n\treturn 1", "a\tb\nc\td"])
def test_a_tsv_cell_may_hold_lines_that_are_no_rows(tmp_path, cell):
    (tmp_path / "c.tsv").write_text(f'input\tb\n"{cell}"\t"{cell}"\nx\t"{cell}"\n')
    assert read(tmp_path / "c.tsv") == [{"input": cell, "b": cell}, {"input": "x", "b": cell}]


def test_a_place_in_a_json_list_is_a_notice(tmp_path):
    (row,) = case_file(tmp_path / "c.json").rows_in(b'[{"input": "a"}]')
    assert (row.place.kind, row.place.arguments) == (
        "phrase.place_case",
        {"file": str(tmp_path / "c.json"), "number": 1},
    )


def test_a_row_is_appended_below_a_merged_cell(tmp_path):
    path = workbook(tmp_path, [["input"], ["a"]], lambda sheet: sheet.merge_cells("A2:A3"))
    write_files({path: appended(path, [{"input": "b"}])})
    assert read(path) == [{"input": "a"}, {"input": "b"}]
