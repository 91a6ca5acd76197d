"""`dask scheduler` and `dask worker`, each a process of its own on loopback."""

import json
import subprocess
from contextlib import ExitStack, suppress

from distributed import Client
from faults import TIMEOUT, python, wait_until

_LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


class DaskProcesses(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.workers = folder, []

    def __enter__(self):
        file = self.folder / "scheduler" / "address.json"

        def address():
            with suppress(OSError, ValueError):
                return json.loads(file.read_text())["address"]

        try:
            self.scheduler = self._start("scheduler", "--port", "0", "--scheduler-file", file)
            self.address = wait_until(address)
            self.client = Client(self.address, set_as_default=False, timeout=10)
        except BaseException:
            self.close()
            raise
        self.callback(self._close_client)
        return self

    def _close_client(self):
        with suppress(TimeoutError, OSError):
            self.client.close(timeout=2)

    def _start(self, kind, *arguments, name=None, env=None, prefix=()):
        home = self.folder / (name or kind)
        home.mkdir(parents=True)
        command = "-m", "dask", kind, *_LOOPBACK, *arguments
        settings = {"DASK_TEMPORARY_DIRECTORY": str(home)} | (env or {})
        return self.enter_context(
            python(*command, cwd=home, env=settings, prefix=prefix, output=subprocess.DEVNULL)
        )

    def start_worker(self, threads=1, memory="1GiB", **options):
        name = f"worker-{len(self.workers)}"
        sizes = "--nthreads", threads, "--memory-limit", memory
        arguments = self.address, "--no-nanny", "--name", name, *sizes
        self.workers.append(self._start("worker", *arguments, name=name, **options))
        return self.workers[-1]

    def wait_for_workers(self, count):
        wait_until(lambda: len(self.client.nthreads(callback_timeout=TIMEOUT)) == count)

    def with_workers(self, count):
        """Replace the workers that have died, or end those that are too many."""
        alive = [worker for worker in self.workers if worker.poll() is None]
        for worker in alive[count:]:
            kill(worker)
        self.wait_for_workers(min(count, len(alive)))
        for _ in range(count - len(alive)):
            self.start_worker()
        self.wait_for_workers(count)
        return self.client

    def worker(self, pid):
        return next(worker for worker in self.workers if worker.pid == pid)


def kill(process):
    process.kill()
    process.wait()
