"""Ctrl-C and SIGTERM."""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

_STOPPING = (signal.SIGINT, signal.SIGTERM)


class Stopped(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.status = 128 + number


def raised() -> AbstractContextManager[None]:
    """Either signal raises `Stopped`."""

    def stop(number: int) -> None:
        raise Stopped(number)

    return _handled_by(stop)


@contextmanager
def held_while_spawning() -> Iterator[None]:
    """A signal waits for the end of the block, and processes started in it never see Ctrl-C.

    A terminal sends Ctrl-C to the workers too, and each would print a traceback.
    """
    from multiprocessing import resource_tracker

    resource_tracker.ensure_running()  # started later, it would unblock the signal
    caught: list[int] = []
    with _handled_by(caught.append):
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
    for number in caught:
        signal.raise_signal(number)


@contextmanager
def _handled_by(react: Callable[[int], None]) -> Iterator[None]:
    def handle(number: int, frame: Any) -> None:
        for each in _STOPPING:  # a second signal does not wait for the tidying up
            signal.signal(each, signal.SIG_DFL)
        react(number)

    before = {number: signal.signal(number, handle) for number in _STOPPING}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
