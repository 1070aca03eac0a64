import json

from hypothesis import given
from hypothesis import strategies as st

from promptvet.cases.generation.plan import KIND_WEIGHTS, Cell, CoveragePlan, objects_with
from promptvet.cases.generation.writing import orders


@given(st.lists(st.text(), min_size=1, max_size=5), st.sampled_from([None, 2]), st.data())
def test_a_reply_that_is_cut_anywhere_gives_the_whole_objects_before_the_cut(texts, indent, data):
    objects = [{"input": each} for each in texts]
    reply = json.dumps({"cases": objects}, indent=indent, ensure_ascii=False)
    found = objects_with(["input"], reply[: data.draw(st.integers(0, len(reply)))])
    assert found == objects[: len(found)]
    assert objects_with(["input"], f"Here:\n{reply[:-1]}") == objects


def test_half_of_an_emoji_is_mended():
    assert objects_with(["input"], '{"input": "a\\ud83d"}') == [{"input": "a?"}]


@given(st.integers(1, 12), st.integers(1, 150))
def test_the_orders_add_up_and_reach_every_cell_before_any_gets_two(topics, count):
    cells = [Cell(str(n), "rule", "", kind, "") for n in range(topics) for kind in KIND_WEIGHTS]
    allotted = CoveragePlan(cells, "", []).allot(count, {})
    sizes = [order.total() for order in orders(allotted, 25)]
    assert len(allotted) == min(count, len(cells))
    assert sum(sizes) == count
    assert max(sizes) <= min(25, min(sizes) + 1)
