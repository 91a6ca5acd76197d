"""Starting servers on loopback, and ending them."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress

import psutil
import pytest
from faults import wait_until


def need(*programs, root=False):
    """Skip the test unless the programs are on PATH, and give the first one's path."""
    if missing := [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"{missing[0]} is not on PATH")
    if root and os.geteuid():
        pytest.skip("only root can start this")
    return shutil.which(programs[0])


def listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
        return True
    return False


@contextmanager
def running(command, log, is_ready, **options):
    """Run a server for the length of the block, and check that only this host can reach it."""
    with open(log, "w") as file:
        process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, **options)
    try:
        wait_until(lambda: process.poll() is not None or is_ready())
        assert process.poll() is None, log.read_text()[-2000:]
        sockets = psutil.Process(process.pid).net_connections()
        assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} <= {"127.0.0.1"}
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        process.kill()
        process.wait()
