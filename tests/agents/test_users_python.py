"""Agents, tools and metrics follow one rule for async code, and one for the objects that they return."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from promptvet.config.settings import Tool
from promptvet.errors import CaseError
from promptvet.evaluation.agents.builtin import Toolbox
from promptvet.evaluation.agents.python import Worker
from promptvet_metrics import Case, MetricError, Transcript, build_metric, custom, grade
from promptvet_metrics.tool_calls import ToolCall
from support import PATIENCE_SECONDS
from timing import SHORT_SECONDS, start_limits_when

CASE = Case("c", "q")
PRELUDE = """
import asyncio, collections, dataclasses, datetime, enum, itertools, pathlib, socket, threading, time, types, uuid
from decimal import Decimal
from fractions import Fraction
import numpy, pydantic

@dataclasses.dataclass
class Order:
    total: object

class Line(pydantic.BaseModel):
    on: datetime.date
    price: Decimal

class State(enum.Enum):
    PAID = "paid"

class Plain:
    def __init__(self, **fields):
        vars(self).update(fields, _secret=1)
"""
KEEPS_A_CONNECTION = """
kept, turn = [], asyncio.Lock()

async def f(*arguments):
    async with turn:
        if not kept:
            kept.extend([await asyncio.open_connection(sock=end) for end in socket.socketpair()])
        (reader, _), (_, writer) = kept
        asyncio.get_running_loop().call_later(0.01, writer.write, b"1")
        return int(await reader.read(1))
"""
HOLDS_A_LOCK = """
turn, calls = asyncio.Lock(), itertools.count(1)

async def f(wait):
    async with turn:
        pathlib.Path(__file__).with_name("hanging").touch()
        return await asyncio.sleep(wait, next(calls))
"""
BLOCKS_THE_LOOP = """
go = threading.Event()

async def block():
    pathlib.Path(__file__).with_name("hanging").touch()
    go.wait()

def f(free=False):
    return go.set() if free else block()
"""
OBJECTS = {
    "Order(Decimal('12.50'))": {"total": 12.5},
    "Line(on='2026-01-02', price='3')": {"on": "2026-01-02", "price": 3},
    "Decimal('0.12345678901234567890123')": "0.12345678901234567890123",
    "[numpy.int64(3), numpy.float32(0.1), numpy.bool_(True), numpy.str_('杯')]": [3, 0.1, True, "杯"],
    "numpy.array([[0.1, 2]], 'float32')": [[0.1, 2]],
    "numpy.datetime64('2026-01-02T03:04:05.000000006')": "2026-01-02T03:04:05.000000006",
    "datetime.datetime(2026, 1, 2, 3, 4)": "2026-01-02T03:04:00",
    "[{'b', 'c', 'a'}, frozenset([10, 9])]": [["a", "b", "c"], [9, 10]],
    "(State.PAID, b'ok', Fraction(1, 4), range(2), collections.deque([1]))": ["paid", "ok", 0.25, [0, 1], [1]],
    "{datetime.date(2026, 1, 2): 1, numpy.int64(2): 2, State.PAID: 3}": {"2026-01-02": 1, "2": 2, "paid": 3},
    "[uuid.UUID(int=0), pathlib.PurePosixPath('a/b')]": ["00000000-0000-0000-0000-000000000000", "a/b"],
    "[types.SimpleNamespace(a=1), Plain(b=2), (n for n in [3])]": [{"a": 1}, {"b": 2}, [3]],
}


@pytest.fixture
def written(tmp_path):
    def write(code):
        (tmp_path / "own.py").write_text(PRELUDE + code, "utf-8")
        return tmp_path / "own.py"

    return write


def as_tool(path, timeout_seconds=PATIENCE_SECONDS):
    toolbox = Toolbox([Tool(name="f", python="own.py:f")], path.parent, timeout_seconds)
    return lambda **args: json.loads(toolbox.answer(ToolCall("f", args, 0), CASE, 0))


def as_metric(path):
    metrics = {"own": build_metric({"type": "python", "value": "own.py:f"}, path.parent)}
    return lambda: grade(CASE, Transcript("a"), metrics).marks["own"]


def agent_replies(path, times=1):
    worker = Worker(path, "f")
    try:
        return [worker.ask({}, PATIENCE_SECONDS) for _ in range(times)]
    finally:
        worker.close()


def test_a_tool_keeps_its_connection(written):
    call = as_tool(written(KEEPS_A_CONNECTION))
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda _: call(), range(8))) == [1] * 8


def test_a_metric_keeps_a_connection_that_a_tool_opened(written):
    path = written(KEEPS_A_CONNECTION)
    assert as_tool(path)() == 1
    assert [as_metric(path)().score for _ in range(3)] == [1] * 3


def test_an_agent_keeps_a_connection_that_its_file_opened(written):
    path = written(KEEPS_A_CONNECTION + "asyncio.get_event_loop().run_until_complete(f())")
    assert agent_replies(path, 3) == [1] * 3


@pytest.mark.parametrize("fault", ["SystemExit(1)", "asyncio.CancelledError()"])
def test_an_async_fault_ends_only_its_own_call(written, fault):
    path = written(f"async def f(*arguments, fine=False):\n    if fine: return 1\n    raise {fault}")
    assert fault.split(".")[-1].split("(")[0] in as_tool(path)()["error"]
    with pytest.raises(MetricError, match="Return a score"):
        as_metric(path)()
    assert as_tool(path)(fine=True) == 1


def test_an_async_tool_that_hangs_is_cancelled_and_frees_its_lock(written, monkeypatch):
    path = written(HOLDS_A_LOCK)
    start_limits_when(monkeypatch, path.with_name("hanging").exists)
    assert as_tool(path, SHORT_SECONDS)(wait=10 * PATIENCE_SECONDS) == {"error": "the call timed out"}
    assert as_tool(path)(wait=0) == 2


@pytest.fixture
def awaited(monkeypatch):
    """The async calls whose results are being waited for."""
    calls = []

    class WatchedCall(custom.PendingCall):
        def __init__(self, awaitable):
            super().__init__(awaitable)
            result = self.outcome.result
            self.outcome.result = lambda: calls.append(self) or result()

    monkeypatch.setattr(custom, "PendingCall", WatchedCall)
    return calls


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_a_tool_that_another_blocks_is_an_error_and_no_wrong_answer(written, awaited, monkeypatch):
    path = written(BLOCKS_THE_LOOP)
    call = as_tool(path, SHORT_SECONDS)
    start_limits_when(monkeypatch, lambda: awaited and path.with_name("hanging").exists())
    try:
        assert call() == {"error": "the call timed out"}
        awaited.clear()
        with pytest.raises(CaseError, match="blocks the event loop"):
            call()
    finally:
        as_tool(path)(free=True)


@pytest.mark.parametrize(("code", "value"), OBJECTS.items())
def test_a_tools_object_reaches_the_model_as_json(written, code, value):
    assert as_tool(written(f"def f(): return [{code}]"))() == [value]


def test_an_agents_objects_are_read_as_a_tools_are(written):
    assert agent_replies(written(f"def f(request): return [{', '.join(OBJECTS)}]")) == [list(OBJECTS.values())]


def test_tables_become_records(written):
    call = as_tool(written("import pandas\ndef f(): return pandas.DataFrame({'a': [1, 2]})"))
    assert call() == [{"a": 1}, {"a": 2}]


@pytest.mark.parametrize(
    "code",
    [
        "Plain(score=Decimal('0.5'), reason='why')",
        "{'value': numpy.float32(0.5), 'reason': 'why'}",
        "pydantic.create_model('Result', score=float, reason=str)(score=0.5, reason='why')",
        "dataclasses.make_dataclass('Result', ['score', 'reason'])(0.5, 'why')",
        "(Fraction(1, 2), 'why')",
    ],
)
def test_a_metrics_object_gives_its_score_and_reason(written, code):
    mark = as_metric(written(f"async def f(case, transcript): return {code}"))()
    assert mark.score == 0.5
    assert mark.reason == "why"


@pytest.mark.parametrize("code", ["{'grade': 1}", "{'score': '1'}", "[1, 0]", "numpy.str_('1')", "Order(1)"])
def test_a_metrics_object_with_no_score_is_an_error(written, code):
    with pytest.raises(MetricError, match="Return a bool"):
        as_metric(written(f"def f(case, transcript): return {code}"))()


@pytest.mark.parametrize(
    ("body", "cause"),
    [("own = []; own.append(own); return own", "holds itself"), ("return itertools.count()", "over 1,")],
)
def test_a_tools_endless_result_is_an_error(written, body, cause):
    with pytest.raises(CaseError, match=cause):
        as_tool(written(f"def f(): {body}"))()


def test_an_agents_object_with_no_json_form_is_an_error(written):
    with pytest.raises(CaseError, match="holds a lock, which has no JSON form"):
        agent_replies(written("def f(request): return threading.Lock()"))
