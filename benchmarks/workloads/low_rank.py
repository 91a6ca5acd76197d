"""Low-rank factors of kernel matrices: length 0.1, nugget 0.01, random points in the unit cube.

george and GPyTorch take part only if they are installed, since PyTorch is too large to lock.
"""

import resource
from functools import partial
from importlib.util import find_spec

import numpy as np
from scipy.sparse.linalg import LinearOperator, eigsh
from scipy.spatial.distance import cdist

import outcore as oc
from harness import Target, Workload, workers
from workloads.common import gemm_rate, nothing_to_prepare

LENGTH, NUGGET, TOLERANCE = 0.1, 0.01, 1e-8
# A peer may take this much memory. Beyond it, the peer fails and the machine carries on.
PEER_BYTES = 20 * 2**30


def matern(a, b, length=LENGTH):
    scaled = cdist(a * (3**0.5 / length), b * (3**0.5 / length))
    return (1 + scaled) * np.exp(-scaled)


def exponential(a, b):
    return np.exp(-cdist(a / LENGTH, b / LENGTH))


def squared_exponential(a, b):
    return np.exp(-0.5 * cdist(a / LENGTH, b / LENGTH, "sqeuclidean"))


def draw(size, dimensions=2):
    rng = np.random.default_rng(0)
    return rng.random((size, dimensions)), rng.standard_normal(size)


def build(kernel, size, dimensions):
    points, y = draw(size, dimensions)
    return oc.add_diagonal(oc.pairwise(kernel, points), NUGGET), y


def factor_and_solve(problem, tolerance, checks, trial):
    a, y = build(*problem)
    with workers():
        with trial:
            factor = oc.save(oc.cho_factor(a, tolerance=tolerance), path := trial.output())
            logdet, x = oc.compute(factor.logdet(), factor.solve(y))
        size = sum(file.stat().st_size for file in path.rglob("*"))
        trial.notes += [f"{size / 2**30:.2f} GiB", f"log det {logdet:.13g}, y'x {y @ x:.10g}"]
        if tolerance:
            trial.notes.append(describe_ranks(factor))
        if checks:
            trial.notes.append(f"error() {float(factor.error()):.2g}")
        if checks > 1:
            trial.notes.append(f"true error {measure_error(a, factor):.2g}")
    return logdet


def describe_ranks(factor):
    from outcore.graph.linalg.cholesky.low_rank.records import read_ranks

    ranks = read_ranks(factor._node.data)
    return f"ranks: mean {ranks.mean():.0f}, median {np.median(ranks):.0f}, most {ranks.max()}"


def measure_error(a, factor):
    """‖A - L Lᴴ‖₂ / ‖A‖₂ by Lanczos, with both matrices in memory, in one array."""
    from scipy.linalg.blas import dsymv, dtrmv

    order, size = factor.permutation.compute(), a.shape[0]
    points, both = draw(size)[0][order], np.empty((size, size))
    for rows in np.split(np.arange(size), size // 1024):
        lower = factor.lower[rows[0] : rows[-1] + 1].compute(client=False)
        both[rows] = lower + np.triu(matern(points[rows], points), rows[0] + 1)

    def multiply(x):
        return dsymv(1, both.T, x, lower=1) + (1 + NUGGET - both.diagonal()) * x

    def multiply_gap(x):
        return multiply(x) - dtrmv(both.T, dtrmv(both.T, x), trans=1)

    operators = (LinearOperator(a.shape, each, dtype=float) for each in (multiply_gap, multiply))
    gap, norm = (abs(eigsh(each, 1, ncv=8, tol=0.05)[0][0]) for each in operators)
    return gap / norm


def run_george(size, trial):
    """Its tolerance is set for the same eight digits in the log determinant."""
    import george

    from outcore.kernels.dense.kd_order import order_by_kd_tree

    points, y = draw(size)
    with trial:
        order = order_by_kd_tree(points)  # It compresses only what is sorted.
        kernel = george.kernels.Matern32Kernel(LENGTH**2, ndim=2)
        process = george.GP(kernel, solver=george.HODLRSolver, tol=1e-9, seed=0)
        process.compute(points[order], NUGGET**0.5)
        process.apply_inverse(y[order])
    trial.notes.append(f"log det {process.solver.log_determinant:.13g}")


def run_gpytorch(size, trial):
    import gpytorch
    import torch

    points, y = map(torch.from_numpy, draw(size))
    kernel = gpytorch.kernels.MaternKernel(nu=1.5).double()
    kernel.lengthscale = LENGTH
    with trial, torch.no_grad():
        _, logdet = kernel(points).add_jitter(NUGGET).inv_quad_logdet(y[:, None], logdet=True)
    trial.notes.append(f"log det {float(logdet):.13g}")


def run_peer(run, size, trial):
    """A peer that runs out of memory never finishes."""
    resource.setrlimit(resource.RLIMIT_AS, (PEER_BYTES,) * 2)
    try:
        run(size, trial)
    except (MemoryError, RuntimeError) as error:
        trial.notes.append(f"failed after {trial.times[-1]:.0f} s: {str(error)[:150]}")
        trial.times[-1] = np.inf


def beside(title, problem, targets=(), checks=0, **peers):
    size = problem[1]
    contestants = {
        "outcore": partial(factor_and_solve, problem, TOLERANCE, checks),
        "dgemm": partial(gemm_rate, flops=size**3 / 3, dtype="float64"),
    }
    if "dense" in dict(target[:2] for target in targets):
        contestants["dense"] = partial(factor_and_solve, problem, None, 0)
    return Workload(
        f"Low-rank factor, log det and one solve: {title}, n = {size:,}, 2 workers of 512 MiB",
        nothing_to_prepare,
        contestants | {name: partial(run_peer, peer, size) for name, peer in peers.items()},
        targets,
        tolerance=1e-8,
    )


PEERS = {run.__name__[4:]: run for run in (run_george, run_gpytorch) if find_spec(run.__name__[4:])}
WORKLOADS = {
    "kernel": beside("Matérn 3/2", (matern, 2**17, 2), [Target("dgemm", 40)]),
    "kernel-small": beside("Matérn 3/2", (matern, 2**15, 2), [Target("dense", 10)], checks=2),
    "kernel-huge": beside("Matérn 3/2", (matern, 2**19, 2)),
    "kernel-3d": beside("Matérn 3/2 in 3-D", (matern, 2**15, 3), checks=1),
    "kernel-exponential": beside("exponential", (exponential, 2**15, 2), checks=1),
    "kernel-squared": beside("squared exponential", (squared_exponential, 2**15, 2), checks=1),
    "kernel-unstructured": beside(
        "50 dimensions", (partial(matern, length=3), 2**14, 50), [Target("dense", 1 / 1.3)]
    ),
    "kernel-peers": beside(
        "Matérn 3/2", (matern, 2**14, 2), [Target(p, 1) for p in PEERS], **PEERS
    ),
    "kernel-peers-large": beside(
        "Matérn 3/2", (matern, 2**17, 2), [Target(p, 1) for p in PEERS], **PEERS
    ),
}
