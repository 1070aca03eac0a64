import pytest

from promptvet.search.proposers.replies import UnusableReply, apply_reply, findings_in, suspects_in
from promptvet.search.recipe import Part

NEW = "Send each ticket to billing or returns.\nAnswer with one word."
WITH_A_FENCE = "Answer in this form:\n```\nqueue: NAME\n```\nSay nothing else, and never apologise."


def instruction_from(reply, current="Route it."):
    return apply_reply(reply, Part(current)).instruction_with_rules


@pytest.mark.parametrize(
    "reply",
    [
        NEW,
        f"<findings>I will write it in <new_instruction> tags.</findings>\n<new_instruction>{NEW}</new_instruction>",
        f"Certainly.\n<new_instruction>\n```text\n{NEW}\n```\n</new_instruction>\nGood luck!",
        f"<reasoning>The labels are missing.</reasoning>\n{NEW}",
        f"Here is the improved prompt:\n\n```\n{NEW}\n```\n\nIt names the labels, which the cases show to be the gap.",
        f"I made it clearer.\n```markdown\n{NEW}\n```\nEnjoy.",
        f"以下是改进后的提示词：\n```\n{NEW}\n```\n希望对你有帮助！",
        f"Sure! Here is the new instruction:\n\n{NEW}\n\nLet me know if you want changes.",
        NEW.replace("\n", "\r\n"),
    ],
)
def test_only_the_instruction_is_taken_from_a_reply(reply):
    assert instruction_from(reply) == NEW


@pytest.mark.parametrize(
    "text",
    [
        WITH_A_FENCE,
        'Follow this instruction, and reply as below:\n```json\n{ "queue": "billing or returns, whichever fits" }\n```',
        "Think in <reasoning>tags</reasoning> first, and then answer.",
    ],
)
def test_an_instruction_keeps_its_own_fences_and_tags(text):
    assert instruction_from(text) == text
    assert instruction_from(f"Here is the prompt:\n````\n{text}\n````\nDone.") == text


def test_a_rule_is_read_after_reasoning():
    assert instruction_from("<reasoning>It rambles.</reasoning>\n<rule>Be brief.</rule>") == "Route it.\nBe brief."


def test_tags_that_the_prompt_itself_uses_are_its_text():
    reply = "<rule>Be brief.</rule><rule>Be kind.</rule>"
    assert instruction_from(reply, current="<rule>Be brief.</rule>") == reply


def test_several_edits_and_a_rule_apply_together():
    reply = "<edit><old>one</old><new>1</new></edit> <edit><old>three</old><new>3</new></edit> <rule>four</rule>"
    assert instruction_from(reply, current="one  two\tthree\n") == "1  two\t3\nfour\n"


@pytest.mark.parametrize("old", ["missing", "twice", ""])
def test_an_edit_must_name_one_passage(old):
    with pytest.raises(UnusableReply) as raised:
        instruction_from(f"<edit><old>{old}</old><new>x</new></edit>", current="twice twice")
    assert raised.value.why.kind == "trial.why_no_passage"


def test_findings_and_suspects_are_read():
    reply = (
        "<findings>Cards go to billing.</findings><suspects>\n- Case 7: is about a card\n12：不符\nNone else</suspects>"
    )
    assert findings_in(reply) == "Cards go to billing."
    assert suspects_in(reply) == {7: "is about a card", 12: "不符"}
