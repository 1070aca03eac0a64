"""The comparison's rows of results, as tables and a plot."""

from collections import Counter, defaultdict
from math import ceil, hypot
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
SUMMARY_USAGE = {
    "Calls allowed": ["budget"],
    "Calls used": ["calls"],
    "Agent's tokens": ["agent_tokens_in", "agent_tokens_out"],
    "Proposer's tokens": ["proposer_tokens_in", "proposer_tokens_out"],
}
CALLS_LABELS = {"calls": "Calls used", "budget": "Calls allowed"}
PANELS_IN_A_ROW = 4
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


def print_summary(groups):
    """Prints one table for the rows of several groups of tasks, given by name. Each method has a column.

    A method is taken at its largest budget in each group. A task's figure is the mean over its seeds, and a group's is
    the mean over its tasks. A method that lacks one of a group's tasks has no figures for the group.
    """
    methods = sorted({row["method"] for rows in groups.values() for row in rows})
    table = []
    for group, rows in groups.items():
        tasks = _grouped(rows)
        budgets = dict(sorted((row["method"], row["budget"]) for row in rows))
        entries = [Entry(method, budgets.get(method, 0)) for method in methods]
        first_scores = {task: _first_score(of_task) for task, of_task in tasks.items()}
        for task, of_task in tasks.items():
            table.append([task, f"{first_scores[task]:.3f}", *_means([of_task], entries, ["score"], ".3f")])
        means = [f"{fmean(first_scores.values()):.3f}", *_means(tasks.values(), entries, ["score"], ".3f")]
        table.append([f"**{cell}**" for cell in [f"{group}: mean", *means]])
        for label, keys in SUMMARY_USAGE.items():
            table.append([label, "", *_means(tasks.values(), entries, keys, ",.0f")])
    print_table(["Test score", "First prompt", *methods], table)


def _means(tasks, entries, keys, style):
    """Yields a cell for each entry: the sum of these keys, as a mean over seeds and then over tasks."""
    for entry in entries:
        if all(entry in of_task for of_task in tasks):
            by_task = [fmean(sum(row[key] for key in keys) for row in of_task[entry].values()) for of_task in tasks]
            yield format(fmean(by_task), style)
        else:
            yield "–"


def _first_score(entries):
    """Returns the first prompt's score on a task. A seed counts once, however many entries ran it."""
    return fmean({seed: row["first_score"] for runs in entries.values() for seed, row in runs.items()}.values())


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


def print_differences(rows, methods):
    """Prints the lead in points of each of these methods over each rival with as many calls or more.

    A rival that never had as many is taken at its largest budget. The mean is over the tasks that both have.
    """
    tasks = _grouped(rows)
    entries = sorted({entry for of_task in tasks.values() for entry in of_task})
    table = []
    largest_budget = dict(entries)
    for ours in (entry for entry in entries if entry.method in methods):
        compared = methods[: methods.index(ours.method) + 1]
        rivals = [
            entry
            for entry in entries
            if entry.method not in compared and entry.budget >= min(ours.budget, largest_budget[entry.method])
        ]
        for rival in rivals:
            by_task = [paired_difference(of_task.get(ours, {}), of_task.get(rival, {})) for of_task in tasks.values()]
            if mean := _mean_difference(list(filter(None, by_task))):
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


def plot(groups, path, calls):
    """Draws the test score against `calls`, a key of `CALLS_LABELS`. A task has a panel, and a method has a line."""
    tasks = {f"{task}\n{group}": entries for group, rows in groups.items() for task, entries in _grouped(rows).items()}
    methods = sorted({entry.method for entries in tasks.values() for entry in entries})
    columns, panel_rows = min(len(tasks), PANELS_IN_A_ROW), ceil(len(tasks) / PANELS_IN_A_ROW)
    figure = Figure(figsize=(3.2 * max(columns, 2), 3.2 * panel_rows + 0.6), layout="constrained")
    lines = {}
    for number, (title, entries) in enumerate(tasks.items(), 1):
        panel = figure.add_subplot(panel_rows, columns, number)
        for index, method in enumerate(methods):
            by_budget = [runs.values() for entry, runs in entries.items() if entry.method == method]
            lines[method] = _draw_method(panel, by_budget, calls, index)
        lines["first prompt"] = panel.axhline(_first_score(entries), color="grey", linestyle=":")
        most_calls = max(row[calls] for runs in entries.values() for row in runs.values())
        panel.set(title=title, xlabel=CALLS_LABELS[calls], xlim=(-0.05 * most_calls, 1.05 * most_calls))
    figure.supylabel("Test score: mean and range of seeds")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=len(lines))
    figure.savefig(path)


def _draw_method(panel, runs_by_budget, calls, index):
    positions = [fmean(run[calls] for run in runs) for runs in runs_by_budget]
    scores = [[run["score"] for run in runs] for runs in runs_by_budget]
    color = f"C{index}"
    panel.vlines(positions, list(map(min, scores)), list(map(max, scores)), color=color, alpha=0.4)
    (line,) = panel.plot(positions, list(map(fmean, scores)), marker=MARKERS[index % len(MARKERS)], color=color)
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
