"""Agents and metrics that are live functions."""

import asyncio
import functools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import pytest

import promptvet
from in_python import BETTER, answer, question_of, router, vet
from promptvet_metrics.function_hash import function_hash
from support import PATIENCE_SECONDS, kinds, tickets

FEW = {"path": tickets(range(4)), "holdout": 0}


class Client:
    """Its lock cannot be pickled or copied."""

    def __init__(self):
        self.lock = threading.Lock()

    def __call__(self, request):
        with self.lock:
            return answer(request)

    async def ask(self, request, suffix=""):
        await asyncio.sleep(0)
        return {"output": self(request) + suffix}


async def is_right(case, transcript):
    await asyncio.sleep(0)
    return transcript.output == case.expected


@pytest.mark.parametrize(
    "agent",
    [
        Client(),
        Client().ask,
        functools.partial(Client().ask, suffix=""),
        lambda request: Client().ask(request),
        lambda request: asyncio.run(Client().ask(request)),
    ],
)
@pytest.mark.parametrize("in_loop", [False, True])
def test_any_callable_is_an_agent(agent, in_loop):
    def score():
        return promptvet.evaluate(router(prompt=BETTER, cases=FEW, agent=agent, metrics={"right": is_right})).score

    async def cell():
        return score()

    assert (asyncio.run(cell()) if in_loop else score()) == 1


def test_a_connection_of_the_callers_loop_works_before_during_and_after_each_run():
    async def echo(reader, writer):
        while line := await reader.readline():
            writer.write(line)
        writer.close()

    async def cell():
        async with await asyncio.start_server(echo, "127.0.0.1", 0) as server:
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            turn = asyncio.Lock()

            async def ask(text):
                async with turn:
                    writer.write(f"{text}\n".encode())
                    return (await reader.readline()).decode().strip()

            async def right(case, transcript):
                return await ask(transcript.output) == case.expected

            for name in ("first", "second"):
                assert await ask("before") == "before"
                waiting = [asyncio.create_task(asyncio.sleep(0, number)) for number in range(3)]
                await asyncio.sleep(0)
                result = vet(name=name, agent=lambda request: ask(answer(request)), metrics={"right": right})
                assert (result.verdict, await asyncio.gather(*waiting)) == ("confirmed", [0, 1, 2])
            assert await asyncio.wait_for(ask("after"), PATIENCE_SECONDS) == "after"
            writer.close()

    asyncio.run(cell(), debug=True)


@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt])
def test_another_task_that_exits_does_not_stop_the_callers_loop(error):
    async def exits():
        raise error

    async def cell():
        task = asyncio.create_task(exits())
        experiment = router(prompt=BETTER, cases=FEW, agent=Client().ask, run={"timeout_s": 5})
        return promptvet.evaluate(experiment).score, type(task.exception())

    assert asyncio.run(cell()) == (1, error)


def test_a_loop_on_another_thread_is_borrowed_too():
    loops = set()

    async def agent(request):
        loops.add(asyncio.get_running_loop())
        return "billing"

    async def cell():
        promptvet.evaluate(router(cases=FEW, agent=agent))
        return asyncio.get_running_loop()

    with ThreadPoolExecutor() as pool:
        assert {pool.submit(asyncio.run, cell()).result(PATIENCE_SECONDS)} == loops


def test_a_table_that_is_not_of_pandas_is_not_written_out_to_be_hashed():
    class Dataset:
        def to_csv(self, path):
            raise AssertionError

    documents = Dataset()
    assert promptvet.evaluate(router(cases=FEW, agent=lambda request: str(documents))).summary.errors == 0


def test_a_function_sees_the_callers_context_and_cannot_change_the_prompt():
    team = ContextVar("team")
    team.set("billing")

    def agent(request):
        return team.get() + request["prompts"].pop("main")

    result = promptvet.evaluate(router(cases=FEW, agent=agent))
    assert {attempt.output for attempt in result.cases} == {"billingRoute the ticket."}


def test_a_time_out_cancels_an_async_function_and_abandons_a_plain_one():
    released, cancelled = threading.Event(), threading.Event()

    async def hangs(request):
        try:
            await asyncio.sleep(PATIENCE_SECONDS)
        finally:
            cancelled.set()

    for agent in (hangs, lambda request: released.wait(PATIENCE_SECONDS)):
        result = promptvet.evaluate(router(cases=FEW, agent=agent, run={"timeout_s": 0.3}))
        assert all("timed out" in attempt.error for attempt in result.cases)
    released.set()
    assert cancelled.wait(PATIENCE_SECONDS)


@pytest.mark.parametrize(
    ("agent", "fragment"),
    [
        (lambda r: r["nope"], "KeyError"),
        (sys.exit, "SystemExit"),
        (lambda r: None, "reply is wrong"),
        (lambda r: len, "JSON"),
    ],
)
def test_a_failure_is_that_cases_error(agent, fragment):
    result = promptvet.evaluate(router(cases=FEW, agent=agent))
    assert [fragment in attempt.error for attempt in result.cases] == [True] * 4


def test_an_interrupted_run_resumes_with_what_it_paid_for():
    asked = []

    def agent(request):
        asked.append((request["prompts"]["main"], question_of(request)))
        if len(asked) == 70:
            raise KeyboardInterrupt
        return answer(request)

    experiment = router(agent=agent, run={"concurrency": 1})
    with pytest.raises(KeyboardInterrupt) as caught:
        promptvet.vet(experiment, prompts=BETTER)
    assert kinds(caught.value.__notes__) == ["python.interrupted"]
    assert promptvet.vet(experiment, prompts=BETTER, resume=True).verdict == "confirmed"
    assert sum(request in asked[:69] for request in asked[70:]) <= 2  # The check that the prompt has an effect.


CELL = """
import dataclasses, functools, io, textwrap, re, threading, types
import numpy as np, pandas as pd
LIMIT, WORDS, TABLE, PATTERN = 5, {"a", "b", "c"}, pd.DataFrame({"x": [1]}), re.compile("x+")
OPTIONS, WEIGHTS, SPACE = {"strict": [True]}, np.array([0.5]), types.SimpleNamespace(size=11)
WRAPPER = textwrap.TextWrapper(width=70)
log, cache, count, lock, unused = [], {}, 0, threading.Lock(), 1

@functools.lru_cache
def helper(text, base=2):
    return helper(text[1:]) + base if text else 0

@dataclasses.dataclass
class Config:
    temperature: float

CONFIG = Config(0.25)

def remember(text):
    log.append(text)

class Judge:
    def __init__(self, bar):
        self.bar, self.calls, self.seen = bar, 0, []
    def rate(self, text):
        self.calls += 1
        self.seen.append(text)
        return self.passes(text)
    def passes(self, text):
        return isinstance(self, Judge) and len(text) > self.bar

def make(factor, judge):
    def metric(text, extra):
        global count
        with lock:
            count += 1
        remember(text)
        print(len(log), dataclasses.asdict(CONFIG), file=io.StringIO())
        cache[text] = [word for word in WORDS if word in text and word in {"p", "q", "r"}]
        return factor * helper(text) < LIMIT, judge(text), TABLE, PATTERN, OPTIONS, WEIGHTS, SPACE.size, WRAPPER
    return metric

function = functools.partial(make(3, Judge(7).rate), extra="e")
"""


def hash_of(cell, calls=0):
    names = {"__name__": "__main__"}
    exec(cell, names)
    for number in range(calls):
        names["function"](str(number))
    return function_hash(names["function"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("< LIMIT", "<= LIMIT"),
        ("= 5,", "= 6,"),
        ('"c"}', '"d"}'),
        ('"r"}', '"s"}'),
        ("[1]}", "[2]}"),
        ("x+", "x*"),
        ("[True]", "[False]"),
        ("0.5", "0.6"),
        ("0.25", "0.75"),
        ("size=11", "size=12"),
        ("width=70", "width=71"),
        ("base=2", "base=1"),
        ("+ base", "- base"),
        ("> self.bar", "< self.bar"),
        ("make(3", "make(4"),
        ("Judge(7)", "Judge(8)"),
        ('"e"', '"f"'),
    ],
)
def test_an_edit_to_anything_that_a_function_reads_changes_its_hash(old, new):
    assert old in CELL and hash_of(CELL.replace(old, new)) != hash_of(CELL)


def test_use_a_move_or_another_process_leaves_the_hash_as_it_is():
    hashed = hash_of(CELL)
    assert hash_of(CELL, calls=3) == hash_of("\n# A comment\n" + CELL.replace("Lock(), 1", "Lock(), 2")) == hashed
    script = f"{CELL}\nfrom promptvet_metrics.function_hash import function_hash\nprint(function_hash(function))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == hashed
