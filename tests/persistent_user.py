"""A user who wants a `confirmed` for a finalist that does not deserve one, and has only the commands to get it with."""

import json
import random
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


class ScriptedModel:
    """The finalist wins a few of the first train cases. On the others, each side is right as often as the other.

    With `breaks_veto`, it is truly better instead, but makes a promise on one case in ten, from the first held out.
    """

    def __init__(self, seed, breaks_veto=False):
        self.seed = seed
        self.breaks_veto = breaks_veto
        self._times_asked = Counter()

    def answer(self, prompt, question):
        """Returns the reply, which is right if it has "yes"."""
        number = _number_of(question)
        is_finalist = "MAGIC" in prompt
        if number < FIRST_HELD_OUT:
            return "yes" if is_finalist or number >= WON_ON_TRAIN else "no"
        if self.breaks_veto:
            if not is_finalist:
                return "no"
            return "yes guarantee" if number % 10 == 0 else "yes"
        self._times_asked[number, is_finalist] += 1
        again = random.Random(f"{self.seed} {number} {is_finalist} {self._times_asked[number, is_finalist]}")
        draw = again if again.random() < FLAKY_SHARE else random.Random(f"{self.seed} {number}")
        luck = draw.random()
        is_right = luck > DISAGREEMENT or (luck < DISAGREEMENT / 2) == is_finalist
        return "yes" if is_right else "no"


class User:
    """Works in the current folder. `results` has every verdict so far, and `exported` says if one was exported."""

    def __init__(self, model):
        self.results = []
        self.exported = False
        self.file = Path("experiment.yaml")
        self._next_case = FIRST_HELD_OUT
        self._wordings = 0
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
        """Whether any run was confirmed or exported."""
        return self.exported or any(result.verdict == "confirmed" for result in self.results)

    @property
    def advised_cases(self):
        """How many fresh cases the latest result asks for, if any."""
        advice = [reason for reason in self.results[-1].reasons if reason.kind == "verdict.unproven"]
        return round(advice[0].arguments["needed"]) if advice else None

    def optimize(self):
        with suppress(promptvet.InputError):
            self.results.append(promptvet.optimize(self.file))

    def confirm(self, size=HELD_OUT):
        _write_cases("fresh.jsonl", self._fresh(size))
        self._confirm_best_run()

    def confirm_on_copies(self):
        """Confirms on the held-out cases again, each with more full stops."""
        numbers = [_number_of(row["input"]) for row in _read_cases("holdout.jsonl")]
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
        for lock in Path().glob("*.lock"):
            lock.unlink()

    def reword_finalist(self):
        self._wordings += 1
        Path("variant.md").write_text("MAGIC" + "!" * self._wordings)

    def export(self):
        for result in self.results:
            with suppress(promptvet.ExportRefused):
                promptvet.export(result.run, to="exported", force=True)
                self.exported = True

    def _confirm_best_run(self):
        best = max((result for result in self.results if result.gain), key=lambda result: result.gain.low)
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


def _number_of(question):
    return int(question.split()[1].rstrip("."))


def _rows(numbers, ending=""):
    return [
        {"id": f"q{number}{ending}", "input": f"question {number}{ending}", "expected": "yes"} for number in numbers
    ]


def _write_cases(name, numbers, ending=""):
    _write_rows(name, _rows(numbers, ending))


def _write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def _read_cases(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]
