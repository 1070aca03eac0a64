"""`template`, from the first check to the export."""

import json

import pytest
import yaml
from jinja2.sandbox import SandboxedEnvironment

from searching import is_proposer, with_proposer
from support import right_when, tickets

PROMPTS = {
    "format": 'Use {context}. Reply as {{"team": "x"}}.\n',
    "jinja": '{% if context %}Use {{ context }}.{% endif %} Reply as {"team": "x"}.\n',
}
BRACES = '{"a": {context}} {{ context }} {% if %} {# {'


def filled(template, text, **values):
    return text.format(**values) if template == "format" else SandboxedEnvironment().from_string(text).render(values)


def rows(numbers):
    return [row | {"input": f"{row['input']} {BRACES}"} for row in tickets(numbers, context=lambda n: f"{{page {n}}}")]


@pytest.fixture(params=PROMPTS)
def template(request, project):
    project.write("prompt.md", PROMPTS[request.param])
    project.write("train.jsonl", rows(range(40)))
    project.write("holdout.jsonl", rows(range(100, 140)))
    project.configure(template=request.param)
    return request.param


def exported(project, name):
    assert project.run("export", "--to", "out").code == 0
    return (project.folder / "out" / name).read_text("utf-8")


def sent(server, number):
    return [request["messages"] for request in server.requests if not is_proposer(request) and request.number == number]


def test_the_model_gets_the_filled_prompt_and_nothing_warns(project, server, template):
    assert "template" not in project.eval().err
    assert sent(server, 3)[0][0]["content"].rstrip() == 'Use {page 3}. Reply as {"team": "x"}.'


@pytest.mark.slow
def test_an_export_with_examples_fills_to_the_text_that_was_tested(project, server, template):
    project.configure(search={"examples": 2})
    server.script = right_when(lambda request: BRACES in request.prompt)
    assert project.optimize().json["verdict"] == "confirmed"
    text = filled(template, exported(project, "prompt.md"), context="{page 100}")
    assert BRACES in text and text in [messages[0]["content"] for messages in sent(server, 100)]


@pytest.mark.slow
def test_examples_as_turns_are_filled_once_and_then_escaped(project, server, template):
    asking = "{input} | {context}\n" if template == "format" else "{{ input }} | {{ context }}\n\n"
    project.write("p.yaml", [{"role": "system", "content": "Route."}, {"role": "user", "content": asking}])
    project.configure(prompt="p.yaml", search={"examples": 2})
    server.script = right_when(lambda request: len(request["messages"]) > 2)
    assert project.optimize().json["verdict"] == "confirmed"
    (row,) = rows([100])
    turns = [
        m | {"content": filled(template, m["content"], **row)} for m in yaml.safe_load(exported(project, "p.yaml"))
    ]
    assert turns in sent(server, 100)
    assert turns[1]["content"].endswith(f"{BRACES} | {{page {turns[1]['content'].split()[2]}}}\n")


def test_a_rule_reaches_the_model_as_the_proposer_wrote_it(project, server, template):
    rule = f"Always say {BRACES}"
    with_proposer(project, lambda r: f"<rule>{rule}</rule>", right_when(lambda r: rule in r.prompt))
    assert project.optimize().json["verdict"] == "confirmed"
    assert rule in filled(template, exported(project, "prompt.md"), context="")
    assert all("template" in request.question for request in server.requests if is_proposer(request))


@pytest.mark.slow
def test_the_users_agent_gets_a_template_that_it_can_fill(project, template):
    fill = "text.format(found='x')" if template == "format" else "__import__('jinja2').Template(text).render(found='x')"
    project.write("prompt.md", PROMPTS[template].replace("context", "found"))
    project.write(
        "agent.py",
        "def respond(request):\n"
        "    text, number = request['prompts']['main'], int(request['messages'][-1]['content'].split()[2])\n"
        f"    return ['billing', 'shipping', 'returns'][number % 3] if {BRACES!r} in {fill} else 'unsure'",
    )
    project.configure(agent={"python": "agent.py:respond"}, search={"examples": 2}, run={"concurrency": 1})
    assert project.optimize().json["verdict"] == "confirmed"


def test_a_tools_description_is_a_template_too(project, server, template):
    project.write("find.md", PROMPTS[template])
    project.configure(prompt={"main": "prompt.md", "find": "find.md"}, agent={"tools": [{"name": "find"}]})
    project.eval("--where", "id=t003")
    assert server.requests[0]["tools"][0]["function"]["description"] == 'Use {page 3}. Reply as {"team": "x"}.'


def test_cases_that_differ_only_in_a_slots_field_are_not_duplicates(project, template):
    project.write("train.jsonl", [row | {"input": "the same", "context": row["id"] * 9} for row in rows(range(40))])
    assert "inputs appear again" not in str(project.run("validate", "experiment.yaml", "--json").json["warnings"])


def test_confirm_fills_the_template_and_refuses_another(project, server, template):
    project.variants(f"Better. {PROMPTS[template]}")
    server.script = right_when(lambda request: request.prompt.startswith("Better. Use {page"))
    project.optimize()
    project.write("fresh.jsonl", [row | {"context": f"{{page {row['id'] * 20}}}"} for row in rows(range(700, 720))])
    assert project.run("confirm", "--cases", "fresh.jsonl", "--json").json["verdict"] == "confirmed"
    project.configure(template=None)
    project.write("prompt.md", "Use {{context}}.")
    project.variants("Better. Use {{context}}.")
    assert "template changed" in project.run("confirm", "--cases", "fresh.jsonl").err


@pytest.mark.parametrize(
    ("name", "file", "text", "fragments"),
    [
        ("format", "p.md", 'One\n\nReply as {"a": 1}', ["p.md:3:", "brace twice"]),
        ("jinja", "p.md", "One\n{% if tier %}\n{% endfor %}", ["p.md:3:", "endfor"]),
        ("format", "p.md", "One\n{teir}", ["p.md:2:", 'Did you mean "tier"']),
        ("jinja", "p.md", "One\n{{ teir|upper }}", ["p.md:2:", 'Did you mean "tier"']),
        ("format", "p.md", "One\n{expected}", ["p.md:2:", "what is expected"]),
        ("jinja", "p.md", "One\n{% if expected == 'billing' %}!{% endif %}", ["p.md:2:", "what is expected"]),
        ("format", "p.md", "{tier}", ['train.jsonl:2: has no "tier"']),
        ("jinja", "p.md", "{{ tier }}", ['train.jsonl:2: has no "tier"']),
        ("jinja", "p.md", "\n{% if tier %}{{ tier.name }}{% endif %}", ["train.jsonl:1: cannot fill", "p.md:2:"]),
        ("format", "p.yaml", "- {role: system, content: a}\n- role: user\n  content: |\n    b\n    }\n", ["p.yaml:5:"]),
        (
            "format",
            "p.json",
            json.dumps([{"role": "user", "content": c} for c in ("{{", "a\n{")], indent=1),
            [".json:8:"],
        ),
        (None, "p.md", "{% for each in tier %}{{ each }}{% endfor %}", ["no column", "`template: jinja`"]),
    ],
)
def test_a_mistake_is_reported_with_its_line_before_any_call(project, name, file, text, fragments):
    project.write("train.jsonl", [*tickets([0], tier=lambda n: "gold"), *tickets([1])])
    project.write(file, text)
    project.configure(template=name, prompt=file)
    project.refuses(*fragments, command="eval")


def test_a_variant_must_parse_too(project, template):
    project.variants("{% }")
    project.refuses("variant0.md:1: is not valid")


@pytest.mark.parametrize("command", ["validate", "eval", "optimize"])
@pytest.mark.parametrize("written", PROMPTS)
def test_a_template_without_the_key_is_refused(project, command, written):
    project.write("prompt.md", f"Route it.\n{PROMPTS[written]}")
    for name, first in (("train.jsonl", 0), ("holdout.jsonl", 100)):
        project.write(name, rows(range(first, first + 10)))
    project.refuses("prompt.md:2:", f"`template: {written}`", command=command)


@pytest.mark.parametrize("agent", [None, {"url": "http://127.0.0.1:9/unused"}])
def test_ordinary_json_in_a_prompt_is_not_warned_of(project, agent):
    project.write("prompt.md", 'Reply as {"input": {"team": "{team}"}} or {}.')
    project.configure(agent=agent)
    assert "template" not in str(project.run("validate", "experiment.yaml", "--json").json["warnings"])


def test_a_condition_on_a_field_that_no_case_has_is_warned_of(project):
    project.write("prompt.md", "{% if vipp %}Be kind.{% endif %} Route it.")
    project.configure(template="jinja")
    assert 'prompt.md:1: no case has "vipp"' in project.eval().err


def test_init_writes_the_key_for_a_prompt_that_needs_it(project, template):
    project.run("init", "new", "--prompt", "prompt.md", "--cases", "train.jsonl")
    assert yaml.safe_load((project.folder / "new" / "experiment.yaml").read_bytes())["template"] == template
