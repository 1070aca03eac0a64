"""Keeps what a command warns of, so that its result can say it again."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

from promptvet.notices import Notice

_current: ContextVar["_WarningLog"] = ContextVar("warning_log")


class _WarningLog(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.warnings: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        # A program may have another run going on another thread.
        if _current.get(self) is self:
            self.warnings.append(record.msg if isinstance(record.msg, Notice) else record.getMessage())


@contextmanager
def keeping_warnings() -> Iterator[None]:
    """Goes around a whole command, since the first warnings come before it has a run to store them in."""
    logger, handler = logging.getLogger("promptvet"), _WarningLog()
    with ExitStack() as stack:
        # Logging prints warnings by itself only while it has no handler at all.
        printers = [logging.lastResort] if logging.lastResort and not logger.hasHandlers() else []
        for each in (handler, *printers):
            logger.addHandler(each)
            stack.callback(logger.removeHandler, each)
        if not logger.isEnabledFor(logging.WARNING):
            # A program that has turned the log down still gets them in the result.
            stack.callback(setattr, logger, "propagate", logger.propagate)
            stack.callback(logger.setLevel, logger.level)
            logger.propagate = False
            logger.setLevel(logging.WARNING)
        stack.callback(_current.reset, _current.set(handler))
        yield


def warnings_so_far() -> list[str]:
    """Those of the command that this thread is running."""
    return list(log.warnings) if (log := _current.get(None)) else []
