"""The benchmarks' tasks, and how their cases are drawn from public data.

Each task is the experiment in the folder of its name. Its held-out cases are the test. A tuning task may have the
experiment of another.
"""

import shutil
from functools import partial
from itertools import zip_longest
from pathlib import Path
from random import Random
from typing import NamedTuple

import yaml

from experiments.benchmarks.harness.files import read_jsonl, write_jsonl

FOLDER = Path(__file__).parent
SNIPS = ("snips/train", "snips/validate")
BANKING77 = ("banking77/train", "banking77/test")
XSID = ("xsid-zh/valid", "xsid-zh/test")

# These policies decide the expected answers. The first prompts leave them out, and no model is ever shown them.
BANKING_QUEUES = {
    "cards": ["card_arrival", "card_about_to_expire", "contactless_not_working", "apple_pay_or_google_pay"],
    "security": ["lost_or_stolen_phone", "compromised_card", "card_swallowed", "transaction_charged_twice"],
    "payments": ["pending_transfer", "failed_transfer", "top_up_failed", "declined_card_payment"],
    "accounts": ["edit_personal_details", "change_pin", "verify_my_identity", "age_limit"],
    "retention": ["terminate_account", "card_payment_fee_charged", "transfer_fee_charged", "exchange_charge"],
}
ASSISTANT_QUEUES = {
    "日程": ["alarm/set_alarm", "reminder/set_reminder", "BookRestaurant"],
    "出行": ["weather/find", "SearchScreeningEvent"],
    "娱乐": ["PlayMusic", "SearchCreativeWork"],
    "资料": ["AddToPlaylist", "RateBook", "reminder/show_reminders", "alarm/show_alarms"],
    "人工": ["alarm/cancel_alarm", "reminder/cancel_reminder"],
}
# It shares no intent with BANKING_QUEUES, and so no case.
TUNING_QUEUES = {
    "cash": ["atm_support", "declined_cash_withdrawal", "cash_withdrawal_charge", "top_up_by_cash_or_cheque"],
    "travel": ["exchange_rate", "fiat_currency_support", "country_support", "card_acceptance"],
    "disputes": ["request_refund", "card_payment_not_recognised", "wrong_amount_of_cash_received", "cancel_transfer"],
    "sales": ["getting_spare_card", "get_disposable_virtual_card", "visa_or_mastercard", "automatic_top_up"],
    "compliance": ["verify_source_of_funds", "beneficiary_not_allowed", "top_up_limits", "pin_blocked"],
}
# The search term is the first of these slots that a request has.
SEARCH_TERM_SLOTS = ["location_name", "movie_name", "object_location_type", "movie_type", "object_type"]
# The rubric of `support-replies` has a rule for each.
SUPPORT_INTENTS = [
    "card_arrival",
    "lost_or_stolen_card",
    "card_swallowed",
    "pin_blocked",
    "transaction_charged_twice",
    "request_refund",
    "pending_transfer",
    "top_up_failed",
    "exchange_rate",
    "terminate_account",
]

BANKING_INTENTS = {
    "card_arrival",
    "lost_or_stolen_card",
    "exchange_rate",
    "change_pin",
    "request_refund",
    "terminate_account",
}


class Split(NamedTuple):
    """A task's cases, as the rows of its two case files."""

    train: list
    test: list


def draw(task, data, seed):
    """Returns a task's cases for this seed, from the folder of public data."""
    return TASKS[task](data, seed)


def settings_of(task):
    """Returns the content of a task's experiment file."""
    return yaml.safe_load((_folder_of(task) / "experiment.yaml").read_bytes())


def write_experiment(task, folder, split, /, **settings):
    """Copies a task into a folder with these cases. `settings` replace top-level keys of its experiment."""
    shutil.copytree(_folder_of(task), folder, dirs_exist_ok=True)
    write_jsonl(folder / "train.jsonl", split.train)
    write_jsonl(folder / "holdout.jsonl", split.test)
    (folder / "experiment.yaml").write_text(yaml.safe_dump(settings_of(task) | settings), encoding="utf-8")


def facility(data, seed, train_cases=100):
    """Returns the 200 support messages, shuffled and then split."""
    cases = []
    for row in read_jsonl(data / "facility" / "cases.jsonl"):
        categories = [name for name, applies in row["answer"]["categories"].items() if applies]
        cases.append(_case(row, row["answer"] | {"categories": categories}))
    Random(seed).shuffle(cases)
    return Split(cases[:train_cases], cases[train_cases:])


def _folder_of(task):
    return FOLDER / {"tuning-formula": "formula"}.get(task, task)


def _lawbench(data, seed):
    """Every seed has the same cases, in another order."""
    train, test = (_shuffled(_distinct_rows(data, [f"lawbench/{name}"]), Random(seed)) for name in ("train", "test"))
    return Split(*([_case(row, ";".join(row["charges"])) for row in rows] for rows in (train, test)))


def _formula(data, seed):
    return Split(_formula_cases("train", data, seed)[:200], _formula_cases("test", data, seed)[:100])


def _tuning_formula(data, seed):
    cases = _formula_cases("val", data, seed)
    return Split(cases[:120], cases[120:180])


def _formula_cases(name, data, seed):
    return [_case(row, row["answer"]) for row in _shuffled(_distinct_rows(data, [f"formula/{name}"]), Random(seed))]


def _support_replies(data, seed):
    """For each intent, 6 train and 10 test messages, with no expected answer."""
    random = Random(seed)
    rows = _shuffled(_distinct_rows(data, BANKING77), random)
    train, test = [], []
    for intent in SUPPORT_INTENTS:
        cases = [{"id": row["id"], "input": row["text"]} for row in rows if row["label"] == intent]
        train += cases[:6]
        test += cases[6:16]
    return Split(_shuffled(train, random), _shuffled(test, random))


def _queues(policy, files, data, seed):
    """For each queue, 12 train and 20 test cases. Its intents take turns."""
    rows = _distinct_rows(data, files)
    random = Random(seed)
    train, test = [], []
    for queue, intents in policy.items():
        by_intent = [_shuffled([row for row in rows if row["label"] == intent], random) for intent in intents]
        cases = [_case(row, queue) for turn in zip_longest(*by_intent) for row in turn if row]
        train += cases[:12]
        test += cases[12:32]
    return Split(_shuffled(train, random), _shuffled(test, random))


def _legalbench(name, data, seed):
    """There are only about 95 cases, so 40 are left to test on."""
    rows = _shuffled(_distinct_rows(data, [f"legalbench/{name}"]), Random(seed))
    cases = [_case(row, row["label"]) for row in rows]
    return Split(cases[:55], cases[55:])


def _screening_terms(data, seed):
    rows = [row for row in _distinct_rows(data, SNIPS) if row["label"] == "SearchScreeningEvent"]
    cases = []
    for row in _shuffled(rows, Random(seed)):
        slots = _slots(row)
        if terms := [slots[name] for name in SEARCH_TERM_SLOTS if name in slots]:
            cases.append(_case(row, terms[0].strip()))
    return Split(cases[:60], cases[60:160])


def _intents(files, data, seed, *, train_per_label, test_per_label, labels=None):
    """Train cases come from the first file and test cases from the second. By default every label is used."""
    train, test = (read_jsonl(data / f"{file}.jsonl") for file in files)
    if labels:
        train = [row for row in train if row["label"] in labels]
        test = [row for row in test if row["label"] in labels]
    # The odd rows are set aside for tuning the search, so that no published run shares a case with that.
    return Split(_balanced(train[::2], train_per_label, seed), _balanced(test, test_per_label, seed))


def _playlist_slots(data, seed):
    split = _intents(SNIPS, data, seed, train_per_label=60, test_per_label=100, labels={"AddToPlaylist"})
    train, test = ([_case(row, _slots(row)) for row in rows] for rows in split)
    return Split(train, test)


def _distinct_rows(data, files):
    """Returns one row for each text, so that no test case repeats a train case."""
    rows = [row for file in files for row in read_jsonl(data / f"{file}.jsonl")]
    by_letters = {"".join(filter(str.isalnum, row["text"].casefold())): row for row in rows}
    return list(by_letters.values())


def _balanced(rows, per_label, seed):
    random = Random(seed)
    sample = []
    for label in sorted({row["label"] for row in rows}):
        sample += random.sample([row for row in rows if row["label"] == label], per_label)
    return sample


def _shuffled(rows, random):
    return random.sample(rows, len(rows))


def _case(row, expected):
    """Leaves out the row's other fields, which would give the policy away."""
    return {"id": row["id"], "input": row["text"], "expected": expected}


def _slots(row):
    return {slot["slot"]: slot["value"] for slot in row["slots"]}


STRONG_AGENT_TASKS = {"lawbench": _lawbench, "formula": _formula, "facility": facility}
FRONTIER_PROPOSER_TASKS = {
    "banking-queues": partial(_queues, BANKING_QUEUES, BANKING77),
    "assistant-queues-zh": partial(_queues, ASSISTANT_QUEUES, XSID),
    "hearsay": partial(_legalbench, "hearsay"),
    "screening-terms": _screening_terms,
    "support-replies": _support_replies,
}
SMALL_PROPOSER_TASKS = {
    "snips-intents": partial(_intents, SNIPS, train_per_label=9, test_per_label=20),
    "banking-intents": partial(_intents, BANKING77, train_per_label=10, test_per_label=24, labels=BANKING_INTENTS),
    "snips-slots": _playlist_slots,
}
TUNING_TASKS = {
    "tuning-queues": partial(_queues, TUNING_QUEUES, BANKING77),
    "trademarks": partial(_legalbench, "abercrombie"),
    "tuning-formula": _tuning_formula,
}
TASKS = STRONG_AGENT_TASKS | FRONTIER_PROPOSER_TASKS | SMALL_PROPOSER_TASKS | TUNING_TASKS
