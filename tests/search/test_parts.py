"""Several prompt parts: which one a failure is credited to, and frozen ones."""

import pytest

from promptvet.search.task import named_part
from promptvet_metrics import build_metric
from support import LABELS, Raw, shown

ROUTE = {"type": "equals", "of": "data.route"}


@pytest.fixture
def asked(project, server):
    """A router and a writer, each of which works once it has any rule. Lists the parts sent to the proposer."""
    parts = []

    def script(request):
        if "prompts" not in request:
            parts.append(shown(request["messages"], "instruction").split(".")[0])
            return "<rule>Try harder.</rule>"
        fixed = {part: "harder" in text for part, text in request["prompts"].items()}
        route = LABELS[request.number % 3] if fixed["router"] else "lost"
        return Raw(body={"output": route if fixed["writer"] else "um", "data": {"route": route}})

    server.script = script
    files = {part: project.write(f"{part}.md", f"{part}.").name for part in ("router", "writer", "footer")}
    project.configure(prompt=files, agent={"url": server.url}, proposer="main")
    project.configure(metrics={"went": ROUTE, "said": {"type": "equals", "part": "writer"}})
    return parts


def test_the_earliest_part_at_fault_is_repaired_first_and_then_the_next(project, asked):
    result = project.optimize().json
    assert (result["verdict"], result["winner"]["holdout"]["score"]) == ("confirmed", 1)
    assert (asked, set(asked)) == (sorted(asked), {"router", "writer"})
    assert result["winner"]["prompts"]["footer"] == "footer."


@pytest.mark.slow
def test_a_frozen_part_is_never_changed(project, server, asked):
    project.write("other.md", "harder")
    project.configure(search={"frozen": ["writer"], "prompts": [{"writer": "other.md"}]})
    ran = project.optimize()
    assert ran.json["winner"]["holdout"]["score"] == 0.5
    assert {request["prompts"]["writer"] for request in server.requests if "prompts" in request} == {"writer."}
    assert "changes the frozen part writer" in ran.err


def test_with_no_sign_every_open_part_gets_a_turn(project, asked):
    project.write("router.md", "router. harder")
    project.configure(metrics={"said": {"type": "equals"}})
    assert "harder" in project.optimize().json["winner"]["prompts"]["writer"]


@pytest.mark.parametrize(
    ("name", "options", "part"),
    [
        ("m", ROUTE, "router"),
        ("routing", {"type": "equals"}, "router"),
        ("guard_holds", ROUTE | {"of": "data.blocked"}, "guard"),
        ("routing", ROUTE | {"part": "guard"}, "guard"),
        ("correct", {"type": "equals"}, None),
    ],
)
def test_the_part_that_a_metric_names(name, options, part):
    assert named_part(name, build_metric(options), ["guard", "router", "output", "database"]) == part


@pytest.mark.parametrize(
    "settings", [{"search": {"frozen": ["writter"]}}, {"metrics": {"m": {"type": "equals", "part": "writter"}}}]
)
def test_an_unknown_part_is_a_mistake(project, asked, settings):
    project.configure(**settings)
    project.refuses('there is no part "writter". Did you mean "writer"?')
