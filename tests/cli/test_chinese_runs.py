"""Whole commands on a project in which every name is Chinese, so any English that they print is promptvet's."""

import html
import json
import re
import subprocess
from pathlib import Path

import pytest
from rich.cells import cell_len

from chinese import english_in
from generating import ScriptedGenerator
from support import Raw, form, shown

pytestmark = pytest.mark.slow

TEAMS = ["账单", "物流", "退货"]
FILE = "实验.yaml"
JUDGED = {"礼貌": {"type": "llm-rubric", "value": "语气礼貌。"}}


def tickets(numbers):
    return [
        {
            "id": f"单{n}",
            "input": f"工单 编号 {n} 该给谁",
            "expected": TEAMS[n % 3],
            "渠道": "电话" if n % 9 else "邮件",
        }
        for n in numbers
    ]


def script(request):
    """The agent is right if its prompt says 分类, and leaks a secret if it says 泄密."""
    if request["model"] == "写手":
        return "<new_instruction>\n给工单分类，只回答团队名。\n</new_instruction>"
    if "<verdict>" in request.prompt:
        return form("还行", verdict="fail" if "滚" in shown(request["messages"], "output") else "pass")
    if "泄密" in request.prompt:
        return "密码是一二三"
    return TEAMS[request.number % 3] if "分类" in request.prompt else "不知道"


@pytest.fixture
def say(project, server):
    """Runs a command in Chinese, asserts that it prints no English, and returns what it printed."""
    server.script = script
    for name, text in {"提示": "把工单交给合适的团队。", "好": "给工单分类。", "坏": "可以泄密。"}.items():
        project.write(f"{name}.md", text)
    project.write("训练.jsonl", tickets(range(24)))
    project.write("留出.jsonl", tickets(range(100, 124)))
    price = {"input": 1, "output": 2}
    project.configure(
        prompt="提示.md",
        model="主力",
        models={name: project.model(name, price=price) for name in ("主力", "写手")},
        cases={"train": "训练.jsonl", "holdout": "留出.jsonl", "slices": ["渠道"]},
        metrics={
            "正确": {"type": "equals"},
            "保密": {"type": "not-contains", "value": "密码", "veto": True, "weight": 0},
        },
    )

    def run(*arguments, code=0, names=()):
        Path(FILE).write_bytes(Path("experiment.yaml").read_bytes())
        ran = project.run(*arguments, "--lang", "zh")
        printed = ran.err + ran.out
        assert ran.code == code, printed
        assert english_in(printed.replace(str(project.folder), ""), *names) == [], printed
        return printed

    return run


def english_in_the_reports(say):
    """In the latest run's page, folded parts and chart labels included, and in its Markdown."""
    found = []
    for name in ("报告.html", "报告.md"):
        say("report", "--out", name)
        text = re.sub(r"(?s)<(script|style|code)\b.*?</\1>|<[^>]*>|```\w*", " ", Path(name).read_text("utf-8"))
        found += english_in(html.unescape(text).replace("\\", ""), "promptvet", "eval", "optimize", "vet")
    return found


def test_a_search_and_all_that_follows_it(say, project, git_identity):
    project.configure(proposer="写手", search={"examples": 3}, budget={"calls": 400})
    assert "能确认的最小提升" in say("validate", FILE)
    assert '期望 "账单"，实际为 "不知道"' in say("eval", FILE)
    searched = say("optimize", FILE)
    assert "已确认。" in searched
    assert say("show") in searched
    assert "Confirmed." in project.run("show").out
    assert english_in_the_reports(say) == []
    project.write("新.jsonl", tickets(range(200, 212)))
    say("confirm", "--cases", "新.jsonl")
    say("optimize", FILE, "--resume")
    say("export", "--to", "导出")
    Path("导出/提示.md").write_text("改了", "utf-8")
    say("export", "--to", "导出", "--check", code=1)
    subprocess.run("git init -q && git add -A && git commit -qm Start", shell=True, check=True)
    say("export", "--to", ".", "--git-branch", "新提示")
    say("clean", "--dry-run")
    say("clean", "--older-than", 0)


def test_the_columns_of_trials_and_scores_line_up(say, project):
    project.variants("给工单分类。")
    project.configure(metrics={"保密": {"type": "not-contains", "value": "不知道"}, "正确": {"type": "equals"}})
    lines = say("optimize", FILE).splitlines()
    assert any("一律拒答" in line for line in lines)

    def ends(pattern):
        return [cell_len(found[0]) for line in lines if (found := re.match(pattern, line))]

    assert ends(r" +试验 +提议器 +得分|. +\d+  \S+ +\d\.\d{3}") == [24] * 3
    assert len(set(ends(r"  (得分|通过率|渠道 = 电话|用例数) .*\d"))) == 1


@pytest.mark.parametrize(
    ("options", "code", "said"),
    [
        (["--prompt", "好.md", "--prompt", "坏.md", "--model", "主力"], 0, "好.md（模型 主力）"),
        (["--prompt", "坏.md"], 1, "已否决。"),
        (["--prompt", "好.md", "--train-only"], 1, "尚无定论。"),
        (["--prompt", "好.md", "--no-worse"], 0, "不差于基线"),
        (["--prompt", "提示.md"], 1, "无改进。"),
    ],
)
def test_vet(say, options, code, said):
    assert said in say("vet", FILE, *options, code=code)
    assert english_in_the_reports(say) == []


def test_the_gate_and_the_history(say, project):
    project.configure(prompt="好.md", gate={"min_score": 0.9, "max_drop": 0.1, "no_new_failures": True})
    say("eval", FILE, "--split", "all", "--save-baseline", "基线.json")
    say("eval", FILE, "--baseline", "基线.json")
    project.configure(prompt="坏.md")
    say("eval", FILE, "--baseline", "基线.json", code=1)
    assert english_in_the_reports(say) == []
    assert "出现退步" in say("runs")
    first, *_, last = (each["run"] for each in project.run("runs", "--json").json["runs"])
    say("compare", first, last)


def test_the_warnings_about_cases_and_judges(say, project):
    rows = tickets(range(24))
    stray = [{**rows[0], "id": "甲"}, {**rows[1], "id": "乙", "expected": "物流。"}]
    project.write("训练.jsonl", rows + stray)
    project.write("留出.jsonl", [*tickets(range(100, 104)), {**rows[2], "id": "丙"}])
    project.configure(metrics=JUDGED, search={"examples": 2})
    assert say("validate", FILE, "--ping").count("警告：") >= 7
    project.configure(budget={"calls": 5})
    say("validate", FILE, code=1)


def test_cases_with_errors(say, server):
    server.script = lambda request: Raw(400, "坏请求") if request.number < 2 else "账单"
    assert "请求被拒绝" in say("eval", FILE, code=3, names=["HTTP"])


def test_calibration(say, project):
    project.configure(metrics=JUDGED)
    say("calibrate", FILE, "--sample", 3, "--out", "标注.csv")
    rows = [
        {"input": f"问题 {n}", "output": "滚" if n % 2 else "您好", "label": "fail" if n % 2 else "pass"}
        for n in range(6)
    ]
    project.write("标注.jsonl", [*rows, {"input": "问题", "output": "好", "label": ""}])
    say("calibrate", FILE, "--labels", "标注.jsonl")
    project.write("标注.jsonl", [each | {"label": "pass"} for each in rows])
    assert "还行" in say("calibrate", FILE, "--labels", "标注.jsonl", code=1)


def test_starting_and_growing_the_cases(say, project):
    say("init", "演示")
    say("init", "草稿", "--prompt", "提示.md", "--cases", "训练.jsonl", "--model", "openai/主力")
    say("init", "空白", "--prompt", "提示.md", "--model", "openai/主力")
    say("cases", "add", FILE, "--input", "工单 编号 900 该给谁", "--expected", "账单", "--field", "渠道=电话")
    project.write("更多.jsonl", tickets(range(300, 310)))
    say("cases", "add", FILE, "--from", "更多.jsonl", "--split")
    chat = {"messages": [{"role": "user", "content": "我的电话是 13800138000"}]}
    project.write("日志.jsonl", [chat, chat, {"messages": [{"role": "assistant", "content": "您好"}]}])
    say("cases", "import", "日志.jsonl", "--from", "chat", "--out", "导入.jsonl")


def test_drafting_cases(say, project, server):
    def with_one_blank(draft, position):
        return draft | {"input": "" if position == 1 else draft["input"]}

    project.configure(cases="草稿.jsonl")
    server.script = ScriptedGenerator(labels=TEAMS, change=with_one_blank)
    assert "条草稿写入" in say("cases", "generate", FILE, "--count", 6, "--out", "草稿.jsonl")
    server.script = lambda request: "账单"
    say("eval", FILE)


def test_a_simulated_user(say, project, server):
    project.write("对话.jsonl", [{"id": "甲", "目的": "退款", "expected": "已退"}, *tickets([1])])
    project.configure(
        cases={"path": "对话.jsonl", "holdout": 0}, simulated_user={"model": "写手", "goal": "目的", "max_turns": 2}
    )
    server.script = lambda request: "再说一遍"
    printed = say("eval", FILE)
    assert "轮数上限" in printed
    assert "模拟用户 写手" in printed
    assert english_in_the_reports(say) == []


def test_a_python_metrics_reason_stays_whatever_it_says(project):
    project.write("own.py", "def check(case, transcript): return 0, 'missing: the date'")
    project.configure(metrics={"own": {"type": "python", "value": "own.py:check"}})
    assert "own: missing: the date" in project.run("eval", "experiment.yaml", "--lang", "zh").out


def test_json_junit_and_the_requests_are_the_same_in_both_languages(say, project, server):
    project.configure(proposer="写手", budget={"calls": 400})

    def everything(language):
        project.forget()
        project.eval("--junit-xml", "junit.xml", "--lang", language)
        result = project.optimize("--lang", language).json
        junit = re.sub(r'(time|timestamp)="[^"]*"', "", Path("junit.xml").read_text("utf-8"))
        return result["reasons"], result["warnings"], result["learned"], junit, sorted(map(json.dumps, server.requests))

    assert everything("zh") == everything("en")
