"""The `init` command, which writes a first experiment file, and `schema`, which returns that file's JSON Schema.

`init` either copies a bundled example, or guesses settings from the user's prompt and cases. For example, from a CSV
file with the columns `question` and `label`, where the labels are short, it guesses:

    cases:
      path: tickets.csv
      columns: {input: question, expected: label}
    metrics:
      correct: {type: equals}

A slot is a placeholder in the prompt, such as `{{question}}`. A slice is a column by which results are broken down.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from promptvet.cases.fields import OWN_FIELDS
from promptvet.cases.files import Layout, case_file, header_key
from promptvet.cases.reading import ANSWER_COLUMNS, INPUT_COLUMNS, columns_named
from promptvet.config.files import encoding_option, read_text, to_json, to_yaml, write_files
from promptvet.config.loading import SCHEMA_FILE, json_schema
from promptvet.config.prompts import (
    Content,
    fields,
    guess_template,
    read_prompt,
    syntax_for,
    text_of,
    texts_of,
)
from promptvet.config.templates import Template
from promptvet.errors import InputError, suggest
from promptvet_metrics.records import as_text, from_cell, is_empty

EXAMPLES = (
    "support-router",
    "judge-rubric",
    "shop-zh",
    "refund",
    "refund-zh",
    "skill-trigger",
    "coding-skill",
    "node-agent",
    "dspy-program",
    "pydantic-agent",
)
DRAFTS_FILE = "cases.jsonl"
LOCAL_SERVER = {"name": "qwen2.5:14b", "base_url": "http://localhost:11434/v1"}

# A column is taken for a slice if it has at most this many distinct values, and this many rows for each on average.
MAX_SLICE_VALUES = 12
MIN_ROWS_PER_SLICE_VALUE = 10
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

    The experiment is a bundled `example`, or is guessed from your `prompt` and any `cases`. Raises InputError, and
    writes nothing, if that would overwrite any work.
    """
    path = Path(folder) / "experiment.yaml"
    if prompt and not example and (model or not base_url):
        cases_path = Path(cases) if cases else None
        text = _draft_experiment(path.parent, Path(prompt), cases_path, model, base_url, encoding_option(encoding))
        contents = {path: text}
    elif prompt or cases or model or base_url:
        raise InputError("init: give `--example`, or `--prompt` with any `--cases`, `--model` and `--base-url`.")
    else:
        contents = _example_files(example or EXAMPLES[0], path.parent)
    for target in contents:
        if target.exists():
            raise InputError(f"{target}: already exists. Give a new folder.")
    contents[path] = f"# yaml-language-server: $schema={SCHEMA_FILE}\n{contents[path]}"
    write_files(contents | {path.with_name(SCHEMA_FILE): to_json(schema())})
    return path


def schema() -> dict[str, Any]:
    """Returns the experiment file's JSON Schema."""
    return json_schema()


def _example_files(name: str, folder: Path) -> dict[Path, str]:
    """Returns the text of each file of a bundled example, by its path in `folder`."""
    if name not in EXAMPLES:
        raise InputError(f'--example: there is no example "{name}". {suggest(name, EXAMPLES, "examples")}')
    contents = {}
    for kind, destination in (("experiments", folder), ("prompts", folder / "prompts")):
        for file in sorted((_EXAMPLES_ROOT / kind / name).iterdir()):
            if file.is_file() and file.suffix != ".lock":
                contents[destination / file.name] = read_text(file).replace(f"../../prompts/{name}/", "prompts/")
    return contents


@dataclass(frozen=True)
class _Guesses:
    """The settings that are guessed from the user's files. `cases_comment` goes above the `cases` block."""

    template: Template | None
    cases: dict[str, Any]
    cases_comment: str
    metrics: dict[str, Any]


def _draft_experiment(
    folder: Path, prompt: Path, cases: Path | None, model: str | None, base_url: str | None, encoding: str
) -> str:
    """Returns the text of an experiment that points to the user's files, and copies neither."""
    content = read_prompt(prompt)
    guesses = _guess_from_cases(content, cases, folder, encoding) if cases else _guess_from_prompt(content)
    head = {
        "name": folder.resolve().name if prompt.stem == "prompt" else prompt.stem,
        "prompt": _relative_path(prompt, folder),
    }
    if guesses.template:
        head["template"] = guesses.template
    endpoint = {"name": model} if model else dict(LOCAL_SERVER)
    if base_url:
        endpoint["base_url"] = base_url
    blocks_by_comment = {
        "Any OpenAI-compatible server, or provider/model. Add `api_key_env` and `price` as needed.": {
            "model": "main",
            "models": {"main": endpoint},
        },
        guesses.cases_comment: {"cases": {key: value for key, value in guesses.cases.items() if value}},
        "A first guess. Add `veto: true` to any rule that must never be broken.": {"metrics": guesses.metrics},
        "Where `promptvet export` writes the winner.": {"export": {"to": _relative_path(prompt.parent, folder)}},
    }
    blocks = [f"# {comment}\n{to_yaml(block)}" for comment, block in blocks_by_comment.items()]
    return "\n".join([to_yaml(head), *blocks])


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
    layout = Layout([*INPUT_COLUMNS, *ANSWER_COLUMNS], encoding, foreign=True)
    rows = [row.values for row in case_file(path, layout).read()]
    if not all(isinstance(row, dict) for row in rows):
        raise InputError(f"{path}: not every row is a case. Write each as an object with `input` and `expected`.")
    columns = _filled_columns(rows)
    likeliest_answer = _answer_columns(list(columns))[:1]
    template = guess_template(texts_of(content), {"input", *columns} - set(likeliest_answer))
    slots = fields(content, syntax_for(template))

    answer_names = _answer_columns([name for name in columns if name not in slots])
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
        "path": _relative_path(path, folder),
        "columns": {key: name for key, name in names.items() if key != name},
        "slices": slices,
        "encoding": None if encoding == "utf-8-sig" else encoding,
    }
    metrics = _metrics_for_answers(columns[answer_name] if answer_name else [], len(rows))
    return _Guesses(template, cases, "Check the columns: they are guessed.", metrics)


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


def _relative_path(path: Path, folder: Path) -> str:
    return Path(os.path.relpath(path.resolve(), folder.resolve())).as_posix()
