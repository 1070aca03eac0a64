"""Finds the cases that are parts of one conversation, as in a log with a row for each turn.

A later row of such a log holds the earlier rows' questions and answers, so the rows are not independent. A dialogue is
what a case shows of a conversation: the normalised text of each message, oldest first.

    >>> first, second = ("hi",), ("hi", "hello", "whereismyorder")
    >>> continuations([first, second]) == [(first, second)]
    True
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from promptvet.cases.reading import as_messages
from promptvet_metrics.conversations import text_of

Dialogue = tuple[str, ...]

_USER = "user|human|customer|client|question|q|用户|顾客|客户|买家|问"
_ASSISTANT = "assistant|agent|bot|ai|support|answer|a|助手|客服|机器人|答"
# The label that starts a turn in a conversation that is written as text. The group is set if the user speaks.
_SPEAKER = re.compile(rf"^[ \t]*(?:({_USER})|{_ASSISTANT})[ \t]*[:：]", re.IGNORECASE | re.MULTILINE)


def turns_in(value: Any) -> list[tuple[bool, str]]:
    """Returns whether the user speaks, and the text, for each turn in chat messages or in a written conversation.

    A value in which the user has no turn is not a conversation, and gives [].

    >>> turns_in("User: Hi\\nAgent: Hello")
    [(True, 'Hi'), (False, 'Hello')]
    """
    turns = []
    if messages := as_messages(value):
        spoken = [message for message in messages if message["role"] in ("user", "assistant")]
        turns = [(message["role"] == "user", text_of(message)) for message in spoken]
    elif isinstance(value, str):
        _, *pieces = _SPEAKER.split(value)
        turns = [(bool(user), text) for user, text in zip(pieces[::2], pieces[1::2], strict=True)]
    if not any(is_user for is_user, _ in turns):
        return []
    return [(is_user, text.strip()) for is_user, text in turns if text.strip()]


def continuations(dialogues: Collection[Dialogue]) -> list[tuple[Dialogue, Dialogue]]:
    """Returns the pairs of distinct `dialogues` in which the second, and no other, carries on from the first.

    An opening that goes on in several ways, such as a greeting, belongs to no one conversation and joins none.
    """
    by_last_turn = defaultdict(set)
    for dialogue in dialogues:
        by_last_turn[dialogue[-1]].add(dialogue)

    def earlier_row(dialogue: Dialogue) -> Dialogue | None:
        for end in range(len(dialogue) - 1, 0, -1):
            rows = by_last_turn.get(dialogue[end - 1], ())
            if rows and dialogue[:end] in rows:
                return dialogue[:end]
            # A log may keep only the last few turns, so the earlier row starts sooner or later than this one.
            if len(rows) == 1:
                (row,) = rows
                shared = min(len(row), end)
                if row[-shared:] == dialogue[end - shared : end]:
                    return row
        return None

    later_rows = defaultdict(list)
    for dialogue in dialogues:
        if earlier := earlier_row(dialogue):
            later_rows[earlier].append(dialogue)
    return [(earlier, later[0]) for earlier, later in later_rows.items() if len(later) == 1]


class SeenTurns:
    """The turns of the conversations that a search has seen."""

    def __init__(self, dialogues: Iterable[Dialogue]) -> None:
        self._conversations = {dialogue for dialogue in dialogues if len(dialogue) > 1}
        # Only the hashes are kept, since the openings of long conversations would fill the memory.
        self._openings = {
            hash(dialogue[:end]) for dialogue in self._conversations for end in range(2, len(dialogue) + 1)
        }

    def __bool__(self) -> bool:
        return bool(self._conversations)

    def contained(self, dialogues: Iterable[Dialogue]) -> set[Dialogue]:
        """Returns the `dialogues` that are one turn, or several turns in a row, of a longer seen conversation."""
        wanted = set(dialogues)
        lengths = defaultdict(set)
        for dialogue in wanted:
            lengths[dialogue[-1]].add(len(dialogue))

        def runs(conversation: Dialogue) -> Iterator[Dialogue]:
            for end, turn in enumerate(conversation, 1):
                for length in lengths.get(turn, ()):
                    if length <= end and length < len(conversation):
                        yield conversation[end - length : end]

        return {run for conversation in self._conversations for run in runs(conversation) if run in wanted}

    def carry_on(self, dialogue: Dialogue, answer: str) -> bool:
        """Returns whether a seen conversation starts with the end of this one, as in a log of the last few turns."""
        endings = [dialogue[start:] for start in range(1, len(dialogue))]
        return any(hash(ending) in self._openings or hash((*ending, answer)) in self._openings for ending in endings)
