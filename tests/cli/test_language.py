from unittest.mock import Mock

import pytest
import typer

from promptvet.cli.app import app
from promptvet.notices import Notice
from promptvet.outputs.wording import choose_language
from support import WITHOUT_MLFLOW


@pytest.mark.parametrize(
    ("flag", "variable", "key", "chosen"),
    [
        (None, "", None, "en"),
        (None, "", "zh", "zh"),
        (None, "en", "zh", "en"),
        (None, "zh", "en", "zh"),
        ("en", "zh", "zh", "en"),
        ("zh", "en", "en", "zh"),
    ],
)
def test_the_flag_beats_the_variable_which_beats_the_key(project, monkeypatch, flag, variable, key, chosen):
    monkeypatch.setenv("PROMPTVET_LANG", variable)
    project.configure(lang=key)
    assert choose_language(flag, "experiment.yaml") == chosen


def test_an_unknown_language_is_refused_with_its_place(project, monkeypatch):
    project.configure(lang="fr")
    project.refuses("experiment.yaml", "lang", "zh")
    project.configure(lang=None)
    monkeypatch.setenv("PROMPTVET_LANG", "fr")
    project.refuses('PROMPTVET_LANG: there is no language "fr". Give en or zh.')


def test_an_interruption_is_said_in_chinese_but_not_in_json(project, monkeypatch):
    monkeypatch.setattr("promptvet.commands.verdicts.optimize", Mock(side_effect=KeyboardInterrupt))
    ran = project.optimize("--lang", "zh")
    assert ran.err.strip() == "已中断。已完成的调用都已保存，加上 --resume 即可继续。"
    assert ran.json["error"] == "Interrupted. Every answered call is kept: go on with --resume."


def test_every_command_with_a_result_takes_the_flag():
    def without_it(command):
        if hasattr(command, "commands"):
            return [name for child in command.commands.values() for name in without_it(child)]
        return [] if any("--lang" in option.opts for option in command.params) else [command.name]

    assert without_it(typer.main.get_command(app)) == ["schema"]


def test_the_key_changes_no_cache_key_lock_or_baseline_file(project, server):
    def stored():
        assert project.eval().code == 0
        return len(server.requests), (project.folder / "experiment.lock").read_bytes()

    project.configure(cases="train.jsonl")
    server.script = lambda request: request.label
    project.eval("--save-baseline", "saved.json")
    before = stored()
    project.configure(lang="zh")
    assert stored() == before
    assert project.eval("--baseline", "saved.json").code == 0


def test_a_stored_run_follows_its_experiments_key_as_it_is_now(project):
    project.eval()
    project.configure(lang="zh")
    wrote = Notice("terminal.wrote", path="report.html")
    assert project.run("report", "--out", "report.html").out.strip() == wrote.say("zh")
    assert 'lang="zh' in (project.folder / "report.html").read_text("utf-8")
    (project.folder / "experiment.yaml").unlink()
    shown = project.run("show")
    assert (shown.code, shown.out) == (0, project.run("show", "--lang", "en").out)


def test_one_commands_language_does_not_reach_the_next(project, monkeypatch):
    monkeypatch.setattr("promptvet.commands.verdicts.optimize", Mock(side_effect=KeyboardInterrupt))
    project.optimize("--lang", "zh")
    # This one is interrupted before it has chosen a language of its own.
    monkeypatch.setattr("promptvet.outputs.wording.choose_language", Mock(side_effect=KeyboardInterrupt))
    assert project.run("show").err.strip() == Notice("warning.interrupted")


@pytest.mark.slow
def test_a_warning_that_comes_after_the_result_is_in_the_commands_language(project):
    warn_late = f"""{WITHOUT_MLFLOW}
from promptvet.runs.tracking import launcher
from promptvet.notices import Notice, log_warning
launcher.defer_waits = lambda for_a_script: [lambda: log_warning(Notice("warning.other_metrics"))]
"""
    _, errors = project.start("eval", "experiment.yaml", "--lang", "zh", first=warn_late).communicate()
    assert Notice("warning.other_metrics").say("zh") in errors
