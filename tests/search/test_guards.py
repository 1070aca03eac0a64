from dataclasses import replace

import pytest

from fakes import proposal, task_for
from promptvet.config.prompts import Candidate
from promptvet.search.recipe import Example, Part, Recipe
from promptvet.search.scorer import example_ids, objection
from promptvet_metrics import Case
from searching import data_of

LONG = Case("long", "Where is the parcel that I ordered?")
CHINESE = Case("zh", "我的快递到哪里了呢")
SHORT = Case("short", "cancel order")
CASES = [LONG, CHINESE, SHORT]


def objection_to(text, baseline="Answer.", **search):
    return objection(task_for(CASES, baseline, **search), proposal(text).recipe, tried=[])


def showing(case):
    return Recipe({"main": Part("Answer.", examples=(Example(case, "yes"),))}, None, {})


@pytest.mark.parametrize("placeholder", ["{{name}}", "{name}", "${name}"])
def test_placeholders_must_stay_as_they_are(placeholder):
    named = {"name": placeholder}
    assert data_of(objection_to("Greet.", f"Greet {placeholder}.")) == ("why_loses_placeholder", named)
    assert data_of(objection_to(f"Greet {placeholder}.", "Greet.")) == ("why_invents_placeholder", named)
    assert objection_to(f"Welcome {placeholder}.", f"Greet {placeholder}.") is None


def test_every_text_to_keep_must_stay_word_for_word():
    keep = ["Be kind.", "不要退款"]
    assert data_of(objection_to("Be kind. 不退款", keep=keep)) == ("why_loses_text", {"text": "不要退款"})
    assert objection_to("不要退款。Be kind.", keep=keep) is None


def test_a_prompt_may_be_as_long_as_the_limit_and_no_longer():
    assert objection_to("x" * 20, max_prompt_chars=20) is None
    assert data_of(objection_to("x" * 21, max_prompt_chars=20)) == ("why_too_long", {"length": 21, "limit": 20})


def test_without_a_limit_a_prompt_may_grow_by_12000_characters():
    assert objection_to("x" * 12010, "y" * 10) is None
    assert objection_to("x" * 12011, "y" * 10).kind == "trial.why_too_long"


def test_only_a_part_that_is_not_frozen_may_change():
    baseline = Candidate({"router": "Route.", "writer": "Write."})
    task, recipe = replace(task_for(CASES, frozen=["router"]), baseline=baseline), Recipe.of(baseline)
    why = objection(task, recipe.with_part("router", Part("New.")), [])
    assert data_of(why) == ("why_frozen", {"part": "router"})
    assert objection(task, recipe.with_part("writer", Part("New.")), []) is None


def test_the_same_prompt_on_another_model_is_no_repeat():
    recipe = proposal("New.").recipe
    assert objection(task_for(CASES), recipe, [recipe.candidate.id]).kind == "trial.why_repeats"
    assert objection(task_for(CASES), replace(recipe, model="other"), [recipe.candidate.id]) is None


@pytest.mark.parametrize("case", [LONG, CHINESE])
def test_a_train_case_may_be_an_example_but_not_part_of_the_instruction(case):
    assert data_of(objection_to(f"Say yes to {case.text.upper()}")) == ("why_pastes", {"case": case.id})
    assert objection(task_for(CASES), showing(case), []) is None


def test_a_short_input_or_one_that_the_baseline_quotes_is_no_paste():
    assert objection_to("Help to cancel order.") is None
    assert objection_to(f"Think. {LONG.text}", baseline=LONG.text) is None


def test_a_users_variant_may_quote_a_case_which_then_does_not_count():
    recipe = proposal(f"Say yes to {LONG.text}").recipe
    task = replace(task_for(CASES), variants={"mine.md": recipe.candidate.prompts})
    assert objection(task, recipe, []) is None
    assert example_ids(task, recipe) == {"long"}


def test_a_duplicate_of_an_example_does_not_count_either():
    task = task_for([*CASES, Case("again", "Cancel ORDER ")])
    assert example_ids(task, showing(SHORT)) == {"short", "again"}
