"""Delivers a run's winner, for `promptvet export`: to where its parts came from, to a folder, or to a new git branch.

This file decides whether a winner may be exported, and which export a check is about. `export_patch.py` works out the
changes, `export_manifest.py` records and checks them, `export_branch.py` commits them, and `yaml_edits.py` keeps the
comments in YAML.
"""

import glob
import re
from collections.abc import Collection
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from promptvet.cases.lock import lock_path
from promptvet.config.files import as_json, decode, parse_yaml, read_bytes, read_if_present, read_text
from promptvet.config.literals import literals_in, source_code, with_literal, without_literals
from promptvet.config.loading import MANIFEST, Source, read_source
from promptvet.config.parts import Parts, Place, holds
from promptvet.config.prompts import Content, parse_prompt, prompt_file_text, same_params, text_of
from promptvet.config.settings import Settings
from promptvet.errors import ExportRefused, InputError, suggest
from promptvet.models.credentials import check_no_credential
from promptvet.models.secrets import Secrets
from promptvet.notices import Notice, Warn
from promptvet.outputs.export_branch import Branch, commit_message
from promptvet.outputs.export_manifest import (
    LoggedExport,
    Manifest,
    check_exports,
    exports_in,
    log_export,
    logged_exports,
    manifest_text,
    name_in,
    place_at,
    possible_hashes,
    read_exports,
)
from promptvet.outputs.export_patch import Patch, places_from, places_in
from promptvet.outputs.wording import listed
from promptvet.outputs.yaml_edits import comments_in, with_keys, with_messages
from promptvet.results import ExportResult, OptimizeResult, Side, Verdict
from promptvet.runs.journal.records import Findings, Run
from promptvet.verdict.decision import Breach
from promptvet_metrics.records import as_text, digest
from promptvet_metrics.rubrics import RUBRICS


def export_winner(
    run: Run,
    to: Path | None,
    *,
    own_runs: Collection[str],
    unconfirmed: bool,
    accepted: Collection[str],
    force: bool,
    branch_name: str | None,
    update_experiment: bool,
    warn: Warn,
) -> ExportResult:
    """Writes a run's winner into the folder `to`, or else in place. With a `branch_name`, it commits that instead.

    `own_runs` are the ids of all the experiment's runs. `accepted` names the vetoes that the user has chosen to
    overlook. Raises ExportRefused, and writes nothing, if the verdict does not allow an export or if, without `force`,
    someone's work would be overwritten. Raises InputError if the winner holds a credential.
    """
    result, findings = run.result, run.findings
    assert isinstance(result, OptimizeResult) and findings
    winner = result.winner
    if not winner:
        raise ExportRefused(Notice("export.no_winner", run=run.id, verdict=Notice(f"outcome.{result.verdict}")))
    if unknown := sorted(set(accepted) - set(winner.train.vetoes)):
        advice = suggest(unknown[0], winner.train.vetoes, "vetoes")
        raise InputError(Notice("option.unknown_veto", name=unknown[0], advice=advice))
    verdict = allowed_verdict(run.id, findings, unconfirmed, accepted)

    experiment = Path(run.experiment)
    folder = to or experiment.parent
    branch = None if branch_name is None else Branch(folder, branch_name)
    exports = exports_in(branch.find(folder / MANIFEST), folder) if branch else read_exports(folder)
    source, target = _source_and_target(run, to, exports)
    earlier = [(folder, manifest) for manifest in exports]
    earlier += [(experiment.parent / logged.to, logged.manifest) for logged in logged_exports(own_runs)]
    others = _other_exports(exports, target, own_runs if to is None else ())
    if to and others and len(others) == len(exports):
        if not force:
            other = min(set(others[0].parts.values()) - set(target.written.values()))
            raise ExportRefused(Notice("export_error.other_export", path=folder / MANIFEST, other=other))
        exports = others = []

    patch = Patch(source, target, branch, in_place=to is None, force=force, earlier=earlier, tested=run.fingerprint)
    if run.tunes_rubric:
        _write_out_ready_made_rubric(patch, text_of(result.baseline.prompts["rubric"]))
    patch.add_winner(
        result.baseline.prompts,
        winner.prompts,
        lambda part, path, old: _chat_text(run, part, winner.prompts[part], path, old),
    )
    _check_no_credentials(run, winner, patch)
    keys = _edit_experiment(run, winner, patch) if update_experiment else _preview_edit(experiment, winner)
    if branch and to is None and not patch.changes:
        raise ExportRefused(Notice("export.nothing_to_commit", run=run.id))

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
        parts=dict(target.written),
        files=patch.files,
        strings=patch.strings,
        sources=patch.sources,
        folders=patch.folders,
    )
    # An in-place commit is only the patch, unless that would leave a committed manifest stale.
    # A rubric has no manifest, from which an agent might take the judge for its own model.
    if (to or exports or not branch) and not run.tunes_rubric:
        # The first export stays first, since an agent may be reading its model from there.
        position = next((index for index, other in enumerate(exports) if other not in others), len(others))
        patch.write(folder / MANIFEST, manifest_text([*others[:position], manifest, *others[position:]]).encode())
    if branch and not patch.changes:
        raise ExportRefused(Notice("export.nothing_to_commit", run=run.id))

    commit = None
    if branch:
        commit = branch.commit(patch.changes, patch.modes, commit_message(run.name, result, manifest))
    else:
        patch.apply()
    logged_folder = name_in(experiment.parent, Place(folder.resolve()))
    log_export(LoggedExport(to=logged_folder, is_on_branch=bool(branch), manifest=manifest))
    _warn_of_what_is_not_exported(run, result, patch, warn)
    return ExportResult(
        run=run.id,
        verdict=verdict,
        to=str(folder),
        files=manifest.files | manifest.strings,
        changed=[],
        branch=branch_name,
        commit=commit,
        experiment=run.experiment,
        experiment_keys=keys,
        experiment_updated=update_experiment and bool(keys),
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


def check_latest_export(
    run: Run, own_runs: Collection[str], all_runs: Collection[str], last_folder: str | None
) -> ExportResult:
    """Checks the latest export of a run's experiment, and then the one in its `export.to`, if that is another.

    `last_folder` is where the journal says that the latest went, for one that is not in the log.
    """
    home = Path(run.experiment).parent
    logged = logged_exports(own_runs)
    latest = logged[-1] if logged else None
    folder = place_at(home, latest.to).file if latest else Path(last_folder or run.export_to or home)

    recorded = read_exports(folder)
    parts = latest.manifest.parts if latest else run.places and places_from(folder, Parts(run.places, home))
    exports = [manifest for manifest in recorded if manifest.parts == parts or manifest.run in own_runs]
    if latest:
        # A later export from another clone arrives in the manifest. Ids start with the time.
        is_superseded = any(other.run > latest.manifest.run and other.run not in all_runs for other in exports)
        if (latest.is_on_branch and not is_superseded) or (recorded and not exports):
            exports = [latest.manifest]
    result = check_exports(folder, exports or recorded)

    default = Path(run.export_to) if run.export_to else folder
    if not result.changed and default != folder and (in_default := read_exports(default)):
        also = check_exports(default, in_default)
        return also if also.changed else result
    return result


def differences_from_export(source: Source, last_export: str | None) -> list[Notice]:
    """Returns a list with one warning if the export's model or parameters differ from the experiment's, or else [].

    `eval` uses this to say that it is not testing what was shipped. The manifest is looked for in `export.to`, beside
    the prompt files, in the folder of the `last_export`, and beside the experiment. One of other parts is ignored.
    """
    settings, parts = source.settings, source.parts
    folders = [source.folder / settings.export.to] if settings.export.to else []
    folders += [parts.place(part).file.parent for part in settings.prompt]
    if last_export:
        folders.append(Path(last_export))

    for folder in [*folders, source.folder]:
        with suppress(InputError):
            exports = read_exports(folder)
            layouts = [places_from(folder, parts), places_in(folder, parts, exports)]
            manifest = next((manifest for manifest in exports if manifest.parts in layouts), None)
            if not manifest:
                continue
            file = folder / MANIFEST
            model = settings.model_name(settings.model)
            shipped = manifest.endpoint
            if shipped and shipped.name != model:
                return [Notice("export.other_model", file=str(file), shipped=shipped.name, own=model or "none")]
            if not same_params(manifest.params, settings.params):
                return [Notice("export.other_params", file=str(file), shipped=as_text(manifest.params))]
    return []


def _source_and_target(run: Run, to: Path | None, exports: list[Manifest]) -> tuple[Parts, Parts]:
    """Returns where a run read its parts, and where they go. `exports` are those that the folder has already."""
    home = Path(run.experiment).parent
    places = run.places
    if not places:
        # A run of an earlier release knows only the names of its files.
        if to:
            return Parts(run.files, home), Parts(run.files, to.resolve())
        settings = _current_settings(run)
        places = settings.prompt if settings else {}
        if {part: Path(file).name for part, file in places.items()} != run.files:
            raise InputError(Notice("export_error.needs_folder", experiment=run.experiment))
    if run.tunes_rubric:
        places = {part: re.sub(r"(::.*)\.rubric$", r"\1.value", place) for part, place in places.items()}
    source = Parts(places, home)
    if to:
        return source, Parts(places_in(to, source, exports), to.resolve())
    return source, Parts(places_from(home, source), home.resolve())


def _write_out_ready_made_rubric(patch: Patch, text: str) -> None:
    """Replaces a metric's `rubric: NAME` with a `value` that holds the same `text`, for a tuned rubric to overwrite."""
    place = patch.target.place("rubric")
    content = patch.read(place.file)
    strings = literals_in(content, place.file) if content and place.key else {}
    name = strings.get(place.key.removesuffix("value") + "rubric")
    if content and name and place.key not in strings and text in RUBRICS.get(name.text, ()):
        code, encoding = source_code(content, place.file)
        before, _, after = code[: name.start].rpartition("rubric")
        renamed = f"{before}value{after}{code[name.start :]}".encode(encoding)
        patch.write(place.file, with_literal(renamed, place.file, place.key, text))


def _other_exports(exports: list[Manifest], target: Parts, own_runs: Collection[str]) -> list[Manifest]:
    """Returns the exports that a new one does not replace: those of other runs than `own_runs`, with other parts."""
    places = set(target.written.values())
    return [other for other in exports if other.run not in own_runs and not set(other.parts.values()) <= places]


def _warn_of_what_is_not_exported(run: Run, result: OptimizeResult, patch: Patch, warn: Warn) -> None:
    """Warns wherever the export leaves the user with something other than what was tested."""
    if result.code_diff:
        warn(Notice("export.only_parts"))
    if patch.untested:
        warn(Notice("export.untested_files", files=listed(patch.untested)))
    if patch.not_copied:
        warn(Notice("export.not_copied", files=listed(patch.not_copied)))
    stale = []
    for name, recorded in patch.sources.items():
        place = place_at(patch.target.folder, name)
        if recorded not in possible_hashes(read_if_present(place.file), place):
            stale.append(str(place))
    if stale:
        warn(Notice("export.source_not_written", strings=listed(stale)))
    if patch.branch and (files := [*patch.left_out, *_uncommitted_code(run, patch.source, patch.branch)]):
        warn(Notice("export.uncommitted", files=listed([name_in(patch.branch.root, Place(file)) for file in files])))


def _uncommitted_code(run: Run, source: Parts, branch: Branch) -> list[Path]:
    """Returns the tracked files of the agent's repository that differ from HEAD in more than parts and cases."""
    experiment = Path(run.experiment)
    settings = _current_settings(run)
    if not settings or not settings.agent.is_code or not experiment.is_relative_to(branch.root):
        return []
    names = [MANIFEST, *settings.cases.patterns]
    for pattern in settings.cases.patterns:
        names += glob.glob(pattern, root_dir=experiment.parent, recursive=True)  # noqa: PTH207 (may be absolute)
    places = [source.place(part) for part in source.written]
    expected = [lock_path(experiment), *(experiment.parent / name for name in names)]
    expected = [path.resolve() for path in [*expected, *(place.file for place in places if not place.key)]]

    def differs(file: Path) -> bool:
        if keys := [place.key for place in places if place.key and place.file.resolve() == file]:
            with suppress(InputError):
                committed = branch.read(file).replace(b"\r\n", b"\n")
                present = read_bytes(file).replace(b"\r\n", b"\n")
                return without_literals(committed, file, keys) != without_literals(present, file, keys)
        return not any(file.is_relative_to(path) for path in expected)

    return [file for file in branch.uncommitted() if differs(file)]


def _check_no_credentials(run: Run, winner: Side, patch: Patch) -> None:
    """Raises InputError if a key or a password would be exported. The rest of a source file is not looked at."""
    settings = _current_settings(run)
    secrets = Secrets(settings.key_variables if settings else ())
    for part, prompt in winner.prompts.items():
        place = patch.target.place(part)
        name = name_in(patch.target.folder, place)
        text = prompt if isinstance(prompt, str) else decode(patch.read(place.file) or b"", place.file)
        # A chat prompt is read as the model gets it, without its file's escapes. Its comments ship too.
        comments = [] if isinstance(prompt, str) or name.lower().endswith(".json") else comments_in(text)
        check_no_credential(name, "\n".join([text_of(prompt), *comments]), secrets, source=text)
    for name, content in patch.data.items():
        if b"\0" not in content:
            check_no_credential(name, content.decode(errors="replace"), secrets)
    endpoint = run.findings and run.findings.endpoint
    check_no_credential(MANIFEST, as_text([winner.params, endpoint and endpoint.model_dump()]), secrets)


def _current_settings(run: Run) -> Settings | None:
    """Returns the settings in the run's experiment file, or None if that can no longer be read."""
    try:
        return read_source(Path(run.experiment), {}).settings
    except InputError:
        return None


def _chat_text(run: Run, part: str, prompt: Content, path: Path, existing: bytes | None) -> str:
    """Returns the text of a chat prompt's file.

    The journal has a chat prompt's messages, and not its comments or layout. So a file that has exactly these messages
    is copied. If there is none, or it would drop all comments, the messages are written into the file that has those.
    """
    assert not isinstance(prompt, str)
    own_files, challenger_files = _prompt_files(run, part)
    replaced = [content for content in (existing, *map(read_if_present, own_files)) if content]
    challengers = [content for content in map(read_if_present, challenger_files) if content]
    exact = [decode(content, path) for content in challengers + replaced if holds(content, Place(path), prompt)]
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


# Editing the experiment file


def _edit_experiment(run: Run, winner: Side, patch: Patch) -> list[str]:
    """Adds the experiment with the winner's model and parameters to a patch, and returns the keys that change."""
    path = Path(run.experiment)
    if not patch.branch:
        content = patch.read(path) or read_bytes(path)
    elif path.is_relative_to(patch.branch.root) and patch.branch.find(path):
        content = patch.read(path) or b""
    else:
        raise ExportRefused(Notice("export_error.experiment_uncommitted", path=path))
    keys = _keys_to_change(decode(content, path), path, winner)
    if keys:
        # The fingerprint has a hash of the list of judges, which is empty if no metric uses a judge.
        is_judged = run.fingerprint["judge"] != digest([])
        # Not through `decode`, so that the file keeps its line ends and its byte order mark.
        patch.write(path, with_keys(content.decode(), path, keys, is_judged).encode())
    return list(keys)


def _preview_edit(experiment: Path, winner: Side) -> list[str]:
    """Returns the keys that `--update-experiment` would change. An unreadable file has none."""
    try:
        return list(_keys_to_change(read_text(experiment), experiment, winner))
    except InputError:
        return []


def _keys_to_change(text: str, path: Path, winner: Side) -> dict[str, Any]:
    """Returns the top-level keys in which the experiment differs from the winner, with the winner's values."""
    written = parse_yaml(text, path).value
    if not isinstance(written, dict):
        raise InputError(Notice("export_error.not_an_experiment", path=path))
    model = written.get("model")
    keys: dict[str, Any] = {}
    if winner.model != (model and str(model)):
        keys["model"] = winner.model
    if not same_params(winner.params, as_json(written.get("params") or {})):
        keys["params"] = winner.params
    return keys
