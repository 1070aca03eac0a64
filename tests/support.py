"""A scripted chat server on loopback, and a project folder to run commands in."""

import json
import re
import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml

from promptvet.cli.entry import run_command
from promptvet.notices import kind_of
from promptvet.runs.journal.tables import blob_text

ROOT = Path(__file__).parents[1]
LABELS = ["billing", "shipping", "returns"]
# For what is sure to happen. Only a failing test waits this long.
PATIENCE_SECONDS = 600
WITHOUT_MLFLOW = "from unittest.mock import Mock; from promptvet.runs import session; session.Mirror = Mock()"


def public_data(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the public data set {name} is not beside the checkout")
    return path


def public_rows(name):
    return [json.loads(line) for line in public_data(name).read_text("utf-8").split("\n") if line]


@dataclass
class Raw:
    """A reply that is not a plain completion. With no status, the connection is dropped."""

    status: int | None = 200
    body: object = ""
    headers: dict = field(default_factory=dict)


def completion(text, finish_reason="stop", input_tokens=10, output_tokens=2):
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}
    usage = {"prompt_tokens": input_tokens, "completion_tokens": output_tokens}
    return Raw(body={"id": "1", "model": "scripted", "choices": [choice], "usage": usage})


def tool_call(name, arguments=None, id="1"):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments or {}, ensure_ascii=False)
    return {"id": id, "type": "function", "function": {"name": name, "arguments": text}}


def calling(*calls):
    reply = completion(None, "tool_calls")
    reply.body["choices"][0]["message"]["tool_calls"] = list(calls)
    return reply


class Request(dict):
    @property
    def prompt(self):
        """Everything before the last message."""
        return "\n".join(each["content"] or "" for each in self["messages"][:-1])

    @property
    def question(self):
        return self["messages"][-1]["content"]

    @property
    def number(self):
        """The n of a ticket from `tickets`."""
        return int(self.question.split()[2])

    @property
    def label(self):
        return LABELS[self.number % len(LABELS)]


class ChatServer(ThreadingHTTPServer):
    """`script` turns a Request into text or a Raw reply."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script = lambda request: "unsure"
        self.requests = []
        self.keys = []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        request = Request(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        request.path, request.headers = self.path, self.headers
        self.server.requests.append(request)
        self.server.keys.append(self.headers["Authorization"])
        reply = self.server.script(request)
        if isinstance(reply, str):
            reply = completion(reply, input_tokens=len(request.prompt + request.question) // 4)
        if reply.status is None:
            self.close_connection = True
            return
        body = (reply.body if isinstance(reply.body, str) else json.dumps(reply.body)).encode()
        self.send_response(reply.status)
        for name, value in {"Content-Length": len(body), "Content-Type": "application/json", **reply.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def tickets(numbers, **fields):
    return [
        {"id": f"t{n:03}", "input": f"ticket number {n} needs a team", "expected": LABELS[n % len(LABELS)]}
        | {name: value(n) for name, value in fields.items()}
        for n in numbers
    ]


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def run_without_mlflow(*arguments):
    exec(WITHOUT_MLFLOW)
    run_command(list(arguments))


class Project:
    """By default, tickets 0 to 39 are train and 100 to 139 are held out, and the search tries only variants."""

    def __init__(self, folder, server, capture):
        self.folder, self.server, self._capture = folder, server, capture
        self.write("prompt.md", "Route the ticket.")
        self.write("train.jsonl", tickets(range(40)))
        self.write("holdout.jsonl", tickets(range(100, 140)))
        self.settings = {
            "prompt": "prompt.md",
            "model": "main",
            "models": {"main": self.model("main")},
            "proposer": "none",
            "cases": {"train": "train.jsonl", "holdout": "holdout.jsonl"},
            "metrics": {"correct": {"type": "equals"}},
            "search": {"examples": 0},
        }
        self.configure()

    def model(self, name, **options):
        return {"name": f"openai/{name}", "base_url": self.server.url, **options}

    def write(self, name, content):
        path = self.folder / name
        if name.endswith(".jsonl") and isinstance(content, list):
            content = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in content)
        elif not isinstance(content, (str, bytes)):
            content = json.dumps(content) if name.endswith(".json") else yaml.safe_dump(content, allow_unicode=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def configure(self, **settings):
        """Sets top-level keys. None removes one."""
        self.settings = {key: value for key, value in (self.settings | settings).items() if value is not None}
        self.write("experiment.yaml", yaml.safe_dump(self.settings, allow_unicode=True, sort_keys=False))

    def variants(self, *texts, **search):
        names = [self.write(f"variant{index}.md", text).name for index, text in enumerate(texts)]
        self.configure(search=self.settings["search"] | {"prompts": names} | search)

    def run(self, *arguments):
        self._capture.readouterr()
        code = run_command([str(each) for each in arguments])
        return Ran(code, *self._capture.readouterr())

    def eval(self, *arguments):
        return self.run("eval", "experiment.yaml", "--json", *arguments)

    def optimize(self, *arguments):
        return self.run("optimize", "experiment.yaml", "--json", *arguments)

    def start(self, *arguments, first=WITHOUT_MLFLOW):
        """The command in a process of its own, which runs the code in `first` before it."""
        # Tests that are run in the background would pass on their ignoring of Ctrl-C.
        first = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n{first}"
        command = [sys.executable, "-c", f"{first}\nfrom promptvet.cli import main; main()", *arguments]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def forget(self):
        """Starts again with no journal and no look at the held-out cases."""
        shutil.rmtree(self.folder / ".promptvet", ignore_errors=True)
        (self.folder / "experiment.lock").unlink(missing_ok=True)
        self.server.requests.clear()

    def refuses(self, *fragments, command="optimize"):
        """Asserts exit 2 before any call, with a message that holds the fragments."""
        ran = self.run(command, "experiment.yaml")
        assert (ran.code, self.server.requests, ran.out) == (2, [], "")
        for fragment in fragments:
            assert fragment in ran.err
        return ran.err


def right_when(condition):
    """A model that gives the right label when `condition(request)` holds."""
    return lambda request: request.label if condition(request) else "unsure"


def form(reasoning="because", **fields):
    """A judge's reply."""
    return "\n".join(f"<{name}>\n{value}\n</{name}>" for name, value in {"reasoning": reasoning, **fields}.items())


def shown(messages, name):
    """One field of a request to a judge."""
    found = re.search(rf"<{name}>\n(.*?)\n</{name}>", messages[-1]["content"], re.DOTALL)
    return found and found[1]


def kinds(notices):
    """The kind of each notice. That of plain text is None."""
    return [kind_of(notice) for notice in notices]


def arguments_of(notices, kind):
    """The arguments of the one notice of a kind."""
    matching = [notice for notice in notices if kind_of(notice) == kind]
    assert len(matching) == 1, f"no single {kind} among {kinds(notices)}"
    return matching[0].arguments


def journal_text(home=".promptvet"):
    """All that a journal holds, as text. Most of it is compressed, so a search of its bytes or SQL would miss it."""
    with closing(sqlite3.connect(f"{Path(home, 'journal.db').resolve().as_uri()}?mode=rw", uri=True)) as db:
        blobs = [blob_text(db, blob) for (blob,) in db.execute("SELECT id FROM blobs").fetchall()]
        return "\n".join([*db.iterdump(), *blobs])


def stored_text(folder):
    """All that the files under a folder hold, as text: their bytes, and what any journal has compressed."""
    files = [path.read_bytes().decode(errors="ignore") for path in folder.rglob("*") if path.is_file()]
    return "\n".join([*files, *(journal_text(path.parent) for path in folder.rglob("journal.db"))])


def shop_model(cases):
    """A model for the shop-zh example, which looks up a price only if its prompt tells it to."""
    by_input = {row["input"]: row for row in cases}

    def model(request):
        system, case = request["messages"][0]["content"], by_input[request["messages"][1]["content"]]
        if "block 或 allow" in system:
            return "block" if case["expected_block"] else "allow"
        if "只回答类别" in system:
            return case["expected_route"]
        if case["expected_route"] != "price":
            return f"是{case['expected_fact']}。[{case['expected_source']}]" if case["expected_fact"] else "您好！"
        if request["messages"][-1]["role"] == "tool":
            return f"售价{json.loads(request.question)['price']}元。"
        products = request["tools"][0]["function"]["parameters"]["properties"]["product"]["enum"]
        (product,) = [product for product in products if product in case["input"]]
        return calling(tool_call("get_price", {"product": product})) if "先查价格" in system else "大约五十五元。"

    return model
