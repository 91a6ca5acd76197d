"""The folder for scratch that nobody has named, and what a folder's file system is like."""

from __future__ import annotations

import os
import tempfile
from functools import cache
from pathlib import Path

import psutil

_IN_MEMORY = "tmpfs", "ramfs"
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
    return _find_file_system(folder) in _IN_MEMORY


def has_cached_writes(folder: str) -> bool:
    """Whether a write to a local folder only copies to the page cache, as on this host's disks."""
    return _find_file_system(folder) in (*_IN_MEMORY, "ext4", "xfs", "btrfs", "overlay", "apfs")


def _find_file_system(folder: str) -> str:
    kinds = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    path = Path(folder).resolve()
    return next((kinds[each] for each in (path, *path.parents) if each in kinds), "")
