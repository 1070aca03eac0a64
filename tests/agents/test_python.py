import pytest

from support import tickets


def agent(project, code, **options):
    project.write("bot/agent.py", code)
    project.configure(agent={"python": "bot/agent.py:respond", **options}, run={"concurrency": 2})
    for name, numbers in (("train.jsonl", range(4)), ("holdout.jsonl", range(100, 140))):
        project.write(name, tickets(numbers, tier=lambda n: "vip", expected_route=lambda n: "shop"))


def test_an_async_agent_imports_its_siblings_and_may_print(project):
    project.write("bot/routes.py", "ROUTE = 'shop'\nprint('loading')")
    agent(
        project,
        "import os, routes\nasync def respond(request):\n    print('noise'); os.system('echo more')\n"
        "    return {'output': 'ok', 'data': {'route': routes.ROUTE}, 'usage': {'input_tokens': 3}}",
    )
    route = {"type": "equals", "of": "data.route", "value": "{{expected_route}}"}
    project.configure(prompt=None, model=None, metrics={"route": route})
    result = project.eval().json
    assert (result["summary"]["score"], result["spent"]["input_tokens"]) == (1, 12)


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("raise KeyError('sku')", "KeyError at agent.py:3: 'sku'"),
        ("os._exit(7)", "exited with code 7"),
        ("raise SystemExit('no key')", "no key"),
    ],
)
@pytest.mark.slow
def test_a_crash_says_where(project, body, error):
    agent(project, f"import os\ndef respond(request):\n    {body}")
    project.write("train.jsonl", tickets([1]))
    assert error in project.eval().json["cases"][0]["error"]


@pytest.mark.parametrize(
    ("code", "message"), [("import nothing", "ModuleNotFoundError"), ("", 'no function "respond"')]
)
def test_an_agent_that_cannot_start_is_a_mistake(project, code, message):
    agent(project, code)
    project.refuses("agent.python", message, command="validate")


@pytest.mark.slow
def test_one_of_several_parts_is_optimised_through_the_agent(project):
    project.write(
        "agent.py",
        "def respond(request):\n    number = int(request['messages'][-1]['content'].split()[2])\n"
        "    return ['billing', 'shipping', 'returns'][number % 3 * ('MAGIC' in request['prompts']['router'])]",
    )
    project.write("writer.md", "Write.")
    project.write("better.md", "MAGIC")
    project.configure(
        agent={"python": "agent.py:respond"},
        prompt={"router": "prompt.md", "writer": "writer.md"},
        search={"examples": 0, "prompts": [{"router": "better.md"}]},
        run={"concurrency": 2},
    )
    result = project.optimize().json
    assert (result["verdict"], result["winner"]["prompts"]) == ("confirmed", {"router": "MAGIC", "writer": "Write."})
