"""What goes where in MLflow: runs, parameters, metrics, tags, artifacts and the order of trials."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from promptvet.config.files import to_json
from promptvet.config.prompts import diff, prompt_file_text, readable
from promptvet.hashing import digest
from promptvet.records import Attempt, Record
from promptvet.results import EvalResult, OptimizeResult, Prompts, Summary, TrialResult
from promptvet.runs.journal.records import Findings, Run
from promptvet.runs.journal.store import Journal, winner_trial
from promptvet_metrics.values import as_text

Role = Literal["winner", "best", "baseline", "replaced", "dropped"]
"""The `best` leads on train, and has not met the held-out cases. A `replaced` trial was the best for a time."""


@dataclass(frozen=True)
class TrialRank:
    """`rank` counts from 1."""

    trial: TrialResult
    role: Role
    rank: int


def standings(journal: Journal, run: Run) -> list[TrialRank]:
    """By trial number. A `confirm` has the two trials of its search that it compared."""
    search, winner = run.search or run.id, winner_trial(journal, run)
    trials = journal.trials(search)
    if run.search:
        trials = [each for each in trials if run.result and each.number in (0, winner)]
    # A trial that is saved between these two readings is seen to by the next sync.
    kept = {each.number for each in trials if each.kept}
    last_kept = next((each for each in reversed(journal.trial_numbers(search).values()) if each in kept), None)
    # A search against saved scores starts from the experiment's own prompt, which is a challenger.
    baseline = None if run.kind == "optimize" and "--baseline" in run.options else 0
    return ranked(trials, winner, last_kept, baseline)


def ranked(
    trials: Sequence[TrialResult], winner: int | None, last_kept: int | None, baseline: int | None
) -> list[TrialRank]:
    """The winner, or else the best, leads. A score on more cases outranks any score on fewer."""
    leader = last_kept if winner is None else winner

    def role(trial: TrialResult) -> Role:
        if trial.number == winner:
            return "winner"
        if trial.number == baseline:
            return "baseline"
        return "best" if trial.number == leader else "replaced" if trial.kept else "dropped"

    order = sorted(trials, key=lambda each: (each.number != leader, -each.summary.cases, -_earned(each), each.number))
    ranks = {each.number: rank for rank, each in enumerate(order, 1)}
    return [TrialRank(each, role(each), ranks[each.number]) for each in trials]


def _earned(trial: TrialResult) -> float:
    """A summary's mean leaves out the cases with errors. Here they count as 0."""
    summary = trial.summary
    return (summary.objective or 0) * (summary.cases - summary.errors)


MOST_NOTE_CHARS = 4000


@dataclass
class MlflowRun:
    """One MLflow run. `tables` names the files that the UI can show as tables."""

    name: str
    tags: dict[str, str]
    params: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    tables: list[str] = field(default_factory=list)

    def add_metrics(self, values: Mapping[str, float | None], prefix: str = "") -> None:
        self.metrics |= {prefix + safe_name(key): value for key, value in values.items() if value is not None}

    def add_summary(self, summary: Summary, prefix: str = "") -> None:
        self.add_metrics(summary.model_dump(include={"score", "pass_rate", "objective", "cases", "errors"}), prefix)
        self.add_metrics(summary.metrics, f"{prefix}metric.")
        self.add_metrics(summary.vetoes, f"{prefix}veto.")

    def add_settings(self, model: str | None, params: Mapping[str, Any]) -> None:
        settings = {"model": model or "", **params}
        self.params |= {safe_name(key): as_text(value)[:MOST_NOTE_CHARS] for key, value in settings.items()}

    def add_prompts(self, prompts: Prompts, files: Mapping[str, str], folder: str) -> None:
        self.files |= {f"{folder}/{files[part]}": prompt_file_text(each, files[part]) for part, each in prompts.items()}

    def add_cases(self, name: str, cases: Sequence[Attempt]) -> None:
        columns = ["id", "attempt", "input", "expected", "output", "score", "passed", "error"]
        rows = [[*(getattr(each, key) for key in columns), "" if each.error else each.why] for each in cases]
        self.files[name] = to_json({"columns": [*columns, "failed"], "data": rows})
        self.tables.append(name)

    def add_records(self, name: str, records: Sequence[Record]) -> None:
        if rows := [each.model_dump() for each in records]:
            self.files[name] = to_json({"columns": list(rows[0]), "data": [list(row.values()) for row in rows]})
            self.tables.append(name)

    def add_note(self, sentences: Sequence[str], prompts: Prompts | None) -> None:
        """The description on the run's page. It is Markdown, so all of it is a code block."""
        text = "\n".join([*sentences, "", readable(prompts) if prompts else ""]).strip()
        note = "\n".join(f"    {line}" for line in text.splitlines())
        self.tags["mlflow.note.content"] = note[:MOST_NOTE_CHARS] + "…" * (len(note) > MOST_NOTE_CHARS)


def safe_name(name: str) -> str:
    """One name that MLflow refuses loses its whole batch. A changed name gets a hash, to stay distinct."""
    safe = re.sub(r"[^\w .-]|^\.", "_", name)[:200]
    return safe if safe == name else f"{safe}-{digest(name, 4)}"


def of_trial(run: Run, standing: TrialRank, parent_id: str) -> MlflowRun:
    trial, role = standing.trial, standing.role
    tags = {
        "mlflow.parentRunId": parent_id,
        "promptvet.run": run.id,
        "promptvet.candidate": trial.candidate,
        "promptvet.status": "kept" if trial.kept else "dropped",
        "promptvet.role": role,
        "promptvet.why": trial.why,
        "promptvet.change": trial.change,
    }
    entry = MlflowRun(_trial_name(run, standing), tags)
    entry.add_settings(trial.model, trial.params)
    entry.params |= {"trial": str(trial.number), "proposer": trial.proposer}
    entry.params["parent"] = "" if trial.parent is None else str(trial.parent)
    entry.add_summary(trial.summary)
    entry.add_metrics({"tokens": trial.tokens, "usd": trial.usd})
    entry.add_prompts(trial.prompts, run.files, "prompt")
    entry.add_cases("cases.json", trial.cases)
    story = [f"{trial.change}; {tags['promptvet.status']}: {trial.why}"]
    if role == "replaced":
        story.insert(0, "This was the best trial for a time. It is not the winner.")
    if isinstance(result := run.result, OptimizeResult) and result.winner and run.findings:
        side = {"winner": result.winner, "baseline": result.baseline}.get(role)
        if side and side.holdout:
            entry.add_summary(side.holdout, "holdout.")
            entry.add_cases("holdout.json", run.findings.holdout[role].attempts)
        if role == "winner":
            entry.files["diff.txt"] = diff(result.baseline.prompts, result.winner.prompts)
            story = [*_verdict_in_words(result), "", *story]
    entry.add_note(story, trial.prompts)
    return entry


def _trial_name(run: Run, standing: TrialRank) -> str:
    """The list of runs shows no metric until one is chosen, and only about 20 characters of a name."""
    summary = standing.trial.summary
    labels = {
        "winner": f"★ winner, {run.result.verdict}, " if isinstance(run.result, OptimizeResult) else "",
        "best": "best on train, " if run.result else "best so far, ",
        "baseline": "baseline, ",
        "replaced": "replaced, ",
        "dropped": "",
    }
    errors = f" (errors: {summary.errors})" * bool(summary.errors)
    return f"{standing.trial.number:03}: {labels[standing.role]}{summary.objective or 0:.3f} on {summary.cases}{errors}"


def _verdict_in_words(result: OptimizeResult) -> list[str]:
    return [f"Verdict: {result.verdict}", *_reasons_and_warnings(result)]


def _reasons_and_warnings(result: EvalResult | OptimizeResult) -> list[str]:
    return [*result.reasons, *(f"Warning: {each}" for each in result.warnings)]


def of_run(run: Run, standings: Sequence[TrialRank]) -> MlflowRun:
    entry = MlflowRun(f"{run.kind} {run.id}", {"promptvet.run": run.id, "promptvet.command": run.kind})
    entry.params["objective"] = run.objective
    if isinstance(result := run.result, EvalResult):
        entry.tags |= {"promptvet.passed": as_text(result.passed), "promptvet.split": result.split}
        entry.add_settings(result.model, result.params)
        entry.add_summary(result.summary)
        entry.add_prompts(result.prompts, run.files, "prompt")
        entry.add_cases("cases.json", result.cases)
        entry.add_note(_reasons_and_warnings(result), result.prompts)
    elif result and run.findings:
        _add_verdict(entry, result, run.findings, run.files)
    if winner := next((each.trial for each in standings if each.role == "winner"), None):
        entry.tags["promptvet.winner_trial"] = str(winner.number)
    if run.search:
        entry.tags["promptvet.search"] = run.search
    if result:
        entry.add_metrics(result.spent.model_dump(exclude={"shares"}), "spent.")
        entry.add_records("spent.json", result.spent.shares)
    return entry


def _add_verdict(entry: MlflowRun, result: OptimizeResult, findings: Findings, files: Mapping[str, str]) -> None:
    entry.tags["promptvet.verdict"] = result.verdict
    entry.add_metrics({"trials": result.trials})
    for name, side in (("baseline", result.baseline), ("winner", result.winner)):
        if side:
            entry.add_summary(side.train, f"{name}.train.")
            entry.add_prompts(side.prompts, files, name)
        if side and side.holdout:
            entry.add_summary(side.holdout, f"{name}.holdout.")
            entry.add_cases(f"{name}-holdout.json", findings.holdout[name].attempts)
    if result.winner and result.gain:
        entry.add_settings(result.winner.model, result.winner.params)
        entry.add_metrics(result.gain.model_dump(), "gain.")
        entry.files["diff.txt"] = diff(result.baseline.prompts, result.winner.prompts)
    entry.add_records("pieces.json", result.pieces)
    entry.add_records("front.json", result.front)
    if findings.dropped:
        entry.files["dropped.txt"] = "".join(f"{each.proposer}: {each.why}\n" for each in findings.dropped)
    entry.add_note(_verdict_in_words(result), result.winner.prompts if result.winner else None)
