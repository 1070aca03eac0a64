"""Reads an experiment file, with the prompts and metrics that it names."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic.json_schema import models_json_schema

from promptvet.config.files import Document, parse_yaml, read_text
from promptvet.config.prompts import Candidate, Content, read_prompt
from promptvet.config.settings import Settings
from promptvet.config.validation import dotted, explain, read_metric
from promptvet.errors import InputError, Problems, suggest
from promptvet_metrics import Metric
from promptvet_metrics.registry import TYPES

MANIFEST = "promptvet.json"


@dataclass(frozen=True)
class Source:
    """An experiment's settings, and the file that they came from."""

    document: Document
    settings: Settings

    @property
    def path(self) -> Path:
        return self.document.path

    @property
    def folder(self) -> Path:
        return self.path.parent

    @property
    def name(self) -> str:
        return self.settings.name or self.path.stem

    def place(self, *keys: str | int) -> str:
        return f"{self.path}:{self.document.line(keys)}: {dotted(keys)}"


def read_source(path: Path, overrides: Mapping[str, Mapping[str, Any]]) -> Source:
    """`overrides` are keys by section, from the command line. None leaves the file's value."""
    document = parse_yaml(read_text(path), path)
    if not isinstance(document.value, dict):
        raise InputError(f"{path}: is not an experiment. Give it the keys prompt, model, cases and metrics.")
    keys = dict(document.value)
    for section, values in overrides.items():
        if isinstance(written := keys.get(section) or {}, dict):
            keys[section] = written | {key: value for key, value in values.items() if value is not None}
    try:
        return Source(document, Settings.model_validate(keys))
    except ValidationError as error:
        problems = Problems(
            f"{path}:{document.line(key)}: {dotted(key)}: {text}" for key, text in explain(error, Settings)
        )
    if isinstance(document.value.get("metrics"), dict):
        with problems.collect():
            read_metrics(document)
    raise InputError(*problems)


def read_metrics(document: Document) -> dict[str, Metric]:
    metrics, problems = {}, Problems()
    for name, options in document.value["metrics"].items():
        with problems.collect(f"{document.path}:{document.line(('metrics', name))}"):
            metrics[name] = read_metric(name, options, document.path.parent)
    problems.raise_any()
    return metrics


def read_baseline(source: Source) -> Candidate:
    settings, problems = source.settings, Problems()
    tools = {tool.name for tool in settings.agent.tools}
    if not settings.agent.is_own:
        for key in ("prompt", "model"):
            if not getattr(settings, key):
                problems.append(f"{source.place(key)}: is required unless you bring your own `agent`. Add it.")
        if settings.prompt and len(settings.prompt.keys() - tools) != 1:
            advice = "Name any other part after the tool that it describes, or add your own `agent`."
            problems.append(f"{source.place('prompt')}: the built-in agent takes one prompt. {advice}")
    if settings.template and settings.agent.judge:
        problems.append(f"{source.place('template')}: a rubric is filled as `llm-rubric` fills it. Remove this key.")
    for index, part in enumerate(settings.search.frozen):
        if part not in settings.prompt:
            advice = suggest(part, settings.prompt, "parts")
            problems.append(f'{source.place("search", "frozen", index)}: there is no part "{part}". {advice}')
    names = [Path(file).name for file in settings.prompt.values()] + [MANIFEST]
    if len(set(names)) < len(names):
        problems.append(f"{source.place('prompt')}: export would write two files of one name. Rename one.")
    with problems.collect(source.place("prompt")):
        prompts = {part: read_prompt(source.folder / file, settings.syntax) for part, file in settings.prompt.items()}
    problems.raise_any()
    baseline = Candidate(prompts, settings.model, settings.params)
    for part in [part for part in prompts if part in tools and not isinstance(prompts[part], str)]:
        problems.append(f"{source.place('prompt', part)}: a tool's description is plain text. Put it in a .md file.")
    for index, text in enumerate(settings.search.keep):
        if text not in baseline.text:
            problems.append(f"{source.place('search', 'keep', index)}: is not in the prompt. Copy it exactly.")
    problems.raise_any()
    return baseline


def read_variants(source: Source, baseline: Candidate) -> dict[str, dict[str, Content]]:
    """The user's own variants by file name, each with all of its parts."""
    variants, problems = {}, Problems()
    for index, files in enumerate(source.settings.search.prompts):
        if len(baseline.prompts) == 1 and list(files) == ["main"]:
            files = dict.fromkeys(baseline.prompts, files["main"])
        with problems.collect(source.place("search", "prompts", index)):
            parts = {part: _variant(source, file, part, baseline) for part, file in files.items()}
            variants[", ".join(files.values())] = baseline.prompts | parts
    problems.raise_any()
    return variants


def _variant(source: Source, file: str, part: str, baseline: Candidate) -> Content:
    if part not in baseline.prompts:
        raise InputError(f"name the part that it replaces: {{part: file}}. {suggest(part, baseline.prompts, 'parts')}")
    content = read_prompt(path := source.folder / file, source.settings.syntax)
    if isinstance(content, str) != isinstance(baseline.prompts[part], str):
        raise InputError(f"{path}: one is text and the other a list of messages. Give it the baseline's form.")
    return content


DIALECT = "https://json-schema.org/draft/2020-12/schema"


def json_schema() -> dict[str, Any]:
    models: list[type[BaseModel]] = [Settings, *TYPES.values()]
    references, shared = models_json_schema([(each, "validation") for each in models])
    names = {kind: [name, *[f"not-{name}"] * kind.yes_or_no] for name, kind in TYPES.items()}
    metric = {
        "type": "object",
        "required": ["type"],
        "properties": {"type": {"enum": [name for each in names.values() for name in each]}},
        "allOf": [
            {"if": {"properties": {"type": {"enum": each}}}, "then": references[kind, "validation"]}
            for kind, each in names.items()
        ],
    }
    experiment = shared["$defs"].pop(Settings.__name__)
    experiment["properties"]["metrics"] = {"type": "object", "additionalProperties": metric}
    return {"$schema": DIALECT, **experiment, "title": "promptvet experiment", **shared}
