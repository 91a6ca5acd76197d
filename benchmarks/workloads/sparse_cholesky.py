"""Sparse Cholesky beside CHOLMOD, PARDISO and SuperLU, from files whose rows are shuffled.

CHOLMOD comes from conda-forge and runs in an interpreter of its own, named by CHOLMOD_PYTHON:

    micromamba create -p ./cholmod -c conda-forge "scikit-sparse>=0.5"
"""

import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import splu
from scipy.spatial import Delaunay

import outcore as oc
from harness import Target, Workload, workers
from workloads.common import gemm_rate, nothing_to_prepare, read_bytes, warm_cache

DATA = Path(__file__).resolve().parents[3] / "shared" / "data"
SAMPLE = 64

CHOLMOD = f"""
import json, resource, sys, time
import numpy as np, scipy.sparse as sp
from sksparse.cholmod import CholeskyFactor

started = time.perf_counter()
a = sp.csc_array(sp.load_npz(sys.argv[1]))
factor = CholeskyFactor(a)
analysed = time.perf_counter()
factor.factorize(a)
x = factor.solve(np.ones(a.shape[0]))
seconds, counts = time.perf_counter() - started, factor.colcount.astype(float)
note = f"analysis {{analysed - started:.1f}} s, {{counts.sum():.3g}} non-zeros, "
note += f"{{counts @ counts:.3g}} flops"
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
print(json.dumps([seconds, note, peak, x[:{SAMPLE}].tolist()]))
"""


def laplacian(*sizes):
    matrix = sp.csr_array((1, 1))
    for size in sizes:
        line = sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(size, size))
        matrix = sp.kronsum(matrix, line, format="csr")
    return matrix


def hexahedra(size):
    """A mesh of trilinear elements, with three coupled unknowns at each node."""
    line = partial(sp.diags_array, offsets=[-1, 0, 1], shape=(size, size))
    stiffness, mass = line([-1.0, 2.0, -1.0]), line([1 / 6, 4 / 6, 1 / 6])
    matrix = 0
    for axis in range(3):
        x, y, z = (stiffness if at == axis else mass for at in range(3))
        coupling = np.diag(np.eye(3)[axis] + 1) + 0.25
        matrix = matrix + sp.kron(sp.kron(sp.kron(x, y), z), coupling, format="csr")
    return matrix


def triangulation(points):
    """The graph Laplacian of a Delaunay mesh of random points, with a small shift."""
    corners = Delaunay(np.random.default_rng(0).random((points, 2))).simplices
    ends = corners.ravel(), np.roll(corners, 1, axis=1).ravel()
    edges = sp.csr_array((np.ones(corners.size), ends))
    edges = edges + edges.T
    return sp.diags_array(edges.sum(axis=1) + 1e-3) - edges


def prepare(build, folder):
    matrix = sp.csr_array(build())
    order = np.random.default_rng(0).permutation(matrix.shape[0])
    sp.save_npz(folder / "a.npz", matrix[order][:, order].sorted_indices(), compressed=False)


def open_factor(folder):
    factor = oc.cho_factor(oc.open(folder / "a.npz"))
    return factor, np.ones(factor.shape[0])


def warm_up():
    """Load the kernels, which are compiled once for each machine."""
    factor = oc.cho_factor(laplacian(12, 12, 12))
    oc.compute(factor.solve(np.ones(12**3)), factor.inverse_diagonal(), max_tile=64)


def solve_on_workers(trial):
    warm_cache(trial.folder)
    with workers():
        warm_up()
        with trial:
            factor, b = open_factor(trial.folder)
            x = factor.solve(b).compute()
        trial.notes += oc.plan(factor).remarks
    return x[:SAMPLE]


def solve_in_memory(trial):
    warm_up()
    with trial:
        factor, b = open_factor(trial.folder)
        return factor.solve(b).compute()[:SAMPLE]


def solve_with_cholmod(trial):
    warm_cache(trial.folder)
    command = [os.environ.get("CHOLMOD_PYTHON", sys.executable), "-c", CHOLMOD]
    output = subprocess.check_output([*command, trial.folder / "a.npz"])
    seconds, note, trial.peak, sample = json.loads(output)
    trial.times.append(seconds)
    trial.notes.append(note)
    return np.array(sample)


def solve_with_pardiso(trial):
    from pypardiso import PyPardisoSolver

    with trial:
        upper = sp.csr_matrix(sp.triu(sp.load_npz(trial.folder / "a.npz")))
        return PyPardisoSolver(mtype=2).solve(upper, np.ones(upper.shape[0]))[:SAMPLE]


def solve_with_superlu(trial):
    with trial:
        a = sp.csc_array(sp.load_npz(trial.folder / "a.npz"))
        factor = splu(a, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
        return factor.solve(np.ones(a.shape[0]))[:SAMPLE]


def time_planned_flops(trial):
    gemm_rate(trial, oc.plan(open_factor(trial.folder)[0], memory="512MiB").flops, "float64")


def prepare_saved(folder):
    prepare(partial(laplacian, 100, 100, 100), folder)
    with workers():
        oc.save(open_factor(folder)[0], folder / "f.zarr")


def factor_numerically(trial):
    with workers():
        warm_up()
        factor = open_factor(trial.folder)[0]
        oc.plan(factor)  # The ordering is remembered, and so is left out of the time.
        with trial:
            factor.persist()


def solve_saved(trial):
    warm_cache(trial.folder)
    with workers():
        factor = oc.open(trial.folder / "f.zarr")
        for _ in range(4):
            with trial:
                factor.solve(np.ones(factor.shape[0])).compute()
    trial.first = trial.times.pop(0)


def read_twice(trial):
    records = list(trial.folder.glob("f.zarr/c/*/*"))
    trial.repeat(lambda: [read_bytes(*records) for _ in range(2)])


def invert_saved(trial):
    warm_cache(trial.folder)
    with workers():
        warm_up()
        with trial:
            oc.open(trial.folder / "f.zarr").inverse_diagonal().compute()


def solve_public_matrices(trial):
    """The slowest matrix counts. Each run has a new shuffle, so that it must be ordered anew."""
    import scipy.io

    slowest = 0
    for name in ("bcsstk01", "1138_bus", "bcsstk13", "mhd1280b"):
        given, times = scipy.io.mmread(DATA / f"{name}.mtx", spmatrix=False).tocsr(), []
        for seed in range(6):
            order = np.random.default_rng(seed).permutation(given.shape[0])
            a, b = given[order][:, order].sorted_indices(), np.ones(given.shape[0])
            started = time.perf_counter()
            x = oc.cho_factor(a).solve(b).compute()
            times.append(time.perf_counter() - started)
        residual = abs(a @ x - b).max() / (abs(a).sum(axis=1).max() * abs(x).max() + 1)
        assert residual < 1e-14, f"{name} has a scaled residual of {residual:.1e}"
        trial.notes.append(f"{name} {1000 * np.median(times):.0f} ms, residual {residual:.0e}")
        slowest = max(slowest, np.median(times))
    trial.times.append(slowest)


def fifty_milliseconds(trial):
    trial.times.append(0.05)


def beside_peers(title, build, superlu=False):
    """SuperLU is left out of the 3-D problems, for which it needs hours or too much memory."""
    contestants = {
        "outcore": solve_on_workers,
        "CHOLMOD": solve_with_cholmod,
        "PARDISO": solve_with_pardiso,
    }
    return Workload(
        f"Analysis, factorization and one solve: {title}, 2 workers of 512 MiB",
        partial(prepare, build),
        contestants | ({"splu": solve_with_superlu} if superlu else {}),
        [Target("CHOLMOD", 0.8)],
        tolerance=1e-7,
    )


WORKLOADS = {
    "factor-cube": beside_peers("a 100³ Laplacian", partial(laplacian, 100, 100, 100)),
    "factor-square": beside_peers("a 1,500² Laplacian", partial(laplacian, 1500, 1500), True),
    "factor-solid": beside_peers("a 55³ mesh with three unknowns a node", partial(hexahedra, 55)),
    "factor-triangles": beside_peers(
        "a triangulation of 2,000,000 points", partial(triangulation, 2_000_000), True
    ),
    "factor-large": Workload(
        "Analysis, factorization and one solve: a 130³ Laplacian, 2 workers of 512 MiB",
        partial(prepare, partial(laplacian, 130, 130, 130)),
        {"outcore": solve_on_workers, "dgemm": time_planned_flops},
        [Target("dgemm", 0.6)],
    ),
    "factor-stored": Workload(
        "Using the saved factor of a 100³ Laplacian, 2 workers of 512 MiB",
        prepare_saved,
        {
            "one solve": solve_saved,
            "reading it twice": read_twice,
            "inverse_diagonal": invert_saved,
            "factoring": factor_numerically,
        },
        [
            Target("reading it twice", 1 / 1.5, "one solve"),
            Target("factoring", 1 / 3, "inverse_diagonal"),
        ],
    ),
    "factor-in-memory": Workload(
        "Analysis, factorization and one solve: a 50³ Laplacian, ample memory, no cluster",
        partial(prepare, partial(laplacian, 50, 50, 50)),
        {
            "outcore": solve_in_memory,
            "CHOLMOD": solve_with_cholmod,
            "PARDISO": solve_with_pardiso,
            "splu": solve_with_superlu,
        },
        [Target("CHOLMOD", 1)],
    ),
    "factor-public": Workload(
        "The slowest of four public matrices, from the matrix to a solution, no cluster",
        nothing_to_prepare,
        {"outcore": solve_public_matrices, "50 ms": fifty_milliseconds},
        [Target("50 ms", 1)],
    ),
}
