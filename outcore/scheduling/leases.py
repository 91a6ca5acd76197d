"""Keeping scratch for as long as anything reads it."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Sequence
from multiprocessing.util import Finalize
from typing import Any

from outcore.scheduling.options import current_client
from outcore.scheduling.workspace import Workspace

_POLL_SECONDS = 0.5


class Lease:
    """Keeps a workspace for as long as this process refers to the lease, and then removes it.

    A copy in this process is the same lease. One in another process keeps and removes nothing.
    """

    def __init__(self, workspace: Workspace) -> None:
        self.path = workspace.folder.path
        _leases[self.path] = self
        # Unlike weakref's, this also runs when a pool's worker ends, and never in a forked child.
        Finalize(self, workspace.remove, exitpriority=-1)

    def __reduce__(self) -> tuple[Any, ...]:
        return _find_lease, (self.path,)


_leases: weakref.WeakValueDictionary[str, Lease] = weakref.WeakValueDictionary()


def _find_lease(path: str) -> Lease | str:
    return _leases.get(path, path)


class GraphLease:
    """Keeps objects alive for a Dask graph that holds this lease, and for futures made from it.

    Futures can outlive their collection, and Dask renames tasks when it fuses them. So once the
    graph has been pickled for a cluster, any future newer than the lease counts as one of its own.
    """

    def __init__(self, kept: Sequence[object], client: Any) -> None:
        self._client, self._sent_to = client, set[Any]()
        older = set(client.futures if client else ())
        weakref.finalize(self, _outlast_futures, kept, self._sent_to, older).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        self._sent_to.update(filter(None, [self._client, current_client()]))
        return tuple, ()


def _outlast_futures(kept: Sequence[object], clients: set[Any], older: set[Any]) -> None:
    def has_newer_futures() -> bool:
        return any(each.status == "running" and set(each.futures) - older for each in clients)

    def hold(_: Sequence[object]) -> None:
        while has_newer_futures():
            time.sleep(_POLL_SECONDS)

    if has_newer_futures():
        threading.Thread(target=hold, args=(kept,), name="outcore-lease", daemon=True).start()
