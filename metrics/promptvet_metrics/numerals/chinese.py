"""Numbers in Chinese numerals. A "scale" is a character that multiplies, such as 万."""

import re
from decimal import Decimal

from promptvet_metrics.numerals.figures import FIGURE, Rewrites, replacement

_DIGITS = str.maketrans("零一二三四五六七八九", "0123456789")
_CHINESE_SCALES = {"亿": 10**8, "万": 10**4, "千": 1000, "百": 100, "十": 10}
# Traditional, financial and variant characters, as the everyday ones.
_COMMON_FORMS = str.maketrans(
    dict(
        zip(
            "〇壹两兩贰貳叁叄肆伍陆陸柒捌玖拾佰仟萬億點塊圓圆個時鐘歲",
            "零一二二二二三三四五六六七八九十百千万亿点块元元个时钟岁",
            strict=True,
        )
    )
    | {"廿": "二十", "卅": "三十"}
)

_DIGIT = "[一二三四五六七八九]"
_ANY_DIGIT = "[零一二三四五六七八九]"
_NOT_AFTER_NUMERAL = r"(?<![\d零一二两三四五六七八九十百千万亿])"
# Words and idioms that hold a numeral but are not numbers.
_LOOK_ALIKES = re.compile(
    r"一五一十|半斤八两|一年半载|一点一[点滴]|双十[一二]|十一(?=假|长假|黄金周)|零[件售食]|[大登][陆陸]|[陆陸][续續]|[队隊]伍|收拾"
    r"|(?:[唯统]一|(?:周|星期|礼拜)[一二三四五六])(?![百千万十])"
    rf"|{_NOT_AFTER_NUMERAL}(?:十分(?![钟鐘之])|万一(?![百千万十]))|(?<![十百千万零])一[起下定般些直样切旦致会共]"
    # After a figure or a scale, 两 is the weight.
    r"|(?<=[\d十])两(?![百千万亿])|百(?=分[比点位率制号])"
)
_CHINESE_REWRITES = Rewrites(
    # 参 and ○ as variants of the digits 三 and 零.
    (r"[参參](?=[十百千万亿])|(?<=[十百千万零])[参參](?=[元角分])", "三"),
    (rf"(?<={_ANY_DIGIT})[○Ｏ]", "零"),
    # The discount 8.5折 is also written 85折.
    (r"(?<!\d)(\d)\.(\d) ?折", r"\1\2折"),
    # An implied "one": 百元 is 一百元.
    (rf"(?<![ 几数多余]){_NOT_AFTER_NUMERAL}([百千万][元块])|(?<=百分之)(百)", r"一\1\2"),
    # Filler before a scale: 三十多万, 两个亿.
    (rf"(?<=[\d十百千]) ?[多余](?=[万亿])|(?:(?<=[\d十百千])|(?<={_DIGIT})) ?个(?=亿)", ""),
)
# 千 starts a unit in 5千米, 十五千米 and 五千克. It is a thousand in 两千米 and 一万二千克.
_KILO = re.compile(r"千(?=[米克瓦卡焦帕赫伏])")
_THOUSANDS = re.compile(rf"(?:(?:{_NOT_AFTER_NUMERAL}(?<!点){_DIGIT}(?=千米))|[万亿]零?[\d一二三四五六七八九])(?=千)")
# Models put spaces around figures: 1 亿 2000 万.
_SPACED = re.compile(r"(?<![\d.])\d++(?: [千万亿] \d{1,4}(?![\d.]| ?[年月日]))+")

_TIMES = rf"(?:{_DIGIT}|{FIGURE})"
# A number below 10,000. Larger ones are such sections, with 万 and 亿 between them.
_SECTION = (
    rf"(?=[\d.十]|{_DIGIT})(?:{_TIMES} ?千零?)?(?:{_TIMES} ?百零?)?(?:{_DIGIT}?十)?"
    rf"(?:{_DIGIT}|(?<!十){FIGURE})?(?<=[\d一二三四五六七八九十百千])"
)
# A number below 亿, which is 100 million.
_BELOW_YI = rf"{_SECTION}(?: ?万(?:零?{_SECTION})?)?"
_WHOLE = rf"{_BELOW_YI}(?: ?亿(?:零?{_BELOW_YI})?)?(?![百千万亿])"
# Either digit by digit, as in 二零二四, or with scales, as in 三百二十八.
_NUMERAL = re.compile(
    rf"(?:(?P<digits>{_ANY_DIGIT}{{2,}}+)(?![十百千万亿])|(?P<whole>{_WHOLE}|零(?!下)))"
    rf"(?:(?<!\d)点(?P<decimals>{_ANY_DIGIT}++)(?![十分刻])(?P<scale>[百千]?万?亿?))?"
)
_ENDS_IN_SHORT_FORM = re.compile(r"([百千万亿])[1-9]$")
_MEASURE = "(?:个?(?:小时|钟头|星期)|个月|分钟|公[里斤]|[年周天秒岁斤米吨升倍杯碗勺瓶圈块元])"
# What adds a half to the number before it: 两个半小时, 一年半. 三点半 is a time, and 半价 and the like are words.
_AND_A_HALF = f"(个|{_MEASURE})半(?![价年天夜导径成自决岛程场])"
_WITH_A_HALF = re.compile(rf"(?<![\d.])(\d{{1,3}}) ?{_AND_A_HALF}")
# A half by itself: 半小时, but not 上半年, or the end of 两个半小时.
_HALF = re.compile(rf"(?<![上下前后大多点])(?<![\d一二三四五六七八九十几 ]个)半(?!天|年[报度])(?={_MEASURE}|个亿)")
# These are often not numbers, like a lone 一.
_LONE_HALF = re.compile(rf"{_NOT_AFTER_NUMERAL}(?<!另)一半|(?<![上下前后大多个好老])半(?=天)")
# Units that make a lone numeral before them a number, as in 三年.
_UNIT = re.compile(
    f"元|块钱|块[二三四五六七八九]|美元|欧元|折|年|周|个月|小时|分钟|倍|分之|又.{{1,8}}分之|{_AND_A_HALF}"
)
# Units that do so for any numeral but 一, which is often idiomatic before them: 一块儿, 美好的一天.
_LESSER_UNIT = re.compile("[块毛角天日岁斤]|个工作日|公里|公斤|…[克米]")
_BEFORE_CHINESE_AMOUNT = ("分之", "负", "負", "零下")

# "Percent" and the like, which are dropped: 百分之五 is read as 5, just as 5% is.
_PER_HUNDRED = re.compile(r"(?<!\d)[百千万]分之 ?")
_CHINESE_FRACTION = re.compile(rf"(?<![\d.])(?:(\d++) ?又 ?)?(\d++) ?分之 ?({FIGURE})")
_CENT = r"[\d一二三四五六七八九]"
# Yuan, jiao and fen, as in 3块5 or 3元5角2分.
_PRICE = re.compile(
    rf"(?<![\d.])(\d++) ?[块元] ?(?:[零0]? ?({_CENT}) ?[毛角](?: ?({_CENT})(?: ?分|(?!\w)))?"
    rf"|[零0] ?({_CENT})(?: ?分|(?!\w))|({_CENT})(?! ?\w|[.,]\d))"
)


def chinese_in_figures(text: str, min_alone: int, apart: bool) -> str:
    """Returns the text with Chinese numerals as figures. A lone digit below `min_alone` stays a word."""
    text = _LOOK_ALIKES.sub("…", text).translate(_COMMON_FORMS)
    text = _HALF.sub(lambda match: replacement(Decimal("0.5"), match), text)
    if not min_alone:
        text = _LONE_HALF.sub(lambda match: replacement(Decimal("0.5"), match), text)
    text = _CHINESE_REWRITES.apply(text)
    text = _SPACED.sub(lambda match: match[0].replace(" ", ""), text)
    thousands = set() if apart else {match.end() for match in _THOUSANDS.finditer(text)}
    text = _KILO.sub(lambda match: "千" if match.start() in thousands else "…", text)
    text = _PER_HUNDRED.sub("", _NUMERAL.sub(lambda match: _numeral_as_figure(match, min_alone), text))
    text = _CHINESE_FRACTION.sub(_evaluate_chinese_fraction, _WITH_A_HALF.sub(r"\1.5\2", text))
    return _PRICE.sub(_price_as_figure, text)


def _numeral_as_figure(match: re.Match[str], min_alone: int) -> str:
    """Returns the figure for a match of `_NUMERAL`. A match that is a figure already, or part of a word, stays."""
    if re.fullmatch(f"{FIGURE}?", match[0]) or not _is_number(match, min_alone):
        return match[0]
    numeral = (match["digits"] or match["whole"]).translate(_DIGITS)
    number = _numeral_value(_ENDS_IN_SHORT_FORM.sub(_expand_short_form, numeral))
    if match["decimals"]:
        number += Decimal(f"0.{match['decimals'].translate(_DIGITS)}")
        for scale in match["scale"]:
            number *= _CHINESE_SCALES[scale]
    return replacement(number, match)


def _expand_short_form(match: re.Match[str]) -> str:
    """Expands a last digit straight after a scale, which is of the next scale down: 三百五 is 350, 一万二 is 12000."""
    return match[0] + str(_CHINESE_SCALES[match[1]] // 10)[1:]


def _numeral_value(numeral: str) -> Decimal:
    """Returns the value of a numeral whose digits are ASCII already, such as 3百2十8.

    The part before the largest scale multiplies that scale, and the part after it is added.
    """
    for scale, size in _CHINESE_SCALES.items():
        times, has_scale, rest = numeral.partition(scale)
        if has_scale:
            # Only 十 implies a multiplier: 十五 is 15.
            implied = 1 if scale == "十" else 0
            return (_numeral_value(times) or implied) * size + _numeral_value(rest)
    return Decimal(numeral.strip() or 0)


def _is_number(match: re.Match[str], min_alone: int) -> bool:
    """Returns whether a Chinese numeral is meant as a number, and not as part of a word."""
    numeral = match[0]
    text = match.string
    # Two bare digits are a rough count or an idiom (两三, 一一), except in a discount.
    if match["digits"] and len(numeral) == 2:
        return text.startswith("折", match.end())
    if len(numeral) > 1 or text.endswith(_BEFORE_CHINESE_AMOUNT, 0, match.start()) or _UNIT.match(text, match.end()):
        return True
    if numeral != "一" and _LESSER_UNIT.match(text, match.end()):
        return True
    return _numeral_value(numeral.translate(_DIGITS)) >= min_alone


def _evaluate_chinese_fraction(match: re.Match[str]) -> str:
    whole, denominator, numerator = (Decimal(group or 0) for group in match.groups())
    return replacement(whole + numerator / denominator, match) if denominator else match[0]


def _price_as_figure(match: re.Match[str]) -> str:
    yuan, jiao, fen, only_fen, only_jiao = match.groups()
    return f"{yuan}.{jiao or only_jiao or 0}{fen or only_fen or ''} ".translate(_DIGITS)
