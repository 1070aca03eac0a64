"""The plain control: the best of as many random label-balanced example sets as the calls can score on train."""

from collections.abc import Sequence
from functools import partial
from random import Random

from arena import Arena, Best, as_chat

from promptvet.search.proposers.examples import draw_examples
from promptvet_metrics import Case
from promptvet_metrics.values import as_text


def control(arena: Arena, calls: int, seed: int) -> list[Best]:
    train, random = arena.setup.cases.train, Random(seed)
    history, best = [], -1.0
    while True:
        examples = draw_examples(train, arena.setup.settings.search.examples, random)
        others = [case for case in train if case not in examples]
        if arena.calls + len(others) > calls:
            return history
        program = partial(answer, arena, examples)
        score, _ = arena.run(program, others)
        if score > best:
            history.append(Best(arena.calls, program, arena.instruction, len(examples)))
            best = score


def answer(arena: Arena, examples: Sequence[Case], case: Case) -> str:
    return arena.answer(as_chat(arena.instruction, [(e.text, as_text(e.expected)) for e in examples], case.text))
