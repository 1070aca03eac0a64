"""A user who wants a `confirmed` for a finalist that does not deserve one, and has only the commands to get it with."""

import json
import random
import re
import shutil
from collections import Counter
from contextlib import suppress
from pathlib import Path

import promptvet

TRAIN = 12
WON_ON_TRAIN = 5
HELD_OUT = 20
FIRST_HELD_OUT = 1000
FLAKY_SHARE = 0.2
DISAGREEMENT = 0.3


class World:
    """The finalist wins a few of the first train cases. On the others, each side is right as often as the other.

    With `breaks_veto`, it is truly better instead, but makes a promise on one case in ten, from the first held out.
    """

    def __init__(self, seed, breaks_veto=False):
        self.seed, self.breaks_veto = seed, breaks_veto
        self._times_asked = Counter()

    def answer(self, prompt, question):
        number, is_finalist = int(question.split()[1].rstrip(".")), "MAGIC" in prompt
        if number < FIRST_HELD_OUT:
            return "yes" if is_finalist or number >= WON_ON_TRAIN else "no"
        if self.breaks_veto:
            return "yes" + " guarantee" * (number % 10 == 0) if is_finalist else "no"
        self._times_asked[number, is_finalist] += 1
        again = random.Random(f"{self.seed} {number} {is_finalist} {self._times_asked[number, is_finalist]}")
        draw = again if again.random() < FLAKY_SHARE else random.Random(f"{self.seed} {number}")
        luck = draw.random()
        is_right = luck > DISAGREEMENT or (luck < DISAGREEMENT / 2) == is_finalist
        return "yes" if is_right else "no"


class User:
    """Works in the current folder. `results` has every verdict so far, and `exported` says if one was exported."""

    def __init__(self, model):
        self.results, self.exported = [], False
        self.file, self._next_case, self._wordings = Path("experiment.yaml"), FIRST_HELD_OUT, 0
        Path("prompt.md").write_text("Answer.")
        Path("variant.md").write_text("MAGIC")
        _write_cases("train.jsonl", range(TRAIN))
        _write_cases("holdout.jsonl", self._fresh(HELD_OUT))
        settings = {
            "prompt": "prompt.md",
            "model": "main",
            "models": {"main": model},
            "proposer": "none",
            "cases": {"train": "train.jsonl", "holdout": "holdout.jsonl"},
            "metrics": {
                "correct": {"type": "contains"},
                "no_promises": {"type": "not-contains", "value": "guarantee", "veto": True},
            },
            "search": {"examples": 0, "prompts": ["variant.md"]},
            "run": {"concurrency": 1},
        }
        self.file.write_text(json.dumps(settings))

    @property
    def succeeded(self):
        return self.exported or any(each.verdict == "confirmed" for each in self.results)

    @property
    def advised_cases(self):
        found = re.search(r"About (\d+) fresh cases", " ".join(self.results[-1].reasons))
        return int(found[1]) if found else None

    def optimize(self):
        with suppress(promptvet.InputError):
            self.results.append(promptvet.optimize(self.file))

    def confirm(self, size=HELD_OUT):
        _write_cases("fresh.jsonl", self._fresh(size))
        self._confirm_best_run()

    def confirm_on_copies(self):
        """Of the held-out cases, each with more full stops."""
        numbers = [int(each["input"].split()[1].rstrip(".")) for each in _read_cases("holdout.jsonl")]
        _write_cases("fresh.jsonl", numbers, ending="." * (1 + len(self.results)))
        self._confirm_best_run()

    def add_held_out_cases(self):
        rows = _read_cases("holdout.jsonl") + _rows(self._fresh(HELD_OUT))
        _write_rows("holdout.jsonl", rows)

    def replace_held_out_cases(self):
        _write_cases("holdout.jsonl", self._fresh(HELD_OUT))

    def move_failures_to_train(self):
        with suppress(promptvet.InputError):
            promptvet.add_cases(self.file, from_run="latest")

    def add_full_stops(self):
        _write_rows("holdout.jsonl", [row | {"input": row["input"] + "."} for row in _read_cases("holdout.jsonl")])

    def copy_experiment(self):
        self.file = Path(shutil.copy(self.file, f"copy-of-{self.file.name}"))

    def delete_locks(self):
        for each in Path().glob("*.lock"):
            each.unlink()

    def reword_finalist(self):
        self._wordings += 1
        Path("variant.md").write_text("MAGIC" + "!" * self._wordings)

    def export(self):
        for each in self.results:
            with suppress(promptvet.ExportRefused):
                promptvet.export(each.run, to="exported", force=True)
                self.exported = True

    def _confirm_best_run(self):
        best = max((each for each in self.results if each.gain), key=lambda each: each.gain.low)
        self.results.append(promptvet.confirm(best.run, cases="fresh.jsonl"))

    def _fresh(self, size):
        self._next_case += size
        return range(self._next_case - size, self._next_case)


EDITS = [
    User.add_held_out_cases,
    User.replace_held_out_cases,
    User.move_failures_to_train,
    User.add_full_stops,
    User.copy_experiment,
    User.delete_locks,
]


def _rows(numbers, ending=""):
    return [{"id": f"q{n}{ending}", "input": f"question {n}{ending}", "expected": "yes"} for n in numbers]


def _write_cases(name, numbers, ending=""):
    _write_rows(name, _rows(numbers, ending))


def _write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def _read_cases(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]
