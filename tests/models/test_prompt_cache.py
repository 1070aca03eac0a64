"""Prompt caching, against a provider that bills as Anthropic does."""

import json
import threading
import time
from random import Random

import pytest

from models.wires import ROUTES, by_name
from promptvet.config.settings import Model
from promptvet.models import gateway
from promptvet.models.apis.chat import text_of
from promptvet.models.prompt_cache import with_cache_marks
from promptvet.runs.preflight.call_lengths import SHARE_OF_CACHE_WRITES
from support import LABELS, Raw

CLAUDE = "anthropic/claude-sonnet-4-6"
POLICY = "".join(f"Rule {n}: send a ticket of kind {n} to the team that owns it.\n" for n in range(140))


class Billing:
    """Four characters are a token. An entry can be read once the request that wrote it has been answered."""

    def __init__(self):
        self.entries, self.input_cost, self.lock = set(), 0, threading.Lock()
        self.read = self.written = 0

    def __call__(self, request):
        blocks = [*request.get("system", []), *(block for turn in request["messages"] for block in turn["content"])]
        texts = [block["text"] for block in blocks]
        marks = ["".join(texts[:end]) for end, block in enumerate(blocks, 1) if "cache_control" in block]
        marks = [prefix for prefix in marks if len(prefix) >= 4 * 1024]
        read = max((len(prefix) for prefix in marks if prefix in self.entries), default=0) // 4
        written = max(map(len, marks), default=0) // 4 - read
        plain = len("".join(texts)) // 4 - read - written
        time.sleep(0.02 * bool(written))
        with self.lock:
            self.entries.update(marks)
            self.read, self.written = self.read + read, self.written + written
            self.input_cost += plain + 1.25 * written + 0.1 * read
        usage = {"input_tokens": plain, "cache_read_input_tokens": read, "cache_creation_input_tokens": written}
        content = [{"type": "text", "text": self.answer("".join(texts))}]
        return Raw(body={"content": content, "stop_reason": "end_turn", "usage": usage | {"output_tokens": 2}})

    def answer(self, text):
        if "<new_instruction>" in text or "<edit>" in text:
            return f"<rule>Mind detail {len(text)}.</rule>"
        number = int(text.rpartition("ticket number ")[2].split()[0])
        return LABELS[number % 3] if number % 2 or "Mind detail" in text else "unsure"


@pytest.mark.slow
@pytest.mark.parametrize("prompt", [POLICY, f"{POLICY}\nTicket: {{{{input}}}}\nTeam:"], ids=["system", "template"])
def test_a_default_search_costs_at_most_half_of_what_it_does_without_caching(project, server, monkeypatch, prompt):
    project.write("prompt.md", prompt)
    project.configure(models={"main": by_name(CLAUDE, server, monkeypatch)}, proposer=None, search=None)
    bills = []
    for _ in ("with caching", "without"):
        server.script = billing = Billing()
        result = project.optimize().json
        assert result["verdict"] == "confirmed"
        assert result["spent"]["usd"] == pytest.approx((3 * billing.input_cost + 30 * result["spent"]["calls"]) / 1e6)
        if not bills:
            share = billing.written / (billing.written + billing.read)
            assert share == pytest.approx(SHARE_OF_CACHE_WRITES, rel=0.5)
        bills.append(result["spent"]["usd"])
        project.forget()
        monkeypatch.setattr(gateway, "with_cache_marks", lambda model, messages, *rest: (messages, None))
    assert bills[0] <= bills[1] / 2


def test_only_the_first_request_with_a_prompt_writes_it(project, server, monkeypatch):
    server.script = billing = Billing()
    project.write("prompt.md", POLICY)
    project.configure(models={"main": by_name(CLAUDE, server, monkeypatch)})
    project.eval()
    assert billing.input_cost < len(POLICY) / 4 * (1.25 + 39 * 0.1) + 40 * 10


@pytest.mark.parametrize(
    ("route", "mark"), [("bedrock", "cachePoint"), ("claude on vertex", "cache_control"), ("gemini", None)]
)
@pytest.mark.parametrize("prompt", [POLICY, POLICY + "{{input}}"], ids=["system", "template"])
def test_caching_is_asked_for_wherever_claude_is_served(project, server, monkeypatch, route, mark, prompt):
    project.write("prompt.md", prompt)
    model = ROUTES[route].serve(server, monkeypatch, lambda request: ROUTES[route].reply("billing"))
    project.configure(models={"main": model})
    project.write("train.jsonl", [{"input": "Hello", "expected": "billing"}])
    project.eval()
    sent = json.dumps(server.requests[0])
    assert [word for word in ("cachePoint", "cache_control") if word in sent] == [mark] * bool(mark)


def marks(messages, template=None, name=CLAUDE):
    marked, _ = with_cache_marks(Model(name=name), messages, {}, template)
    parts = [part for message in marked if isinstance(message["content"], list) for part in message["content"]]
    return [part["text"] for part in parts if "cache_control" in part]


def chat(*texts):
    roles = ["system", "user", "assistant", "user"]
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def test_examples_are_cached_and_the_system_text_apart_from_them():
    assert marks(chat(POLICY, "Example", "Answer", "Case"), chat(POLICY, "Example", "Answer")) == [POLICY, "Example"]


def test_a_text_that_each_case_changes_at_its_start_is_not_written():
    assert marks(chat(f"Dear Ann. {POLICY}", "Case"), chat(f"Dear {{{{name}}}}. {POLICY}")) == []


def test_a_short_prompt_and_one_with_the_users_own_marks_are_left_alone():
    own = [{"type": "text", "text": "Mine", "cache_control": {"type": "ephemeral", "ttl": "1h"}}]
    assert (marks(chat("Be brief.", "Case")), marks(chat(POLICY, own))) == ([], ["Mine"])


def test_a_gateway_is_asked_only_for_claude():
    assert marks(chat(POLICY, "Case"), name="openrouter/anthropic/claude-opus-5") == [POLICY]
    assert marks(chat(POLICY, "Case"), name="openrouter/openai/gpt-5") == []


@pytest.mark.parametrize("seed", range(50))
def test_marks_change_no_text_and_leave_no_part_blank(seed):
    random = Random(seed)
    pieces = [POLICY, "{{input}}", "\n", " ", "账单", "{"]
    template = chat(*("x" + "".join(random.choices(pieces, k=3)) for _ in range(random.randint(1, 4))))
    value = random.choice(["", " ", "{a}", "case\n"])
    messages = [message | {"content": message["content"].replace("{{input}}", value)} for message in template]
    marked, _ = with_cache_marks(Model(name=CLAUDE), messages, {}, template)
    assert list(map(text_of, marked)) == list(map(text_of, messages))
    assert all(part["text"].strip() for turn in marked if isinstance(turn["content"], list) for part in turn["content"])
