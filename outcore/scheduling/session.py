"""What the runs of one call, or of one compiled function, share."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Literal

from outcore.base.errors import JobStoppedError
from outcore.scheduling.analyses import Analyses
from outcore.scheduling.leases import Lease
from outcore.scheduling.options import Options
from outcore.scheduling.planning import budget as budgets
from outcore.scheduling.running.executor import Executor
from outcore.scheduling.running.progress import Progress, Watcher
from outcore.scheduling.running.threads import ThreadExecutor
from outcore.scheduling.workspace import Workspace, new_scratch


@dataclass
class Session:
    """The cluster is surveyed, and scratch is named, only when a run first needs them."""

    options: Options
    watchers: Sequence[Watcher] = ()
    report_failure: Callable[[Progress], None] | None = None
    cancelled: threading.Event = field(default_factory=threading.Event)
    progress: Progress | None = field(default=None, init=False)  # This is the call's own run.
    # This says whether repeating a failed call would resume it. None means that it is not known.
    is_resumable: bool | None = field(default=False, init=False)
    _scratch: Workspace | None = field(default=None, init=False)

    @cached_property
    def executor(self) -> Executor:
        options, checkpoint = self.options, partial(_stop_if_set, self.cancelled)
        if options.client is not None:
            # Importing `distributed` is slow, and a run on threads does not need it.
            from outcore.scheduling.running.cluster import ClusterExecutor

            return ClusterExecutor(options, checkpoint)
        budget_for = budgets.for_imagined_cluster if options.workers else budgets.for_this_process
        return ThreadExecutor(budget_for(options), checkpoint)

    @property
    def budget(self) -> budgets.Budget:
        return self.executor.budget

    @cached_property
    def analyses(self) -> Analyses:
        return Analyses(self.options)

    @property
    def scratch(self) -> Workspace:
        """Where runs that need not survive this process keep their stages."""
        self._scratch = self._scratch or new_scratch(self.options)
        return self._scratch

    def hand_over_scratch(self) -> Lease:
        """Give the scratch to a result that outlives the call."""
        scratch, self._scratch = self.scratch, None
        return Lease(scratch)

    def remove_scratch(self) -> None:
        if self._scratch is not None:
            self._scratch.remove()

    @contextmanager
    def watch(self, progress: Progress) -> Iterator[None]:
        """Show a run to the watchers, and tell them how it ended."""
        if not progress.is_probe:
            self.progress = progress
        with ExitStack() as stack:
            for watcher in self.watchers:
                stack.enter_context(watcher(progress))
            try:
                yield
            except BaseException as error:
                progress.end(*self.describe_failure(error))
                raise
            progress.end("finished", None)

    def describe_failure(self, error: BaseException) -> tuple[Literal["failed", "cancelled"], str]:
        """Return the status and the message of a call that `error` has ended."""
        if self.cancelled.is_set() or not isinstance(error, Exception):
            return "cancelled", str(error) or "the run was interrupted"
        return "failed", str(error) or repr(error)

    @contextmanager
    def tell_failure(self, output: str | None = None) -> Iterator[None]:
        """Put a failure into the report, whether it comes before, during or after the run."""
        try:
            yield
        except BaseException as error:
            if self.report_failure is not None:
                progress = self.progress or Progress.without_tasks("stopped before its run")
                progress.output, progress.is_resumable = output, self.is_resumable
                progress.end(*self.describe_failure(error))
                self.report_failure(progress)
            raise
        finally:
            self.progress = None  # It refers to the run's tiles, and a session may outlive them.


def _stop_if_set(cancelled: threading.Event) -> None:
    if cancelled.is_set():
        raise JobStoppedError("the run was cancelled")
