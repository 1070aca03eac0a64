"""The most that a user's file or an agent's reply may hold.

Each limit is far above real use, and keeps a mistake from filling memory.
"""

import re
from dataclasses import dataclass
from itertools import chain
from typing import Any

import yaml

from promptvet.errors import CaseError
from promptvet_metrics.values import MOST_DEPTH

MOST_FILE_BYTES = 500_000_000
MOST_YAML_CHARS = 50_000_000
MOST_CASE_CHARS = 10_000_000
MOST_ALIASED_VALUES = 2_000_000
MOST_CELLS = 10_000_000
MOST_REPLY_BYTES = 10_000_000
# A stream wraps every few characters in an event of its own.
MOST_STREAM_BYTES = 100_000_000
MOST_COMBINATIONS = 100_000
MOST_REPEATS = 10_000
MOST_REPEATED_ATTEMPTS = 1_000_000
MOST_CONCURRENCY = 10_000
MOST_FILLED_CHARS = 50_000_000
MOST_TEMPLATE_STEPS = 1_000_000


def too_large(what: str, most_bytes: int = MOST_REPLY_BYTES) -> CaseError:
    """The call was answered, so it is paid for."""
    return CaseError(f"{what} is too large: the limit is {most_bytes:,} bytes. Return less", answered=True)


@dataclass(frozen=True)
class _Extent:
    """How large a value is once its aliases are written out."""

    values: int
    chars: int
    depth: int


class TooLarge(yaml.MarkedYAMLError):
    pass


class BoundedLoader(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._extents: dict[yaml.Node, _Extent] = {}
        self._depth = self._aliased_values = self._aliased_chars = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        self._check(self._depth <= MOST_DEPTH, f"is nested over {MOST_DEPTH} deep. Flatten it", event)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            self._count_alias(node, event)
        elif isinstance(node, yaml.ScalarNode):
            self._check(not re.search("[\ud800-\udfff]", node.value), "has a surrogate code. Type the character", event)
            self._extents[node] = _Extent(1, len(node.value), 0)
        else:
            items = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
            inner = [_Extent(1, 0, 0), *(self._extents[each] for each in items)]
            values, chars = sum(each.values for each in inner), sum(each.chars for each in inner)
            self._extents[node] = _Extent(values, chars, 1 + max(each.depth for each in inner))
        return node

    def _count_alias(self, node: yaml.Node, event: yaml.Event) -> None:
        self._check(node in self._extents, "an alias is inside its own anchor. Remove it", event)
        extent = self._extents[node]
        self._aliased_values += extent.values
        self._aliased_chars += extent.chars
        self._check(self._depth + extent.depth <= MOST_DEPTH, f"is nested over {MOST_DEPTH} deep. Flatten it", event)
        self._check(
            self._aliased_values <= MOST_ALIASED_VALUES and self._aliased_chars <= MOST_FILE_BYTES,
            f"aliases expand to over {MOST_ALIASED_VALUES:,} values or {MOST_FILE_BYTES:,} characters. Use fewer",
            event,
        )

    def _check(self, holds: bool, problem: str, event: yaml.Event) -> None:
        if not holds:
            raise TooLarge(None, None, problem, event.start_mark)  # type: ignore[arg-type]
