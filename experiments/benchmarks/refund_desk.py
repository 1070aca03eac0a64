"""Plays the first cases of the refund-zh example, with a frontier model as customer and as agent, and prints them.

A `command` model cannot call tools, so the agent's requests go through a server that spells the tools out.
"""

import argparse
import json
import threading
from pathlib import Path
from tempfile import mkdtemp

import yaml
from ask_by_file import Exchange
from common import HERE, read_jsonl, write_jsonl
from contest import RUNNING, THIS_CHECKOUT, run_promptvet
from flask import Flask, request
from model_server import RECORDED
from werkzeug.serving import make_server

import promptvet
from promptvet.models.command import as_plain_text

HOW_TO_CALL = """\
You write the assistant's next turn in the conversation below. It has these tools:
{tools}
To call one, reply only with {{"name": "…", "arguments": {{…}}}}. Otherwise reply with the assistant's message alone.

"""


def agent_server(exchange: Exchange) -> Flask:
    app = Flask(__name__)

    @app.post("/chat/completions")
    def complete() -> dict:
        messages, tools = request.json["messages"], json.dumps(request.json["tools"], ensure_ascii=False)
        text = exchange.ask(HOW_TO_CALL.format(tools=tools) + as_plain_text(messages))
        message = {"role": "assistant", "content": text}
        if text.startswith("{"):
            call = json.loads(text)
            function = {"name": call["name"], "arguments": json.dumps(call["arguments"])}
            calls = [{"id": f"call{len(messages)}", "type": "function", "function": function}]
            message |= {"content": None, "tool_calls": calls}
        return {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}

    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=3)
    parser.add_argument("--replay", action="store_true", help="ask no model: a missing reply is an error")
    parser.add_argument("--work", type=Path, default=HERE / "work", help="for requests and runs")
    parser.add_argument("--recorded", type=Path, default=RECORDED, help="the folder of recorded replies")
    options = parser.parse_args()
    (runs := options.work.resolve() / "runs").mkdir(parents=True, exist_ok=True)
    path = promptvet.init(Path(mkdtemp(prefix="refund-zh-", dir=runs)) / "desk", example="refund-zh")
    places = options.work.resolve() / "requests", options.recorded.resolve() / "proposer", path.parent / "asked"
    agent, user = (Exchange(f"refund-{each}", "eval", *places, options.replay) for each in ("agent", "user"))
    server = make_server("127.0.0.1", 0, agent_server(agent), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()

    settings = yaml.safe_load(path.read_bytes()) | RUNNING
    settings["models"] = {
        "main": {"name": "frontier", "base_url": f"http://127.0.0.1:{server.port}"},
        "customer": {"command": user.command()},
    }
    settings["simulated_user"]["model"], settings["cases"]["holdout"] = "customer", 0
    path.write_text(yaml.safe_dump(settings), encoding="utf-8")
    write_jsonl(cases := path.parent / "cases.jsonl", read_jsonl(cases)[: options.cases])
    for case in run_promptvet(THIS_CHECKOUT, path.parent, "eval")["cases"]:
        print(f"# {case['id']}: {case['error'] or case['score']}\n\n{as_plain_text(case['messages'])}")


if __name__ == "__main__":
    main()
