from dataclasses import replace

import pytest

from fakes import task_for
from promptvet.config.prompts import Candidate, syntax_for
from promptvet.search.recipe import Part, Recipe
from promptvet.search.scorer import objection
from promptvet_metrics import Case
from searching import data_of

TRAIN = [Case("a", 'what does {"code": 7} mean here', fields={"tier": "gold"}), Case("b", "why")]
BASELINES = {"format": "{tier:>5} {input}", "jinja": "{% if tier %}{{ tier }}{% endif %} {{ input }}"}


def objection_to(template, text, rules=(), variants=()):
    syntax = syntax_for(template)
    task = task_for(TRAIN, BASELINES[template])
    task = replace(task, syntax=syntax, variants={variant: {"main": variant} for variant in variants})
    recipe = Recipe.of(Candidate({"main": text}), syntax)
    return objection(task, recipe.with_part("main", replace(recipe.parts["main"], rules=rules)), tried=[])


@pytest.mark.parametrize(
    ("template", "text", "kind", "arguments"),
    [
        ("format", "{input}", "loses_placeholder", {"name": "{tier:>5}"}),
        ("format", "{{tier:>5}} {input}", "loses_placeholder", {"name": "{tier:>5}"}),
        ("format", "{tier:>5} {input} {expected}", "invents_placeholder", {"name": "{expected}"}),
        ("format", '{tier:>5} {input} {"a": 1}', "bad_template", {"syntax": "format"}),
        ("jinja", "{{ tier }} {{ input }}", "loses_placeholder", {"name": "{% endif %}"}),
        ("jinja", "{% if tier %}{{ tier }} {{ input }}", "bad_template", {"syntax": "jinja"}),
        ("jinja", "{% if tier %}{{ tier }}{% endif %}{# {{ input }} #}", "loses_placeholder", {"name": "{{ input }}"}),
        ("jinja", "{% if tier %}{% endif %}{{ tier }} {{ input }}", "unfillable", {"case": "b"}),
    ],
)
def test_a_rewrite_must_keep_every_slot_and_still_fill(template, text, kind, arguments):
    why = objection_to(template, text, rules=("Be brief.",))
    assert why.kind == f"trial.why_{kind}"
    assert arguments.items() <= why.arguments.items()


@pytest.mark.parametrize(
    ("template", "text"),
    [("format", '{input} {{"a": 1}} {tier:>5}'), ("jinja", "{{input}} {{ '{{' }} {%- if tier -%} {{tier}} {%endif%}")],
)
def test_a_rewrite_may_move_slots_and_add_escapes(template, text):
    assert objection_to(template, text) is None


def test_the_users_variant_may_use_the_same_fields_in_another_way():
    other, fewer = "{{ tier|default('') }} {{ input }}", "{{ input }}"
    assert objection_to("jinja", other, variants=[other]) is None
    assert data_of(objection_to("jinja", fewer, variants=[fewer])) == ("why_loses_field", {"name": "tier"})


def test_escaping_does_not_hide_a_pasted_case():
    why = objection_to("format", BASELINES["format"], rules=(TRAIN[0].text,))
    assert data_of(why) == ("why_pastes", {"case": "a"})


def test_a_rule_goes_outside_the_block_that_holds_the_input():
    block = "{% for each in docs %}\n\n{{ each }}: {{ input }}\n\n{% endfor %}"
    part = Part(f"Read.\n\n{block}", rules=("Be brief.",), syntax=syntax_for("jinja"))
    assert part.build() == f"Read.\n\nBe brief.\n\n{block}"
