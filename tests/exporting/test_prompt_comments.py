from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from promptvet.config.prompts import parse_prompt
from promptvet.outputs.yaml_edits import comments_in, with_messages

FILE = Path("prompt.yaml")
LAYOUTS = [
    "# a\n- role: system  # b\n  content: |  # c\n    # Rules\n    Route.\n\n"
    "# d\n- role: user\n  content: '#1' # e\n# f",
    "---\n# a\n  - role: system # b\n    # c\n    content: Route. # d\n"
    "  # e\n  - {role: user, content: '#1'}\n# f\n...\n",
    "# a\n[ # b\n {role: system, content: Route.}, # c\n # d\n {role: user, content: '#1'} # e\n] # f\n",
    "# a\n- &first # b\n  role: system # c\n  content: Route. # d\n# e\n- *first # f\n",
]
MESSAGES = st.fixed_dictionaries(
    {
        "role": st.sampled_from(["system", "user"]),
        "content": st.sampled_from(["Route.", "#1", "# Rules\nRoute.\n", "a\n...\nb\n\n", "\n 缩进", "1.10"]),
    }
)


@given(st.sampled_from(LAYOUTS), st.lists(MESSAGES, min_size=1, max_size=4))
def test_any_messages_are_written_exactly_and_every_comment_stays(text, messages):
    edited = with_messages(text, FILE, messages)
    assert parse_prompt(edited, FILE) == messages
    assert comments_in(edited) == [f"# {letter}" for letter in "abcdef"]


def test_an_unchanged_message_keeps_its_text():
    text = "# Why\n- role: system\n  content: Old.\n\n# Input\n- {role: user, content: '{{input}}'}  # last\n"
    messages = [{"role": "system", "content": "New."}, {"role": "user", "content": "{{input}}"}]
    assert with_messages(text, FILE, messages) == text.replace("Old", "New")
