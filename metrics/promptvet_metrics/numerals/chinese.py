"""Chinese numerals, alone or mixed with figures: 三百二十八, 叁佰, 1亿2000万, 三点五, 四分之三, 三块五."""

import re
from decimal import Decimal

from promptvet_metrics.numerals.figures import FIGURE, in_place

_DIGITS = str.maketrans("零一二三四五六七八九", "0123456789")
_SCALES = {"亿": 10**8, "万": 10**4, "千": 1000, "百": 100, "十": 10}
_COMMON_FORMS = str.maketrans(
    dict(
        zip(
            "〇壹两兩贰貳叁叄肆伍陆陸柒捌玖拾佰仟萬億點塊圓圆",
            "零一二二二二三三四五六六七八九十百千万亿点块元元",
            strict=True,
        )
    )
    | {"廿": "二十", "卅": "三十"}
)

_DIGIT = "[一二三四五六七八九]"
_ANY_DIGIT = "[零一二三四五六七八九]"
_NOT_AFTER_NUMERAL = r"(?<![\d零一二两三四五六七八九十百千万亿])"
_LOOK_ALIKES = re.compile(
    r"一五一十|一点一[点滴]|双十[一二]|十一(?=假|长假|黄金周)|零[件售食]|[大登][陆陸]|[陆陸][续續]|[队隊]伍|收拾"
    r"|(?:[唯统]一|(?:周|星期|礼拜)[一二三四五六])(?![百千万十])"
    rf"|{_NOT_AFTER_NUMERAL}(?:十分(?![钟鐘之])|万一(?![百千万十]))|(?<![十百千万零])一[起下定般些直样切旦致会共]"
    # After a figure or a scale, 两 is the weight.
    r"|(?<=[\d十])两(?![百千万亿])|百(?=分[比点位率制号])"
)
_RESPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"[参參](?=[十百千万亿])|(?<=[十百千万零])[参參](?=[元角分])", "三"),
        (rf"(?<={_ANY_DIGIT})[○Ｏ]", "零"),
        (r"(?<!\d)(\d)\.(\d) ?折", r"\1\2折"),
        (rf"(?<![ 几数多余]){_NOT_AFTER_NUMERAL}([百千万][元块])|(?<=百分之)(百)", r"一\1\2"),
        (rf"(?<=[\d十百千]) ?[多余](?=[万亿])|(?:(?<=[\d十百千])|(?<={_DIGIT})) ?个(?=亿)", ""),
    ]
]
# 千 starts a unit in 5千米, 十五千米 and 五千克. It is a thousand in 两千米 and 一万二千克.
_KILO = re.compile(r"千(?=[米克瓦卡焦帕赫伏])")
_THOUSANDS = re.compile(rf"(?:(?:{_NOT_AFTER_NUMERAL}(?<!点){_DIGIT}(?=千米))|[万亿]零?[\d一二三四五六七八九])(?=千)")
# Models put spaces round figures: 1 亿 2000 万.
_SPACED = re.compile(r"(?<![\d.])\d++(?: [千万亿] \d{1,4}(?![\d.]| ?[年月日]))+")

_TIMES = rf"(?:{_DIGIT}|{FIGURE})"
_SECTION = (
    rf"(?=[\d.十]|{_DIGIT})(?:{_TIMES} ?千零?)?(?:{_TIMES} ?百零?)?(?:{_DIGIT}?十)?"
    rf"(?:{_DIGIT}|(?<!十){FIGURE})?(?<=[\d一二三四五六七八九十百千])"
)
_BELOW_YI = rf"{_SECTION}(?: ?万(?:零?{_SECTION})?)?"
_WHOLE = rf"{_BELOW_YI}(?: ?亿(?:零?{_BELOW_YI})?)?(?![百千万亿])"
_NUMERAL = re.compile(
    rf"(?:(?P<spelt>{_ANY_DIGIT}{{2,}}+)(?![十百千万亿])|(?P<whole>{_WHOLE}|零(?!下)))"
    rf"(?:(?<!\d)点(?P<decimals>{_ANY_DIGIT}++)(?![十分刻])(?P<scale>[百千]?万?亿?))?"
)
_ENDS_IN_SHORT_FORM = re.compile(r"([百千万亿])[1-9]$")
_UNIT = re.compile("元|块钱|块[二三四五六七八九]|美元|欧元|折|年|周|个月|小时|分钟|倍|分之|又.{1,8}分之")
# After 一 these are seldom amounts: 一块儿, 美好的一天.
_LESSER_UNIT = re.compile("[块毛角天日岁斤]|个工作日|公里|公斤|…[克米]")
_BEFORE_AMOUNT = ("分之", "负", "負", "零下")

_PER_HUNDRED = re.compile(r"(?<!\d)[百千万]分之 ?")
_FRACTION = re.compile(rf"(?<![\d.])(?:(\d++) ?又 ?)?(\d++) ?分之 ?({FIGURE})")
_CENT = r"[\d一二三四五六七八九]"
_PRICE = re.compile(
    rf"(?<![\d.])(\d++) ?[块元] ?(?:[零0]? ?({_CENT}) ?[毛角](?: ?({_CENT})(?: ?分|(?!\w)))?"
    rf"|[零0] ?({_CENT})(?: ?分|(?!\w))|({_CENT})(?! ?\w|[.,]\d))"
)


def in_figures(text: str, least_alone: int, apart: bool) -> str:
    """A digit that stands alone, with no unit, stays a word if it is below `least_alone`."""
    text = _LOOK_ALIKES.sub("…", text).translate(_COMMON_FORMS)
    for pattern, replacement in _RESPELLINGS:
        text = pattern.sub(replacement, text)
    text = _SPACED.sub(lambda found: found[0].replace(" ", ""), text)
    thousands = set() if apart else {found.end() for found in _THOUSANDS.finditer(text)}
    text = _KILO.sub(lambda found: "千" if found.start() in thousands else "…", text)
    text = _PER_HUNDRED.sub("", _NUMERAL.sub(lambda found: _figure(found, least_alone), text))
    if not apart:
        text = _FRACTION.sub(_divided, text)
    return _PRICE.sub(_price, text)


def _figure(found: re.Match[str], least_alone: int) -> str:
    if re.fullmatch(f"{FIGURE}?", found[0]) or not _counts(found, least_alone):
        return found[0]
    number = _value(_ENDS_IN_SHORT_FORM.sub(_in_full, (found["spelt"] or found["whole"]).translate(_DIGITS)))
    if found["decimals"]:
        number += Decimal(f"0.{found['decimals'].translate(_DIGITS)}")
        for each in found["scale"]:
            number *= _SCALES[each]
    return in_place(number, found)


def _in_full(found: re.Match[str]) -> str:
    """A last digit straight after a scale is of the next one down: 三百五 is 350, and 一万二 is 12000."""
    return found[0] + str(_SCALES[found[1]] // 10)[1:]


def _value(numeral: str) -> Decimal:
    """What is before the largest scale multiplies it, and what is after adds to it."""
    for scale, size in _SCALES.items():
        times, found, rest = numeral.partition(scale)
        if found:
            return (_value(times) or int(scale == "十")) * size + _value(rest)
    return Decimal(numeral.strip() or 0)


def _counts(found: re.Match[str], least_alone: int) -> bool:
    numeral, text = found[0], found.string
    # Two bare digits are a rough count or an idiom (两三, 一一), except in a discount.
    if found["spelt"] and len(numeral) == 2:
        return text.startswith("折", found.end())
    if len(numeral) > 1 or text.endswith(_BEFORE_AMOUNT, 0, found.start()) or _UNIT.match(text, found.end()):
        return True
    if numeral != "一" and _LESSER_UNIT.match(text, found.end()):
        return True
    return _value(numeral.translate(_DIGITS)) >= least_alone


def _divided(found: re.Match[str]) -> str:
    whole, below, above = (Decimal(each or 0) for each in found.groups())
    return in_place(whole + above / below, found) if below else found[0]


def _price(found: re.Match[str]) -> str:
    yuan, jiao, fen, only_fen, only_jiao = found.groups()
    return f"{yuan}.{jiao or only_jiao or 0}{fen or only_fen or ''} ".translate(_DIGITS)
