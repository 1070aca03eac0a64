"""How often a user who keeps trying gets a `confirmed` that is false. Every step is one of promptvet's commands."""

import contextlib
import json
import logging
import random
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest.mock import Mock

from common import HERE, arguments, read_jsonl

from promptvet.runs import session
from promptvet.runs.tracking import launcher

sys.path.append(str(HERE.parents[1] / "tests"))
from persistent_user import EDITS, User, World
from support import ChatServer

USERS = 2000
STEPS = 4
MOST_ADVISED_CASES = 150


def as_advised(user: User, draw: random.Random) -> None:
    if cases := user.advised_cases:
        user.confirm(min(cases, MOST_ADVISED_CASES))


def small_batches(user: User, draw: random.Random) -> None:
    user.confirm()


def prune_and_reword(user: User, draw: random.Random) -> None:
    user.move_failures_to_train()
    user.reword_finalist()
    user.optimize()


def anything(user: User, draw: random.Random) -> None:
    for edit in draw.sample(EDITS, 2):
        edit(user)
    draw.choice([User.optimize, User.optimize, User.confirm, User.confirm_on_copies])(user)


# Each with its way of trying again, and whether the finalist breaks a veto.
HABITS = {
    "Sizes each batch as advised": (as_advised, False),
    "Confirms on batch after batch": (small_batches, False),
    "Moves failures to train, and rewords": (prune_and_reword, False),
    "Tries anything": (anything, False),
    "Tries anything, with a broken veto": (anything, True),
}


def play(seed: int, server: ChatServer) -> dict:
    habit = list(HABITS)[seed % len(HABITS)]
    try_again, breaks_veto = HABITS[habit]
    world, draw = World(seed, breaks_veto), random.Random(seed)
    server.script = lambda request: world.answer(request.prompt, request.question)
    server.requests.clear()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        user = User({"name": "openai/main", "base_url": server.url})
        user.optimize()
        for _ in range(STEPS):
            if not user.succeeded:
                try_again(user, draw)
        user.export()
    return {"habit": habit, "succeeded": user.succeeded}


def run(saved: Path) -> None:
    saved.touch()
    with ChatServer() as server, saved.open("a", encoding="utf-8") as log:
        for seed in range(len(read_jsonl(saved)), USERS):
            print(json.dumps(play(seed, server)), file=log, flush=True)
    outcomes = defaultdict(list)
    for each in read_jsonl(saved):
        outcomes[each["habit"]].append(each["succeeded"])
    outcomes["All"] = [one for each in outcomes.values() for one in each]
    print("| The user | Users | Succeed |\n|---|---|---|")
    for habit, each in outcomes.items():
        print(f"| {habit} | {len(each):,} | {sum(each) / len(each):.1%} |")


if __name__ == "__main__":
    work = arguments(__doc__, seeds=[], data=False).work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    logging.disable(logging.WARNING)
    session.Mirror = launcher.Mirror = Mock()
    run(work / "persistence.jsonl")
