"""What planning learns from data, kept so that it is worked out once.

An analysis is a few arrays, and an import is a store. Each goes by a name that covers the
fingerprints of its inputs. A job keeps its own in its folder, so that it resumes with the same
ones, and the process keeps the latest in scratch, for later calls.
"""

from __future__ import annotations

import io
import os
import shutil
import threading
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from outcore.base.units import KiB
from outcore.graph.core.lowering import Arrays, Planner
from outcore.graph.core.node import Node
from outcore.scheduling.identity.identify import digest, identify
from outcore.scheduling.leases import Lease
from outcore.scheduling.options import Options
from outcore.scheduling.workspace import Workspace, new_scratch, scratch_root
from outcore.storage.files.location import Location
from outcore.storage.importing.run import import_entries
from outcore.storage.source import Entries
from outcore.storage.tiles import metadata
from outcore.storage.tiles.store import TileStore

MOST_KEPT = 16
_MOST_BYTES_IN_MEMORY = 256 * KiB
# An import's tiles suit a budget. One that was made for a somewhat smaller budget still does.
_SMALLER_BY = 8


class _Shelf:
    """The latest things that this process has worked out. Dropping one frees its scratch."""

    def __init__(self) -> None:
        self._items: OrderedDict[str, Any] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, name: str) -> Any:
        with self._lock:
            if name in self._items:
                self._items.move_to_end(name)
            return self._items.get(name)

    def put(self, name: str, item: Any) -> None:
        with self._lock:
            self._items[name] = item
            while len(self._items) > MOST_KEPT:
                self._items.popitem(last=False)

    def clear(self) -> None:
        with self._lock:
            self._items.clear()


shelf = _Shelf()


class Analyses:
    """One call's analyses and imports. With a `job`, they are also pinned in its folder."""

    def __init__(self, options: Options, job: Workspace | None = None) -> None:
        self.options, self.job = options, job
        self._found: dict[str, Any] = {}

    def find(self, op: Node | None, key: object, work: Callable[[], Arrays]) -> Arrays:
        """The result of `work`, which depends on nothing but `key` and the value of `op`."""
        identity = identify([op] if op else [], key)
        if identity.get("doubt"):
            return work()
        name = f"analysis-{digest(identity)}"
        if name not in self._found:
            self._found[name] = self._find_lasting(name, work)
        return self._found[name]

    def _find_lasting(self, name: str, work: Callable[[], Arrays]) -> Arrays:
        if self.job is not None and (pinned := _load(self.job.folder / name)) is not None:
            return pinned
        kept = shelf.get(name)
        arrays = _load(kept[0]) if isinstance(kept, tuple) else kept
        if arrays is None:
            arrays = work()
            self._keep(name, arrays)
        if self.job is not None:
            _save(self.job, name, arrays)
        return arrays

    def _keep(self, name: str, arrays: Arrays) -> None:
        size = sum(array.nbytes for array in arrays.values())
        if size <= _MOST_BYTES_IN_MEMORY:
            shelf.put(name, arrays)
        elif (scratch := self._spare_scratch(size)) is not None:
            lease = Lease(scratch)
            with suppress(OSError):  # Keeping it only saves time, so it must not fail the call.
                _save(scratch, name, arrays)
                shelf.put(name, (scratch.folder / name, lease))

    def _spare_scratch(self, size: int) -> Workspace | None:
        scratch = new_scratch(self.options)
        has_room = scratch.folder.is_local and 4 * size < scratch.folder.parent.free_bytes()
        return scratch if has_room else None

    def import_entries(self, planner: Planner, entries: Entries) -> TileStore:
        """The file as a finished store, which is made only if no earlier one will do."""
        job = digest(entries.label, entries.fingerprint(), planner.max_tile)
        if job not in self._found:
            self._found[job] = self._import(planner, entries, job)
        return self._found[job]

    def _import(self, planner: Planner, entries: Entries, job: str) -> TileStore:
        name, key = f"import-{job}", digest(job, scratch_root(self.options))
        if self.job is not None and (pinned := _open_sound(self.job.folder / name)) is not None:
            return pinned
        made_for, kept = shelf.get(key) or (0, None)
        suits = made_for <= planner.sparse_entries <= _SMALLER_BY * made_for
        kept = kept if kept and suits and kept.location.exists() else None
        if kept is not None and self.job is None:
            return kept
        home = self.job or new_scratch(self.options)
        lease, folder = None if self.job else Lease(home), home.folder / name
        home.claim()
        folder.remove()
        if kept is not None and kept.location.is_local and folder.is_local:
            return _clone(kept, folder)
        sizes = planner.memory, planner.sparse_entries, planner.max_tile
        store = import_entries(entries, folder, job, *sizes)
        store.lease = lease
        is_file = entries.location is not None and entries.doubt is None
        if is_file and (lasting := self._lasting_copy(store, name)) is not None:
            shelf.put(key, (planner.sparse_entries, lasting))
        return store

    def _lasting_copy(self, store: TileStore, name: str) -> TileStore | None:
        """A job's folder goes when the job ends, so its import is kept as a copy."""
        if self.job is None:
            return store
        size = sum(map(store.tile_bytes, store.layout.tiles()))
        if store.location.is_local and (scratch := self._spare_scratch(size)) is not None:
            lease = Lease(scratch)
            with suppress(OSError):
                scratch.claim()
                copy = _clone(store, scratch.folder / name)
                copy.lease = lease
                return copy
        return None


def _open_sound(folder: Location) -> TileStore | None:
    store = metadata.open_store(folder)
    return store if store is not None and all(map(store.is_sound, store.layout.tiles())) else None


def _clone(store: TileStore, folder: Location) -> TileStore:
    """Tiles are never changed, so on one disk the copy can share their files."""
    is_one_disk = store.location.device() == folder.parent.device()
    copy = os.link if is_one_disk else shutil.copy2
    shutil.copytree(store.location.path, folder.path, copy_function=copy)
    clone = metadata.open_store(folder)
    assert clone is not None
    return clone


def _save(workspace: Workspace, name: str, arrays: Arrays) -> None:
    workspace.claim()
    packed = io.BytesIO()
    np.savez(packed, allow_pickle=False, **arrays)
    workspace.folder.put(name, [packed.getbuffer()])


def _load(file: Location) -> Arrays | None:
    """None if the file is missing, or if a crash left it damaged."""
    damage = FileNotFoundError, NotADirectoryError, EOFError, ValueError, zipfile.BadZipFile
    with suppress(*damage), file.open() as stream, np.load(stream) as archive:
        return dict(archive)
    return None
