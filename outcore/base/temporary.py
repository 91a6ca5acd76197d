"""The folder for scratch that nobody has named. Files in a tmpfs take memory, not disk."""

from __future__ import annotations

import os
import tempfile
from functools import cache
from pathlib import Path

import psutil

# Systems whose /tmp is in memory keep this one on a disk, for large files.
_FOR_LARGE_FILES = "/var/tmp"


def find_temporary_folder() -> str:
    """Return the system's temporary folder or, if that is in memory, the one for large files."""
    folder = tempfile.gettempdir()
    is_unfit = "TMPDIR" not in os.environ and is_in_memory(folder)
    return _FOR_LARGE_FILES if is_unfit and os.access(_FOR_LARGE_FILES, os.W_OK) else folder


@cache
def is_in_memory(folder: str) -> bool:
    """Whether the files in a local folder take memory."""
    kinds = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    path = Path(folder).resolve()
    kind = next((kinds[each] for each in (path, *path.parents) if each in kinds), "")
    return kind in ("tmpfs", "ramfs")
