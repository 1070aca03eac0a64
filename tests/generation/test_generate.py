import json
import re
from collections import Counter
from pathlib import Path

import pytest
import yaml

import promptvet
from generating import ScriptedGenerator, as_lines, objects_in, phase_of
from promptvet.cases.fields import SimulatedCase
from promptvet.runs.preflight.loading import open_experiment
from support import LABELS, ROOT, Raw, arguments_of, completion, tickets

pytestmark = pytest.mark.slow

POLICY = "".join(
    f"# Rule {n}\n\n" + f"Parcels of class {n} are sent back within {n} days. " * 12 + "\n\n" for n in range(4)
)


@pytest.fixture
def writer(project):
    project.configure(cases="cases.jsonl")
    project.server.script = ScriptedGenerator()
    return project.server.script


def generate(project, count=12, *arguments, out="cases.jsonl"):
    return project.run("cases", "generate", "experiment.yaml", "--count", count, "--out", out, "--json", *arguments)


def rows(name="cases.jsonl"):
    return [json.loads(line) for line in Path(name).read_text("utf-8").splitlines()]


def requests(project, phase):
    return [each.question for each in project.server.requests if phase_of(each.question) == phase]


def test_a_hundred_drafts_take_a_plan_four_batches_and_four_checks(project, writer):
    result = generate(project, 100).json
    assert Counter(phase_of(each.question) for each in project.server.requests) == {"plan": 1, "write": 4, "check": 4}
    assert (result["drafts"], result["coverage"], result["agreed"], result["spent"]["calls"]) == (100, 1, 100, 9)
    assert all(cell["planned"] == cell["written"] for cell in result["plan"])
    assert {(row["promptvet_status"], row["promptvet_labelled_by"]) for row in rows()} == {("draft", "model")}
    assert all(row["promptvet_tests"] == f"about {row['expected']}" for row in rows())
    assert Counter(row["promptvet_kind"] for row in rows())["ordinary"] > 50
    assert not open_experiment("experiment.yaml", searching=False).cases.holdout


def test_coverage_counts_the_cells_that_got_no_draft(project, writer):
    assert generate(project, 3).json["coverage"] == pytest.approx(3 / 9)
    assert sorted(row["expected"] for row in rows()) == sorted(LABELS)


def test_the_check_is_blind_and_a_disagreement_is_flagged(project, writer):
    writer.answer = lambda case: "billing"
    result = generate(project).json
    (check,) = requests(project, "check")
    assert all(each.keys() == {"case", "input"} for each in objects_in(check, "cases"))
    assert [each["input"] for each in objects_in(check, "cases")] != [row["input"] for row in rows()]
    assert all(row.get("promptvet_doubt") == (None if row["expected"] == "billing" else "billing") for row in rows())
    assert (result["agreed"], result["disagreed"]) == (4, 8)


def test_an_answer_that_the_check_left_out_is_flagged_and_never_counts_as_agreed(project, writer):
    writer.answer = lambda case: ""
    assert generate(project).json["unchecked"] == 12
    assert all("not checked" in row["promptvet_doubt"] for row in rows())


def test_free_text_answers_are_compared_by_a_further_call(project, writer):
    writer.is_closed = False
    writer.change = lambda draft, n: draft | {"expected": "Ask billing."}
    assert generate(project).json["agreed"] == 4
    assert all(("promptvet_doubt" in row) != row["input"].endswith("billing") for row in rows())


def test_no_request_depends_on_a_held_out_case(project, writer):
    project.configure(cases={"train": "train.jsonl", "holdout": "holdout.jsonl", "slices": ["tier"]})
    project.write("train.jsonl", tickets(range(9), tier=lambda n: "gold"))
    project.write("notes.md", POLICY)
    asked = []
    for secret in ("alpha", "omega"):
        project.forget()
        project.write(
            "holdout.jsonl", [{"input": f"{secret} {n}", "expected": secret, "tier": secret} for n in range(9)]
        )
        assert generate(project, 12, "--docs", "[nh]o*", out=f"{secret}.jsonl").code == 0
        asked.append(sorted(each.question for each in project.server.requests))
    assert asked[0] == asked[1]
    assert "ticket number 3 needs" in requests(project, "write")[0]


def test_with_a_fraction_only_train_cases_are_shown(project, writer):
    project.write("cases.jsonl", tickets(range(20)))
    generate(project, out="new.jsonl")
    said = "".join(each.question for each in project.server.requests)
    cases = open_experiment("experiment.yaml", searching=False).cases
    assert {case.id for case in cases.all if case.text in said} == {case.id for case in cases.train}


def test_copies_are_dropped_and_topped_up(project, writer):
    project.configure(cases={"train": "train.jsonl", "holdout": "holdout.jsonl"})
    texts = [
        "Ticket number 102 needs a team!",
        "ticket numbr 3 needs a team",
        "a new one of its own",
        "a new one of its awn",
    ]
    writer.wrap = lambda drafts: as_lines([{"input": each, "expected": "billing"} for each in texts] + drafts[4:])
    result = generate(project, 12, out="new.jsonl").json
    assert [row["input"] for row in rows("new.jsonl") if row["input"] in texts] == ["a new one of its own"]
    assert (result["duplicates"], result["near_copies"]) == (3, 4)
    writer.wrap = as_lines
    writer.change = lambda draft, n: draft | ({"input": "always the same"} if n > 8 else {})
    project.forget()
    assert generate(project, 12, out="more.jsonl").json["drafts"] == 12
    assert "always the same" in requests(project, "write")[-1]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda drafts: f"Sure! Here they are {{as asked}}:\n```json\n{json.dumps(drafts, indent=2)}\n```\nEnjoy.",
        lambda drafts: json.dumps({"cases": drafts}),
        lambda drafts: completion(json.dumps({"cases": drafts * 2})[:500], "length"),
        lambda drafts: as_lines(each | {"item": "x", "expected": each["expected"].upper()} for each in drafts * 2),
    ],
)
def test_fences_chatter_and_a_cut_off_reply_still_give_every_draft(project, writer, wrap):
    writer.wrap = wrap
    assert generate(project).json["drafts"] == 12
    assert {row["expected"] for row in rows()} == set(LABELS)


@pytest.mark.parametrize("change", [{"expected": "sales"}, {"expected": ""}, {"input": {"a": 1}}, {"context": None}])
def test_a_draft_that_could_not_be_run_or_scored_is_dropped(project, writer, change):
    project.write("prompt.md", "Route the ticket by {{context}}.")
    writer.change = lambda draft, n: draft | {"context": "the rules"} | (change if n == 4 else {})
    result = generate(project, 6).json
    assert (result["drafts"], result["unusable"]) == (6, 1)
    assert project.run("validate", "experiment.yaml", "--json").json["cases"] == 6


@pytest.mark.parametrize("reply", ["I am a small model.", '{"input": ' * 3000, '{"input": "hi"}', Raw(400, "too long")])
def test_a_useless_model_gets_advice_and_writes_no_file(project, writer, reply):
    project.server.script = lambda request: reply
    ran = generate(project)
    assert (ran.code, Path("cases.jsonl").exists()) == (3, False)
    assert "name a stronger model in `generator`" in ran.err
    assert len(project.server.requests) == 2


def test_a_useless_reply_is_not_kept_for_the_next_run(project, writer):
    project.server.script = lambda request: "no"
    generate(project)
    project.server.script = writer
    assert generate(project).json["drafts"] == 12


def test_a_run_that_the_budget_ends_goes_on_without_paying_twice(project, writer):
    project.configure(budget={"calls": 3})
    ran = generate(project, 50)
    assert (ran.code, Path("cases.jsonl").exists(), len(project.server.requests)) == (3, False, 3)
    assert "run the same command again" in ran.err
    result = generate(project, 50).json
    assert (result["drafts"], result["spent"]["cached"], len(project.server.requests)) == (50, 3, 5)


def test_a_second_run_beside_the_first_drafts_writes_new_ones(project, writer):
    project.configure(cases="drafts/*.jsonl")
    results = [generate(project, out=f"drafts/{name}.jsonl").json for name in "ab"]
    assert [(each["drafts"], each["duplicates"], each["in_experiment"]) for each in results] == [(12, 0, True)] * 2


def test_passages_become_the_context_and_each_is_one_group(project, writer):
    project.write("prompt.md", "Answer from this: {{context}}")
    project.write("docs/退货.md", POLICY)
    writer.change = lambda draft, n: draft | {"passage": n % 4 + 1}
    result = generate(project, 12, "--docs", "docs/*.md").json
    assert (result["passages"], result["passages_used"]) == (4, 4)
    assert all(row["context"] in POLICY and "docs/退货.md:" in row["promptvet_tests"] for row in rows())
    cases = open_experiment("experiment.yaml", searching=False).cases
    assert len({(cases.identity.group(case), case.get("context")) for case in cases.all}) == 4


def test_a_variation_on_a_train_case_names_it_as_its_source(project, writer):
    project.configure(cases={"train": "train.jsonl", "holdout": "holdout.jsonl"})
    project.write("train.jsonl", tickets(range(3)))
    writer.change = lambda draft, n: draft | {"example": 2}
    generate(project, out="new.jsonl")
    assert {row["promptvet_source"] for row in rows("new.jsonl")} == {"t001"}


def test_where_no_metric_reads_expected_a_draft_has_its_own_rubric(project, writer):
    project.configure(metrics={"polite": {"type": "llm-rubric", "value": "It is polite."}})
    writer.change = lambda draft, n: draft | {"rubric": "It names {{the}} team."}
    generate(project)
    setup = open_experiment("experiment.yaml", searching=False)
    assert all(setup.scoring.metrics_for(case)["own_rubric"].applies(case) for case in setup.cases.all)


def test_the_generator_is_told_of_tools_vetoes_and_the_prompts_language(project, writer):
    project.write("prompt.md", "你是客服，请先查询订单。")
    metrics = {"calls": {"type": "tool-trajectory"}, "quiet": {"type": "not-contains", "value": "密码", "veto": True}}
    project.configure(agent={"tools": [{"name": "find_order"}]}, metrics=metrics)
    writer.is_closed, writer.change = False, lambda draft, n: draft | {"expected": [{"name": "find_order"}]}
    assert generate(project).json["drafts"] == 12
    for each in ("find_order", '"veto": true', "in Chinese"):
        assert each in requests(project, "plan")[0]
    assert "the right tool calls" in requests(project, "write")[0]


@pytest.mark.parametrize("out", ["c.csv", "c.tsv", "c.xlsx", "c.json", "c.yaml"])
def test_drafts_are_written_in_any_format_under_the_experiments_columns(project, writer, out):
    project.configure(cases={"path": out, "columns": {"input": "问题", "expected": "label"}, "encoding": "gbk"})
    writer.change = lambda draft, n: draft | {"input": f"=1+1 你好 {draft['input']}"}
    generate(project, out=out)
    cases = open_experiment("experiment.yaml", searching=False).cases
    assert [case.text[:7] for case in cases.train] == ["=1+1 你好"] * 12


@pytest.mark.parametrize(
    ("settings", "model"),
    [({}, "main"), ({"proposer": "strong"}, "strong"), ({"proposer": "main", "generator": "strong"}, "strong")],
)
def test_the_generator_defaults_to_the_proposer_and_then_the_model(project, writer, settings, model):
    project.configure(models={each: project.model(each) for each in ("main", "strong")}, cases=None, **settings)
    assert generate(project).json["in_experiment"] is False
    assert {each["model"] for each in project.server.requests} == {model}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out", "train.jsonl"], "already exists"),
        (["--out", "new.txt"], "is not a format"),
        (["--count", "0"], "--count: give the number"),
        (["--docs", "none/*.md"], "no file matches"),
        (["--docs", "scan.pdf"], "is damaged"),
        (["--docs", "blank.md"], "hold no text"),
    ],
)
def test_a_mistake_is_refused_before_any_call(project, writer, arguments, message):
    project.write("scan.pdf", "%PDF-1.7")
    project.write("blank.md", "\n")
    ran = generate(project, 12, *arguments)
    assert (ran.code, project.server.requests) == (2, [])
    assert message in ran.err


def test_a_file_that_appears_during_the_run_is_not_overwritten(project, writer):
    writer.answer = lambda case: project.write("cases.jsonl", "mine").name
    assert (generate(project).code, Path("cases.jsonl").read_text()) == (2, "mine")


@pytest.mark.parametrize(("lang", "words"), [("en", "promptvet review experiment.yaml"), ("zh", "已将 12 条草稿写入")])
def test_the_terminal_shows_the_plan_and_the_next_step(project, writer, lang, words):
    ran = project.run("cases", "generate", "experiment.yaml", "--count", 12, "--out", "cases.jsonl", "--lang", lang)
    assert words in ran.out
    assert "shipping" in ran.out


@pytest.mark.parametrize(
    ("prompt", "metric", "column"),
    [
        ("Classify the ticket as billing, shipping or returns.", "equals", "input"),
        ("Help with {question}, from {context}.", "llm-rubric", "question"),
        ("Answer this: {{ticket}}", "llm-rubric", "ticket"),
        ("退款、物流还是发票？只回答问题的类别。", "equals", "input"),
        ("你是客服，只回答与订单有关的问题。", "llm-rubric", "input"),
        ("资料里没有就只回答“不知道”。资料：{{context}}", "llm-rubric", "input"),
    ],
)
def test_init_with_a_prompt_alone_leads_into_drafting(project, writer, prompt, metric, column):
    project.write("prompt.md", prompt)
    writer.change = lambda draft, n: draft | {"context": "the rules"}
    ran = project.run(
        "init", "new", "--prompt", "prompt.md", "--model", "openai/main", "--base-url", project.server.url
    )
    assert "promptvet cases generate new/experiment.yaml --count 100 --out new/cases.jsonl" in ran.out
    assert yaml.safe_load(Path("new/experiment.yaml").read_bytes())["metrics"]["correct"]["type"] == metric
    assert "promptvet cases generate" in project.run("validate", "new/experiment.yaml").err
    assert promptvet.generate_cases("new/experiment.yaml", count=9, out="new/cases.jsonl").drafts == 9
    assert column in rows("new/cases.jsonl")[0]
    assert len(open_experiment("new/experiment.yaml", searching=False).cases.train) == 9


def test_a_ping_reaches_the_generator(project):
    project.configure(generator="strong", models={each: project.model(each) for each in ("main", "strong")})
    pings = project.run("validate", "experiment.yaml", "--ping", "--json").json["pings"]
    assert ("strong", "generator") in [(each["model"], each["role"]) for each in pings]


def test_the_tutorials_path_from_a_prompt_alone_ends_in_a_verdict_on_approved_drafts(project, writer):
    def script(request):
        if phase_of(request.question):
            return writer(request)
        return request.question.split()[-1] if len(request["messages"]) > 2 else "unsure"

    project.server.script = script
    page = (ROOT / "docs" / "tutorial.md").read_text("utf-8").replace("http://localhost:11434/v1", project.server.url)
    project.write("prompts/router.yaml", re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    for line in re.findall(r"^promptvet (.*)", page.partition("## If you have only a prompt")[2], re.MULTILINE):
        if line.startswith("review"):
            assert "200 train cases are drafts" in project.run("validate", "tuning/experiment.yaml").out
            drafts = rows("tuning/cases.jsonl")
            project.write(
                "tuning/cases.jsonl", [row | {"promptvet_status": "approved"} for row in drafts[::2]] + drafts[1::2]
            )
        else:
            assert project.run(*line.split()).code == 0, line
    result = promptvet.show()
    assert (result.verdict, result.winner.holdout.cases) == ("confirmed", 30)
    assert arguments_of(result.reasons, "search.sample") == {"scored": result.baseline.train.cases, "cases": 170}


def test_with_a_simulated_user_a_draft_has_the_users_goal(project, writer):
    project.configure(simulated_user={"goal": "user_goal"})
    writer.change = lambda draft, n: draft | {"user_goal": f"Get {draft['input']}"}
    generate(project)
    assert '"user_goal": what the user wants' in requests(project, "write")[0]
    assert all(
        isinstance(case, SimulatedCase) for case in open_experiment("experiment.yaml", searching=False).cases.train
    )


def test_a_draft_that_a_reviewer_has_reworded_is_not_written_again(project, writer):
    project.configure(cases="drafts/*.jsonl")
    generate(project, out="drafts/a.jsonl")
    first = rows("drafts/a.jsonl")[0]
    project.write("drafts/a.jsonl", [first | {"input": "in the reviewer's own words"}])
    writer.change = lambda draft, n: first if n == 5 else draft
    assert generate(project, out="drafts/b.jsonl").json["duplicates"] == 1
    assert len(open_experiment("experiment.yaml", searching=False).cases.train) == 13


def said(project):
    return "".join(each.question for each in project.server.requests)


def approve_all(project, name):
    project.write(name, [row | {"promptvet_status": "approved"} for row in rows(name)])


@pytest.mark.parametrize("cases", ["cases.jsonl", {"train": "train.jsonl", "holdout": "holdout.jsonl"}])
def test_neither_a_held_out_case_nor_a_draft_derived_from_it_is_shown(project, writer, cases):
    project.configure(cases=cases)
    name = "train.jsonl" if isinstance(cases, dict) else cases
    project.write(name, tickets(range(6)))
    source = open_experiment("experiment.yaml", searching=False).cases.holdout[0]
    draft = {"input": "its paraphrase", "expected": "billing", "promptvet_status": "draft"}
    project.write(name, [*tickets(range(6)), draft | {"promptvet_source": source.id}])
    assert generate(project, out="new.jsonl").code == 0
    assert source.text not in said(project)
    assert "its paraphrase" not in said(project)


def test_an_approved_case_that_waits_for_its_group_is_no_example(project, writer):
    project.write("cases.jsonl", [*tickets([1]), *tickets([2], promptvet_status=lambda n: "draft")])
    project.write("cases.jsonl", [row | {"promptvet_source": "t001"} for row in rows()])
    generate(project, out="new.jsonl")
    assert "ticket number 1" not in said(project)


def test_a_passage_that_quotes_a_held_out_case_is_not_shown(project, writer):
    project.configure(cases={"train": "train.jsonl", "holdout": "holdout.jsonl"})
    project.write("docs/policy.md", POLICY)
    project.write("docs/backup.jsonl", tickets(range(100, 103)))
    ran = generate(project, 12, "--docs", "docs", out="new.jsonl")
    assert (ran.json["passages"], "ticket number 100" in said(project)) == (4, False)
    assert "docs/backup.jsonl:1" in ran.err
    assert generate(project, 12, "--docs", "docs/backup.jsonl", out="more.jsonl").code == 2


def test_a_later_run_joins_the_train_cases_of_a_passage_and_is_shown_no_held_out_one(project, writer):
    project.configure(cases="drafts/*.jsonl")
    project.write("prompt.md", "Answer from this: {{context}}")
    project.write("policy.md", POLICY)
    writer.change = lambda draft, n: draft | {"passage": n % 4 + 1}
    generate(project, 8, "--docs", "policy.md", out="drafts/a.jsonl")
    approve_all(project, "drafts/a.jsonl")
    held_out = open_experiment("experiment.yaml", searching=False).cases.holdout
    project.server.requests.clear()
    writer.change = lambda draft, n: draft | {"passage": n % 2 + 1}
    assert generate(project, 30, "--docs", "policy.md", out="drafts/b.jsonl").json["passages"] == 2
    assert not any(case.get("context") in said(project) for case in held_out)
    approve_all(project, "drafts/b.jsonl")
    assert open_experiment("experiment.yaml", searching=False).cases.holdout == held_out


def test_a_passage_on_which_one_draft_varies_a_train_case_is_all_in_its_group(project, writer):
    project.configure(cases={"train": "train.jsonl", "holdout": "holdout.jsonl"})
    project.write("train.jsonl", tickets([1]))
    project.write("policy.md", POLICY)
    writer.change = lambda draft, n: draft | {"passage": 1} | ({"example": 1} if n == 2 else {})
    generate(project, 4, "--docs", "policy.md", out="new.jsonl")
    assert [row.get("promptvet_source") for row in rows("new.jsonl")] == ["t001"] * 4


@pytest.mark.parametrize(
    ("document", "named"), [("Parcels go back in a week.", {}), (POLICY, {"context": "class 2 are"})]
)
def test_a_draft_that_gives_no_number_still_gets_its_passage(project, writer, document, named):
    project.write("prompt.md", "Answer from this: {{context}}")
    project.write("policy.md", document)
    writer.change = lambda draft, n: draft | named
    assert generate(project, 3, "--docs", "policy.md").json["passages_used"] == 1


@pytest.mark.parametrize("keys", [("question", "answer"), ("Text", "Label"), ("问题", "答案"), ("ticket", "team")])
def test_the_usual_other_names_and_the_experiments_own_are_read(project, writer, keys):
    project.configure(cases={"path": "cases.jsonl", "columns": {"input": "ticket", "expected": "team"}})
    writer.change = lambda draft, n: {keys[0]: draft["input"], keys[1]: draft["expected"]}
    writer.wrap = lambda drafts: json.dumps({"message": "Here they are", "data": drafts})
    assert generate(project).json["drafts"] == 12
    assert all(row["ticket"].endswith(row["team"]) for row in rows())


def test_an_answer_in_place_of_a_rubric_becomes_one(project, writer):
    project.configure(metrics={"polite": {"type": "llm-rubric", "value": "It is polite."}})
    assert generate(project, 1).code == 0
    assert rows()[0]["metrics"]["own_rubric"]["value"] == "It agrees with this answer: billing"


def test_after_every_draft_is_rejected_a_new_run_writes_others(project, writer):
    generate(project, 3)
    project.write("cases.jsonl", [row | {"promptvet_status": "rejected"} for row in rows()])
    assert generate(project, 3, out="more.jsonl").code == 0


def test_pictures_among_the_documents_are_passed_over(project, writer):
    project.write("docs/policy.md", POLICY)
    project.write("docs/images/logo.png", b"\x89PNG\0")
    assert generate(project, 3, "--docs", "docs").json["passages"] == 4


def test_a_new_workbook_has_the_sheet_that_the_experiment_reads(project, writer):
    project.configure(cases={"path": "c.xlsx", "sheet": "用例"})
    generate(project, 3, out="c.xlsx")
    assert len(open_experiment("experiment.yaml", searching=False).cases.train) == 3


@pytest.mark.parametrize(
    ("prompt", "text", "dropped"),
    [
        ("你是客服，请判断问题的类别。", "Where is my parcel?", 1),
        ("你是客服，请判断问题的类别。", "我的 iPhone case is late", 0),
        ("你是客服，请判断问题的类别。", "total = price * count", 0),
        ("请判断这条英文邮件的类别。", "Where is my parcel?", 0),
        ("Route the ticket.", "我的快递到哪了", 1),
        ("Route the ticket, in any language.", "我的快递到哪了", 0),
    ],
)
def test_a_draft_in_another_language_than_the_users_is_replaced(project, writer, prompt, text, dropped):
    project.write("prompt.md", prompt)
    writer.change = lambda draft, n: draft | ({"input": text} if n == 4 else {})
    result = generate(project, 6).json
    assert (result["drafts"], result["unusable"]) == (6, dropped)
    assert (text in [row["input"] for row in rows()]) != dropped


def test_english_cases_in_train_allow_english_drafts_for_a_chinese_prompt(project, writer):
    project.configure(cases={"train": "train.jsonl", "holdout": "holdout.jsonl"})
    project.write("prompt.md", "你是客服，请判断问题的类别。")
    writer.change = lambda draft, n: draft | {"input": f"Where is it? {draft['input']}"}
    assert generate(project, 3, out="new.jsonl").json["drafts"] == 3


def test_clean_removes_the_generators_replies_once_they_are_old(project, writer):
    calls = generate(project).json["spent"]["calls"]
    assert [promptvet.clean(older_than=days).replies for days in (1, 0, 0)] == [0, calls, 0]
