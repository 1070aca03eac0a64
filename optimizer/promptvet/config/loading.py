"""Loads an experiment: the YAML file, or an `Experiment` with its keys, that says what to test and how to score it.

`read_source` validates the keys. The other `read_` functions then load what the keys name: the metrics, the "baseline"
(the user's current prompt and model), and the "variants" (alternative prompts that the user wrote). A prompt has one or
more named "parts", each in its own place (`parts.py`).

Each function reports all the mistakes that it finds in one InputError, and none of them writes anything:

    experiment.yaml:7: search.sede: unknown key. Did you mean "seed"?
"""

import os
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic.json_schema import models_json_schema

from promptvet.config.descriptions import WithDescriptions
from promptvet.config.files import Document, parse_yaml, read_bytes, read_text, state_folder, to_yaml, write_files
from promptvet.config.keys import holders_key
from promptvet.config.literals import expressions_in
from promptvet.config.objects import PYTHON_SUFFIX, Objects, Prompt, copy_of, file_name, is_in_python
from promptvet.config.parts import (
    KEY_MARK,
    SKILL_FILE,
    Parts,
    Place,
    belongs_to,
    check_same_data,
    content_in,
    left_out,
    read_part,
)
from promptvet.config.prompts import Candidate, Content, check_syntax
from promptvet.config.settings import Settings
from promptvet.config.validation import dotted, explain, read_metric
from promptvet.errors import InputError, Problems, at, suggest
from promptvet.notices import Notice
from promptvet_metrics import Case, Metric, Transcript
from promptvet_metrics.grading import TYPES
from promptvet_metrics.records import digest

# The file that `export` writes beside the prompts.
MANIFEST = "promptvet.json"
# The file that `init` writes for editors.
SCHEMA_FILE = "promptvet.schema.json"
SCHEMA_DIALECT = "https://json-schema.org/draft/2020-12/schema"

File = str | os.PathLike[str]
Overrides = Mapping[str, Mapping[str, Any]]


class Experiment:
    """An experiment made in Python. It takes the keys of an experiment file, and goes wherever the file's path does.

    A prompt can be a `Prompt`. `cases` can be a DataFrame, or a list of dictionaries or of `dspy.Example`s, and are
    copied. The `agent` and each metric can be a function, plain or async. Paths start from the folder that it is made
    in, which also has its lock. Raises InputError for a mistake in the keys.
    """

    def __init__(
        self,
        *,
        name: str = "experiment",
        prompt: File | Prompt | Mapping[str, File | Prompt] | None = None,
        cases: File | Iterable[Any] | None = None,
        agent: Callable[[dict[str, Any]], object] | Mapping[str, Any] | None = None,
        metrics: Mapping[str, Callable[[Case, Transcript], object] | Mapping[str, Any]] | None = None,
        **keys: Any,
    ) -> None:
        self.name = name
        self._folder = Path.cwd()
        given = {"name": name, "prompt": prompt, "cases": cases, "agent": agent, "metrics": metrics}
        self._keys = copy_of(given | keys, repr(self))
        read_source(self, {})

    @property
    def path(self) -> Path:
        """What the journal and the lock know the experiment by. There is no such file."""
        return (Path() if self._folder == Path.cwd() else self._folder) / (file_name(self.name) + PYTHON_SUFFIX)

    def __repr__(self) -> str:
        return f"Experiment(name={self.name!r})"


AnyExperiment = File | Experiment

# The latest `Experiment` of each name that this process has made or used, by its path. It stands for the file that a
# later command on one of its runs would read.
_latest: dict[Path, Experiment] = {}


class _PythonDocument(Document):
    def location(self, keys: Sequence[str | int]) -> str:
        return f"Experiment(name={self.value.get('name')!r})"


@dataclass(frozen=True)
class Source:
    """An experiment's validated settings, the document that they came from, and any Python `objects` that they name."""

    document: Document
    settings: Settings
    objects: Objects = field(default_factory=Objects)
    is_complete: bool = True
    """False for an experiment that another process made in Python, of which only `save_outline`'s keys are known."""

    @property
    def path(self) -> Path:
        """The experiment's file. For one that was given as a mapping, it need not exist."""
        return self.document.path

    @property
    def folder(self) -> Path:
        """The folder that the experiment's paths are relative to."""
        return self.path.parent

    @property
    def parts(self) -> Parts:
        """The places of the prompt's parts."""
        return Parts(self.settings.prompt, self.folder, self.objects)

    @property
    def name(self) -> str:
        """The experiment's `name`, or else its file's name without the extension."""
        return self.settings.name or self.path.stem

    def is_template(self, name: str) -> bool:
        """Returns whether a part is in the `template` syntax. A skill is not filled, and source has its own ways."""
        place = self.parts.place(name)
        is_skill = place.is_instructions and self.settings.agent.is_own
        return not is_skill and not (place.key and self.settings.in_worktree)

    def with_settings(self, **changes: Any) -> "Source":
        """Returns the source with other values for some top-level keys."""
        return replace(self, settings=self.settings.model_copy(update=changes))

    @property
    def label(self) -> str:
        """What an error calls the experiment as a whole."""
        return self.document.location(()) if is_in_python(self.path) else str(self.path)

    def place(self, *keys: str | int) -> str:
        """Returns the prefix for an error about a key, such as `experiment.yaml:7: search.keep[0]`."""
        return f"{self.document.location(keys)}: {dotted(keys)}"


def read_source(experiment: AnyExperiment, overrides: Overrides) -> Source:
    """Reads and validates an experiment. Raises InputError.

    `overrides` holds values from the command line, such as `{"budget": {"calls": 100}}`. An override of None keeps the
    file's value.
    """
    if isinstance(experiment, Experiment):
        source = source_from(experiment._keys, experiment.path, overrides)
        _latest[experiment.path.resolve()] = experiment
        return source
    path = Path(experiment)
    if made := _latest.get(path.resolve()):
        return source_from(made._keys, path, overrides)
    if is_in_python(path) and keys_file(path).exists():
        return replace(source_from(parse_yaml(read_text(keys_file(path)), path).value, path), is_complete=False)
    if is_in_python(path):
        raise InputError(Notice("python.not_here", name=path.name.removesuffix(PYTHON_SUFFIX)))
    document = parse_yaml(read_text(path), path)
    if not isinstance(document.value, dict):
        raise InputError(Notice("setting.not_an_experiment", path=path))
    return _validate(document, _with_overrides(document.value, overrides))


def source_from(keys: Mapping[str, Any], path: Path, overrides: Mapping[str, Mapping[str, Any]] = {}) -> Source:
    """Validates an experiment that is given as a mapping of the file's keys, which may hold objects as in `copy_of`.

    `path` gives its default name and its folder, and need not exist. Raises InputError as `read_source` does, but
    without line numbers.
    """
    objects = Objects()
    document = (_PythonDocument if is_in_python(path) else Document)(path, objects.take(keys, path))
    source = replace(_validate(document, _with_overrides(document.value, overrides)), objects=objects)
    agent, run = source.settings.agent, source.settings.run
    needs_file = {
        ("agent", "args"): agent.args is not None,
        ("agent", "interpreter"): agent.interpreter,
        ("agent", "worktree"): agent.worktree,
        ("run", "executor"): run.executor == "ray",
    }
    if objects.agent and (places := [source.place(*keys) for keys, is_set in needs_file.items() if is_set]):
        raise InputError(*(Notice("python.needs_agent_file", place=place) for place in places))
    return source


def file_of(experiment: AnyExperiment, command: str) -> Path:
    """Returns an experiment's file, for a command that writes to its case files. Raises InputError if it has none."""
    if isinstance(experiment, Experiment):
        raise InputError(Notice("python.needs_files", place=repr(experiment), command=command))
    return Path(experiment)


def keys_file(path: Path) -> Path:
    """Returns the file that has an experiment's keys: its own, or for one made in Python, that of `save_outline`."""
    if not is_in_python(path):
        return path
    home = state_folder()
    # Relative, so that the project can move.
    folder = os.path.relpath(path.resolve().parent, home) if path.resolve().anchor == home.anchor else path.anchor
    return home / "experiments" / f"{digest([folder, path.name])}.yaml"


def save_outline(source: Source) -> None:
    """For an experiment made in Python, saves the keys that MLflow, a report and an export read in another process."""
    if is_in_python(source.path):
        wanted: dict[str, Any] = {"name": True, "lang": True, "tracking": {"experiment", "prompt"}}
        wanted["models"] = {"__all__": {"name", "api_key_env"}}
        if source.settings.agent.api_key_env:
            wanted["agent"] = {"url", "api_key_env"}
        keys = source.settings.model_dump(include=wanted) | {"cases": "none", "metrics": {}}
        write_files({keys_file(source.path): to_yaml(keys)})


def command_for(
    kind: str, experiment: Path | str, options: Sequence[str], change: str, value: int | None = None
) -> str:
    """Returns how to run a command again with one more option, in the shell or in Python.

    >>> command_for("vet", "my.yaml", ["--no-worse"], "resume")
    'promptvet vet my.yaml --no-worse --resume'
    >>> command_for("vet", "my.promptvet.python", [], "repeat", 3)
    'promptvet.vet(..., repeat=3)'
    """
    if is_in_python(experiment):
        return f"promptvet.{kind}(..., {change.replace('-', '_')}={value or True})"
    return shlex.join(["promptvet", kind, str(experiment), *options, f"--{change}", *([str(value)] if value else [])])


def _with_overrides(written: dict[str, Any], overrides: Overrides) -> dict[str, Any]:
    keys = dict(written)
    for section, values in overrides.items():
        written_section = written.get(section) or {}
        if isinstance(written_section, dict):
            keys[section] = written_section | {key: value for key, value in values.items() if value is not None}
    return keys


def _validate(document: Document, keys: dict[str, Any]) -> Source:
    """Validates `keys`, which are the document's after any overrides. Raises InputError with the document's lines."""
    problems = Problems()
    try:
        return Source(document, Settings.model_validate(keys))
    except ValidationError as error:
        for key_path, problem in explain(error, Settings):
            problems.append(at(f"{document.location(key_path)}: {dotted(key_path)}", problem))
    # Loading stops here, so the mistakes in the metrics are reported now too. But a Python metric would run, and
    # the holder of a seal's key runs none that has not been checked against the seal.
    if isinstance(document.value.get("metrics"), dict) and not holders_key():
        with problems.collect():
            read_metrics(document)
    raise InputError(*problems)


def read_metrics(document: Document) -> dict[str, Metric]:
    """Builds the experiment's metrics, by name. Raises InputError."""
    metrics = {}
    problems = Problems()
    for name, options in document.value["metrics"].items():
        with problems.collect(document.location(("metrics", name))):
            metrics[name] = read_metric(name, options, document.path.parent)
    problems.raise_any()
    return metrics


def read_baseline(source: Source) -> Candidate:
    """Reads the prompt files, and returns the candidate that the experiment describes. Raises InputError."""
    settings = source.settings
    problems = Problems(_problems_with_parts(source))
    with problems.collect(source.place("prompt")):
        prompts = source.parts.read()
        for name, content in prompts.items():
            _check_template(source, name, content, source.parts.place(name).file)
    problems.raise_any()

    baseline = Candidate(prompts, settings.model, settings.params)
    Problems(_problems_with_content(source, baseline)).raise_any()
    return baseline


def _problems_with_parts(source: Source) -> Iterator[str]:
    """Yields the mistakes in the settings for prompts and their parts. It does not open the prompt files."""
    settings = source.settings
    if not settings.agent.is_own:
        for key in ("prompt", "model"):
            if not getattr(settings, key):
                yield Notice("setting.required_for_builtin", place=source.place(key))
        instruction_parts = settings.prompt.keys() - {tool.name for tool in settings.agent.tools}
        if settings.prompt and len(instruction_parts) != 1:
            yield Notice("prompt_error.one_prompt", place=source.place("prompt"))
    if settings.template and settings.agent.judge:
        yield Notice("setting.rubric_template", place=source.place("template"))
    if not settings.agent.gets_request and (settings.params or settings.search.params):
        place = source.place("params") if settings.params else source.place("search", "params")
        yield Notice("setting.params_with_args", place=place)
    if settings.run.executor == "ray" and (settings.in_worktree or settings.agent.workspace):
        yield Notice("setting.ray_with_copies", place=source.place("run", "executor"))
    if settings.prompt and settings.agent.args is not None and not settings.in_worktree:
        yield Notice("setting.args_without_worktree", place=source.place("agent", "worktree"))


def _problems_with_content(source: Source, baseline: Candidate) -> Iterator[str]:
    """Yields the mistakes that show only once the prompt files have been read."""
    tool_names = {tool.name for tool in source.settings.agent.tools}
    for part, content in baseline.prompts.items():
        if part in tool_names and not isinstance(content, str):
            yield Notice("prompt_error.tool_description", place=source.place("prompt", part))
    yield from _problems_with_places(source, baseline)
    for index, part in enumerate(source.settings.search.frozen):
        if not any(belongs_to(name, part) for name in baseline.prompts):
            advice = suggest(part, baseline.prompts, "parts")
            yield Notice(
                "prompt_error.unknown_part", place=source.place("search", "frozen", index), part=part, advice=advice
            )
    for name, options in source.settings.metrics.items():
        part = str(options.get("part")) if isinstance(options, dict) else ""
        if "/" in part and not any(belongs_to(other, part) for other in baseline.prompts):
            advice = suggest(part, baseline.prompts, "parts")
            yield Notice("prompt_error.unknown_part", place=source.place("metrics", name), part=part, advice=advice)
    for index, text in enumerate(source.settings.search.keep):
        if text not in baseline.text:
            yield Notice("prompt_error.not_kept", place=source.place("search", "keep", index))


def _problems_with_places(source: Source, baseline: Candidate) -> Iterator[str]:
    """Yields a problem for parts that overlap, and for one that the agent could not be given."""
    settings = source.settings
    places = {name: source.parts.place(name) for name in baseline.prompts}
    keys_by_file: dict[Path, dict[str, str]] = {}
    for name, place in places.items():
        where = source.place("prompt", source.parts.part_of(name))
        taken = keys_by_file.setdefault(place.file.resolve(), {})
        if other := next((other for key, other in taken.items() if not key or place.key in ("", key)), None):
            yield Notice("prompt_error.in_two_parts", place=where, text=str(place), other=other)
        taken[place.key] = name
        if place.file.name == MANIFEST and not place.key:
            yield Notice("prompt_error.name_of_manifest", place=where)
        if place.folder and not settings.agent.is_own:
            yield Notice("prompt_error.folder", place=where)
            return
        if place.key and not settings.in_worktree and expressions_in(read_bytes(place.file), place.file, place.key):
            yield Notice("prompt_error.f_string", place=where)


def _check_template(source: Source, name: str, content: Content, file: Path) -> None:
    """Raises InputError if a part is a template, and is not valid in the experiment's syntax."""
    if source.is_template(name):
        check_syntax(content, file, source.settings.syntax)


def read_replacement(source: Source, prompts: Mapping[str, Content], name: str, path: str) -> dict[str, Content]:
    """Returns the prompts with the part or the file `name` replaced by what is at `path`. Raises InputError.

    A folder is replaced by another folder, or has its SKILL.md replaced by a file.
    """
    file, _, key = path.partition(KEY_MARK)
    given = Place(Path(file), key)
    if name not in prompts and f"{name}/{SKILL_FILE}" in prompts and given.file.suffix == ".md":
        name = f"{name}/{SKILL_FILE}"
    own = source.parts.place(name)
    if own.file.is_dir() != given.file.is_dir() and given.file.exists():
        raise InputError(Notice("prompt_error.folder_and_file", path=path, other=str(own)))
    if own.folder:
        new = {name: content_in(source.objects.read(given.file), given._replace(folder=own.folder))}
    else:
        new = read_part(name, given, source.objects)
    if own.file.is_dir():
        check_same_data(own.file, given.file)

    replaced = (left_out(prompts, name) if own.file.is_dir() else dict(prompts)) | new
    for changed, content in replaced.items():
        old = prompts.get(changed, "")
        if isinstance(content, str) != isinstance(old, str):
            raise InputError(Notice("prompt_error.text_and_messages", path=path, other=source.settings.prompt[name]))
        if objection := source.parts.objection(changed, old, content):
            raise InputError(Notice("prompt_error.objection", path=path, cause=objection))
        if changed in new:
            _check_template(source, changed, content, given.file)
    return replaced


def read_variants(source: Source, baseline: Candidate) -> dict[str, dict[str, Content]]:
    """Reads the alternative prompts in `search.prompts`, by file name. Raises InputError.

    A variant may replace only some parts. The rest are filled in from the baseline.
    """
    variants = {}
    problems = Problems()
    for index, files in enumerate(source.settings.search.prompts):
        # A bare file name replaces the baseline's only part, whatever that is called.
        if len(source.settings.prompt) == 1 and list(files) == ["main"]:
            files = dict.fromkeys(source.settings.prompt, files["main"])
        with problems.collect(source.place("search", "prompts", index)):
            prompts = baseline.prompts
            for part, file in files.items():
                if not any(belongs_to(name, part) for name in prompts):
                    advice = suggest(part, source.settings.prompt, "parts")
                    raise InputError(Notice("prompt_error.name_the_part", advice=advice))
                prompts = read_replacement(source, prompts, part, str(source.folder / file))
            if added := prompts.keys() - baseline.prompts.keys():
                raise InputError(Notice("prompt_error.adds_file", file=min(added)))
            variants[", ".join(files.values())] = prompts
    problems.raise_any()
    return variants


def json_schema() -> dict[str, Any]:
    """Returns the JSON Schema of an experiment file, in which each metric's `type` decides its other keys."""
    models: list[type[BaseModel]] = [Settings, *TYPES.values()]
    references, definitions = models_json_schema(
        [(model, "validation") for model in models], schema_generator=WithDescriptions
    )

    type_names = []
    rules = []
    for name, metric_type in TYPES.items():
        names = [name, f"not-{name}"] if metric_type.yes_or_no else [name]
        type_names += names
        rules.append({"if": {"properties": {"type": {"enum": names}}}, "then": references[metric_type, "validation"]})
    metric = {"type": "object", "required": ["type"], "properties": {"type": {"enum": type_names}}, "allOf": rules}

    experiment = definitions["$defs"].pop(Settings.__name__)
    experiment["properties"]["metrics"]["additionalProperties"] = metric
    return {"$schema": SCHEMA_DIALECT, **experiment, "title": "promptvet experiment", **definitions}
