"""The command that shows outcore at work with no input."""

from __future__ import annotations

import sys
import time
from pathlib import Path
from typing import Any

import click

import outcore as oc
from outcore.cli import clusters
from outcore.cli.flags import POSITIVE

_WORKERS, _MEMORY = 2, 512 * 2**20
_LARGEST_RESIDUAL = 1e-12


@click.command()
@click.option(
    "--size",
    type=POSITIVE,
    default=12_000,
    metavar="N",
    help="The matrix's rows.",
    show_default=True,
)
def demo(size: int) -> None:
    """Factor a matrix larger than the workers' memory.

    Starts two workers of 512 MiB, factors a kernel matrix that is never stored, checks the factor,
    and leaves no files.
    """
    import numpy as np

    from outcore.base.units import format_bytes

    rng = np.random.default_rng(0)
    matrix = oc.add_diagonal(oc.pairwise(_kernel, rng.uniform(0, 100, size)), 0.1)
    click.echo(
        f"Cholesky of a {size:,} x {size:,} kernel matrix ({format_bytes(matrix.nbytes)}) on "
        f"{_WORKERS} workers of {format_bytes(_MEMORY)}"
    )
    with (
        clusters.temporary_folder() as folder,
        clusters.local_cluster(_WORKERS, 1, _MEMORY) as client,
    ):
        click.echo(clusters.open_dashboard(client))
        options: dict[str, Any] = {"client": client, "scratch": folder}
        start = time.perf_counter()
        try:
            factor = oc.save(oc.cholesky(matrix), f"{folder}/factor.zarr", progress=True, **options)
        except BaseException as error:
            error.__notes__ = []  # They say how to resume, but the folder is about to be removed.
            raise
        seconds = time.perf_counter() - start
        click.echo(f"Time:      {seconds:.1f} s, {size**3 / 3e9 / seconds:.1f} GFLOP/s")
        probes = rng.standard_normal((size, 2))
        products = matrix @ probes, factor @ (factor.T @ probes)
        expected, actual = oc.compute(*products, progress=False, **options)
        peaks = client.run(_peak_rss).values()
    click.echo(f"Peak RSS:  {' and '.join(map(format_bytes, peaks))}")
    residual = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    click.echo(f"Residual:  {residual:.1e} (|L L'v - A v| / |A v| for random v)")
    if not residual <= _LARGEST_RESIDUAL:
        raise click.ClickException(
            f"the factor is wrong: its residual is above {_LARGEST_RESIDUAL:g}; please report this"
        )


def _kernel(x: Any, y: Any) -> Any:
    return 1 / (1 + (x[:, None] - y) ** 2)


def _peak_rss() -> int:
    if sys.platform == "linux":  # There, getrusage would count the parent's size too.
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
