"""Products and solves that are only reduced, and so are never stored."""

from functools import partial

import numpy as np

import outcore as oc
from harness import Target, Workload, workers
from workloads.common import gemm_rate, warm_cache, write_rows
from workloads.low_rank import TOLERANCE, build, draw, matern


def save_factor(size, folder):
    oc.save(oc.cho_factor(build(matern, size, 2)[0], tolerance=TOLERANCE), folder / "f.zarr")


def open_factor(trial):
    return oc.open(trial.folder / "f.zarr", kind=oc.Factor)


def count_entries(factor):
    """The numbers that a sweep multiplies by: both factors of thin tiles, and dense triangles."""
    from outcore.graph.linalg.cholesky.low_rank.records import read_ranks, read_tiling

    tiling = read_tiling(store := factor._node.data)
    sides = np.diff(tiling.starts)
    heights, widths = sides[np.delete(tiling.places, tiling.diagonal_records, 0).T]
    thin = np.minimum(read_ranks(store) * (heights + widths), heights * widths)
    return int(thin.sum() + (sides * (sides + 1) // 2).sum())


def by_solve(factor, cross):
    return 1 - (cross * factor.solve(cross)).sum(0)


def by_whiten(factor, cross):
    return 1 - (factor.whiten(cross) ** 2).sum(0)


def find_variances(recipe, targets, trial):
    warm_cache(trial.folder)
    factor, places = open_factor(trial), np.random.default_rng(1).random((targets, 2))
    variances = recipe(factor, oc.pairwise(matern, draw(factor.shape[0])[0], places))
    with workers():
        with trial:
            result = variances.compute()
        trial.notes.append(f"{oc.plan(variances).scratch_bytes / 2**20:.0f} MiB of scratch")
    return result


def time_sweeps(sweeps, targets, trial):
    gemm_rate(trial, 2 * sweeps * targets * count_entries(open_factor(trial)), "float64")


def variances(size, targets):
    return Workload(
        f"Variances at {targets:,} targets from a saved low-rank factor of {size:,} points, "
        "2 workers of 512 MiB",
        partial(save_factor, size),
        {
            "outcore": partial(find_variances, by_solve, targets),
            "dgemm": partial(time_sweeps, 2, targets),
            "outcore, whiten": partial(find_variances, by_whiten, targets),
        },
        [Target("dgemm", 0.6)],
    )


def write_operands(shapes, folder):
    for name, shape in shapes.items():
        write_rows(
            folder / f"{name}.npy",
            shape,
            "float32",
            lambda rng, rows, shape=shape: rng.standard_normal((len(rows), shape[1]), "float32"),
        )


def run_outcore(names, expression, trial):
    warm_cache(trial.folder)
    tensor = expression(*(oc.open(trial.folder / f"{name}.npy") for name in names))
    return trial.repeat(lambda: tensor.compute(memory="512MiB"), times=2)


def run_loop(names, loop, trial):
    arrays = [np.load(trial.folder / f"{name}.npy") for name in names]
    return trial.repeat(lambda: loop(*arrays), times=2)


def beside_a_loop(title, shapes, expression, loop):
    contestants = {
        "outcore": partial(run_outcore, list(shapes), expression),
        "NumPy loop, in memory": partial(run_loop, list(shapes), loop),
    }
    return Workload(title, partial(write_operands, shapes), contestants, tolerance=1e-4)


def find_largest(a, b):
    return (a @ b.T).max(1)


def loop_for_largest(a, b):
    return np.concatenate([find_largest(a[at : at + 256], b) for at in range(0, len(a), 256)])


def add_up_misfit(x, w, h):
    return ((x - w @ h) ** 2).sum()


def loop_for_misfit(x, w, h):
    bands = (slice(at, at + 256) for at in range(0, len(x), 256))
    return sum(float(add_up_misfit(x[rows], w[rows], h)) for rows in bands)


WORKLOADS = {
    "variances": variances(100_000, 20_000),
    "variances-small": variances(16_384, 4_000),
    "reduced-product": beside_a_loop(
        "(a @ b.T).max(1), each 100,000 x 30, no cluster",
        {"a": (100_000, 30), "b": (100_000, 30)},
        find_largest,
        loop_for_largest,
    ),
    "misfit": beside_a_loop(
        "((x - w @ h) ** 2).sum(), 50,000 x 10,000 at rank 32, no cluster",
        {"x": (50_000, 10_000), "w": (50_000, 32), "h": (32, 10_000)},
        add_up_misfit,
        loop_for_misfit,
    ),
}
