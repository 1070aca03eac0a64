"""Shows the proposer model a few of the train cases' images and PDFs, if it can read them.

A strategy adds them to a request with `illustrated`. `SeeingProposer` then sends the files, or else the text alone.
"""

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from promptvet.notices import Notice, Warn
from promptvet.search.task import AskProposer, Task
from promptvet_metrics import Case, MetricError, Transcript
from promptvet_metrics.attachments import as_part, media_in, preview, with_parts
from promptvet_metrics.records import Message, Part, as_text, is_attachment

# The most files in one request. A low `search.proposer_tokens` allows one for each TOKENS_PER_FILE.
MAX_FILES = 8
TOKENS_PER_FILE = 4000
# A larger file is left out, such as a PDF of many pages. An attached image is first shrunk to well below this.
MAX_PART_CHARS = 1_500_000


def illustrated(request: list[Message], cases: Sequence[Case], task: Task) -> list[Message]:
    """Returns a request of plain text, followed by the first few files of the `cases`, each under its case's number."""
    files = ((case, part) for case in cases for part in _sendable_files(case))
    parts: list[Part] = []
    for case, part in islice(files, min(MAX_FILES, max(1, task.proposer_tokens // TOKENS_PER_FILE))):
        parts += [{"type": "text", "text": f"Attached to case {task.numbers[case.id]}:"}, part]
    return [*request[:-1], with_parts(request[-1], parts)]


def _sendable_files(case: Case) -> list[Part]:
    parts = []
    for part in media_in(case.messages):
        # A file that has gone is an error of its case, when that is next run.
        with suppress(MetricError):
            if is_attachment(part):
                media_type, content = preview(part)
                part = as_part(part | {"media_type": media_type}, content)
            if len(as_text(part)) <= MAX_PART_CHARS:
                parts.append(part)
    return parts


class SeeingProposer:
    """Asks the proposer model called `alias`. A request that fails with its files is sent again without them.

    If only that works, the model is taken to read no files: it gets no more of them, and the user is told.
    """

    def __init__(self, ask: AskProposer, alias: str, may_see: bool, warn: Warn) -> None:
        self._ask = ask
        self._alias = alias
        self._may_see = may_see
        self._has_seen = False
        self._warn = warn

    def __call__(self, requests: Sequence[list[Message]]) -> Sequence[Transcript | str]:
        """Returns a reply for each request, or an error message if the call failed."""
        with_files = [index for index, request in enumerate(requests) if media_in(request)]
        if not with_files:
            return self._ask(requests)
        replies: list[Transcript | str] = [""] * len(requests)
        unanswered = list(range(len(requests)))
        if self._may_see:
            replies = list(self._ask(requests))
            unanswered = [index for index in with_files if isinstance(replies[index], str)]
        self._has_seen |= not set(with_files) <= set(unanswered)
        for index, reply in zip(unanswered, self._ask([_text_only(requests[i]) for i in unanswered]), strict=True):
            replies[index] = reply
            if isinstance(reply, Transcript) and not self._has_seen:
                self._may_see = False
                self._warn(Notice("attachment.proposer_blind", model=self._alias))
        return replies


def _text_only(request: list[Message]) -> list[Message]:
    *earlier, last = request
    return [*earlier, {**last, "content": last["content"][0]["text"]}] if media_in(request) else request
