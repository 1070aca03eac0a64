import re

import pytest
from rich.cells import cell_len

from searching import with_proposer
from support import right_when

SUMMARIES = {
    "en": "Distinguishes billing questions from shipping complaints, and explains returned deliveries",
    "zh": "区分账单问题与物流投诉，说明退货和换货的边界，并要求只回答团队名称",
}


def rewrite_lines(project, lang):
    """The lines that the first rewrite's trial takes on standard error."""
    reply = f"<what_changed>{SUMMARIES[lang]}</what_changed><new_instruction>Route it by MAGIC.</new_instruction>"
    with_proposer(project, lambda request: reply, right_when(lambda request: "MAGIC" in request.prompt))
    err = re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", project.optimize("--lang", lang).err)
    return re.search(r"✓ +1 .*(?:\n(?:.*\r)? {32}.*)*", err)[0].split("\n")


@pytest.mark.parametrize("lang", SUMMARIES)
@pytest.mark.parametrize("width", [80, 120])
def test_in_a_terminal_the_whole_summary_wraps_beside_the_columns(project, monkeypatch, lang, width):
    for name, value in {"TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "0", "COLUMNS": str(width)}.items():
        monkeypatch.setenv(name, value)
    lines = rewrite_lines(project, lang)
    assert max(map(cell_len, lines)) <= width
    assert SUMMARIES[lang].replace(" ", "") in "".join(lines).replace(" ", "")


def test_in_a_log_a_trial_is_one_line(project):
    (line,) = rewrite_lines(project, "en")
    assert f"{SUMMARIES['en']}: " in line
