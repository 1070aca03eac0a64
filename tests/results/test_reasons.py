import re
from string import Formatter

import pytest

from promptvet.results.reasons import CATALOGUE, Reason, as_written, reason, words
from support import ROOT

SECTIONS = sorted(each.stem for each in (CATALOGUE / "en").iterdir())


def shape(entry):
    """Its keys, and the figures that each text asks for."""
    if isinstance(entry, dict):
        return {key: shape(each) for key, each in entry.items()}
    if isinstance(entry, list):
        return [shape(each) for each in entry]
    return {(name, form) for _, name, form, _ in Formatter().parse(entry) if name}


@pytest.mark.parametrize("section", SECTIONS)
def test_both_languages_have_the_same_keys_and_figures(section):
    assert shape(words(section, "zh")) == shape(words(section, "en"))


def test_every_kind_in_the_source_is_in_the_catalogue():
    source = "".join(each.read_text("utf-8") for each in (ROOT / "optimizer").rglob("*.py"))
    kinds = re.findall(r'\breason\(\s*"(\w+)\.(\w+)"', source)
    assert len(kinds) > 20
    assert [key for section, key in kinds if key not in words(section)] == []


def test_a_stored_reason_is_said_in_either_language():
    below = reason("gate.below_minimum", what=reason("gate.score"), figure=0.5, key="min_score", least=1)
    stored = Reason.model_validate_json(below.model_dump_json())
    assert stored.say() == "The score is 0.500, and `gate.min_score` is 1."
    assert stored.say("zh") == "得分为 0.500，而 `gate.min_score` 要求 1。"


def test_a_users_text_is_never_a_template():
    assert reason("gate.newly_failing", cases="{run} 007").say() == "Newly failing: {run} 007."
    assert as_written("{0}").say("zh") == "{0}"
