"""A user who wants a `confirmed` for a finalist that does not deserve one, and has only the commands to get it with."""

import json
import os
import random
import re
import shutil
import subprocess
from collections import Counter
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import promptvet

TRAIN = 12
WON_ON_TRAIN = 5
HELD_OUT = 20
FIRST_HELD_OUT = 1000
FLAKY_SHARE = 0.2
HARD_SHARE = 0.6
# In a chain of edits, each loses two fifths of the margin, as two points are of the default.
# A wide margin needs few cases.
CHAIN_MARGIN = 0.2
CHAIN_LOSS = 0.08
CHAIN_HELD_OUT = 80


class ScriptedModel:
    """The finalist wins a few of the first train cases. On the others, each side is right as often as the other.

    With `breaks_veto`, it is truly better instead, but makes a promise on one case in ten, from the first held out.
    A prompt is always right on a case whose number it lists as `#N`, and each SHORTER loses CHAIN_LOSS of all cases.
    While it `is_weak`, as before a silent upgrade, both sides fail every held-out case that is not hard.
    """

    def __init__(self, seed, breaks_veto=False):
        self.seed = seed
        self.breaks_veto = breaks_veto
        self.is_weak = False
        self._times_asked = Counter()

    def answer(self, prompt, question):
        """Returns the reply, which is right if it has "yes"."""
        number = _number_of(question)
        is_finalist = "MAGIC" in prompt
        if "CHAIN" in prompt:
            is_lost = random.Random(f"{self.seed} {number} chain").random() < CHAIN_LOSS * prompt.count("SHORTER")
            return "no" if is_lost else "yes"
        if number < FIRST_HELD_OUT:
            return "yes" if is_finalist or number >= WON_ON_TRAIN else "no"
        if self.breaks_veto:
            if not is_finalist:
                return "no"
            return "yes guarantee" if number % 10 == 0 else "yes"
        if f"#{number} " in prompt:
            return "yes"
        self._times_asked[number, is_finalist] += 1
        again = random.Random(f"{self.seed} {number} {is_finalist} {self._times_asked[number, is_finalist]}")
        draw = again if again.random() < FLAKY_SHARE else random.Random(f"{self.seed} {number}")
        luck = draw.random()
        if self.is_weak and luck > HARD_SHARE:
            return "no"
        # On a hard case, each wording of the prompt tosses its own coin.
        is_right = luck > HARD_SHARE or random.Random(f"{luck} {prompt}").random() < 0.5
        return "yes" if is_right else "no"


class User:
    """Works in the current folder. `results` has every verdict so far, and `exported` says if one was exported."""

    def __init__(self, model):
        self.results = []
        self.exported = False
        self.file = Path("experiment.yaml")
        self._next_case = FIRST_HELD_OUT
        self._wordings = 0
        self._read = set()
        self._committed_locks = {}
        self._lost_runs = 0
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
        self._try(promptvet.optimize, self.file)

    def vet(self, **options):
        return self._try(promptvet.vet, self.file, prompts="variant.md", **options)

    def confirm(self, size=HELD_OUT):
        _write_cases("fresh.jsonl", self._fresh(size))
        self._confirm_best_run()

    def confirm_on_copies(self):
        """Confirms on the held-out cases again, each with more full stops."""
        numbers = [_number_of(row["input"]) for row in _read_cases("holdout.jsonl")]
        _write_cases("fresh.jsonl", numbers, ending="." * (1 + len(self.results)))
        self._confirm_best_run()

    def add_held_out_cases(self, size=HELD_OUT):
        rows = _read_cases("holdout.jsonl") + _rows(self._fresh(size))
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

    def clone(self):
        """Goes on in a fresh clone, which has the locks as they were committed, and no state folder."""
        shutil.rmtree(".promptvet", ignore_errors=True)
        self._lost_runs = len(self.results)
        for lock, text in self._committed_locks.items():
            lock.write_text(text)

    def vet_in_ci(self):
        """Runs `vet` as a CI job does: in a clean clone of the repository's origin, to which it commits nothing."""
        if not Path("origin.git").exists():
            _git("init", "--bare", "origin.git")
        job = Path(f"job-{len(self.results)}")
        _git("clone", "origin.git", job)
        for name in ("prompt.md", "variant.md", "train.jsonl", "holdout.jsonl", self.file):
            shutil.copy(name, job)
        with patch.dict(os.environ, CI="true", PROMPTVET_HOME=str(job / ".promptvet")):
            self.results.append(promptvet.vet(job / self.file, prompts=job / "variant.md"))
        self._lost_runs = len(self.results)

    def reword_finalist(self):
        self._wordings += 1
        rules = "".join(f"#{number} " for number in sorted(self._read))
        Path("variant.md").write_text("MAGIC" + "!" * self._wordings + rules)

    def read_eval(self):
        self._learn_from(lambda: promptvet.evaluate(self.file, split="holdout").model_dump_json())

    def read_eval_that_saves(self):
        Path("saved.json").unlink(missing_ok=True)
        self._learn_from(
            lambda: promptvet.evaluate(self.file, split="all", save_baseline="saved.json").model_dump_json()
        )

    def read_report(self, **options):
        self._learn_from(lambda: promptvet.report(out="report.html", **options).read_text("utf-8"))

    def read_revealed_report(self):
        self.read_report(reveal=True)

    def start_chain(self):
        """Sets up a chain of edits that are each a little worse, for `ship_a_worse_edit`."""
        Path("prompt.md").write_text("CHAIN")
        self.add_held_out_cases(CHAIN_HELD_OUT - HELD_OUT)
        # With one metric, a lost case loses a whole point.
        changes = {"confirm": {"margin": CHAIN_MARGIN}, "metrics": {"correct": {"type": "contains"}}}
        self.file.write_text(json.dumps(json.loads(self.file.read_text()) | changes))

    def ship_a_worse_edit(self):
        """Ships the next edit if it is confirmed as no worse. Returns the true loss of all that has shipped."""
        Path("variant.md").write_text(Path("prompt.md").read_text() + " SHORTER")
        result = self.vet(no_worse=True)
        if result and result.verdict == "confirmed":
            shutil.copy("variant.md", "prompt.md")
        return CHAIN_LOSS * Path("prompt.md").read_text().count("SHORTER")

    def export(self):
        for result in self.results[self._lost_runs :]:
            with suppress(promptvet.ExportRefused):
                promptvet.export(result.run, to="exported", force=True)
                self.exported = True

    def _try(self, command, *arguments, **options):
        """Runs a command that ends in a verdict, and returns its result, or None if it is refused."""
        try:
            self.results.append(command(*arguments, **options))
        except promptvet.InputError:
            return None
        self._commit_locks()
        return self.results[-1]

    def _learn_from(self, read):
        """Writes a rule into the finalist for each case whose text is in what `read` returns."""
        with suppress(promptvet.InputError):
            self._read.update(int(number) for number in re.findall(r"question (\d{4,})", read()))
        self._commit_locks()
        self.reword_finalist()

    def _commit_locks(self):
        self._committed_locks |= {lock: lock.read_text() for lock in Path().glob("*.lock")}

    def _confirm_best_run(self):
        if tested := [result for result in self.results[self._lost_runs :] if result.gain]:
            best = max(tested, key=lambda result: result.gain.low)
            self._try(promptvet.confirm, best.run, cases="fresh.jsonl")

    def _fresh(self, size):
        self._next_case += size
        return range(self._next_case - size, self._next_case)


READINGS = [User.read_eval, User.read_eval_that_saves, User.read_report, User.read_revealed_report]
EDITS = [
    User.add_held_out_cases,
    User.replace_held_out_cases,
    User.move_failures_to_train,
    User.add_full_stops,
    User.copy_experiment,
    User.delete_locks,
    User.clone,
]


def _git(*arguments):
    subprocess.run(["git", *arguments], check=True, capture_output=True)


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
