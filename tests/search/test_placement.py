import pytest

from fakes import task_for
from promptvet.config.prompts import syntax_for
from promptvet.search.proposers.examples import example_pool
from promptvet.search.recipe import Part, add_to_instruction
from promptvet_metrics import Case

LONG = "Answer politely, and only from what you are given. " * 3


@pytest.mark.parametrize(
    ("template", "before", "after"),
    [
        (None, "Answer.", "Context:\n{context}"),
        (None, "Answer.", "Context: {{context}}\n\nQuestion: {{input}}\n"),
        (None, "回答问题。", "参考资料：\n\n{context}"),
        (None, "Answer.", "<context>\n{context}\n</context>"),
        (None, "Answer.", "## Sources\n{% for d in docs %}\n\n- {{ d.text }}\n{% endfor %}"),
        (None, f"Today: {{date}}\n{LONG}.", "Ticket: {{input}}\nQueue:"),
        ("format", "You work for {company}, a shop.", '"""\n{context}\n"""'),
        ("jinja", "Answer.", "{% if context %}\nUse this:\n\n{{ context }}\n{% endif %}\n{{ input }}"),
    ],
)
def test_a_rule_goes_with_the_instruction_and_before_the_material(template, before, after):
    for gap in ("\n", "\n\n"):
        assert add_to_instruction(before + gap + after, "RULE", syntax_for(template)) == f"{before}\n\nRULE\n\n{after}"


def test_with_no_material_a_rule_goes_last():
    assert add_to_instruction("You work for {company}, a shop.\n", "RULE", syntax_for(None)).endswith("shop.\nRULE\n")


def questions():
    return [Case(str(n), f"question {n}", f"answer {n}", {"context": f"passage {n}", "shop": "ours"}) for n in range(3)]


@pytest.mark.parametrize(
    "prompt", ["For {{shop}}.\n\n{{context}}", [{"role": "system", "content": "For {{shop}}.\n\n{{context}}"}]]
)
def test_an_example_carries_the_passage_that_its_answer_came_from(prompt):
    example = example_pool(task_for(questions(), prompt), trials=[])["1"]
    built = str(Part(prompt, examples=(example,)).build())
    assert "context: passage 1" in built
    assert "ours" not in built


def test_there_are_no_examples_where_the_passages_are_unknown():
    assert example_pool(task_for(questions(), "Answer from:\n{documents}"), trials=[]) == {}
