import threading

import pytest

from promptvet.errors import EvaluationError
from promptvet.evaluation.evaluator import Pool
from support import PATIENCE_SECONDS


@pytest.fixture
def pool():
    yield (pool := Pool(1000, lambda done, total: None))
    pool.close()


def test_no_more_threads_start_than_there_are_items():
    before = threading.active_count()
    pool = Pool(1000, lambda done, total: None)
    assert max(pool.map(lambda _: threading.active_count(), range(4))) <= before + 4
    pool.close()


def test_every_item_has_a_thread_and_later_items_reuse_them(pool):
    together = threading.Barrier(3)

    def own_thread(_):
        together.wait(PATIENCE_SECONDS)
        return threading.current_thread()

    assert set(pool.map(own_thread, range(3))) == set(pool.map(own_thread, range(3)))


def test_a_machine_that_runs_out_of_threads_says_what_to_lower(pool, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pytest.raises(EvaluationError, match=r"Lower `run\.concurrency`"):
        pool.map(str, range(3))
