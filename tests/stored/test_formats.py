import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import promptvet


@pytest.mark.parametrize("folder", sorted(Path(__file__).parent.glob("format-*")), ids=lambda folder: folder.name)
def test_what_an_earlier_release_stored_opens_whole(project, folder):
    shutil.copytree(folder, project.folder, dirs_exist_ok=True)
    Path(".promptvet").mkdir()
    with closing(sqlite3.connect(".promptvet/journal.db")) as journal:
        journal.executescript(Path("journal.sql").read_text("utf-8").replace("PROJECT", str(project.folder.resolve())))
    lock = Path("experiment.lock").read_bytes()

    evaluation, search = (promptvet.show(each.run) for each in promptvet.list_runs().runs)
    assert ([case.output for case in evaluation.cases], search.verdict) == (["不知道"] * 6, "confirmed")
    assert search.winner_trial == 1
    assert promptvet.optimize("experiment.yaml", resume=True) == search
    assert "Confirmed" in promptvet.report(out="report.html").read_text("utf-8")
    assert project.run("show", search.run, "--lang", "zh").out.startswith("\n已确认。在搜索从未见过的")
    assert '实际为 "不知道"' in project.run("show", evaluation.run, "--lang", "zh").out
    assert promptvet.export(to="exported", check=True).changed == []
    assert promptvet.export(to="again").files == promptvet.export(to="exported", check=True).files
    assert promptvet.evaluate("experiment.yaml", baseline="baseline.json").passed
    assert Path("experiment.lock").read_bytes() == lock
