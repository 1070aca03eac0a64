import pytest
from hypothesis import given
from hypothesis import strategies as st

from promptvet.outputs.report.prompt_change import prompt_changes, word_diff
from promptvet.search.recipe import Example, Part
from promptvet_metrics import Case

TEXTS = st.lists(st.sampled_from(["be", "brief", "a", " ", " ", "\n", "\r\n", ".", "退", "款"])).map("".join)
EXAMPLES = tuple(Example(Case(name, f"ticket {name}"), "billing\nat once") for name in "ab")


def changed(pieces):
    return [(each.kind, each.text) for each in pieces if each.kind != "same"]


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
        "Route the ticket.\n\nInput: {{input}}\nOutput:",
        [{"role": "system", "content": "Route the ticket."}],
        [{"role": "system", "content": "Route the ticket."}, {"role": "user", "content": "Ticket: {{input}}"}],
    ],
)
def test_the_examples_that_a_search_adds_stand_apart_from_the_wording(base):
    (change,) = prompt_changes({"p": base}, {"p": Part(base, ("Be brief.",), EXAMPLES).build()})
    assert change.counts == (0, 2)
    assert "".join(text for _, text in changed(change.wording)).strip() == "Be brief."
    assert "ticket b" in change.examples[0].text


def test_a_long_unchanged_start_is_folded_so_that_the_change_is_in_view():
    start = "Always be kind. " * 200
    (change,) = prompt_changes({"p": f"{start}Say yes.", "q": "x"}, {"p": f"{start}Say no.", "q": "x"})
    assert len("".join(each.text for each in change.wording if not each.is_folded)) < 120
    assert "".join(each.text for each in change.wording if each.kind != "added") == f"{start}Say yes."
