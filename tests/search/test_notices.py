"""What a search says of its trials is data, so that it can be shown in any language."""

import re
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from random import Random

import pytest

import promptvet
from fakes import FakeRunner, outcome, scorer_for, task_for
from promptvet.config.prompts import Candidate
from promptvet.notices import LANGUAGES, Notice, kind_of, say, words
from promptvet.search.strategies import STRATEGIES
from promptvet.search.strategy import run_search
from promptvet.stats import ComingLook
from promptvet_metrics import Case, Transcript

CASES = [Case(str(n), f"question {n}", "ab"[n % 2]) for n in range(40)]
# The names that the user chose, and every text of the proposer's that can be quoted, have this in them.
THEIRS = "THEIRS"
PROMPTS = {"router": f"Route the {THEIRS} ticket with care.", "writer": f"Write a kind {THEIRS} reply to it."}
REPLIES = [
    f"<rule>Follow {THEIRS} rule {{n}}.</rule>",
    f"<findings>{THEIRS} finding.</findings><new_instruction>Be {THEIRS} {{n}}.</new_instruction>",
    f"<rule>Use the {THEIRS} {{{{slot}}}}.</rule>",
    f"<new_instruction>{THEIRS} 请把每张工单分给正确的团队，不要解释。</new_instruction>",
    f"<new_instruction>Be {THEIRS} {{n}}.</new_instruction>",
    "",
]
# The arguments that hold another change or reason. The others hold a name, a figure or a quotation.
NESTED = ("why", "change", "changes")


def answer(text, case):
    luck = Random(text + case.id).random()
    return outcome(case, luck < 0.3 + 0.15 * text.count("rule") + 0.2 * ("Examples:" in text), tokens=len(text))


def texts_of_a_search(seed, **search):
    """Returns every change, reason and remark that reaches the scorer's listeners or the result."""
    replies = cycle(REPLIES[seed:] + REPLIES[:seed])
    numbers = iter(range(10_000))
    task = replace(
        task_for(CASES, seed=seed, examples=3, models=["small"], params={"top_p": [None, 0.5]}, **search),
        baseline=Candidate(PROMPTS, "large", {"top_p": 1}),
        variants={f"{THEIRS}.md": PROMPTS | {"router": "Route it."}},
        ask_proposer=lambda requests: [Transcript(next(replies).format(n=next(numbers))) for _ in requests],
        look=ComingLook(200, 0.05, 0.2),
    )
    texts = []
    scorer, _ = scorer_for(
        task,
        FakeRunner(answer, budget=2500 if task.settings.strategy == "native" else 300),
        on_trial=lambda trial: texts.extend([trial.change, trial.why]),
        on_drop=lambda proposer, why: texts.append(why),
    )
    result = run_search(STRATEGIES[task.settings.strategy], task, scorer)
    return [*texts, *result.remarks, *(lesson.change for lesson in result.learned)]


def with_nested(text):
    yield text
    for name, argument in getattr(text, "arguments", {}).items():
        if name in NESTED:
            for inner in argument if isinstance(argument, list) else [argument]:
                yield from with_nested(inner)


@pytest.mark.parametrize(
    ("search", "seeds", "expected"),
    [
        ({}, 4, "change_adds change_of_part change_list change_model change_param change_setting_unset why_refused"),
        ({"goal": "cost"}, 2, "change_model why_no_cheaper"),
        ({"strategy": "random-examples"}, 1, "change_examples change_of_part"),
        ({"strategy": "gepa"}, 1, "why_scored why_language language_script"),
        ({"strategy": "miprov2"}, 1, "why_scored change_list change_examples"),
    ],
)
def test_every_change_and_reason_is_a_notice_or_someone_elses_words(search, seeds, expected):
    texts = [
        inner for seed in range(seeds) for text in texts_of_a_search(seed, **search) for inner in with_nested(text)
    ]
    plain = {text for text in texts if not kind_of(text)}
    assert {text for text in plain if not re.fullmatch(f'{THEIRS}\\.md|"[^"]*{THEIRS}[^"]*"', text)} == set()
    assert {f"trial.{key}" for key in expected.split()} <= set(map(kind_of, texts))


def test_a_refusal_is_worded_through_every_level():
    chinese, latin = Notice("trial.script_chinese"), Notice("trial.script_latin")
    why = Notice("trial.why_language", change=Notice("trial.language_script", before=chinese, after=latin))
    refusal = Notice("trial.why_refused", why=why, change=Notice("trial.change_adds", text="Be brief."))
    # The proposer reads the English.
    assert refusal == 'changes the language, from Chinese to Latin script: adds "Be brief."'
    assert say(refusal, "zh") == '改变了语言：从汉字变成了拉丁字母：新增 "Be brief."'


@pytest.mark.parametrize("language", LANGUAGES)
@pytest.mark.parametrize("section", ["trial", "search", "simulation"])
def test_the_catalogue_has_exactly_the_messages_that_the_code_uses(section, language):
    source = "".join(path.read_text("utf-8") for path in Path(promptvet.__file__).parent.rglob("*.py"))
    # In a message, `search.` may also start the name of a setting.
    pattern = rf'"{section}\.(\w+)"' if section == "trial" else rf'Notice\(\s*"{section}\.(\w+)"'
    assert set(re.findall(pattern, source)) == set(words(section, language))
