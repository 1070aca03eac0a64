"""Cases that are given in Python read as they would from a file."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import promptvet
from in_python import router
from promptvet import InputError
from promptvet.config.rows import Rows
from promptvet.runs.preflight.loading import open_experiment
from support import kinds, tickets


def rows_in(cases):
    return [json.loads(line) for line in Rows.of(cases, "cases").content.splitlines()]


def cases_of(cases, **keys):
    return sorted(open_experiment(router(cases=cases, **keys), searching=False).cases.all, key=lambda case: case.id)


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ([7, None], [7, None]),
        ([0.5, np.nan], [0.5, None]),
        ([1.0, 2.5], [1.0, 2.5]),
        (pd.array([7, pd.NA], dtype="Int64"), [7, None]),
        (pd.array([True, pd.NA], dtype="boolean"), [True, None]),
        (pd.array(["退货", pd.NA], dtype="string"), ["退货", None]),
        (pd.Categorical(["a", None]), ["a", None]),
        (np.array([0.1, np.nan], dtype="float32"), [0.1, None]),
        (pd.array([0.1, None], dtype="Float32"), [0.1, None]),
        (pd.to_datetime(["2025-01-31", None]), ["2025-01-31", None]),
        (pd.to_datetime(["2025-01-31 09:30", None]), ["2025-01-31T09:30:00", None]),
        ([np.array(["a", "b"]), np.array([1.5, np.nan])], [["a", "b"], [1.5, None]]),
        ([{"n": np.int64(3), "ok": np.bool_(True)}, {"n": pd.NA}], [{"n": 3, "ok": True}, {"n": None}]),
        (pd.array([np.datetime64("NaT", "s"), np.str_("a")], dtype=object), [None, "a"]),
    ],
)
def test_a_column_has_the_values_that_a_file_would(column, values):
    assert json.dumps([row["x"] for row in rows_in(pd.DataFrame({"x": column}))]) == json.dumps(values)


def test_integers_stay_so_in_records_and_after_the_gap_is_dropped():
    frame = pd.DataFrame({"x": [7, None]})
    assert json.dumps(rows_in(frame.to_dict("records"))) == '[{"x": 7}, {"x": null}]'
    assert json.dumps(rows_in(frame.dropna())) == '[{"x": 7}]'
    assert json.dumps(rows_in([{"x": 7.0}])) == '[{"x": 7.0}]'


@given(
    st.lists(
        st.fixed_dictionaries({"text": st.none() | st.text(), "count": st.none() | st.integers(-(2**53), 2**53)}),
        min_size=1,
    )
)
def test_rows_come_back_from_a_frame_as_they_went_in(rows):
    assert json.dumps(rows_in(pd.DataFrame(rows)), sort_keys=True) == json.dumps(rows, sort_keys=True)


def test_a_frame_gives_the_cases_of_its_file_whatever_its_index(project):
    rows = tickets(range(12), order=lambda n: n or None)
    from_file = cases_of(project.write("cases.jsonl", rows))
    frame = pd.DataFrame(rows)
    for cases in (rows, iter(rows), frame, frame.iloc[::-1], frame.set_index("id"), frame.set_axis([5] * 12)):
        assert cases_of(cases) == from_file


def test_the_cases_are_copied():
    rows = tickets(range(9))
    experiment = router(cases=rows)
    rows.clear()
    assert promptvet.validate(experiment).cases == 9


def test_examples_of_dspy_name_their_own_columns():
    from dspy import Example

    (case,) = cases_of([Example(question="2 + 2?", answer=4).with_inputs("question")])
    assert (case.input, case.expected) == ("2 + 2?", 4)
    (case,) = cases_of({"path": [Example(q="2 + 3?", a="5", b="x")], "columns": {"input": "q", "expected": "a"}})
    assert (case.input, case.expected, case.fields["b"]) == ("2 + 3?", "5", "x")


@pytest.mark.parametrize(
    ("cases", "fragment"),
    [
        (pd.DataFrame({"input": ["a", None]}, index=[10, 20]), 'cases.loc[20]: "input" is empty'),
        (pd.DataFrame({"question": ["a"]}), "Set `cases.columns.input`"),
        ([{"input": "a"}, 3], "cases[1]: is not a case"),
        ([{"id": 1, "input": "a"}, {"id": 1, "input": "b"}], "is also used at cases[0]"),
        ([{"input": "\ud800"}], "cases:1"),
        ([], "holds no cases"),
        (pd.DataFrame(), "holds no cases"),
    ],
)
def test_a_bad_row_is_named(cases, fragment):
    with pytest.raises(InputError) as caught:
        cases_of(cases)
    assert fragment in str(caught.value)


def test_what_no_file_could_hold_is_refused():
    endless = {}
    endless["next"] = endless
    for cases, kind in [
        ([{"input": "a", "check": len}], "python.not_data"),
        ([endless], "python.not_data"),
        (pd.DataFrame([[1, 2]], columns=["input", "input"]), "python.repeated_column"),
    ]:
        with pytest.raises(InputError) as caught:
            router(cases=cases)
        assert kinds(caught.value.problems) == [kind]
