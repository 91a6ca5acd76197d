"""Warnings that reach the user, from the calling process or from a task on any worker."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from outcore.base.errors import OutcoreWarning
from outcore.base.redaction import without_secrets

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = _PACKAGE, os.path.dirname(os.__file__) + os.sep + "contextlib.py"
_collected: ContextVar[set[str] | None] = ContextVar("collected", default=None)


def warn(message: str) -> None:
    """Warn at the user's own line. A task's warning is issued once, when its run ends.

    Tasks' messages are merged by their text, so a message must not name a tile or a position.
    """
    message = without_secrets(message)
    if (collected := _collected.get()) is not None:
        collected.add(message)
        return
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, OutcoreWarning, stacklevel=level)


@contextmanager
def collect_warnings() -> Iterator[set[str]]:
    """Hold back the warnings of this context, and put their messages in the set."""
    messages: set[str] = set()
    token = _collected.set(messages)
    try:
        yield messages
    finally:
        _collected.reset(token)
