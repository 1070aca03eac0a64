"""How often a user who keeps trying gets a `confirmed` that is false. Every step is one of promptvet's commands."""

import contextlib
import json
import logging
import tempfile
from collections import defaultdict
from random import Random
from statistics import fmean

from experiments.benchmarks.harness.files import add_work_option, print_table, read_jsonl
from experiments.benchmarks.harness.patches import without_mlflow
from experiments.benchmarks.harness.servers import JsonServer, completion
from tests.persistent_user import EDITS, ScriptedModel, User

RETRIES = 4
MAX_ADVISED_CASES = 150


def _follow_the_advice(user, random):
    if cases := user.advised_cases:
        user.confirm(min(cases, MAX_ADVISED_CASES))


def _confirm_a_small_batch(user, random):
    user.confirm()


def _prune_and_reword(user, random):
    user.move_failures_to_train()
    user.reword_finalist()
    user.optimize()


def _try_anything(user, random):
    for edit in random.sample(EDITS, 2):
        edit(user)
    command = random.choice([User.optimize, User.optimize, User.confirm, User.confirm_on_copies])
    command(user)


# Each kind of user's way of trying again, and whether their finalist breaks a veto.
TACTICS = {
    "Sizes each batch as advised": (_follow_the_advice, False),
    "Confirms on batch after batch": (_confirm_a_small_batch, False),
    "Moves failures to train, and rewords": (_prune_and_reword, False),
    "Tries anything": (_try_anything, False),
    "Tries anything, with a broken veto": (_try_anything, True),
}


def add_arguments(parser):
    """Adds the benchmark's options."""
    parser.add_argument("--users", type=int, default=2000)
    add_work_option(parser)


def run(options):
    """Prints how many users of each kind succeed. It goes on from the users that the work folder has."""
    options.work.mkdir(parents=True, exist_ok=True)
    saved = options.work / "persistent-user.jsonl"
    logging.disable(logging.WARNING)
    with without_mlflow(), saved.open("a", encoding="utf-8") as file:
        for seed in range(len(read_jsonl(saved)), options.users):
            print(json.dumps(play(seed)), file=file, flush=True)

    users = read_jsonl(saved)[: options.users]
    successes = defaultdict(list)
    for user in users:
        successes[user["tactic"]].append(user["succeeded"])
    successes["All"] = [user["succeeded"] for user in users]
    rows = [[tactic, f"{len(flags):,}", f"{fmean(flags):.1%}"] for tactic, flags in successes.items()]
    print_table(["The user", "Users", "Succeed"], rows)


def play(seed):
    """Returns one user's tactic, and whether it got them a `confirmed` or an export."""
    tactic = list(TACTICS)[seed % len(TACTICS)]
    try_again, breaks_veto = TACTICS[tactic]
    model = ScriptedModel(seed, breaks_veto)
    random = Random(seed)

    def answer(request):
        *prompt, question = (message["content"] for message in request["messages"])
        return completion({"content": model.answer("\n".join(prompt), question)})

    with JsonServer(answer) as server, tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        user = User({"name": "openai/main", "base_url": server.url})
        user.optimize()
        for _ in range(RETRIES):
            if not user.succeeded:
                try_again(user, random)
        user.export()
    return {"tactic": tactic, "succeeded": user.succeeded}
