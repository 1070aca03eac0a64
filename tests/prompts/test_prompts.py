import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from promptvet.config.prompts import prompt_file_text, read_prompt, render
from promptvet.config.templates import PLAIN
from promptvet.errors import InputError
from promptvet_metrics import Case

CASE = Case("c", "say {{tier}}", fields={"tier": "{{input}}", "order": {"id": 7}})


def message(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize(
    ("prompt", "messages"),
    [
        ("Be {kind}.\n", [message("system", "Be {kind}.\n"), message("user", "say {{tier}}")]),
        ("{{tier}} {{ order.id }}: {{input}}", [message("user", "{{input}} 7: say {{tier}}")]),
        ([message("system", "A")], [message("system", "A"), message("user", "say {{tier}}")]),
        ([message("user", "Q: {{input}}")], [message("user", "Q: say {{tier}}")]),
    ],
)
def test_rendering_is_one_pass(prompt, messages):
    assert render(prompt, CASE) == messages


def test_a_conversation_follows_the_prompt():
    turns = [message("user", "a"), message("assistant", "b"), message("user", "c")]
    assert render("S", Case("c", turns)) == [message("system", "S"), *turns]


def test_json_in_a_prompt_is_no_placeholder():
    assert PLAIN.slots('{{a}} {b} ${c} {名字} {"d": 1} {} {1}').keys() == {"{{a}}", "{b}", "${c}", "{名字}"}


@given(st.text(min_size=1).filter(str.strip) | st.sampled_from(["no", "1e3", "null", "a\n b \n", "退货\x85"]))
def test_a_written_prompt_reads_back_the_same_with_any_loader(tmp_path_factory, text):
    content = [message("system", text)]
    for name, load in (("p.yaml", yaml.safe_load), ("p.json", json.loads)):
        path = tmp_path_factory.getbasetemp() / name
        path.write_bytes(prompt_file_text(content, name).encode())
        assert read_prompt(path) == load(path.read_text(encoding="utf-8")) == content


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "empty"),
        ("system: hi", "list of"),
        ("- {role: sytem, content: hi}", 'Did you mean "system"'),
        ("- {role: user, content: {text}}", "quote it"),
    ],
)
def test_a_bad_chat_prompt_is_refused(tmp_path, text, problem):
    (tmp_path / "p.yaml").write_text(text)
    with pytest.raises(InputError, match=problem):
        read_prompt(tmp_path / "p.yaml")
