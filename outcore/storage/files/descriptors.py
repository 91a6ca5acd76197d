"""The system's calls on files, in a form that Windows has too."""

from __future__ import annotations

import ctypes
import io
import os
import sys
from collections.abc import Sequence
from typing import Any

READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def read_at(descriptor: int, buffers: Sequence[Any], offset: int) -> int:
    """Fill `buffers` from `offset` on, and count the bytes. A descriptor serves one thread."""
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, buffers, offset)
    with io.FileIO(descriptor, closefd=False) as file:
        file.seek(offset)
        total = 0
        for buffer in buffers:
            total += (count := file.readinto(buffer) or 0)
            if count < len(buffer):
                break
    return total


def write_together(file: Any, parts: Sequence[memoryview]) -> None:
    """Write several buffers to a binary file, with one call if the system has one."""
    written = os.writev(file.fileno(), parts) if parts and hasattr(os, "writev") else 0
    if written == sum(map(len, parts)):
        return
    # After a short write, the file object writes the rest or raises the reason.
    for part in parts:
        file.write(part[written:])
        written = max(0, written - len(part))
    file.flush()


def sync_path(path: str) -> None:
    """Make a file's contents, or a folder's names, survive a power cut."""
    is_windows = sys.platform == "win32"  # It flushes only files, and those only if writable.
    if is_windows and os.path.isdir(path):
        return
    descriptor = os.open(path, os.O_RDWR if is_windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def exchange_paths(first: str, second: str) -> bool:
    """Swap two files or folders in one step, and say if that worked. NFS does not offer it."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if rename is None:
        return False
    sys.audit("os.rename", first, second, -1, -1)
    paths = _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second)
    return rename(*paths, _RENAME_EXCHANGE) == 0
