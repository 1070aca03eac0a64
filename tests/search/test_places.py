"""The search on a skill's files, on instruction files, and on strings in source."""

import inspect
import json
import re
from dataclasses import replace
from random import Random

import pytest

from fakes import attempt, task_for
from promptvet.config.parts import Parts
from promptvet.config.prompts import Candidate
from promptvet.config.settings import SearchSettings
from promptvet.config.templates import PLAIN, FormatSyntax
from promptvet.records import CaseResult, Evaluation
from promptvet.search.origins import Origin, origins_of
from promptvet.search.proposers.briefing import briefing, byte_size, constraints
from promptvet.search.proposers.case_evidence import CaseEvidence
from promptvet.search.proposers.replies import UnusableReply, apply_reply
from promptvet.search.recipe import Part, Recipe
from promptvet.search.scorer import objection
from promptvet.search.task import PartEdit
from promptvet_metrics import Case, build_metric
from searching import data_of, is_proposer, with_proposer
from support import LABELS, Raw, shown, tickets

FRONT_MATTER = "---\nname: routing\ndescription: Routes tickets.\n---\n\n"
SKILL = FRONT_MATTER + "# Routing\n\nRoute the ticket.\n"
FILES = {
    "SKILL.md": SKILL,
    **{f"references/topic{n}.md": f"Notes on subject{n}. " * 40 for n in range(24)},
    "references/rounding.md": "Round half up.\n",
    "references/税率.md": "增值税按百分之十三计算。\n",
    "references/dates.md": "Weeks start on Monday, in the fiscal calendar.\n",
    "scripts/check.py": "def check():\n    return 1\n",
    "scripts/run.sh": "if true; then echo ok; fi\n",
    "limits.json": '{"most": 1}\n',
    "teams.yaml": "teams: [a]\n",
}
SOURCE = '''\
import dspy
from pydantic import BaseModel, Field

TODAY = "Monday"
SYSTEM = "Answer {question}."
RAW = 'Reply as {"a": 1}.'
DATED = f"It is {TODAY}. Reply as {{a: 1}}."


def lookup(order):
    """Finds an order, as {"id": 1}.

    Args:
        order: Its id.
    """


class Triage(BaseModel):
    """A ticket's triage."""

    urgency: int = Field(description="How urgent it is.")


class Route(dspy.Signature):
    """Route the ticket."""
'''
KEYS = {
    "system": "SYSTEM",
    "raw": "RAW",
    "dated": "DATED",
    "finder": "lookup.__doc__",
    "schema": "Triage.__doc__",
    "urgency": "Triage.urgency",
    "route": "Route.__doc__",
}
CASE = Case("1", "Fix it.")


def task_on(folder, written, syntax=PLAIN, has_own_agent=True, **changes):
    places = Parts(written, folder)
    prompts = places.read()
    origins = origins_of(places, prompts, syntax, has_own_agent)
    metrics = {"tests": build_metric({"type": "equals"})}
    keys = {"baseline": Candidate(prompts), "syntax": syntax, "agent_kind": "command", "metrics": metrics}
    return replace(task_for([CASE]), places=places, origins=origins, **keys | changes)


@pytest.fixture
def skill(project):
    for name, text in FILES.items():
        project.write(f"routing/{name}", text)
    return task_on(project.folder, {"skill": "routing/"})


@pytest.fixture
def source(project):
    project.write("app.py", SOURCE)
    return task_on(project.folder, {name: f"app.py::{key}" for name, key in KEYS.items()}, FormatSyntax())


def recipe_of(task):
    return Recipe.of(task.baseline, task.syntax, task.origins)


def outcome_of(task, name, reply):
    """The part's text after a reply, or the kind of the reason why that is refused."""
    recipe = recipe_of(task)
    try:
        recipe = recipe.with_part(name, apply_reply(reply, recipe.parts[name]))
    except UnusableReply as error:
        return data_of(error.why)[0]
    why = objection(task, recipe, tried=())
    return data_of(why)[0] if why else recipe.candidate.prompts[name]


def whole(text):
    return f"<new_instruction>\n{text}\n</new_instruction>"


def failure(reason, metric="tests", **keys):
    failed = {metric: {"score": 0, "passed": False, "reason": reason, "judges": {}}}
    return CaseResult(CASE, (attempt(CASE, 0, metrics=failed, **keys),), {})


# A skill's files


@pytest.mark.parametrize(
    ("name", "reply", "outcome"),
    [
        ("SKILL.md", whole("# Routing\n\nBe exact."), FRONT_MATTER + "# Routing\n\nBe exact.\n"),
        ("SKILL.md", whole(SKILL.replace("name: routing", "name: other")), "why_renames_skill"),
        ("SKILL.md", whole(SKILL.replace("Routes tickets.", "Use when: a: b")), "why_bad_front_matter"),
        ("SKILL.md", whole(SKILL.removeprefix("---\n")), "why_bad_front_matter"),
        ("SKILL.md", whole(f"Be exact.\n\n{SKILL}"), "why_bad_front_matter"),
        ("SKILL.md", "<edit><old>name: routing</old><new></new></edit>", "why_renames_skill"),
        ("SKILL.md", "<rule>Write {{name}} or {name}.</rule>", SKILL + "Write {{name}} or {name}.\n"),
        ("scripts/check.py", "<rule>Be exact.</rule>", "why_rule_in_code"),
        ("scripts/check.py", "<edit><old>return 1</old><new>return (</new></edit>", "why_breaks_syntax"),
        ("scripts/check.py", whole('```python\nprint("\\u4e2d")\n```'), 'print("\\u4e2d")\n'),
        ("scripts/run.sh", whole("if true; then echo ok"), "why_breaks_syntax"),
        ("limits.json", whole('{\n  "most": 2\n}'), '{\n  "most": 2\n}\n'),
        ("limits.json", whole("At most two."), "why_breaks_syntax"),
        ("teams.yaml", whole("teams: [a"), "why_breaks_syntax"),
    ],
)
def test_a_skills_file_keeps_its_form(skill, name, reply, outcome):
    assert outcome_of(skill, f"skill/{name}", reply) == outcome


def test_a_lone_skill_file_keeps_its_front_matter_too(project, skill):
    task = task_on(project.folder, {"main": "routing/SKILL.md"})
    assert outcome_of(task, "main", whole("Be exact.")) == FRONT_MATTER + "Be exact.\n"
    assert outcome_of(task, "main", whole(SKILL.replace("routing", "other"))) == "why_renames_skill"


def test_a_rule_stays_below_front_matter_that_has_a_slot(project):
    text = "---\nname: a\ndescription: For {{input}}\n---\nRoute it.\n"
    project.write("SKILL.md", text)
    task = task_on(project.folder, {"main": "SKILL.md"}, has_own_agent=False)
    assert outcome_of(task, "main", "<rule>Be exact.</rule>") == text + "Be exact.\n"
    # The built-in agent would fill this one.
    assert outcome_of(task, "main", "<rule>Say {{expected}}.</rule>") == "why_invents_placeholder"


SAMPLES = SKILL + "\nFollow this instruction:\n\n```\n" + "route --strict\n" * 20 + "```\n\n```json\n{}\n```"


@pytest.mark.parametrize(
    "reply",
    [
        whole(SAMPLES),
        SAMPLES,
        SAMPLES.removeprefix(FRONT_MATTER),
        whole(f"```markdown\n{SAMPLES}\n```"),
        f"The agent guessed.\n\nHere is the file.\n````md\n{SAMPLES}\n````\nGood luck.",
    ],
)
def test_the_fences_inside_a_file_survive(skill, reply):
    assert outcome_of(skill, "skill/SKILL.md", reply) == SAMPLES + "\n"


@pytest.mark.parametrize(
    ("reason", "file"),
    [
        ("wrong", None),
        ("FAILED test_rounding_of_cents", "rounding.md"),
        ("Expected Monday, the first day of the fiscal week", "dates.md"),
        ("税率不对", "税率.md"),
    ],
)
def test_a_failure_points_to_the_main_file_and_to_one_that_it_mentions(skill, reason, file):
    blamed = set(skill.parts.odds_of_fault(failure(reason), []))
    assert blamed == {"skill/SKILL.md", *([f"skill/references/{file}"] if file else [])}


def test_another_file_gets_a_turn_once_an_edit_to_the_main_one_has_not_helped(skill):
    edit = PartEdit("skill/SKILL.md", Evaluation(None), Evaluation(None))
    assert len(skill.parts.odds_of_fault(failure("wrong"), [edit])) == 2


@pytest.mark.parametrize(
    ("metric", "part", "blamed"),
    [
        ("m", "skill/limits.json", {"skill/limits.json"}),
        ("m", "skill", {"skill/SKILL.md", "skill/references/rounding.md"}),
        ("skill_is_used", None, {"skill/SKILL.md", "skill/references/rounding.md"}),
        ("references", None, {"rules", "skill/SKILL.md", "skill/references/rounding.md"}),
    ],
)
def test_a_metric_names_a_folder_or_a_file(project, skill, metric, part, blamed):
    project.write("AGENTS.md", "Be kind.")
    metrics = {metric: build_metric({"type": "equals", "part": part})}
    task = task_on(project.folder, {"rules": "AGENTS.md", "skill": "routing"}, metrics=metrics)
    assert set(task.parts.odds_of_fault(failure("bad rounding", metric), [])) == blamed


@pytest.mark.parametrize("frozen", ["skill", "skill/SKILL.md"])
def test_a_folder_or_a_file_can_be_frozen(skill, frozen):
    task = replace(skill, settings=SearchSettings(frozen=[frozen]))
    assert outcome_of(task, "skill/SKILL.md", "<rule>Be exact.</rule>") == "why_frozen"
    assert len(task.parts.open) == (0 if frozen == "skill" else len(FILES) - 1)


@pytest.mark.parametrize("room", [3000, 8000, 37_500])
def test_the_proposer_sees_every_other_file_within_its_limit(skill, room):
    text = briefing(skill, recipe_of(skill), "skill/references/rounding.md", room)
    assert byte_size(text) <= room
    assert SKILL in text and "routing/references/rounding.md" in text
    assert [name for name in FILES if name not in text] == []


def test_a_skill_takes_examples_only_if_they_are_asked_for(skill):
    assert skill.parts.answering() == []
    assert replace(skill, settings=SearchSettings(examples=2)).parts.answering() == ["skill/SKILL.md"]


def test_in_a_workspace_the_proposer_sees_output_diff_and_tests_once_each(skill):
    output, diff, tests = ("\n".join(f"{word} {n}" for n in range(5000)) for word in ("said", "+line", "FAILED"))
    result = failure(tests, output=output, data={"diff": diff, "stdout": "AGAIN"})
    evidence = CaseEvidence(replace(skill, has_workspace=True), [result.case], Evaluation(None, {"1": result}), 40_000)
    (text,) = evidence.groups(1, Random(0))
    assert min(text.count(word) for word in ("said", "+line", "FAILED")) > 100
    assert "AGAIN" not in text


# Strings in source


def test_each_string_is_known_for_what_it_is(source):
    kinds = [origin.kind for origin in source.origins.values()]
    assert kinds == ["constant", "constant", "constant", "tool", "docstring", "description", "signature"]
    assert source.parts.answering() == ["system", "raw", "dated", "route"]
    assert recipe_of(source).candidate == source.baseline
    assert "app.py::lookup.__doc__" in briefing(source, recipe_of(source), "system", 10_000)
    assert "{TODAY}" in constraints(source, recipe_of(source).parts["dated"], 100)


@pytest.mark.parametrize(
    ("name", "reply", "outcome"),
    [
        ("system", "<rule>Use {a}.</rule>", "Answer {question}.\nUse {{a}}."),
        ("dated", "<rule>Use {b}.</rule>", "It is {TODAY}. Reply as {a: 1}.\nUse {b}."),
        ("raw", '<rule>Or {"b": 2}.</rule>', 'Reply as {"a": 1}.\nOr {"b": 2}.'),
        ("dated", whole("It is late."), "why_loses_placeholder"),
        ("urgency", "<rule>Use {1..5}.</rule>", "How urgent it is. Use {1..5}."),
        ("urgency", whole("Long. " * 200), "why_long_description"),
        ("route", whole("Route it."), "Route it."),
        ("route", "<rule>Be exact.</rule>", "Route the ticket.\n\n    Be exact.\n    "),
        (
            "finder",
            "<rule>Use {id}.</rule>",
            'Finds an order, as {"id": 1}.\n\n    Use {id}.\n\n    Args:\n        order: Its id.\n    ',
        ),
        ("finder", whole("Gets it.\n\nArgs:\n    order: Id."), "Gets it.\n\n    Args:\n        order: Id.\n    "),
        (
            "finder",
            whole("Gets it.\n\n    Args:\n        order: Id."),
            "Gets it.\n\n    Args:\n        order: Id.\n    ",
        ),
    ],
)
def test_a_string_keeps_the_form_of_its_place(source, name, reply, outcome):
    assert outcome_of(source, name, reply) == outcome


def test_any_rewritten_docstring_reads_back_as_it_was_written():
    random = Random(0)
    for _ in range(300):
        margin = random.choice(["", "  ", "    ", "        "])
        original = random.choice(["Old.", "Old.\n\n@More.\n@", "\n@Old.\n@", "Old.\n@More."]).replace("@", margin)
        lines = random.choices(["", "订单 {a}", "Args:", "    x: \\n", "```"], k=random.randrange(5))
        text = "\n".join(["New.", *lines, "End."])
        part = Part(original, origin=Origin("tool", "a.py::f.__doc__", margin=margin))
        assert part.build() == original
        written = part.rewritten(text).build()
        assert inspect.cleandoc(written) == text
        assert all(line.startswith(margin) for line in written.split("\n")[1:] if line)


def test_a_functions_docstring_is_blamed_if_its_tool_is_involved(source):
    assert "finder" not in source.parts.odds_of_fault(failure("wrong"), [])
    assert "finder" in source.parts.odds_of_fault(failure("did not call lookup"), [])


# Whole runs


@pytest.fixture
def agent_with_a_skill(project, server, skill):
    """An agent that is right on the odd tickets once SKILL.md says EXACT, and on the even once rounding.md does."""

    def agent(request):
        file = "skill/SKILL.md" if request.number % 2 else "skill/references/rounding.md"
        return Raw(body={"output": LABELS[request.number % 3] if "EXACT" in request["prompts"][file] else "rounding?"})

    def rewrite(request):
        text = json.dumps(request["messages"])
        (place,) = re.findall(r"Its place is routing/(\S+?)\.(?:\\n|\"|$)", text) or [""]
        body = "Be EXACT, as in:\n\n```\nroute --strict\n```\n\nThat is all."
        new = FRONT_MATTER + body if place == "SKILL.md" else body
        if "proposed_instruction" in text:
            return f"<proposed_instruction>\n{new}\n</proposed_instruction>"
        return whole(new) if "new_instruction" in text else f"```\n{new}\n```"

    project.write("train.jsonl", tickets(range(16)))
    project.write("holdout.jsonl", tickets(range(100, 116)))
    with_proposer(project, rewrite, agent)
    server.script = lambda request: agent(request) if "prompts" in request else rewrite(request)
    project.configure(prompt={"skill": "routing/"}, agent={"url": server.url}, search={})


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["native", "gepa", "miprov2"])
def test_every_strategy_improves_the_right_files_of_a_large_skill(project, server, agent_with_a_skill, strategy):
    project.configure(search={"strategy": strategy})
    result = project.optimize().json
    before, after = result["baseline"]["prompts"], result["winner"]["prompts"]
    body = "Be EXACT, as in:\n\n```\nroute --strict\n```\n\nThat is all.\n"
    assert (result["verdict"], result["winner"]["holdout"]["score"]) == ("confirmed", 1)
    assert (after["skill/SKILL.md"], after["skill/references/rounding.md"]) == (FRONT_MATTER + body, body)
    assert sum(before[name] != after[name] for name in before) == 2
    asked = [request for request in server.requests if "prompts" not in request and is_proposer(request)]
    assert len(asked) < 100
    if strategy == "native":
        first_turn = {shown(request["messages"], "instruction") for request in asked[:2]}
        assert first_turn == {SKILL, FILES["references/rounding.md"]}


@pytest.mark.slow
def test_a_string_that_has_won_does_not_keep_the_others_from_their_turn(project, server):
    def script(request):
        if "prompts" not in request:
            return "<findings>It guesses.</findings><rule>Be EXACT.</rule>"
        text = request["prompts"][["system", "raw", "urgency", "finder"][request.number % 4]]
        return Raw(body={"output": LABELS[request.number % 3] if "EXACT" in text else "unsure"})

    project.write("app.py", SOURCE)
    with_proposer(project, script, script)
    parts = {name: f"app.py::{KEYS[name]}" for name in ("system", "raw", "urgency", "finder")}
    project.configure(prompt=parts, agent={"url": server.url})
    assert project.optimize().json["winner"]["holdout"]["score"] == 1


def test_random_examples_says_that_a_skill_takes_none(project, agent_with_a_skill):
    project.configure(search={"strategy": "random-examples"})
    result = project.optimize().json
    assert (result["verdict"], result["trials"]) == ("unchanged", 1)
    assert any("search.examples" in warning for warning in result["warnings"])


def test_the_estimate_of_calls_does_not_grow_with_the_files(project, agent_with_a_skill):
    def estimate(prompt):
        project.configure(prompt={"skill": prompt})
        return project.run("validate", "experiment.yaml", "--json").json["expected_calls"]

    assert estimate("routing/") == estimate("routing/SKILL.md")
