"""Writes the winner's prompt files and `promptvet.json`, and checks that they still match."""

import hashlib
import json
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import yaml
from pydantic import BaseModel, ValidationError

from promptvet.config.files import decode, parse_json, read_bytes, read_text, to_json, write_files
from promptvet.config.loading import MANIFEST, Source
from promptvet.config.prompts import Content, parse_prompt, write_prompt
from promptvet.config.yaml_files import as_json, parse_yaml
from promptvet.errors import ExportRefused, InputError, suggest
from promptvet.hashing import digest
from promptvet.notices import Notice
from promptvet.outputs.export_commit import Branch, commit_message
from promptvet.results import (
    Claim,
    ExportResult,
    Gain,
    OptimizeResult,
    Side,
    Verdict,
)
from promptvet.runs.journal.records import Endpoint, Run, VerdictRecord
from promptvet_metrics.values import as_text


class Manifest(BaseModel, frozen=True):
    """`parts` maps each prompt part to its file, and `files` each file to its SHA-256."""

    format: Literal[1]
    run: str
    verdict: Verdict
    claim: Claim = "better"
    accepted_vetoes: list[str]
    gain: Gain | None
    model: str | None
    endpoint: Endpoint | None
    params: dict[str, Any]
    parts: dict[str, str]
    files: dict[str, str]


def parse_manifest(text: str, folder: Path) -> Manifest:
    try:
        return Manifest.model_validate(parse_json(text, folder / MANIFEST))
    except ValidationError:
        advice = "Upgrade, or remove it"
        raise InputError(f"{folder / MANIFEST}: is not a manifest that this promptvet can read. {advice}.") from None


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


def differences_from_export(source: Source, last_export: str | None) -> list[Notice]:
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
                return [Notice("export.other_model", file=file, shipped=shipped.name, own=own or "none")]
            if manifest.parts == parts and manifest.params != settings.params:
                return [Notice("export.other_params", file=file, shipped=as_text(manifest.params))]
    return []


class ExperimentChange(NamedTuple):
    """`texts` has the new experiment file, by its path from the export's folder, if it is to be written."""

    keys: list[str]
    texts: dict[str, str]


def export_winner(
    run: Run,
    folder: Path,
    *,
    unconfirmed: bool,
    accepted: Collection[str],
    force: bool,
    branch: str | None,
    update_experiment: bool = False,
) -> ExportResult:
    """With a `branch`, the files go into one commit on it, and not into the folder."""
    result, findings = run.result, run.findings
    assert isinstance(result, OptimizeResult) and findings
    if not result.winner:
        raise _refused("no_winner", run=run.id, verdict=result.verdict)
    if unknown := sorted(set(accepted) - set(result.winner.train.vetoes)):
        advice = suggest(unknown[0], result.winner.train.vetoes, "vetoes")
        raise InputError(f'--accept-veto: there is no veto "{unknown[0]}". {advice}')
    verdict = allowed_verdict(run.id, findings, unconfirmed, accepted)
    git = None if branch is None else Branch(folder, branch)
    present = {name: git.read(name) if git else _content(folder / name) for name in [*run.files.values(), MANIFEST]}
    old, new = ({run.files[k]: each for k, each in side.prompts.items()} for side in (result.baseline, result.winner))
    texts = {name: _text(each, folder / name, present[name]) for name, each in new.items()}
    if not force:
        _check_way_is_clear(folder, present, old, new)
    change = _experiment_change(run, result.winner, folder, git, update_experiment)
    manifest = Manifest(
        format=1,
        run=run.id,
        verdict=verdict,
        claim=result.claim,
        accepted_vetoes=sorted({each.veto for each in findings.decision.breaches}),
        gain=result.gain,
        model=result.winner.model,
        endpoint=findings.endpoint,
        params=result.winner.params,
        parts=run.files,
        files={name: _sha256(text.encode()) for name, text in texts.items()},
    )
    texts[MANIFEST] = to_json(manifest.model_dump())
    if not git:
        experiment = {Path(run.experiment): text for text in change.texts.values()}
        write_files({folder / name: text for name, text in texts.items()} | experiment)
    return ExportResult(
        run=run.id,
        verdict=verdict,
        to=str(folder),
        files=manifest.files,
        changed=[],
        branch=branch,
        commit=git.commit(texts | change.texts, commit_message(run.name, result, manifest)) if git else None,
        experiment=run.experiment,
        experiment_keys=change.keys,
        experiment_updated=bool(change.texts),
    )


def _text(content: Content, path: Path, present: bytes | None) -> str:
    """A file that holds the winner already, as a vetted edit does, keeps its comments and its layout."""
    if present is None or isinstance(content, str) or not _holds(present, path, content):
        return write_prompt(content, path.name)
    return decode(present, path)


def _experiment_change(run: Run, winner: Side, folder: Path, git: Branch | None, update: bool) -> ExperimentChange:
    path = Path(run.experiment)
    if not update:
        with suppress(InputError):
            return ExperimentChange(list(keys_to_change(read_text(path), path, winner)), {})
        return ExperimentChange([], {})
    name = os.path.relpath(path, folder.resolve())
    content = (git.read(name) if path.is_relative_to(git.top) else None) if git else read_bytes(path)
    if content is None:
        raise ExportRefused(
            f"{path}: is not committed in that repository. Commit it, or leave out --update-experiment."
        )
    keys = keys_to_change(decode(content, path), path, winner)
    # Not through `decode`, so that the file keeps its line ends and its byte order mark.
    text, is_judged = content.decode(), run.hash_of("judge") != digest([])
    return ExperimentChange(list(keys), {name: with_keys(text, path, keys, is_judged)} if keys else {})


def check_export(folder: Path) -> ExportResult:
    manifest = parse_manifest(read_text(folder / MANIFEST), folder)
    changed = [name for name, sha in manifest.files.items() if sha not in _hashes(_content(folder / name) or b"")]
    return ExportResult(
        run=manifest.run, verdict=manifest.verdict, to=str(folder), files=manifest.files, changed=changed
    )


def allowed_verdict(run: str, findings: VerdictRecord, unconfirmed: bool, accepted: Collection[str]) -> Verdict:
    """The verdict that the export records. Raises ExportRefused if it allows none."""
    for breach in findings.decision.breaches:
        if not breach.is_acceptable:
            raise _refused("veto_worse", run=run, breach=breach.detail, baseline=breach.baseline_violations)
        if breach.veto not in accepted:
            raise _refused("veto_acceptable", run=run, breach=breach.detail, veto=breach.veto)
    verdict = findings.decision.without_vetoes
    if verdict == "regressed":
        raise _refused("regressed", run=run)
    if verdict != "confirmed" and not unconfirmed:
        raise _refused("unproven", run=run, verdict=verdict)
    return verdict


def _refused(key: str, **figures: Notice | float | str) -> ExportRefused:
    return ExportRefused(Notice(f"export.{key}", **figures))


def _check_way_is_clear(
    folder: Path, present: Mapping[str, bytes | None], baseline: dict[str, Content], winner: dict[str, Content]
) -> None:
    """A file that is not the baseline, the winner or an earlier export holds someone's work."""
    earlier = parse_manifest(decode(stored, folder / MANIFEST), folder).files if (stored := present[MANIFEST]) else {}
    if others := sorted(earlier.keys() - winner.keys()):
        raise ExportRefused(
            f"{folder / MANIFEST}: describes another export, of {others[0]}. Give each its own folder, or `--force`."
        )
    for name, prompt in winner.items():
        if (content := present[name]) is None or earlier.get(name) in _hashes(content):
            continue
        if not any(_holds(content, folder / name, each) for each in (prompt, baseline.get(name))):
            raise ExportRefused(
                f"{folder / name}: is neither this run's baseline nor an earlier export. `--force` overwrites it."
            )


def _holds(content: bytes, path: Path, prompt: Content | None) -> bool:
    try:
        return parse_prompt(decode(content, path), path) == prompt
    except InputError:
        return False


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _hashes(content: bytes) -> set[str]:
    """git may check a file out with Windows line ends."""
    return {_sha256(content), _sha256(content.replace(b"\r\n", b"\n"))}


def _content(path: Path) -> bytes | None:
    return read_bytes(path) if path.is_file() else None
