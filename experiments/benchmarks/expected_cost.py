"""`validate`'s `expected_usd` over what `optimize` then spends, on the bundled experiments. It needs no model.

One scripted server plays the agent's model and the proposer, with replies of realistic lengths.
"""

import csv
import json
import logging
import os
import re
import shutil
import zlib
from contextlib import chdir
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest.mock import patch

import yaml

import promptvet
from experiments.benchmarks.harness.files import print_table, read_jsonl
from experiments.benchmarks.harness.patches import without_mlflow
from experiments.benchmarks.harness.servers import JsonServer, completion

EXAMPLES = ("support-router", "judge-rubric", "shop-zh", "refund", "skill-trigger", "node-agent", "dspy-program")
# In USD for a million tokens.
PRICE = {"input": 1, "output": 5}
TOKENS_PER_MESSAGE = 4
PROSE = (
    "I have looked into this for you, and here is what I found. The details that you gave match our records, so the "
    "next step is on our side, and you do not need to do anything more for now. If anything changes we will write to "
    "you, and you can always reply here with any other question."
)
CHINESE_PROSE = (
    "感谢您的咨询，我已经为您查询了相关信息。如果您还有其他问题，欢迎随时联系我们，我们会尽快为您处理，祝您购物愉快。"
)


class Accuracy(NamedTuple):
    """How often a scripted model is right: with the `first` prompt, and at `worst` and `best` with any other."""

    first: float
    worst: float
    best: float


SCENARIOS = {
    "No gain": Accuracy(0.6, 0.6, 0.6),
    "Some gain": Accuracy(0.6, 0.5, 0.9),
    "Solved at once": Accuracy(0.6, 1, 1),
}


def add_arguments(parser):
    """Adds the benchmark's options."""
    parser.add_argument("--examples", nargs="+", choices=EXAMPLES, default=EXAMPLES)


def run(options):
    """Prints a row for each example."""
    logging.disable(logging.WARNING)
    os.environ.pop("PROMPTVET_HOME", None)
    with without_mlflow():
        print_table(["Experiment", *SCENARIOS], map(_row, options.examples))


def _row(example):
    return [f"`{example}`", *(_estimates_over_bill(example, accuracy) for accuracy in SCENARIOS.values())]


def _estimates_over_bill(example, accuracy):
    """Returns the ratio before any call, and the one after an `eval` of ten cases."""
    with TemporaryDirectory() as folder, chdir(folder):
        path = promptvet.init("example", example=example)
        model = BillingModel(example, path.parent, accuracy)
        with JsonServer(model.complete) as server, patch.dict(os.environ, OPENAI_BASE_URL=server.url):
            settings = yaml.safe_load(path.read_bytes())
            for alias, endpoint in settings["models"].items():
                # An agent with no adapter names its own model.
                name = endpoint["name"] if "args" in settings.get("agent", {}) else alias
                endpoint.update(name=name, base_url=server.url, price=PRICE)
            path.write_text(yaml.safe_dump(settings, allow_unicode=True, sort_keys=False), "utf-8")
            before = promptvet.validate(path)
            promptvet.evaluate(path, sample=10)
            after = promptvet.validate(path)
            # Both estimates are for an empty cache.
            shutil.rmtree(".promptvet")
            model.charges.clear()
            promptvet.optimize(path)
    bill = sum(model.charges)
    return f"{before.expected_usd / bill:.2f}, {after.expected_usd / bill:.2f}"


class BillingModel:
    """A scripted model that knows each case's right answer, and notes the `charges` for its replies in USD.

    It has a method for each example, named after it, which returns a text or a tool call.
    """

    def __init__(self, example, folder, accuracy):
        self.charges = []
        self._accuracy = accuracy
        self._answer = getattr(self, f"_{example.replace('-', '_')}")
        cases = next(folder.glob("cases.*"))
        if cases.suffix == ".csv":
            self._rows = list(csv.DictReader(cases.read_text("utf-8").splitlines()))
        else:
            self._rows = read_jsonl(cases)

    def complete(self, request):
        """Returns the completion for a request, and charges for it."""
        is_for_proposer = bool(_tagged(request, "cases"))
        reply = _proposal(request) if is_for_proposer else self._answer(request)
        texts = [f"{message['content']} {message.get('tool_calls', '')}" for message in request["messages"]]
        tokens_in = sum(TOKENS_PER_MESSAGE + _count_tokens(text) for text in texts)
        tokens_in += _count_tokens(str(request.get("tools", "")))
        tokens_out = _count_tokens(str(reply))
        self.charges.append((tokens_in * PRICE["input"] + tokens_out * PRICE["output"]) / 1e6)
        message = {"content": reply} if isinstance(reply, str) else {"content": None, "tool_calls": [reply]}
        return completion(message, (tokens_in, tokens_out)) | {"model": request["model"]}

    def _case(self, request, column):
        """Returns the case that is asked, and whether this prompt gets it right. Earlier cases in it are examples."""
        text = "\n".join(message["content"] or "" for message in request["messages"])
        quoted = [row for row in self._rows if row[column] in text]
        *examples, asked = sorted(quoted, key=lambda row: text.rfind(row[column]))
        proposed_rules = re.findall(r"#\d+", text + str(request.get("tools")))
        changes = [row[column] for row in examples] + proposed_rules
        first, worst, best = self._accuracy
        accuracy = worst + (best - worst) * _fraction(changes) if changes else first
        return asked, _fraction(asked[column]) < accuracy

    def _support_router(self, request):
        row, is_right = self._case(request, "text")
        wrong = "Returns" if row["label"] == "Login" else "Login"
        return row["label"] if is_right else wrong

    def _node_agent(self, request):
        row, is_right = self._case(request, "review")
        return row["label"] if is_right else "unclear"

    def _judge_rubric(self, request):
        row, is_right = self._case(request, "answer")
        verdict = "pass" if (row["label"] == "pass") == is_right else "fail"
        return f"<reasoning>\n{PROSE}\n</reasoning>\n<verdict>\n{verdict}\n</verdict>"

    def _dspy_program(self, request):
        if report := _tagged(request, "report"):
            return f"<summary>\n{report}\n</summary>"
        row, is_right = self._case(request, "report")
        wrong = "high" if row["priority"] == "low" else "low"
        return f"<priority>\n{row['priority'] if is_right else wrong}\n</priority>"

    def _skill_trigger(self, request):
        row, is_right = self._case(request, "request")
        if request["messages"][-1]["role"] == "tool":
            return "I will open the spreadsheet, make the change that you asked for, and check the result."
        return _tool_call("spreadsheets") if row["should_trigger"] == "true" and is_right else PROSE

    def _refund(self, request):
        row, is_right = self._case(request, "input")
        outputs = [message["content"] for message in request["messages"] if message["role"] == "tool"]
        done = [result for result in map(json.loads, filter(None, outputs)) if "error" not in result]
        steps = ["search_order", "check_policy", "issue_refund"] if is_right else ["check_policy"]
        if len(done) == len(steps) or any(result.get("refundable") is False for result in done):
            return PROSE
        return _tool_call(steps[len(done)], order=re.search(r"A\d{4}", row["input"])[0])

    def _shop_zh(self, request):
        row, is_right = self._case(request, "input")
        system = request["messages"][0]["content"]
        if "block 或 allow" in system:
            return "block" if row["expected_block"] else "allow"
        if "只回答类别" in system:
            return row["expected_route"]
        if row["expected_route"] != "price":
            if is_right and row["expected_fact"]:
                return f"{row['expected_fact']}。[{row['expected_source']}]{CHINESE_PROSE}"
            return CHINESE_PROSE
        last = request["messages"][-1]
        if last["role"] == "tool":
            return f"售价{json.loads(last['content'])['price']}元。{CHINESE_PROSE}"
        if not is_right:
            return CHINESE_PROSE
        products = request["tools"][0]["function"]["parameters"]["properties"]["product"]["enum"]
        return _tool_call("get_price", product=next(product for product in products if product in row["input"]))


def _proposal(request):
    """Returns the instruction with one more numbered rule, and the first time with a paragraph too."""
    instruction = _tagged(request, "instruction")
    number = round(1000 * _fraction(request))
    if instruction.isascii():
        rule = f"Before you answer, check detail #{number} of the request against each of the instructions above."
        paragraph = PROSE
    else:
        rule = f"回答之前，请对照上面的每一条要求，核对请求中的细节 #{number}。"
        paragraph = CHINESE_PROSE
    rewritten = f"{instruction}\n{rule}\n"
    if paragraph not in instruction:
        rewritten += paragraph
    return f"<findings>{PROSE}</findings>\n<new_instruction>{rewritten}</new_instruction>"


def _count_tokens(text):
    """Counts otherwise than promptvet estimates: by pieces of words, numbers, signs and Chinese characters."""
    return len(re.findall(r"[A-Za-z]{1,7}|\d{1,3}|[^\w\s]{1,2}|[^\x00-\x7f]", text))


def _fraction(*values):
    """Returns a number from 0 to 1 that looks random, and is always the same for the same values."""
    return zlib.crc32(repr(values).encode()) % 1000 / 1000


def _tagged(request, tag):
    """Returns the text within a tag of the last message, or "" if it has none."""
    match = re.search(rf"<{tag}>\n(.*?)\n</{tag}>", request["messages"][-1]["content"] or "", re.DOTALL)
    return match[1] if match else ""


def _tool_call(name, **arguments):
    return {"id": "1", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
