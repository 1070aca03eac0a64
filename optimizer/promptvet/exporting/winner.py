"""Writes the winner's prompt files and `promptvet.json`, and checks that they still match."""

import hashlib
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from promptvet.errors import ExportRefused, InputError, suggest
from promptvet.experiment.loading import MANIFEST
from promptvet.exporting.commit_message import commit_message
from promptvet.exporting.experiment_file import keys_to_change, with_keys
from promptvet.exporting.git import Branch
from promptvet.exporting.manifest import Manifest, parse_manifest
from promptvet.files.text import decode, read_bytes, read_text, to_json, write_files
from promptvet.hashing import digest
from promptvet.journal.records import Run, VerdictRecord
from promptvet.prompts.content import Content
from promptvet.prompts.forms import parse_prompt, write_prompt
from promptvet.results import ExportResult, OptimizeResult, Side, Verdict
from promptvet.results.reasons import Reason, reason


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


def _refused(key: str, **figures: Reason | float | str) -> ExportRefused:
    return ExportRefused(reason(f"export.{key}", **figures).say())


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
