from promptvet.outputs.report.answers import answer_lines, data_sections, opening_message
from promptvet.records import Attempt
from support import tool_call


def reply(output, messages=(), data=None, input="Where is it?"):
    return Attempt.model_construct(input=input, output=output, messages=messages, turns=[], data=data or {})


def test_a_tool_call_and_its_result_name_the_tool_and_show_chinese():
    messages = [
        {"role": "assistant", "content": None, "tool_calls": [tool_call("track", '{"city": "\\u5317\\u4eac"}')]},
        {"role": "tool", "tool_call_id": "1", "content": "late"},
        {"role": "assistant", "content": "It is late."},
    ]
    assert answer_lines(reply("It is late.", messages)) == [
        ("call", '{"city": "北京"}', "track"),
        ("result", "late", "track"),
        ("assistant", "It is late.", ""),
    ]


def test_a_message_of_an_unknown_shape_is_shown_as_it_is():
    messages = [{"kind": "thought"}, {"role": "assistant", "tool_calls": [7]}]
    assert [line.text for line in answer_lines(reply("Done.", messages))] == ['{"kind": "thought"}', "7", "Done."]


def test_a_picture_is_named_and_never_embedded():
    parts = [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": "data:AAAA"}}]
    assert opening_message(reply("", input=[{"role": "user", "content": parts}])) == "See [image_url]"


def test_the_final_state_stands_apart_from_other_data():
    assert list(data_sections(reply("", data={"state": {}, "score": 1}))) == ["state", "data"]
    assert data_sections(reply("")) == {}
