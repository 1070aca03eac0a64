"""Plays the first cases of the refund-zh example, with a frontier model as customer and as agent, and prints them.

A `command` model cannot call tools, so the agent's requests go through a server that spells the tools out.
"""

import json
from functools import partial

import yaml

import promptvet
from experiments.benchmarks.harness.commands import PATIENT_RUN, promptvet_without_mlflow, run_command
from experiments.benchmarks.harness.files import add_recording_options, new_run_folder, read_jsonl, write_jsonl
from experiments.benchmarks.harness.frontier import FrontierModel
from experiments.benchmarks.harness.servers import JsonServer, completion
from promptvet.models.command import as_plain_text

EXAMPLE = "refund-zh"
HOW_TO_CALL = """\
You write the assistant's next turn in the conversation below. It has these tools:
{tools}
To call one, reply only with {{"name": "…", "arguments": {{…}}}}. Otherwise reply with the assistant's message alone.

"""


def add_arguments(parser):
    """Adds the benchmark's options."""
    parser.add_argument("--cases", type=int, default=3)
    add_recording_options(parser)


def run(options):
    """Prints each conversation under its score. Raises BenchmarkError if any request went unanswered."""
    path = promptvet.init(new_run_folder(options.work, EXAMPLE) / "desk", example=EXAMPLE)
    folder = path.parent
    write_jsonl(folder / "cases.jsonl", read_jsonl(folder / "cases.jsonl")[: options.cases])
    frontier = FrontierModel.from_options(options, EXAMPLE, "eval", folder / "asked")
    with JsonServer(partial(_answer_as_agent, frontier)) as server:
        settings = yaml.safe_load(path.read_bytes())
        settings["models"] = {
            "main": {"name": "frontier", "base_url": server.url},
            "customer": {"command": frontier.command()},
        }
        settings["simulated_user"]["model"] = "customer"
        settings["cases"]["holdout"] = 0
        settings["run"] = PATIENT_RUN
        path.write_text(yaml.safe_dump(settings), encoding="utf-8")
        result = run_command(folder, "eval", program=promptvet_without_mlflow()).result
    frontier.check_answered()
    for case in result["cases"]:
        print(f"# {case['id']}: {case['error'] or case['score']}\n\n{as_plain_text(case['messages'])}")


def _answer_as_agent(frontier, request):
    messages = request["messages"]
    tools = json.dumps(request["tools"], ensure_ascii=False)
    text = frontier.ask(HOW_TO_CALL.format(tools=tools) + as_plain_text(messages))
    if not text.startswith("{"):
        return completion({"content": text})
    call = json.loads(text)
    function = {"name": call["name"], "arguments": json.dumps(call["arguments"])}
    tool_call = {"id": f"call{len(messages)}", "type": "function", "function": function}
    return completion({"content": None, "tool_calls": [tool_call]})
