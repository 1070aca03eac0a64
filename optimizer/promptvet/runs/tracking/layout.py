"""Decides how a promptvet run appears in MLflow: its names, parameters, metrics, tags and artifacts.

A promptvet run becomes one MLflow run, with a nested run for each trial. A trial is one candidate prompt with its
scores on the train cases. The baseline is the prompt that the user started with, and the winner is the candidate that
went on to the held-out cases. A `vet` of two prompts on 8 train cases has these nested runs, in order of rank:

    002: ★ winner, confirmed, short.md, 1.000 on 8
    000: baseline, 0.000 on 8
    001: vetoed, blunt.md, 0.000 on 8

The first half of this file ranks the trials, and the second builds each run's content as plain data, always in English.
`mirror.py` sends that data to MLflow.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, Literal

from rich.console import Console
from rich.text import Text

from promptvet.config.files import to_json
from promptvet.config.prompts import diff, prompt_file_text, readable
from promptvet.notices import kind_of, say
from promptvet.records import Attempt, Record
from promptvet.results import EvalResult, OptimizeResult, Prompts, Summary, TrialResult, VetResult
from promptvet.runs.journal.hiding import why_it_failed
from promptvet.runs.journal.records import Findings, Run
from promptvet.runs.journal.store import Journal, winner_trial
from promptvet_metrics.records import as_text, digest

MAX_VALUE_CHARS = 4000
MAX_NAME_CHARS = 200
NOTE_COLUMNS = 72
FIRST_TRIAL = 0  # The number of the trial that a run starts from, which is usually the baseline.

TrialRole = Literal["winner", "best", "baseline", "replaced", "dropped"]
"""What became of a trial by the end of the run.

- `winner`: it was tested on the held-out cases.
- `best`: it was chosen on the train cases, in a run that has no winner.
- `baseline`: it is what the other trials are compared with.
- `replaced`: it was the best for a time, until a later trial beat it.
- `dropped`: the search did not keep it.
"""


@dataclass(frozen=True)
class RankedTrial:
    """A trial with its role and its rank in the run. The best rank is 1.

    It `is_outscored` if a trial that no veto ruled out scored more, on at least as many cases.
    """

    trial: TrialResult
    role: TrialRole
    rank: int
    is_outscored: bool


def read_trials(journal: Journal, run: Run) -> list[RankedTrial]:
    """Reads a run's trials from the journal, and returns them in order of number, each with its role and rank.

    A `confirm` run has no trials of its own. It gets the baseline and the winner of the search that it retests.
    """
    is_confirm = bool(run.search)
    search_id = run.search or run.id
    winner = winner_trial(journal, run)
    trials = journal.trials(search_id)
    if is_confirm:
        trials = [trial for trial in trials if run.result and trial.number in (FIRST_TRIAL, winner)]
    kept = {trial.number for trial in trials if trial.kept}
    # A running search may have saved another trial since `trials` was read. It is ignored until the next call.
    in_order_of_decision = journal.trial_numbers(search_id).values()
    last_kept = next((number for number in reversed(in_order_of_decision) if number in kept), None)
    # With `--baseline`, a file of saved scores is the baseline, and the first trial is an ordinary candidate.
    baseline = None if run.kind == "optimize" and "--baseline" in run.options else FIRST_TRIAL
    return rank_trials(trials, winner=winner, last_kept=last_kept, baseline=baseline)


def rank_trials(
    trials: Sequence[TrialResult], winner: int | None, last_kept: int | None, baseline: int | None
) -> list[RankedTrial]:
    """Returns the trials in the same order, each with its role and rank. The other arguments are trial numbers.

    Rank 1 goes to the winner or, if there is none, to the last trial that the search kept, unless the baseline
    outscores that. The others are ranked by how many cases they were scored on, and then by score, because a high score
    on few cases proves little.
    """
    leader = last_kept if winner is None else winner

    def role_of(trial: TrialResult) -> TrialRole:
        if trial.number == winner:
            return "winner"
        if trial.number == baseline:
            return "baseline"
        if trial.number == leader:
            return "best"
        return "replaced" if trial.kept else "dropped"

    outscored_by = {
        trial.number: [other.number for other in trials if _outscores(other, trial) and not _is_vetoed(other)]
        for trial in trials
    }
    first = baseline if winner is None and leader is not None and baseline in outscored_by[leader] else leader

    def sort_key(trial: TrialResult) -> tuple[float, ...]:
        return trial.number != first, trial.number != leader, -trial.summary.cases, -_score(trial), trial.number

    ranks = {trial.number: rank for rank, trial in enumerate(sorted(trials, key=sort_key), 1)}
    return [
        RankedTrial(trial, role_of(trial), ranks[trial.number], bool(outscored_by[trial.number])) for trial in trials
    ]


def _score(trial: TrialResult) -> float:
    """Returns a trial's objective with errors counted as 0. A summary's mean leaves them out."""
    summary = trial.summary
    return (summary.objective or 0) * (summary.cases - summary.errors) / max(1, summary.cases)


def _outscores(trial: TrialResult, other: TrialResult) -> bool:
    return trial.summary.cases >= other.summary.cases and _score(trial) > _score(other)


def _is_vetoed(trial: TrialResult) -> bool:
    return kind_of(trial.why) == "trial.why_veto"


@dataclass
class MlflowRun:
    """The content of one MLflow run. `files` are its artifacts, of which the UI shows `tables` as tables."""

    name: str
    tags: dict[str, str]
    params: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    tables: list[str] = field(default_factory=list)

    def add_metrics(self, values: Mapping[str, float | None], prefix: str = "") -> None:
        """Adds the values as metrics, skipping any that are None."""
        self.metrics |= {prefix + safe_name(key): value for key, value in values.items() if value is not None}

    def add_summary(self, summary: Summary, prefix: str = "") -> None:
        """Adds an evaluation's figures as metrics."""
        self.add_metrics(summary.model_dump(include={"score", "pass_rate", "objective", "cases", "errors"}), prefix)
        self.add_metrics(summary.metrics, f"{prefix}metric.")
        self.add_metrics(summary.vetoes, f"{prefix}veto.")

    def add_settings(self, model: str | None, params: Mapping[str, Any]) -> None:
        """Adds a candidate's model and parameters."""
        settings = {"model": model or "", **params}
        self.params |= {safe_name(key): as_text(value)[:MAX_VALUE_CHARS] for key, value in settings.items()}

    def add_prompts(self, prompts: Prompts, files: Mapping[str, str], folder: str) -> None:
        """Adds each part of a prompt to a folder of artifacts, unless it is left out. `files` are the run's."""
        for part, name in artifact_names(prompts, files).items():
            if prompts[part]:
                self.files[f"{folder}/{name}"] = prompt_file_text(prompts[part], name)

    def add_own_prompt(self, prompts: Prompts, files: Mapping[str, str]) -> None:
        """Adds the run's prompt by part, and whole at the top level, since MLflow's Compare opens no folder."""
        self.add_prompts(prompts, files, "prompt")
        self.files["prompt.txt"] = readable(prompts)

    def add_attempts(self, name: str, attempts: Sequence[Attempt]) -> None:
        """Adds a table with a row for each attempt."""
        columns = ["id", "attempt", "input", "expected", "output", "score", "passed", "error"]
        rows = []
        for attempt in attempts:
            reason = "" if attempt.error else why_it_failed(attempt)
            rows.append([*(getattr(attempt, column) for column in columns), reason])
        self._add_table(name, [*columns, "failed"], rows)

    def add_records(self, name: str, records: Sequence[Record]) -> None:
        """Adds a table with a row for each record, unless there are none."""
        if rows := [record.model_dump() for record in records]:
            self._add_table(name, list(rows[0]), [list(row.values()) for row in rows])

    def add_note(self, sentences: Sequence[str], prompts: Prompts | None) -> None:
        """Sets the description on the run's page. That is Markdown, so all of it is indented as a code block.

        Lines are wrapped, or MLflow would widen the page to fit them, and push the metrics off the screen.
        """
        text = "\n".join([*sentences, "", readable(prompts) if prompts else ""]).strip()
        lines = Text("\n".join(text[:MAX_VALUE_CHARS].splitlines())).wrap(Console(), NOTE_COLUMNS)
        note = "\n".join(f"    {line.plain.rstrip()}" for line in lines)
        if len(note) > MAX_VALUE_CHARS:
            note = f"{note[:MAX_VALUE_CHARS]}…"
        self.tags["mlflow.note.content"] = storable(note)

    def _add_table(self, name: str, columns: list[str], rows: list[list[Any]]) -> None:
        self.files[name] = to_json({"columns": columns, "data": rows})
        self.tables.append(name)


def parent_run(run: Run, trials: Sequence[RankedTrial]) -> MlflowRun:
    """Returns the content of the top-level MLflow run. An unfinished run has no results in it yet."""
    result = run.result
    entry = MlflowRun(f"{run.kind} {run.id}", {"promptvet.run": run.id, "promptvet.command": run.kind})
    entry.params["objective"] = run.objective
    if isinstance(result, EvalResult):
        _add_eval(entry, result, run.files)
    elif result and run.findings:
        _add_verdict(entry, result, run.findings, run.files)
    for ranked in trials:
        if ranked.role == "winner":
            entry.tags["promptvet.winner_trial"] = str(ranked.trial.number)
    if run.search:
        entry.tags["promptvet.search"] = run.search
    if result:
        entry.add_metrics(result.spent.model_dump(exclude={"shares"}), "spent.")
        entry.add_records("spent.json", result.spent.shares)
    return entry


def trial_run(run: Run, ranked: RankedTrial, parent_id: str) -> MlflowRun:
    """Returns the content of a trial's nested run. The winner and the baseline also get their held-out results."""
    trial = ranked.trial
    role = ranked.role
    # The status is what the search decided at the time. The role also reflects what happened later.
    status = "kept" if trial.kept else "dropped"
    tags = {
        "mlflow.parentRunId": parent_id,
        "promptvet.run": run.id,
        "promptvet.candidate": trial.candidate,
        "promptvet.status": status,
        "promptvet.role": role,
        "promptvet.why": storable(trial.why),
        "promptvet.change": storable(trial.change),
    }
    entry = MlflowRun(_trial_name(run, ranked), tags)
    entry.add_settings(trial.model, trial.params)
    entry.params |= {"trial": str(trial.number), "proposer": trial.proposer}
    entry.params["parent"] = "" if trial.parent is None else str(trial.parent)
    entry.add_summary(trial.summary)
    entry.add_metrics({"tokens": trial.tokens, "usd": trial.usd})
    entry.add_own_prompt(trial.prompts, run.files)
    entry.add_attempts("cases.json", trial.cases)

    note = [f"{trial.change}; {status}: {trial.why}"]
    if role == "replaced":
        note.insert(0, "This was the best trial for a time. It is not the winner.")
    result = run.result
    if isinstance(result, OptimizeResult) and result.winner and run.findings:
        side = {"winner": result.winner, "baseline": result.baseline}.get(role)
        if side and side.holdout:
            entry.add_summary(side.holdout, "holdout.")
            entry.add_attempts("holdout.json", run.findings.holdout[role].attempts)
        if role == "winner":
            entry.files["diff.txt"] = _whole_diff(result)
            note = [*_verdict_in_words(result), "", *note]
    entry.add_note(note, trial.prompts)
    return entry


def safe_name(name: str) -> str:
    """Returns a metric or parameter name that MLflow accepts, because one invalid name fails the whole batch.

    Forbidden characters become underscores, and a hash is then appended to keep names distinct.
    """
    safe = re.sub(r"[^\w .-]|^\.", "_", name)[:MAX_NAME_CHARS]
    return safe if safe == name else f"{safe}-{digest(name, 4)}"


def storable(text: str) -> str:
    """Returns a text as a plain string, without the NUL characters that PostgreSQL refuses."""
    return say(text, "en").replace("\0", "\ufffd")


def artifact_names(prompts: Prompts, files: Mapping[str, str]) -> dict[str, str]:
    """Returns a valid and distinct name for each part's artifact. `files` has the paths of the parts' files.

    A prompt file keeps its own name, and a folder's file its path. A string in source is named after its part.
    """
    names: dict[str, str] = {}
    taken = set()
    for part, content in prompts.items():
        file = PurePosixPath(files.get(part, "").partition("::")[0])
        is_in_source = isinstance(content, str) and file.suffix.lower() in (".py", ".json", ".yaml", ".yml")
        if "/" in part:
            name = "/".join(safe_name(segment) or "_" for segment in part.split("/"))
        elif is_in_source or not file.name:
            name = safe_name(part) + (".txt" if isinstance(content, str) else ".yaml")
        else:
            name = file.name
        # Some file systems ignore letter case.
        if name.casefold() in taken:
            name = f"{safe_name(part)}-{digest(part, 4)}{PurePosixPath(name).suffix}"
        taken.add(name.casefold())
        names[part] = name
    return names


def _whole_diff(result: OptimizeResult) -> str:
    """Returns the diff of the prompts, file by file if they have a folder, and then that of the agent's code."""
    before = result.baseline.prompts
    after = result.winner.prompts if result.winner else before
    text = diff(before, after)
    if any("/" in name for name in before | after):
        diffs = {name: diff({name: before.get(name, "")}, {name: after.get(name, "")}) for name in before | after}
        text = "".join(f"# {name}\n{lines}" for name, lines in diffs.items() if lines)
    return text + (result.code_diff or "")


def _trial_name(run: Run, ranked: RankedTrial) -> str:
    """Returns a nested run's name, key facts first: MLflow's list shows about 20 characters of it, and no metric."""
    trial, summary = ranked.trial, ranked.trial.summary
    verdict = run.result.verdict if isinstance(run.result, OptimizeResult) else None
    best = "best on train" if run.result else "best so far"
    labels = {
        "winner": f"★ winner, {verdict}",
        "best": verdict if verdict in ("vetoed", "regressed") else "chosen" if ranked.is_outscored else best,
        "baseline": "baseline",
        "replaced": "replaced",
        "dropped": "vetoed" if _is_vetoed(trial) else "",
    }
    # The change of a `vet`'s challenger is the user's name for it.
    is_challenger = trial.proposer == "given" and (run.kind == "vet" or isinstance(run.result, VetResult))
    challenger = trial.change[-MAX_NAME_CHARS // 2 :] if is_challenger else ""
    facts = [labels[ranked.role], challenger, f"{summary.objective or 0:.3f} on {summary.cases}"]
    name = f"{trial.number:03}: {', '.join(filter(None, facts))}"
    return f"{name} (errors: {summary.errors})" if summary.errors else name


def _add_eval(entry: MlflowRun, result: EvalResult, files: Mapping[str, str]) -> None:
    entry.tags |= {"promptvet.passed": as_text(result.passed), "promptvet.split": result.split}
    entry.add_settings(result.model, result.params)
    entry.add_summary(result.summary)
    entry.add_own_prompt(result.prompts, files)
    entry.add_attempts("cases.json", result.cases)
    entry.add_note(_reasons_and_warnings(result), result.prompts)


def _add_verdict(entry: MlflowRun, result: OptimizeResult, findings: Findings, files: Mapping[str, str]) -> None:
    """Adds the result of `optimize`, `vet` or `confirm`, with metrics named like "winner.holdout.score"."""
    entry.tags["promptvet.verdict"] = result.verdict
    entry.add_metrics({"trials": result.trials, "unspent_calls": result.unspent_calls})
    if result.blind:
        entry.add_metrics(result.blind.model_dump(), "blind.")
    for name, side in (("baseline", result.baseline), ("winner", result.winner)):
        if side:
            if side.train.cases:
                entry.add_summary(side.train, f"{name}.train.")
            entry.add_prompts(side.prompts, files, name)
        if side and side.holdout:
            entry.add_summary(side.holdout, f"{name}.holdout.")
            entry.add_attempts(f"{name}-holdout.json", findings.holdout[name].attempts)
    if result.winner and result.gain:
        entry.add_settings(result.winner.model, result.winner.params)
        entry.add_metrics(result.gain.model_dump(), "gain.")
        entry.files["prompt.txt"] = readable(result.winner.prompts)
    if (result.winner and result.gain) or result.code_diff:
        entry.files["diff.txt"] = _whole_diff(result)
    entry.add_records("pieces.json", result.pieces)
    entry.add_records("front.json", result.front)
    if findings.dropped:
        entry.files["dropped.txt"] = "".join(f"{dropped.proposer}: {dropped.why}\n" for dropped in findings.dropped)
    entry.add_note(_verdict_in_words(result), result.winner.prompts if result.winner else None)


def _verdict_in_words(result: OptimizeResult) -> list[str]:
    return [f"Verdict: {result.verdict}", *_reasons_and_warnings(result)]


def _reasons_and_warnings(result: EvalResult | OptimizeResult) -> list[str]:
    return [*result.reasons, *(f"Warning: {warning}" for warning in result.warnings)]
