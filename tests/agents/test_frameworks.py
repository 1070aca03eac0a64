"""Agents of real frameworks, with no adapter, against a scripted server."""

import json
from contextlib import closing
from importlib.util import find_spec

import pytest

from promptvet.config.settings import AgentSettings, Model
from promptvet.errors import CaseError
from promptvet.evaluation.agents.protocol import read_reply
from promptvet.evaluation.agents.python import PythonTransport
from promptvet_metrics import Case
from promptvet_metrics.records import text_in
from promptvet_metrics.tool_calls import calls_in
from support import PATIENCE_SECONDS, calling, completion, tool_call

pytestmark = pytest.mark.slow

SHARED = '''
import os
from pydantic import BaseModel
URL = os.environ["MODEL_URL"]

class Answer(BaseModel):
    status: str

def lookup(order: str) -> str:
    """Finds an order."""
    return "已发货"
'''
AGENTS = {
    "pydantic_ai": """
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
model = OpenAIChatModel("main", provider=OpenAIProvider(base_url=URL, api_key="none"))
agent = Agent(model, system_prompt="Help.", tools=[lookup])
typed = Agent(model, tools=[lookup], output_type=Answer)
def wrapped(request):
    return agent.run_sync(request["messages"][-1]["content"])
""",
    "agents": """
from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI
set_tracing_disabled(True)
model = OpenAIChatCompletionsModel("main", AsyncOpenAI(base_url=URL, api_key="none"))
agent = Agent("desk", instructions="Help.", model=model, tools=[function_tool(lookup)])
typed = agent.clone(output_type=Answer)
def wrapped(request):
    return Runner.run_sync(agent, request["messages"][-1]["content"])
""",
    "langgraph": """
from typing import TypedDict
from langchain_core.messages import AIMessage, ToolMessage
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
model = ChatOpenAI(model="main", base_url=URL, api_key="none")
def think(state):
    return {"messages": [model.bind_tools([lookup]).invoke([("system", "Help."), *state["messages"]])]}
graph = StateGraph(MessagesState).add_node(think).add_node("tools", ToolNode([lookup]))
graph.add_edge(START, "think").add_conditional_edges("think", tools_condition).add_edge("tools", "think")
agent = graph.compile(checkpointer=InMemorySaver())
def wrapped(request):
    return graph.compile().invoke({"messages": request["messages"]})

class Ticket(TypedDict):
    question: str
    answer: str
def reply(state):
    return {"answer": model.invoke(state["question"]).content}

class Typed(MessagesState):
    structured_response: Answer
def hand_in(state):
    calls = [{"name": "Answer", "args": {"status": "发"}, "id": "out"}]
    said = [AIMessage("", tool_calls=calls), ToolMessage("Done", name="Answer", tool_call_id="out")]
    return {"messages": said, "structured_response": Answer(status="发")}
typed = StateGraph(Typed).add_sequence([("desk", graph.compile()), hand_in]).add_edge(START, "desk").compile()
plain = StateGraph(Ticket).add_node(reply).add_edge(START, "reply").compile()
""",
    "agentscope": """
from agentscope.agent import Agent
from agentscope.credential import OpenAICredential
from agentscope.message import UserMsg
from agentscope.model import OpenAIChatModel
from agentscope.permission import PermissionBehavior, PermissionDecision
from agentscope.tool import FunctionTool, Toolkit
model = OpenAIChatModel(OpenAICredential(api_key="none", base_url=URL), "main", stream=False)
tool = FunctionTool(lookup, permission=PermissionDecision(behavior=PermissionBehavior.ALLOW, message="fine"))
agent = Agent("desk", "Help.", model, Toolkit(tools=[tool]))
async def wrapped(request):
    return await agent.reply(UserMsg("user", request["messages"][-1]["content"]))
""",
}
DSPY = """
import dspy
dspy.configure(lm=dspy.LM("hosted_vllm/main", api_base=URL, api_key="none"), adapter=dspy.JSONAdapter())
thinker = dspy.ChainOfThought("question -> status")
pair = dspy.Predict("question -> status, team")

class Desk(dspy.Module):
    def __init__(self):
        self.react = dspy.ReAct("question -> status", tools=[lookup])
    def forward(self, question):
        return dspy.Prediction(status=self.react(question=question).status)
desk = Desk()
"""
# The parts of AgentScope 2 that promptvet touches, as the library is too heavy to install for the tests.
AGENTSCOPE_STAND_IN = {
    "agentscope/__init__.py": "",
    "agentscope/message.py": """
import uuid
class Msg:
    def __init__(self, *, name, role, content, usage=None):
        self.id, self.name, self.role, self.content, self.usage = uuid.uuid4().hex, name, role, content, usage
    def get_content_blocks(self):
        return self.content
    def get_text_content(self):
        return "".join(block["text"] for block in self.content if block["type"] == "text")
""",
    "agentscope/agent.py": """
from types import SimpleNamespace
from .message import Msg
class Agent:
    def __init__(self, name):
        self.name, self.state, self.model = name, SimpleNamespace(context=[]), SimpleNamespace(model="main")
    async def reply(self, inputs):
        self.state.context += inputs if isinstance(inputs, list) else [inputs]
        heard = " ".join(message.get_text_content() for message in self.state.context if message.role == "user")
        call = {"type": "tool_call", "id": "1", "name": "lookup", "input": '{"order": "A1"}'}
        result = {"type": "tool_result", "id": "1", "name": "lookup", "output": "sent"}
        said, usage = {"type": "text", "text": heard}, {"input_tokens": 20, "output_tokens": 4}
        self.state.context.append(Msg(name=self.name, role="assistant", content=[call, result, said], usage=usage))
        return Msg(name=self.name, role="assistant", content=[said], usage=usage)
""",
}


@pytest.fixture(autouse=True)
def offline(monkeypatch, server, tmp_path):
    monkeypatch.setenv("MODEL_URL", server.url)
    monkeypatch.setenv("DSPY_CACHEDIR", str(tmp_path / "dspy-cache"))
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")


def in_full(reply):
    """A reply with the fields that OpenAI's own client requires."""
    reply = completion(reply) if isinstance(reply, str) else reply
    reply.body |= {"object": "chat.completion", "created": 1}
    reply.body["usage"]["total_tokens"] = 12
    return reply


def looks_up_then(answer):
    def script(request):
        if request["messages"][-1]["role"] == "tool":
            return in_full(answer)
        return in_full(calling(tool_call("lookup", {"order": "A1"}, id=f"call{len(request['messages'])}")))

    return script


@pytest.fixture
def opened(tmp_path):
    def open_agent(code, name, args=None, needs=None):
        if needs and not find_spec(needs):
            pytest.skip(f"{needs} is not installed")
        (tmp_path / "bot.py").write_text(SHARED + code, "utf-8")
        settings = AgentSettings(python=f"bot.py:{name}", args=args)
        return closing(PythonTransport(settings, tmp_path, PATIENCE_SECONDS))

    return open_agent


def ask(transport, *texts, model="openai/main", **request):
    messages = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
    reply = transport.send({"messages": messages, "model": {"name": model}, **request}, Case("c", messages))
    return read_reply(reply, "alias", Model(name=model))


def facts(transcript):
    calls = [(call.name, call.args) for call in calls_in(transcript.messages)]
    results = [message["content"] for message in transcript.messages if message["role"] == "tool"]
    return transcript.output, calls, results, transcript.input_tokens, transcript.output_tokens, transcript.model


def looked_up(output):
    return output, [("lookup", {"order": "A1"})], ["已发货"], 20, 4, "openai/main"


@pytest.mark.parametrize(
    ("framework", "name", "args"),
    [
        *[(framework, "agent", ["{{input}}"]) for framework in AGENTS],
        *[(framework, "wrapped", None) for framework in AGENTS],
        ("pydantic_ai", "agent.run_sync", ["{{input}}"]),
        ("langgraph", "agent.invoke", [{"messages": "{{messages}}"}]),
    ],
)
def test_a_result_gives_the_answer_tools_usage_and_model_of_its_own_case(opened, server, framework, name, args):
    server.script = looks_up_then("On its way.")
    with opened(AGENTS[framework], name, args, needs=framework) as transport:
        assert [facts(ask(transport, text)) for text in ("first", "second")] == [looked_up("On its way.")] * 2
        with pytest.raises(CaseError) as raised:
            ask(transport, "third", model="openai/main-mini")
    assert str(raised.value).kind == "error.other_model"
    assert '"first"' not in json.dumps(server.requests[2:])


@pytest.mark.parametrize("framework", AGENTS)
def test_a_bare_agent_gets_its_system_prompt_and_each_turn_once(opened, server, framework):
    server.script = lambda request: in_full("Fine.")
    with opened(AGENTS[framework], "agent", needs=framework) as transport:
        ask(transport, "one", session="s")
        assert ask(transport, "one", "Fine.", "two", session="s").input_tokens == 10
    sent = [text_in(message) for message in server.requests[-1]["messages"]]
    assert sent[:4] == ["Help.", "one", "Fine.", "two"]


@pytest.mark.parametrize(
    ("framework", "answer"),
    [
        ("pydantic_ai", calling(tool_call("final_result", {"status": "发"}, "out"))),
        ("agents", '{"status": "发"}'),
        ("langgraph", "Done."),
    ],
)
def test_a_structured_answer_is_json_and_no_tool_call(opened, server, framework, answer):
    server.script = looks_up_then(answer)
    with opened(AGENTS[framework], "typed", needs=framework) as transport:
        transcript = ask(transport, "where")
    assert (facts(transcript), transcript.data["status"]) == (looked_up('{"status": "发"}'), "发")


def test_a_graph_without_messages_answers_with_its_state_and_still_has_usage(opened, server):
    server.script = lambda request: in_full("sent")
    with opened(AGENTS["langgraph"], "plain", {"question": "{{input}}"}, needs="langgraph") as transport:
        transcript = ask(transport, "where")
    assert json.loads(transcript.output) == transcript.data == {"question": "where", "answer": "sent"}
    assert (transcript.input_tokens, transcript.model) == (10, "openai/main")


@pytest.mark.parametrize(("name", "output"), [("thinker", "sent"), ("pair", '{"status": "sent", "team": "post"}')])
def test_dspys_output_fields_are_the_answer_and_its_cache_replays_nothing(opened, server, name, output):
    server.script = lambda request: in_full('{"plan": "hm", "status": "sent", "team": "post"}')
    for _ in range(2):
        with opened(DSPY, name, {"question": "{{input}}"}) as transport:
            assert [facts(ask(transport, "where")) for _ in range(2)] == [(output, [], [], 10, 2, "openai/main")] * 2
    assert len(server.requests) == 4


@pytest.mark.parametrize("name", ["desk", "desk.react"])
def test_dspys_react_steps_are_tool_calls_at_any_depth(opened, server, name):
    def script(request):
        tool, args = ("submit", {"status": "sent"}) if len(server.requests) > 1 else ("lookup", {"order": "A1"})
        if request.get("tools"):
            return in_full(calling(tool_call(tool, args, id=tool)))
        return in_full(json.dumps({"next_thought": "hm", "tool_calls": {"tool_calls": [{"name": tool, "args": args}]}}))

    server.script = script
    with opened(DSPY, name, {"question": "{{input}}"}) as transport:
        assert facts(ask(transport, "where")) == looked_up("sent")


def test_an_adapter_may_return_its_reply_as_a_prediction(opened):
    with opened("import dspy\nf = lambda request: dspy.Prediction(output='a', data={'b': 1})", "f") as transport:
        transcript = ask(transport, "where")
    assert (transcript.output, transcript.data) == ("a", {"b": 1})


def test_an_agent_with_memory_keeps_it_for_one_conversation(opened, tmp_path):
    (tmp_path / "agentscope").mkdir()
    for name, code in AGENTSCOPE_STAND_IN.items():
        (tmp_path / name).write_text(code)
    with opened("from agentscope.agent import Agent\nagent = Agent('desk')", "agent", ["{{input}}"]) as transport:
        turns = [("a", {}), ("b", {}), ("c", {"session": "1"}), ("d", {"session": "1"}), ("e", {"session": "2"})]
        heard = [facts(ask(transport, text, **request)) for text, request in turns]
    rest = ([("lookup", {"order": "A1"})], ["sent"], 20, 4, "openai/main")
    assert heard == [(text, *rest) for text in ("a", "b", "c", "c d", "e")]
