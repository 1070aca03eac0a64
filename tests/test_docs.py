import inspect
import re
import runpy
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import typer
import yaml

import promptvet
from promptvet.cli.app import app
from promptvet.config.settings import Settings
from promptvet.notices import Notice
from promptvet_metrics import Case, Judges, Transcript, build_metric
from promptvet_metrics.grading import TYPES
from support import LABELS, ROOT, form

MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "README.zh.md", ROOT / "CHANGELOG.md", *MANUAL]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)


def answer_any_form(question):
    values = {"verdict": "pass", "answer": "yes", "rating": 5, "winner": "A", "supported": "", "unsupported": ""}
    names = re.findall(r"^<(\w+)>$", question.messages[0]["content"], re.MULTILINE)
    return form(**{name: values[name.split("_")[0]] for name in names if name not in ("reasoning", "item")})


def test_every_type_has_a_snippet_that_scores(tmp_path):
    own, alone = blocks("metrics.md", "python")
    exec(alone, {})
    (tmp_path / "checks.py").write_text(own, "utf-8")
    snippets = [metric for block in blocks("metrics.md", "yaml") for metric in yaml.safe_load(block).values()]
    assert {metric["type"].removeprefix("not-") for metric in snippets} == set(TYPES)
    case = Case("c", "q", "billing", {"order": "7", "city": "北京", "clauses": ["a"]})
    transcript = Transcript("billing", input_tokens=1, output_tokens=1, usd=0, latency_ms=1)
    judges = Judges(answer_any_form, baseline=lambda case: Transcript("other"), cosines=lambda text, others: [1])
    for options in snippets:
        score = build_metric(options, tmp_path).score(case, transcript, judges)
        assert score.reason if score else options["type"] in ("recovery", "corrected")


@pytest.mark.parametrize(
    "page",
    [
        "experiment.md",
        "models.md",
        "source.md",
        "skills.md",
        "reliability.md",
        "importing.md",
        "ci.md",
        "search.md",
        "agents.md",
        "tools.md",
        "judges.md",
        "cases.md",
        "generating.md",
        "evidence.md",
    ],
)
def test_the_experiment_snippets_fit_the_schema(page):
    for block in [block for block in blocks(page, "yaml") if "jobs:" not in block]:
        settings = Settings.model_validate({"cases": "cases.csv", "metrics": {}} | yaml.safe_load(block))
        assert all(map(build_metric, settings.metrics.values()))


def test_the_reference_is_what_the_schema_generates():
    generated = runpy.run_path(str(ROOT / "docs" / "reference.py"))["page"]()
    assert (ROOT / "docs" / "reference.md").read_text("utf-8") == generated, "run `make reference`"


def test_every_key_has_a_description_that_names_its_choices():
    schema = promptvet.schema()
    for model in [schema, *schema["$defs"].values()]:
        assert "Attributes:" not in model["description"]
        for key, rules in model["properties"].items():
            # A section is described by its own model.
            is_section = model is schema and key != "metrics" and "$ref" in str(rules)
            assert is_section or rules.get("description"), (model["title"], key)
            choices = [choice for form in [rules, *rules.get("anyOf", [])] for choice in form.get("enum", [])]
            assert all(f"`{choice}`" in rules["description"] for choice in choices), (model["title"], key)


def test_the_table_of_commands_has_every_option():
    def options(command, words):
        if not hasattr(command, "commands"):
            return {" ".join(words): {p.opts[0] for p in command.params if p.opts[0][0] == "-"} - {"--json", "--lang"}}
        return {k: v for name, inner in command.commands.items() for k, v in options(inner, [*words, name]).items()}

    page = (ROOT / "docs" / "commands.md").read_text("utf-8").partition("\n## ")[0]
    usages = re.findall(r"`(\w+(?: [a-z]+)?)([^`]*)`", "".join(re.findall(r"^\| (.*?) \|", page, re.MULTILINE)))
    assert {name: set(re.findall(r"--[\w-]+", rest)) for name, rest in usages} == options(
        typer.main.get_command(app), []
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
        target = (page.parent / file if file else page).read_bytes().decode(errors="ignore")
        headings = re.findall(r"^#+ (.*)", target, re.MULTILINE)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings)]


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_the_readme_links_to_every_page(page):
    assert f"](docs/{page.name})" in (ROOT / "README.md").read_text("utf-8")


def commands(text):
    lines = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True) for line in lines]


def test_every_documented_command_has_real_options():
    found = [words[1:] for page in PAGES for words in commands(page.read_text("utf-8")) if words[:1] == ["promptvet"]]
    for words in found:
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context("promptvet", words)
    assert len(found) > 20


@pytest.mark.slow
def test_the_tutorial_ends_in_a_merged_commit_and_a_passing_gate(project, server, git_identity):
    server.script = lambda r: r.label if "Examples:" in r.prompt and r.question.startswith("ticket") else "unsure"
    project.write("app/agent.py", blocks("tutorial.md", "python")[0].replace("http://localhost:11434/v1", server.url))
    project.write("cases.csv", "text,label\n" + "".join(f"ticket number {n} x,{LABELS[n % 3]}\n" for n in range(100)))
    subprocess.run("git init -q && git add app cases.csv && git commit -qm Start", shell=True, check=True)
    text = (ROOT / "docs" / "tutorial.md").read_text("utf-8").replace("http://localhost:11434/v1", server.url)
    for program, *words in commands(text.partition("## If you have only a prompt")[0]):
        assert (project.run(*words).code if program == "promptvet" else subprocess.call([program, *words])) == 0, words
    assert "Examples:" in Path("app/agent.py").read_text()
    assert subprocess.check_output(["git", "show", "--format=", "--name-only", "better-router"]) == b"app/agent.py\n"
    assert project.run("export", "--check").code == 0


@pytest.mark.slow
def test_the_chinese_tutorial_runs_and_prints_what_it_shows(project, server, git_identity, monkeypatch):
    teams = ["账单", "物流", "退货"]

    def reply(request):
        if not request.question.startswith("工单"):
            return "按工单的主题判断团队。只回答一个词：账单、物流或退货。" if len(request.question) > 99 else "账单"
        return teams[request.number % 3] if "主题" in request.prompt else "物流"

    server.script = reply
    agent = blocks("tutorial.zh.md", "python")[0]
    project.write("app/agent.py", agent.replace("http://localhost:11434/v1", server.url))
    project.write("cases.csv", "问题,标签\n" + "".join(f"工单 编号 {n} 甲,{teams[n % 3]}\n" for n in range(100)))
    subprocess.run("git init -q && git add app cases.csv && git commit -qm Start", shell=True, check=True)
    text = (ROOT / "docs" / "tutorial.zh.md").read_text("utf-8").replace("http://localhost:11434/v1", server.url)
    printed = ""
    for program, *words in commands(text.partition("## 只有提示词")[0]):
        if program == "export":
            monkeypatch.setenv(*words[0].split("="))
        elif program == "git":
            subprocess.run([program, *words], check=True)
        else:
            ran = project.run(*words)
            assert ran.code == 0, words
            printed += ran.out

    def lines(output):
        """Without their figures and quotations."""
        return set(re.sub(r'\d[\d.,]*|"[^"]*"', "", output).splitlines())

    assert lines("".join(blocks("tutorial.zh.md", "text"))) - lines(printed) == set()
    assert "主题" in Path("app/agent.py").read_text("utf-8")


def test_both_tutorials_take_the_same_steps():
    def steps(page):
        found = [words for words in commands((ROOT / "docs" / page).read_text("utf-8")) if words[0] != "export"]
        return [[*words[:2], *(word for word in words if word.startswith("-"))] for words in found]

    assert steps("tutorial.zh.md") == steps("tutorial.md")


def test_the_glossary_has_each_word_in_chinese_and_no_rival_term_is_in_use():
    rows = re.findall(r"^\| (.*?) \| (.*?) \|", (ROOT / "docs" / "glossary.md").read_text("utf-8"), re.MULTILINE)
    assert [word for word, term in rows if term.isascii() and term != "alpha"] == []
    files = [*(Notice.catalogues[0] / "zh").iterdir(), ROOT / "docs" / "tutorial.zh.md", ROOT / "README.zh.md"]
    rivals = "评审模型|评委|提议模型|分组|测试集|验证集|样本|获胜|嵌入模型|令牌"
    assert [(file.name, term) for file in files for term in re.findall(rivals, file.read_text("utf-8"))] == []


def test_the_python_table_gives_the_signature_of_every_public_function():
    def without_annotations(function):
        parameters = inspect.signature(function).parameters.values()
        plain = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
        return str(plain).replace("'", '"')

    public = {name: getattr(promptvet, name) for name in promptvet.__all__}
    real = {name: without_annotations(value) for name, value in public.items() if inspect.isfunction(value)}
    page = (ROOT / "docs" / "commands.md").read_text("utf-8")
    assert dict(re.findall(r"^\| `(\w+)(\(.*\))` \|", page, re.MULTILINE)) == real


def test_the_python_snippet_optimises_and_exports(project, server):
    server.script = lambda request: request.label if "MAGIC" in request.prompt else "unsure"
    project.variants("MAGIC")
    exec(blocks("commands.md", "python")[0].replace("../agent", "agent"), {})
    assert Path("agent/prompts/prompt.md").read_text() == "MAGIC"


def test_the_workflow_passes_actionlint():
    if not shutil.which("actionlint"):
        pytest.skip("actionlint is not on the PATH")
    subprocess.run(["actionlint", "-"], input=blocks("ci.md", "yaml")[-1], text=True, check=True)
