"""`vet --against` on a change of code, and `vet --without` a part."""

import json
import sys
from pathlib import Path

import pytest

from repositories import BROKEN_TEAMS, TEAMS, Repository, commit, git
from support import ChatServer, Raw, tickets

GOOD = "Route the ticket carefully."


@pytest.fixture
def repository(project, tmp_path_factory, monkeypatch):
    repository = Repository(project, tmp_path_factory.mktemp("outside"), monkeypatch)
    repository.write_agent(GOOD)
    commit()
    return repository


def use_request_agent(project):
    """An agent with an adapter, which needs no copy as long as only its prompt changes."""
    project.write("prompt.md", GOOD)
    adapter = "from app.teams import team_of\ndef respond(request):\n"
    adapter += (
        "    return team_of(request['messages'][0]['content']) if 'careful' in request['prompts']['main'] else '?'"
    )
    project.write("adapter.py", adapter)
    project.configure(prompt="prompt.md", agent={"python": "adapter.py:respond"})
    commit()


@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_commit_that_breaks_the_agent_is_regressed_and_its_fix_is_confirmed(project, repository, has_adapter):
    if has_adapter:
        use_request_agent(project)
    project.write("app/teams.py", BROKEN_TEAMS)
    commit()

    broken = repository.vet("--against", "HEAD~1", "--no-worse").json
    project.write("app/teams.py", TEAMS + "# Mended.\n")
    before = repository.state()
    mended = repository.vet("--against", "HEAD").json

    assert (broken["verdict"], broken["gain"]["mean"]) == ("regressed", -1)
    assert "+++ b/app/teams.py" in broken["code_diff"] and "+    return 'nobody'" in broken["code_diff"]
    assert (mended["verdict"], mended["gain"]["mean"], mended["winner_trial"]) == ("confirmed", 1, 1)
    assert (repository.state(), repository.copies) == (before, [])
    project.run("report", "--out", "report.md")
    assert "# Mended." in Path("report.md").read_text()


@pytest.mark.parametrize("has_adapter", [False, True])
def test_unchanged_means_that_no_file_changed_but_the_cases_and_promptvets_own(project, repository, has_adapter):
    if has_adapter:
        use_request_agent(project)
    project.write("train.jsonl", tickets(range(41)))
    project.configure(budget={"calls": 5000})
    project.write("result.json", project.eval().out)
    project.run("report", "--out", "report.html")
    assert repository.vet("--against", "HEAD").json["verdict"] == "unchanged"

    project.write("app/untracked.py", "")
    assert repository.vet("--against", "HEAD", "--train-only").json["verdict"] == "inconclusive"


def test_an_edit_of_only_the_string_is_a_change_of_prompt(project, repository):
    result = repository.vet("--against", "HEAD~1").json

    assert (result["verdict"], result["code_diff"]) == ("confirmed", None)
    assert result["baseline"]["prompts"] == {"system": "Route the ticket."}


def test_the_revision_is_started_as_its_own_experiment_says(project, repository):
    git("mv", "app/agent.py", "app/router.py")
    git("mv", "holdout.jsonl", "held.jsonl")
    project.write("app/teams.py", BROKEN_TEAMS)
    project.configure(
        prompt={"router": "app/router.py::PROMPT"},
        agent={"python": "app/router.py:answer", "args": ["{{input}}"]},
        cases={"train": "train.jsonl", "holdout": "held.jsonl"},
    )
    project.write("app/router.py", Path("app/router.py").read_text().replace("team_of(text) if", "'billing' if"))

    result = repository.vet("--against", "HEAD").json

    assert (result["verdict"], result["baseline"]["holdout"]["score"]) == ("regressed", 1)
    assert "ticket number" not in result["code_diff"]


def test_a_change_of_the_commands_arguments_is_a_change(project, repository):
    project.write("cli.py", "import sys\nfrom app.teams import *\nprint(team_of(sys.argv[1]) if sys.argv[2:] else 0)")
    project.write("train.jsonl", tickets(range(8)))
    command = [sys.executable, "-S", "cli.py", "{{input}}"]
    project.configure(prompt=None, agent={"command": [*command, "--think"]})
    commit()
    project.configure(agent={"command": command})

    result = repository.vet("--against", "HEAD", "--train-only").json

    assert result["verdict"] == "regressed"
    assert "--think" in result["code_diff"]


def test_the_experiment_may_be_newer_than_the_revision(project, repository):
    git("rm", "--cached", "experiment.yaml")
    git("commit", "--message=Without the experiment")
    project.write("app/teams.py", BROKEN_TEAMS)

    assert repository.vet("--against", "HEAD").json["verdict"] == "regressed"


def test_a_submodule_runs_as_of_the_revision(project, repository, tmp_path_factory):
    library = tmp_path_factory.mktemp("library")
    (library / "teams.py").write_text(TEAMS)
    git("init", "--quiet", folder=library)
    commit(library)
    git("submodule", "add", str(library), "vendor")
    project.write("app/teams.py", "from vendor.teams import team_of\n")
    commit()
    project.write("vendor/teams.py", BROKEN_TEAMS)
    commit("vendor")

    result = repository.vet("--against", "HEAD").json

    assert result["verdict"] == "regressed"
    assert "vendor/teams.py" in result["code_diff"]


def test_code_that_quotes_held_out_cases_is_not_tested_on_them_and_the_diff_shows_no_secret(project, repository):
    key = "sk-proj-" + "a8Fk2LmQ9zXc4VbN7tRw1YpH5sDg3JeU6oIx0KqA"
    answers = {case["input"]: case["expected"] for case in tickets(range(100, 120))}
    table = json.dumps(answers, indent=1)
    project.write("app/teams.py", BROKEN_TEAMS)
    commit()
    project.write("app/teams.py", f"API_KEY = '{key}'\ndef team_of(text):\n    return {table}.get(text, 'nobody')\n")
    project.write(".env.local", "WORD=hunter two\n")

    ran = repository.vet("--against", "HEAD")

    assert (ran.json["verdict"], ran.json["winner"]["holdout"]["cases"]) == ("inconclusive", 20)
    assert ".env.local" in ran.json["code_diff"]
    assert not [text for text in (key, "hunter", "ticket number 10") if text in ran.out]


@pytest.mark.parametrize("text", ["工单 编号 {} 请帮我转给对应的团队处理", "ticket number {} \nand a second line"])
def test_a_table_of_answers_is_found_through_escapes_and_attributes(project, repository, text):
    cases = [
        case | {"input": text.format(n)} for n, case in zip(range(100, 140), tickets(range(100, 140)), strict=True)
    ]
    project.write("holdout.jsonl", cases)
    project.write(".gitattributes", "*.json -diff\n")
    commit()
    project.write("faq.json", {case["input"]: case["expected"] for case in cases[:30]})
    project.write("other/cases.csv", "input\nanother experiment's case\n")
    project.write(".pgpass", "db:5432:shop:me:plain words\n")

    result = repository.vet("--against", "HEAD").json

    assert result["winner"]["holdout"]["cases"] == 10
    assert "faq.json" in result["code_diff"]
    assert not [word for word in ("billing", "another", "plain words") if word in result["code_diff"]]


def test_an_agent_that_runs_the_users_own_tree_gets_no_verdict_on_code(project, repository, tmp_path_factory):
    script = tmp_path_factory.mktemp("bin") / "bot.py"
    script.write_text(
        f"import sys\nsys.path.append({str(project.folder)!r})\nfrom app.teams import *\nprint(team_of(sys.argv[1]))"
    )
    project.write("train.jsonl", tickets(range(4)))
    project.configure(prompt=None, agent={"command": [sys.executable, "-EBS", str(script), "{{input}}"]})
    commit()
    project.write("app/teams.py", BROKEN_TEAMS)

    ran = repository.vet("--against", "HEAD", "--no-worse")

    assert ran.code == 2 and "does not run the code that has changed" in ran.err


def test_a_linked_work_tree_that_shares_an_install_imports_its_copy(project, repository, tmp_path_factory, monkeypatch):
    project.write("src/lib/__init__.py", TEAMS)
    project.write("app/teams.py", "from lib import team_of\n")
    commit()
    linked = tmp_path_factory.mktemp("linked") / "branch"
    git("worktree", "add", str(linked))
    monkeypatch.setenv("PYTHONPATH", str(project.folder / "src"))
    monkeypatch.chdir(linked)
    Path("src/lib/__init__.py").write_text(BROKEN_TEAMS)

    assert repository.vet("--against", "HEAD", "--train-only").json["verdict"] == "regressed"


def test_other_parameters_in_an_exports_manifest_are_a_change(project, repository):
    project.write("promptvet.json", {"run": "1", "params": {"max_tokens": 100}})
    project.write("app/teams.py", TEAMS.replace("return", "return '100' in open('promptvet.json').read() and"))
    commit()
    project.write("promptvet.json", {"run": "2", "params": {"max_tokens": 100}})
    assert repository.vet("--against", "HEAD").json["verdict"] == "unchanged"
    project.write("promptvet.json", {"run": "2", "params": {"max_tokens": 1}})

    assert repository.vet("--against", "HEAD", "--train-only").json["verdict"] == "regressed"


def test_a_sparse_checkout_is_unchanged_and_a_moved_submodule_is_not(project, repository):
    project.write("elsewhere/notes.txt", "Not checked out.")
    commit()
    git("update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},vendor")
    git("commit", "--message=Add a submodule")
    git("sparse-checkout", "set", "app")
    assert repository.vet("--against", "HEAD").json["verdict"] == "unchanged"

    git("update-index", "--cacheinfo", f"160000,{'2' * 40},vendor")
    assert "vendor" in repository.vet("--against", "HEAD", "--train-only").json["code_diff"]


def test_a_veto_that_old_code_broke_does_not_stand_against_its_fix(project, repository):
    project.configure(
        metrics={"correct": {"type": "equals"}, "team": {"type": "not-contains", "value": "nobody", "veto": True}}
    )
    project.write(
        "app/teams.py", TEAMS.replace("    return", "    if '101' in text:\n        return 'nobody'\n    return")
    )
    assert repository.vet("--against", "HEAD", "--no-worse").json["verdict"] == "vetoed"

    project.write("app/teams.py", TEAMS + "# Mended.\n")
    project.write("holdout.jsonl", tickets(range(100, 200)))
    assert repository.vet("--against", "HEAD", "--no-worse").json["verdict"] == "confirmed"


@pytest.mark.parametrize("fresh", ["is there before", "is staged"])
def test_confirm_runs_the_same_two_versions(project, repository, fresh):
    project.write("app/teams.py", BROKEN_TEAMS)
    commit()
    project.write("app/teams.py", TEAMS)
    project.write("holdout.jsonl", tickets(range(100, 103)))
    if fresh == "is there before":
        project.write("fresh.jsonl", tickets(range(200, 230)))
    first = repository.vet("--against", "HEAD")
    assert first.json["verdict"] == "inconclusive" and "ticket number 2" not in first.json["code_diff"]
    if fresh == "is staged":
        git("add", project.write("fresh.jsonl", tickets(range(200, 230))))

    result = project.run("confirm", "--cases", "fresh.jsonl", "--json").json

    assert (result["verdict"], result["gain"]["mean"]) == ("confirmed", 1)
    assert "app/teams.py" in result["code_diff"]


def test_a_revision_that_cannot_start_or_a_built_agent_is_refused(project, repository):
    project.write("app/teams.py", "raise ImportError('no such package')")
    commit()
    project.write("app/teams.py", TEAMS)
    ran = repository.vet("--against", "HEAD")
    assert ran.code == 2 and "the agent of that revision cannot start" in ran.err

    project.write("data/built.py", "print('billing')")
    project.configure(prompt=None, agent={"command": [sys.executable, "data/built.py", "{{input}}"]})
    ran = repository.vet("--against", "HEAD")
    assert ran.code == 2 and "git ignores" in ran.err
    assert (repository.calls, repository.copies) == ([], [])


def test_a_url_agent_needs_a_second_address_for_a_change_of_code(project, repository, server):
    def serve(server, is_right):
        label = ["billing", "shipping", "returns"]
        server.script = lambda request: Raw(body={"output": label[request.number % 3] if is_right else "nobody"})

    old = ChatServer()
    serve(old, is_right=True)
    serve(server, is_right=False)
    project.write("prompt.md", GOOD)
    project.configure(prompt="prompt.md", agent={"url": server.url})
    commit()
    assert repository.vet("--against", "HEAD").json["verdict"] == "unchanged"
    project.write("app/teams.py", BROKEN_TEAMS)

    for options in ([], ["--against-url", server.url]):
        refused = repository.vet("--against", "HEAD", *options)
        assert refused.code == 2 and "app/teams.py" in refused.err and "--against-url" in refused.err
    result = repository.vet("--against", "HEAD", "--against-url", old.url).json
    old.shutdown()

    assert (result["verdict"], result["gain"]["mean"]) == ("regressed", -1)


def test_a_change_of_only_the_built_in_agents_tool_code_is_not_called_unchanged(project):
    project.write("tools.py", "def lookup():\n    return 1\n")
    project.configure(agent={"tools": [{"name": "lookup", "python": "tools.py:lookup"}]})
    git("init", "--quiet")
    commit()
    project.write("tools.py", "def lookup():\n    return 2\n")

    ran = project.run("vet", "experiment.yaml", "--against", "HEAD")

    assert ran.code == 2 and "only the tools have changed" in ran.err


# Skills

SKILL = "---\nname: routing\ndescription: Routes tickets.\n---\nSee references/teams.md.\n"
READS_SKILL = "(HERE.parent / 'skill/references/teams.md')"


@pytest.fixture
def skill(project, repository):
    project.write("skill/SKILL.md", SKILL)
    project.write("skill/references/teams.md", "Count the number.")
    project.write("skill/logo.png", b"\x89PNG\0")
    condition = f"{READS_SKILL}.exists() and 'Count' in {READS_SKILL}.read_text()"
    project.write("app/agent.py", Path("app/agent.py").read_text().replace('"carefully" in PROMPT', condition))
    project.configure(prompt={"skill": "skill/"})
    commit()
    return repository


def test_without_says_what_a_part_adds_and_costs(project, skill):
    result = skill.vet("--without", "skill").json

    assert (result["verdict"], result["gain"]["mean"]) == ("confirmed", 1)
    assert (result["without"]["part"], result["without"]["chars"]) == ("skill", len(SKILL + "Count the number."))
    assert result["without"]["tokens"] is None and len(result["without"]["latency_ms"]) == 2
    assert "`skill` changes the held-out score by +1.000" in " ".join(result["reasons"])
    assert not json.loads(Path("experiment.lock").read_text()).get("anchors")


def test_a_file_that_a_skill_has_gained_is_absent_at_the_revision(project, skill):
    git("rm", "--cached", "skill/references/teams.md")
    git("commit", "--message=Without the reference")

    result = skill.vet("--against", "HEAD").json

    assert (result["verdict"], result["code_diff"]) == ("confirmed", None)


def test_another_folder_replaces_a_skill(project, skill):
    project.write("other/SKILL.md", SKILL)
    project.write("other/logo.png", b"\x89PNG\0")

    (challenger,) = skill.vet("--prompt", "other", "--train-only").json["challengers"]

    assert challenger["gain"]["mean"] == -1


@pytest.mark.parametrize(
    ("arguments", "fragment"),
    [
        (["--without", "skil"], 'Did you mean "skill"'),
        (["--without", "skill", "--no-worse"], "--no-worse"),
        (["--without", "skill", "--against", "HEAD"], "each name the baseline"),
        (["--against", "HEAD", "--against-url", "http://127.0.0.1:1"], "for a `url` agent"),
        (["--prompt", "bare.md"], "front matter"),
        (["--prompt", "broken.md"], "front matter"),
        (["--prompt", "skill/SKILL.md=renamed.md"], "`routing`"),
        (["--prompt", "other"], "logo.png"),
    ],
)
def test_a_mistake_in_the_options_is_refused_before_any_call(project, skill, arguments, fragment):
    project.write("bare.md", "See the references.")
    project.write("broken.md", SKILL.replace("Routes tickets.", "Use when: routing"))
    project.write("renamed.md", SKILL.replace("routing", "router"))
    project.write("other/SKILL.md", SKILL)
    project.write("other/logo.png", b"\x89PNG\0\1")

    ran = skill.vet(*arguments)

    assert (ran.code, skill.calls) == (2, [])
    assert fragment in ran.err
