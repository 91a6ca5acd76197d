"""What planning learns from data, kept so that it is worked out once.

An analysis is a few arrays, and an import is a store. Each goes by a name that covers the
fingerprints of its inputs. A job keeps its own in its folder, so that it resumes with the same
ones, and the process keeps the latest in scratch, for later calls.
"""

from __future__ import annotations

import io
import math
import os
import shutil
import threading
import uuid
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from outcore.base.units import KiB
from outcore.graph.core.lowering import Arrays, Planner
from outcore.graph.core.node import Node
from outcore.graph.importing.run import find_started, import_entries
from outcore.scheduling.identity.identify import digest, identify, inputs_of, mark_input
from outcore.scheduling.leases import Lease
from outcore.scheduling.options import Options
from outcore.scheduling.planning.lower import Filling
from outcore.scheduling.workspace import Workspace, new_scratch, scratch_root
from outcore.storage.files.location import Location
from outcore.storage.source import Data, Entries
from outcore.storage.tiles import metadata
from outcore.storage.tiles.store import TileStore

MOST_KEPT = 16
_MOST_BYTES_IN_MEMORY = 256 * KiB
# An import's tiles suit a budget. One that was made for a somewhat smaller budget still does.
_SMALLER_BY = 8
# All that is kept may take this share of the disk's free space, so that later calls still fit.
_SHARE_OF_DISK = 0.25


class _Cache:
    """The latest things that this process has worked out. Dropping one frees its scratch."""

    def __init__(self) -> None:
        self._items: OrderedDict[str, tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, name: str) -> Any:
        with self._lock:
            if name not in self._items:
                return None
            self._items.move_to_end(name)
            return self._items[name][0]

    def put(self, name: str, item: Any, size: int = 0, room: float = math.inf) -> None:
        """Keep an item of `size` bytes on the disk, and drop the oldest until all fit `room`."""
        with self._lock:
            items = self._items
            items.pop(name, None)
            items[name] = item, size
            while len(items) > MOST_KEPT or sum(size for _, size in items.values()) > room:
                items.popitem(last=False)

    def clear(self) -> None:
        with self._lock:
            self._items.clear()


cache = _Cache()


class Analyses:
    """One call's analyses and imports. With a `job`, they are also pinned in its folder.

    `imports` records the limits of each import. Given an earlier run's record, files are cut into
    the same tiles again, whatever the present budget is.
    """

    def __init__(
        self,
        options: Options,
        job: Workspace | None = None,
        imports: Mapping[str, list[int]] | None = None,
    ) -> None:
        self.options, self.job, self.imports = options, job, dict(imports or {})
        self.examined: set[Node | None] = set()
        self._found: dict[str, Any] = {}
        self._marks: dict[Data, list[str]] = {}

    def _mark(self, data: Data) -> list[str]:
        """Fingerprint each input once. Only a job is worth computing a lazy array for that."""
        if data not in self._marks:
            is_spared = data.rereads_to_fingerprint and self.job is None
            self._marks[data] = [uuid.uuid4().hex] if is_spared else mark_input(data)
        return self._marks[data]

    def find(self, op: Node | None, key: object, work: Callable[[], Arrays]) -> Arrays:
        """The result of `work`, which depends on nothing but `key` and the value of `op`."""
        ops = [op] if op else []
        identity = identify(ops, key, self._mark)
        if identity.untracked:
            return work()
        name = f"analysis-{digest(identity.record)}"
        if name in self._found:
            return self._found[name]
        arrays = _load(self.job.folder / name) if self.job is not None else None
        if arrays is None:
            # Functions and lazy arrays may change unseen, so no later call relies on them.
            inputs = inputs_of(ops)
            may_vary = identity.functions or any(data.rereads_to_fingerprint for data in inputs)
            arrays = work() if may_vary else self._recall(name, work)
            if self.job is not None:
                _save(self.job, name, arrays)
        return self._found.setdefault(name, arrays)

    def _recall(self, name: str, work: Callable[[], Arrays]) -> Arrays:
        """Take the arrays from the cache, or else work them out and put them there."""
        kept = cache.get(name)
        if (arrays := _load(kept[0]) if isinstance(kept, tuple) else kept) is not None:
            return arrays
        arrays = work()
        size = sum(array.nbytes for array in arrays.values())
        if size <= _MOST_BYTES_IN_MEMORY:
            cache.put(name, arrays)
        elif scratch_root(self.options).is_local and size < (room := self._measure_room()):
            lease = Lease(scratch := new_scratch(self.options))
            with suppress(OSError):  # Keeping it only saves time, so it must not fail the call.
                _save(scratch, name, arrays)
                cache.put(name, (scratch.folder / name, lease), size, room)
        return arrays

    def _measure_room(self) -> float:
        return _SHARE_OF_DISK * scratch_root(self.options).free_bytes()

    def import_entries(self, planner: Planner, entries: Entries, fill: Filling) -> TileStore:
        """The file as a finished store, which is made only if no earlier one will do."""
        job = digest(self._mark(entries), planner.max_tile)
        if job not in self._found:
            self._found[job] = store = self._import(planner, entries, job, fill)
            self.imports[job] = store.notes["made_for"]
        return self._found[job]

    def _import(self, planner: Planner, entries: Entries, job: str, fill: Filling) -> TileStore:
        name = f"import-{job}"
        if self.job is not None and (pinned := _open_sound(self.job.folder / name)) is not None:
            return pinned
        key = digest(job, scratch_root(self.options))
        kept = cache.get(key)
        if kept is not None and not self._suits(kept, planner):
            kept = None
        if kept is not None and self.job is None:
            return kept
        home = self.job or new_scratch(self.options)
        lease, folder = None if self.job else Lease(home), home.folder / name
        home.claim()
        if kept is not None and (clone := _clone(kept, folder)) is not None:
            return clone
        started = find_started(folder, planner.memory)
        memory, most = self.imports.get(job) or started or (planner.memory, planner.sparse_entries)
        run = partial(fill, planner, home)
        store = import_entries(entries, folder, job, memory, most, planner.max_tile, run)
        store.lease = lease
        if entries.location is not None and entries.untracked is None:
            self._keep_import(key, store)
        return store

    def _suits(self, kept: TileStore, planner: Planner) -> bool:
        """Whether a kept import has the right tiles, and nothing has cleaned them away."""
        made_for = kept.notes["made_for"]
        fits = made_for[1] <= planner.sparse_entries <= _SMALLER_BY * made_for[1]
        is_right = made_for == self.imports[kept.job] if kept.job in self.imports else fits
        return is_right and kept.committed() == set(kept.layout.tiles())

    def _keep_import(self, key: str, store: TileStore) -> None:
        size, room = sum(map(store.tile_bytes, store.layout.tiles())), self._measure_room()
        if size >= room:
            return
        if self.job is None:
            cache.put(key, store, size, room)
        elif store.location.is_local and scratch_root(self.options).is_local:
            # A job's folder goes when the job ends, so its import is kept as a copy.
            lease = Lease(scratch := new_scratch(self.options))
            with suppress(OSError):
                scratch.claim()
                if (copy := _clone(store, scratch.folder / store.location.name)) is not None:
                    copy.lease = lease
                    cache.put(key, copy, size, room)


def _open_sound(folder: Location) -> TileStore | None:
    store = metadata.open_store(folder)
    return store if store is not None and all(map(store.is_sound, store.layout.tiles())) else None


def _clone(store: TileStore, folder: Location) -> TileStore | None:
    """Copy a store, or return None if that cannot be done, as on a disk without hard links."""
    if not (store.location.is_local and folder.is_local):
        return None
    folder.remove()
    # Tiles are never changed, so on one disk the copy can share their files.
    copy = os.link if store.location.device() == folder.parent.device() else shutil.copy2
    with suppress(OSError):
        shutil.copytree(store.location.path, folder.path, copy_function=copy)
        if (clone := metadata.open_store(folder)) is not None:
            return clone
    folder.remove()
    return None


def _save(workspace: Workspace, name: str, arrays: Arrays) -> None:
    workspace.claim()
    packed = io.BytesIO()
    np.savez(packed, **arrays)  # type: ignore[arg-type]
    workspace.folder.put(name, [packed.getbuffer()])


def _load(file: Location) -> Arrays | None:
    """None if the file is missing, or if a crash left it damaged."""
    damage = FileNotFoundError, NotADirectoryError, EOFError, ValueError, zipfile.BadZipFile
    with suppress(*damage), file.open() as stream, np.load(stream) as archive:
        return dict(archive)
    return None
