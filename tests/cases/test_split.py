from collections import Counter
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from promptvet.cases.identity import near_duplicates
from promptvet.cases.lock import Lock
from promptvet.cases.split import split_cases
from promptvet.config.settings import Cases
from promptvet_metrics import Case
from support import tickets


def cases(numbers):
    return [Case(f"c{n}", f"text {n}", "abc"[n % 3], {"kind": n % 2, "customer": n // 4}) for n in numbers]


def held_out(cases, lock=None, group_of=lambda case: case.id, **settings):
    return split_cases(cases, Cases(path="x", **settings), group_of, lock or Lock()).holdout


@pytest.mark.parametrize(("total", "held"), [(1, 0), (20, 10), (60, 30), (80, 30), (200, 60)])
def test_the_default_is_30_percent_raised_toward_30_cases_but_never_past_half(total, held):
    assert len(held_out(cases(range(total)))) == held


def test_labels_and_slices_are_stratified():
    held = held_out(cases(range(120)), holdout=0.25, slices=["kind"])
    assert set(Counter((case.expected, case.fields["kind"]) for case in held).values()) == {5}


def test_a_group_never_straddles_the_split():
    held = held_out(cases(range(120)), group_of=lambda case: str(case.fields["customer"]))
    assert list(Counter(case.fields["customer"] for case in held).values()) == [4] * 9


@given(st.lists(st.lists(st.integers(0, 90), min_size=1, unique=True), min_size=2, max_size=5))
def test_adding_deleting_and_reordering_moves_no_case(versions):
    lock, sides = Lock(), {}
    for numbers in versions:
        held = {case.id for case in held_out(cases(numbers), lock)}
        for case in cases(numbers):
            assert sides.setdefault(case.id, case.id in held) == (case.id in held)


def test_row_order_does_not_decide_the_first_split():
    assert held_out(cases(range(90))) == held_out(cases(reversed(range(90))))


def test_renumbered_cases_stay_on_their_side():
    lock = Lock()
    before = {case.input for case in held_out(cases(range(90)), lock)}
    renamed = [Case(f"new{case.id}", case.input, case.expected) for case in cases(range(90))]
    assert {case.input for case in held_out(renamed, lock)} == before


def test_the_lock_file_keeps_the_split(project):
    project.configure(cases="train.jsonl")
    before = {case["id"] for case in project.eval("--split", "holdout").json["cases"]}
    project.write("train.jsonl", tickets(reversed(range(200))))
    after = {case["id"] for case in project.eval("--split", "holdout").json["cases"]}
    assert (len(before), len(after), {each for each in after if each < "t040"}) == (20, 60, before)


@pytest.mark.parametrize(("text", "advice"), [("<<<<<<< HEAD", "Restore it"), ('{"format": 99}', "Upgrade")])
def test_an_unreadable_lock_file_is_left_alone(project, text, advice):
    lock = project.write("experiment.lock", text)
    project.refuses("experiment.lock", advice)
    assert lock.read_text() == text


def near(cases):
    return near_duplicates({case.id: case.input for case in cases}, {case.id: "" for case in cases})


WORDINGS = st.builds(
    "{} {}{}".format,
    st.sampled_from(["where is my", "Where's my", "wheres my"]),
    st.sampled_from(["new bank card", "new bankcard", "new bank cart", "refund for this", "parcel today"]),
    st.sampled_from(["", "?", " 1", " 2"]),
)


@given(st.lists(st.lists(WORDINGS, min_size=1, unique=True), min_size=2, max_size=5))
def test_no_edit_moves_a_case_even_when_it_links_near_duplicates(versions):
    lock, sides = Lock(), {}
    for texts in versions:
        split = split_cases([Case(each, each) for each in texts], Cases(path="x"), lambda case: case.id, lock, near)
        for side, members in enumerate([split.train, split.holdout]):
            assert all(sides.setdefault(case.id, side) == side for case in members)


def test_near_duplicates_stay_on_one_side_when_they_come_together_or_later():
    first = [Case(f"a{n}", f"please tell me where order {n} has gone") for n in range(40)]
    second = [Case(f"b{n}", f"Please tel me where order {n} has gone!") for n in range(40)]
    for versions in ([first + second], [first, first + second]):
        lock = Lock()
        for each in versions:
            held = split_cases(each, Cases(path="x"), lambda case: case.id, lock, near).holdout
        assert set(Counter(case.id[1:] for case in held).values()) == {2}


@pytest.mark.parametrize(
    ("one", "other", "alike"),
    [
        ("我想退掉昨天买的那个台灯", "我想退掉昨天买的那台灯。", True),
        ("ＡＢＣ order", "abc  order!", True),
        ("my card has not arrived yet", "xy card has not arrived yet", True),
        ("where is order 1234 right now", "where is order 1235 right now", False),
        ("打开灯", "打开门", False),
        ("x" * 2000 + " who wrote this text?", "x" * 2000 + " summarise it briefly", False),
    ],
)
def test_what_counts_as_near(one, other, alike):
    assert near([Case("1", one), Case("2", other)]) == [["1", "2"]] * alike


@given(st.integers(), st.sampled_from([20, 40, 400]), st.sampled_from([None, [0, -1]]))
def test_typos_of_one_sentence_are_one_cluster(seed, count, places):
    random = Random(seed)
    for sentence, letters in [
        ("where has my parcel gone", "abcdefghijklmnop"),
        ("please cancel my order today", "abcdefghij0123456789"),
        ("我的快递到哪了", "天地玄黄宇宙洪荒日月盈昃"),
    ]:
        texts = []
        for _ in range(count):
            at = random.choice(places or range(len(sentence))) % len(sentence)
            texts.append(sentence[:at] + random.choice(letters) + sentence[at + random.randrange(2) :])
        assert list(map(len, near([Case(str(n), text) for n, text in enumerate(texts)]))) == [count]


@pytest.mark.parametrize(
    ("template", "values"),
    [
        ("Please book me a flight from {} to {} tomorrow morning", "Paris Lyon Rome Bern Bonn Oslo Riga Nice Lima"),
        ("请帮我订一张从{}到{}的火车票谢谢", "北京 南京 东京 上海 广州 杭州 苏州 郑州 福州 深圳 成都"),
        ("what is the price of product {}{}", "a b c d e f g h i j"),
    ],
)
def test_a_template_with_two_slots_is_no_family_of_typos(template, values):
    texts = [template.format(one, other) for one in values.split() for other in values.split()]
    assert near([Case(text, text) for text in texts]) == []


@pytest.mark.parametrize("template", ["帮我给{}经理打电话", "{}先生的快递到哪了", "帮我查一下客户小{}"])
@pytest.mark.parametrize("count", [20, 60])
def test_letters_that_all_differ_at_one_place_are_a_templates_values(template, count):
    texts = [template.format(chr(ord("王") + number)) for number in range(count)]
    assert all(len(cluster) < 5 for cluster in near([Case(text, text) for text in texts]))


def test_a_templates_cases_are_not_copies():
    assert near([Case(letter, f"what is the price of product {letter}") for letter in "abcdefghijklmnopqrst"]) == []


@given(st.lists(st.lists(st.integers(0, 40), min_size=1, unique=True), min_size=2, max_size=5))
def test_renumbering_the_rows_after_each_edit_moves_no_input(versions):
    lock, sides = Lock(), {}
    for numbers in versions:
        rows = [Case(str(index), f"text {number}") for index, number in enumerate(numbers)]
        held = {case.input for case in held_out(rows, lock)}
        assert all(sides.setdefault(case.input, case.input in held) == (case.input in held) for case in rows)
