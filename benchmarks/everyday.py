"""Everyday expressions from files, against NumPy or SciPy on arrays that are already in memory.

The seed draws each row's shape, size, dtype and format, and whether it runs on threads or on two
workers. Files are opened beforehand, which reads only their metadata; planning is timed.
A row breaks the rule if it takes longer than twice the peer's time plus a bare read.
"""

import contextlib
import io
import os
import statistics
import sys
import tempfile
import time
import zlib
from pathlib import Path
from typing import NamedTuple

import click
import dask
import numpy as np
import scipy.sparse as sp

import outcore as oc
from harness import workers
from outcore.cli import main as run_command
from workloads.common import read_bytes
from workloads.drawn_inputs import DENSE_FORMATS, SIZES, SPARSE_FORMATS, Draw, label_field, write
from workloads.expressions import ROWS

TARGET = 2
MEMORY = "512MiB"


class Case(NamedTuple):
    """What the seed drew for one row, apart from its operands."""

    name: str
    draw: Draw
    on_workers: bool
    group: str


class Timing(NamedTuple):
    name: str
    group: str
    inputs: str
    ours: float
    peer: float
    read: float

    @property
    def ratio(self):
        return self.peer / self.ours

    @property
    def breaks_rule(self):
        return self.ours > 2 * self.peer + self.read

    def __str__(self):
        times = "".join(f"{1000 * each:9.1f}" for each in (self.ours, self.peer, self.read))
        verdict = "  SLOW" if self.breaks_rule else ""
        return f"{self.name:20}{self.inputs:58}{times}{self.ratio:7.2f}{verdict}"


def draw_case(name, seed, scale):
    """A row's draws do not depend on which other rows run."""
    draw = Draw(np.random.default_rng([seed, zlib.crc32(name.encode())]), 0)
    size = draw.pick(["small", "large", "large", "large"])
    draw.size = int(scale * draw.between(*SIZES[size]))
    # Nobody starts a cluster for a small file, and the command would start its own.
    on_workers = draw.rng.random() < 0.2 and size == "large" and ROWS[name].through != "command"
    group = f"{size} inputs on {'workers' if on_workers else 'threads'}"
    return Case(name, draw, on_workers, group)


def list_files(paths):
    return [file for path in paths for file in (path, *path.rglob("*")) if file.is_file()]


def evict(files):
    """Drop the files from the page cache, which takes no privilege."""
    for path in files:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_median(work, repeats, prepare=lambda: None):
    """Return the result of a first call, and the median time of the calls that follow."""
    result, times = work(), []
    for _ in range(repeats):
        prepare()
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return result, statistics.median(times)


def check(name, found, expected):
    """Compare loosely enough for the peer, which adds long columns of float32 one at a time."""
    if hasattr(found, "to_scipy_sparse"):
        found, expected = (sp.csr_array(found.to_scipy_sparse()) - expected).data, 0
    found, expected = np.asarray(found), expected.toarray() if sp.issparse(expected) else expected
    tolerance = {"float32": 1e-4, "float64": 1e-9}.get(found.dtype.name, 0)
    if np.ndim(expected) and found.shape != expected.shape:
        raise AssertionError(f"{name}: the shape is {found.shape}, and not {expected.shape}")
    if not abs(1.0 * found - expected).max(initial=0) <= tolerance * np.abs(expected).max():
        raise AssertionError(f"{name}: the result differs from the peer's")


def widen(array):
    return array.astype(np.float64) if array.dtype == np.float32 else array


def make_contestants(row, paths, arrays, extras, options):
    """Return outcore's work, the peer's, and a function from outcore's result to its value."""

    def compute_in_memory():
        return (row.peer or row.expression)(*arrays, *extras)

    def compute():
        return row.expression(*opened, *extras).compute(**options)

    def compute_through_xarray():
        return row.expression(*opened).data.compute(**options)

    def save_from_memory():
        with open(paths[0].with_name(f"{time.time_ns()}.npy"), "wb") as file:
            np.save(file, compute_in_memory())
            os.fsync(file.fileno())  # The command's output survives a power cut too.

    def save_by_command():
        output = paths[0].with_name(f"{time.time_ns()}.npy")
        arguments = [*row.expression(*paths), output, "--memory", MEMORY]
        # It runs in this process, since the peer is not charged for starting Python either.
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            run_command(list(map(str, arguments)), standalone_mode=False)
        return output

    if row.through == "command":
        return save_by_command, save_from_memory, np.load
    opened = [oc.open(path) for path in paths]
    if row.through == "xarray":
        opened = [each.to_xarray() for each in opened]
        return compute_through_xarray, compute_in_memory, lambda result: result
    return compute, compute_in_memory, lambda result: result


def write_inputs(case, folder):
    """Return the paths, the same operands in memory, the other arguments, and a description."""
    row, draw = ROWS[case.name], case.draw
    arrays = row.operands(draw)
    first, extras = arrays[0], row.extras(draw, arrays[0])
    dense, sparse = draw.pick(DENSE_FORMATS), draw.pick(SPARSE_FORMATS)
    if row.through == "xarray":
        arrays, dense = list(map(label_field, arrays)), "nc"
    elif dense == "fortran.npy":  # The peer gets the same order.
        arrays = [each if sp.issparse(each) else np.asfortranarray(each) for each in arrays]
    kinds = [sparse if sp.issparse(each) else dense for each in arrays]
    paths = [folder / f"{at}.{kind}" for at, kind in enumerate(kinds)]
    for each in zip(arrays, paths, kinds, strict=True):
        write(*each)
    route = [row.through] * (row.through != "Python") + ["workers"] * case.on_workers
    words = ["x".join(map(str, first.shape)), first.dtype.name, kinds[0], *route]
    return paths, arrays, extras, " ".join(words)


def time_case(case, client, repeats, is_cold):
    row, options = ROWS[case.name], {"memory": MEMORY, "client": client}
    with tempfile.TemporaryDirectory() as folder:
        paths, arrays, extras, inputs = write_inputs(case, Path(folder))
        files = list_files(paths)
        prepare = (lambda: evict(files)) if is_cold else (lambda: None)
        ours, peer, load = make_contestants(row, paths, arrays, extras, options)
        _, read = time_median(lambda: read_bytes(*files), repeats, prepare)
        result, seconds = time_median(ours, repeats, prepare)
        _, peer_seconds = time_median(peer, repeats)
        expected = (row.peer or row.expression)(*map(widen, [*arrays, *extras]))
        check(case.name, load(result), expected.data if row.through == "xarray" else expected)
    return Timing(case.name, case.group, inputs, seconds, peer_seconds, row.share * read)


def measure(seed, names=tuple(ROWS), scale=1, repeats=3, is_cold=False):
    """Print and return the timings of the named rows."""
    cases, timings = [draw_case(name, seed, scale) for name in names], []
    print(f"{'Row':20}{'Inputs':58}{'ms':>9}{'Peer':>9}{'Read':>9}{'Ratio':>7}")
    for on_workers in sorted({case.on_workers for case in cases}):
        cluster = workers(MEMORY) if on_workers else contextlib.nullcontext()
        with dask.config.set({"outcore.progress": False}), cluster as client:
            for case in (each for each in cases if each.on_workers == on_workers):
                timings.append(time_case(case, client, repeats, is_cold))
                print(timings[-1], flush=True)
    return timings


def summarize(timings):
    """Return the geometric mean of the ratios, and a sentence about it."""
    mean = statistics.geometric_mean(each.ratio for each in timings)
    groups = [
        f"{statistics.geometric_mean(each.ratio for each in timings if each.group == group):.2f} "
        f"for {group}"
        for group in sorted({each.group for each in timings})
    ]
    worst = min(timings, key=lambda each: each.ratio)
    slow = [each.name for each in timings if each.breaks_rule]
    return mean, (
        f"Over {len(timings)} expressions, the geometric mean of the ratios is {mean:.2f}, against "
        f"a target of {TARGET}: {', '.join(groups)}. The lowest is {worst.ratio:.2f}, for "
        f"{worst.name}. {len(slow)} took over twice the peer's time plus a bare read"
        f"{': ' if slow else ''}{', '.join(slow)}."
    )


@click.command(help=__doc__, epilog=f"Rows: {', '.join(ROWS)}")
@click.argument("names", nargs=-1, type=click.Choice(list(ROWS)), metavar="[ROW]...")
@click.option("--seed", default=0, show_default=True, help="What the inputs are drawn from.")
@click.option("--scale", default=1.0, show_default=True, help="A factor on every input's size.")
@click.option("--repeats", default=3, show_default=True, help="Timed calls, after a first one.")
@click.option("--cold", is_flag=True, help="Drop the files from the page cache before each call.")
def main(names, seed, scale, repeats, cold):
    timings = measure(seed, names or tuple(ROWS), scale, repeats, cold)
    mean, sentence = summarize(timings)
    print(sentence)
    sys.exit(mean < TARGET or any(each.breaks_rule for each in timings))


if __name__ == "__main__":
    main()
