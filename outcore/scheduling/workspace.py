"""A folder that a run works in: marked as outcore's, and locked while the run lives."""

from __future__ import annotations

import json
import tempfile
import uuid
import weakref
from typing import Any

import dask.config
import filelock

from outcore.base.errors import FormatError, OutputExistsError
from outcore.scheduling.options import Options
from outcore.storage.location import PARTIAL_SUFFIX, LocalLocation, Location, locate

MANIFEST_FORMAT = 1
MANIFEST = "outcore-job.json"
SCRATCH_PREFIX = "outcore-scratch-"
JOB_SUFFIX = ".outcore-job"
_LOCK = "outcore.lock"


class Workspace:
    """Nothing is made on the disk until `claim`."""

    def __init__(self, folder: Location) -> None:
        self.folder, self.is_claimed = folder, False
        self._lock: filelock.BaseFileLock | None = None

    def claim(self) -> None:
        """Make the folder and lock it. An object store has no locks; see `Job.check_still_ours`."""
        if self.is_claimed:
            return
        names = [name for name in self.folder.children() if not name.endswith(PARTIAL_SUFFIX)]
        if MANIFEST not in names and set(names) - {_LOCK}:
            raise OutputExistsError(f"{self.folder} is not outcore's; move it out of the way")
        self.folder.make_folder()
        if isinstance(self.folder, LocalLocation):
            lock = filelock.FileLock((self.folder / _LOCK).path, thread_local=False)
            try:
                lock.acquire(timeout=0)
            except filelock.Timeout:
                raise OutputExistsError(
                    f"another running job holds {self.folder}; wait for it, or use another output"
                ) from None
            self._lock = lock
        self.is_claimed = True
        if not (self.folder / MANIFEST).exists():
            self.write({})

    def read(self) -> dict[str, Any]:
        """The manifest; empty if there is none, or if a power cut left it unreadable."""
        try:
            manifest = json.loads((self.folder / MANIFEST).read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return {}
        if manifest.get("format", 0) > MANIFEST_FORMAT:
            raise FormatError(f"{self.folder} was made by a newer outcore; upgrade to use it")
        return manifest

    def write(self, manifest: dict[str, Any]) -> None:
        text = json.dumps({**manifest, "format": MANIFEST_FORMAT}, indent=1)
        self.folder.put(MANIFEST, [text.encode()])

    def clear(self) -> None:
        for name in self.folder.children():
            if name not in (MANIFEST, _LOCK):
                (self.folder / name).remove()

    def remove(self) -> None:
        if self.is_claimed:
            self.clear()  # the manifest goes last, so that an interrupted removal can be found
            self.folder.remove()
            self.release()

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()
        self._lock, self.is_claimed = None, False


def scratch_root(options: Options) -> Location:
    default = dask.config.get("temporary-directory", None) or tempfile.gettempdir()
    return locate(options.scratch or default, options.storage_options)


def new_scratch(options: Options) -> Workspace:
    return Workspace(scratch_root(options) / f"{SCRATCH_PREFIX}{uuid.uuid4().hex}")


class Lease:
    """Removes a workspace when the last reference in this process goes. Copies hold nothing."""

    def __init__(self, workspace: Workspace) -> None:
        weakref.finalize(self, workspace.remove)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()

    def __deepcopy__(self, memo: Any) -> Lease:
        return self
