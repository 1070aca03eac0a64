"""`--help`, usage errors and input errors in Chinese."""

import pytest
import typer

from chinese import english_in
from promptvet.cli.app import app
from promptvet.cli.help import _translations
from promptvet.errors import MAX_SHOWN, InputError, Problems, suggest
from promptvet.notices import Notice, from_data, say, to_data

FILE = "experiment.yaml"


def commands(command=None, path=()):
    command = command or typer.main.get_command(app)
    yield path, command
    for name, child in getattr(command, "commands", {}).items():
        yield from commands(child, (*path, name))


def test_the_chinese_help_has_the_text_of_every_command_and_option_and_no_other():
    texts = {each.help for _, command in commands() for each in (command, *command.params)}
    assert texts | {"argument", "option", "command", "Show this message and exit."} == set(_translations()["help"])


@pytest.mark.parametrize("path", [path for path, _ in commands()], ids=" ".join)
def test_help_in_chinese_has_every_option_and_no_english(project, path):
    ran = project.run(*path, "--help", "--lang", "zh")
    command = dict(commands())[path]
    options = [name for each in command.params for name in each.opts if name.startswith("--")]
    assert (ran.code, [name for name in options if name not in ran.out]) == (0, [])
    names = {word for path, _ in commands() for word in path}
    values = {"en", "zh", "train", "holdout", "all", "utf", "support-router", "JUnit", "html", "md"}
    types = {"path", "str", "int", "range"}
    assert [word for word in english_in(ran.out, "promptvet", *names, *values, *types) if not word.isupper()] == []


def test_help_follows_the_flag_and_then_the_variable(project, monkeypatch):
    english = project.run("eval", "--help").out
    monkeypatch.setenv("PROMPTVET_LANG", "zh")
    assert project.run("eval", "--help").out.startswith("用法：promptvet eval")
    assert project.run().err.startswith("用法：promptvet")
    assert project.run("eval", "--lang=en", "--help").out == english


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("eval", "缺少参数 'FILE'。"),
        ("confirm", "缺少选项 '--cases'。"),
        ("evl", "没有命令 'evl'。是不是想写 'eval'？"),
        ("eval x --no-cach", "没有这个选项：--no-cach（相近的选项：--no-cache）"),
        ("eval x y", "有多余的参数：y"),
        ("eval x --no-cache=1", "选项 '--no-cache' 不接受值。"),
        ("eval x --repeat a", "'--repeat' 的值无效：必须是整数。"),
        ("eval x --repeat 0", "'--repeat' 的值无效：不能小于 1。"),
        ("ui --port 70000", "'--port' 的值无效：不能大于 65535。"),
        ("clean --older-than a", "'--older-than' 的值无效：必须是数字。"),
        ("eval x --split a", "'--split' 的值无效：'a' 不是 'train', 'holdout', 'all' 之一。"),
    ],
)
def test_a_usage_error_is_in_chinese_but_not_in_json(project, arguments, said):
    ran = project.run(*arguments.split(), "--lang", "zh", "--json")
    assert (ran.code, ran.err) == (2, f"{said}\n用法见 `promptvet --help`。\n")
    assert ran.json == project.run(*arguments.split(), "--json").json


def test_a_usage_error_follows_the_experiments_key(project):
    project.configure(lang="zh")
    assert project.run("eval", FILE, "--repeat").err.startswith("选项 '--repeat' 需要一个值。")


@pytest.mark.parametrize(
    ("keys", "arguments", "said"),
    [
        ({"prompt": "none.md"}, f"validate {FILE}", "none.md：文件不存在。"),
        ({}, "eval none.yaml --lang zh", "none.yaml：文件不存在。"),
        ({"model": "gpt-4o"}, f"eval {FILE}", "无法调用“gpt-4o”。"),
        (
            {"metrics": {"tone": {"type": "llm-rubric", "value": "礼貌", "weight": 0}}},
            f"eval {FILE}",
            "没有一个指标有权重",
        ),
        ({"gate": {"min_metrics": {"corect": 1}}}, f"eval {FILE}", "没有这个指标。是不是想写“correct”？"),
        ({"budget": {"usd": 1}}, f"optimize {FILE}", "没有价格"),
        ({}, f"eval {FILE} --baseline {FILE}", "不是 JSON"),
        ({}, f"vet {FILE} --against HEAD", "不在任何 git 仓库中"),
        ({}, f"calibrate {FILE}", "请给出 `--labels F [--improve]`"),
        ({"metircs": {}}, f"eval {FILE}", "metircs：未知的键。是不是想写“metrics”？"),
        ({"budget": {"calls": "一百"}}, f"eval {FILE}", "budget.calls：必须是整数。"),
        ({"search": {"goal": "便宜"}}, f"eval {FILE}", "search.goal：必须是 'quality' 或 'cost'。"),
        ({"agent": {"command": "python 'a"}}, f"eval {FILE}", "agent.command：引号没有闭合。"),
        ({"objective": "准确率"}, f"eval {FILE}", "objective：请写 score、"),
        ({"metrics": {"对": {"type": "equal"}}}, f"eval {FILE}", "未知的指标类型“equal”。是不是想写“equals”？"),
        ({"metrics": {"对": {"type": "equals", "weight": -1}}}, f"eval {FILE}", "weight：不能小于 0。"),
        ({"metrics": {"对": {"type": "regex", "value": "(退款"}}}, f"eval {FILE}", "位置 0 的括号没有闭合"),
        ({}, f"eval {FILE} --where 渠道=电话", "没有任何用例含有“渠道”"),
        ({}, f"vet {FILE}", "没有可比较的对象"),
        ({}, "eval . --lang zh", "无法读取：它是一个文件夹。"),
        ({}, "show --lang zh", "其中没有任何运行"),
        ({}, "init demo --example refnd --lang zh", "没有名为“refnd”的示例项目。是不是想写“refund”？"),
    ],
)
def test_a_common_mistake_is_said_in_chinese_but_not_in_json(project, keys, arguments, said):
    project.configure(lang="zh", **keys)
    ran = project.run(*arguments.split(), "--json")
    assert (ran.code, said in ran.err, "。" in ran.json["error"]) == (2, True, False), ran.err


@pytest.mark.parametrize(
    ("text", "encoding", "said"),
    [
        ("lang: zh\nprompt: {{问题}}", "utf-8", "以 {{ 开头的值需要加引号"),
        ("lang: 'zh'\nprompt: [", "utf-8-sig", "YAML 有误"),
        ("lang: zh\nprompt：a.md\ncases: a.csv", "utf-8", "要用英文冒号"),
        ("lang: zh\nrun:\n\trepeat: 2", "utf-8", "不能用制表符"),
        ("# 客服\r\nlang: zh\r\n", "gbk", "不是 utf-8 文本。请以 UTF-8 编码另存。"),
        ("# lang: zh\nprompt: [", "utf-8", "Check the indentation"),
    ],
)
def test_an_experiment_file_that_cannot_be_read_still_sets_the_language(project, text, encoding, said):
    (project.folder / FILE).write_bytes(text.encode(encoding))
    project.refuses(said)


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("import 没有", "或把 `agent.interpreter` 设为智能体自己的 Python。"),
        ("def answer(request)", "导入 agent.py 时抛出了 SyntaxError"),
        ("def reply(request): pass", "agent.py 中没有函数“answer”。"),
        ("def answer(request): return object()", "智能体的回复含有 object，无法转成 JSON。"),
        ("def answer(request): return {'text': ''}", "智能体的回复格式不对（output：是必填项；"),
    ],
)
def test_a_mistake_in_an_agents_file_is_said_in_chinese(project, code, said):
    (project.folder / "agent.py").write_text(code, "utf-8")
    project.configure(lang="zh", agent={"python": "agent.py:answer"})
    ran = project.run("eval", FILE, "--sample", "1")
    assert said in ran.out + ran.err


def test_a_mistyped_run_is_said_in_the_language_of_the_latest(project):
    project.configure(lang="zh")
    project.eval()
    assert "中没有运行“x”" in project.run("show", "x").err


def test_every_problem_and_its_place_can_be_translated_and_stored(tmp_path):
    problems = Problems()
    for number in range(MAX_SHOWN + 2):
        with problems.collect(Notice("phrase.place_row", number=number)):
            raise InputError(Notice("part.unknown", part="x", advice=suggest("x", [], "parts")))
    problems.insert(0, Notice("file.missing", path=tmp_path))
    message = str(InputError(*problems))
    english, chinese = message.splitlines(), say(from_data(to_data(message)), "zh").splitlines()
    assert (english[1], english[-1]) == ('row 0: there is no part "x". The parts are: none.', "… and 3 more.")
    assert (chinese[1], chinese[-1]) == ("第 0 行：没有名为“x”的部分。可用的部分有：（无）。", "……另有 3 处问题。")
    assert to_data(problems[0])["arguments"] == {"path": str(tmp_path)}


def test_a_secret_is_masked_in_chinese_too(project, monkeypatch):
    secret = "sk-0123456789abcdefghijklmnop"
    monkeypatch.setenv("OPENAI_API_KEY", secret)
    for arguments in (["eval", secret], ["eval", FILE, secret]):
        ran = project.run(*arguments, "--lang", "zh")
        assert (ran.code, secret in ran.err) == (2, False)
