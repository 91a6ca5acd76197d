"""One BLAS thread for each task: the tasks fill the cores, and results do not depend on them."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import OpenBLASController, ThreadpoolController


@cache
def _find_libraries() -> list[Any]:
    import scipy.linalg  # noqa: F401  # A limit reaches only the libraries that are loaded.

    return ThreadpoolController().select(user_api="blas").lib_controllers


def _set_threads(counts: Iterable[int]) -> None:
    # threadpoolctl obeys the first thread that sets a limit, and silently ignores the others.
    # Before version 3.8 it obeyed all.
    hand_over = getattr(OpenBLASController, "clear_controlling_thread", lambda force=False: None)
    hand_over(force=True)
    for library, count in zip(_find_libraries(), counts, strict=False):
        library.set_num_threads(count)
    hand_over()


class _SerialBlas:
    """The limit is usually the whole process's, so the last of overlapping users lifts it."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._original = [library.get_num_threads() for library in _find_libraries()]
            # Every user sets it, because under OpenMP a limit holds only for its own thread.
            _set_threads(itertools.repeat(1))
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    _set_threads(self._original)


serial_blas = _SerialBlas()


def limit_this_thread() -> None:
    """Set the limit for a thread that starts and ends within another's `serial_blas`."""
    with serial_blas():
        pass
