"""The progress bar of a run in Jupyter. It is plain HTML that is updated in place, so it needs no widget."""

import os
import sys
import time
from contextlib import ExitStack
from html import escape
from typing import Any

from promptvet.notices import LANGUAGES, Language, Notice
from promptvet.results import Spent

REFRESH_SECONDS = 0.25


class NotebookBar:
    """Shows how far a run is, under the cell that started it."""

    def __init__(self, language: Language) -> None:
        self._language = language
        self._display: Any = None
        self._shown_at = -REFRESH_SECONDS

    def progress(self, phase: str, done: int, total: int, spent: Spent) -> None:
        """Updates the bar. The arguments are those of `Watcher.progress`."""
        if time.monotonic() < self._shown_at + REFRESH_SECONDS:
            return
        self._shown_at = time.monotonic()
        activity = Notice(f"terminal.phase_{phase}")
        text = Notice("python.progress", activity=activity, done=done, total=total, calls=spent.calls)
        line = text.say(self._language) + (f", ${spent.usd:.2f}" if spent.usd else "")
        data = {"text/html": f'<progress value="{done}" max="{total}"></progress> {escape(line)}', "text/plain": line}
        if self._display:
            self._display.update(data, raw=True)
        else:
            self._display = sys.modules["IPython.display"].display(data, raw=True, display_id=True)

    def close(self) -> None:
        """Removes the bar."""
        if self._display:
            self._display.update({"text/html": "", "text/plain": ""}, raw=True)


def notebook_bar(language: Language | None, stack: ExitStack) -> NotebookBar | None:
    """Returns a bar that `stack` will close, if this process is a notebook's kernel. `language` is the experiment's."""
    if "IPython.display" not in sys.modules or not hasattr(sys.modules["IPython"].get_ipython(), "kernel"):
        return None
    wanted = os.environ.get("PROMPTVET_LANG") or language
    bar = NotebookBar(next((known for known in LANGUAGES if known == wanted), "en"))
    stack.callback(bar.close)
    return bar
