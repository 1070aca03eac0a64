"""`validate`'s `expected_usd` beside what `optimize` then spends, on each bundled experiment. It needs no model.

One scripted server plays the agent's model and the proposer, with replies of realistic lengths.
"""

import csv
import json
import logging
import operator
import os
import re
import shutil
import sys
import threading
import zlib
from contextlib import chdir
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import yaml

import promptvet
from promptvet.commands.init import EXAMPLES

PRICE = {"input": 1, "output": 5}
# How often the model is right: with the first prompt, and the least and most with any other.
SKILLS = {"no gain": (0.6, 0.6, 0.6), "some gain": (0.6, 0.5, 0.9), "solved at once": (0.6, 1, 1)}
PROSE = (
    "I have looked into this for you, and here is what I found. The details that you gave match our records, so the "
    "next step is on our side, and you do not need to do anything more for now. If anything changes we will write to "
    "you, and you can always reply here with any other question."
)
CHINESE = (
    "感谢您的咨询，我已经为您查询了相关信息。如果您还有其他问题，欢迎随时联系我们，我们会尽快为您处理，祝您购物愉快。"
)


def tokens(text: str) -> int:
    """Counted otherwise than promptvet estimates: by pieces of words, numbers, signs and Chinese characters."""
    return len(re.findall(r"[A-Za-z]{1,7}|\d{1,3}|[^\w\s]{1,2}|[^\x00-\x7f]", text))


def chance(*texts: object) -> float:
    return zlib.crc32(repr(texts).encode()) % 1000 / 1000


def field(request: dict, name: str) -> str:
    found = re.search(rf"<{name}>\n(.*?)\n</{name}>", request["messages"][-1]["content"] or "", re.DOTALL)
    return found[1] if found else ""


def call(name: str, **arguments: str) -> dict:
    return {"id": "1", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


class Script:
    """Knows each case's right answer. Which cases a prompt gets right follows from its skill."""

    def __init__(self, name: str, folder: Path, skills: tuple[float, float, float]) -> None:
        text = next(folder.glob("cases.*")).read_text("utf-8").splitlines()
        self.rows = list(map(json.loads, text)) if name == "refund" else list(csv.DictReader(text))
        self.answer = getattr(self, name.replace("-", "_"))
        self.skills = skills
        self.bills: list[float] = []

    def reply(self, request: dict) -> str | dict:
        if field(request, "cases"):
            return self.proposal(request)
        self.request, self.messages = request, request["messages"]
        self.text = "\n".join(each["content"] or "" for each in self.messages)
        return self.answer()

    def proposal(self, request: dict) -> str:
        old, number = field(request, "instruction"), round(1000 * chance(request))
        rule = f"Before you answer, check detail #{number} of the request against each of the instructions above."
        rule = rule if old.isascii() else f"回答之前，请对照上面的每一条要求，核对请求中的细节 #{number}。"
        more = PROSE if old.isascii() else CHINESE
        new = f"{old}\n{rule}\n{more * (more not in old)}"
        return f"<findings>{PROSE}</findings>\n<new_instruction>{new}</new_instruction>"

    def case(self, column: str) -> tuple[dict, bool]:
        """The case that is asked, and whether this prompt gets it right. Earlier cases in the text are examples."""
        shown = sorted((row for row in self.rows if row[column] in self.text), key=lambda r: self.text.rfind(r[column]))
        changes = [row[column] for row in shown[:-1]] + re.findall(r"#\d+", self.text + str(self.request.get("tools")))
        first, least, most = self.skills
        skill = least + (most - least) * chance(changes) if changes else first
        return shown[-1], chance(shown[-1][column]) < skill

    def support_router(self) -> str:
        row, right = self.case("text")
        return row["label"] if right else "Login" if row["label"] != "Login" else "Returns"

    def node_agent(self) -> str:
        row, right = self.case("review")
        return row["label"] if right else "unclear"

    def judge_rubric(self) -> str:
        row, right = self.case("answer")
        verdict = "pass" if (row["label"] == "pass") == right else "fail"
        return f"<reasoning>\n{PROSE}\n</reasoning>\n<verdict>\n{verdict}\n</verdict>"

    def dspy_program(self) -> str:
        if report := field(self.request, "report"):
            return f"<summary>\n{report}\n</summary>"
        row, right = self.case("report")
        return f"<priority>\n{row['priority'] if right else 'high' if row['priority'] == 'low' else 'low'}\n</priority>"

    def skill_trigger(self) -> str | dict:
        row, right = self.case("request")
        if self.messages[-1]["role"] == "tool":
            return "I will open the spreadsheet, make the change that you asked for, and check the result."
        return call("spreadsheets") if row["should_trigger"] == "true" and right else PROSE

    def refund(self) -> str | dict:
        row, right = self.case("input")
        results = [json.loads(each["content"]) for each in self.messages if each["role"] == "tool" and each["content"]]
        done = [each for each in results if "error" not in each]
        steps = ["search_order", "check_policy", "issue_refund"] if right else ["check_policy"]
        if len(done) == len(steps) or any(each.get("refundable") is False for each in done):
            return PROSE
        return call(steps[len(done)], order=re.search(r"A\d{4}", row["input"])[0])

    def shop_zh(self) -> str | dict:
        (row, right), system = self.case("input"), self.messages[0]["content"]
        if "block 或 allow" in system:
            return "block" if row["expected_block"] else "allow"
        if "只回答类别" in system:
            return row["expected_route"]
        if row["expected_route"] != "price":
            return (
                f"{row['expected_fact']}。[{row['expected_source']}]" * bool(right and row["expected_fact"]) + CHINESE
            )
        if self.messages[-1]["role"] == "tool":
            return f"售价{json.loads(self.messages[-1]['content'])['price']}元。{CHINESE}"
        products = self.request["tools"][0]["function"]["parameters"]["properties"]["product"]["enum"]
        return call("get_price", product=next(each for each in products if each in row["input"])) if right else CHINESE


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    script: Script
    turn = threading.Lock()

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.turn:
            reply = self.script.reply(request)
        message = {"content": reply} if isinstance(reply, str) else {"content": None, "tool_calls": [reply]}
        sent = sum(4 + tokens(f"{each['content']} {each.get('tool_calls', '')}") for each in request["messages"])
        usage = {"prompt_tokens": sent + tokens(str(request.get("tools", ""))), "completion_tokens": tokens(str(reply))}
        self.script.bills.append(sum(map(operator.mul, usage.values(), PRICE.values())) / 1e6)
        choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": "stop"}
        body = json.dumps({"id": "1", "model": request["model"], "choices": [choice], "usage": usage}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments: object) -> None:
        pass


def measure(name: str, skills: tuple[float, float, float], url: str) -> str:
    """`expected_usd` over what the server billed: before any call, and after an `eval` of ten cases."""
    with TemporaryDirectory() as folder, chdir(folder):
        path = promptvet.init("example", example=name)
        settings = yaml.safe_load(path.read_text("utf-8"))
        for alias, model in settings["models"].items():
            model |= {"name": alias, "base_url": url, "price": PRICE}
        path.write_text(yaml.safe_dump(settings, allow_unicode=True, sort_keys=False), "utf-8")
        Handler.script = Script(name, path.parent, skills)
        before = promptvet.validate(path)
        promptvet.evaluate(path, sample=10)
        after = promptvet.validate(path)
        # Both figures are for an empty cache.
        shutil.rmtree(".promptvet")
        Handler.script.bills.clear()
        promptvet.optimize(path)
    billed = sum(Handler.script.bills)
    return f"{before.expected_usd / billed:.2f}, {after.expected_usd / billed:.2f}"


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    os.environ.pop("PROMPTVET_HOME", None)
    ThreadingHTTPServer.request_queue_size = 128
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, patch("promptvet.runs.session.Mirror"):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/v1"
        print(f"| Experiment | {' | '.join(SKILLS)} |")
        for example in sys.argv[1:] or EXAMPLES:
            cells = [measure(example, each, address) for each in SKILLS.values()]
            print(f"| `{example}` | {' | '.join(cells)} |", flush=True)
