"""Trying again after an I/O error of a kind that may pass. This is the only schedule for it."""

from __future__ import annotations

import errno
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from outcore.base.errors import OutcoreError

T = TypeVar("T")

# These are the seconds to wait before each new attempt. A task waits 15 in all.
PAUSES: tuple[float, ...] = (0.02, 0.1, 0.3, 0.6, 1.0, 3.0, 5.0, 5.0)
# Outside a task, a request gives up after this many, or 2 seconds, so a wrong host fails quickly.
_FEW_PAUSES = 5
_LASTING_KINDS = (
    *(OutcoreError, FileNotFoundError, PermissionError),
    *(NotADirectoryError, IsADirectoryError),
)
_LASTING_NUMBERS = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG}
# This is set within `retry`, and gains the kind of each error that is retried there.
_retried: ContextVar[list[type] | None] = ContextVar("retried", default=None)


def retry(action: Callable[..., T], *arguments: Any, retried: list[type] | None = None) -> T:
    """Call `action`, and give it and the requests that it makes the whole schedule.

    The kind of each error that is retried is added to `retried`.
    """
    token = _retried.set([] if retried is None else retried)
    try:
        return retry_request(action, *arguments)
    finally:
        _retried.reset(token)


def retry_request(action: Callable[..., T], *arguments: Any) -> T:
    """Call `action`, and repeat it for the start of the schedule, or within `retry` for all of it.

    Calls may be nested. Once the innermost has given up on an error, the others pass it on.
    """
    retried = _retried.get()
    pauses = iter(PAUSES[:_FEW_PAUSES] if retried is None else PAUSES)
    while True:
        try:
            return action(*arguments)
        except OSError as error:
            if isinstance(error, _LASTING_KINDS) or error.errno in _LASTING_NUMBERS:
                raise
            # A caller may have reworded the error, which leaves the original as its context.
            is_given_up = any(hasattr(each, "is_given_up") for each in (error, error.__context__))
            if is_given_up or (pause := next(pauses, None)) is None:
                error.is_given_up = True  # type: ignore[attr-defined]
                raise
            if retried is not None:
                retried.append(type(error))
        time.sleep(pause)
