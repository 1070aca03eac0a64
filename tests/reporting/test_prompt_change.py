from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from promptvet.config.templates import FormatSyntax
from promptvet.outputs.report.prompt_change import prompt_changes, word_diff
from promptvet.search.origins import Origin
from promptvet.search.recipe import Example, Part
from promptvet_metrics import Case

TEXTS = st.lists(st.sampled_from(["be", "brief", "a", " ", " ", "\n", "\r\n", ".", "退", "款"])).map("".join)
EXAMPLES = tuple(Example(Case(name, f"ticket {name}"), "billing\n\nOutput: at once\n\nKind regards") for name in "ab")


def changed(pieces):
    return [(each.kind, each.text) for each in pieces if each.kind != "same"]


def change_to(part):
    block = part.example_block()
    (change,) = prompt_changes({"p": part.base}, {"p": part.build()}, {"p": block} if block else {})
    return change


@given(TEXTS, TEXTS)
def test_a_diff_holds_both_texts_whole(old, new):
    pieces = word_diff(old, new)
    if old != new:
        assert "".join(each.text for each in pieces if each.kind != "added") == old
        assert "".join(each.text for each in pieces if each.kind != "removed") == new


@pytest.mark.parametrize(
    ("old", "new", "removed", "added"),
    [
        ("Refund within 30 days of delivery.", "Refund within 14 days of delivery.", "30", "14"),
        ("签收后七天内可以退款。", "签收后十五天内可以退款。", "七", "十五"),
        ("Sort the ticket into a queue.", "You are a router: name a team!", None, None),
    ],
)
def test_an_edit_shows_its_words_and_a_rewrite_shows_whole(old, new, removed, added):
    assert changed(word_diff(old, new)) == [("removed", removed or old), ("added", added or new)]


@pytest.mark.parametrize(
    "base",
    [
        "Route the ticket.\n",
        "请给工单分类。",
        "Route the ticket.\n\nExamples:\n\nInput: my own\nOutput: returns\n\nNever guess.",
        "Route the ticket.\n\nInput: {{input}}\nOutput:",
        [{"role": "system", "content": "Route the ticket."}],
        [{"role": "system", "content": "Route the ticket.\nTicket: {{input}}"}],
        [{"role": "system", "content": "Route the ticket."}, {"role": "user", "content": "Ticket: {{input}}"}],
    ],
)
def test_the_examples_that_a_search_adds_stand_apart_from_the_wording(base):
    change = change_to(Part(base, ("Be brief.",), EXAMPLES))
    assert change.counts == (0, 2)
    assert "".join(text for _, text in changed(change.wording)).strip() == "Be brief."
    assert "ticket b" in change.examples[0].text


ANSWERS = st.lists(st.sampled_from(["a", "{b}", "\n", "\n\n", "\r\n", "Output: ", "Examples:", "退"]), min_size=1).map(
    "".join
)


@given(
    st.lists(ANSWERS, min_size=1, max_size=3),
    st.sampled_from(
        [
            Part("Route it.\n"),
            Part("Route it.\nTicket: {input}\nTeam:", syntax=FormatSyntax()),
            Part(
                "Routes it.\n\n    Args:\n        text: It.\n    ",
                origin=Origin("docstring", "a.py::f.__doc__", margin="    "),
            ),
        ]
    ),
)
def test_no_answer_of_an_example_can_pass_for_wording(answers, part):
    examples = tuple(Example(Case(str(n), "ticket"), f"{answer}end") for n, answer in enumerate(answers))
    change = change_to(replace(part, examples=examples))
    (added,) = change.examples
    assert (change.wording, change.counts) == ([], (0, len(answers)))
    assert added.text.lstrip().startswith("Examples:") and added.text.endswith("end")


def test_text_that_only_looks_like_examples_is_shown_as_it_is():
    """So is the winner of an earlier release, which did not record where its examples are."""
    added = "\n\nExamples:\n\nInput: a\nOutput: b\nAlways promise a refund."
    (change,) = prompt_changes({"p": "Route it."}, {"p": f"Route it.{added}"}, {})
    assert (changed(change.wording), change.examples) == ([("added", added)], [])


def test_a_long_unchanged_start_is_folded_so_that_the_change_is_in_view():
    start = "Always be kind. " * 200
    (change,) = prompt_changes({"p": f"{start}Say yes.", "q": "x"}, {"p": f"{start}Say no.", "q": "x"}, {})
    assert len("".join(each.text for each in change.wording if not each.is_folded)) < 120
    assert "".join(each.text for each in change.wording if each.kind != "added") == f"{start}Say yes."
