"""How looks are counted, from the lock alone. Those that only the journal remembers are in test_evidence.py."""

from hypothesis import given
from hypothesis import strategies as st

from fakes import identity_with
from promptvet.cases.identity import input_hash
from promptvet.cases.lock import Lock, LockedLook, read_lock
from promptvet.config.files import to_json
from promptvet.verdict.locks import Locks
from promptvet.verdict.looks import LookCounter, alpha_at
from promptvet_metrics import Case

IDENTITY = identity_with()


def counter(lock, numbers, ending="", beside=()):
    cases = [Case(str(n), f"question {n}{ending}") for n in numbers]
    return LookCounter(cases, IDENTITY, Locks(lock, list(beside)), past=[])


def take_look(counter, run, finalist, evidence):
    number = counter.number_of(finalist, evidence)
    counter.add(LockedLook(run=run, date="", number=number, evidence=evidence, finalist=finalist))
    return number


def after_looks(count):
    """A lock that has had so many looks at the cases 0 to 9."""
    lock = Lock()
    for number in range(count):
        take_look(counter(lock, range(10)), f"run {number}", f"finalist {number}", f"evidence {number}")
    return lock


def test_each_new_finalist_is_a_further_look():
    assert counter(after_looks(3), range(10)).next_number == 4


def test_an_exact_repeat_keeps_its_number_and_adds_nothing():
    lock = after_looks(3)
    assert take_look(counter(lock, range(10)), "again", "finalist 1", "evidence 1") == 2
    assert lock == after_looks(3)


def test_the_count_restarts_once_half_of_the_cases_are_new():
    assert [counter(after_looks(3), range(start, start + 10)).next_number for start in (4, 5)] == [4, 1]


def test_the_fresh_cases_that_are_advised_are_just_enough_to_restart_the_count():
    lock = after_looks(3)
    fresh = counter(lock, range(13)).new_cases_needed
    assert [counter(lock, range(13 + added)).next_number for added in (fresh - 1, fresh)] == [4, 1]


def test_the_same_finalist_on_new_cases_is_a_further_look():
    assert take_look(counter(after_looks(1), range(10, 20)), "run", "finalist 0", "more evidence") == 2


def test_a_look_at_other_cases_leaves_the_count_of_these_alone():
    lock = after_looks(3)
    take_look(counter(lock, range(10, 99)), "run", "another", "other evidence")
    assert counter(lock, range(10)).next_number == 4


def test_punctuation_makes_no_case_new():
    assert counter(after_looks(2), range(10), ending="！").next_number == 3


def test_a_lock_beside_this_one_counts():
    beside = [after_looks(2)]
    assert counter(Lock(), range(10), beside=beside).next_number == 3
    assert take_look(counter(Lock(), range(10, 20), beside=beside), "run", "finalist 1", "more evidence") == 3


def test_a_lock_of_format_1_keeps_its_count(tmp_path):
    earlier = [{"run": "run", "date": "2026-01-02", "number": n, "evidence": str(n)} for n in (1, 2, 3)]
    looked_at = [input_hash(Case(str(n), f"question {n}")) for n in range(10)]
    (tmp_path / "old.lock").write_text(to_json({"format": 1, "looks": earlier, "looked_at": looked_at}))
    lock = read_lock(tmp_path / "old.lock")
    assert counter(lock, range(10)).next_number == 4
    assert take_look(counter(lock, range(10)), "again", "finalist", "2") == 2


@given(st.lists(st.sets(st.integers(0, 30), min_size=1), min_size=1, max_size=12))
def test_one_finalist_never_gets_twice_alpha_in_all(sets):
    lock = Lock()
    numbers = [
        take_look(counter(lock, cases), "run", "finalist", f"evidence {index}") for index, cases in enumerate(sets)
    ]
    assert sum(alpha_at(number, 0.05) for number in numbers) < 0.1
