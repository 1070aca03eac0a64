"""A project to vet changes in."""

import subprocess

from support import right_when, tickets

PRICES = {"main": 100, "medium": 10, "small": 1}


def vet(project, *arguments):
    return project.run("vet", "experiment.yaml", "--json", *arguments)


def with_models(project, right=lambda request: True):
    """Three priced models, and enough held-out cases for two looks at the default margin."""
    project.write("train.jsonl", tickets(range(20)))
    project.write("holdout.jsonl", tickets(range(100, 180)))
    project.configure(models={k: project.model(k, price={"input": usd, "output": usd}) for k, usd in PRICES.items()})
    project.server.script = right_when(right)


def git(*arguments):
    return subprocess.run(["git", *arguments], check=True, capture_output=True, text=True).stdout


def commit_all():
    git("init", "-q")
    git("add", "-A")
    git("commit", "-qm", "Start")


def held_out_requests(server):
    return [each for each in server.requests if each.number >= 100]


def assert_refused(project, arguments, message):
    project.server.requests.clear()
    ran = vet(project, *arguments)
    assert (ran.code, project.server.requests) == (2, [])
    assert message in ran.err, ran.err
