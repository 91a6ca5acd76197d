"""Handling Ctrl-C and SIGTERM."""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

_STOPPING = (signal.SIGINT, signal.SIGTERM)


class Stopped(KeyboardInterrupt):
    """A signal has asked the command to stop. `status` is the exit status that shells expect."""

    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.status = 128 + number


def raise_stopped() -> AbstractContextManager[None]:
    """Make either signal raise `Stopped` inside the block."""

    def stop(number: int) -> None:
        raise Stopped(number)

    return _handle_with(stop)


@contextmanager
def hold_while_spawning() -> Iterator[None]:
    """Delay signals to the end of the block, and hide Ctrl-C from the processes that it starts.

    A terminal sends Ctrl-C to the workers too, and each would print a traceback.
    """
    if sys.platform == "win32":  # It has no masks for signals.
        yield
        return
    from multiprocessing import resource_tracker

    resource_tracker.ensure_running()  # If it started later, it would unblock the signal.
    caught: list[int] = []
    with _handle_with(caught.append):
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
    for number in caught:
        signal.raise_signal(number)


@contextmanager
def _handle_with(react: Callable[[int], None]) -> Iterator[None]:
    def handle(number: int, frame: Any) -> None:
        for each in _STOPPING:  # A second signal ends the process without tidying up.
            signal.signal(each, signal.SIG_DFL)
        react(number)

    before = {number: signal.signal(number, handle) for number in _STOPPING}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
