"""Writes the winner's prompt files and `promptvet.json`, and checks that they still match."""

import hashlib
import textwrap
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from promptvet.errors import ExportRefused, InputError, suggest
from promptvet.experiment.loading import MANIFEST
from promptvet.exporting.git import Branch
from promptvet.files.text import decode, parse_json, read_bytes, read_text, to_json, write_files
from promptvet.journal.records import Endpoint, Run, VerdictRecord
from promptvet.prompts.content import Content
from promptvet.prompts.forms import parse_prompt, write_prompt
from promptvet.results import ExportResult, Gain, OptimizeResult, Verdict
from promptvet.results.reasons import Reason, reason
from promptvet_metrics.values import as_text, one_line


class Manifest(BaseModel, frozen=True):
    """`promptvet.json`. `parts` maps each prompt part to its file, and `files` each file to its SHA-256."""

    format: Literal[1]
    run: str
    verdict: Verdict
    accepted_vetoes: list[str]
    gain: Gain | None
    model: str | None
    endpoint: Endpoint | None
    params: dict[str, Any]
    parts: dict[str, str]
    files: dict[str, str]


def export_winner(
    run: Run, folder: Path, *, unconfirmed: bool, accepted: Collection[str], force: bool, branch: str | None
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
    texts = {run.files[part]: write_prompt(each, run.files[part]) for part, each in result.winner.prompts.items()}
    git = None if branch is None else Branch(folder, branch)
    if not force:
        present = {name: git.read(name) if git else _content(folder / name) for name in [*texts, MANIFEST]}
        _check_way_is_clear(folder, present, {run.files[k]: each for k, each in result.baseline.prompts.items()}, texts)
    manifest = Manifest(
        format=1,
        run=run.id,
        verdict=verdict,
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
        write_files({folder / name: text for name, text in texts.items()})
    commit = git.commit(texts, _commit_message(run.name, result, manifest)) if git else None
    return ExportResult(
        run=run.id, verdict=verdict, to=str(folder), files=manifest.files, changed=[], branch=branch, commit=commit
    )


def _commit_message(name: str, result: OptimizeResult, manifest: Manifest) -> str:
    old, new, gain = result.baseline.holdout, result.winner and result.winner.holdout, result.gain
    assert old and new and gain
    figures = {"score": (old.score, new.score)} | {each: (old.metrics[each], new.metrics[each]) for each in new.metrics}
    lines = [
        f"Optimise {one_line(name)}: {manifest.verdict}, {gain.mean:+.3f} held out",
        "",
        *(textwrap.fill(each, 72) for each in result.reasons),
        "",
        f"Gain: {gain.mean:+.3f} ({gain.low:+.3f} to {gain.high:+.3f} at alpha {gain.alpha:g})",
        f"Held-out cases: {new.cases}; {gain.better} better, {gain.worse} worse",
        *(f"  {k}: {a:.3f} -> {b:.3f}" for k, (a, b) in figures.items() if a is not None and b is not None),
        *(f"  veto {each}: {old.vetoes[each]} -> {new.vetoes[each]} violations" for each in new.vetoes),
        *(f"Accepted veto: {each}" for each in manifest.accepted_vetoes),
        f"Model: {manifest.model} {as_text(manifest.params)}",
        f"Run: {result.run}",
    ]
    return "\n".join(lines) + "\n"


def check_export(folder: Path) -> ExportResult:
    manifest = _manifest(read_text(folder / MANIFEST), folder)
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


def _refused(key: str, **figures: Reason | float | str) -> ExportRefused:
    return ExportRefused(reason(f"export.{key}", **figures).say())


def _check_way_is_clear(
    folder: Path, present: Mapping[str, bytes | None], baseline: dict[str, Content], texts: dict[str, str]
) -> None:
    """A file that is neither the baseline nor an earlier export holds someone's work."""
    earlier = _manifest(decode(stored, folder / MANIFEST), folder).files if (stored := present[MANIFEST]) else {}
    if others := sorted(earlier.keys() - texts.keys()):
        raise ExportRefused(
            f"{folder / MANIFEST}: describes another export, of {others[0]}. Give each its own folder, or `--force`."
        )
    for name, text in texts.items():
        if (content := present[name]) is None or content == text.encode() or earlier.get(name) in _hashes(content):
            continue
        if not _holds(content, folder / name, baseline[name]):
            raise ExportRefused(
                f"{folder / name}: is neither this run's baseline nor an earlier export. `--force` overwrites it."
            )


def _holds(content: bytes, path: Path, prompt: Content) -> bool:
    try:
        return parse_prompt(decode(content, path), path) == prompt
    except InputError:
        return False


def _manifest(text: str, folder: Path) -> Manifest:
    try:
        return Manifest.model_validate(parse_json(text, folder / MANIFEST))
    except ValidationError:
        advice = "Upgrade, or remove it"
        raise InputError(f"{folder / MANIFEST}: is not a manifest that this promptvet can read. {advice}.") from None


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _hashes(content: bytes) -> set[str]:
    """git may check a file out with Windows line ends."""
    return {_sha256(content), _sha256(content.replace(b"\r\n", b"\n"))}


def _content(path: Path) -> bytes | None:
    return read_bytes(path) if path.is_file() else None
