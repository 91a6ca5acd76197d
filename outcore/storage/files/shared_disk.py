"""Coping with a disk that several hosts share, each through a cache of its own."""

from __future__ import annotations

import errno
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import filelock

from outcore.storage.files.location import Location

# These are the seconds to wait before each new look for what another host has written.
LOOKING_PAUSES = (0.0, 0.01, 0.05, 0.2, 0.7, 2.0, 2.0)
_NO_LOCKS = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP}


def name_cache(location: Location) -> tuple[str, int | None]:
    """Name the cache through which this process sees a path: its host and its mount."""
    return socket.gethostname(), location.device()


def wait_to_see(location: Location, is_seen: Callable[[], object]) -> bool:
    """Wait a few seconds for what another host has done at `location`, and say if it showed."""
    if is_seen():
        return True
    for pause in LOOKING_PAUSES if location.is_local else ():
        time.sleep(pause)
        for folder in reversed([*location.parents()]):
            # NFS remembers that a name was missing, until the folder that holds it is opened.
            with suppress(OSError), os.scandir(folder.path):
                pass
        if is_seen():
            return True
    return False


def lock_file(path: str) -> Callable[[], None]:
    """Lock a file if its file system has locks, and return the call that unlocks it."""
    lock = filelock.FileLock(path, thread_local=False)
    try:
        _try_flock(path)
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise BlockingIOError(f"{path} is locked") from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return lambda: None
    return lock.release


def _try_flock(path: str) -> None:
    """Without flock, filelock lets the file itself be the lock, which outlives a killed job."""
    if sys.platform != "win32":
        import fcntl

        with open(path, "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextmanager
def lock_folder(path: str) -> Iterator[None]:
    """Wait for a folder's lock, if it can have one. Its readers would meet a lock file."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                # Closing would not unlock it if another thread has forked meanwhile.
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield
