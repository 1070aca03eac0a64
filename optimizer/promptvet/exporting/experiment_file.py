"""Keeps the experiment file in step with an export, or `eval` would go on testing the old model."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from promptvet.errors import ExportRefused, InputError
from promptvet.experiment.loading import MANIFEST, Source
from promptvet.exporting.manifest import parse_manifest
from promptvet.files.text import read_text
from promptvet.files.yaml import as_json, parse_yaml
from promptvet.results import Side
from promptvet.results.reasons import Reason, reason
from promptvet_metrics.values import as_text


def keys_to_change(text: str, path: Path, winner: Side) -> dict[str, Any]:
    """The top-level keys in which the experiment differs from the winner, with the winner's values."""
    written = parse_yaml(text, path).value
    if not isinstance(written, dict):
        raise InputError(f"{path}: is no longer an experiment. Restore it.")
    now = {"model": written.get("model") and str(written["model"]), "params": as_json(written.get("params") or {})}
    return {key: value for key, value in {"model": winner.model, "params": winner.params}.items() if value != now[key]}


def with_keys(text: str, path: Path, keys: dict[str, Any], is_judged: bool) -> str:
    """The rest stays as it is. A model that judged by default is named, so that scores keep their meaning."""
    written = parse_yaml(text, path).value
    if is_judged and "model" in keys and written.get("model") and not written.get("judge"):
        keys = keys | {"judge": written["model"]}
    with suppress(InputError):
        for key, value in keys.items():
            text = _with_key(text, path, key, value)
        if as_json(parse_yaml(text, path).value) == as_json(written | keys):
            return text
    by_hand = ", ".join(f"{key}: {as_text(value)}" for key, value in keys.items())
    raise ExportRefused(f"{path}: cannot be edited without changing its other keys. Set by hand: {by_hand}")


def _with_key(text: str, path: Path, key: str, value: Any) -> str:
    root, written = parse_yaml(text, path).root, json.dumps(value, ensure_ascii=False)
    assert isinstance(root, yaml.MappingNode)
    newline = "\r\n" if "\r\n" in text else "\n"
    if isinstance(value, str) and yaml.safe_dump(value, allow_unicode=True).startswith(value) and not root.flow_style:
        written = value
    for name, node in root.value:
        if name.value == key:
            return f"{text[: name.end_mark.index]}: {written}{text[_end_of(node) :]}"
    return f"{text.rstrip()}{newline}{key}: {written}{newline}"


def _end_of(node: yaml.Node) -> int:
    """A block's own end lies beyond the comments that follow it."""
    if isinstance(node, yaml.CollectionNode) and not node.flow_style:
        last = node.value[-1]
        return _end_of(last[1] if isinstance(node, yaml.MappingNode) else last)
    return int(node.end_mark.index)


def differences_from_export(source: Source, last_export: str | None) -> list[Reason]:
    """Looks for this experiment's `promptvet.json` in `export.to`, beside its prompt, and where it was last put."""
    settings = source.settings
    parts = {part: Path(file).name for part, file in settings.prompt.items()}
    folders = [source.folder / each for each in filter(None, [settings.export.to])]
    folders += [(source.folder / file).parent for file in settings.prompt.values()]
    for folder in [*folders, *map(Path, filter(None, [last_export]))]:
        with suppress(InputError):
            manifest, file = parse_manifest(read_text(folder / MANIFEST), folder), str(folder / MANIFEST)
            own, shipped = settings.model and settings.endpoint(settings.model).name, manifest.endpoint
            if manifest.parts == parts and shipped and shipped.name != own:
                return [reason("export.other_model", file=file, shipped=shipped.name, own=own or "none")]
            if manifest.parts == parts and manifest.params != settings.params:
                return [reason("export.other_params", file=file, shipped=as_text(manifest.params))]
    return []
