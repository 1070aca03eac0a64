import re
from string import Formatter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from promptvet.results.reasons import Reason, as_written, reason
from promptvet.results.retelling import trial_change, trial_why
from promptvet.results.translation import translated
from promptvet.results.wording import CATALOGUE, pieces, words
from support import ROOT

SECTIONS = sorted(each.stem for each in (CATALOGUE / "en").iterdir())
KINDS = [f"{section}.{key}" for section in SECTIONS for key, text in words(section).items() if isinstance(text, str)]
STORED = ("verdict.", "gate.", "vet.", "search.", "warning.", "calibration.", "earlier.")


def texts(entry, key=""):
    """Each text in a section, by its key."""
    if isinstance(entry, str):
        return {key: entry}
    inner = entry.items() if isinstance(entry, dict) else enumerate(entry)
    return {found: text for name, each in inner for found, text in texts(each, f"{key}.{name}").items()}


def figures_in(text):
    return {(name, form) for _, name, form, _ in Formatter().parse(text) if name}


def own_words(text):
    return "".join(each for each, *_ in Formatter().parse(text))


@pytest.mark.parametrize("section", SECTIONS)
def test_both_languages_have_the_same_keys_and_figures(section):
    english, chinese = ({k: figures_in(v) for k, v in texts(words(section, each)).items()} for each in ("en", "zh"))
    assert chinese == english


@pytest.mark.parametrize("section", SECTIONS)
def test_every_message_with_words_has_chinese(section):
    english, chinese = (texts(words(section, each)) for each in ("en", "zh"))
    worded = [key for key, text in english.items() if re.search("[a-z]{3}", own_words(text))]
    assert [key for key in worded if not re.search("[\u4e00-\u9fff]", chinese[key])] == []


def test_every_kind_in_the_source_is_in_the_catalogue():
    source = "".join(each.read_text("utf-8") for each in (ROOT / "optimizer").rglob("*.py"))
    kinds = re.findall(r'\b(?:reason|english|tell)\(\s*"(\w+\.\w+)"', source)
    assert len(kinds) > 20
    assert [each for each in kinds if each not in KINDS] == []


def test_a_stored_reason_is_said_in_either_language():
    below = reason("gate.below_minimum", what=reason("gate.score"), figure=0.5, key="min_score", least=1)
    stored = Reason.model_validate_json(below.model_dump_json())
    assert stored.say() == "The score is 0.500, and `gate.min_score` is 1."
    assert stored.say("zh") == "得分为 0.500，而 `gate.min_score` 要求 1。"


def test_a_users_text_is_never_a_template():
    assert reason("gate.newly_failing", cases="{run} 007").say() == "Newly failing: {run} 007."
    assert as_written("{0}").say("zh") == "{0}"


def example(kind, number=3, text="甲"):
    """The message, with the first that fits in the place of each inner one."""

    def figure(piece):
        if piece.form.startswith("@"):
            return example(next(each for each in KINDS if each.startswith(piece.among or kind.split("_")[0])), number)
        return number if piece.form and not piece.is_message else text

    return reason(kind, **{each.figure: figure(each) for each in pieces(kind) if each.figure})


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.text("甲乙 ,:{}()%1\n", min_size=1, max_size=6))
def test_a_message_stored_as_english_text_reads_as_if_it_were_stored_as_data(number, text):
    for message in (example(kind, number, f"甲{text}乙") for kind in KINDS[number % 5 :: 5] if kind.startswith(STORED)):
        if message.say().endswith("."):
            assert sorted(translated(message.say(), "zh")) == sorted(message.say("zh"))


@pytest.mark.parametrize("kind", [each for each in KINDS if re.match(r"(trial|earlier)\.(why|change)", each)])
def test_a_trials_stored_text_reads_as_its_message(kind):
    message, say = example(kind), trial_why if ".why" in kind else trial_change
    assert say(message.say(), "zh") == message.say("zh")


def test_sentences_in_a_row_are_each_translated():
    first, second = example("vet.look"), example("vet.no_gain")
    assert translated(f"{first} {second}", "zh") == first.say("zh") + second.say("zh")


@pytest.mark.parametrize(
    "change",
    ['"Be brief, 3 examples"', "3 examples.md", "notes on v2.md", '"See a.md on top"', '"Note: 2 examples, then stop"'],
)
def test_a_proposers_words_and_a_variants_name_stay(change):
    assert trial_change(change, "zh") == change


@pytest.mark.parametrize("joint", ["; missing: ", " or ", "; "])
def test_a_reason_with_thousands_of_parts_is_left_as_it_is(joint):
    text = "did not call " + joint.join("a" * 3000)
    assert translated(text, "zh", "metric") == text


def test_nothing_is_logged_but_a_message_of_the_catalogue():
    sources = [each.read_text("utf-8") for each in (ROOT / "optimizer").rglob("*.py")]
    logged = [
        each for text in sources for each in re.findall(r"""(?:log\.(?:warning|info)|warn_once)\(\s*f?["'](.*)""", text)
    ]
    assert [each for each in logged if not each.startswith('%s"')] == []


def test_an_unknown_sentence_stays():
    assert translated("The moon is up.", "zh") == "The moon is up."
