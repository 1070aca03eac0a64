"""Writes the files beside it with the real SDKs and instrumentors, against a scripted server on loopback.

In a virtual environment of its own: `pip install -r requirements.txt`, then `python record.py [NAME...]`.
The two `vercel` files need Node: copy package.json to the current folder, and run `npm install` there.
Most files hold one exchange: the user asks, the model calls `refund`, and then answers. Ids and times differ each time.
"""

import base64
import json
import os
import subprocess
import sys
import tempfile
import threading
from http.server import HTTPServer
from pathlib import Path

from scripted_server import QUESTION, RESULT, SYSTEM, Server

HERE = Path(__file__).resolve().parent
SCHEMA = {"type": "object", "properties": {"order": {"type": "string"}}}
OPENING = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "DO_NOT_TRACK": "true",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}


# The programs that are traced.


def refund(order: str) -> str:
    """Refunds an order."""
    return RESULT


def openai_loop():
    import openai

    client, tools = openai.OpenAI(), [{"type": "function", "function": {"name": "refund", "parameters": SCHEMA}}]
    call = client.chat.completions.create(model="m", messages=OPENING, tools=tools).choices[0].message
    history = [*OPENING, call.model_dump(exclude_none=True), {"role": "tool", "tool_call_id": "c1", "content": RESULT}]
    return client.chat.completions.create(model="m", messages=history, tools=tools).choices[0].message.content


def two_choices():
    import openai

    openai.OpenAI().chat.completions.create(model="m", messages=OPENING, n=2)


def responses_loop():
    import openai

    client, tools = openai.OpenAI(), [{"type": "function", "name": "refund", "parameters": SCHEMA}]
    items = [each.model_dump() for each in client.responses.create(model="m", input=QUESTION, tools=tools).output]
    history = [*OPENING, *items, {"type": "function_call_output", "call_id": "c1", "output": RESULT}]
    return history + [
        each.model_dump() for each in client.responses.create(model="m", input=history, tools=tools).output
    ]


def anthropic_loop():
    import anthropic

    def ask():
        tools = [{"name": "refund", "input_schema": SCHEMA}]
        reply = anthropic.Anthropic().messages.create(
            model="m", max_tokens=9, system=SYSTEM, messages=list(history), tools=tools
        )
        history.append({"role": "assistant", "content": [each.model_dump(exclude_none=True) for each in reply.content]})

    history = OPENING[1:]
    ask()
    history.append({"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": RESULT}]})
    ask()
    return history


def gemini_loop():
    from google import genai

    client = genai.Client(api_key="none", http_options={"base_url": os.environ["ANTHROPIC_BASE_URL"]})
    chat = client.chats.create(model="m", config={"tools": [refund], "system_instruction": SYSTEM})
    chat.send_message(QUESTION)
    return [each.model_dump(mode="json") for each in chat.get_history()]


def langgraph_agent(responses=False, **config):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    agent = create_agent(ChatOpenAI(model="m", use_responses_api=responses), [refund], system_prompt=SYSTEM)
    return agent.invoke({"messages": [("user", QUESTION)]}, config)["messages"]


def langgraph_two_turns():
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.memory import InMemorySaver

    agent = create_agent(ChatOpenAI(model="m"), [refund], checkpointer=InMemorySaver())
    for said in (QUESTION, "真的吗？"):
        agent.invoke({"messages": [{"role": "user", "content": said}]}, {"configurable": {"thread_id": "1"}})


def langgraph_own_state():
    from typing import TypedDict

    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, StateGraph

    class State(TypedDict):
        question: str
        route: str
        answer: str

    graph = StateGraph(State)
    graph.add_node(
        "reply", lambda state: {"route": "refunds", "answer": ChatOpenAI(model="m").invoke(state["question"]).content}
    )
    graph.add_edge(START, "reply").compile().invoke({"question": QUESTION})


def langchain_chain():
    from langchain_core.prompts import ChatPromptTemplate
    from langchain_openai import ChatOpenAI

    prompt = ChatPromptTemplate([("system", SYSTEM), ("human", "{question}")])
    (prompt | ChatOpenAI(model="m")).invoke({"question": QUESTION})


def langchain_model():
    from langchain_openai import ChatOpenAI

    ChatOpenAI(model="m", n=2).invoke(OPENING)


def pydantic_agent():
    from pydantic_ai import Agent

    return json.loads(
        Agent("openai-chat:m", system_prompt=SYSTEM, tools=[refund]).run_sync(QUESTION).all_messages_json()
    )


# What records them.


def conversations():
    from langchain_core.load import dumpd
    from langchain_core.messages import messages_to_dict

    from agents import Agent, Runner, function_tool

    messages = langgraph_agent()
    shapes = {
        "responses": responses_loop(),
        "openai-agents": Runner.run_sync(
            Agent("a", model="m", tools=[function_tool(refund)]), QUESTION
        ).to_input_list(),
        "anthropic": anthropic_loop(),
        "gemini": gemini_loop(),
        "langchain": [each.model_dump() for each in messages],
        "langchain-dict": messages_to_dict(messages),
        "langchain-dumpd": dumpd(messages),
        "langchain-responses": [each.model_dump() for each in langgraph_agent(responses=True)],
        "pydantic-ai": pydantic_agent(),
    }
    return [{"shape": name, "messages": each} for name, each in shapes.items()]


def with_mlflow(flavour, program):
    import mlflow

    mlflow.set_tracking_uri("sqlite:///traces.db")
    experiment = mlflow.set_experiment("agent").experiment_id
    getattr(mlflow, flavour).autolog()
    program()
    mlflow.flush_trace_async_logging()
    traces = [json.loads(each.to_json()) for each in mlflow.search_traces(locations=[experiment], return_type="list")]
    for trace in traces:
        # These name the machine and its user.
        del trace["info"]["trace_metadata"], trace["info"]["tags"]["mlflow.artifactLocation"]
        # A framework's own settings are most of the size.
        for span in trace["data"]["spans"]:
            span["attributes"] = {
                key: each for key, each in span["attributes"].items() if key.startswith("mlflow.span")
            }
    return traces


def mlflow_wrapper():
    import mlflow

    mlflow.trace(lambda question: openai_loop(), name="respond")(QUESTION)


def with_otel(instrument, program, **variables):
    """As the collector's file exporter writes OTLP: one line for the spans, and one for the log records."""
    os.environ.update(variables)
    from google.protobuf.json_format import MessageToDict
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.common.log_encoder import encode_logs
    from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
    from opentelemetry.logs import set_logger_provider
    from opentelemetry.sdk.logs import LoggerProvider
    from opentelemetry.sdk.logs.export import InMemoryLogRecordExporter, SimpleLogRecordProcessor
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    resource, spans, logs = Resource({"service.name": "shop"}), InMemorySpanExporter(), InMemoryLogRecordExporter()
    trace.set_tracer_provider(tracers := TracerProvider(resource=resource))
    set_logger_provider(loggers := LoggerProvider(resource=resource))
    tracers.add_span_processor(SimpleSpanProcessor(spans))
    loggers.add_log_record_processor(SimpleLogRecordProcessor(logs))
    instrument()
    with trace.get_tracer("shop").start_as_current_span("POST /chat"):
        program()
    exports = encode_spans(spans.get_finished_spans()), encode_logs(logs.get_finished_logs())
    return [with_hex_ids(found) for each in exports if (found := MessageToDict(each, use_integers_for_enums=True))]


def with_hex_ids(value):
    if isinstance(value, list):
        return [with_hex_ids(each) for each in value]
    if not isinstance(value, dict):
        return value
    ids = ("traceId", "spanId", "parentSpanId")
    return {key: base64.b64decode(each).hex() if key in ids else with_hex_ids(each) for key, each in value.items()}


def instrumentor(module, name):
    return lambda: getattr(__import__(module, fromlist=[name]), name)().instrument()


def langfuse():
    from langfuse import Langfuse

    Langfuse(public_key="public", secret_key="none", base_url=os.environ["ANTHROPIC_BASE_URL"])
    import langfuse.openai  # noqa: F401


def langfuse_callbacks():
    from langfuse import Langfuse
    from langfuse.langchain import CallbackHandler

    Langfuse(public_key="public", secret_key="none", base_url=os.environ["ANTHROPIC_BASE_URL"])
    langgraph_agent(callbacks=[CallbackHandler()])


def pydantic_spans():
    from pydantic_ai import Agent

    Agent.instrument_all()


def vercel(what):
    script = (HERE / "record.mjs").read_text("utf-8")
    command = ["node", "--input-type=module", "--eval", script, what]
    return json.loads(subprocess.check_output(command, cwd=os.environ["NODE_FOLDER"]))


OTEL = instrumentor("opentelemetry.instrumentation.openai_v2", "OpenAIInstrumentor")
OPENLLMETRY = instrumentor("opentelemetry.instrumentation.openai", "OpenAIInstrumentor")
OPENINFERENCE = instrumentor("openinference.instrumentation.openai", "OpenAIInstrumentor")
OPENINFERENCE_ANTHROPIC = instrumentor("openinference.instrumentation.anthropic", "AnthropicInstrumentor")
OPENINFERENCE_LANGCHAIN = instrumentor("openinference.instrumentation.langchain", "LangChainInstrumentor")
CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
LATEST = {"OTEL_SEMCONV_STABILITY_OPT_IN": "gen_ai_latest_experimental"}
FILES = {
    "conversations": conversations,
    "conversations-vercel": lambda: vercel("messages"),
    "mlflow-langgraph": lambda: with_mlflow("langchain", langgraph_agent),
    "mlflow-langgraph-two-turns": lambda: with_mlflow("langchain", langgraph_two_turns)[:1],
    "mlflow-langgraph-own-state": lambda: with_mlflow("langchain", langgraph_own_state),
    "mlflow-langchain-chain": lambda: with_mlflow("langchain", langchain_chain),
    "mlflow-langchain-two-choices": lambda: with_mlflow("langchain", langchain_model),
    "mlflow-openai": lambda: with_mlflow("openai", openai_loop),
    "mlflow-openai-in-a-function": lambda: with_mlflow("openai", mlflow_wrapper),
    "mlflow-responses": lambda: with_mlflow("openai", responses_loop),
    "mlflow-anthropic": lambda: with_mlflow("anthropic", anthropic_loop),
    "mlflow-gemini": lambda: with_mlflow("gemini", gemini_loop),
    "mlflow-pydantic-ai": lambda: with_mlflow("pydantic_ai", pydantic_agent),
    "otlp-logs": lambda: with_otel(OTEL, openai_loop, **{CAPTURE: "true"}),
    "otlp-logs-no-content": lambda: with_otel(OTEL, openai_loop),
    "otlp-logs-two-choices": lambda: with_otel(OTEL, two_choices, **{CAPTURE: "true"}),
    "otlp-latest-logs": lambda: with_otel(OTEL, openai_loop, **{CAPTURE: "event_only"}, **LATEST),
    "otlp-latest-two-choices": lambda: with_otel(OTEL, two_choices, **{CAPTURE: "span_only"}, **LATEST),
    "otlp-openllmetry": lambda: with_otel(OPENLLMETRY, openai_loop),
    "otlp-openinference": lambda: with_otel(OPENINFERENCE, openai_loop),
    "otlp-openinference-two-choices": lambda: with_otel(OPENINFERENCE, two_choices),
    "otlp-openinference-responses": lambda: with_otel(OPENINFERENCE, responses_loop),
    "otlp-openinference-anthropic": lambda: with_otel(OPENINFERENCE_ANTHROPIC, anthropic_loop),
    "otlp-openinference-langgraph": lambda: with_otel(OPENINFERENCE_LANGCHAIN, langgraph_agent),
    "otlp-langfuse": lambda: with_otel(langfuse, openai_loop),
    "otlp-langfuse-two-choices": lambda: with_otel(langfuse, two_choices),
    "otlp-langfuse-responses": lambda: with_otel(langfuse, responses_loop),
    "otlp-langfuse-langgraph": lambda: with_otel(lambda: None, langfuse_callbacks),
    "otlp-pydantic-ai": lambda: with_otel(pydantic_spans, pydantic_agent),
    "otlp-vercel": lambda: vercel("spans"),
}


def record(names):
    """Each in a process of its own, as instrumentors patch the libraries for good."""
    server = HTTPServer(("127.0.0.1", 0), Server)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    keys = {
        "OPENAI_API_KEY": "none",
        "ANTHROPIC_API_KEY": "none",
        "OPENAI_BASE_URL": f"{url}/v1",
        "ANTHROPIC_BASE_URL": url,
    }
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            variables = QUIET | keys | {"PATH": os.environ["PATH"], "HOME": folder, "NODE_FOLDER": str(Path.cwd())}
            subprocess.run([sys.executable, HERE / "record.py", "--one", name], cwd=folder, env=variables, check=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        lines = [json.dumps(each, ensure_ascii=False, separators=(",", ":")) + "\n" for each in FILES[sys.argv[2]]()]
        (HERE / f"{sys.argv[2]}.jsonl").write_text("".join(lines).replace("127.0.0.1", "model.example"), "utf-8")
    else:
        record(sys.argv[1:] or FILES)
