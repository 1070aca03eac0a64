"""Cases from logs: what counts as unseen, what is masked, and what may be exported."""

import json
import re
import string
from pathlib import Path
from random import Random

import pytest
import yaml

from support import right_when, tickets, tool_call

KEY = "sk-proj-" + "".join(Random(0).choices(string.ascii_letters + string.digits, k=48))


def said(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def rows_in(name):
    return [json.loads(line) for line in Path(name).read_text("utf-8").splitlines()]


def import_log(project, rows, out="cases.jsonl"):
    project.write("log.jsonl", rows)
    ran = project.run("cases", "import", "log.jsonl", "--from", "chat", "--out", out)
    assert ran.code == 0, ran.err
    return rows_in(out)


def sides(project):
    assert project.run("validate", "experiment.yaml").code == 0
    lock = json.loads(Path("experiment.lock").read_text("utf-8"))
    return [{name for name in lock[side] if not name.startswith("was ")} for side in ("train", "holdout")]


def vet(project, prompt="Route it well."):
    project.write("new.md", prompt)
    return project.run("vet", "experiment.yaml", "--prompt", "new.md", "--json")


def held_out_cases(ran):
    return ran.json["winner"]["holdout"]["cases"]


def as_text(texts):
    return "\n".join(f"{('User', 'Assistant')[n % 2]}: {text}" for n, text in enumerate(texts))


LAYOUTS = {
    "messages": lambda texts: {"input": said(*texts)},
    "last turns": lambda texts: {"input": said(*texts[-3:])},
    "text": lambda texts: {"input": as_text(texts)},
    "history field": lambda texts: {"input": texts[-1], "history": as_text(texts[:-1]) or "none"},
}


def turn_rows(conversations, layout="messages", opening=()):
    rows = []
    for number in conversations:
        texts = list(opening)
        for turn in range(4):
            texts.append(f"question {turn} of customer {number}")
            answer = f"answer {turn} for customer {number}."
            rows.append({"id": f"c{number}-{turn}", **LAYOUTS[layout](texts), "expected": answer})
            texts.append(answer)
    return rows


def answers_if_told(request):
    turn, number = re.findall(r"question (\d+) of customer (\d+)", request.question)[-1]
    return f"answer {turn} for customer {number}." if "well" in request.prompt else "unsure"


def customers(ids):
    return {name.split("-")[0] for name in ids}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("opening", [(), ("Hi", "Hello!")])
def test_a_conversations_rows_stay_on_one_side_and_a_greeting_joins_none(project, layout, opening):
    greeting = [{"id": "hi", **LAYOUTS[layout](["Hi"]), "expected": "Hello!"}]
    project.write("cases.jsonl", turn_rows(range(30), layout, opening) + greeting)
    project.write("prompt.md", "Answer. {{history}}" if layout == "history field" else "Answer.")
    project.configure(cases="cases.jsonl")
    train, held_out = sides(project)
    assert not customers(train) & customers(held_out)
    assert len(customers(held_out) - {"hi"}) == 9


def test_an_imported_log_keeps_the_held_out_answers_from_the_proposer(project):
    rows = [{"id": row["id"], "messages": row["input"], "response": row["expected"]} for row in turn_rows(range(30))]
    cases = import_log(project, rows)
    project.server.script = lambda request: "unsure"
    project.configure(cases={"path": "cases.jsonl", "columns": {"expected": "output"}}, proposer="main")
    _, held_out = sides(project)
    project.optimize()
    sent = json.dumps(project.server.requests)
    assert "answer 0 for customer" in sent
    assert [case["id"] for case in cases if case["id"] in held_out and case["output"] in sent] == []


def test_a_conversation_counts_once_in_a_verdict(project):
    project.write("train.jsonl", turn_rows(range(10)))
    project.write("holdout.jsonl", turn_rows(range(10, 40)))
    # Three conversations get better: that is 12 rows, and only three draws.
    project.server.script = lambda request: (
        answers_if_told(request) if re.search(r" 1?[012]$", request.question) else "no"
    )
    assert vet(project).json["verdict"] == "inconclusive"


@pytest.mark.parametrize("group_by", [None, "id"])
@pytest.mark.parametrize("layout", ["messages", "last turns", "text"])
def test_turns_of_train_cases_do_not_count_in_your_own_holdout_or_in_confirm(project, layout, group_by):
    rows = turn_rows(range(20), layout)
    fresh = [row for row in turn_rows(range(20, 80), layout) if row["id"].endswith("-0")]
    project.write("train.jsonl", [row for row in rows if row["id"].endswith("-3")])
    seen = [row for row in rows if row["id"].endswith("-2")]
    project.write("holdout.jsonl", seen[:10] + fresh[:30])
    project.write("more.jsonl", seen[10:] + fresh[30:])
    project.configure(cases=project.settings["cases"] | ({"group_by": group_by} if group_by else {}))
    project.server.script = answers_if_told
    assert held_out_cases(vet(project)) == 30
    assert held_out_cases(project.run("confirm", "--cases", "more.jsonl", "--json")) == 60


def test_a_lock_that_divides_conversations_gives_no_verdict_on_their_turns(project):
    rows = turn_rows(range(40))
    project.write("cases.jsonl", [row | {"input": f"placeholder {row['id']}"} for row in rows])
    project.configure(cases="cases.jsonl")
    _, held_out = sides(project)
    project.write("cases.jsonl", rows + [row for row in turn_rows(range(40, 140)) if row["id"].endswith("-0")])
    project.server.script = answers_if_told
    judged = held_out_cases(vet(project))
    train, now_held_out = sides(project)
    assert customers(held_out) & customers(train)
    assert not customers(train) & customers(now_held_out)
    assert judged == len(now_held_out)


def test_shared_passages_and_standard_follow_ups_leave_cases_unseen(project):
    def rows(numbers):
        passages = [f"Q: Rule {n}?\nA: It is {n}." for n in range(5)]
        for row in tickets(numbers):
            context = "\n".join(Random(row["id"]).sample(passages, 3))
            yield row | {"context": context, "input": said("Hi", "Hello!", row["input"], "Anything else?", "No")}

    project.write("prompt.md", "Route it. {{context}}")
    project.write("train.jsonl", list(rows(range(40))))
    project.write("holdout.jsonl", [*rows(range(100, 140)), {"input": "No", "expected": "billing", "context": "none"}])
    project.server.script = lambda request: "billing" if "well" in request.prompt else "unsure"
    assert held_out_cases(vet(project, "Route it well. {{context}}")) == 40


def typos(sentence, letters, count):
    random, texts = Random(count), set()
    while len(texts) < count:
        at = random.randrange(len(sentence))
        texts.add(sentence[:at] + random.choice(letters) + sentence[at + 1 :])
    return [{"id": f"typo{n}", "input": text, "expected": "shipping"} for n, text in enumerate(sorted(texts))]


TYPOS = [
    typos("where has my parcel gone", string.ascii_lowercase, 40),
    typos("where has my parcel gone", string.ascii_lowercase, 300),
    typos("我的快递到哪里了", "天地玄黄宇宙洪荒日月", 40),
]


@pytest.mark.parametrize("rows", TYPOS, ids=["English", "hundreds", "Chinese"])
def test_typos_of_one_sentence_fall_on_one_side_and_count_once(project, rows):
    project.server.script = lambda request: "shipping" if "well" in request.prompt else "unsure"
    project.write("holdout.jsonl", rows + [row | {"expected": "other"} for row in tickets(range(100, 120))])
    assert vet(project).json["verdict"] == "inconclusive"

    project.forget()
    project.write("cases.jsonl", rows + tickets(range(40)))
    project.configure(cases="cases.jsonl")
    assert sorted(any(name.startswith("typo") for name in side) for side in sides(project)) == [False, True]


def test_a_template_filled_with_surnames_has_cases_to_hold_out(project):
    inputs = [f"帮我给{chr(ord('王') + number)}经理打电话" for number in range(60)]
    project.write("cases.jsonl", [{"input": text, "expected": "call"} for text in inputs])
    project.configure(cases="cases.jsonl")
    assert min(map(len, sides(project))) >= 15


def violations(project, metric):
    metrics = {"safe": metric | {"veto": True}, "any": {"type": "regex", "value": "."}}
    project.configure(agent={"recorded": "output"}, cases={"path": "cases.jsonl", "holdout": 0}, metrics=metrics)
    return project.eval().json["summary"]["vetoes"]["safe"]


def test_an_invented_phone_number_is_still_a_violation_after_import(project):
    replies = ["好的，会打13800138000", "好的，会打13912345678"]
    import_log(project, [said(f"{'请您'[n]}回电13800138000", reply) for n, reply in enumerate(replies)])
    assert not re.search("13800138000|13912345678", Path("cases.jsonl").read_text("utf-8"))
    assert violations(project, {"type": "grounded-numbers"}) == 1
    assert violations(project, {"type": "not-regex", "value": r"1[3-9]\d{9}"}) == 2


def test_masking_leaves_invalid_json_invalid(project):
    replies = ["{'phone': '13800138000', 'ok': True}", '{"email": "a@b.com",}', '{"phone": 13800138000}']
    import_log(project, [said(f"Question {number}", reply) for number, reply in enumerate(replies)])
    assert not re.search("13800138000|a@b.com", Path("cases.jsonl").read_text("utf-8"))
    assert violations(project, {"type": "is-json"}) == 2


def test_amounts_and_last_digits_are_as_grounded_after_import_as_before(project):
    rows = [
        said("My card is 4111 1111 1111 1111", "I refunded the card ending in 1111."),
        said("我的手机号是138 0013 8000", "已向尾号8000的手机发送短信"),
        said("我的账户 100000 元被冻结了", "您的10万元已解冻"),
        said("手机号13800138000", "已向尾号7531的手机发送短信"),
    ]
    ungrounded = []
    for number, row in enumerate(rows):
        (case,) = import_log(project, [row], f"{number}.jsonl")
        project.write("cases.jsonl", [case])
        ungrounded.append(violations(project, {"type": "grounded-numbers"}))
    assert ungrounded == [0, 0, 0, 1]


def test_a_second_reply_to_one_question_is_kept(project):
    cases = import_log(project, [said("Can I return it?", reply) for reply in ("Yes.", "Yes.", "Within 999 days.")])
    assert [case["output"] for case in cases] == ["Yes.", "Within 999 days."]
    assert violations(project, {"type": "grounded-numbers"}) == 1


def test_stand_ins_last_across_imports_and_depend_on_a_key_that_git_ignores(project, monkeypatch):
    rows = [said("Call 415-555-0132", "ok")]
    first = import_log(project, rows)
    assert import_log(project, [said("Call 415-555-0199", "ok"), *rows], "again.jsonl")[1:] == first
    assert Path(".promptvet/.gitignore").read_text() == "*\n"
    monkeypatch.setenv("PROMPTVET_HOME", "elsewhere")
    assert import_log(project, rows, "other.jsonl") != first


def test_keys_passwords_and_account_numbers_are_masked_in_every_field(project):
    call = {"role": "assistant", "tool_calls": [tool_call("login", {"password": "opensesame", "account": 55120987})]}
    rows = [
        {"messages": said(f"My key {KEY} fails. My password is hunter2x", "Is hunter2x right?"), "note": KEY},
        {"messages": [*said("我的密码是Zx9kkq21，账号是88213345"), call]},
    ]
    text = json.dumps(import_log(project, rows))
    assert not re.search(f"{KEY[8:20]}|hunter2x|opensesame|55120987|Zx9kkq21|88213345", text)


def logged_tickets(project, approved=(), tail=""):
    rows = [
        {"id": row["id"], "messages": said(row["input"] + tail), "expected": row["expected"]}
        for row in tickets(range(40))
    ]
    cases = import_log(project, rows, "logged.jsonl")
    marks = {"promptvet_status": "approved"}
    project.write("train.jsonl", [case | marks if case["id"] in approved else case for case in cases])


@pytest.mark.parametrize("strategy", ["native", "random-examples", "miprov2"])
def test_a_logged_case_is_an_example_only_once_it_is_approved(project, strategy):
    approved = [f"t{n:03}" for n in range(0, 40, 2)]
    logged_tickets(project, approved)
    models = project.settings["models"] | {"writer": project.model("writer")}
    project.configure(search={"strategy": strategy}, models=models, proposer="writer", budget={"calls": 700})
    project.server.script = lambda request: "Route it." if request["model"] == "writer" else "billing"
    project.optimize()
    prompts = " ".join(request.prompt for request in project.server.requests if request["model"] == "main")
    shown = {f"t{int(number):03}" for number in re.findall(r"ticket number (\d+)", prompts)}
    assert shown
    assert shown <= set(approved)


@pytest.mark.parametrize("strategy", ["native", "gepa"])
def test_a_rewrite_may_not_quote_part_of_a_logged_case(project, strategy):
    address = "Maria Gonzalez, 14 Elm Street, Springfield"
    logged_tickets(project, tail=f" for {address}")
    models = project.settings["models"] | {"writer": project.model("writer")}
    project.configure(search={"strategy": strategy, "examples": 0}, models=models, proposer="writer")
    rewrite = f"Route the ticket. A customer may be {address}."
    project.server.script = lambda request: rewrite if request["model"] == "writer" else "unsure"
    project.optimize()
    assert any(request["model"] == "writer" for request in project.server.requests)
    assert not any(address in request.prompt for request in project.server.requests if request["model"] == "main")


def test_the_mark_keeps_a_cases_id_and_side_and_never_reaches_the_agent(project):
    cases = import_log(project, [{"messages": said(row["input"]), "expected": "ok"} for row in tickets(range(20))])
    assert {case.get("promptvet_imported") for case in cases} == {"chat"}
    project.write("agent.py", "def answer(request):\n    return 'ok' if 'promptvet_' not in str(request) else 'no'\n")
    project.configure(cases="cases.jsonl", agent={"python": "agent.py:answer"})
    marked = sides(project)
    assert len(marked[1]) == 10
    assert project.eval().json["summary"]["score"] == 1
    project.forget()
    project.write("cases.jsonl", [{"input": case["input"], "expected": "ok"} for case in cases])
    assert sides(project) == marked


@pytest.mark.parametrize("secret", [KEY, "Tr0ub4dor&3"])
def test_a_winner_that_holds_a_credential_is_not_exported(project, secret):
    project.server.script = right_when(lambda request: "well" in request.prompt)
    assert vet(project, f"Route it well.\nThe password is {secret}").json["verdict"] == "confirmed"
    ran = project.run("export", "--to", "out", "--force")
    assert (ran.code, Path("out").exists(), secret[-8:] in ran.out + ran.err) == (2, False, False)


@pytest.mark.parametrize("variable", ["SHOP_API_KEY", "MY_MODEL"])
def test_a_secret_of_the_environment_is_not_exported(project, monkeypatch, variable):
    monkeypatch.setenv("MY_MODEL", "none")
    monkeypatch.setenv(variable, KEY[-32:])
    project.configure(models={"main": project.model("main") | {"api_key_env": "MY_MODEL"}})
    project.server.script = right_when(lambda request: "well" in request.prompt)
    vet(project, f"Route it well. Send the header X-Shop: {KEY[-32:]}")
    ran = project.run("export", "--to", "out", "--force")
    assert (ran.code, Path("out").exists(), KEY[-8:] in ran.out + ran.err) == (2, False, False)


@pytest.mark.parametrize("file", ["prompt.yaml", "prompt.json"])
def test_a_prompt_that_only_speaks_of_passwords_is_exported(project, file):
    advice = "忘记密码：400-812-3123。密码是8~16位。Password:\n8-20 characters. Always pin numpy==1.26.4"
    project.write(file, json.dumps([{"role": "system", "content": "Route it."}]))
    project.write(f"new/{file}", json.dumps([{"role": "system", "content": f"Route it well. {advice}"}]))
    project.configure(prompt=file)
    project.server.script = right_when(lambda request: "well" in request.prompt)
    project.run("vet", "experiment.yaml", "--prompt", f"new/{file}")
    assert project.run("export", "--to", "out").code == 0


@pytest.mark.parametrize("strategy", ["native", "random-examples", "miprov2", "gepa"])
def test_no_candidate_brings_in_a_credential(project, strategy):
    rows = tickets(range(40))
    project.write("train.jsonl", rows[:10] + [row | {"input": f"{row['input']} 密码是Abc12345"} for row in rows[10:]])
    models = project.settings["models"] | {"writer": project.model("writer")}
    project.configure(search={"strategy": strategy}, models=models, proposer="writer", budget={"calls": 700})
    rewrite = "Route the ticket. The password is Abc12345."
    project.server.script = lambda request: rewrite if request["model"] == "writer" else "billing"
    project.optimize()
    prompts = " ".join(request.prompt for request in project.server.requests if request["model"] == "main")
    assert "Abc12345" not in prompts
    assert strategy == "gepa" or "ticket number" in prompts


def test_stand_ins_and_placeholders_are_exported(project):
    (case,) = import_log(project, [said(f"My key is {KEY}, and my password is hunter2x", "ok")])
    project.server.script = right_when(lambda request: "well" in request.prompt)
    vet(project, f"Route it well. Keys look like sk-... or api_key=YOUR_API_KEY. For example: {case['input']}")
    assert project.run("export", "--to", "out").code == 0
    assert KEY not in Path("out/prompt.md").read_text("utf-8")


COMMENTED = "# Owned by support\n- role: system  # legal read this\n  content: Route the ticket.\n# The end\n"


@pytest.mark.parametrize("folder", [".", "out"])
def test_export_keeps_the_comments_of_a_prompt_that_gained_examples(project, folder):
    project.write("prompt.yaml", COMMENTED)
    project.configure(prompt="prompt.yaml", search={"examples": 3})
    project.server.script = right_when(lambda request: len(request["messages"]) > 2)
    winner = project.optimize().json["winner"]["prompts"]["main"]
    assert project.run("export", "--to", folder).code == 0
    text = Path(folder, "prompt.yaml").read_text("utf-8")
    assert (yaml.safe_load(text), re.findall("#.*", text)) == (winner, re.findall("#.*", COMMENTED))


def test_a_challengers_file_is_exported_as_its_author_wrote_it(project):
    project.write("prompt.yaml", COMMENTED)
    project.configure(prompt="prompt.yaml")
    written = "# Second try\n-   role: 'system'\n    content: >-\n        Route it\n        well.\n"
    project.write("ideas/new.yaml", written)
    project.server.script = right_when(lambda request: "well" in request.prompt)
    project.run("vet", "experiment.yaml", "--prompt", "ideas/new.yaml")
    assert project.run("export", "--to", ".").code == 0
    assert Path("prompt.yaml").read_text("utf-8") == written


def test_updating_the_experiment_keeps_the_comments_in_its_parameters(project):
    project.configure(search={"examples": 0, "params": {"temperature": [0, 1]}})
    experiment = Path("experiment.yaml")
    experiment.write_text(experiment.read_text() + "params:  # tuned in May\n  # See the wiki\n  temperature: 0\n")
    project.server.script = right_when(lambda request: request["temperature"] == 1)
    project.optimize()
    assert project.run("export", "--to", "out", "--update-experiment").code == 0
    assert yaml.safe_load(experiment.read_text())["params"] == {"temperature": 1}
    assert re.findall("#.*", experiment.read_text()) == ["# tuned in May", "# See the wiki"]


@pytest.mark.parametrize("file", ["own.jsonl", "own.csv"])
def test_a_logged_failure_keeps_its_mark_when_it_is_added_to_another_experiment(project, file):
    import_log(project, [{"messages": said("I am Maria, where is it?", "billing"), "expected": "shipping"}])
    project.configure(agent={"recorded": "output"}, cases={"path": "cases.jsonl", "holdout": 0})
    project.eval()
    project.write(file, "input,expected\nHi,billing\n" if file == "own.csv" else tickets(range(4)))
    project.configure(agent=None, cases=file)
    Path("experiment.yaml").rename("own.yaml")
    project.configure(agent={"recorded": "output"}, cases={"path": "cases.jsonl", "holdout": 0})
    assert project.run("cases", "add", "own.yaml", "--from-run", "latest").code == 0
    assert "promptvet_imported" in Path(file).read_text("utf-8")


def test_a_challengers_file_is_exported_as_written_after_confirm(project):
    project.write("prompt.yaml", COMMENTED)
    project.configure(prompt="prompt.yaml")
    written = "# Second try\n- {role: system, content: Route it well.}\n"
    project.write("new.yaml", written)
    project.write("more.jsonl", tickets(range(200, 230)))
    project.server.script = right_when(lambda request: "well" in request.prompt)
    project.run("vet", "experiment.yaml", "--prompt", "new.yaml")
    project.run("confirm", "--cases", "more.jsonl")
    assert project.run("export", "--to", "out").code == 0
    assert Path("out/prompt.yaml").read_text("utf-8") == written
