"""The `seal` and `unseal` commands, which move the held-out cases between the case files and the sealed file.

Rows are always written to their new place before they leave the old one, and the sealed file is marked as unfinished
in between. So a kill loses nothing, and running the command again finishes it.
"""

import os
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from promptvet.cases.fields import DRAFT, REJECTED, status_of
from promptvet.cases.files import CaseFile, Row, case_file, without_empty_fields
from promptvet.cases.identity import CaseIdentity, input_hash
from promptvet.cases.lock import exclusive_access, lock_path, open_lock, read_lock
from promptvet.cases.reading import CaseEntry
from promptvet.cases.sealed import Contents, Seal, SealedRow, holders_file, note_sealed_at, require_seal, sealed_path
from promptvet.cases.split import CaseSet, excluding, with_their_groups
from promptvet.config.files import read_bytes, read_text, write_files
from promptvet.config.folders import relative_name
from promptvet.config.keys import MIN_KEY_CHARS, Cipher, holders_key, key_withheld
from promptvet.config.loading import AnyExperiment, Source, file_of, read_baseline, read_source
from promptvet.config.prompts import Candidate
from promptvet.errors import InputError
from promptvet.notices import Notice, Text, Warn, Warnings
from promptvet.records import Record
from promptvet.runs.experiment import Experiment
from promptvet.runs.journal.store import past_runs
from promptvet.runs.preflight.goal import goal_of
from promptvet.runs.preflight.loading import (
    PartialExperiment,
    case_reader,
    check_cases,
    count_shown_as_train,
    holdout_patterns,
    open_experiment,
    read_any_cases,
    train_patterns,
)
from promptvet.runs.preflight.seal_checks import (
    case_hashes,
    changes_since,
    check_can_hide,
    checking_imports,
    unusable_ids,
    warn_of_leftovers,
)
from promptvet.runs.scrubbing import scrub_held_out
from promptvet.verdict.holdout import Splitter
from promptvet.verdict.locks import Locks, read_locks, update_locks
from promptvet.verdict.shown import CaseText, record_shown
from promptvet_metrics import Case
from promptvet_metrics.records import digest


class Sealed(Record, frozen=True):
    """The result of `seal`.

    Attributes:
        cases: How many cases the sealed `file` holds, of which `added` are new to it.
        accepted: The settings and files that had changed since the last sealing.
        key: The key, if `seal` made one. It is stored nowhere, and the cases are lost without it.
    """

    format: Literal[1] = 1
    file: str
    cases: int
    added: int
    accepted: list[str]
    key: str | None
    warnings: list[Text]


class Unsealed(Record, frozen=True):
    """The result of `unseal`: how many `cases` went back, and into which `files`."""

    format: Literal[1] = 1
    cases: int
    files: list[str]


def seal(experiment: AnyExperiment) -> Sealed:
    """Moves the held-out cases into an encrypted file, and records the settings that a verdict must then find.

    The key is PROMPTVET_KEY. If that is unset, the result has a new one. Sealing again accepts any changed settings,
    and holds out the usual share of new cases. Raises InputError, and loses nothing, if the cases cannot be sealed.
    """
    with sealing(file_of(experiment, "seal")) as result:
        return result


@contextmanager
def sealing(experiment: str | PathLike[str]) -> Iterator[Sealed]:
    """Does what `seal` does. A new key is kept outside the project until the block, which hands it over, has ended."""
    source = read_source(Path(experiment), {})
    key_file = holders_file(source.path, ".key")
    with exclusive_access(source.path):
        new_key = None
        if not holders_key() and key_file.exists():
            new_key = read_text(key_file)
        elif not holders_key() and not sealed_path(source.path).exists():
            new_key = secrets.token_hex(20)
            key_file.parent.mkdir(parents=True, exist_ok=True)
            old_mask = os.umask(0o077)
            try:
                write_files({key_file: new_key})
            finally:
                os.umask(old_mask)
        # To seal is to accept the code as it is now.
        with key_withheld(new_key), checking_imports(lambda file: None):
            result = _seal(source, new_key)
        yield result
        if new_key:
            key_file.unlink()


def _seal(source: Source, new_key: str | None) -> Sealed:
    key = holders_key() or ""
    warnings = Warnings()
    earlier = require_seal(source.path) if sealed_path(source.path).exists() else None
    if earlier:
        # An earlier command may have been cut short. Its rows must not be loaded as train.
        _finish(source, earlier)
    elif read_lock(lock_path(source.path)).sealed:
        raise InputError(Notice("sealing.missing", file=str(sealed_path(source.path))))
    elif len(key) < MIN_KEY_CHARS:
        raise InputError(Notice("sealing.short_key", least=MIN_KEY_CHARS))
    loaded = open_experiment(source.path, searching=False, calling=False, warn=warnings.add)
    accepted = changes_since(earlier, loaded) if earlier else []
    was_sealed = loaded.cases.holdout if earlier else []
    if earlier:
        loaded = _with_new_held_out(loaded, warnings.add)
    new = excluding(count_shown_as_train(loaded, is_search=False).cases.holdout, was_sealed)
    if not new and not earlier:
        raise InputError(Notice("sealing.nothing", place=source.place("cases", "holdout")))
    if seen := excluding(loaded.cases.holdout, [*was_sealed, *new]):
        warnings.add(Notice("sealing.seen", count=len(seen)))
    cases = replace(loaded.cases, train=loaded.cases.train + seen, holdout=[*was_sealed, *new])
    check_can_hide(source, loaded.scoring, cases.holdout, cases.train)

    evidence = read_locks(loaded.lock_path).own
    # Drafts and their groups stay open to a later draw.
    settled = [case for case in cases.train if case.id not in cases.waiting_ids]
    evidence.place(_input_hashes(settled), _input_hashes(cases.holdout))
    contents = Contents(
        rows=[*(earlier.contents.rows if earlier else []), *_rows_of(loaded, new)],
        prompt_fields=cases.identity.prompt_fields,
        by_input=cases.identity.by_input,
        goal=goal_of(replace(loaded, cases=cases)),
        left_out=unusable_ids(cases),
        added=case_hashes([case for case in cases.train if case.id in evidence.added]),
        evidence=evidence,
    )
    sealed = Seal(sealed_path(source.path), earlier.cipher if earlier else Cipher(key, secrets.token_hex(16)), contents)
    _finish(source, sealed, scrub=lambda: scrub_held_out(cases.holdout, cases.identity, sealed.cipher))
    note_sealed_at(source.path, contents.sealed_at)
    warn_of_leftovers(source, cases, _case_files(source), warnings.add)
    return Sealed(
        file=str(sealed.path),
        cases=len(cases.holdout),
        added=len(new),
        accepted=accepted,
        key=new_key,
        warnings=list(warnings.so_far()),
    )


def _with_new_held_out(experiment: Experiment, warn: Warn) -> Experiment:
    """Returns a sealed experiment with the rows that have been added to a holdout file, or a share of the other new."""
    source, cases = experiment.source, experiment.cases
    reader = case_reader(source, experiment.baseline, experiment.metrics)
    entries = read_any_cases(reader, train_patterns(source)) + read_any_cases(reader, holdout_patterns(source))
    lock = read_locks(experiment.lock_path).own
    is_drawn = not holdout_patterns(source)
    with past_runs() as past:
        trained = {*lock.train.values(), *(input_hash(result.case) for result in past.evaluated_in_train())}
    train_ids = set() if is_drawn else {case.id for case in cases.train}
    unused = [entry for entry in entries if entry.case.id not in train_ids and input_hash(entry.case) not in trained]
    fresh = [entry for entry in unused if status_of(entry.case) != REJECTED]
    if not fresh or source.settings.cases.holdout == 0:
        return experiment
    new = [entry.case for entry in fresh]
    if taken := [entry for entry in fresh if not is_drawn and entry.case.id in cases.locations]:
        raise InputError(Notice("sealing.id_taken", place=taken[0].place, case=taken[0].case.id))
    identity = cases.identity.with_sources([*cases.all, *cases.rejected, *new])
    with past_runs() as past:
        splitter = Splitter(identity, lock, experiment.lock_path, past, warn)
        others = replace(cases, train=excluding(cases.train, new))
        held_out = (
            splitter.choose_held_out(new, others) if is_drawn else splitter.unseen_among(new, train=cases.train).cases
        )
    train = excluding(cases.train, held_out)
    drafts = with_their_groups([case for case in train if status_of(case) == DRAFT], train, identity)
    cases = replace(cases, train=train, holdout=cases.holdout + held_out, identity=identity, waiting_ids=drafts)
    places = cases.locations | {entry.case.id: entry.place for entry in fresh}
    entries = [CaseEntry(case, places[case.id]) for case in cases.all]
    scoring = check_cases(source, experiment.baseline, experiment.metrics, entries, calling=False)
    return replace(experiment, cases=cases, scoring=scoring)


def _rows_of(experiment: Experiment, cases: Sequence[Case]) -> list[SealedRow]:
    source = experiment.source
    reader = case_reader(source, experiment.baseline, experiment.metrics)
    rows = [
        SealedRow(id=reader.case(row).id, file=relative_name(path, source.folder), values=row.values)
        for path in _case_files(source)
        for row in _rows_in(case_file(path, reader.layout))
    ]
    ids = {case.id for case in cases}
    return [row for row in rows if row.id in ids]


def _finish(source: Source, sealed: Seal, scrub: Callable[[], None] = lambda: None) -> None:
    """Saves a seal, takes its rows out of the case files, and calls `scrub` to take them out of earlier runs."""
    rows_by_file = _by_file(source, sealed.contents.rows)
    with CaseFile.writing(file.path for file in rows_by_file) as save:
        contents = {}
        for file, rows in rows_by_file.items():
            hashes = {_row_hash(row.values) for row in rows}
            if indexes := {index for index, row in enumerate(_rows_in(file)) if _row_hash(row.values) in hashes}:
                contents[file.path] = file.remove(read_bytes(file.path), indexes)
        sealed.save(unfinished="seal")
        # One at a time, since saving several makes backups, which a kill would leave behind.
        for path, content in contents.items():
            save({path: content})
    scrub()

    def record_split(locks: Locks) -> None:
        locks.own.place(sealed.contents.evidence.train, sealed.contents.evidence.holdout)
        # The author can read every train case, scored or not.
        locks.own.unscored = []

    update_locks(lock_path(source.path), record_split, may_push=False)
    sealed.save()


def add_to_seal(experiment: PartialExperiment, sealed: Seal, cases: CaseSet) -> None:
    """Saves a seal that has gained the held-out `cases`. Raises InputError if they would stay readable."""
    source = experiment.source
    entries = [CaseEntry(case, case.id) for case in cases.all]
    scoring = check_cases(source, experiment.baseline, experiment.metrics, entries, calling=False, is_whole=False)
    check_can_hide(source, scoring, cases.holdout, cases.train)
    scrub_held_out(cases.holdout, cases.identity, sealed.cipher)
    sealed.save()
    note_sealed_at(source.path, sealed.contents.sealed_at)
    warn_of_leftovers(source, cases, _case_files(source), experiment.warn)


def unseal(experiment: AnyExperiment) -> Unsealed:
    """Puts the sealed cases back in their files, where they count as shown. Raises InputError without the key."""
    source = read_source(file_of(experiment, "unseal"), {})
    lock_file = lock_path(source.path)
    with exclusive_access(source.path):
        sealed = require_seal(source.path)
        rows = sealed.contents.rows
        # The metrics are not read, so that a broken one cannot keep the cases locked in.
        reader = case_reader(source, Candidate({}), {})
        identity = CaseIdentity(source.settings, sealed.contents.prompt_fields, sealed.contents.by_input)
        cases = [replace(reader.case(Row("", row.values), source.folder / row.file), id=row.id) for row in rows]
        rows_by_file = _by_file(source, rows)
        with CaseFile.writing(file.path for file in rows_by_file) as save:
            contents = {}
            for file, own_rows in rows_by_file.items():
                present = {_row_hash(row.values) for row in _rows_in(file)}
                if missing := [row.values for row in own_rows if _row_hash(row.values) not in present]:
                    contents[file.path], _ = file.extend(missing, may_add=[name for row in missing for name in row])
            record_shown(lock_file, [CaseText.of(case, identity) for case in cases], read_baseline(source).prompts)
            sealed.save(unfinished="unseal")
            save(contents)
        with open_lock(lock_file) as lock:
            lock.place({}, _input_hashes(cases))
            lock.sealed = ""
        note_sealed_at(source.path, 0)
        sealed.path.unlink()
    return Unsealed(cases=len({row.id for row in rows}), files=[str(file.path) for file in rows_by_file])


def _case_files(source: Source) -> list[Path]:
    return case_reader(source, Candidate({}), {}).files(source.settings.cases.patterns)


def _by_file(source: Source, rows: Sequence[SealedRow]) -> dict[CaseFile, list[SealedRow]]:
    """Groups rows by their case file. If the experiment no longer reads that, its last one takes its place."""
    layout = case_reader(source, Candidate({}), {}).layout
    files = {relative_name(path, source.folder): case_file(path, layout) for path in _case_files(source)}
    last = list(files.values())[-1]
    grouped = defaultdict(list)
    for row in rows:
        grouped[files.get(row.file, last)].append(row)
    return grouped


def _rows_in(file: CaseFile) -> list[Row]:
    return file.parse(read_bytes(file.path)) if file.path.exists() else []


def _row_hash(values: Any) -> str:
    return digest(without_empty_fields(values))


def _input_hashes(cases: Sequence[Case]) -> dict[str, str]:
    return {case.id: input_hash(case) for case in cases}
