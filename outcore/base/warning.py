"""Warnings that reach the user, from the calling process or from a task on any worker."""

from __future__ import annotations

import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from outcore.base.errors import OutcoreWarning

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = _PACKAGE, os.path.dirname(os.__file__) + os.sep + "contextlib.py"
_thread = threading.local()


def warn(message: str) -> None:
    """Warn at the user's own line. A task's warning is issued once, when its run ends.

    Tasks' messages are merged by their text, so a message must not name a tile or a position.
    """
    if (collected := getattr(_thread, "collected", None)) is not None:
        collected.add(message)
        return
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, OutcoreWarning, stacklevel=level)


@contextmanager
def collect_warnings() -> Iterator[set[str]]:
    """Hold back this thread's warnings, and put their messages in the set."""
    outer, _thread.collected = getattr(_thread, "collected", None), set()
    try:
        yield _thread.collected
    finally:
        _thread.collected = outer
