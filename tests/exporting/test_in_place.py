"""Export as a patch: to where each part came from, to a copy, and on a branch."""

import json
import shutil
from pathlib import Path

import pytest

import promptvet
from promptvet.notices import kind_of
from repositories import BROKEN_TEAMS, TEAMS, Repository, commit, git
from support import LABELS, kinds, tickets

SOURCE = '# The agent.\nSYSTEM = "Route the ticket."\nLIMIT = 3\n'
SKILL = "---\nname: {name}\ndescription: Routes.\n---\nRoute the ticket.\n"
AGENT = f"""
def answer(request):
    if "MAGIC" not in str(request["prompts"]):
        return "unsure"
    return {LABELS}[int(str(request).split("ticket number ")[1].split()[0]) % 3]
"""


def commit_all():
    if not Path(".git").exists():
        git("init", "-qb", "main")
    commit()


def vetted(project, prompt, experiment="experiment.yaml", **challenger):
    """Confirms a challenger, whose parts are texts, or paths that exist."""
    project.write("agent.py", AGENT)
    project.write("train.jsonl", tickets(range(8)))
    project.write("holdout.jsonl", tickets(range(100, 116)))
    project.configure(prompt=prompt, agent={"python": "agent.py:answer", "worktree": False}, model=None, models=None)
    project.write(experiment, project.settings)
    options = []
    for part, text in challenger.items():
        path = text if isinstance(text, Path) else project.write(f"challengers/{part}.md", text)
        options += ["--prompt", f"{part}={path}"]
    ran = project.run("vet", experiment, *options)
    assert ran.code == 0, ran.out + ran.err


def changed(**options):
    return promptvet.export(check=True, **options).changed


def warned(caplog):
    return {kind_of(record.msg): getattr(record.msg, "arguments", None) for record in caplog.records}


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file())


@pytest.fixture
def string(project, git_identity):
    project.write("app/texts.py", SOURCE)
    project.write("app/rules.md", "\ufeffBe brief.\r\nBe kind.\n")
    vetted(project, {"system": "app/texts.py::SYSTEM", "rules": "app/rules.md"}, system="MAGIC 路由")
    return project


@pytest.fixture
def skill(project, git_identity):
    project.write("skills/refunds/SKILL.md", SKILL.format(name="refunds"))
    project.write("skills/refunds/references/old.md", "Old.\n")
    project.write("skills/refunds/run.sh", "echo\n").chmod(0o755)
    project.write("skills/refunds/logo.png", b"\x89PNG\0\r\n")
    project.write("skills/refunds/.env", "HIDDEN=1\n")
    shutil.copytree("skills/refunds", "draft")
    project.write("draft/SKILL.md", SKILL.format(name="refunds") + "MAGIC\n")
    project.write("draft/references/new.md", "New.\n")
    Path("draft/references/old.md").unlink()
    vetted(project, {"skill": "skills/refunds/"}, skill=Path("draft"))
    return project


def test_only_the_string_changes_and_the_users_later_edits_stay(string):
    source = string.write("app/texts.py", SOURCE.replace("3", "4"))
    rules = Path("app/rules.md").stat().st_ino, Path("app/rules.md").read_bytes()
    assert string.run("export").code == 0
    assert source.read_text() == SOURCE.replace("3", "4").replace("Route the ticket.", "MAGIC 路由")
    assert (Path("app/rules.md").stat().st_ino, Path("app/rules.md").read_bytes()) == rules
    manifest = Path("promptvet.json").read_text()
    assert (json.loads(manifest)["format"], str(string.folder) in manifest, changed()) == (2, False, [])


@pytest.mark.parametrize(
    ("edit", "passes"),
    [(("3", "4"), True), (("MAGIC", "My"), False), (("SYSTEM", "MOVED"), False), (("=", "("), False)],
)
def test_a_check_compares_the_string_and_needs_no_journal(string, edit, passes):
    string.run("export")
    string.write("app/texts.py", Path("app/texts.py").read_text().replace(*edit))
    string.forget()
    assert changed() == changed(to=".") == ([] if passes else ["app/texts.py::SYSTEM"])
    assert not Path(".promptvet").exists()


def test_an_edited_string_is_kept_unless_forced(string):
    source = string.write("app/texts.py", SOURCE.replace("Route", "Sort"))
    ran = string.run("export")
    assert (ran.code, "texts.py::SYSTEM" in ran.err, "Sort" in source.read_text()) == (1, True, True)
    assert not Path("promptvet.json").exists()
    assert (string.run("export", "--force").code, "MAGIC" in source.read_text()) == (0, True)


def test_a_prompt_that_has_moved_is_not_written_to_its_old_place(string):
    Path("app/rules.md").unlink()
    assert (string.run("export").code, Path("app/texts.py").read_text()) == (1, SOURCE)


def test_a_copy_does_not_pass_the_check_while_the_real_source_has_the_old_prompt(string, caplog):
    promptvet.export(to="out")
    assert Path("out/texts.py").read_text() == SOURCE.replace("Route the ticket.", "MAGIC 路由")
    assert "export.source_not_written" in warned(caplog)
    assert changed() == changed(to="out") == ["../app/texts.py::SYSTEM"]
    string.run("export")
    assert changed() == changed(to="out") == []


def test_a_targets_own_source_file_is_edited(string):
    own = string.write("out/texts.py", SOURCE.replace("3", "99"))
    string.run("export", "--to", "out")
    assert own.read_text() == SOURCE.replace("3", "99").replace("Route the ticket.", "MAGIC 路由")


def test_the_rest_of_a_source_file_is_not_scanned_for_credentials(string, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "c9f1e7d2b8a64035")
    string.write("app/texts.py", SOURCE + 'KEY = "c9f1e7d2b8a64035"\n')
    assert string.run("export").code == 0


def test_a_changed_file_keeps_its_line_ends_and_a_manifest_of_files_stays_format_1(project):
    project.write("prompts/router.md", "Route\r\nthe ticket.\r\n")
    vetted(project, {"router": "prompts/router.md"}, router="MAGIC\nrouting\n")
    project.run("export")
    assert Path("prompts/router.md").read_bytes() == b"MAGIC\r\nrouting\r\n"
    manifest = json.loads(Path("promptvet.json").read_text())
    assert (manifest["format"], list(manifest)[-1], manifest["parts"]) == (1, "files", {"router": "prompts/router.md"})
    assert project.run("export", "--to", "prompts").code == 0
    assert (files_in("prompts"), changed(to="prompts")) == (["promptvet.json", "router.md"], [])


@pytest.mark.slow
def test_two_experiments_in_one_folder_are_both_exported_and_checked(project):
    for name in ("first", "second"):
        project.write(f"{name}.md", f"Route the {name} ticket.")
        vetted(project, {name: f"{name}.md"}, f"{name}.yaml", **{name: f"MAGIC {name}"})
        assert project.run("export").code == project.run("export").code == 0
    project.write("first.md", "Edited.")
    assert changed() == []
    project.write("second.md", "Edited.")
    project.forget()
    assert changed() == ["first.md", "second.md"]


def test_files_keep_their_paths_unless_an_earlier_export_was_flat(project):
    project.write("skills/money/SKILL.md", SKILL.format(name="money"))
    project.write("skills/money/references/rounding.md", "Round.")
    parts = {"money": "skills/money/SKILL.md", "rounding": "skills/money/references/rounding.md"}
    vetted(project, parts, rounding="MAGIC")
    assert list(promptvet.export(to="out").files) == ["SKILL.md", "references/rounding.md"]

    earlier = json.loads(Path("out/promptvet.json").read_text().replace("references/", ""))
    project.write("flat/promptvet.json", earlier)
    assert list(promptvet.export(to="flat").files) == ["SKILL.md", "rounding.md"]
    assert list(promptvet.export(to=".").files) == list(parts.values())


def test_two_files_of_one_name_are_both_exported(project):
    for name in ("a", "b"):
        project.write(f"skills/{name}/SKILL.md", SKILL.format(name=name))
    vetted(project, {"a": "skills/a/SKILL.md", "b": "skills/b/SKILL.md"}, b=SKILL.format(name="b") + "MAGIC")
    assert list(promptvet.export(to="out").files) == ["a/SKILL.md", "b/SKILL.md"]


def test_a_folder_gains_and_loses_files_and_the_check_sees_both(skill):
    assert skill.run("export").code == skill.run("export").code == 0
    assert (files_in("skills/refunds"), changed()) == (files_in("draft"), [])
    skill.write("skills/refunds/extra.md", "Extra.")
    Path("skills/refunds/references/new.md").unlink()
    assert changed() == ["skills/refunds/references/new.md", "skills/refunds/extra.md"]


def test_a_file_that_was_added_to_a_folder_since_the_run_is_kept_and_named(skill, caplog):
    extra = skill.write("skills/refunds/extra.md", "Extra.")
    promptvet.export(force=True)
    assert extra.exists()
    assert warned(caplog)["export.untested_files"] == {"files": "skills/refunds/extra.md"}


def test_a_copy_of_a_folder_has_every_file_that_is_not_hidden(skill):
    assert skill.run("export", "--to", "out").code == skill.run("export", "--to", "out").code == 0
    assert files_in("out/refunds") == ["SKILL.md", "logo.png", "references/new.md", "run.sh"]
    assert Path("out/refunds/logo.png").read_bytes() == b"\x89PNG\0\r\n"
    assert (Path("out/refunds/run.sh").stat().st_mode & 0o777, changed(to="out")) == (0o755, [])


def test_a_removed_file_comes_back_if_another_cannot_be_written(skill, monkeypatch):
    before, replace = files_in("skills"), Path.replace

    def failing(self, target):
        if target.name == "promptvet.json":
            raise OSError(28, "No space left on device")
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", failing)
    assert (skill.run("export").code, files_in("skills")) == (2, before)
    assert "MAGIC" not in Path("skills/refunds/SKILL.md").read_text()


def test_a_branch_has_only_the_string_and_the_check_passes_once_it_is_merged(string, caplog):
    commit_all()
    string.write("app/texts.py", SOURCE.replace("3", "4"))
    string.write("agent.py", AGENT + "# A draft.\n")
    string.write("train.jsonl", tickets(range(9)))
    index = Path(".git/index").read_bytes()
    promptvet.export(git_branch="better")
    assert (Path(".git/index").read_bytes(), Path("promptvet.json").exists()) == (index, False)
    assert git("diff", "--numstat", "main", "better") == "1\t1\tapp/texts.py"
    assert warned(caplog)["export.uncommitted"] == {"files": "agent.py, app/texts.py"}
    assert changed() == ["app/texts.py::SYSTEM"]
    git("checkout", "-q", ".")
    git("merge", "-q", "better")
    assert changed() == []
    assert (string.run("export", "--git-branch", "again").code, git("branch", "--list", "again")) == (1, "")


def test_a_committed_manifest_joins_the_commit(string):
    string.run("export")
    string.write("app/texts.py", SOURCE)
    string.write("promptvet.json", Path("promptvet.json").read_text().replace("confirmed", "overfit"))
    commit_all()
    string.run("export", "--git-branch", "better")
    assert git("diff", "--name-only", "main", "better").split() == ["app/texts.py", "promptvet.json"]


@pytest.mark.parametrize("converted_from_the_start", [True, False])
def test_gits_conversion_of_line_ends_adds_nothing_to_the_diff(string, converted_from_the_start):
    string.write("app/texts.py", SOURCE.replace("\n", "\r\n"))
    if not converted_from_the_start:
        commit_all()
    string.write(".gitattributes", "*.py text=auto eol=crlf\n")
    commit_all()
    assert string.run("export", "--git-branch", "better").code == 0
    assert git("diff", "--numstat", "main", "better") == "1\t1\tapp/texts.py"


@pytest.mark.parametrize("committed", [None, "LIMIT = 3\n"], ids=["file", "string"])
def test_a_branch_needs_the_string_in_head(string, committed):
    string.write("app/texts.py", committed) if committed else Path("app/texts.py").unlink()
    commit_all()
    string.write("app/texts.py", SOURCE)
    ran = string.run("export", "--git-branch", "better", "--force")
    assert (ran.code, "is not in HEAD" in ran.err, git("branch", "--list", "better")) == (2, True, "")


def test_a_branch_cannot_hold_a_part_of_another_repository(string):
    commit_all()
    git("init", "-q", "app")
    ran = string.run("export", "--git-branch", "better")
    assert (ran.code, "submodule" in ran.err) == (2, True)


def test_a_branch_adds_and_removes_a_folders_files(skill):
    commit_all()
    assert skill.run("export", "--git-branch", "better").code == 0
    assert git("diff", "--name-status", "--no-renames", "main", "better").replace("skills/refunds/", "").split() == [
        *("M", "SKILL.md", "A", "references/new.md", "D", "references/old.md")
    ]
    assert skill.run("export", "--to", "out", "--git-branch", "copy").code == 0
    assert git("ls-tree", "copy", "out/refunds/run.sh").startswith("100755")


def test_eval_warns_of_other_parameters_in_a_manifest_beside_the_experiment(string):
    string.run("export")
    assert "export.other_params" not in kinds(promptvet.evaluate("experiment.yaml").warnings)
    string.configure(params={"temperature": 1})
    assert "export.other_params" in kinds(promptvet.evaluate("experiment.yaml").warnings)


@pytest.mark.slow
@pytest.mark.usefixtures("git_identity")
def test_the_winner_of_a_change_to_code_exports_only_its_parts(project, tmp_path_factory, monkeypatch, caplog):
    repository = Repository(project, tmp_path_factory.mktemp("outside"), monkeypatch)
    project.write("app/teams.py", BROKEN_TEAMS)
    commit()
    project.write("app/teams.py", TEAMS)
    repository.write_agent("Route it carefully.")
    assert repository.vet("--against", "HEAD").code == 0
    promptvet.export(git_branch="better")
    assert git("diff", "--numstat", "HEAD", "better") == "1\t1\tapp/agent.py"
    assert "export.only_parts" in warned(caplog)
    assert warned(caplog)["export.uncommitted"] == {"files": "app/teams.py"}
