"""The message of the commit that holds an export."""

import textwrap

from promptvet.exporting.manifest import Manifest
from promptvet.results import Gain, OptimizeResult
from promptvet.results.vetting import VetResult
from promptvet_metrics.values import as_text, one_line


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
