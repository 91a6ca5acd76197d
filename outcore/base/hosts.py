"""Telling whether the process that left something behind is still there."""

import os
import socket
from contextlib import suppress

import psutil
import xxhash


def name_process_table() -> str:
    """Return a short name that processes share just if they can see each other's ids."""
    name = socket.gethostname()
    with suppress(OSError):  # Containers may share their host's name, but not its processes.
        name += os.readlink("/proc/self/ns/pid")
    return xxhash.xxh32_hexdigest(name.encode())


def is_alive(pid: int) -> bool:
    """Whether a process here has this id, and has not ended."""
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return psutil.pid_exists(pid)  # The system may hide other users' processes.
    except psutil.AccessDenied:
        return True
