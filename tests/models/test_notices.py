"""Errors and warnings are notices, and stay so on their way to the edge."""

import json
import pickle
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import tenacity
from hypothesis import given
from hypothesis import strategies as st

from models.wires import HELLO, by_address
from promptvet.config.settings import Settings
from promptvet.errors import CaseError, InputError, some
from promptvet.evaluation.agents.python import Worker
from promptvet.models import retrying
from promptvet.models.gateway import Gateway
from promptvet.models.secrets import Secrets
from promptvet.notices import Notice, kind_of, to_data
from promptvet.runs.ledger import Ledger
from support import PATIENCE_SECONDS, Raw, completion

KEY = "sk-0123456789abcdefghij"
NO_REPLIES = SimpleNamespace(find_reply=lambda *_: None, save_reply=lambda *_: None, failures=lambda _: {})


def gateway_to(model, warn=pytest.fail):
    settings = Settings(cases="cases.csv", metrics={}, models={"main": model})
    source = SimpleNamespace(settings=settings, folder=Path())
    return closing(Gateway(source, Ledger(settings.budget), NO_REPLIES, "run", reuse=True, warn=warn))


def kinds(text):
    """The kind of a notice, and of each cause inside it."""
    return [text.kind, *kinds(text.arguments.get("cause"))] if kind_of(text) else []


def secrets_of(value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINE", value)
        return Secrets(["MINE"])


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(retrying, "BACKOFF", tenacity.wait_none())


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (Raw(400, "too long"), ["error.rejected"]),
        (Raw(400, "flagged by moderation"), ["error.moderated"]),
        (Raw(429, "Request too large"), ["error.too_large"]),
        (Raw(503), ["error.no_answer"]),
        (completion("", "error"), ["error.no_answer", "error.ended"]),
        (completion("", None), ["error.no_answer", "error.blank"]),
    ],
)
def test_a_providers_failure_is_a_notice_also_in_another_process(server, reply, expected):
    server.script = lambda request: reply
    with gateway_to(by_address("m", server)) as gateway, pytest.raises(CaseError) as raised:
        gateway.chat("main", HELLO, {}, role="agent")
    assert kinds(str(raised.value)) == expected
    assert kinds(str(pickle.loads(pickle.dumps(raised.value)))) == expected


def test_an_embedders_failure_holds_its_cause(server):
    server.script = lambda request: Raw(400, "too long")
    with gateway_to(by_address("m", server)) as gateway, pytest.raises(CaseError) as raised:
        gateway.cosines("main", "a", ["b"])
    assert kinds(str(raised.value)) == ["error.embedder", "error.rejected"]


@pytest.mark.parametrize(
    ("code", "kind", "english"),
    [
        ("def f(request):\n    raise KeyError('sku')", "error.raised_at", "KeyError at agent.py:2: 'sku'"),
        ("import math\nf = math.sqrt", "error.raised", "TypeError: must be real number, not dict"),
    ],
)
def test_an_agents_exception_is_a_notice(tmp_path, code, kind, english):
    (tmp_path / "agent.py").write_text(code)
    with closing(Worker(tmp_path / "agent.py", "f")) as worker, pytest.raises(CaseError) as raised:
        worker.ask({}, PATIENCE_SECONDS)
    assert (str(raised.value).kind, str(raised.value)) == (kind, f"the agent raised {english}")


def test_every_gateway_gives_each_warning_once():
    for _ in range(2):
        warnings = []
        with gateway_to({"command": [sys.executable, "-S", "-c", "print('hi')"]}, warnings.append) as gateway:
            for attempt in range(2):
                gateway.chat("main", HELLO, {"seed": 1, "temperature": 2}, role="agent", attempt=attempt)
        assert [warning.kind for warning in warnings] == ["warning.command_params"]


def test_a_command_warns_of_the_parameters_that_it_is_not_sent():
    warnings = []
    with gateway_to({"command": [sys.executable, "-S", "-c", "print('hi')"]}, warnings.append) as gateway:
        gateway.chat("main", HELLO, {"seed": 1}, role="agent")
    assert [(warning.kind, warning.arguments["params"]) for warning in warnings] == [("warning.command_params", "seed")]


@given(st.text(), st.sampled_from([KEY, KEY[-13:], KEY[:15]]), st.text())
def test_a_masked_notice_reads_as_the_masked_text_and_keeps_no_key(before, leak, after):
    secrets = secrets_of(KEY)
    causes = [Notice("error.ended", finish=f"{before} {leak} {after}"), leak]
    notice = Notice("error.no_answer", tries=9, cause=Notice("list.commas", items=causes))
    masked = secrets.hide_in_message(notice)
    assert (kinds(masked), masked) == (kinds(notice), secrets.hide_in_message(notice.english))
    assert leak not in json.dumps(to_data(masked)) + masked.say("zh")


def test_a_secret_that_spans_two_arguments_is_kept_in_neither():
    masked = secrets_of("robot: opensesame").hide_in_message(Notice("list.named", name="robot", reason="opensesame"))
    assert to_data(masked) == "robxx: xxxxxxxxxx"


def test_a_message_with_no_secret_is_returned_as_it_is():
    notice = Notice("error.blank")
    assert secrets_of(KEY).hide_in_message(notice) is notice


def test_a_list_that_is_cut_is_a_notice():
    cut = some(["a", "b", "c"], 2)
    assert (cut.kind, cut.arguments) == ("phrase.more", {"names": "a, b", "count": 1})
    assert some(["a", "b"], 2) == "a, b"


def test_an_input_error_keeps_its_only_problems_notice():
    notice = Notice("warning.nothing_to_resume")
    assert str(InputError(notice, notice)).kind == notice.kind
    assert str(InputError(*map(str, range(22)))).splitlines()[-2:] == ["19", "… and 2 more."]


@pytest.mark.parametrize(
    ("refusal", "chinese"),
    [(Raw(401, "No"), "模型“main”：API 密钥被拒绝"), (Raw(402, "No"), "模型“main”：账号的额度已用完")],
)
def test_a_providers_refusal_is_told_in_chinese(project, server, refusal, chinese):
    server.script = lambda request: refusal
    assert chinese in project.run("eval", "experiment.yaml", "--lang", "zh").err
