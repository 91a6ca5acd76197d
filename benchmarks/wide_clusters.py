"""Cholesky on clusters that are not here: planning at scale, a simulation, and Dask's overhead.

The simulation plays the real task graph, with its priorities, on a given number of workers. A task
takes its flops at the measured rate, its bytes at the stated bandwidth, and a fixed latency. The
scheduler hands out one task at a time. A task waits for the tile that it starts from. Its other
reads, and the commit of the worker's previous tile, share the worker's link while it computes, as
far as the plan gives it memory for that. How much of them is hidden is measured on a real run.
"""

import heapq
import itertools
import os
import shutil
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import click
import numpy as np

import outcore as oc
from harness import in_new_process, peak_memory, workers
from outcore.api.core.options import new_session
from outcore.kernels.dense import blas
from outcore.scheduling.computing import plan_saving
from outcore.scheduling.running.blas_threads import serial_blas
from outcore.storage.tiles.dense import DenseStore
from workloads.common import write_positive_definite
from workloads.sparse_cholesky import laplacian


class Machine(NamedTuple):
    flops: float  # a second, for one worker
    read: float  # bytes a second, for one worker
    write: float
    overlap: float  # the share of the shorter of computing and waiting that is hidden
    latency: float = 0.005  # seconds a task, on its worker
    dispatch: float = 0.001  # seconds a task, on the one scheduler


def huge_factor(folder, size):
    """The factor of a file that has no blocks on the disk."""
    path = folder / f"{size}.bin"
    with open(path, "wb") as file:
        file.truncate(8 * size * size)
    return oc.cholesky(oc.immutable_const(path, "float64", (size, size)))


def plan_of(tensor, **options):
    return plan_saving(new_session("plan", options, also=("workers",)), [tensor._node])


def simulate(run, count, machine):
    """The seconds that `count` workers take."""
    steps, priorities = run.schedule.steps, run.schedule.priorities
    missing, followers = [len(step.after) for step in steps], [[] for _ in steps]
    for step in steps:
        for other in step.after:
            followers[other.position].append(step.position)
    ready = [(-priorities[at], at) for at, waits in enumerate(missing) if not waits]
    heapq.heapify(ready)
    # An idle worker is the time at which its link is free. An event frees a worker or ends a step.
    idle, events, now, scheduler_free = [0.0] * count, [], 0.0, 0.0
    while ready or events:
        while ready and idle:
            step = steps[heapq.heappop(ready)[1]]
            scheduler_free = max(now, scheduler_free) + machine.dispatch
            left, ended = time_step(run, step, machine, scheduler_free, heapq.heappop(idle))
            heapq.heappush(events, (left, "left", ended))
            heapq.heappush(events, (ended, "ended", step.position))
        now, kind, value = heapq.heappop(events)
        if kind == "left":
            heapq.heappush(idle, value)
        for at in followers[value] if kind == "ended" else ():
            missing[at] -= 1
            if not missing[at]:
                heapq.heappush(ready, (-priorities[at], at))
    return now


def time_step(run, step, machine, start, link_free):
    """When a step that starts at `start` leaves its worker, and when its tile is committed."""
    if step.kind != "tiles":
        return start + machine.latency, start + machine.latency
    overlap = run.memory.overlap_of(step.stage)
    first = min(step.bytes_read, step.stage.tile_bytes) / machine.read
    waiting = step.bytes_read / machine.read - first + max(0, link_free - start)
    computing = step.flops / machine.flops
    hidden = machine.overlap * min(computing, waiting) * (overlap.ahead > 0)
    computed = start + machine.latency + first + computing + waiting - hidden
    ended = computed + step.bytes_written / machine.write
    return computed if overlap.behind else ended, ended


def measure_overlap(folder, size=6144):
    """Factor a matrix on one thread, with a store that sleeps half as long as the thread works."""
    write_positive_definite(folder / "small.npy", size)
    factor, paths = oc.cholesky(oc.open(folder / "small.npy")), itertools.count()
    link, read, slept = threading.Lock(), DenseStore.read, []

    def save():
        options = {"max_tile": 1024, "threads": 1, "memory": "512MiB", "progress": False}
        oc.save(factor, folder / f"overlap-{next(paths)}", **options)

    def read_slowly(store, region, out=None):
        with link:
            started = time.perf_counter()
            time.sleep(store.fetched_bytes(region) / rate)
            slept.append(time.perf_counter() - started)
        return read(store, region, out)

    alone = median_time(save, 3)
    rate = (oc.plan(factor, max_tile=1024, threads=1).bytes_read - 4 * size**2) / (alone / 2)
    with patch.object(DenseStore, "read", read_slowly):
        slowed = median_time(save, 3)
    return min(1, 1 - (slowed - alone) / (sum(slept) / 3))


def measure_machine(folder):
    """One core's rates on a tile's update, and on reading a slab, and on saving."""
    tile, slab = np.zeros((2048, 2048)), np.random.default_rng(0).random((2048, 256))
    with serial_blas:
        flops = 2 * tile.size * 256 / median_time(lambda: blas.gemm(tile, slab, slab.T), 200)
    matrix, paths = np.ones((8192, 4096)), (folder / f"{n}.zarr" for n in range(9))
    write = matrix.nbytes / median_time(
        lambda: oc.save(matrix, next(paths), threads=1, progress=False), 3
    )
    stored, starts = oc.open(folder / "0.zarr")._node.source, iter(range(0, 4096, 256))

    def read_slab():
        start = next(starts)
        stored.read((range(2048), range(start, start + 256)), slab)

    read = slab.nbytes / median_time(read_slab, 15)
    return Machine(flops, read, write, measure_overlap(folder))


def median_time(work, times):
    def timed():
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return float(np.median([timed() for _ in range(times)]))


def check_against_real_runs(folder, machine, size=12288):
    write_positive_definite(folder / "a.npy", size)
    factor = oc.cholesky(oc.open(folder / "a.npy"))

    def save():
        shutil.rmtree(folder / "factor", ignore_errors=True)
        oc.save(factor, folder / "factor", progress=False)

    # Reading from the page cache is work for the same cores, so none of it is hidden.
    serial = machine._replace(overlap=0)
    for count in (1, 2):
        simulated = simulate(plan_of(factor, workers=count, memory="512MiB"), count, serial)
        with workers(count=count):
            real = median_time(save, 3)
        print(f"n = {size:,} on {count}: simulated {simulated:.1f} s, real {real:.1f} s")


def time_planning(folder):
    factor = huge_factor(folder, 10**6)
    started = time.perf_counter()
    plan = oc.plan(factor, workers=1000, memory="16GiB")
    print(
        f"planning n = 1,000,000 for 1,000 workers of 16 GiB: {time.perf_counter() - started:.1f} "
        f"s, {peak_memory(os.getpid()) / 2**20:.0f} MiB, {plan.tasks:,} tasks, {plan.edges:,} edges"
    )


def simulate_wide(folder, machine, bandwidths):
    """Efficiency is against every worker doing nothing but the factorization's flops."""
    for size, count in itertools.product((10**6, 250_000), (10, 100, 1000)):
        run = plan_of(huge_factor(folder, size), workers=count, memory="16GiB")
        ideal, figures = size**3 / 3 / machine.flops / count, []
        for rate in bandwidths:
            seconds = simulate(run, count, machine._replace(read=1e6 * rate, write=1e6 * rate))
            figures.append(f"{ideal / seconds:.0%} ({seconds / 3600:.2f} h) at {rate} MB/s")
        print(f"simulated: n = {size:>9,} on {count:>5,} workers: {', '.join(figures)}")


def simulate_sparse(folder, machine, bandwidths, side):
    """The same for a cube's Laplacian. The analysis runs in one process, and is timed apart."""
    factor = oc.cho_factor(laplacian(side, side, side))
    for count in (10, 100):
        started = time.perf_counter()
        run = plan_of(factor, workers=count, memory="16GiB", scratch=folder)
        print(f"planning {side} cubed: {time.perf_counter() - started:.0f} s", *run.plan.remarks)
        ideal, figures = run.plan.flops / machine.flops / count, []
        for rate in bandwidths:
            # Records are not read ahead, so no waiting is hidden.
            link = machine._replace(read=1e6 * rate, write=1e6 * rate, overlap=0)
            seconds = simulate(run, count, link)
            figures.append(f"{ideal / seconds:.0%} ({seconds:.0f} s) at {rate} MB/s")
        print(f"simulated: {side} cubed on {count} workers: {', '.join(figures)}")


def time_scheduler(folder, tasks):
    """Tiles so small that all the time is overhead: planning, the scheduler, and committing."""
    tensor = oc.asarray(np.broadcast_to(oc.asarray(1.0), 8 * tasks)) + 1
    with workers("2GiB"):
        seconds = median_time(
            lambda: oc.save(tensor, folder / "many", max_tile=8, progress=False), 1
        )
    print(f"{tasks:,} tasks, real scheduler: {seconds:.0f} s, {1000 * seconds / tasks:.2f} ms each")


@click.command()
@click.option(
    "--bandwidth",
    multiple=True,
    default=[200, 2000],
    show_default=True,
    help="The store's MB/s for a worker.",
)
@click.option("--tasks", default=100_000, show_default=True, help="For the scheduler; 0 skips it.")
@click.option("--check/--no-check", default=True, help="Compare the simulation with real runs.")
@click.option("--cube", default=200, show_default=True, help="A sparse factor's side; 0 skips it.")
def main(bandwidth, tasks, check, cube):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        in_new_process(time_planning, folder)
        machine = measure_machine(folder)
        print(
            f"one core: {machine.flops / 1e9:.0f} GFLOP/s, reads {machine.read / 1e9:.1f} GB/s, "
            f"writes {machine.write / 1e9:.1f} GB/s, hides {machine.overlap:.0%} of its waiting"
        )
        simulate_wide(folder, machine, bandwidth)
        if cube:
            simulate_sparse(folder, machine, bandwidth, cube)
        if check:
            check_against_real_runs(folder, machine)
        if tasks:
            time_scheduler(folder, tasks)


if __name__ == "__main__":
    main()
