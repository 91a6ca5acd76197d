"""Cholesky: out of core, in memory, batched, banded, and differentiated."""

import os
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import scipy.linalg
import scipy.sparse as sp

import outcore as oc
from harness import Target, Workload, workers
from workloads.common import (
    corner,
    dask_open,
    dask_to_zarr,
    fixed_time,
    gemm_rate,
    nothing_to_prepare,
    saved_on_workers,
    warm_cache,
    write_positive_definite,
)

GRID = 500


def prepare(size, folder):
    write_positive_definite(folder / "a.npy", size)


def factor(folder):
    return oc.cholesky(oc.open(folder / "a.npy"))


def skip_checksums():
    from outcore.storage.tiles import shards

    shards.checksum = lambda data: bytes(4)


def without_checksums(trial):
    skip_checksums()
    return saved_on_workers(trial, factor, corner, on_start=skip_checksums)


def counted(trial):
    """The first run on a fresh cluster, with its reads counted against the plan's."""
    from outcore.api.core.options import new_session
    from outcore.api.running.calls import save_in, saving

    warm_cache(trial.folder)
    with workers():
        session, runs = new_session("save", {"memory": "512MiB"}), []
        session.watchers = [*session.watchers, lambda run: nullcontext(runs.append(run))]
        with trial:
            result = save_in(saving(session, factor(trial.folder), trial.output(), False))
    (run,) = runs
    trial.notes += [
        *run.plan.remarks,
        f"read {run.bytes_read / run.plan.bytes_read:.3f} of planned",
    ]
    return corner(result).compute()


@contextmanager
def small_page_cache():
    """A memory cgroup (v1, needs root) with room for the processes and little else."""
    own = next(line for line in Path("/proc/self/cgroup").read_text().split() if ":memory:" in line)
    root = Path("/sys/fs/cgroup/memory")
    parent = next(p for p in (root / own.split(":")[2].lstrip("/"), root) if p.exists())
    group = parent / f"outcore-benchmark-{os.getpid()}"
    group.mkdir()
    try:
        (group / "memory.limit_in_bytes").write_text(str(1536 * 2**20))
        (group / "cgroup.procs").write_text(str(os.getpid()))
        yield
    finally:
        for process in (group / "cgroup.procs").read_text().split():
            (parent / "cgroup.procs").write_text(process)
        group.rmdir()


def from_the_disk(trial):
    with open(trial.folder / "a.npy") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with small_page_cache(), workers():
        before = psutil.disk_io_counters().read_bytes
        with trial:
            result = oc.save(factor(trial.folder), trial.output(), memory="512MiB")
        fetched = psutil.disk_io_counters().read_bytes - before
    trial.notes.append(f"1.5 GiB for processes and cache; {fetched / 2**30:.1f} GiB from the disk")
    return corner(result).compute()


def dask_factor(folder):
    import dask.array as da

    return da.linalg.cholesky(dask_open(folder / "a.npy", 2048), lower=True)


def in_memory(function, trial):
    matrix = np.load(trial.folder / "a.npy")
    function(matrix[:2000, :2000])
    with trial:
        result = function(matrix)
    return corner(result)


def computed(matrix):
    return oc.cholesky(matrix).compute()


def lapack(matrix):
    # The transpose is in Fortran's order, so LAPACK works on a plain copy.
    return scipy.linalg.cholesky(matrix.T, lower=False, check_finite=False).T


def batched(function, trial):
    half = np.random.default_rng(0).standard_normal((10**6, 8, 8))
    matrices = half @ half.mT + np.eye(8)
    return trial.repeat(lambda: function(matrices), 5)[-9:].copy()


def laplacian():
    line, identity = (
        sp.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(GRID, GRID)),
        sp.eye_array(GRID),
    )
    return sp.csr_array(sp.kron(line, identity) + sp.kron(identity, line))


def prepare_laplacian(folder):
    oc.save(laplacian(), folder / "a.zarr", memory="256MiB")


def banded_factor(folder):
    return oc.cholesky(oc.open(folder / "a.zarr"))


def last_pivots(matrix):
    return oc.diagonal(corner(matrix))


def scipy_banded(trial):
    matrix, bands = laplacian(), np.zeros((GRID + 1, GRID**2), order="F")
    for k in (0, 1, GRID):
        bands[k, : GRID**2 - k] = matrix.diagonal(-k)
    with trial:
        result = scipy.linalg.cholesky_banded(bands, lower=True, check_finite=False)
    return result[0, -64:]


def logdet_gradient(folder):
    matrix = oc.open(folder / "a.npy")
    return oc.grad(oc.logdet(oc.cholesky(matrix)), [matrix])[0]


def some_rows(matrix):
    return matrix[::1000]


def lapack_inverse(trial):
    matrix = np.load(trial.folder / "a.npy")
    with trial:
        inverse = scipy.linalg.inv(matrix, assume_a="pos", check_finite=False)
    return some_rows(inverse).copy()


def tiny(is_compiled, trial):
    rng = np.random.default_rng(0)
    a, ids = rng.random((100, 100)), np.arange(100) // 3
    spd, codes = a @ a.T + np.eye(100), (a * 255).astype("uint8")
    ops = {
        "cholesky": (oc.cholesky, spd),
        "sparse_matmul": (lambda x: oc.sparse_matmul(x, spd), a),
        "segment_prod": (lambda x: oc.segment_prod(x, ids), a),
        "quantized_mul": (
            lambda x: oc.QuantizedTensor(x, 0, 1) * oc.QuantizedTensor(x, 0, 1),
            codes,
        ),
    }
    medians = {}
    for name, (op, argument) in ops.items():
        trial.times.clear()
        if is_compiled:
            trial.repeat(partial(oc.compile(op, argument), argument), 200)
        else:
            trial.repeat(lambda op=op, x=argument: op(x).compute(progress=None), 50)
        medians[name] = np.median(trial.times)
    trial.times = [max(medians.values())]
    trial.notes += [f"{name} {1000 * seconds:.2f} ms" for name, seconds in medians.items()]


WORKLOADS = {
    "cholesky": Workload(
        "Cholesky, n = 16,384, float64, file to Zarr, 2 workers of 512 MiB",
        partial(prepare, 16384),
        {
            "outcore": counted,
            "dgemm": partial(gemm_rate, flops=16384**3 / 3, dtype="float64"),
            "outcore, repeated": partial(
                saved_on_workers, tensor_of=factor, sample_of=corner, times=1
            ),
            "outcore, no checksums": without_checksums,
            "dask.array": partial(dask_to_zarr, array_of=dask_factor, sample_of=corner),
        },
        [Target("dgemm", 0.8), Target("dask.array", 1.4), Target("outcore, no checksums", 0.95)],
    ),
    "cholesky-large": Workload(
        "Cholesky, n = 32,768, float64, file to Zarr, 2 workers of 512 MiB",
        partial(prepare, 32768),
        {
            "outcore": counted,
            "dgemm": partial(gemm_rate, flops=32768**3 / 3, dtype="float64"),
            "outcore, cold": from_the_disk,
        },
        [Target("dgemm", 0.88), Target("outcore", 1 / 1.05, "outcore, cold")],
    ),
    "cholesky-in-memory": Workload(
        "Cholesky, n = 12,288, float64, in memory, no cluster",
        partial(prepare, 12288),
        {"outcore": partial(in_memory, computed), "LAPACK": partial(in_memory, lapack)},
        [Target("LAPACK", 1)],
    ),
    "cholesky-batch": Workload(
        "Cholesky of 1,000,000 matrices of 8 x 8, in memory",
        nothing_to_prepare,
        {"outcore": partial(batched, computed), "NumPy": partial(batched, np.linalg.cholesky)},
        [Target("NumPy", 3)],
    ),
    "cholesky-banded": Workload(
        "Cholesky of a 2-D Laplacian, n = 250,000, store to store, 2 workers of 512 MiB",
        prepare_laplacian,
        {
            "outcore": partial(saved_on_workers, tensor_of=banded_factor, sample_of=last_pivots),
            "SciPy, in memory": scipy_banded,
        },
        [Target("SciPy, in memory", 1 / 3)],
    ),
    "logdet-gradient": Workload(
        "Gradient of logdet(cholesky(A)), n = 8,192, file to Zarr, 2 workers of 512 MiB",
        partial(prepare, 8192),
        {
            "outcore": partial(saved_on_workers, tensor_of=logdet_gradient, sample_of=some_rows),
            "SciPy's inverse, in memory": lapack_inverse,
        },
    ),
    "tiny": Workload(
        "The slowest of four ops on 100 x 100, from call to result, no cluster",
        nothing_to_prepare,
        {
            "outcore": partial(tiny, False),
            "10 ms": partial(fixed_time, 0.010),
            "outcore, compiled": partial(tiny, True),
            "0.5 ms": partial(fixed_time, 0.0005),
        },
        [Target("10 ms", 1), Target("0.5 ms", 1, "outcore, compiled")],
    ),
}
