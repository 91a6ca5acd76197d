"""A folder that a run works in: marked as outcore's, and locked while the run lives."""

from __future__ import annotations

import json
import re
import tempfile
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import dask.config

from outcore.base.errors import FormatError, OutputExistsError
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


class Workspace:
    """Nothing is made on the disk until `claim`."""

    def __init__(self, folder: Location) -> None:
        self.folder, self.is_claimed = folder, False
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
        self.folder.make_folder()
        try:
            self._unlock = (self.folder / _LOCK).lock()
        except BlockingIOError:
            raise OutputExistsError(
                f"another running job holds {self.folder}; wait for it, or use another output"
            ) from None
        self.is_claimed = True
        if not (self.folder / MANIFEST).exists():
            self.write({})

    def read(self) -> dict[str, Any]:
        """The manifest. It is empty if there is none, or if a power cut left it unreadable."""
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
        """Replace the manifest."""
        text = json.dumps({**manifest, "format": MANIFEST_FORMAT}, indent=1)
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


def scratch_root(options: Options) -> Location:
    """The folder below which runs make their scratch."""
    default = dask.config.get("temporary-directory", None) or tempfile.gettempdir()
    return locate(options.scratch or default, options.storage_options)


def new_scratch(options: Options) -> Workspace:
    """A workspace with a name of its own, which is not made until it is claimed."""
    return Workspace(scratch_root(options) / f"{SCRATCH_PREFIX}{uuid.uuid4().hex}")
