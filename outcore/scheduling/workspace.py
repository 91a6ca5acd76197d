"""A folder that a run works in: marked as outcore's, and locked while the run lives."""

from __future__ import annotations

import json
import os
import re
import tempfile
import uuid
from contextlib import suppress
from typing import Any

import dask.config
import filelock

from outcore.base.errors import FormatError, OutputExistsError
from outcore.scheduling.options import Options
from outcore.storage.files.local import LocalLocation
from outcore.storage.files.locate import locate
from outcore.storage.files.location import PARTIAL_SUFFIX, Location

MANIFEST_FORMAT = 1
MANIFEST = "outcore-job.json"
SCRATCH_PREFIX = "outcore-scratch-"
_LOCK = "outcore.lock"
# On an object store, a task that outlives its run can leave tiles after the manifest has gone.
_OUR_NAMES = re.compile(rf"{re.escape(_LOCK)}|.+-[0-9a-f]{{32}}|.+\.[0-9a-f]{{32}}{PARTIAL_SUFFIX}")


class Workspace:
    """Nothing is made on the disk until `claim`."""

    def __init__(self, folder: Location) -> None:
        self.folder, self.is_claimed = folder, False
        self._lock: filelock.BaseFileLock | None = None

    def is_outcores(self) -> bool:
        names = self.folder.children()
        return MANIFEST in names or (bool(names) and all(map(_OUR_NAMES.fullmatch, names)))

    def claim(self) -> None:
        """Make the folder and lock it. An object store has no locks; see `Job.check_still_ours`."""
        if self.is_claimed:
            return
        in_use = self.folder.children() if self.folder.is_folder() else self.folder.exists()
        if in_use and not self.is_outcores():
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
        if not isinstance(manifest, dict):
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
        if not self.is_claimed:
            return
        try:
            self.clear()  # the manifest goes last, so that an interrupted removal can be found
            if isinstance(self.folder, LocalLocation):
                (self.folder / MANIFEST).remove()
                (self.folder / _LOCK).remove()
                with suppress(OSError):  # with the lock gone, another run may have moved in
                    os.rmdir(self.folder.path)
            else:
                self.folder.remove()
        finally:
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
