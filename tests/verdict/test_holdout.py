"""Which cases are held out and unseen, with no experiment file and past runs in memory."""

from dataclasses import replace

import pytest

from fakes import FakePastRuns, identity_with
from promptvet.cases.identity import input_hash
from promptvet.cases.lock import Lock, open_lock
from promptvet.config.prompts import Candidate
from promptvet.verdict.holdout import Splitter, UnseenCases
from promptvet_metrics import Case
from support import arguments_of, kinds

IDENTITY = identity_with()


def cases(numbers, **fields):
    return [Case(f"t{n}", f"ticket number {n} needs a team", fields=fields) for n in numbers]


def ids(cases):
    return {case.id for case in cases}


def hashes(cases):
    return {case.id: input_hash(case) for case in cases}


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def splitter(tmp_path, warnings):
    return Splitter(IDENTITY, Lock(), tmp_path / "own.lock", FakePastRuns(), warnings.append)


def test_a_split_is_placed_in_the_lock_and_written_nowhere(splitter, tmp_path):
    split = splitter.split(cases(range(20)), [])
    assert (len(split.train), len(split.holdout)) == (10, 10)
    assert (splitter.lock.train, splitter.lock.holdout) == (hashes(split.train), hashes(split.holdout))
    assert list(tmp_path.iterdir()) == []


def test_more_cases_move_none_that_has_a_side(splitter):
    before, after = splitter.split(cases(range(20)), []), splitter.split(cases(range(60)), [])
    assert ids(before.train) < ids(after.train)
    assert ids(before.holdout) < ids(after.holdout)


@pytest.mark.parametrize("known_by", ["their keys", "near copies"])
def test_what_any_search_has_had_in_train_stays_there(splitter, warnings, known_by):
    searched = cases(range(10))
    if known_by == "their keys":
        splitter.past.keys = IDENTITY.keys(searched)
    else:
        splitter.past.train = [replace(case, input=f"{case.input}!") for case in searched]
    assert ids(splitter.split(cases(range(20)), []).train) == ids(searched)
    assert arguments_of(warnings, "warning.inherited_sides") == {"count": 10}


@pytest.mark.parametrize("first", ["a.lock", "z.lock"])
def test_where_two_experiments_disagree_a_case_is_train(splitter, tmp_path, first):
    disputed = hashes(cases(range(10)))
    with open_lock(tmp_path / first) as lock:
        lock.place(disputed, hashes(cases([99])))
    with open_lock(tmp_path / "m.lock") as lock:
        lock.place({}, disputed)
    assert ids(splitter.split(cases(range(20)), []).train) == set(disputed)


def test_an_experiment_that_holds_nothing_out_keeps_no_case_in_train(splitter, tmp_path, warnings):
    with open_lock(tmp_path / "eval-only.lock") as lock:
        lock.place(hashes(cases(range(20))), {})
    assert (len(splitter.split(cases(range(20)), []).holdout), warnings) == (10, [])


def test_a_held_out_case_that_becomes_a_draft_counts_as_train(splitter, warnings):
    demoted = splitter.split(cases(range(20)), []).holdout[0]
    others = [case for case in cases(range(20)) if case != demoted]
    split = splitter.split([*others, replace(demoted, fields={"promptvet_status": "draft"})], [])
    assert (demoted.id in ids(split.train), kinds(warnings)) == (True, ["warning.drafts_in_train"])


def test_fresh_cases_repeat_nothing_that_was_seen_and_are_no_drafts(splitter):
    repeats = [Case("near", "Ticket number 0 needs a team!"), *cases([1])]
    barred = cases([2], promptvet_status="draft") + cases([3], promptvet_source="t0")
    given = [*repeats, *barred, *cases([4])]
    unseen = splitter.unseen_among(given, train=cases([0]), train_keys=IDENTITY.keys(cases([1])))
    assert unseen == UnseenCases(cases([4]), repeats=2, ineligible=2)


def unquoted(old, new, held_out, identity=IDENTITY):
    return UnseenCases(held_out).without_quoted(Candidate({"main": old}), Candidate({"main": new}), identity)


def test_a_quoted_case_is_given_away_with_its_group():
    by_customer = identity_with(cases={"path": "c.csv", "group_by": "customer"})
    held_out = cases([1, 2], customer="a") + cases([3], customer="b")
    unseen = unquoted("Route it.", "Route it. Mind that ticket number 1 needs a team.", held_out, by_customer)
    assert (ids(unseen.cases), unseen.repeats) == ({"t3"}, 2)


def test_a_case_that_the_baseline_quotes_too_favours_neither_side():
    old = "Mind that ticket number 1 needs a team."
    assert unquoted(old, f"{old}\nBe brief.", cases([1])) == UnseenCases(cases([1]))
