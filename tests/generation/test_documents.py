"""Reading `--docs`. LibreOffice saved the PDFs with text in `samples`, and policy.docx."""

import random
import shutil
import sys
from pathlib import Path

import docx
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from semantic_text_splitter import MarkdownSplitter, TextSplitter

from promptvet.cases.generation import documents
from promptvet.errors import InputError
from promptvet_metrics import Case
from promptvet_metrics.records import digest

SAMPLES = Path(__file__).parent / "samples"
HEADER = "| city | price |\n|---|--:|\n"
ROWS = [f"| city {n} | {n} |" for n in range(300)]


def read(*paths, held_out=()):
    warnings = []
    return documents.read_passages(list(map(str, paths)), lambda path: False, held_out, warnings.append), warnings


def texts(*paths):
    return [passage.text for passage in read(*paths)[0]]


def refusal(path):
    with pytest.raises(InputError) as raised:
        read(path)
    return [problem.kind.removeprefix("generate.docs_") for problem in raised.value.problems]


def written(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize("name", ["policy.pdf", "policy.docx"])
def test_chinese_text_headings_and_tables_are_kept(name):
    passages = texts(SAMPLES / name)
    whole = "\n".join(passages)
    assert "# 退货政策" in whole and "## 运费表" in whole
    assert "自签收之日起七天内，商品未经使用且包装完好的，可以申请无理由退货。" * 6 in whole
    assert "| 城市7 | 15 |  | 次日达 |" in whole
    assert "| Pro | yearly | 90 |" in whole
    assert whole.count("| 城市") == 120
    assert all("| 目的地 | 首重（元） | 续重（元） | 时效 |" in text for text in passages if "| 城市" in text)


@pytest.mark.parametrize("name", ["rates.pdf", "rates.docx"])
def test_a_header_of_two_rows_under_a_title_reaches_the_rows_on_later_pages(name):
    passages = texts(SAMPLES / name)
    assert "2025 价目" in passages[0]
    assert "".join(passages).count("| 城") == 90
    assert all("| 目的地 | 运费 首重 | 运费 续重 |" in text for text in passages if "| 城" in text)


def test_two_columns_are_read_in_turn_and_a_scanned_page_is_reported():
    passages, (warning,) = read(SAMPLES / "columns-then-a-scan.pdf")
    whole = "\n".join(passage.text for passage in passages)
    assert all(f"Rule {n} says that parcels of this class go back within {n} days of" in whole for n in range(20))
    assert passages[0].place.endswith(".pdf#page=1")
    assert (warning.kind, warning.arguments["pages"]) == ("generate.docs_scanned_pages", "2")


def test_word_is_read_with_its_changes_accepted_and_its_content_controls(tmp_path):
    document = docx.Document()
    changed = "<w:del><w:r><w:delText>7</w:delText></w:r></w:del><w:ins><w:r><w:t>14</w:t></w:r></w:ins>"
    paragraph = f"<w:p><w:r><w:t>Days</w:t><w:tab/></w:r>{changed}</w:p>"
    document.element.body.insert(
        0, parse_xml(f"<w:sdt {nsdecls('w')}><w:sdtContent>{paragraph}</w:sdtContent></w:sdt>")
    )
    document.save(tmp_path / "a.DOCX")
    assert texts(tmp_path) == ["Days 14"]


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("a.pdf", (SAMPLES / "scan.pdf").read_bytes(), "scan"),
        ("a.pdf", (SAMPLES / "locked.pdf").read_bytes(), "locked"),
        ("a.docx", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "locked"),
        ("a.pdf", (SAMPLES / "policy.pdf").read_bytes()[:3000], "damaged"),
        ("a.docx", (SAMPLES / "policy.docx").read_bytes()[:3000], "damaged"),
        ("a.docx", b"", "damaged"),
        ("a.bin", b"a\0b", "not_text"),
    ],
    ids=range(7),
)
def test_an_unreadable_file_is_an_error_by_itself_and_a_warning_among_others(tmp_path, name, content, kind):
    assert refusal(written(tmp_path, name, content)) == [kind]
    assert refusal(tmp_path) == [kind, "no_text"]
    written(tmp_path, "b.md", "Parcels go back in a week.")
    passages, (warning,) = read(tmp_path)
    assert (len(passages), warning.arguments["problem"].kind) == (1, f"generate.docs_{kind}")


def test_lock_files_are_passed_over(tmp_path):
    shutil.copy(SAMPLES / "policy.docx", tmp_path)
    written(tmp_path, "~$policy.docx", b"\x05Li\0\0")
    written(tmp_path, ".~lock.policy.docx#", ",li,host")
    passages, warnings = read(tmp_path)
    assert ([passage.text for passage in passages], warnings) == (texts(SAMPLES / "policy.docx"), [])


def test_a_missing_extra_is_an_error_even_in_a_folder_but_not_for_text(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pdfplumber", None)
    assert texts(written(tmp_path, "a.md", "Text.")) == ["Text."]
    shutil.copy(SAMPLES / "policy.pdf", tmp_path)
    assert refusal(tmp_path) == ["extra"]


@pytest.mark.parametrize(
    ("name", "before", "header"),
    [("a.md", "Intro.\n\n## Rates\n\n", HEADER), ("a.txt", "", HEADER), ("a.csv", "", "city,price\n")],
)
def test_each_piece_of_a_long_table_has_its_header_once(tmp_path, name, before, header):
    passages = [text for text in texts(written(tmp_path, name, before + header + "\n".join(ROWS))) if "city" in text]
    assert len(passages) > 3
    assert {text.count(header) for text in passages} == {1}
    assert [line for text in passages for line in text.split("\n") if line in ROWS] == ROWS


def test_a_header_goes_to_no_other_table_or_text(tmp_path):
    other = "| plan | cost |\n|-|-|\n" + "| pro | 9 |\n" * 200
    passages = texts(written(tmp_path, "a.md", HEADER + "\n".join(ROWS) + f"\n\n{other}\n" + "Prose. " * 400))
    assert not any(HEADER in text for text in passages if "| pro |" in text)
    assert "|" not in passages[-1]


@pytest.mark.parametrize(("name", "splitter"), [("a.md", MarkdownSplitter), ("a.txt", TextSplitter)])
def test_windows_and_headers_leave_the_keys_that_drafts_have_stored(tmp_path, monkeypatch, name, splitter):
    rng = random.Random(0)
    sections = [f"## Rule {n}\n\n" + f"Rule {n} 的 words. " * rng.randint(1, 90) for n in range(200)]
    text = HEADER + "\n".join(ROWS) + "\n\n" + "\n\n".join(sections)
    monkeypatch.setattr(documents, "WINDOW_CHARS", 20_000)
    keys = {passage.key for passage in read(written(tmp_path, name, text))[0]}
    assert keys == {f"p-{digest(chunk, 10)}" for chunk in splitter(documents.PASSAGE_CHARS).chunks(text)}


def test_a_held_out_case_is_found_across_a_wrapped_line_among_thousands(tmp_path):
    held_out = [Case(str(n), f"Where is parcel {n} of mine?") for n in range(3000)]
    quoting = written(tmp_path, "a.md", "Q: where is parcel\n2999 of mine?")
    passages, (warning,) = read(quoting, written(tmp_path, "b.md", "Where is parcel 7?"), held_out=held_out)
    assert ([passage.text for passage in passages], warning.arguments["count"]) == (["Where is parcel 7?"], 1)
