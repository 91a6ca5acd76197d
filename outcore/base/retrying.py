"""Trying again after an I/O error of a kind that may pass."""

from __future__ import annotations

import errno
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from outcore.base.errors import OutcoreError

T = TypeVar("T")

_LASTING_KINDS = (
    *(OutcoreError, FileNotFoundError, PermissionError),
    *(NotADirectoryError, IsADirectoryError),
)
_LASTING_NUMBERS = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG}
_retried: ContextVar[list[type] | None] = ContextVar("retried", default=None)


def call_patiently(action: Callable[[], T], pauses: Iterable[float]) -> T:
    """Call `action` until it succeeds, waiting for each of `pauses` seconds in turn."""
    for pause in pauses:
        try:
            return action()
        except OSError as error:
            if isinstance(error, _LASTING_KINDS) or error.errno in _LASTING_NUMBERS:
                raise
            if (retried := _retried.get()) is not None:
                retried.append(type(error))
        time.sleep(pause)
    return action()


@contextmanager
def collect_retries() -> Iterator[list[type]]:
    """Give a list that gains the kind of each error that is retried within the block."""
    token = _retried.set(retried := list[type]())
    try:
        yield retried
    finally:
        _retried.reset(token)
