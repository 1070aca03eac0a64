"""The `init` command, which writes a first experiment file, and `schema`, which returns that file's JSON Schema.

`init` either copies a bundled example, or guesses settings from the user's prompt and cases. For example, from a CSV
file with the columns `question` and `label`, where the labels are short, it guesses:

    cases:
      path: tickets.csv
      columns: {input: question, expected: label}
    metrics:
      correct: {type: equals}

Given source code, it tunes the prompts where they are (`init_source.py`). Given a skill, it sets up a coding agent.
"""

import os
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from promptvet.cases.fields import OWN_FIELDS
from promptvet.cases.files import Layout, case_file, header_key
from promptvet.cases.reading import ANSWER_COLUMNS, INPUT_COLUMNS, columns_named
from promptvet.config.files import encoding_option, read_bytes, read_text, to_json, to_yaml, write_files
from promptvet.config.folders import relative_name
from promptvet.config.literals import SUFFIXES, expressions_in, literals_in
from promptvet.config.loading import SCHEMA_FILE, json_schema
from promptvet.config.parts import KEY_MARK, SKILL_FILE, Files, Place, front_matter, read_part
from promptvet.config.prompts import (
    Content,
    fields,
    guess_template,
    syntax_for,
    text_of,
    texts_of,
)
from promptvet.config.repository import root_of
from promptvet.config.templates import Template
from promptvet.errors import InputError, suggest
from promptvet.notices import Notice
from promptvet_metrics.records import as_text, from_cell, is_empty

EXAMPLES = (
    "support-router",
    "judge-rubric",
    "invoices",
    "shop-zh",
    "refund",
    "refund-zh",
    "skill-trigger",
    "coding-skill",
    "node-agent",
    "dspy-program",
    "pydantic-agent",
)
# What running an example in a checkout leaves beside it: hidden folders, caches and the lock file.
LEFT_BY_A_RUN = re.compile(r"(^|/)(\.[^/]*|__pycache__|node_modules|[^/]*\.egg-info)/|\.lock$")
SKILL_NAME = "promptvet"
DRAFTS_FILE = "cases.jsonl"
# Stands in `agent.python` where no agent was found.
NO_ENTRY = "YOUR_FUNCTION"
LOCAL_SERVER = {"name": "qwen2.5:14b", "base_url": "http://localhost:11434/v1"}

# A column is taken for a slice if it has at most this many distinct values, and this many rows for each on average.
MAX_SLICE_VALUES = 12
MIN_ROWS_PER_SLICE_VALUE = 10
MAX_LABELS = 200
# Expected answers up to this length are compared exactly. Longer ones get an LLM judge.
MAX_SHORT_ANSWER_CHARS = 40
MAX_ROWS_FOR_COLUMN_NAMES = 1000
CONTEXT_NAMES = ("context", "document", "documents", "资料")
ABOUT_TOOLS = re.compile("(?i)tool|call|function|arg|action")
# Wording, in English or Chinese, that marks a classification prompt.
ASKS_FOR_A_LABEL = re.compile(
    r"(?i)\b(?:classify|categori[sz]e|route|one word|(?:reply|answer|respond) (?:only )?with (?:exactly )?one)\b"
    # Chinese for "classify" and "answer only". The lookahead excludes "only answer questions about orders", and "if the
    # documents do not say, answer only that you do not know".
    "|分类|分到|归类|只(?:回答|输出|回复)(?![^，。\n]*(?:问题(?!的|所属|类)|不知道|资料|文档))"
)
AGREEMENT_METRIC = {"type": "llm-rubric", "value": "It agrees with this answer: {{expected}}"}
JSON_METRICS = {"valid": {"type": "is-json"}, "correct": {"type": "json-match", "weight": 3}}
# The fields of a coding task that name its workspace and its hidden tests.
TASK_FOLDERS = ("repo", "tests")

ABOUT_MODELS = "Any OpenAI-compatible server, or provider/model. Add `api_key_env` and `price` as needed."
ABOUT_CODING_AGENT = """\
Fill in your coding agent's `command`, and `install`, which is where it looks for the text. For example:
  command: [claude, -p, "{{input}}", --permission-mode, acceptEdits]    with .claude/skills/NAME or CLAUDE.md
`workspace` is the folder that it works in, copied afresh for each attempt. A case's field can name it."""
ABOUT_TASKS = """\
Write one task on each line, such as:
  {"input": "Add partial refunds.", "repo": "tasks/1/repo", "tests": "tasks/1/tests"}"""
ABOUT_TESTS = """\
Fill in the command that checks the work. It runs in the workspace afterwards, and passes on exit 0.
`files` is a folder of tests that the agent never sees, which is copied in first."""

# An experiment's top-level keys, in groups, each by the comment that goes above it.
_Blocks = dict[str, dict[str, Any]]

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the examples inside the package. A checkout has them at its top.
_EXAMPLES_ROOT = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parents[1]


def init(
    folder: str | PathLike[str],
    *,
    example: str | None = None,
    prompt: str | PathLike[str] | None = None,
    cases: str | PathLike[str] | None = None,
    model: str | None = None,
    base_url: str | None = None,
    encoding: str = "utf-8",
) -> Path:
    """Writes `experiment.yaml` in `folder`, and returns its path.

    The experiment is a bundled `example`, or is guessed from any `cases` and your `prompt`: a prompt file, a source
    file, a string in one, or a skill. Raises InputError, and writes nothing, if that would overwrite any work.
    """
    path = Path(folder) / "experiment.yaml"
    if prompt and not example and (model or not base_url):
        endpoint = ({"name": model} if model else LOCAL_SERVER) | ({"base_url": base_url} if base_url else {})
        draft = _Draft(path.parent, Path(cases) if cases else None, endpoint, encoding_option(encoding))
        contents = {path: draft.of(os.fspath(prompt))}
    elif prompt or cases or model or base_url:
        raise InputError(Notice("option.init_choice"))
    else:
        contents = _example_files(example or EXAMPLES[0], path.parent)
    for target in contents:
        if target.exists():
            raise InputError(Notice("file.exists", path=target))
    contents[path] = f"# yaml-language-server: $schema={SCHEMA_FILE}\n{contents[path]}"
    write_files(contents | {path.with_name(SCHEMA_FILE): to_json(schema())})
    return path


def skill(to: str | PathLike[str]) -> Path:
    """Writes the Agent Skill that teaches a coding agent to work with promptvet, and returns the path of its file.

    `to` is a folder of skills, or the skill's own folder, `promptvet`. Raises InputError if another version is there.
    """
    folder = Path(to) if Path(to).resolve().name == SKILL_NAME else Path(to, SKILL_NAME)
    path, text = folder / SKILL_FILE, read_text(Path(__file__).with_name(SKILL_FILE))
    if path.exists() and read_text(path) != text:
        raise InputError(Notice("file.exists_with_other_text", path=path))
    write_files({path: text})
    return path


def schema() -> dict[str, Any]:
    """Returns the experiment file's JSON Schema."""
    return json_schema()


def _example_files(name: str, folder: Path) -> dict[Path, Any]:
    """Returns the text or bytes of each file of a bundled example, by its path in `folder`."""
    if name not in EXAMPLES:
        raise InputError(Notice("option.unknown_example", name=name, advice=suggest(name, EXAMPLES, "examples")))
    contents: dict[Path, Any] = {}
    for kind, destination in (("experiments", folder), ("prompts", folder / "prompts")):
        top = _EXAMPLES_ROOT / kind / name
        for file in sorted(top.rglob("*")):
            path = file.relative_to(top)
            if file.suffix in (".png", ".pdf"):
                contents[destination / path] = file.read_bytes()
            elif file.is_file() and not LEFT_BY_A_RUN.search(path.as_posix()):
                contents[destination / path] = read_text(file).replace(f"../../prompts/{name}/", "prompts/")
    return contents


@dataclass(frozen=True)
class _Guesses:
    """The settings that are guessed from the user's files, with the comments that go above them."""

    template: Template | None
    cases: dict[str, Any]
    cases_comment: str
    metrics: dict[str, Any]
    metrics_comment: str = "A first guess. Add `veto: true` to any rule that must never be broken."

    def blocks(self) -> _Blocks:
        """Returns the `cases` and `metrics` keys."""
        cases = {key: value for key, value in self.cases.items() if value}
        return {self.cases_comment: {"cases": cases}, self.metrics_comment: {"metrics": self.metrics}}


@dataclass(frozen=True)
class _Draft:
    """Writes the text of an experiment in `folder` that points to the user's files, and copies none."""

    folder: Path
    cases: Path | None
    endpoint: dict[str, str]
    encoding: str

    def of(self, prompt: str) -> str:
        """Returns the experiment that suits a prompt file, a source file, a string in one, or a skill."""
        file, _, key = prompt.partition(KEY_MARK)
        place = Place(Path(file), key)
        if not key and (place.file.is_dir() or place.is_instructions):
            return self._of_instructions(place.file)
        if key or place.file.suffix == ".py" or _is_config(place.file):
            return self._of_source(place)
        content = read_part("main", place, Files())["main"]
        export = {"Where `promptvet export` writes the winner.": {"export": {"to": self._path(place.file.parent)}}}
        return self._for_built_in_agent(place, content, export)

    def _path(self, path: Path, key: str = "") -> str:
        return relative_name(path, self.folder) + (KEY_MARK + key if key else "")

    def _name(self, file: Path) -> str:
        return self.folder.resolve().name if file.stem == "prompt" else file.stem

    def _guesses(self, content: Content) -> _Guesses:
        if self.cases:
            return _guess_from_cases(content, self.cases, self.folder, self.encoding)
        return _guess_from_prompt(content)

    def _for_built_in_agent(self, place: Place, content: Content, more: _Blocks, name: str = "") -> str:
        guesses = self._guesses(content)
        head = {"name": name or self._name(place.file), "prompt": self._path(place.file, place.key)}
        if guesses.template:
            head["template"] = guesses.template
        model = {ABOUT_MODELS: {"model": "main", "models": {"main": self.endpoint}}}
        return _experiment_text(head, model | guesses.blocks() | more)

    def _helper_model(self, *roles: str) -> _Blocks:
        comment = f"The model that promptvet calls. Your agent keeps its own.\n{ABOUT_MODELS}"
        return {comment: dict.fromkeys(roles, "helper") | {"models": {"helper": self.endpoint}}}

    def _of_source(self, place: Place) -> str:
        # Imported late, since libcst is slow to load.
        from promptvet.commands.init_source import INPUT, discover

        found = discover(place)
        texts = [text_of(read_part(name, part, Files())[name]) for name, part in found.parts.items()]
        first, *others = found.parts.values()
        if not found.entry and not others and not expressions_in(read_bytes(first.file), first.file, first.key):
            return self._for_built_in_agent(first, texts[0], {})

        head: dict[str, Any] = {
            "name": self._name(place.file),
            "prompt": {name: self._path(part.file, part.key) for name, part in found.parts.items()},
        }
        if found.uses_format:
            head["template"] = "format"
        agent: dict[str, Any]
        if found.entry:
            comment = "How your agent is called, which is a guess. Each candidate runs in a copy of the repository."
            agent = {"python": f"{self._path(found.entry.file)}:{found.entry.name}", "args": found.entry.args}
        else:
            comment = "Fill in the function or the agent that answers a user. None was found."
            file = self._path(place.file) if place.file.suffix == ".py" else "agent.py"
            agent = {"python": f"{file}:{NO_ENTRY}", "args": [INPUT]}
        if found.virtualenv:
            # The link to its Python is not followed, or it would lead out of the environment.
            python = "Scripts/python.exe" if (found.virtualenv / "Scripts").is_dir() else "bin/python"
            agent["interpreter"] = f"{self._path(found.virtualenv.parent)}/{found.virtualenv.name}/{python}"
            agent["interpreter"] = agent["interpreter"].removeprefix("./")
        # The code fills its own texts, so their braces say nothing about the cases.
        guesses = self._guesses(re.sub("[{}]", "", "\n".join(texts)))
        blocks = {comment: {"agent": {key: value for key, value in agent.items() if value}}}
        return _experiment_text(head, blocks | self._helper_model("proposer", "judge") | guesses.blocks())

    def _of_instructions(self, path: Path) -> str:
        """Returns the experiment for a skill, given its folder or its SKILL.md, or for a file such as AGENTS.md."""
        file = path / SKILL_FILE if path.is_dir() else path
        if path.is_dir() and not file.is_file():
            raise InputError(Notice("part.no_skill_file", path=path, file=SKILL_FILE))
        home = file.parent.resolve()
        named = front_matter(read_text(file)).get("name")
        name = named if isinstance(named, str) and re.fullmatch(r"\w[\w .-]*", named) else home.name
        part, source, install = "rules", self._path(file), file.name
        if file.name == SKILL_FILE:
            skills = f"{home.parent.parent.name}/skills" if home.match(".*/skills/*") else ".agent/skills"
            part, source, install = "skill", f"{self._path(home)}/", f"{skills}/{name}"
            # The experiment and its cases must not become part of the skill.
            if any(own and own.resolve().is_relative_to(home) for own in (self.folder, self.cases)):
                source, install = self._path(file), f"{install}/{SKILL_FILE}"

        columns = _filled_columns(_rows(self.cases, self.encoding)) if self.cases else dict.fromkeys(TASK_FOLDERS)
        if path.is_file() and _answer_columns(list(columns)) and columns.keys().isdisjoint(TASK_FOLDERS):
            # These cases are questions with answers, and not tasks for a coding agent.
            return self._for_built_in_agent(Place(file), read_text(file), {}, name)
        workspace = "{{repo}}" if "repo" in columns else self._path(root_of(file) or Path.cwd())
        agent = {"command": ["mycli", "-p", "{{input}}"], "workspace": workspace, "install": {part: install}}
        tests = {"type": "command", "value": ["pytest", "-q"]} | ({"files": "{{tests}}"} if "tests" in columns else {})
        guesses = replace(self._guesses(""), metrics={"tests": tests}, metrics_comment=ABOUT_TESTS)
        guesses.cases["slices"] = [name for name in guesses.cases.get("slices", []) if name not in TASK_FOLDERS]
        if not self.cases:
            guesses = replace(guesses, cases_comment=ABOUT_TASKS)
        blocks = {ABOUT_CODING_AGENT: {"agent": agent}} | guesses.blocks() | self._helper_model("proposer")
        blocks["How long the agent may take over one task."] = {"run": {"timeout_s": 600}}
        return _experiment_text({"name": name, "prompt": {part: source}}, blocks)


def _is_config(file: Path) -> bool:
    """Returns whether a file is YAML or JSON, and is not meant as a list of messages."""
    if file.suffix.lower() not in SUFFIXES:
        return False
    keys = literals_in(read_bytes(file), file)
    return bool(keys) and not keys.keys() & {"0.role", "0.content"}


def _experiment_text(head: dict[str, Any], blocks: _Blocks) -> str:
    texts = [textwrap.indent(comment, "# ") + f"\n{to_yaml(keys)}" for comment, keys in blocks.items()]
    return "\n".join([to_yaml(head), *texts])


def _guess_from_prompt(content: Content) -> _Guesses:
    """Guesses the settings for a user with no cases yet. The input is the slot with a usual name, or the only slot."""
    template = guess_template(texts_of(content), {*INPUT_COLUMNS, *CONTEXT_NAMES})
    slots = [name for name in fields(content, syntax_for(template)) if name not in CONTEXT_NAMES]
    if input_slots := columns_named(slots, INPUT_COLUMNS):
        input_name = input_slots[0]
    else:
        input_name = slots[0] if len(slots) == 1 else "input"
    if input_name != "input" and not template:
        # Without a `template`, only {{input}} stands for the input. Jinja reads {{question}} as it too.
        if all(map(syntax_for("jinja").parses, texts_of(content))):
            template = "jinja"
        else:
            input_name = "input"
    cases = {"path": DRAFTS_FILE, "columns": {"input": input_name} if input_name != "input" else {}}
    comment = "`promptvet cases generate` writes this file. Name your strongest model in `generator`."
    return _Guesses(template, cases, comment, _metrics_for_prompt(text_of(content)))


def _guess_from_cases(content: Content, path: Path, folder: Path, encoding: str) -> _Guesses:
    """Guesses the input, answer and slice columns from their names and values, and the metrics from the answers."""
    rows = _rows(path, encoding)
    columns = _filled_columns(rows)
    likeliest_answer = _answer_columns(list(columns))[:1]
    template = guess_template(texts_of(content), {"input", *columns} - set(likeliest_answer))
    slots = fields(content, syntax_for(template))

    unshown = {name: values for name, values in columns.items() if name not in slots}
    answer_names = _answer_columns(list(unshown)) or _label_columns(unshown, text_of(content))
    answer_name = answer_names[0] if answer_names else None
    others = {name: values for name, values in columns.items() if name != answer_name and header_key(name) != "id"}
    # Failing a usual name, the input is the column with the most text that does not look like an answer.
    longest = max(others, key=lambda name: (name not in answer_names, len(as_text(others[name]))), default="input")
    input_name = next(iter(columns_named(columns, INPUT_COLUMNS)), longest)
    names = {"input": "input" if "turns" in columns else input_name, "expected": answer_name or "expected"}
    max_values = min(MAX_SLICE_VALUES, len(rows) / MIN_ROWS_PER_SLICE_VALUE)
    slices = [
        name
        for name, values in others.items()
        if name not in (input_name, *slots) and 1 < len(set(map(as_text, values))) <= max_values
    ]
    cases = {
        "path": relative_name(path, folder),
        "columns": {key: name for key, name in names.items() if key != name},
        "slices": slices,
        "encoding": None if encoding == "utf-8-sig" else encoding,
    }
    metrics = _metrics_for_answers(columns[answer_name] if answer_name else [], len(rows))
    return _Guesses(template, cases, "Check the columns: they are guessed.", metrics)


def _rows(path: Path, encoding: str) -> list[dict[str, Any]]:
    layout = Layout([*INPUT_COLUMNS, *ANSWER_COLUMNS], encoding, foreign=True)
    rows = [row.values for row in case_file(path, layout).read()]
    if not all(isinstance(row, dict) for row in rows):
        raise InputError(Notice("file.rows_are_not_cases", path=path))
    return rows


def _filled_columns(rows: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    """Returns the values that are filled in, by column. Empty columns and promptvet's own are left out."""
    columns = {}
    for name in dict.fromkeys(name for row in rows[:MAX_ROWS_FOR_COLUMN_NAMES] for name in row):
        values = [row[name] for row in rows if not is_empty(row.get(name))]
        if values and name not in OWN_FIELDS:
            columns[name] = values
    return columns


def _answer_columns(columns: Sequence[str]) -> list[str]:
    """Returns the columns that may hold the answer, the likeliest first. Names like `expected_tools` come last."""
    expectations = [name for name in columns if name.casefold().startswith("expected")]
    expectations.sort(key=lambda name: bool(ABOUT_TOOLS.search(name)))
    return columns_named(columns, ANSWER_COLUMNS) + expectations


def _label_columns(columns: dict[str, list[Any]], prompt: str) -> list[str]:
    """Returns the columns with a few values that the prompt all names, as a classifier's names its labels."""
    text = prompt.casefold()
    names = []
    for name, values in columns.items():
        labels = {as_text(value).strip().casefold() for value in values}
        is_few = 1 < len(labels) <= min(MAX_LABELS, len(values) / 2)
        if is_few and all(re.search(rf"(?<![a-z\d]){re.escape(label)}(?![a-z\d])", text) for label in labels):
            names.append(name)
    return names


def _metrics_for_prompt(text: str) -> dict[str, Any]:
    """Guesses metrics from a prompt's words: JSON checks, exact match for a classifier, or else an LLM judge."""
    if "json" in text.casefold():
        return JSON_METRICS
    return {"correct": {"type": "equals"} if ASKS_FOR_A_LABEL.search(text) else AGREEMENT_METRIC}


def _metrics_for_answers(answers: Sequence[Any], case_count: int) -> dict[str, Any]:
    """Guesses metrics from the expected answers: JSON checks, exact match if all are short, or else an LLM judge."""
    # A case with no expected answer can only be judged for its relevance.
    for_the_rest = {"relevant": {"type": "llm-rubric", "rubric": "relevance"}} if len(answers) < case_count else {}
    if not answers:
        return for_the_rest
    if all(isinstance(from_cell(answer), dict) for answer in answers):
        return JSON_METRICS
    if all(isinstance(from_cell(answer), list) or len(as_text(answer)) <= MAX_SHORT_ANSWER_CHARS for answer in answers):
        return {"correct": {"type": "equals"}} | for_the_rest
    return {"correct": AGREEMENT_METRIC} | for_the_rest
