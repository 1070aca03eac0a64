"""Drafts an experiment from the user's own prompt and cases."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from promptvet.cases.formats import Layout, read_rows
from promptvet.cases.tables import header_key
from promptvet.errors import InputError
from promptvet.files.yaml import to_yaml
from promptvet.importing.source import INPUT_NAMES
from promptvet.prompts.content import fields
from promptvet.prompts.forms import read_prompt
from promptvet_metrics.values import as_text, from_cell, is_empty

INPUTS = (*INPUT_NAMES, "utterance", "问题", "输入", "用户问题")
ANSWERS = ("expected", "expected_output", "label", "answer", "target", "ideal", "intent", "答案", "标签", "期望")
MOST_SLICE_VALUES = 12
SHORT_ANSWER_CHARS = 40
LOCAL_SERVER = {"name": "qwen2.5:14b", "base_url": "http://localhost:11434/v1"}


def draft(folder: Path, prompt: Path, cases: Path, model: str | None, base_url: str | None, encoding: str) -> str:
    """The experiment's text. It points to the user's files, and copies neither."""
    placeholders = fields(read_prompt(prompt))
    rows = [each.values for each in read_rows(cases, Layout([*INPUTS, *ANSWERS], encoding, foreign=True))]
    if not all(isinstance(each, dict) for each in rows):
        raise InputError(f"{cases}: not every row is a case. Write each as an object with `input` and `expected`.")
    columns = {name: [row[name] for row in rows if not is_empty(row.get(name))] for row in rows[:1000] for name in row}
    columns = {name: each for name, each in columns.items() if each}
    answer = _named(columns, [*ANSWERS, *(each for each in columns if each.casefold().startswith("expected"))])
    others = {name: each for name, each in columns.items() if name != answer and header_key(name) != "id"}
    asked = _named(columns, INPUTS) or max(others, key=lambda name: len(as_text(others[name])), default="input")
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
    endpoint = {"name": model, **({"base_url": base_url} if base_url else {})} if model else LOCAL_SERVER
    blocks = {
        "": {
            "name": folder.resolve().name if prompt.stem == "prompt" else prompt.stem,
            "prompt": _relative(prompt, folder),
        },
        "Any OpenAI-compatible server, or provider/model. Add `api_key_env` and `price` as needed.": {
            "model": "main",
            "models": {"main": endpoint},
        },
        "Check the columns: they are guessed.": {"cases": {key: value for key, value in own.items() if value}},
        "A first guess. Add `veto: true` to any rule that must never be broken.": {
            "metrics": _metrics(columns[answer] if answer else [], len(rows))
        },
        "Where `promptvet export` writes the winner.": {"export": {"to": _relative(prompt.parent, folder)}},
    }
    return "\n".join(f"# {comment}\n" * bool(comment) + to_yaml(block) for comment, block in blocks.items())


def _named(columns: dict[str, Any], usual: Sequence[str]) -> str | None:
    keys = {header_key(name): name for name in columns}
    return next((keys[key] for each in usual if (key := header_key(each)) in keys), None)


def _relative(path: Path, folder: Path) -> str:
    return Path(os.path.relpath(path.resolve(), folder.resolve())).as_posix()


def _metrics(answers: Sequence[Any], cases: int) -> dict[str, Any]:
    judged = {"relevant": {"type": "llm-rubric", "rubric": "relevance"}} if len(answers) < cases else {}
    if not answers:
        return judged
    if all(isinstance(from_cell(each), dict) for each in answers):
        return {"valid": {"type": "is-json"}, "correct": {"type": "json-match", "weight": 3}}
    if all(isinstance(from_cell(each), list) or len(as_text(each)) <= SHORT_ANSWER_CHARS for each in answers):
        return {"correct": {"type": "equals"}} | judged
    return {"correct": {"type": "llm-rubric", "value": "It agrees with this answer: {{expected}}"}} | judged
