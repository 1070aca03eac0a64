"""Each syntax fills a prompt as its own library does."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jinja2.sandbox import SandboxedEnvironment

from promptvet.config.prompts import syntax_for
from promptvet.config.templates import PLAIN, TemplateFault, raw_slots, signs_in
from promptvet_metrics import Case

FORMAT, JINJA = syntax_for("format"), syntax_for("jinja")
FIELDS = {"context": "{input} {{ input }} <b>", "price": 3.5, "docs": ["甲", "b"], "order": {"id": 7}, "none": None}
FIELDS |= {"digits": 1, "vip": False, "名字": "张三", "user name": "Li", "namespace": "shop"}
CASE = Case("c", "why?", "the answer", FIELDS)
AWKWARD = st.lists(st.sampled_from([*"{}%#-'\\\n\r a字", "{% raw %}", "{% endraw %}", "{input}"])).map("".join)


def by_library(syntax, text, **values):
    return text.format(**values) if syntax.name == "format" else SandboxedEnvironment().from_string(text).render(values)


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        (FORMAT, '{context} {input}\n{{"a": {{"b": {price}}}}}\n'),
        (FORMAT, "{price:.2f} {price:>8} {price:.{digits}f} {input!r:^12} {price:}"),
        (FORMAT, "{docs} {docs[0]} {order} {order[id]} {none} {vip} {名字} {user name}"),
        (JINJA, '{{ context }} {"a": {"b": 1}} {{input|upper}} {{ namespace }}\n'),
        (JINJA, "{% for each in docs -%}\n{{ loop.index }}/{{ loop.length }} {{ each }}\n{% endfor %}\n\n"),
        (JINJA, "{% if vip %}A{% elif absent %}B{% else %}C{% endif %}{{ absent|default('d') }}{{ absent == 1 }}"),
        (JINJA, "{# note #}{% raw %}{{ x }}{% endraw %}{{ order.id * 2 }} {{ order|tojson }} {{ none }} {{ 名字 }}"),
        (
            JINJA,
            "{% macro say(x) %}<{{ x }}>{% endmacro %}{{ say(docs|join('、')) }}{{ 'x' if vip }}{{ range(2)|list }}",
        ),
    ],
)
def test_filling_agrees_with_the_library(syntax, text):
    assert syntax.fill(text, CASE) == by_library(syntax, text, input="why?", **FIELDS)


@pytest.mark.parametrize("syntax", [FORMAT, JINJA])
@given(text=AWKWARD)
def test_an_escaped_text_fills_to_itself_and_has_no_slots(syntax, text):
    escaped = syntax.escape(text)
    assert by_library(syntax, escaped) == syntax.fill(escaped, CASE) == syntax.literal(escaped) == text
    assert not syntax.slots(escaped)


@given(st.lists(st.sampled_from([*"{}:!.[]r>4\n", "{{", "}}", "input", "{input}"]), max_size=8).map("".join))
def test_format_accepts_no_text_that_python_refuses(text):
    try:
        filled = FORMAT.fill(text, CASE)
    except TemplateFault:
        return
    assert filled == text.format(input="why?")


@pytest.mark.parametrize(
    ("syntax", "text", "cell", "filled"),
    [
        (FORMAT, "{cell:.2f}", "3.5", "3.50"),
        (FORMAT, "{cell:>5}", "007", "  007"),
        (FORMAT, "{cell.id} {cell[id]}", '{"id": 7}', "7 7"),
        (JINJA, "{% for each in cell %}<{{ each }}>{% endfor %}", '["a", "b"]', "<a><b>"),
        (JINJA, "{{ cell }} {{ cell[:2] }} {{ cell.strip() }}", '["a"]', '["a"] [" ["a"]'),
        (JINJA, "{{ cell.title }}", '{"title": "T"}', "T"),
        (JINJA, "{% if cell %}yes{% else %}no{% endif %}", "FALSE", "no"),
        (JINJA, "{% if cell > 3 %}many{% endif %}", "12", "many"),
        (JINJA, "{% if cell == '007' %}{{ cell }}{% endif %}", "007", "007"),
    ],
)
def test_a_cell_is_read_as_the_value_that_its_slot_needs(syntax, text, cell, filled):
    assert syntax.fill(text, Case("c", "q", fields={"cell": cell})) == filled


@pytest.mark.parametrize(
    ("syntax", "text", "cause"),
    [
        (FORMAT, '{"a": 1}', "literal brace twice"),
        (FORMAT, "a } b", "literal brace twice"),
        (FORMAT, "{input\n\nmore", "literal brace twice"),
        (FORMAT, "{} {0}", "does not name a field"),
        (FORMAT, "{input.__class__}", "does not name a field"),
        (FORMAT, "{absent}", 'no "absent"'),
        (FORMAT, "{order[absent]}", "KeyError"),
        (FORMAT, "{input:.2f}", "ValueError"),
        (FORMAT, "{input:>9999999999}", "over 50,000,000 characters"),
        (JINJA, "{% if vip %}", "endif"),
        (JINJA, "{{ input|nonsense }}", "nonsense"),
        (JINJA, "{% include 'other.md' %}", "another file"),
        (JINJA, "{{ absent }}", "'absent' is undefined"),
        (JINJA, "{{ expected }}", "'expected' is undefined"),
        (JINJA, "{{ input.__class__ }}", "unsafe"),
        (JINJA, "{{ 'a' * 10**12 }}", "over 50,000,000 characters"),
        (JINJA, "{{ 9**(9**9) }}", "too large"),
        (JINJA, "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "RecursionError"),
        (JINJA, "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "loop steps"),
    ],
)
def test_a_fault_has_its_line_and_cause(syntax, text, cause):
    with pytest.raises(TemplateFault, match=cause) as raised:
        syntax.fill(syntax.escape("{{ one }}\n") + "\n" * (syntax is JINJA) + f"two\n{text}", CASE)
    assert raised.value.line == 3


def test_deep_nesting_is_a_fault():
    assert not JINJA.parses("{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}")


def test_a_template_cannot_change_its_case():
    JINJA.fill("{{ docs.append(1) }}", CASE)
    assert CASE.fields["docs"] == ["甲", "b"]


@pytest.mark.parametrize(
    ("template", "column", "text"),
    [("format", "question", "{question}"), ("jinja", "inputs.question", "{{ inputs.question }}")],
)
def test_the_input_also_goes_by_its_columns_name(template, column, text):
    syntax = syntax_for(template, column)
    assert (syntax.fields(text), syntax.fill(text, CASE)) == (["input"], "why?")


@pytest.mark.parametrize(
    ("syntax", "text", "template"),
    [
        (PLAIN, "Use {context}.", "format"),
        (PLAIN, '{"source": {context}}', "format"),
        (PLAIN, "{context!r} {context:>10}", "format"),
        (PLAIN, 'Reply {{"a": 1}}', "format"),
        (PLAIN, "{% if vip %}Hello{% endif %}", "jinja"),
        (PLAIN, "{%- if n % 2 %}", "jinja"),
        (PLAIN, "{{ context | trim }}", "jinja"),
        (PLAIN, "{{ context[0] }}", "jinja"),
        (JINJA, "Use {context}.", "format"),
        (FORMAT, "Use {{context}}.", "jinja"),
        (FORMAT, "Use {{ context }}.", "jinja"),
        (PLAIN, "Use {{context}} and {{ context }}.", None),
        (PLAIN, '{"context": {"a": [1, {"b": "50%"}]}} {} {context: "x"} {context: string}', None),
        (PLAIN, r"Reply as {name}, in \boxed{context} or \frac{1}{context}", None),
        (FORMAT, '{context} {{"a": {{"b": 1}}}}', None),
        (JINJA, "{% if context %}{{ context|trim }}{% endif %}{% raw %}{% if a %}{% endraw %}", None),
    ],
)
def test_signs_of_another_syntax(syntax, text, template):
    sign = next(signs_in(text, syntax, "context".__eq__), None)
    assert (sign and sign.template) == template


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        *((PLAIN, slot) for slot in ["{context}", "${context}", "$context", "%(context)s", "{context.a[0]!r:>9}"]),
        *(
            (PLAIN, slot)
            for slot in ["{{ context | trim }}", "{{ ', '.join(context) }}", "{{#context}}", "{{.context}}"]
        ),
        (PLAIN, "{% for page in context %}"),
        (PLAIN, '{"source": "{context}"}'),
        (PLAIN, r"One\n{context}"),
        (FORMAT, "{{context}}"),
        (FORMAT, "{{ context | trim }}"),
        (JINJA, "{% raw %}a{% endraw %}{context}"),
        (JINJA, "{% if context %}${context}{% endif %}"),
    ],
)
def test_a_slot_that_would_be_sent_raw_is_found_on_its_line(syntax, text):
    slot = next(raw_slots(f"{{{{input}}}}\n\n{text}", syntax, "context".__eq__))
    assert (slot.name, slot.line) == ("context", 3)


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        (PLAIN, '{{context}} {"context": {"a": 1}} {context: string} {name} {% if vip %} {{ a.context | context }}'),
        (PLAIN, r"\boxed{context} x^{context} $context$ $CONTEXT"),
        (FORMAT, '{{"context": <the context>}} {{context: "x"}}'),
        (FORMAT, "${context} {{context}}"),
        (JINJA, "{% raw %}{context} {{ context }}{% endraw %}{{ '{context}' }}{# {context} #}"),
    ],
)
def test_other_braces_are_no_raw_slot(syntax, text):
    assert not list(raw_slots(text, syntax, lambda name: name.lower() == "context"))


@given(st.lists(st.sampled_from(["{", "}", "$", "%", "(", ")s", "context", " ", "\n", "#", "."])).map("".join))
def test_any_text_can_be_sent_literally_in_jinja(text):
    assert JINJA.fill(JINJA.escape(text), CASE) == text
    assert not list(raw_slots(JINJA.escape(text), JINJA, "context".__eq__))
