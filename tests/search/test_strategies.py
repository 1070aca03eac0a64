"""What every strategy is held to. One that is added to `STRATEGIES` is tested here with no further work."""

import json
from typing import get_args

import pytest

from promptvet.config.settings import SearchSettings
from promptvet.search.strategies import STRATEGIES
from searching import requests_until_the_search_ends, with_every_proposer
from support import Raw

pytestmark = pytest.mark.parametrize("strategy", STRATEGIES)

BUDGET = 260


@pytest.fixture
def search(project, strategy):
    with_every_proposer(project, strategy=strategy)
    project.configure(budget={"calls": BUDGET})
    return project


def sent(server):
    return sorted(map(json.dumps, server.requests))


def decided(result):
    return {key: result[key] for key in ("verdict", "baseline", "winner", "gain", "trials", "pieces")}


def test_an_experiment_can_name_it(strategy):
    assert strategy in get_args(SearchSettings.model_fields["strategy"].annotation)


def test_no_held_out_case_is_sent_before_the_search_ends(search, server, strategy, monkeypatch):
    during = requests_until_the_search_ends(server, monkeypatch, strategy)
    assert search.optimize().json["trials"] > 1
    held_out = [json.loads(line)["input"] for line in (search.folder / "holdout.jsonl").read_text().splitlines()]
    assert [text for text in held_out if text in json.dumps(during)] == []
    assert [text for text in held_out if text in json.dumps(server.requests)] == held_out


@pytest.mark.parametrize("spare", [0, 37])
def test_it_stays_within_the_least_budget_that_it_asks_for(search, server, spare):
    search.configure(budget={"calls": 10})
    calls = int(search.refuses("budget.calls", "at least").split()[-1].rstrip(".")) + spare
    search.configure(budget={"calls": calls})
    result = search.optimize().json
    assert result["trials"] > 1
    assert result["spent"]["calls"] == len(server.requests) <= calls


def test_the_run_is_the_same_at_any_concurrency(search, server):
    search.configure(run={"concurrency": 1})
    one_at_a_time, requests = search.optimize().json, sent(server)
    search.forget()
    search.configure(run={"concurrency": 16})
    assert decided(search.optimize().json) == decided(one_at_a_time)
    assert sent(server) == requests


def test_a_run_that_stops_in_the_search_resumes_to_the_same_result_and_pays_for_nothing_twice(search, server):
    search.configure(run={"concurrency": 1})
    unbroken, requests, script = search.optimize().json, sent(server), server.script
    search.forget()
    answered = len(requests) // 2
    server.script = lambda request: script(request) if len(server.requests) <= answered else Raw(401, "revoked")
    assert search.optimize().code == 3
    del server.requests[answered:]
    server.script = script
    assert decided(search.optimize("--resume").json) == decided(unbroken)
    assert sent(server) == requests
