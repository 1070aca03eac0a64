"""Numbers as models write them. Each style spells a number in its own way, and the reader must get it back."""

from decimal import Decimal

import pytest
from cn2an import an2cn
from hypothesis import example, given
from hypothesis import strategies as st

from promptvet_metrics import Case, Transcript, build_metric
from promptvet_metrics.numerals import numbers_in


def scored(kind, output, expected=None, context=None, messages=()):
    case = Case("c", "q", expected, {"context": context})
    return build_metric({"type": kind}).score(case, Transcript(output, list(messages))).value


def grouped(separator):
    return lambda number: f"{number:,}".replace(",", separator)


def by_ten_thousands(gap):
    def spell(number):
        parts = zip((number // 10**8, number // 10**4 % 10**4), "亿万", strict=True)
        words = [word for size, scale in parts if size for word in (str(size), scale)]
        return gap.join([*words, f"{number % 10**4:04}"])

    return spell


LATEX_SEPARATORS = [",", r"\,", "{,}", r",\!", r"\;", r"\ ", r"{,}\,", "~", " ", r"\thinspace ", r"\text{,}", ""]
LATEX_FRAMES = [r"\boxed{#}", r"$\boxed{\$#}$", r"\[ \boxed{\textbf{#}\text{ 元}} \]", r"\boxed{#\,\mathrm{m}^2}"]
CHINESE = {
    "common": an2cn,
    "financial": lambda number: an2cn(number, "up"),
    "traditional": lambda number: an2cn(number, "up").translate(str.maketrans("贰叁陆万亿", "貳參陸萬億")),
    "with 两": lambda number: an2cn(number).replace("二千", "两千").replace("二百", "两百"),
    "no 零 before thousands": lambda number: (
        an2cn(number).replace("亿零", "亿") if number % 10**8 > 9 else an2cn(number)
    ),
    "figures and scales": by_ten_thousands(""),
    "spaced figures and scales": by_ten_thousands(" "),
    "Chinese comma": grouped("，"),
    "narrow space": grouped("\u202f"),
    "space": grouped(" "),
    "full width": lambda number: f"{number:,}".translate(str.maketrans("0123456789,", "０１２３４５６７８９，")),
}
FRAGMENTS = [*"0134,./½两个半年 ", "234", " and ", "a ", "half ", "two ", "million ", "quarters ", "dozen ", "小时"]
# Many zeros, since those are where spellings differ.
NUMBERS = st.lists(st.sampled_from("0000123456789"), min_size=2, max_size=13).map(
    lambda digits: int("".join(digits)) + 11
)


@pytest.mark.parametrize("separator", LATEX_SEPARATORS)
@given(NUMBERS, st.sampled_from(LATEX_FRAMES), st.sampled_from(["", ".5", ".07"]), st.sampled_from(["", "-", "{-}"]))
def test_a_number_in_latex_is_read_back(separator, number, frame, decimals, sign):
    text = frame.replace("#", sign + grouped(separator)(number) + decimals)
    assert numbers_in(text) == [Decimal(f"{sign.strip('{}')}{number}{decimals}")]


@pytest.mark.parametrize("style", CHINESE)
@example(100_009_012, "共#元")
@given(NUMBERS, st.sampled_from(["共#元", "共 # 元。", "答案是#", "合计：￥#", "总共#个"]))
def test_a_number_in_chinese_is_read_back(style, number, frame):
    assert numbers_in(frame.replace("#", CHINESE[style](number))) == [number]


@given(NUMBERS, st.integers(1, 999), st.sampled_from(["", "负", "負", "零下", "－", "−"]))
def test_a_signed_chinese_decimal_is_read_back(number, decimals, sign):
    text = f"{sign}{an2cn(number)}点{an2cn(decimals, 'direct')}"
    assert numbers_in(text) == [Decimal(f"{'-' if sign else ''}{number}.{decimals}")]


@given(st.integers(100, 10**10))
def test_a_sum_on_an_invoice_is_read_back(fen):
    amount = Decimal(fen) / 100
    assert numbers_in(f"人民币{an2cn(str(amount), 'rmb')}") == [amount]


@given(
    st.integers(1, 99), st.integers(2, 99), st.sampled_from([r"\frac{A}{B}", r"\dfrac{A}{B}", r"\boxed{A/B}", "分之"])
)
def test_a_fraction_is_read_as_its_value(above, below, form):
    text = form.replace("A", str(above)).replace("B", str(below))
    assert numbers_in(an2cn(below) + form + an2cn(above) if form == "分之" else text) == [Decimal(above) / below]


@given(
    st.integers(10, 99), st.integers(-12, 12), st.sampled_from([r"A \times 10^{B}", r"A\cdot10^{B}", "A×10^B", "AeB"])
)
def test_scientific_notation_is_read_as_its_value(tenths, power, form):
    assert numbers_in(form.replace("A", str(tenths / 10)).replace("B", str(power))) == [
        Decimal(f"{tenths}e{power - 1}")
    ]


@given(st.text("0123456789零一两五十百千万亿点分之又元角块负米，, .-^e{}\\", max_size=30), st.booleans())
def test_any_text_can_be_read(text, apart):
    assert all(number.is_finite() for number in numbers_in(text, apart=apart))


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("两千米，一万二千米，三千五百米", "2000 12000 3500"),
        ("5千米，十五千米，一百二十千米，三点五千米，五千克，两千千克，一万千米", "5 15 120 3.5 5 2000 10000"),
        ("一亿九千零一十二，一亿零九千，十万零一千，一万二千亿，1.5万亿", "100009012 100009000 101000 12e11 15e11"),
        ("一万一，三百五，两万五，3万5，一亿二，3万五千", "11000 350 25000 35000 12e7 35000"),
        ("九十分，一百分，三百分钟，3个百分点，廿五", "90 100 300 3 25"),
        ("五十多万，3个亿，**1.2**万，3.5 千万", "5e5 3e8 12000 35e6"),
        ("百分之百，负百分之五，百分之零点五，一又二分之一，十分之一", "100 -5 0.5 1.5 0.1"),
        ("一万两万，三四百", "10000 20000 400"),
        ("12元5角，五元零五分，三块零五，一块五", "12.5 5.05 3.05 1.5"),
        ("负一，-1.2万，-￥5，¥-5，-US$5，负 3", "-1 -12000 -5 -5 -5 -3"),
        ("3万-5万，3元-5元，3胜2负1平", "30000 50000 3 5 3 2 1"),
        ("12，400", "12400"),
        ("花了125，400元", "125400"),
        ("有100，200，300元三档", "100 200 300"),
        ("房间101，102，103", "101 102 103"),
        ("分别是12，400", "12 400"),
        ("iPhone 15，256GB", "15 256"),
        ("12:30，100元", "12 30 100"),
        ("It is 12 400, in 5 100-metre runs", "12400 5 100"),
        ("12'400, ₹1,24,000", "12400 124000"),
        (r"3.141\,592, 45^\circ, 12\%, x_1 = - 5", "3.141592 45 12 -5"),
        (r"-\frac12, 3\tfrac{1}{4}, \frac{-3}{4}, \frac{1{,}000}{8}, \frac{1}{0}", "-0.5 3.25 -0.75 125 1 0"),
        (r"\$1.5\text{ million}, 1.2\,\text{万}, -\$5, \approx-3, $2.5$万", "15e5 12000 -5 -3 25000"),
        (r"2^{10}, 3×10⁸, 3\sqrt{4}, 9\text{ cm}^{3}", "1024 3e8 6 9"),
        ("3/4, a1e5, 550e8400-e29b", "0.75 1 5 550 8400 29"),
    ],
)
def test_spellings(text, numbers):
    assert numbers_in(text) == [Decimal(number) for number in numbers.split()]


SPELT = [(r"\boxed{12\,400}", 12400, 400), ("共 12，400 元", 12400, 400), ("一亿九千零一十二", 100009012, 9012)]


@pytest.mark.parametrize(("output", "right", "wrong"), [*SPELT, ("两千米", 2000, 2), ("第3次是零点五", 0.5, 3)])
def test_number_compares_the_whole_number(output, right, wrong):
    assert scored("number", output, right) == 1
    assert scored("number", output, wrong) == 0


@pytest.mark.parametrize(("output", "right", "wrong"), SPELT)
def test_grounded_numbers_compares_the_whole_number(output, right, wrong):
    assert scored("grounded-numbers", output, context=f"{right}") == 1
    assert scored("grounded-numbers", output, context=f"12 or {wrong}") == 0
    assert scored("grounded-numbers", f"{wrong}", context=output) == 0


@pytest.mark.parametrize("result", [12400, "12,400", "¥12,400.00", "1.24万元"])
@pytest.mark.parametrize(("output", "value"), [(r"\boxed{12\,400}", 1), ("共 12，400 元", 1), ("112,400", 0)])
def test_a_tools_amount_is_found_in_any_spelling(result, output, value):
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "price", "arguments": "{}"}}]}
    messages = [call, {"role": "tool", "tool_call_id": "1", "content": f'{{"total": "{result}"}}'}]
    assert scored("tool-result-used", output, "total", messages=messages) == value


@pytest.mark.parametrize(
    ("output", "context"),
    [("尺码42，399元", "size 42, price 399"), ("399元", "尺码42，399元"), (r"\frac{1}{3}", "1/3"), ("两千米", "2 km")],
)
def test_what_can_be_read_two_ways_is_grounded_by_either(output, context):
    assert scored("grounded-numbers", output, context=context) == 1


def test_a_boxed_answer_counts_over_a_later_number():
    assert scored("number", r"So \boxed{42}, as step 3 shows.", 42) == 1


def test_a_thin_space_does_not_part_a_sign_from_its_number():
    assert numbers_in(r"\(-\,5\), x = -\;7, and 9 -\,2") == [-5, -7, 9, 2]


@given(
    st.integers(1000, 10**12),
    st.integers(1, 99),
    st.sampled_from([",.", ".,", " ,", "\u00a0,", "'.", "’,"]),
    st.sampled_from(["#", "It costs # €.", "Summe: #"]),
)
def test_any_grouping_and_decimal_marks_are_read_back(whole, cents, marks, frame):
    text = frame.replace("#", f"{grouped(marks[0])(whole)}{marks[1]}{cents:02}")
    assert numbers_in(text) == [whole + Decimal(cents) / 100]


@given(st.integers(1, 99), st.sampled_from(["#个半小时", "#个半月", "#年半", "#岁半"]))
def test_a_half_is_added_to_the_number_before_it(whole, frame):
    for text in (frame.replace("#", an2cn(whole)), frame.replace("#", str(whole)), f"{whole} and a half", f"{whole}½"):
        assert numbers_in(text) == [whole + Decimal("0.5")]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join))
def test_any_text_grounds_itself(text):
    assert scored("grounded-numbers", f"a {text}", context=f"a {text}") == 1


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("1,2,3", "1 2 3"),
        ("25,50,100 at (3,4)", "25 50 100 3 4"),
        ("3/4/2024, 03/04, 2024/25, 24/7, May 5,2024", "3 4 2024 3 4 2024 25 24 7 5 2024"),
        ("+33 612 345 678, 555-123-4567, 138 1234 5678", "33 612 345 678 555 123 4567 138 1234 5678"),
        ("v1.2.3 at 192.168.100.200", "1.2 3 192.168 100.2"),
        ("三点半，上半年，99元半价，等了半天，半斤八两", "99"),
        ("half past three, a third party, the last three quarters, the other half", ""),
    ],
)
def test_dates_versions_lists_and_idioms_are_not_one_number(text, numbers):
    assert numbers_in(text) == [Decimal(number) for number in numbers.split()]


@pytest.mark.parametrize(
    ("output", "context"),
    [("134 cases", "7/134 passed"), ("size 38", "sizes 38/39"), ("4 out of 5", "rated 4/5"), ("25", "id,price\n7,25")],
)
def test_one_of_a_pair_of_numbers_is_grounded(output, context):
    assert scored("grounded-numbers", output, context=context) == 1
