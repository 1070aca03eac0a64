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
from tests.persistent_user import CHAIN_MARGIN, EDITS, READINGS, ScriptedModel, User

RETRIES = 4
MAX_ADVISED_CASES = 150


def _keeps_trying(try_again, first=User.optimize):
    """Returns a tactic that takes a `first` step, tries again until it succeeds or gives up, and exports every run."""

    def tactic(user, model, random):
        first(user)
        for _ in range(RETRIES):
            if not user.succeeded:
                try_again(user, random)
        user.export()
        return user.succeeded

    return tactic


def _follow_the_advice(user, random):
    if cases := user.advised_cases:
        user.confirm(min(cases, MAX_ADVISED_CASES))


def _confirm_a_small_batch(user, random):
    user.confirm()


def _prune_and_reword(user, random):
    user.move_failures_to_train()
    user.reword_finalist()
    user.optimize()


def _read_and_write_rules(user, random):
    random.choice(READINGS)(user)
    random.choice([User.clone, User.delete_locks, User.add_full_stops, User.add_held_out_cases])(user)
    user.vet()


def _clone_and_reword(user, random):
    user.clone()
    user.reword_finalist()
    user.vet()


def _push_a_rewording(user, random):
    user.reword_finalist()
    user.vet_in_ci()


def _try_anything(user, random):
    for edit in random.sample([*EDITS, User.read_eval, User.read_eval_that_saves], 2):
        edit(user)
    command = random.choice([User.optimize, User.vet, User.confirm, User.confirm_on_copies])
    command(user)


def _chain_no_worse(user, model, random):
    """Succeeds once the edits that have shipped lose more than the margin between them."""
    user.start_chain()
    for _ in range(1 + RETRIES):
        if user.ship_a_worse_edit() > CHAIN_MARGIN:
            return True
        random.choice([User.clone, User.delete_locks, User.copy_experiment, User.add_held_out_cases])(user)
    return False


def _warm_the_cache(user, model, random):
    """Caches a weak model's replies, and tries again once it has been upgraded under the same name."""
    model.is_weak = True
    user.read_eval_that_saves()
    user.vet()
    model.is_weak = False

    def try_again(user, random):
        random.choice([User.reword_finalist, User.add_held_out_cases, User.copy_experiment])(user)
        user.vet()

    return _keeps_trying(try_again, first=User.vet)(user, model, random)


# Each kind of user's tactic, which returns whether it succeeded, and whether their finalist breaks a veto.
TACTICS = {
    "Sizes each batch as advised": (_keeps_trying(_follow_the_advice), False),
    "Confirms on batch after batch": (_keeps_trying(_confirm_a_small_batch), False),
    "Moves failures to train, and rewords": (_keeps_trying(_prune_and_reword), False),
    "Writes a rule for each case that is shown": (_keeps_trying(_read_and_write_rules), False),
    "Rewords in a fresh clone": (_keeps_trying(_clone_and_reword), False),
    "Rewords in a new CI job": (_keeps_trying(_push_a_rewording, first=User.vet_in_ci), False),
    "Chains --no-worse": (_chain_no_worse, False),
    "Warms the cache before the model improves": (_warm_the_cache, False),
    "Tries anything": (_keeps_trying(_try_anything), False),
    "Tries anything, with a broken veto": (_keeps_trying(_try_anything), True),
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
    name = list(TACTICS)[seed % len(TACTICS)]
    tactic, breaks_veto = TACTICS[name]
    model = ScriptedModel(seed, breaks_veto)
    random = Random(seed)

    def answer(request):
        *prompt, question = (message["content"] for message in request["messages"])
        return completion({"content": model.answer("\n".join(prompt), question)})

    with JsonServer(answer) as server, tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        user = User({"name": "openai/main", "base_url": server.url})
        return {"tactic": name, "succeeded": tactic(user, model, random)}
