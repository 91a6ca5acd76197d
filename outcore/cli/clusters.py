"""Starting a cluster on this machine, or joining one that runs."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import click

from outcore.cli import signals

LEAN = {
    # Dask's sampling profiler and its 20 ms tick take about 4% of each core from the tasks.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    # This keeps an urgent task from waiting behind a long one while another worker idles.
    "distributed.scheduler.worker-saturation": 1.0,
}


def check_room(workers: int, threads: int, memory: int) -> None:
    """Refuse workers that are too small to start, which Dask would restart without end."""
    from outcore.base.units import MiB, format_bytes
    from outcore.scheduling.options import Options
    from outcore.scheduling.planning.budget import for_imagined_cluster

    budget = for_imagined_cluster(Options(memory=memory, workers=workers, threads=threads))
    if budget.room(compiled=False) <= 0:
        raise click.ClickException(
            f"a worker of {format_bytes(memory)} has no room for data; give --memory "
            f"{budget.needed(8 * MiB, compiled=True) // MiB}MiB or more, or leave out --workers"
        )


@contextmanager
def temporary_folder() -> Iterator[str]:
    """Give a folder for the block. If this process is killed, `outcore clean` finds it."""
    from outcore.scheduling.options import Options
    from outcore.scheduling.workspace import new_scratch

    workspace = new_scratch(Options())
    try:
        workspace.claim()
        yield workspace.folder.path
    finally:
        workspace.remove()


@contextmanager
def local_cluster(workers: int, threads: int, memory: int) -> Iterator[Any]:
    """Start workers that listen on loopback alone and leave no files, and give their client."""
    import dask.config
    from distributed import Client, LocalCluster

    from outcore.display.dashboard.feed import wait_for_viewers

    with ExitStack() as stack:
        stack.enter_context(_silence_dask_logs())
        folder = stack.enter_context(temporary_folder())
        with signals.hold_while_spawning(), dask.config.set({"temporary-directory": folder} | LEAN):
            cluster = LocalCluster(
                n_workers=workers,
                threads_per_worker=threads,
                memory_limit=memory,
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                silence_logs=logging.CRITICAL,
            )
            stack.enter_context(cluster)
            client = stack.enter_context(Client(cluster, set_as_default=False))
        stack.callback(wait_for_viewers, client)
        yield client


@contextmanager
def join_cluster(address: str) -> Iterator[Any]:
    """Give a client of the scheduler at `address`."""
    from distributed import Client

    class ClosingClient(Client):
        def start(self, **options: Any) -> None:
            try:
                super().start(**options)
            except BaseException:
                self.close()  # A half-open client would delay this process's exit by a minute.
                raise

    with _silence_dask_logs():
        try:
            client = ClosingClient(address, set_as_default=False)
        except (OSError, ValueError) as error:
            raise click.ClickException(
                f"no scheduler answers at {address} ({error}); check the address, which looks "
                "like tcp://HOST:8786"
            ) from None
        with client:
            yield client


def open_dashboard(client: Any) -> str:
    """Put up outcore's page, and return the line that tells the user where it is."""
    from outcore.display.dashboard.feed import add_page

    with suppress(Exception):  # The job's own checks name what is wrong with the scheduler.
        add_page(client)
    return f"Dashboard: {client.dashboard_link.removesuffix('/status')}/outcore"


@contextmanager
def _silence_dask_logs() -> Iterator[None]:
    """Hide Dask's logs, since a failure reaches the user as the job's own error."""
    loggers = [logging.getLogger(name) for name in ("distributed", "tornado", "bokeh", "asyncio")]
    levels = [each.level for each in loggers]
    for each in loggers:
        each.setLevel(logging.CRITICAL + 1)
    try:
        yield
    finally:
        for each, level in zip(loggers, levels, strict=True):
            each.setLevel(level)
