import logging

import pytest

from promptvet.config.settings import Budget, Model, RunSettings
from promptvet.errors import CaseError, EvaluationError, TimedOut, Transient
from promptvet.models import routing, server
from promptvet.models.retrying import Pace, Retrier
from promptvet.notices import Notice, log_warning
from promptvet.runs.ledger import Ledger

WHO = Notice("phrase.who_model", alias="main")


class Clock:
    """A retrier whose pauses take no time."""

    def __init__(self):
        self.seconds, self.tries, self.pace = 0, 0, Pace(1)
        self.retrier = Retrier(Ledger(Budget()))
        self.retrier._sleep = self._sleep

    def _sleep(self, seconds):
        self.seconds += seconds

    def send(self, error, until=float("inf"), meanwhile=lambda: None):
        def once():
            self.tries += 1
            meanwhile()
            if self.seconds < until:
                raise error
            return "answer"

        return self.retrier.send(once, self.pace, WHO)


@pytest.fixture
def clock():
    return Clock()


@pytest.mark.parametrize("asked", [None, 1, 20, 60])
def test_a_limit_for_each_minute_is_waited_out(clock, asked):
    assert clock.send(Transient("HTTP 429", asked, throttled=True), until=90) == "answer"


def test_one_line_says_that_a_throttle_is_being_waited_out(clock, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("promptvet"), "propagate", True)
    with caplog.at_level(logging.INFO, "promptvet"):
        clock.send(Transient("HTTP 429", throttled=True), until=60)
    (news,) = [record.msg for record in caplog.records]
    assert (news.kind, news.arguments["who"].kind) == ("warning.throttled", "phrase.who_model")


def test_a_throttle_that_never_lifts_stops_the_run_and_points_to_the_limits(clock):
    with pytest.raises(EvaluationError, match=r"throttled.*`rpm`") as raised:
        clock.send(Transient("HTTP 429", throttled=True))
    assert "address" not in str(raised.value)


def test_a_call_that_alone_stays_throttled_is_one_cases_error(clock):
    def others_are_answered_at_first():
        clock.pace.answers += clock.tries < 50

    with pytest.raises(CaseError):
        clock.send(Transient("HTTP 429", throttled=True), meanwhile=others_are_answered_at_first)
    assert clock.tries > 50


def test_a_time_out_gets_three_tries_and_names_the_setting(clock):
    with pytest.raises(CaseError, match="timeout_s") as raised:
        clock.send(TimedOut("no reply in 600 s"))
    error = str(raised.value)
    assert (error.kind, error.arguments["tries"], clock.tries) == ("error.no_answer", 3, 3)
    assert error.arguments["cause"].kind == "error.timed_out"


@pytest.mark.parametrize(
    ("run", "model", "seconds"), [({}, {}, 600), ({"timeout_s": 60}, {}, 60), ({"timeout_s": 5}, {"timeout_s": 9}, 9)]
)
def test_a_model_gets_its_own_time_or_else_the_runs_or_else_ten_minutes(monkeypatch, run, model, seconds):
    limits = []
    monkeypatch.setattr(server, "Http", lambda url, key, timeout_seconds, headers: limits.append(timeout_seconds))
    routing.Connections(RunSettings(**run), log_warning).connect(
        Model(name="m", base_url="http://127.0.0.1:1", **model)
    )
    assert limits == [seconds]
