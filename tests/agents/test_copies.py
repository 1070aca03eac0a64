"""Each candidate runs in its own copy of the repository, and the user's files never change."""

import shutil
import sys
import time
from pathlib import Path

import pytest

from repositories import BROKEN_TEAMS, TEAMS, Repository, commit, git
from support import PATIENCE_SECONDS, WITHOUT_MLFLOW, tickets

BETTER = "Route the ticket carefully."


@pytest.fixture
def repository(project, tmp_path_factory, monkeypatch):
    return Repository(project, tmp_path_factory.mktemp("outside"), monkeypatch)


def seen_by_agent(repository, expression):
    repository.write_agent(seen=expression)
    ran = repository.project.eval("--sample", "1")
    assert (ran.code, ran.json["summary"]["errors"]) == (0, 0), ran.out + ran.err
    return repository.calls[-1]["seen"]


def test_a_candidate_is_written_into_a_copy_and_nothing_of_the_users_changes(project, repository):
    project.write("staged.txt", "staged")
    git("add", "staged.txt")
    project.write("app/teams.py", TEAMS + "# Not committed.\n")
    project.variants(BETTER)
    before = repository.state()

    result = project.optimize().json

    assert (result["verdict"], result["winner"]["prompts"]) == ("confirmed", {"system": BETTER})
    assert repository.state() == before
    roots = {call["prompt"]: call["root"] for call in repository.calls}
    assert roots["Route the ticket."] != roots[BETTER]
    assert not any(Path(root).exists() for root in roots.values())
    assert repository.copies == []


def test_the_copy_has_uncommitted_untracked_and_ignored_files_but_no_cases(project, repository):
    project.write("gone.txt", "committed")
    project.write('odd "name"\n新.txt', "committed")
    commit()
    Path("gone.txt").unlink()
    Path("logs").mkdir()
    project.write('odd "name"\n新.txt', "edited")
    project.write("new.sh", "untracked").chmod(0o755)
    project.write(".env", "ignored")
    project.write("data/index.bin", "ignored")
    project.eval("--sample", "1")

    listing = "{p.name: [p.is_symlink(), p.is_file() and p.read_text(), os.access(p, 1)] for p in Path().iterdir()}"
    seen = seen_by_agent(repository, listing)

    assert seen['odd "name"\n新.txt'] == [False, "edited", False]
    assert seen["new.sh"] == [False, "untracked", True]
    assert seen[".env"][:2] == [True, "ignored"]
    assert (seen["data"][0], seen["logs"][0]) == (True, False)
    assert not seen.keys() & {"gone.txt", "train.jsonl", "holdout.jsonl", ".promptvet", "experiment.lock"}


def test_an_ignored_module_and_a_log_are_copied_and_the_copy_has_a_commit(project, repository):
    project.write(".gitignore", "local.py\n")
    project.write("local.py", "from pathlib import Path\nBASE = Path(__file__).resolve().parent\n")
    project.write("fixture.log", "A line.")
    has_commit = "os.system('git rev-parse --verify --quiet HEAD') == 0"

    seen = seen_by_agent(repository, f"[str(__import__('local').BASE), open('fixture.log').read(), {has_commit}]")

    assert seen == [repository.calls[-1]["root"], "A line.", True]


def test_export_says_if_the_code_is_not_what_was_tested(project, repository, git_identity):
    project.write("app/helper.py", "")
    project.variants(BETTER)
    project.optimize()

    on_branch = project.run("export", "--git-branch", "better").err
    project.write("app/teams.py", BROKEN_TEAMS)

    assert "app/helper.py" in on_branch and "code has changed" not in on_branch
    assert "code has changed" in project.run("export").err


def test_cases_in_an_ignored_folder_are_left_out_of_it(project, repository):
    project.write("data/index.bin", "ignored")
    project.write("data/cases/held.jsonl", tickets(range(100, 110)))
    project.configure(cases={"train": "train.jsonl", "holdout": "data/cases/held.jsonl"})

    seen = seen_by_agent(
        repository, "sorted(name for _, _, names in os.walk('data', followlinks=True) for name in names)"
    )

    assert seen == ["index.bin"]


def test_a_part_in_an_ignored_folder_is_not_written_through_the_link(project, repository):
    project.write("data/rules.md", "Old rules.")
    project.write("new.md", "New rules.")
    project.configure(prompt={"system": "app/agent.py::PROMPT", "rules": "data/rules.md"})
    repository.write_agent(seen="Path('data/rules.md').read_text()")

    repository.vet("--prompt", "rules=new.md", "--train-only")

    assert {"Old rules.", "New rules."} <= {call["seen"] for call in repository.calls}
    assert Path("data/rules.md").read_text() == "Old rules."


def test_links_lead_into_the_copy_and_still_reach_what_is_outside(project, repository, tmp_path_factory):
    outside = tmp_path_factory.mktemp("beside") / "shared.txt"
    outside.write_text("shared")
    Path("absolute.py").symlink_to(Path("app/agent.py").resolve())
    Path("relative.txt").symlink_to(Path("..", outside.relative_to(project.folder.parent)))
    project.write("packages/prompts/index.js", "")
    project.write("node_modules/left-pad/index.js", "")
    Path("node_modules/@shop").mkdir()
    Path("node_modules/@shop/prompts").symlink_to("../../packages/prompts")

    Path("node_modules/.bin").mkdir()
    Path("node_modules/.bin/bot").symlink_to("../@shop/prompts/index.js")

    names = (
        "node_modules/.bin/bot",
        "absolute.py",
        "relative.txt",
        "node_modules/@shop/prompts",
        "node_modules/left-pad",
    )
    seen = seen_by_agent(repository, f"[os.path.realpath(name) for name in {names}]")

    copy = repository.calls[-1]["root"]
    installed = str(Path("node_modules/left-pad").resolve())
    assert seen.pop(0) == f"{copy}/packages/prompts/index.js"
    assert seen == [f"{copy}/app/agent.py", str(outside), f"{copy}/packages/prompts", installed]


def test_what_one_candidate_writes_reaches_no_other_even_in_a_reused_copy(project, repository):
    project.write("notes.txt", "")
    commit()
    write = "[open(name, 'a').write(PROMPT + '|') for name in ('notes.txt', 'made.txt')]"
    repository.write_agent(seen=f"{write} and Path('notes.txt').read_text() + Path('made.txt').read_text()")
    project.write("train.jsonl", tickets(range(3)))
    options = [word for n in range(7) for word in ("--prompt", project.write(f"{n}.md", f"Route ticket {n}."))]

    repository.vet(*options, "--train-only")

    assert len({call["prompt"] for call in repository.calls}) >= 8
    assert len({call["root"] for call in repository.calls}) < 8
    for call in repository.calls:
        assert set(call["seen"].split("|")) <= {call["prompt"], ""}
    assert (Path("notes.txt").read_text(), Path("made.txt").exists()) == ("", False)


def test_an_edit_during_the_run_reaches_no_candidate(project, repository):
    edit = f"Path({str(project.folder / 'app/teams.py')!r}).write_text({BROKEN_TEAMS!r})"
    repository.write_agent(seen=edit)
    project.write("app/teams.py", TEAMS + "# Not committed.\n")
    project.variants(BETTER)

    assert project.optimize().json["verdict"] == "confirmed"


def test_a_folder_that_is_no_repository_is_copied_too(project, repository):
    shutil.rmtree(".git")
    project.write("env/pyvenv.cfg", "")
    project.variants(BETTER)
    repository.write_agent(seen="[Path('env').is_symlink(), Path('holdout.jsonl').exists()]")

    assert project.optimize().json["verdict"] == "confirmed"
    assert repository.calls[-1]["seen"] == [True, False]
    assert not Path(".git").exists()


def test_a_submodule_is_copied_with_its_uncommitted_work(project, repository, tmp_path_factory):
    library = tmp_path_factory.mktemp("library")
    (library / "a.txt").write_text("a")
    (library / "b.txt").write_text("b")
    git("init", "--quiet", folder=library)
    commit(library)
    git("submodule", "add", str(library), "vendor")
    project.write("vendor/b.txt", "edited")

    assert seen_by_agent(repository, "[Path('vendor', n).read_text() for n in ('a.txt', 'b.txt')]") == ["a", "edited"]


def test_the_cache_knows_a_candidate_by_its_content(project, repository):
    project.configure(agent=project.settings["agent"] | {"version": "1"})
    repository.write_agent(BETTER)
    assert project.eval().json["summary"]["score"] == 1
    calls = len(repository.calls)

    commit()
    project.run("report", "--out", "report.md")
    assert project.eval().json["summary"]["score"] == 1
    assert len(repository.calls) == calls

    project.write("app/teams.py", BROKEN_TEAMS)
    assert project.eval().json["summary"]["score"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("next_command", [["clean"], ["optimize", "experiment.yaml", "--resume"]])
def test_a_killed_runs_copies_are_removed_and_it_resumes_only_on_the_same_code(project, repository, next_command):
    repository.write_agent(seen="os.environ.get('HANG') and PROMPT.count('careful') and __import__('time').sleep(600)")
    project.variants(BETTER)
    process = project.start(
        "optimize", "experiment.yaml", first=f"{WITHOUT_MLFLOW}; import os; os.environ['HANG'] = '1'"
    )
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not list(repository.temporary.glob("*/copy1")):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)
    project.run("clean")
    assert repository.copies
    process.kill()
    process.wait()

    project.write("app/teams.py", BROKEN_TEAMS)
    refused = project.optimize("--resume")
    assert refused.code == 2 and "code changed" in refused.err
    project.write("app/teams.py", TEAMS)
    project.write("notes.txt", "Written since.")
    ran = project.run(*next_command)

    assert (ran.code, repository.copies) == (0, [])
    if next_command != ["clean"]:
        assert sum(call["prompt"] != BETTER for call in repository.calls) <= 40 + 40 + 2


def test_confirm_takes_fresh_cases_after_an_export_but_not_after_a_change_of_code(project, repository):
    repository.write_agent(seen="Path('fresh.jsonl').exists()")
    project.variants(BETTER)
    project.optimize()
    project.run("export")
    project.write("fresh.jsonl", tickets(range(200, 220)))

    assert project.run("confirm", "--cases", "fresh.jsonl", "--json").json["verdict"] == "confirmed"
    assert not repository.calls[-1]["seen"]

    project.write("app/teams.py", BROKEN_TEAMS)
    project.write("fresher.jsonl", tickets(range(300, 320)))
    ran = project.run("confirm", "--cases", "fresher.jsonl")
    assert ran.code == 2 and "code changed" in ran.err


def test_a_command_reads_its_prompt_file_in_the_copy(project, repository):
    project.write("rules.md", "Route the ticket.")
    script = "import sys, app.teams as t\nprint('careful' in open('rules.md').read() and t.team_of(sys.argv[1]))"
    project.write("cli.py", script)
    project.configure(prompt="rules.md", agent={"command": [sys.executable, "-S", "cli.py", "{{input}}"]})
    project.write("train.jsonl", tickets(range(5)))
    project.write("edit.md", BETTER)

    (challenger,) = repository.vet("--prompt", "edit.md", "--train-only").json["challengers"]

    assert challenger["gain"]["mean"] == 1


@pytest.mark.parametrize(
    ("settings", "fragment"),
    [
        ({"run": {"executor": "ray", "address": "127.0.0.1:1"}}, "executor: local"),
        ({"prompt": "app/agent.py"}, "is source code"),
        ({"prompt": "app/agent.py::HERE"}, "app/agent.py:7"),
        ({"prompt": {"a": "app/agent.py::PROMPT", "b": "app/agent.py::PROMPT"}}, 'in the part "a" too'),
        ({"prompt": "."}, "must not see"),
        ({"agent": {"python": "app/agent.py:answer", "args": ["{{expected}}"]}}, "what is expected"),
        ({"agent": {"python": "app/agent.py:answer", "args": ["{{plan}}"]}}, 'no case has "plan"'),
        ({"agent": {"python": "app/agent.py:answer", "args": [], "worktree": False}}, "agent.worktree"),
        ({"agent": {"python": "app/agent.py:missing", "args": []}}, "missing"),
        ({"agent": {"url": "http://127.0.0.1:1", "worktree": True}}, "`python` or `command`"),
        ({"search": {"params": {"temperature": [0, 1]}}}, "search.params"),
    ],
)
@pytest.mark.parametrize("command", ["validate", "eval"])
def test_a_mistake_is_refused_before_any_call(project, repository, command, settings, fragment):
    project.configure(**settings)
    project.refuses(fragment, command=command)
    assert (repository.calls, repository.copies) == ([], [])
