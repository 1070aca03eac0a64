"""The skill for coding agents, and the loop on train that it teaches."""

import re
import shlex
from pathlib import Path

import pytest
import yaml

from repositories import TEAMS, Repository, commit, git

BETTER = "Route the ticket carefully."


@pytest.fixture
def repository(project, tmp_path_factory, monkeypatch):
    return Repository(project, tmp_path_factory.mktemp("outside"), monkeypatch)


@pytest.mark.parametrize("folder", [".claude/skills", ".claude/skills/promptvet"])
def test_the_skill_is_short_and_valid_and_replaces_no_edit(project, folder):
    path = Path(project.run("skill", "--to", folder, "--json").json["skill"])

    _, front_matter, body = path.read_text().split("---\n", 2)
    keys = yaml.safe_load(front_matter)
    assert (str(path), keys["name"]) == (".claude/skills/promptvet/SKILL.md", "promptvet")
    assert keys.keys() == {"name", "description"} and len(keys["description"]) <= 1024
    assert len(body.splitlines()) < 100
    assert project.run("skill", "--to", folder).code == 0
    path.write_text("Edited.")
    assert (project.run("skill", "--to", folder).code, path.read_text()) == (2, "Edited.")


def test_the_skills_commands_lead_to_a_verdict_and_give_the_keys_that_it_names(project, repository):
    text = Path(project.run("skill", "--to", "skills", "--json").json["skill"]).read_text()
    commit()
    commands = [line for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL) for line in block.splitlines()]
    results = []
    for line in commands:
        if "--train-only" in line:
            repository.write_agent(BETTER)
        program, *words = shlex.split(line.replace("FILE", "experiment.yaml").replace("BASE", git("rev-parse", "HEAD")))
        if program == "promptvet":
            results.append(project.run(*words))

    assert [ran.code for ran in results] == [0, 0, 1, 0]
    assert results[1].json["cases"][0].keys() >= {"id", "input", "expected", "output", "messages", "passed", "metrics"}
    assert results[2].json.keys() >= set(re.findall(r"^\| `(\w+)", text, re.MULTILINE))


def test_a_try_on_train_gives_the_transcripts_of_what_it_fixed_and_broke(project, repository):
    repository.write_agent(BETTER)
    project.write("app/teams.py", "def team_of(text):\n    return 'billing'\n")
    commit()
    project.write("app/teams.py", "def team_of(text):\n    return 'shipping'\n")

    ran = repository.vet("--against", "HEAD", "--train-only")

    flips = {flip["id"]: flip for flip in ran.json["flips"]}
    (challenger,) = ran.json["challengers"]
    assert list(flips) == challenger["broke"] + challenger["fixed"]
    broke = flips["t000"]
    assert (broke["change"], broke["before"]["output"], broke["after"]["output"]) == ("broke", "billing", "shipping")
    assert "ticket number 0" in broke["after"]["input"] and broke["after"]["metrics"]["correct"]["reason"]
    assert flips["t001"]["change"] == "fixed"
    assert project.run("show", "--json").json["flips"] == ran.json["flips"]


@pytest.mark.parametrize("way", ["prompt edited in place", "code edited", "prompt files"])
def test_an_unchanged_baseline_is_not_paid_for_again(project, repository, way):
    def baseline_calls_in_try(number):
        earlier = len(repository.calls)
        options = ["--against", "HEAD"]
        if way == "prompt files":
            options = ["--prompt", project.write(f"edit{number}.md", f"{BETTER} {number}").name]
        else:
            repository.write_agent(f"{BETTER} {number}")
        if way == "code edited" and number > 1:
            project.write("app/teams.py", f"{TEAMS}# {number}\n")
        assert repository.vet(*options, "--train-only").json["challengers"][0]["gain"]["mean"] == 1
        return sum(call["prompt"] == "Route the ticket." for call in repository.calls[earlier:])

    assert [baseline_calls_in_try(number) for number in (1, 2, 3)] == [40, 0, 0]
    project.write(".env", "MODEL=other")
    assert baseline_calls_in_try(4) == 40
    repository.write_agent()
    project.write("app/teams.py", f"{TEAMS}# The baseline has changed.\n")
    commit()
    assert baseline_calls_in_try(5) == 40
