"""One BLAS thread for each task: the tasks fill the cores, and results do not depend on them."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import OpenBLASController, ThreadpoolController


@cache
def _libraries() -> Any:
    import scipy.linalg  # noqa: F401  # limits reach only the libraries that are loaded

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def _from_this_thread() -> Iterator[None]:
    # threadpoolctl obeys the first thread that sets a limit, and silently ignores the others.
    OpenBLASController.clear_controlling_thread(force=True)
    yield
    OpenBLASController.clear_controlling_thread()


class _SerialBlas:
    """The limit is usually the whole process's, so the last of overlapping users lifts it."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock, _from_this_thread():
            limiter = _libraries().limit(limits=1)  # each time: under OpenMP it is the thread's
            if not self._users:
                self._first = limiter
            self._users += 1
        try:
            yield
        finally:
            with self._lock, _from_this_thread():
                self._users -= 1
                if not self._users:
                    self._first.restore_original_limits()


serial_blas = _SerialBlas()


def limit_this_thread() -> None:
    """For a thread that starts and ends within another's `serial_blas`."""
    with serial_blas():
        pass
