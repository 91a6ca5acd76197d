"""Runs that do not block."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Unpack

from outcore.api.core.conversion import TensorLike
from outcore.api.running.calls import (
    SaveOptions,
    compute_in,
    nodes_of,
    save_in,
    saving,
    start_saving,
)
from outcore.base.errors import InvalidArgumentError
from outcore.base.process import lend_thread
from outcore.display import run_view
from outcore.scheduling.running.progress import Progress
from outcore.scheduling.session import Session


class Run:
    """A run in the background, as `oc.submit` returns it.

    >>> run = oc.submit(oc.eye(2).sum())
    >>> run.result(), run.status, run.progress
    (array(2.), 'finished', 1.0)
    """

    def __init__(self, session: Session, work: Callable[[], Any]) -> None:
        self._session, self._future = session, Future[Any]()
        self._progress: Progress | None = None
        session.watchers = [*session.watchers, self._watch]
        threading.Thread(target=self._run, args=(work,), name="outcore-run", daemon=True).start()

    def _watch(self, progress: Progress) -> AbstractContextManager[None]:
        self._progress = None if progress.is_probe else progress
        return nullcontext()

    def _run(self, work: Callable[[], Any]) -> None:
        try:
            self._future.set_result(work())
        except BaseException as error:
            self._future.set_exception(error)

    @property
    def status(self) -> str:
        """One of "planning", "running", "finished", "failed" and "cancelled"."""
        if not self.done():
            return "running" if self._progress else "planning"
        if self._future.exception() is None:
            return "finished"
        return "cancelled" if self._session.cancelled.is_set() else "failed"

    @property
    def progress(self) -> float:
        """The share of the work that is done, from 0 to 1, resumed work included."""
        if self.status == "finished":
            return 1.0
        return self._progress.fraction if self._progress else 0.0

    @property
    def seconds_left(self) -> float | None:
        """An estimate of the time that remains, or None if it is too early to say."""
        return self._progress.seconds_left if self._progress else None

    def done(self) -> bool:
        """Whether the run has ended, in any way.

        >>> run = oc.submit(oc.eye(2))
        >>> _ = run.result()
        >>> run.done()
        True
        """
        return self._future.done()

    def result(self, timeout: float | None = None) -> Any:
        """Wait for what `compute` or `save` would return, or raise what they would raise.

        >>> oc.submit(oc.eye(1)).result(timeout=60)
        array([[1.]])
        """
        with lend_thread() if self._session.options.client else nullcontext():
            return self._future.result(timeout)

    def cancel(self) -> bool:
        """Stop the run, wait until it has stopped, and say whether it was cut short.

        A cancelled save resumes when it is submitted again.

        >>> run = oc.submit(oc.eye(2))
        >>> _ = run.result()
        >>> run.cancel()
        False
        """
        if not self.done():
            self._session.cancelled.set()
            self._future.exception()
        return self.status == "cancelled"

    def __repr__(self) -> str:
        return f"<Run {self.status}, {self.progress:.0%}>"

    def _repr_html_(self) -> str:
        return run_view.run_html(self.status, self._progress)


def submit(
    tensor: TensorLike, path: Any = None, overwrite: bool = False, **options: Unpack[SaveOptions]
) -> Run:
    """Start `tensor.compute()` or, given a path, `oc.save`, and return at once.

    >>> oc.submit(oc.cholesky(4 * oc.eye(2)), "factor.zarr").result().shape
    (2, 2)
    """
    session, output = start_saving("submit", {"progress": False, **options})
    if path is not None:
        job = saving(session, tensor, path, overwrite, **output)
        return Run(session, lambda: save_in(job))
    if overwrite or any(value is not None for value in output.values()):
        raise InvalidArgumentError(
            "submit: overwrite, format, key and labels need a path to save to"
        )
    nodes_of("submit", [tensor])  # This reports a bad argument now, and not from `result`.
    return Run(session, lambda: compute_in(session, [tensor])[0])
