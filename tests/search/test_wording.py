import pytest

from fakes import numbered, proposal, task_for
from promptvet.search.proposers.replies import apply_reply, change_of_script, language_objection
from promptvet.search.recipe import Part
from promptvet.search.scorer import objection
from promptvet_metrics import Case
from searching import is_proposer, tagged, with_proposer
from support import Raw, completion, public_rows, right_when, shown


def from_and_to(change):
    return change and (change.arguments["before"], change.arguments["after"])


def test_the_proposer_writes_a_rule_from_failure_reasons(project, server):
    project.write("prompt.md", "你是客服。\n")
    project.configure(metrics={"facts": {"type": "contains-all", "value": ["退货期限"]}})

    def reply(request):
        return "<rule>务必说明退货期限。</rule>" if "missing: 退货期限" in request.question else ""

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
        (tagged("MAGIC KEEP {tone}" + "!" * 12100), "is too long"),
        (tagged("MAGIC KEEP {tone} Ticket number 7 needs a team"), "pastes train case t007"),
        (lambda request: completion("MAGIC KEEP {tone}", "length"), "cut short"),
        (lambda request: "<new_instruction>MAGIC KEEP {tone}", "wrapped"),
        (
            tagged("请把每张工单分给正确的团队。MAGIC KEEP {tone} 不要解释，不要道歉，只输出团队的名称。"),
            "from Latin to Chinese",
        ),
        (tagged("MAGIC KEEP {tone} \\u9000\\u8d27"), "escape codes"),
        (tagged("MAGIC KEEP {tone} Envoyez chaque demande à la bonne équipe, sans rien ajouter."), "from en to fr"),
        (lambda request: Raw(400, "no"), "the proposer failed"),
    ],
)
@pytest.mark.slow
def test_a_faulty_rewrite_is_dropped_before_any_call(project, server, reply, why):
    project.write("prompt.md", "Route the ticket. KEEP {tone}")
    project.configure(search={"examples": 0, "keep": ["KEEP"]})
    with_proposer(project, reply, right_when(lambda r: False))
    ran = project.optimize()
    assert why in ran.err
    assert not [request for request in server.requests if not is_proposer(request) and "MAGIC" in request.prompt]


@pytest.mark.parametrize(
    ("before", "after", "change"),
    [
        ("你是客服，请回答问题。", "Always state the return period.", ("Chinese", "Latin")),
        ("你是客服，请回答问题。", "Always mention the 退货期限 in your reply.", ("Chinese", "Latin")),
        ("你是客服，请回答问题。", "必ず返品期限を伝えてください。", ("Chinese", "Japanese")),
        ("Answer the question.", "Всегда называй срок возврата.", ("Latin", "Cyrillic")),
        ("你是客服，请回答问题。", "先调用 get_price 再回答。", None),
        ("你是客服，请回答问题。", "输出 billing, shipping, returns, billing, shipping", None),
        ("Answer the question.", "Say 退货期限 too.", None),
        ("Réponds à la question.", "Précise le délai.", None),
        ("{{input}}", "1 + 1", None),
        ("123", "你好", None),
    ],
)
def test_a_change_of_language_is_told_from_a_borrowed_name(before, after, change):
    names = "" if change else "billing shipping returns 退货期限"
    assert from_and_to(change_of_script(before, after, names)) == change


@pytest.mark.parametrize("tags", [True, False])
def test_text_reaches_the_proposer_and_comes_back_as_itself(project, server, tags):
    text = "你是客服 🙂，把答案放在 <answer> 里，A & B < C，不要改动 &amp; 和 \\u4e2d。"
    project.write("prompt.md", text)

    def reply(request):
        new = f"{shown(request['messages'], 'instruction')}务必认真。"
        return tagged(new)(request) if tags else new

    with_proposer(project, reply, right_when(lambda request: "务必" in request.prompt))
    assert project.optimize().json["winner"]["prompts"]["main"] == f"{text}务必认真。"


POLICIES = [f"Policy {n}: " + "be kind and exact, " * 20 + "always." for n in range(1, 5)]


@pytest.mark.parametrize("between", ["\n\n", "\n", " "])
@pytest.mark.parametrize(("number", "new"), [(2, "Policy 2: think."), (2, ""), (4, ""), (1, "")])
@pytest.mark.slow
def test_in_a_long_prompt_one_passage_changes_and_the_rest_is_left_alone(project, server, between, number, new):
    project.write("prompt.md", between.join(POLICIES) + "\n")
    old = POLICIES[number - 1]

    def reply(request):
        return "" if "<new_instruction>" in request.question else f"<edit><old>{old}</old><new>{new}</new></edit>"

    with_proposer(project, reply, right_when(lambda request: old not in request.prompt))
    expected = between.join(filter(None, [new if policy == old else policy for policy in POLICIES])) + "\n"
    assert project.optimize().json["winner"]["prompts"]["main"] == expected


@pytest.mark.parametrize(
    ("before", "after", "change"),
    [
        ("Route the ticket.", "Ordne jedes Ticket dem richtigen Team zu.", ("en", "de")),
        ("Réponds à la question du client.", "Always state the return period in your answer.", ("fr", "en")),
        ("Triage bug reports.", "A report is high if it loses data or money.", None),
        ("Translate a message.", "Keep the names, and use a formal tone.", None),
        ("Classify the text.", "cancelar pedido, devolución producto, estado envío", None),
        ("把 user query 分到 right team，只输出类别名称。", "先看 numéro de commande 再判断类别，不要解释。", None),
    ],
)
def test_a_change_of_language_is_noticed_within_one_script(before, after, change):
    why = language_objection(before, after, "cancelar pedido devolución producto estado envío")
    assert from_and_to(why and why.arguments["change"]) == change


def test_a_text_that_is_too_long_is_asked_for_once_more(project, server):
    def reply(request):
        return "MAGIC" if "is too long" in request.question else "MAGIC " + "and so on " * 20

    project.configure(search={"examples": 0, "max_prompt_chars": 100})
    with_proposer(project, reply, right_when(lambda request: "MAGIC" in request.prompt))
    assert project.optimize().json["winner"]["prompts"]["main"] == "MAGIC"
    assert "at most 100 characters" in next(filter(is_proposer, server.requests)).question


def test_a_rewrite_that_loses_the_jinja_of_the_user_s_own_program_is_dropped():
    task = task_for(numbered(range(4)), prompt="{% for d in docs %}{{ d | upper }}{% endfor %}")
    assert objection(task, proposal("Answer.").recipe, tried=()).kind == "trial.why_loses_placeholder"


def test_no_real_frontier_instruction_is_too_long_pasted_or_in_another_language():
    train = [Case(str(n), row["text"]) for n, row in enumerate(public_rows("facility/cases.jsonl"))]
    task = task_for(train, prompt="Read the provided message and determine the urgency.")
    for row in public_rows("frontier-proposals/proposals.jsonl"):
        part = apply_reply(row["text"], Part(task.baseline.text))
        assert part.instruction == row["text"].strip()
        assert objection(task, proposal(part.instruction).recipe, tried=()) is None
        assert language_objection(task.baseline.text, part.instruction, "") is None
