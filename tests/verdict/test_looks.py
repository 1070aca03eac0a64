from hypothesis import given
from hypothesis import strategies as st

from promptvet.cases.identity import CaseIdentity, input_hash
from promptvet.cases.lock import Lock, read_lock
from promptvet.config.files import to_json
from promptvet.config.settings import Settings
from promptvet.verdict.looks import Looks, alpha_at
from promptvet_metrics import Case

SETTINGS = Settings.model_validate(
    {"prompt": "p.md", "model": "openai/m", "cases": {"path": "c.csv"}, "metrics": {"correct": {"type": "equals"}}}
)


def cases(numbers, ending=""):
    return [Case(str(n), f"question {n}{ending}") for n in numbers]


def looks(lock=None, beside=()):
    return Looks(CaseIdentity(SETTINGS, [], by_input=False), lock or Lock(format=2), beside, past=[])


def after_looks(count, at):
    counter = looks()
    for number in range(count):
        counter.add("run", at, f"finalist {number}", f"evidence {number}")
    return counter


def test_each_new_finalist_is_a_further_look():
    assert after_looks(3, cases(range(10))).next_number(cases(range(10))) == 4


def test_an_exact_repeat_keeps_its_number_and_adds_nothing():
    counter = after_looks(3, cases(range(10)))
    assert counter.add("again", cases(range(10)), "finalist 1", "evidence 1") == 2
    assert counter.next_number(cases(range(10))) == 4


def test_the_count_restarts_once_half_of_the_cases_are_new():
    counter = after_looks(3, cases(range(10)))
    assert [counter.next_number(cases(range(start, start + 10))) for start in (4, 5)] == [4, 1]


def test_the_same_finalist_on_new_cases_is_a_further_look():
    assert after_looks(1, cases(range(10))).add("run", cases(range(10, 20)), "finalist 0", "more evidence") == 2


def test_a_look_at_other_cases_leaves_the_count_of_these_alone():
    counter = after_looks(3, cases(range(10)))
    counter.add("run", cases(range(10, 99)), "another", "other evidence")
    assert counter.next_number(cases(range(10))) == 4


def test_punctuation_makes_no_case_new():
    assert after_looks(2, cases(range(10))).next_number(cases(range(10), ending="！")) == 3


def test_a_lock_beside_this_one_counts():
    assert looks(beside=[after_looks(2, cases(range(10))).lock]).next_number(cases(range(10))) == 3


def test_a_lock_of_format_1_keeps_its_count(tmp_path):
    earlier = [{"run": "run", "date": "2026-01-02", "number": n, "evidence": str(n)} for n in (1, 2, 3)]
    stored = {"format": 1, "looks": earlier, "looked_at": [input_hash(case) for case in cases(range(10))]}
    (tmp_path / "old.lock").write_text(to_json(stored))
    counter = looks(read_lock(tmp_path / "old.lock"))
    assert counter.next_number(cases(range(10))) == 4
    assert counter.add("again", cases(range(10)), "finalist", "2") == 2


@given(st.lists(st.sets(st.integers(0, 30), min_size=1), min_size=1, max_size=12))
def test_one_finalist_never_gets_twice_alpha_in_all(sets):
    counter = looks()
    numbers = [counter.add("run", cases(each), "finalist", f"evidence {index}") for index, each in enumerate(sets)]
    assert sum(alpha_at(number, 0.05) for number in numbers) < 0.1
