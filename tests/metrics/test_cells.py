"""Lists and objects in cells, as Python and NumPy print them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from promptvet_metrics.records import from_cell, from_json

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8)


@given(st.lists(VALUES, max_size=4) | st.dictionaries(st.text(), VALUES, max_size=4))
def test_what_python_prints_is_read_back(value):
    assert from_cell(str(value)) == value


@given(st.lists(st.text()) | st.lists(st.integers(-999, 999)) | st.lists(st.booleans()))
def test_what_numpy_prints_is_read_back(items):
    array = np.array(items)
    assert from_cell(str(array)) == from_cell(str(list(array))) == array.tolist()


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("{'tags': array(['a', 'b'], dtype=object), 'price': nan}", {"tags": ["a", "b"], "price": None}),
        ("[[1.  2.5]\n [-3.   4. ]]", [[1, 2.5], [-3, 4]]),
        ("('a', 'b')", ["a", "b"]),
    ],
)
def test_nested_arrays_and_tuples_are_lists(cell, value):
    assert (from_cell(cell), from_json(cell)) == (value, cell)


@pytest.mark.parametrize(
    "cell",
    [
        "[see above]",
        "(1, 2)",
        "('a')",
        "[1 - 2]",
        "[0 1 ... 9]",
        "[len('a')]",
        "{'a': 1, **b}",
        "[" * 999 + "]",
    ],
)
def test_other_text_stays_text(cell):
    assert from_cell(cell) == cell
