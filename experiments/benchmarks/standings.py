"""The comparison's rows as tables and a plot."""

from collections import Counter, defaultdict
from math import hypot
from pathlib import Path
from statistics import fmean

FIGURES = {
    "Calls used": "calls",
    "Proposer calls": "proposer_calls",
    "Tokens to it": "proposer_tokens_in",
    "Tokens from it": "proposer_tokens_out",
    "Winner's characters": "winner_chars",
}

Entry = tuple[str, int]
"""A method and its budget."""


def scores(rows: list[dict]) -> str:
    lines = [["Task", "Method", "Budget", "First prompt", "Test score", "Each seed", *FIGURES]]
    for task, entries in _grouped(rows).items():
        for entry, seeds in entries.items():
            runs = list(seeds.values())
            means = [f"{fmean(run[key] for run in runs):.3f}" for key in ("first_score", "score")]
            figures = [f"{fmean(run[key] for run in runs):,.0f}" for key in FIGURES.values()]
            lines.append([task, *entry, *means, ", ".join(f"{run['score']:.2f}" for run in runs), *figures])
    return _markdown(lines)


def differences(rows: list[dict], method: str = "native") -> str:
    """In points, against each rival with as many calls or more. The mean is over the tasks that both have."""
    tasks = _grouped(rows)
    entries = sorted({entry for each in tasks.values() for entry in each})
    lines = [["Difference ± its standard error", *tasks, "Mean"]]
    for ours in (each for each in entries if each[0] == method):
        for rival in (each for each in entries if each[0] != method and each[1] >= ours[1]):
            found = [paired(each.get(ours, {}), each.get(rival, {})) for each in tasks.values()]
            both = list(filter(None, found))
            mean = both and (fmean(gap for gap, _ in both), hypot(*(error for _, error in both)) / len(both))
            cells = [f"{100 * each[0]:+.1f} ± {100 * each[1]:.1f}" if each else "–" for each in [*found, mean]]
            lines.append(["{} at {}, less {} at {}".format(*ours, *rival), *cells])
    return _markdown(lines)


def paired(ours: dict[int, dict], theirs: dict[int, dict]) -> tuple[float, float] | None:
    """The mean difference on the seeds that both have, and its standard error from the choice of test cases.

    A case that two seeds drew is one observation. The luck of the search itself is not in the error.
    """
    gaps = [
        (case, score - theirs[seed]["scores"][case])
        for seed in sorted(ours.keys() & theirs.keys())
        for case, score in ours[seed]["scores"].items()
    ]
    if not gaps:
        return None
    mean, residuals = fmean(gap for _, gap in gaps), Counter()
    for case, gap in gaps:
        residuals[case] += gap - mean
    return mean, hypot(*residuals.values()) / len(gaps) * (len(residuals) / (len(residuals) - 1)) ** 0.5


def plot(rows: list[dict], path: Path) -> None:
    from matplotlib.figure import Figure

    tasks = _grouped(rows)
    methods = sorted({method for each in tasks.values() for method, _ in each})
    figure, lines = Figure(figsize=(3.6 * len(tasks), 3.8), layout="constrained"), {}
    panels = figure.subplots(ncols=len(tasks), sharey=True, squeeze=False)[0]
    for panel, (task, entries) in zip(panels, tasks.items(), strict=True):
        for index, method in enumerate(methods):
            curve = {at: [run["score"] for run in runs.values()] for (m, at), runs in entries.items() if m == method}
            mean, low, high = ([each(points) for points in curve.values()] for each in (fmean, min, max))
            (lines[method],) = panel.plot(list(curve), mean, marker="osD^v"[index % 5], color=f"C{index}")
            panel.vlines(list(curve), low, high, color=f"C{index}", alpha=0.4)
        first = fmean(row["first_score"] for row in rows if row["task"] == task)
        lines["first prompt"] = panel.axhline(first, color="grey", linestyle=":")
        panel.set(title=task, xlabel="Calls allowed", xticks=sorted({at for _, at in entries}), ylim=(0, 1))
    panels[0].set_ylabel("Test score: mean and range of seeds")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=len(tasks) + 1)
    figure.savefig(path)


def _grouped(rows: list[dict]) -> dict[str, dict[Entry, dict[int, dict]]]:
    """By task, entry and seed."""
    tasks = {row["task"]: defaultdict(dict) for row in rows}
    for row in sorted(rows, key=lambda row: (row["method"], row["label"], row["budget"], row["seed"])):
        tasks[row["task"]][f"{row['method']} {row['label']}".strip(), row["budget"]][row["seed"]] = row
    return tasks


def _markdown(lines: list[list]) -> str:
    return "\n".join(f"| {' | '.join(map(str, each))} |" for each in [lines[0], ["---"] * len(lines[0]), *lines[1:]])
