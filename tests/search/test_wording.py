import pytest

from promptvet.search.language import change_of_script
from promptvet.search.proposers.passages import passages
from searching import is_proposer, tagged, with_proposer
from support import Raw, completion, right_when, shown


def test_the_proposer_writes_a_rule_from_failure_reasons(project, server):
    project.write("prompt.md", "你是客服。\n")
    project.configure(metrics={"facts": {"type": "contains-all", "value": ["退货期限"]}})

    def reply(request):
        found = "missing: 退货期限" in request.question and "`rule`" in request.prompt
        return tagged("务必说明退货期限。")(request) if found else ""

    with_proposer(project, reply, lambda request: "退货期限七天" if "务必" in request.prompt else "好的")
    result = project.optimize().json
    assert (result["verdict"], result["winner"]["prompts"]["main"]) == ("confirmed", "你是客服。\n务必说明退货期限。\n")
    assert result["spent"]["calls"] == len(server.requests)


@pytest.mark.parametrize(
    ("reply", "why"),
    [
        (tagged("MAGIC KEEP"), "loses the placeholder {tone}"),
        (tagged("MAGIC KEEP {tone} ${other}"), "invents the placeholder ${other}"),
        (tagged("MAGIC {tone}"), 'loses the text to keep, "KEEP"'),
        (tagged("MAGIC KEEP {tone}" + "!" * 4100), "is too long"),
        (tagged("MAGIC KEEP {tone} Ticket number 7 needs a team"), "pastes train case t007"),
        (lambda request: completion("MAGIC KEEP {tone}", "length"), "cut short"),
        (lambda request: "<new_instruction>MAGIC KEEP {tone}", "wrapped"),
        (
            tagged("请把每张工单分给正确的团队。MAGIC KEEP {tone} 不要解释，不要道歉，只输出团队的名称。"),
            "from Latin to Chinese",
        ),
        (tagged("MAGIC KEEP {tone} \\u9000\\u8d27"), "escape codes"),
        (lambda request: Raw(400, "no"), "the proposer failed"),
    ],
)
@pytest.mark.slow
def test_a_faulty_rewrite_is_dropped_before_any_call(project, server, reply, why):
    project.write("prompt.md", "Route it. KEEP {tone}")
    project.configure(search={"examples": 0, "keep": ["KEEP"]})
    with_proposer(project, lambda r: "" if "`rule`" in r.prompt else reply(r), right_when(lambda r: False))
    ran = project.optimize()
    assert why in ran.err
    assert not [each for each in server.requests if not is_proposer(each) and "MAGIC" in each.prompt]


@pytest.mark.parametrize(
    ("before", "after", "change"),
    [
        ("你是客服，请回答问题。", "Always state the return period.", "Chinese to Latin"),
        ("你是客服，请回答问题。", "Always mention the 退货期限 in your reply.", "Chinese to Latin"),
        ("你是客服，请回答问题。", "必ず返品期限を伝えてください。", "Chinese to Japanese"),
        ("Answer the question.", "Всегда называй срок возврата.", "Latin to Cyrillic"),
        ("你是客服，请回答问题。", "先调用 get_price 再回答。", None),
        ("你是客服，请回答问题。", "输出 billing, shipping, returns, billing, shipping", None),
        ("Answer the question.", "Say 退货期限 too.", None),
        ("Réponds à la question.", "Précise le délai.", None),
        ("{{input}}", "1 + 1", None),
        ("123", "你好", None),
    ],
)
def test_a_change_of_language_is_told_from_a_borrowed_name(before, after, change):
    assert change_of_script(before, after, "billing shipping returns 退货期限" * (change is None)) == change


@pytest.mark.parametrize("tags", [True, False])
def test_text_reaches_the_proposer_and_comes_back_as_itself(project, server, tags):
    text = "你是客服 🙂，把答案放在 <answer> 里，A & B < C，不要改动 &amp; 和 \\u4e2d。"
    project.write("prompt.md", text)

    def reply(request):
        if "`rule`" in request.prompt:
            return ""
        new = f"{shown(request['messages'], 'instruction')}务必认真。"
        return tagged(new)(request) if tags else new

    with_proposer(project, reply, right_when(lambda request: "务必" in request.prompt))
    assert project.optimize().json["winner"]["prompts"]["main"] == f"{text}务必认真。"


POLICIES = [f"Policy {n}: " + "be kind and exact, " * 20 + "always." for n in range(1, 5)]


@pytest.mark.parametrize("between", ["\n\n", "\n", " "])
@pytest.mark.parametrize(("number", "new"), [(2, "Policy 2: think."), (2, "DELETE"), (4, "DELETE"), (1, "DELETE")])
@pytest.mark.slow
def test_in_a_long_prompt_one_passage_changes_and_the_rest_is_left_alone(project, server, between, number, new):
    project.write("prompt.md", between.join(POLICIES) + "\n")
    old = POLICIES[number - 1]

    def reply(request):
        edit = f"<number>{number}</number>\n<new_passage>{new}</new_passage>"
        return edit if f"[{number}] {old}" in request.question else ""

    with_proposer(project, reply, right_when(lambda request: old not in request.prompt))
    kept = [new if each == old else each for each in POLICIES]
    expected = between.join(each for each in kept if each != "DELETE") + "\n"
    assert project.optimize().json["winner"]["prompts"]["main"] == expected


@pytest.mark.parametrize("reply", ["Be better.", "<number>9</number><new_passage>Be better.</new_passage>"])
def test_an_edit_that_names_no_passage_is_dropped(project, reply):
    project.write("prompt.md", "\n\n".join(POLICIES))
    with_proposer(project, lambda r: reply * ("`rule`" not in r.prompt), right_when(lambda request: False))
    ran = project.optimize()
    assert ("named none of the 4 passages" in ran.err, ran.json["trials"]) == (True, 1)


def test_a_long_chinese_paragraph_is_cut_at_its_sentences():
    sentences = ["甲" * 500 + "。", "乙" * 500 + "！", "丙" * 500 + "？"]
    text = "".join(sentences) + "\n"
    assert [text[start:end] for start, end in passages(text)] == sentences
    assert passages("甲。乙。丙。") == []
