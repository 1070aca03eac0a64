"""The comparison's rows of results, as tables and a plot."""

from collections import Counter, defaultdict
from math import hypot
from statistics import fmean
from typing import NamedTuple

from matplotlib.figure import Figure

from experiments.benchmarks.harness.files import print_table

USAGE_COLUMNS = {
    "Calls used": "calls",
    "Proposer calls": "proposer_calls",
    "Tokens to it": "proposer_tokens_in",
    "Tokens from it": "proposer_tokens_out",
    "Winner's characters": "winner_chars",
}
MARKERS = "osD^v"


class Entry(NamedTuple):
    """A method at a budget."""

    method: str
    budget: int

    def __str__(self):
        return f"{self.method} at {self.budget}"


class Difference(NamedTuple):
    """A difference in test score, and its standard error."""

    mean: float
    error: float

    def __str__(self):
        return f"{100 * self.mean:+.1f} ± {100 * self.error:.1f}"


def print_scores(rows):
    """Prints each entry's scores and usage on each task, as means over its seeds."""
    table = []
    for task, entries in _grouped(rows).items():
        for entry, by_seed in entries.items():
            runs = by_seed.values()
            scores = [f"{fmean(run[key] for run in runs):.3f}" for key in ("first_score", "score")]
            seeds = ", ".join(f"{run['score']:.2f}" for run in runs)
            usage = [f"{fmean(run[key] for run in runs):,.0f}" for key in USAGE_COLUMNS.values()]
            table.append([task, *entry, *scores, seeds, *usage])
    print_table(["Task", "Method", "Budget", "First prompt", "Test score", "Each seed", *USAGE_COLUMNS], table)


def print_differences(rows, method):
    """Prints a method's lead in points over each rival with as many calls or more.

    The mean is over the tasks that both have.
    """
    tasks = _grouped(rows)
    entries = sorted({entry for of_task in tasks.values() for entry in of_task})
    table = []
    for ours in (entry for entry in entries if entry.method == method):
        rivals = [entry for entry in entries if entry.method != method and entry.budget >= ours.budget]
        for rival in rivals:
            by_task = [paired_difference(of_task.get(ours, {}), of_task.get(rival, {})) for of_task in tasks.values()]
            mean = _mean_difference(list(filter(None, by_task)))
            table.append([f"{ours}, less {rival}", *(difference or "–" for difference in [*by_task, mean])])
    print_table(["Difference ± its standard error", *tasks, "Mean"], table)


def paired_difference(ours, theirs):
    """Returns the difference between two entries' rows, given by seed, or None if they share no seed.

    The standard error covers the choice of test cases, and not the luck of the search. A case that two seeds drew is
    one observation.
    """
    differences = [
        (case, score - theirs[seed]["scores"][case])
        for seed in sorted(ours.keys() & theirs.keys())
        for case, score in ours[seed]["scores"].items()
    ]
    if not differences:
        return None
    mean = fmean(difference for _, difference in differences)
    residuals = Counter()
    for case, difference in differences:
        residuals[case] += difference - mean
    small_sample_correction = (len(residuals) / (len(residuals) - 1)) ** 0.5
    return Difference(mean, hypot(*residuals.values()) / len(differences) * small_sample_correction)


def plot(rows, path):
    """Draws the test score against the budget, with a panel for each task and a line for each method."""
    tasks = _grouped(rows)
    methods = sorted({entry.method for entries in tasks.values() for entry in entries})
    figure = Figure(figsize=(3.6 * len(tasks), 3.8), layout="constrained")
    panels = figure.subplots(ncols=len(tasks), sharey=True, squeeze=False)[0]
    lines = {}
    for panel, (task, entries) in zip(panels, tasks.items(), strict=True):
        for index, method in enumerate(methods):
            by_budget = {entry.budget: runs.values() for entry, runs in entries.items() if entry.method == method}
            lines[method] = _draw_method(panel, by_budget, index)
        first_score = fmean(row["first_score"] for row in rows if row["task"] == task)
        lines["first prompt"] = panel.axhline(first_score, color="grey", linestyle=":")
        panel.set(title=task, xlabel="Calls allowed", xticks=sorted({entry.budget for entry in entries}), ylim=(0, 1))
    panels[0].set_ylabel("Test score: mean and range of seeds")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=len(lines))
    figure.savefig(path)


def _draw_method(panel, runs_by_budget, index):
    budgets = list(runs_by_budget)
    scores = [[run["score"] for run in runs] for runs in runs_by_budget.values()]
    color = f"C{index}"
    panel.vlines(budgets, list(map(min, scores)), list(map(max, scores)), color=color, alpha=0.4)
    (line,) = panel.plot(budgets, list(map(fmean, scores)), marker=MARKERS[index % len(MARKERS)], color=color)
    return line


def _mean_difference(differences):
    if not differences:
        return None
    means, errors = zip(*differences, strict=True)
    return Difference(fmean(means), hypot(*errors) / len(errors))


def _grouped(rows):
    """Returns the rows by task, then by entry, then by seed."""
    tasks = {row["task"]: defaultdict(dict) for row in rows}
    for row in sorted(rows, key=lambda row: (row["method"], row["budget"], row["seed"])):
        entry = Entry(row["method"], row["budget"])
        tasks[row["task"]][entry][row["seed"]] = row
    return tasks
