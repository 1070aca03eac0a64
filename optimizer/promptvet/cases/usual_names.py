"""What people and programs call a case's input and its right answer."""

import re
from collections.abc import Iterable, Sequence

from promptvet.cases.tables import header_key

# What a program most often calls the user's message.
INPUT_NAMES = ("input", "question", "query", "message", "user_input", "prompt", "text", "request")
INPUTS = (*INPUT_NAMES, "utterance", "问题", "输入", "用户问题")
_RIGHT = ("expected", "reference", "ground_truth", "gold", "golden", "correct", "ideal", "true")
_REPLY = ("output", "answer", "response", "reply", "result", "label", "intent")
# The surest first: beside a `ground_truth`, a column called `answer` holds what some model said.
ANSWERS = (
    "expected",
    *(f"{right}_{reply}" for right in _RIGHT for reply in _REPLY),
    *(
        right + reply
        for right in ("期望", "预期", "参考", "标准", "正确")
        for reply in ("答案", "输出", "回答", "回复", "结果")
    ),
    *("ground_truth", "label", "answer", "target", "ideal", "intent", "reference", "gold", "答案", "标签", "期望"),
)


def named(columns: Iterable[str], usual: Sequence[str]) -> list[str]:
    """Those that have one of the `usual` names, in its order, however their words are joined."""
    keys = {_joined(name): name for name in columns}
    return [keys[key] for each in usual if (key := _joined(each)) in keys]


def _joined(name: str) -> str:
    return re.sub("[ -]", "", header_key(name))
