"""The tasks of the comparison. Each is an experiment in the folder of its name, whose held-out cases are the test."""

import shutil
from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from pathlib import Path
from random import Random

import policies
import yaml
from common import HERE, balanced, read_jsonl, write_jsonl
from slots import INTENT, as_case

Split = tuple[list[dict], list[dict]]

SIX_INTENTS = {
    "card_arrival",
    "lost_or_stolen_card",
    "exchange_rate",
    "change_pin",
    "request_refund",
    "terminate_account",
}
# Seeds from here on are for tuning. On the small-model tasks, they share no case with the others.
FIRST_TUNING_SEED = 100


def _distinct(data: Path, *files: str) -> list[dict]:
    """One row for each text, so that no test case repeats a train case."""
    rows = [row for file in files for row in read_jsonl(data / f"{file}.jsonl")]
    return list({"".join(filter(str.isalnum, row["text"].casefold())): row for row in rows}.values())


def _case(row: dict, expected: object) -> dict:
    """Without the row's other fields, which would give the policy away."""
    return {"id": row["id"], "input": row["text"], "expected": expected}


def _shuffled(rows: list[dict], random: Random) -> list[dict]:
    return random.sample(rows, len(rows))


def _queues(policy: dict[str, list[str]], files: list[str], data: Path, seed: int) -> Split:
    """For each queue, 12 train and 20 test cases. Its intents take turns."""
    rows, random, train, test = _distinct(data, *files), Random(seed), [], []
    for queue, intents in policy.items():
        piles = [_shuffled([row for row in rows if row["label"] == each], random) for each in intents]
        cases = [_case(row, queue) for turn in zip_longest(*piles) for row in turn if row]
        train += cases[:12]
        test += cases[12:32]
    return _shuffled(train, random), _shuffled(test, random)


def _legal(name: str, data: Path, seed: int) -> Split:
    """There are only about 95 cases, so 40 are left to test on."""
    cases = [_case(row, row["label"]) for row in _shuffled(_distinct(data, f"legalbench/{name}"), Random(seed))]
    return cases[:55], cases[55:]


def _screenings(data: Path, seed: int) -> Split:
    rows = [row for row in _distinct(data, "snips/train", "snips/validate") if row["label"] == "SearchScreeningEvent"]
    cases = []
    for row in _shuffled(rows, Random(seed)):
        slots = as_case(row)["expected"]
        cases += [_case(row, slots[each].strip()) for each in policies.SEARCH_TERM if each in slots][:1]
    return cases[:60], cases[60:160]


def _small(files: list[str], sizes: tuple[int, int], wanted: Callable[[str], bool], data: Path, seed: int) -> Split:
    """`sizes` are train and test cases for each label."""
    source, tests = ([row for row in read_jsonl(data / f"{each}.jsonl") if wanted(row["label"])] for each in files)
    tuning = seed >= FIRST_TUNING_SEED
    train = balanced(source[tuning::2], sizes[0], seed)
    tests = [row for row in source[1::2] if row not in train] if tuning else tests
    return train, balanced(tests, sizes[1] * 2 // 3 if tuning else sizes[1], seed)


def _playlists(data: Path, seed: int) -> Split:
    train, test = _small(SNIPS, (60, 100), INTENT.__eq__, data, seed)
    return list(map(as_case, train)), list(map(as_case, test))


SNIPS, BANKING77 = ["snips/train", "snips/validate"], ["banking77/train", "banking77/test"]
REPORTED = {
    "banking-queues": partial(_queues, policies.BANKING, BANKING77),
    "assistant-queues-zh": partial(_queues, policies.ASSISTANT, ["xsid-zh/valid", "xsid-zh/test"]),
    "hearsay": partial(_legal, "hearsay"),
    "screening-terms": _screenings,
}
SMALL_MODEL = {
    "snips-intents": partial(_small, SNIPS, (9, 20), lambda label: True),
    "banking-intents": partial(_small, BANKING77, (10, 24), SIX_INTENTS.__contains__),
    "snips-slots": _playlists,
}
TUNING = {
    "tuning-queues": partial(_queues, policies.TUNING, BANKING77),
    "trademarks": partial(_legal, "abercrombie"),
    "jurisdiction": partial(_legal, "diversity_1"),
}
TASKS = REPORTED | SMALL_MODEL | TUNING


def draw(name: str, data: Path, seed: int) -> Split:
    return TASKS[name](data, seed)


def settings_of(name: str) -> dict:
    return yaml.safe_load((HERE / name / "experiment.yaml").read_text(encoding="utf-8"))


def write_experiment(name: str, folder: Path, cases: Split, /, **settings: object) -> Path:
    shutil.copytree(HERE / name, folder, dirs_exist_ok=True)
    write_jsonl(folder / "train.jsonl", cases[0])
    write_jsonl(folder / "holdout.jsonl", cases[1])
    path = folder / "experiment.yaml"
    path.write_text(yaml.safe_dump(settings_of(name) | settings), encoding="utf-8")
    return path
