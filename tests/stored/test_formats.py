import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import promptvet


@pytest.mark.slow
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
    # A text that was stored only in English stays English. In format 1 that is all, and in format 2 a metric's reason.
    reason = "The winner is better than the baseline" if folder.name == "format-1" else "在搜索从未见过的"
    verdict = project.run("show", search.run, "--lang", "zh").out
    assert verdict.startswith("\n已确认。") and reason in verdict
    failures = project.run("show", evaluation.run, "--lang", "zh").out
    assert "用例" in failures and 'got "不知道"' in failures
    assert promptvet.export(to="exported", check=True).changed == []
    assert promptvet.export(to="again").files == promptvet.export(to="exported", check=True).files
    # Every saved score is 0, so only a limit can give the gate something to test.
    with Path("experiment.yaml").open("a") as experiment:
        experiment.write("gate: {min_score: 0.5}\n")
    gated = promptvet.evaluate("experiment.yaml", baseline="baseline.json")
    assert [reason.kind for reason in gated.reasons] == ["gate.below_minimum"]
    assert Path("experiment.lock").read_bytes() == lock
