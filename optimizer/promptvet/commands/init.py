"""`init` and `schema`: a first experiment, and help for editing one."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from promptvet.cases.fields import OWN_FIELDS
from promptvet.cases.formats import Layout, read_rows
from promptvet.cases.reading import ANSWERS, INPUTS, named
from promptvet.cases.tables import header_key
from promptvet.config.files import encoding_option, read_text, to_json, to_yaml, write_files
from promptvet.config.loading import json_schema
from promptvet.config.prompts import (
    Content,
    Template,
    fields,
    guess_template,
    read_prompt,
    syntax_for,
    text_of,
    texts_of,
)
from promptvet.errors import InputError, suggest
from promptvet_metrics.values import as_text, from_cell, is_empty

ABOUT_TOOLS = re.compile("(?i)tool|call|function|arg|action")
MOST_SLICE_VALUES = 12
SHORT_ANSWER_CHARS = 40
LOCAL_SERVER = {"name": "qwen2.5:14b", "base_url": "http://localhost:11434/v1"}
DRAFTS_FILE = "cases.jsonl"
CONTEXTS = ("context", "document", "documents", "资料")
ASKS_FOR_A_LABEL = re.compile(
    r"(?i)\b(?:classify|categori[sz]e|route|one word|(?:reply|answer|respond) (?:only )?with (?:exactly )?one)\b"
    # Not "only answer questions about orders", nor "if the documents do not say, answer only that you do not know".
    "|分类|分到|归类|只(?:回答|输出|回复)(?![^，。\n]*(?:问题(?!的|所属|类)|不知道|资料|文档))"
)
AGREES = {"type": "llm-rubric", "value": "It agrees with this answer: {{expected}}"}
AS_JSON = {"valid": {"type": "is-json"}, "correct": {"type": "json-match", "weight": 3}}


@dataclass(frozen=True)
class _Guesses:
    template: Template | None
    cases: dict[str, Any]
    about_cases: str
    metrics: dict[str, Any]


def draft(
    folder: Path, prompt: Path, cases: Path | None, model: str | None, base_url: str | None, encoding: str
) -> str:
    """The experiment's text. It points to the user's files, and copies neither."""
    content = read_prompt(prompt)
    guesses = _from_cases(content, cases, folder, encoding) if cases else _from_prompt(content)
    endpoint = {"name": model, **({"base_url": base_url} if base_url else {})} if model else LOCAL_SERVER
    blocks = {
        "": {
            "name": folder.resolve().name if prompt.stem == "prompt" else prompt.stem,
            "prompt": _relative(prompt, folder),
            **({"template": guesses.template} if guesses.template else {}),
        },
        "Any OpenAI-compatible server, or provider/model. Add `api_key_env` and `price` as needed.": {
            "model": "main",
            "models": {"main": endpoint},
        },
        guesses.about_cases: {"cases": {key: value for key, value in guesses.cases.items() if value}},
        "A first guess. Add `veto: true` to any rule that must never be broken.": {"metrics": guesses.metrics},
        "Where `promptvet export` writes the winner.": {"export": {"to": _relative(prompt.parent, folder)}},
    }
    return "\n".join(f"# {comment}\n" * bool(comment) + to_yaml(block) for comment, block in blocks.items())


def _from_prompt(content: Content) -> _Guesses:
    template, text = guess_template(texts_of(content), {*INPUTS, *CONTEXTS}), text_of(content)
    slots = [name for name in fields(content, syntax_for(template)) if name not in CONTEXTS]
    asked = next(iter(named(slots, INPUTS) or slots * (len(slots) == 1)), "input")
    if asked != "input" and not template:
        # Without a `template`, only {{input}} stands for the input. Jinja reads {{question}} as it too.
        template, asked = (
            ("jinja", asked) if all(map(syntax_for("jinja").parses, texts_of(content))) else (None, "input")
        )
    cases = {"path": DRAFTS_FILE, "columns": {"input": asked} if asked != "input" else {}}
    usual = {"type": "equals"} if ASKS_FOR_A_LABEL.search(text) else AGREES
    advice = "`promptvet cases generate` writes this file. Name your strongest model in `generator`."
    return _Guesses(template, cases, advice, AS_JSON if "json" in text.casefold() else {"correct": usual})


def _from_cases(content: Content, cases: Path, folder: Path, encoding: str) -> _Guesses:
    rows = [each.values for each in read_rows(cases, Layout([*INPUTS, *ANSWERS], encoding, foreign=True))]
    if not all(isinstance(each, dict) for each in rows):
        raise InputError(f"{cases}: not every row is a case. Write each as an object with `input` and `expected`.")
    columns = {name: [row[name] for row in rows if not is_empty(row.get(name))] for row in rows[:1000] for name in row}
    columns = {name: each for name, each in columns.items() if each and name not in OWN_FIELDS}
    template = guess_template(texts_of(content), {"input", *columns} - {*_answer_columns(list(columns))[:1]})
    placeholders = fields(content, syntax_for(template))
    answers = _answer_columns([name for name in columns if name not in placeholders])
    answer = answers[0] if answers else None
    others = {name: each for name, each in columns.items() if name != answer and header_key(name) != "id"}
    longest = max(others, key=lambda name: (name not in answers, len(as_text(others[name]))), default="input")
    asked = next(iter(named(columns, INPUTS)), longest)
    names = {"input": "input" if "turns" in columns else asked, "expected": answer or "expected"}
    slices = [
        name
        for name, each in others.items()
        if name not in (asked, *placeholders)
        and 1 < len(set(map(as_text, each))) <= min(MOST_SLICE_VALUES, len(rows) / 10)
    ]
    own = {
        "path": _relative(cases, folder),
        "columns": {key: name for key, name in names.items() if key != name},
        "slices": slices,
        "encoding": None if encoding == "utf-8-sig" else encoding,
    }
    metrics = _metrics(columns[answer] if answer else [], len(rows))
    return _Guesses(template, own, "Check the columns: they are guessed.", metrics)


def _answer_columns(columns: Sequence[str]) -> list[str]:
    """The likeliest first. What is expected of tools comes last."""
    expectations = [name for name in columns if name.casefold().startswith("expected")]
    return named(columns, ANSWERS) + sorted(expectations, key=lambda name: bool(ABOUT_TOOLS.search(name)))


def _relative(path: Path, folder: Path) -> str:
    return Path(os.path.relpath(path.resolve(), folder.resolve())).as_posix()


def _metrics(answers: Sequence[Any], cases: int) -> dict[str, Any]:
    judged = {"relevant": {"type": "llm-rubric", "rubric": "relevance"}} if len(answers) < cases else {}
    if not answers:
        return judged
    if all(isinstance(from_cell(each), dict) for each in answers):
        return AS_JSON
    if all(isinstance(from_cell(each), list) or len(as_text(each)) <= SHORT_ANSWER_CHARS for each in answers):
        return {"correct": {"type": "equals"}} | judged
    return {"correct": AGREES} | judged


EXAMPLES = (
    "support-router",
    "judge-rubric",
    "shop-zh",
    "refund",
    "refund-zh",
    "skill-trigger",
    "node-agent",
    "dspy-program",
)
SCHEMA_FILE = "promptvet.schema.json"
GATE = """
# `eval --baseline` fails if a case from `cases add` passed in the baseline file and fails now.
gate:
  keep_fixed: true
"""

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the examples inside the package. A checkout has them at its top.
_ROOT = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parents[1]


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
    """Writes an example, or a draft from your `prompt` and any `cases`, and returns its path. Overwrites no work."""
    path = Path(folder) / "experiment.yaml"
    if prompt and not example and (model or not base_url):
        file = Path(cases) if cases else None
        contents = {path: draft(path.parent, Path(prompt), file, model, base_url, encoding_option(encoding))}
    elif prompt or cases or model or base_url:
        raise InputError("init: give `--example`, or `--prompt` with any `--cases`, `--model` and `--base-url`.")
    else:
        contents = _example(example or EXAMPLES[0], path.parent)
    if taken := [each for each in contents if each.exists()]:
        raise InputError(f"{taken[0]}: already exists. Give a new folder.")
    contents[path] = f"# yaml-language-server: $schema={SCHEMA_FILE}\n{contents[path]}{GATE}"
    write_files(contents | {path.with_name(SCHEMA_FILE): to_json(schema())})
    return path


def _example(name: str, target: Path) -> dict[Path, str]:
    if name not in EXAMPLES:
        raise InputError(f'--example: there is no example "{name}". {suggest(name, EXAMPLES, "examples")}')
    return {
        into / file.name: read_text(file).replace(f"../../prompts/{name}/", "prompts/")
        for kind, into in (("experiments", target), ("prompts", target / "prompts"))
        for file in sorted((_ROOT / kind / name).iterdir())
        if file.is_file() and file.suffix != ".lock"
    }


def schema() -> dict[str, Any]:
    """The experiment file's JSON Schema."""
    return json_schema()
