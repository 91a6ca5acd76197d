"""A folder that a run works in: private, marked as outcore's, and locked while the run lives."""

from __future__ import annotations

import json
import os
import re
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

import dask.config

from outcore.base.errors import FormatError, OutcoreError, OutputExistsError
from outcore.base.hosts import is_alive, name_process_table
from outcore.base.temporary import find_temporary_folder
from outcore.base.warning import warn
from outcore.scheduling.options import Options
from outcore.storage.files.locate import locate
from outcore.storage.files.location import PARTIAL_SUFFIX, Location

MANIFEST_FORMAT = 1
MANIFEST = "outcore-job.json"
STATUS = "outcore-status.json"
SCRATCH_PREFIX = "outcore-scratch-"
_LOCK = "outcore.lock"
# On an object store, a task that outlives its run can leave tiles after the manifest has gone.
_OUR_NAMES = re.compile(
    rf"{re.escape(_LOCK)}|{re.escape(STATUS)}|.+-[0-9a-f]{{32}}|.+\.[0-9a-f]{{32}}{PARTIAL_SUFFIX}"
)
# NFS and FUSE keep a file that is removed while it is open under such a name, until it is closed.
_STILL_OPEN = re.compile(r"\.(nfs|fuse_hidden)[0-9a-f]+")
# This scratch belongs to one process. A job's outlives its process, and is named otherwise.
_OWNED = re.compile(rf"{SCRATCH_PREFIX}([0-9a-f]{{8}})-([0-9]{{1,9}})-[0-9a-f]{{16}}")
_swept_roots: set[object] = set()


class Workspace:
    """Nothing is made on the disk until `claim`. The manifest then starts with `fields`."""

    def __init__(self, folder: Location, **fields: Any) -> None:
        self.folder, self.is_claimed, self._fields = folder, False, fields
        self._unlock: Callable[[], None] | None = None

    def is_outcores(self) -> bool:
        """Whether the folder holds a manifest, or only files that outcore makes."""
        names = self._list_names()
        return MANIFEST in names or (bool(names) and all(map(_OUR_NAMES.fullmatch, names)))

    def _list_names(self) -> list[str]:
        return [name for name in self.folder.children() if not _STILL_OPEN.fullmatch(name)]

    def claim(self) -> None:
        """Make the folder and lock it. Where there are no locks, see `Job.check_still_ours`."""
        if self.is_claimed:
            return
        in_use = self._list_names() if self.folder.is_folder() else self.folder.exists()
        if in_use and not self.is_outcores():
            raise OutputExistsError(f"{self.folder} is not outcore's; move it out of the way")
        self.folder.make_private_folder()
        try:
            self._unlock = (self.folder / _LOCK).lock()
        except BlockingIOError:
            raise OutputExistsError(
                f"another running job holds {self.folder}; wait for it, or use another output"
            ) from None
        self.is_claimed = True
        if not (self.folder / MANIFEST).exists():
            self.write(self._fields)

    def read(self) -> dict[str, Any]:
        """The manifest. It is empty if there is none, or if a power cut left it unreadable."""
        manifest = (self.folder / MANIFEST).read_json()
        if manifest.get("format", 0) > MANIFEST_FORMAT:
            raise FormatError(f"{self.folder} was made by a newer outcore; upgrade to use it")
        return manifest

    def write(self, manifest: dict[str, Any]) -> None:
        """Replace the manifest."""
        text = json.dumps({**manifest, "format": MANIFEST_FORMAT})  # Indenting is slow.
        self.folder.put(MANIFEST, [text.encode()])

    def clear(self) -> None:
        """Remove everything but the manifest and the lock."""
        for name in self._list_names():
            if name not in (MANIFEST, _LOCK):
                (self.folder / name).remove()

    def remove(self) -> bool:
        """Remove the folder, if this process has claimed it. If that is denied, warn and say so."""
        if not self.is_claimed:
            return True
        try:
            # The manifest goes last, so that `outcore clean` can find an interrupted removal.
            self.clear()
            (self.folder / MANIFEST).remove()
            with suppress(PermissionError):  # On Windows, the lock goes when it is released.
                (self.folder / _LOCK).remove()
            self.release()
            self.folder.remove_emptied()
        except PermissionError as error:
            warn(f"{self.folder} is no longer needed, but could not be removed ({error})")
            return False
        finally:
            self.release()
        return True

    def release(self) -> None:
        """Give up the lock, and leave the folder as it is."""
        if self._unlock is not None:
            self._unlock()
        self._unlock, self.is_claimed = None, False


class _OwnedScratch(Workspace):
    def claim(self) -> None:
        if not self.is_claimed:
            _remove_abandoned(self.folder.parent)
        super().claim()


def scratch_root(options: Options) -> Location:
    """The folder below which runs make their scratch."""
    return locate(_name_root(options), options.storage_options)


def _name_root(options: Options) -> Any:
    named = options.scratch or dask.config.get("temporary-directory", None)
    return named or find_temporary_folder()


def new_scratch(options: Options) -> Workspace:
    """A workspace that belongs to this process, and is not made until it is claimed."""
    name = f"{SCRATCH_PREFIX}{name_process_table()}-{os.getpid()}-{uuid.uuid4().hex[:16]}"
    return _OwnedScratch(scratch_root(options) / name)


def find_owner(folder: Location) -> Literal["alive", "dead", "elsewhere"] | None:
    """Say what has become of the process to which scratch belongs, if it belongs to one."""
    if (owner := _OWNED.fullmatch(folder.name)) is None:
        return None
    if owner[1] != name_process_table():
        return "elsewhere"
    return "alive" if is_alive(int(owner[2])) else "dead"


def remove_abandoned_once(options: Options) -> None:
    """Remove dead processes' scratch at this process's first run, even if that needs none."""
    if (root := str(_name_root(options))) not in _swept_roots:
        _swept_roots.add(root)
        if "://" not in root:
            _remove_abandoned(scratch_root(options))


def _remove_abandoned(root: Location) -> None:
    """Another user's scratch, or storage that fails, must not fail the run that tidies up."""
    with suppress(OSError):
        for name in filter(_OWNED.fullmatch, root.children()):
            if find_owner(folder := root / name) == "dead" and not folder.is_link():
                with suppress(OSError, OutcoreError):
                    (workspace := Workspace(folder)).claim()  # A forked child may hold the lock.
                    workspace.remove()
