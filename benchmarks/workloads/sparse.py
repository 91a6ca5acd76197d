"""Sparse matrices in stores: products, and importing Matrix Market."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import scipy.io
import scipy.sparse as sp

import outcore as oc
from harness import Target, Workload, peak_memory, workers
from workloads.common import saved_on_workers, warm_cache

ROWS, COLUMNS, BANDS = 800_000, 4000, 40


def prepare(folder):
    rng = np.random.default_rng(0)
    shape = ROWS // BANDS, COLUMNS
    bands = [
        sp.random_array(shape, density=0.02, format="csr", dtype="float32", rng=rng)
        for _ in range(BANDS)
    ]
    for number, band in enumerate(bands):
        sp.save_npz(folder / f"{number}.npz", band, compressed=False)
    oc.save(sp.vstack(bands, format="csr"), folder / "x.zarr")
    np.save(folder / "w.npy", rng.standard_normal((COLUMNS, 64), "float32"))


def loaded(folder):
    return sp.vstack([sp.load_npz(folder / f"{number}.npz") for number in range(BANDS)], "csr")


def last_rows(matrix):
    return matrix[-64:, :64]


def times_dense(folder):
    return oc.open(folder / "x.zarr") @ oc.open(folder / "w.npy")


def gram(folder):
    x = oc.open(folder / "x.zarr")
    return x.T @ x


def on_threads(tensor_of, trial):
    """As MKL is measured: in this process, with the result in memory, but X from its store."""
    warm_cache(trial.folder)
    return last_rows(trial.repeat(lambda: tensor_of(trial.folder).compute())).copy()


def load_band(path):
    import sparse

    return sparse.GCXS.from_scipy_sparse(sp.load_npz(path))


def dask_times_dense(trial):
    import dask
    import dask.array as da
    import sparse
    import zarr

    meta, shape = sparse.GCXS.from_numpy(np.empty((0, 0), "float32")), (ROWS // BANDS, COLUMNS)
    bands = [dask.delayed(load_band)(trial.folder / f"{number}.npz") for number in range(BANDS)]
    x = da.concatenate([da.from_delayed(band, shape, "float32", meta) for band in bands])
    product = x @ da.from_array(np.load(trial.folder / "w.npy"))
    trial.notes.append("1 GiB workers, warm")
    with workers("1GiB"):
        trial.repeat(lambda: da.to_zarr(product, trial.output(), compressors=None), 2)
    return last_rows(zarr.open_array(max((trial.folder / "out").glob("*.zarr")), mode="r"))


def mkl():
    os.environ["MKL_RT"] = str(next(Path(sys.prefix, "lib").glob("libmkl_rt.so*")))
    import sparse_dot_mkl

    return sparse_dot_mkl


def mkl_times_dense(trial):
    library, x, w = mkl(), loaded(trial.folder), np.load(trial.folder / "w.npy")
    return last_rows(trial.repeat(lambda: library.dot_product_mkl(x, w))).copy()


def mkl_gram(trial):
    library, x = mkl(), loaded(trial.folder)
    with trial:
        upper = library.gram_matrix_mkl(x, dense=True)
    return last_rows(upper.T).copy()


def scipy_gram(trial):
    bands = [sp.load_npz(trial.folder / f"{number}.npz") for number in range(BANDS)]
    halves = [sp.vstack(bands[half::2], "csr") for half in (0, 1)]
    with ThreadPoolExecutor(2) as pool, trial:  # SciPy's product releases the GIL
        total = sum(pool.map(lambda half: (half.T @ half).toarray(), halves))
    return last_rows(total).copy()


def prepare_power_law(folder):
    rng, size = np.random.default_rng(0), 400_000
    lengths = np.minimum((3 * (1 + rng.pareto(1.3, size))).astype(int), size // 10)
    rows = np.repeat(np.arange(size), lengths)
    values = rng.random(len(rows))
    matrix = sp.csr_array((values, (rows, rng.integers(0, size, len(rows)))), shape=(size, size))
    oc.save(matrix, folder / "x.zarr")
    sp.save_npz(folder / "x.npz", matrix, compressed=False)


def squared(folder):
    x = oc.open(folder / "x.zarr")
    return x @ x


def row_sums(matrix):
    return matrix.sum(1)[::997]


def scipy_squared(trial):
    x = sp.load_npz(trial.folder / "x.npz")
    with trial:
        product = x @ x
    size = product.data.nbytes + product.indices.nbytes
    trial.notes.append(f"one thread; the result is {size / 2**20:.0f} MiB")
    return row_sums(product)


def prepare_text(folder):
    for entries in (10**6, 10**7):
        shape = entries // 10, 50_000
        matrix = sp.random_array(shape, density=10 / shape[1], rng=np.random.default_rng(0))
        scipy.io.mmwrite(folder / f"{entries}.mtx", matrix)


def imported(entries, trial):
    oc.save(sp.eye_array(3), trial.output())
    before = peak_memory(os.getpid())
    with trial:
        oc.save(oc.open(trial.folder / f"{entries}.mtx"), trial.output(), memory="64MiB")
    trial.notes.append(f"grew by {(trial.peak - before) / 2**20:.0f} MiB")


WORKLOADS = {
    "sparse-dense": Workload(
        "X @ W, X 800,000 x 4,000 float32 with 2% non-zeros on disk, W of 64 columns",
        prepare,
        {
            "outcore": partial(
                saved_on_workers, tensor_of=times_dense, sample_of=last_rows, times=3
            ),
            "dask.array": dask_times_dense,
            "outcore, no cluster": partial(on_threads, times_dense),
            "MKL, in memory": mkl_times_dense,
        },
        [Target("dask.array", 2), Target("MKL, in memory", 0.7, "outcore, no cluster")],
        tolerance=1e-4,
    ),
    "sparse-gram": Workload(
        "X.T @ X for the same X, store to store, 2 workers of 512 MiB",
        prepare,
        {
            "outcore": partial(saved_on_workers, tensor_of=gram, sample_of=last_rows, times=1),
            "SciPy, 2 threads": scipy_gram,
            "MKL, in memory": mkl_gram,
        },
        [Target("SciPy, 2 threads", 3), Target("MKL, in memory", 1)],
        tolerance=1e-4,
    ),
    "power-law": Workload(
        "X @ X, n = 400,000 with power-law rows, store to store, 2 workers of 512 MiB",
        prepare_power_law,
        {
            "outcore": partial(saved_on_workers, tensor_of=squared, sample_of=row_sums),
            "SciPy, in memory": scipy_squared,
        },
        [Target("SciPy, in memory", 1)],
    ),
    "import": Workload(
        "Importing Matrix Market within 64 MiB, no cluster",
        prepare_text,
        {"1M entries": partial(imported, 10**6), "10M entries": partial(imported, 10**7)},
        [Target("1M entries", 1 / 12, "10M entries")],
    ),
}
