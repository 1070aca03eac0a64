"""`init` on source code, config files and skills."""

from pathlib import Path

import pytest
import yaml

import promptvet
from tests.repositories import git
from tests.support import tickets

AGENT = '''\
"""The support desk's agent, which answers every question that a customer has about an order."""
from pydantic_ai import Agent
from app.schema import Triage
from .tools import lookup_order

raise SystemExit("init must not run this")
MODEL = "openai:gpt-5"
BASE_URL = "https://example.com/v1"
PROMPT_FILE = "my prompts/a.md"
NOT_FOUND_ERROR = "We are sorry, but there is no order with that number in our books."
TONE = "Be kind."
billing = Agent(MODEL, name="billing desk", instructions="你是账单客服。")
agent = Agent(MODEL, instructions="Route the ticket.", system_prompt=TONE, tools=[lookup_order], output_type=Triage)

@agent.tool_plain
async def refund(order):
    """Refunds an order."""
'''
TOOLS = '''\
def lookup_order(number):
    """Finds an order."""

def tidy(text):
    """Removes the spaces from both ends of a text, and makes all of its letters small."""
'''
SCHEMA = """\
class Triage(BaseModel):
    urgency: int = Field(description="From 1 to 5")
    team: str = "billing"
"""
ANSWER = 'PROMPT = "Route the ticket for {shop}."\n\ndef answer(text):\n    return PROMPT.format(shop="Acme")\n'


def draft(prompt, folder="tuning", **options):
    return yaml.safe_load(promptvet.init(folder, prompt=prompt, **options).read_bytes())


def test_the_prompts_of_an_agent_and_of_its_own_modules_are_listed_and_written(project):
    git("init", "--quiet")
    for name, text in {"agent": AGENT, "tools": TOOLS, "schema": SCHEMA}.items():
        project.write(f"app/{name}.py", text)
    project.write(".venv/pyvenv.cfg", "")

    ran = project.run("init", "tuning", "--prompt", "app/agent.py")

    written = yaml.safe_load(Path("tuning/experiment.yaml").read_bytes())
    assert written["prompt"] == {
        "tone": "../app/agent.py::TONE",
        "billing_instructions": "../app/agent.py::billing.instructions",
        "agent_instructions": "../app/agent.py::agent.instructions",
        "refund": "../app/agent.py::refund.__doc__",
        "urgency": "../app/schema.py::Triage.urgency",
        "lookup_order": "../app/tools.py::lookup_order.__doc__",
    }
    assert written["agent"] == {
        "python": "../app/agent.py:agent.run_sync",
        "args": ["{{input}}"],
        "interpreter": "../.venv/bin/python",
    }
    assert {"proposer", "judge"} <= written.keys() and not {"model", "export", "template"} & written.keys()
    assert all(text in ran.out for text in [*written["prompt"].values(), "你是账单客服。", "Finds an order."])


@pytest.mark.parametrize(
    ("code", "name", "args"),
    [
        ("from agents import Agent\na = Agent()\ntriage = Agent(handoffs=[a])", "triage", ["{{input}}"]),
        ("import agentscope\nbot = ReActAgent(sys_prompt=PROMPT)", "bot", ["{{input}}"]),
        (
            "import langgraph, re\ndef build():\n  return g.compile()\ngraph = build()\nR = re.compile('a')",
            "graph.invoke",
            [{"messages": "{{messages}}"}],
        ),
        (
            "import dspy\nclass S(dspy.Signature):\n  context = InputField()\n  q: str = InputField()\np = Predict(S)",
            "p",
            {"context": "{{context}}", "q": "{{input}}"},
        ),
        ("import dspy\nclass M(dspy.Module):\n  def forward(self, bug): ...\nm = M()", "m", {"bug": "{{input}}"}),
        (
            "import pydantic_ai\nagent = Agent(deps_type=Db)\nasync def go(text): await agent.run(text, deps=Db())",
            "go",
            ["{{input}}"],
        ),
        ("def classify(text, model='a'): tidy(text)\ndef tidy(text): ...", "classify", ["{{input}}"]),
        ("def chat(messages): ...", "chat", ["{{messages}}"]),
        ("def respond(request): request['messages']", "respond", None),
    ],
)
def test_the_way_to_call_the_agent_is_guessed(project, code, name, args):
    project.write("agent.py", f"PROMPT = 'Route the ticket.'\n{code}\n")

    agent = draft("agent.py")["agent"]

    assert (agent["python"], agent.get("args")) == (f"../agent.py:{name}", args)


def test_a_text_is_found_by_its_words_or_its_use_whatever_its_name(project):
    project.write("src/shop/texts.py", "A = '你是客服。'\nB = 'Be brief.'\nC = 'Not found.'\n")
    project.write("src/shop/agent.py", "from shop import texts\ndef answer(text): send({'content': texts.B})\n")

    assert list(draft("src/shop/agent.py")["prompt"]) == ["a", "b"]


@pytest.mark.parametrize("prompt", ["agent.py", "agent.py::PROMPT"])
def test_a_draft_for_code_runs_as_it_is(project, prompt):
    project.write("agent.py", ANSWER)
    project.write("cases.jsonl", tickets(range(40)))

    written = draft(prompt, cases="cases.jsonl", model="openai/main", base_url=project.server.url)

    assert written["template"] == "format"
    assert project.run("validate", "tuning/experiment.yaml").code == 0


def test_a_config_files_prompts_are_run_by_the_code_that_reads_it(project):
    project.write("config/bot.yaml", {"bot": {"model": "gpt-5", "system": "Route the ticket.", "title": "Help desk"}})
    project.write("app/bot.py", "CONFIG = load('config/bot.yaml')\ndef answer(text): ...\n")

    written = draft("config/bot.yaml")

    assert written["prompt"] == {"system": "../config/bot.yaml::bot.system"}
    assert written["agent"]["python"] == "../app/bot.py:answer"


@pytest.mark.parametrize("prompt", ["bot.json", "bot.json::bot.system"])
def test_one_text_with_no_agent_is_tested_alone(project, prompt):
    project.write("bot.json", {"bot": {"system": "Route the ticket."}})

    written = draft(prompt, cases="train.jsonl", model="openai/main", base_url=project.server.url)

    assert written["prompt"] == "../bot.json::bot.system" and "export" not in written
    assert project.run("validate", "tuning/experiment.yaml").code == 0


def test_several_texts_with_no_agent_are_not_valid_until_one_is_named(project):
    project.write("prompts.py", "A_PROMPT = 'Route it.'\nB_PROMPT = 'Answer it.'\n")

    ran = project.run("init", "tuning", "--prompt", "prompts.py", "--cases", "train.jsonl")

    assert "agent.python" in ran.out
    assert project.run("validate", "tuning/experiment.yaml").code == 2


@pytest.mark.parametrize(
    ("name", "text", "prompt"),
    [
        ("a.py", "MODEL = 'gpt-5'\n", "a.py"),
        ("a.py", "PROMPT = load()\n", "a.py::PROMPT"),
        ("a.py", "def f(:\n", "a.py"),
        ("a.ts", "const PROMPT = 'Route it.'\n", "a.ts"),
        ("app/a.md", "Route it.", "app"),
    ],
)
def test_nothing_is_written_where_there_is_no_prompt(project, name, text, prompt):
    project.write(name, text)

    assert project.run("init", "tuning", "--prompt", prompt).code == 2
    assert not Path("tuning").exists()


@pytest.mark.parametrize(
    ("prompt", "name", "parts", "install"),
    [
        ("skills/money/", "refunds", {"skill": "../skills/money/"}, ".agent/skills/refunds"),
        ("skills/money/SKILL.md", "refunds", {"skill": "../skills/money/"}, ".agent/skills/refunds"),
        (".claude/skills/tone", "tone", {"skill": "../.claude/skills/tone/"}, ".claude/skills/tone"),
        ("shop/AGENTS.md", "shop", {"rules": "../shop/AGENTS.md"}, "AGENTS.md"),
    ],
)
def test_a_skill_gets_a_workspace_and_its_own_name(project, prompt, name, parts, install):
    project.write("skills/money/SKILL.md", "---\nname: refunds\ndescription: Refunds.\n---\nRound down.\n")
    project.write(".claude/skills/tone/SKILL.md", "Be kind.\n")
    project.write("shop/AGENTS.md", "Run the tests.\n")
    project.write("tuning/repo/a.py", "")
    project.write("tuning/hidden/test_a.py", "")
    project.write("tasks.jsonl", [row | {"repo": "repo", "tests": "hidden"} for row in tickets(range(40))])

    written = draft(prompt, cases="tasks.jsonl", model="openai/main", base_url=project.server.url)

    assert (written["name"], written["prompt"]) == (name, parts)
    assert list(written["agent"]["install"].values()) == [install]
    written["agent"]["command"][0] = written["metrics"]["tests"]["value"][0] = "echo"
    project.write("tuning/experiment.yaml", written)
    assert project.run("validate", "tuning/experiment.yaml").code == 0


def test_an_experiment_inside_a_skills_folder_is_no_part_of_the_skill(project):
    project.write("refunds/SKILL.md", "Round down.\n")

    assert draft("refunds/SKILL.md", folder="refunds")["prompt"] == {"skill": "SKILL.md"}
