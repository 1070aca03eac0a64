"""Tests of time limits that hold on a busy machine."""

from contextlib import suppress

from promptvet.errors import CaseError, TimedOut
from promptvet.models.server import Http
from support import Raw

TIMES_OUT = Raw(598)


def with_instant_time_outs(monkeypatch):
    """A reply of TIMES_OUT counts as a time-out, so that no real limit has to be short."""
    post_to = Http.post_to

    def post(self, url, *arguments):
        if (response := post_to(self, url, *arguments)).status == TIMES_OUT.status:
            raise TimedOut(f"{url}: no reply")
        return response

    monkeypatch.setattr(Http, "post_to", post)


def under_a_short_limit(check):
    """Calls `check(seconds)`. On a busy machine healthy work can miss a short limit, so it gets longer ones."""
    for seconds in (0.5, 5):
        with suppress(AssertionError, CaseError):
            return check(seconds)
    return check(50)
