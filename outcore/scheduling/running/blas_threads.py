"""One BLAS thread for each task: the tasks fill the cores, and results do not depend on them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from itertools import repeat
from typing import Any

from threadpoolctl import OpenBLASController, ThreadpoolController

from outcore.base.process import SharedSetting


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


serial_blas = SharedSetting[Iterable[int]](
    lambda: [each.get_num_threads() for each in _find_libraries()], _set_threads, repeat(1)
)


def limit_this_thread() -> None:
    """Set the limit for a thread that starts and ends within another's `serial_blas`."""
    with serial_blas:
        pass
