import pytest

from promptvet.cases.reading import CaseReader, variables
from promptvet.config.settings import Cases
from promptvet.errors import InputError

CLEAN = [("退货, please", "no"), ("two\nlines", "0123")]
CSV = 'input,expected\n"退货, please",no\n"two\nlines",0123\n'


def read(tmp_path, name, content, **settings):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [each.case for each in CaseReader(Cases(path=name, **settings), tmp_path, [], None).read([name])]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.csv", CSV),
        ("c.csv", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("c.CSV", CSV.replace("\n", "\r")),
        ("c.csv", 'My cases;;\n\n Input ;EXPECTED;\n退货, please;no;\n;;\n"two\nlines";0123;\n'),
        ("c.tsv", 'input\texpected\n退货, please\tno\n"two\nlines"\t0123'),
        ("c.jsonl", '{"input": "退货, please", "expected": "no"}\r\n\n{"Input": "two\\nlines", "expected": "0123"}'),
        ("c.json", '[{"input": "退货, please", "expected": "no"}, {"input": "two\\nlines", "expected": "0123"}]'),
        ("c.yaml", "- input: 退货, please\n  expected: no\n- input: |-\n    two\n    lines\n  expected: 0123\n"),
    ],
)
def test_every_form_reads_like_a_clean_file(tmp_path, name, content):
    cases = read(tmp_path, name, content)
    assert [(case.input, case.expected) for case in cases] == CLEAN
    assert [case.id for case in cases] == [case.id for case in read(tmp_path, "clean.csv", CSV)]


def test_another_encoding_is_named_not_guessed(tmp_path):
    with pytest.raises(InputError, match=r"cases\.encoding"):
        read(tmp_path, "c.csv", CSV.encode("gbk"))
    assert read(tmp_path, "c.csv", CSV.encode("gbk"), encoding="gbk")[0].input == "退货, please"


@pytest.mark.parametrize("typed", ["no", "0123", "12:30", "1.10", "1e3", "2026-01-02", "True"])
def test_yaml_text_stays_as_typed(tmp_path, typed):
    (case,) = read(tmp_path, "c.yaml", f"- {{input: {typed}, expected: {typed}}}")
    assert (case.input, case.expected) == (typed, typed)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.csv", "input,expected\na,b\nc, d, e\n", "c.csv:3: has 3 cells"),
        ("c.csv", 'input,expected\n"a,b\nc,d\n', "c.csv:2: a quoted cell is not closed"),
        ("c.csv", "text,label\na,b\n", "cases.columns.input"),
        ("c.csv", "input,a,a\n1,2,3\n", "two columns"),
        ("c.csv", "input,expected\n,b\n", 'c.csv:2: "input" is empty'),
        ("c.csv", "id,input\n1,a\n1,b\n", 'c.csv:3: the id "1" is also used at .*c.csv:2'),
        ("c.jsonl", '{"input": "a"}\n{"input": \n', "c.jsonl:2: is not JSON"),
        ("c.jsonl", '{"input": "a", "input": "b"}', "repeated"),
        ("c.jsonl", '{"input": "\\ud83d"}', "surrogate"),
        ("c.json", '{"input": "a"}', "list of cases"),
        ("c.yaml", "- input: a\n- b\n", "c.yaml:2: is not a case"),
        ("c.txt", "a", "is not a case file"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)


def test_the_answer_is_never_among_the_variables(tmp_path):
    row = '{"q": {"text": "hi"}, "gold": {"label": "a"}, "Expected_route": "x", "tier": "vip"}'
    columns = {"input": "q.text", "expected": "gold.label"}
    (case,) = read(tmp_path, "c.jsonl", row, columns=columns)
    assert (case.input, case.expected) == ("hi", "a")
    assert variables(case, Cases(path="c", columns=columns).columns) == {"tier": "vip"}


def test_an_id_comes_from_the_content_and_survives_a_corrected_label(tmp_path):
    first, second = read(tmp_path, "c.csv", "input,expected\na,x\nb,y\n")
    assert [case.id for case in read(tmp_path, "c.csv", "input,expected\nb,z\na,x\n")] == [second.id, first.id]


def test_a_glob_reads_every_file(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text(f"input\n{name}\n")
    assert [each.case.input for each in CaseReader(Cases(path="x"), tmp_path, [], None).read(["*.csv"])] == ["a", "b"]
