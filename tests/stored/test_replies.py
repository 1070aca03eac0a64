"""Replies that the first release cached, under the keys that it gave them."""

import json
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from models.wires import HELLO, ROUTES, SIGNATURE, complete
from promptvet.models.providers import PROVIDERS
from support import tickets

CALL = {"id": "id0", "type": "function", "function": {"name": "look", "arguments": ""}}
REPLIES = {
    "e54a9f957dbb0e9adeba3258bdf2de0e": {"output": "", "messages": [{"role": "assistant", "tool_calls": [CALL]}]},
    "9b32e5500996861f29a700d9d60dbf77": {"output": "billing"},
}


@pytest.fixture
def old_journal(project):
    Path(".promptvet").mkdir()
    with closing(sqlite3.connect(".promptvet/journal.db")) as journal:
        journal.executescript((Path(__file__).parent / "format-1" / "journal.sql").read_text("utf-8"))
        rows = [(key, json.dumps(reply)) for key, reply in REPLIES.items()]
        journal.executemany("INSERT INTO replies VALUES (?, 'earlier', 'agent', 'main', ?, 0, NULL)", rows)
        journal.commit()


@pytest.mark.usefixtures("old_journal")
@pytest.mark.parametrize("budget", [None, {"usd": 1}])
def test_both_steps_of_a_cached_tool_loop_are_still_hits(project, server, monkeypatch, budget):
    # The provider's usual address is replaced, since one from the environment is part of the key.
    monkeypatch.setitem(PROVIDERS, "anthropic", replace(PROVIDERS["anthropic"], url=server.url))
    monkeypatch.setenv("ANTHROPIC_API_KEY", "key")
    project.write("prompt.md", "Route.")
    project.write("train.jsonl", tickets([0]))
    project.configure(
        models={"main": {"name": "anthropic/claude-opus-5", "timeout_s": 9}},
        params={"max_tokens": 50, "temperature": 0},
        agent={"tools": [{"name": "look", "result": "found it"}]},
        budget=budget,
    )
    assert project.eval().json["summary"]["score"] == 1
    assert server.requests == []


@pytest.mark.parametrize(
    ("route", "api", "content"),
    [
        ("anthropic", "anthropic", lambda body: body["content"]),
        ("gemini", "gemini", lambda body: body["candidates"][0]["content"]["parts"]),
        ("responses", "responses", lambda body: body["output"]),
    ],
)
def test_signed_thinking_that_was_cached_as_the_provider_wrote_it_still_goes_back(
    server, monkeypatch, route, api, content
):
    route = ROUTES[route]
    said = {
        "role": "assistant",
        "tool_calls": [CALL],
        "promptvet_own": {api: content(route.reply(calls=["look"]).body)},
    }
    result = {"role": "tool", "tool_call_id": "id0", "content": "found it"}
    assert complete(route.serve(server, monkeypatch, lambda request: route.reply("hi")), [*HELLO, said, result]).output
    assert SIGNATURE in json.dumps(server.requests[-1])
