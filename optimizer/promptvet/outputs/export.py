"""Exports the winner: its prompt files and `promptvet.json`, in a folder or as a commit on a new branch."""

import hashlib
import json
import os
import textwrap
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, NamedTuple

import yaml
from pydantic import BaseModel, ValidationError

from promptvet.config.files import (
    Git,
    as_json,
    decode,
    parse_json,
    parse_yaml,
    read_bytes,
    read_text,
    to_json,
    write_files,
)
from promptvet.config.loading import MANIFEST, Source
from promptvet.config.prompts import Content, parse_prompt, prompt_file_text
from promptvet.errors import ExportRefused, InputError, suggest
from promptvet.hashing import digest
from promptvet.notices import Notice
from promptvet.results import (
    ClaimName,
    ExportResult,
    Gain,
    OptimizeResult,
    Side,
    Verdict,
    VetResult,
)
from promptvet.runs.journal.records import Endpoint, Findings, Run
from promptvet_metrics.values import as_text, one_line


class Manifest(BaseModel, frozen=True):
    """`parts` maps each prompt part to its file, and `files` each file to its SHA-256."""

    format: Literal[1]
    run: str
    verdict: Verdict
    claim: ClaimName = "better"
    accepted_vetoes: list[str]
    gain: Gain | None
    model: str | None
    endpoint: Endpoint | None
    params: dict[str, Any]
    parts: dict[str, str]
    files: dict[str, str]


def commit_message(name: str, result: OptimizeResult, manifest: Manifest) -> str:
    old, new, gain = result.baseline.holdout, result.winner and result.winner.holdout, result.gain
    assert old and new and gain
    figures = {"score": (old.score, new.score)} | {each: (old.metrics[each], new.metrics[each]) for each in new.metrics}
    up, down = ("up", "down") if result.claim == "no_worse" else ("better", "worse")
    verb = "Vet" if isinstance(result, VetResult) else "Optimise"
    lines = [
        f"{verb} {one_line(name)}: {manifest.verdict}, {_finding(result, gain, manifest.verdict == 'confirmed')}",
        "",
        *(textwrap.fill(each, 72) for each in result.reasons),
        "",
        f"Gain: {gain.mean:+.3f} ({gain.low:+.3f} to {gain.high:+.3f} at alpha {gain.alpha:g})",
        f"Held-out cases: {new.cases}; {gain.better} {up}, {gain.worse} {down}",
        *(f"  {k}: {a:.3f} -> {b:.3f}" for k, (a, b) in figures.items() if a is not None and b is not None),
        *(f"  veto {each}: {old.vetoes[each]} -> {new.vetoes[each]} violations" for each in new.vetoes),
        *(f"Accepted veto: {each}" for each in manifest.accepted_vetoes),
        f"Model: {manifest.model} {as_text(manifest.params)}",
        f"Run: {result.run}",
    ]
    return "\n".join(lines) + "\n"


def _finding(result: OptimizeResult, gain: Gain, is_confirmed: bool) -> str:
    if not is_confirmed or result.claim == "better":
        return f"{gain.mean:+.3f} held out"
    return f"{result.saving.percent:.3g}% cheaper and no worse" if result.saving else "no worse"


OPTION = "--git-branch"
PLAIN_FILE = "100644"


class Branch:
    def __init__(self, folder: Path, name: str) -> None:
        """Raises unless `folder`, which need not exist, is in a repository that can take this new branch."""
        self._name, target = name, folder.resolve()
        nearest = Git(next(each for each in (target, *target.parents) if each.is_dir()), OPTION)
        why = f"{folder} is in no git repository. Give `--to` one"
        self.top = Path(nearest.text("rev-parse", "--show-toplevel", why=why)).resolve()
        self._git = Git(self.top, OPTION).text
        self._prefix = target.relative_to(self.top)
        self._parent = self._git("rev-parse", "--verify", "HEAD", why="the repository has no commit. Make one first")
        self._git("check-ref-format", "--branch", name, why=f'"{name}" is no branch name. Give another')
        if self._git("branch", "--list", name):
            raise ExportRefused(f'The branch "{name}" exists already. Give a new name.')

    def read(self, name: str) -> bytes | None:
        """A file as the last commit has it."""
        return Git(self.top, OPTION).run("cat-file", "blob", entry[2]) if (entry := self._entry(name)) else None

    def commit(self, files: Mapping[str, str], message: str) -> str:
        with TemporaryDirectory() as scratch:
            index = {"GIT_INDEX_FILE": str(Path(scratch) / "index")}
            self._git("read-tree", self._parent, env=index)
            for name, text in files.items():
                blob = self._git("hash-object", "-w", "--no-filters", "--stdin", text=text)
                mode = entry[0] if (entry := self._entry(name)) else PLAIN_FILE
                self._git("update-index", "--add", "--cacheinfo", mode, blob, self._path(name), env=index)
            tree = self._git("write-tree", env=index)
        commit = self._git("commit-tree", tree, "-p", self._parent, text=message)
        self._git("update-ref", f"refs/heads/{self._name}", commit, "")
        return commit

    def _path(self, name: str) -> str:
        return Path(os.path.normpath(self._prefix / name)).as_posix()

    def _entry(self, name: str) -> list[str]:
        """Its mode, kind and hash."""
        entry = self._git("--literal-pathspecs", "ls-tree", self._parent, "--", self._path(name)).split()[:3]
        if entry and not entry[0].startswith("100"):
            raise ExportRefused(f"{self._path(name)}: is a link or a folder in git. Export to where the file is.")
        return entry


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
        return prompt_file_text(content, path.name)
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
    text, is_judged = content.decode(), run.fingerprint["judge"] != digest([])
    return ExperimentChange(list(keys), {name: with_keys(text, path, keys, is_judged)} if keys else {})


def check_export(folder: Path) -> ExportResult:
    manifest = parse_manifest(read_text(folder / MANIFEST), folder)
    changed = [name for name, sha in manifest.files.items() if sha not in _hashes(_content(folder / name) or b"")]
    return ExportResult(
        run=manifest.run, verdict=manifest.verdict, to=str(folder), files=manifest.files, changed=changed
    )


def allowed_verdict(run: str, findings: Findings, unconfirmed: bool, accepted: Collection[str]) -> Verdict:
    """The verdict that the export records. Raises ExportRefused if it allows none."""
    for breach in findings.decision.breaches:
        if not breach.is_acceptable:
            raise _refused("veto_worse", run=run, breach=breach.description, baseline=breach.baseline_violations)
        if breach.veto not in accepted:
            raise _refused("veto_acceptable", run=run, breach=breach.description, veto=breach.veto)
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
