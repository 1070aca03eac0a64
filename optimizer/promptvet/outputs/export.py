"""Writes a run's winning prompt to a folder, or to a commit on a new git branch, for `promptvet export`.

An export is one file for each part of the prompt, and a manifest, `promptvet.json`. The manifest records the verdict
and each file's hash, so that `export --check` can detect later edits. Shortened, it looks like this:

    {"format": 1, "run": "20261229-010714-fb8f", "verdict": "confirmed", "gain": {"mean": 1.0, ...},
     "parts": {"main": "prompt.md"}, "files": {"prompt.md": "5babb4e1..."}}

The winner is the candidate that was tested against the baseline, the user's original prompt. A veto is a metric that no
answer may fail, and a breach records a veto that the winner failed.

Two smaller subjects follow the export itself: choosing the keys that `--update-experiment` sets, and git.
`yaml_edits.py` makes the changes to YAML text.
"""

import hashlib
import os
import textwrap
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, NamedTuple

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
from promptvet.config.loading import MANIFEST, Source, read_source
from promptvet.config.prompts import Content, parse_prompt, prompt_file_text, same_params, text_of
from promptvet.config.settings import Settings
from promptvet.errors import ExportRefused, InputError, suggest
from promptvet.models.credentials import check_no_credential
from promptvet.models.secrets import Secrets
from promptvet.notices import Notice
from promptvet.outputs.wording import is_worded_neutrally
from promptvet.outputs.yaml_edits import comments_in, with_keys, with_messages
from promptvet.results import ClaimName, ExportResult, Gain, OptimizeResult, Side, Verdict, VetResult
from promptvet.runs.journal.records import Endpoint, Findings, Run
from promptvet.verdict.decision import Breach
from promptvet_metrics.records import as_text, digest, one_line


class Manifest(BaseModel, frozen=True):
    """The content of `promptvet.json`. `parts` maps prompt parts to file names, and `files` maps those to SHA-256s."""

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


def export_winner(
    run: Run,
    folder: Path,
    *,
    unconfirmed: bool,
    accepted: Collection[str],
    force: bool,
    branch_name: str | None,
    update_experiment: bool,
) -> ExportResult:
    """Writes a run's winner into `folder` or, with a `branch_name`, into one commit on that new branch.

    `accepted` names the vetoes that the user has chosen to overlook. Raises ExportRefused, and writes nothing, if the
    verdict does not allow an export or if, without `force`, someone's work would be overwritten. Raises
    InputError if the winner holds a credential.
    """
    result, findings = run.result, run.findings
    assert isinstance(result, OptimizeResult) and findings
    winner = result.winner
    if not winner:
        raise ExportRefused(Notice("export.no_winner", run=run.id, verdict=Notice(f"outcome.{result.verdict}")))
    if unknown := sorted(set(accepted) - set(winner.train.vetoes)):
        advice = suggest(unknown[0], winner.train.vetoes, "vetoes")
        raise InputError(f'--accept-veto: there is no veto "{unknown[0]}". {advice}')
    verdict = allowed_verdict(run.id, findings, unconfirmed, accepted)

    branch = None if branch_name is None else Branch(folder, branch_name)
    existing = {
        name: branch.read(name) if branch else _read_if_present(folder / name)
        for name in [*run.files.values(), MANIFEST]
    }
    old_prompts = {run.files[part]: prompt for part, prompt in result.baseline.prompts.items()}
    new_prompts = {run.files[part]: prompt for part, prompt in winner.prompts.items()}
    texts = {
        name: _file_text(run, part, winner.prompts[part], folder / name, existing[name])
        for part, name in run.files.items()
        if part in winner.prompts
    }
    _check_no_credentials(run, winner, new_prompts, texts)
    if not force:
        _check_no_work_is_overwritten(folder, existing, baseline=old_prompts, winner=new_prompts)
    experiment = Path(run.experiment)
    edit = _edit_experiment(run, winner, folder, branch) if update_experiment else _preview_edit(experiment, winner)

    manifest = Manifest(
        format=1,
        run=run.id,
        verdict=verdict,
        claim=result.claim,
        accepted_vetoes=sorted({breach.veto for breach in findings.decision.breaches}),
        gain=result.gain,
        model=winner.model,
        endpoint=findings.endpoint,
        params=winner.params,
        parts=run.files,
        files={name: _sha256(text.encode()) for name, text in texts.items()},
    )
    texts[MANIFEST] = to_json(manifest.model_dump())

    commit = None
    if branch:
        if edit.text:
            texts[_path_from(folder, experiment)] = edit.text
        commit = branch.commit(texts, _commit_message(run.name, result, manifest))
    else:
        files = {folder / name: text for name, text in texts.items()}
        if edit.text:
            files[experiment] = edit.text
        write_files(files)
    return ExportResult(
        run=run.id,
        verdict=verdict,
        to=str(folder),
        files=manifest.files,
        changed=[],
        branch=branch_name,
        commit=commit,
        experiment=run.experiment,
        experiment_keys=edit.keys,
        experiment_updated=bool(edit.text),
    )


def allowed_verdict(run: str, findings: Findings, unconfirmed: bool, accepted: Collection[str]) -> Verdict:
    """Returns the verdict to record in the manifest, which is the run's verdict with the `accepted` vetoes ignored.

    Raises ExportRefused if the winner breaks a veto that was not accepted, breaks one more often than the baseline
    does, or has regressed. Unless `unconfirmed` is true, it also raises for any verdict but "confirmed".
    """
    for breach in findings.decision.breaches:
        check_breach(run, breach, accepted)
    verdict = findings.decision.without_vetoes
    if verdict == "regressed":
        raise ExportRefused(Notice("export.regressed", run=run))
    if verdict != "confirmed" and not unconfirmed:
        raise ExportRefused(Notice("export.unproven", run=run, verdict=Notice(f"outcome.{verdict}")))
    return verdict


def check_breach(run: str, breach: Breach, accepted: Collection[str]) -> None:
    """Raises ExportRefused unless a broken veto is `accepted`, and the baseline breaks it as often."""
    if not breach.is_acceptable:
        raise ExportRefused(
            Notice("export.veto_worse", run=run, breach=breach.description, baseline=breach.baseline_violations)
        )
    if breach.veto not in accepted:
        raise ExportRefused(Notice("export.veto_acceptable", run=run, breach=breach.description, veto=breach.veto))


def check_export(folder: Path) -> ExportResult:
    """Compares an export's files with their recorded hashes. Raises InputError if the folder has no manifest."""
    manifest = _parse_manifest(read_text(folder / MANIFEST), folder)
    changed = [
        name
        for name, sha256 in manifest.files.items()
        if sha256 not in _possible_hashes(_read_if_present(folder / name) or b"")
    ]
    return ExportResult(
        run=manifest.run, verdict=manifest.verdict, to=str(folder), files=manifest.files, changed=changed
    )


def differences_from_export(source: Source, last_export: str | None) -> list[Notice]:
    """Returns a list with one warning if the export's model or parameters differ from the experiment's, or else [].

    `eval` uses this to say that it is not testing what was shipped. The manifest is looked for in `export.to`, beside
    the prompt files, and in the folder of the `last_export`. A manifest for other prompt files is ignored.
    """
    settings = source.settings
    parts = {part: Path(file).name for part, file in settings.prompt.items()}
    folders = [source.folder / settings.export.to] if settings.export.to else []
    folders += [(source.folder / file).parent for file in settings.prompt.values()]
    if last_export:
        folders.append(Path(last_export))

    for folder in folders:
        with suppress(InputError):
            file = folder / MANIFEST
            manifest = _parse_manifest(read_text(file), folder)
            if manifest.parts != parts:
                continue
            model = settings.model_name(settings.model)
            shipped = manifest.endpoint
            if shipped and shipped.name != model:
                return [Notice("export.other_model", file=str(file), shipped=shipped.name, own=model or "none")]
            if not same_params(manifest.params, settings.params):
                return [Notice("export.other_params", file=str(file), shipped=as_text(manifest.params))]
    return []


def _check_no_work_is_overwritten(
    folder: Path, existing: Mapping[str, bytes | None], baseline: Mapping[str, Content], winner: Mapping[str, Content]
) -> None:
    """Raises ExportRefused unless every file to be overwritten is the baseline, the winner or an unedited export.

    It also raises if the folder's manifest lists files that this export lacks. All three mappings are keyed by file
    name.
    """
    exported = {}
    if manifest := existing[MANIFEST]:
        exported = _parse_manifest(decode(manifest, folder / MANIFEST), folder).files
    if others := sorted(exported.keys() - winner.keys()):
        raise ExportRefused(
            f"{folder / MANIFEST}: describes another export, of {others[0]}. Give each its own folder, or `--force`."
        )
    for name, prompt in winner.items():
        path = folder / name
        content = existing[name]
        if content is None or exported.get(name) in _possible_hashes(content):
            continue
        if not _contains_prompt(content, path, prompt) and not _contains_prompt(content, path, baseline.get(name)):
            raise ExportRefused(
                f"{path}: is neither this run's baseline nor an earlier export. `--force` overwrites it."
            )


def _check_no_credentials(run: Run, winner: Side, prompts: Mapping[str, Content], texts: Mapping[str, str]) -> None:
    """Raises InputError if a key or a password would be exported. `prompts` and `texts` are by file name."""
    settings = _current_settings(run)
    secrets = Secrets(settings.key_variables if settings else ())
    for name, text in texts.items():
        # A chat prompt is read as the model gets it, without its file's escapes. Its comments ship too.
        comments = [] if isinstance(prompts[name], str) or name.lower().endswith(".json") else comments_in(text)
        check_no_credential(name, "\n".join([text_of(prompts[name]), *comments]), secrets, source=text)
    endpoint = run.findings and run.findings.endpoint
    check_no_credential(MANIFEST, as_text([winner.params, endpoint and endpoint.model_dump()]), secrets)


def _current_settings(run: Run) -> Settings | None:
    """Returns the settings in the run's experiment file, or None if that can no longer be read."""
    try:
        return read_source(Path(run.experiment), {}).settings
    except InputError:
        return None


def _file_text(run: Run, part: str, prompt: Content, path: Path, existing: bytes | None) -> str:
    """Returns the text to write for a part.

    The journal has a chat prompt's messages, and not its comments or layout. So a file that has exactly these messages
    is copied. If there is none, or it would drop all comments, the messages are written into the file that has those.
    """
    if isinstance(prompt, str):
        return prompt
    own_files, challenger_files = _prompt_files(run, part)
    replaced = [content for content in (existing, *map(_read_if_present, own_files)) if content]
    challengers = [content for content in map(_read_if_present, challenger_files) if content]
    exact = [decode(content, path) for content in challengers + replaced if _contains_prompt(content, path, prompt)]
    if path.suffix.lower() != ".json":
        if commented := list(filter(comments_in, exact)):
            return commented[0]
        for content in replaced:
            with suppress(InputError):
                text = decode(content, path)
                if parse_prompt(text, path) and comments_in(text):
                    return with_messages(text, path, prompt)
    return exact[0] if exact else prompt_file_text(prompt, path.name)


def _prompt_files(run: Run, part: str) -> tuple[list[Path], list[Path]]:
    """Returns the experiment's own file for a part, if it is still there, and the files of the run's challengers."""
    experiment = Path(run.experiment)
    given = [value.removeprefix(f"{part}=") for option, value in pairwise(run.options) if option == "--prompt"]
    # These paths start at the folder that the command ran in, which is not recorded.
    challengers = [folder / name for name in given for folder in (Path(), *experiment.parents)]
    settings = _current_settings(run)
    if not settings:
        return [], challengers
    own = [experiment.parent / file for name, file in settings.prompt.items() if name == part]
    variants = [experiment.parent / file for files in settings.search.prompts for file in files.values()]
    return own, challengers + variants


def _contains_prompt(content: bytes, path: Path, prompt: Content | None) -> bool:
    """Returns whether a file's content parses to exactly this prompt."""
    try:
        return parse_prompt(decode(content, path), path) == prompt
    except InputError:
        return False


def _parse_manifest(text: str, folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        return Manifest.model_validate(parse_json(text, path))
    except ValidationError:
        raise InputError(f"{path}: is not a manifest that this promptvet can read. Upgrade, or remove it.") from None


def _path_from(folder: Path, file: Path) -> str:
    return os.path.relpath(file, folder.resolve())


def _read_if_present(path: Path) -> bytes | None:
    return read_bytes(path) if path.is_file() else None


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _possible_hashes(content: bytes) -> set[str]:
    """Returns a file's hash as it is and with Unix line ends, since git may have checked it out with Windows ones."""
    return {_sha256(content), _sha256(content.replace(b"\r\n", b"\n"))}


# Editing the experiment file


class _ExperimentEdit(NamedTuple):
    """The `keys` in which the experiment file differs from the winner, and its new `text`, if it is to change."""

    keys: list[str]
    text: str | None = None


def _edit_experiment(run: Run, winner: Side, folder: Path, branch: "Branch | None") -> _ExperimentEdit:
    """Returns the experiment with the winner's model and parameters. For a branch, it starts from HEAD's file."""
    path = Path(run.experiment)
    content = None
    if not branch:
        content = read_bytes(path)
    elif path.is_relative_to(branch.root):
        content = branch.read(_path_from(folder, path))
    if content is None:
        raise ExportRefused(
            f"{path}: is not committed in that repository. Commit it, or leave out --update-experiment."
        )
    keys = _keys_to_change(decode(content, path), path, winner)
    if not keys:
        return _ExperimentEdit([])
    # The fingerprint has a hash of the list of judges, which is empty if no metric uses a judge.
    is_judged = run.fingerprint["judge"] != digest([])
    # Not through `decode`, so that the file keeps its line ends and its byte order mark.
    return _ExperimentEdit(list(keys), with_keys(content.decode(), path, keys, is_judged))


def _preview_edit(experiment: Path, winner: Side) -> _ExperimentEdit:
    """Returns the keys that `--update-experiment` would change, with no new text. An unreadable file has no keys."""
    try:
        return _ExperimentEdit(list(_keys_to_change(read_text(experiment), experiment, winner)))
    except InputError:
        return _ExperimentEdit([])


def _keys_to_change(text: str, path: Path, winner: Side) -> dict[str, Any]:
    """Returns the top-level keys in which the experiment differs from the winner, with the winner's values."""
    written = parse_yaml(text, path).value
    if not isinstance(written, dict):
        raise InputError(f"{path}: is no longer an experiment. Restore it.")
    model = written.get("model")
    keys: dict[str, Any] = {}
    if winner.model != (model and str(model)):
        keys["model"] = winner.model
    if not same_params(winner.params, as_json(written.get("params") or {})):
        keys["params"] = winner.params
    return keys


# Committing to a git branch

BRANCH_OPTION = "--git-branch"
GIT_FILE_MODE = "100644"  # A regular file that is not executable.
COMMIT_MESSAGE_WIDTH = 72


class Branch:
    """A new git branch with one commit on top of HEAD. Making it touches neither the working tree nor the index.

    Files are named by their path relative to `folder`, which need not exist. `root` is the repository's top folder.
    Raises InputError if there is no repository or the name is invalid, and ExportRefused if the branch exists.
    """

    def __init__(self, folder: Path, name: str) -> None:
        target = folder.resolve()
        nearest_existing = next(path for path in (target, *target.parents) if path.is_dir())
        root = Git(nearest_existing, BRANCH_OPTION).text(
            "rev-parse", "--show-toplevel", why=f"{folder} is in no git repository. Give `--to` one"
        )
        self.root = Path(root).resolve()
        self._name = name
        self._prefix = target.relative_to(self.root)
        self._git = git = Git(self.root, BRANCH_OPTION)
        self._parent = git.text("rev-parse", "--verify", "HEAD", why="the repository has no commit. Make one first")
        git.text("check-ref-format", "--branch", name, why=f'"{name}" is no branch name. Give another')
        if git.text("branch", "--list", name):
            raise ExportRefused(f'The branch "{name}" exists already. Give a new name.')

    def read(self, name: str) -> bytes | None:
        """Returns a file's content in HEAD, or None if HEAD has no such file."""
        _, blob = self._mode_and_blob(name)
        return self._git.run("cat-file", "blob", blob) if blob else None

    def commit(self, files: Mapping[str, str], message: str) -> str:
        """Creates the branch, whose commit is HEAD with `files` (text by name) added or replaced. Returns its hash."""
        git = self._git
        # The tree is built in a temporary index, so that whatever the user has staged is left alone.
        with TemporaryDirectory() as scratch:
            scratch_index = {"GIT_INDEX_FILE": str(Path(scratch) / "index")}
            git.run("read-tree", self._parent, env=scratch_index)
            for name, text in files.items():
                blob = git.text("hash-object", "-w", "--no-filters", "--stdin", text=text)
                mode, _ = self._mode_and_blob(name)
                git.run("update-index", "--add", "--cacheinfo", mode, blob, self._path(name), env=scratch_index)
            tree = git.text("write-tree", env=scratch_index)
        commit = git.text("commit-tree", tree, "-p", self._parent, text=message)
        # The empty old value has git refuse a branch that was made in the meantime.
        git.run("update-ref", f"refs/heads/{self._name}", commit, "")
        return commit

    def _path(self, name: str) -> str:
        return Path(os.path.normpath(self._prefix / name)).as_posix()

    def _mode_and_blob(self, name: str) -> tuple[str, str | None]:
        """Returns a file's mode and hash in HEAD. A new file has the usual mode, and no hash."""
        entry = self._git.text("--literal-pathspecs", "ls-tree", self._parent, "--", self._path(name))
        if not entry:
            return GIT_FILE_MODE, None
        mode, _, blob = entry.split()[:3]
        if not mode.startswith("100"):  # Regular files are 100644 or 100755.
            raise ExportRefused(f"{self._path(name)}: is a link or a folder in git. Export to where the file is.")
        return mode, blob


def _commit_message(name: str, result: OptimizeResult, manifest: Manifest) -> str:
    """Returns a message with the verdict in its subject, and the held-out evidence in its body."""
    assert result.winner and result.winner.holdout and result.baseline.holdout and result.gain
    old, new = result.baseline.holdout, result.winner.holdout
    gain = result.gain

    verb = "Vet" if isinstance(result, VetResult) else "Optimise"
    if manifest.verdict != "confirmed" or manifest.claim == "better":
        finding = f"{gain.mean:+.3f} held out"
    elif result.saving:
        finding = f"{result.saving.percent:.3g}% cheaper and no worse"
    else:
        finding = "no worse"
    up, down = ("up", "down") if is_worded_neutrally(result) else ("better", "worse")
    lines = [
        f"{verb} {one_line(name)}: {manifest.verdict}, {finding}",
        "",
        *(textwrap.fill(reason, COMMIT_MESSAGE_WIDTH) for reason in result.reasons),
        "",
        f"Gain: {gain.mean:+.3f} ({gain.low:+.3f} to {gain.high:+.3f} at alpha {gain.alpha:g})",
        f"Held-out cases: {new.cases}; {gain.better} {up}, {gain.worse} {down}",
    ]

    means = {"score": (old.score, new.score)}
    means |= {metric: (old.metrics[metric], mean) for metric, mean in new.metrics.items()}
    for label, (before, after) in means.items():
        if before is not None and after is not None:
            lines.append(f"  {label}: {before:.3f} -> {after:.3f}")
    lines += [f"  veto {veto}: {old.vetoes[veto]} -> {count} violations" for veto, count in new.vetoes.items()]
    lines += [f"Accepted veto: {veto}" for veto in manifest.accepted_vetoes]
    lines += [f"Model: {manifest.model} {as_text(manifest.params)}", f"Run: {result.run}"]
    return "\n".join(lines) + "\n"
