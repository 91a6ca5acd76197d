"""Keeping a view of a run up to date from a thread, where it cannot fail or hold up the run."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from outcore.scheduling.running.progress import Progress

# A run shorter than this is not worth a display that nobody asked for.
MOMENT_SECONDS = 1.0

Refresh = Callable[[], object]


class View(NamedTuple):
    """A display of a run, and the times at which to refresh it."""

    open: Callable[[Progress], AbstractContextManager[Refresh]]  # It exits when the run ends.
    interval: float
    grace: float = 2.0  # The end of a run waits this long for the view to close.
    grace_from: float = 0.0  # A shorter run does not wait at all.


@contextmanager
def following(view: View, progress: Progress, *, at_once: bool) -> Iterator[None]:
    """Refresh a view from another thread until the `with` block ends."""
    delay = 0 if at_once and progress.plan.stages and not progress.is_probe else MOMENT_SECONDS
    ended = threading.Event()

    def follow() -> None:
        if delay and ended.wait(delay):
            return
        try:
            with view.open(progress) as refresh:
                while not ended.wait(view.interval):
                    refresh()
        except Exception:
            logging.getLogger(__name__).debug("a view of the run failed", exc_info=True)

    thread = threading.Thread(target=follow, name="outcore-view", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        if progress.seconds >= max(delay, view.grace_from):
            thread.join(view.grace)
