"""The loss and the gradients of a low-rank fit to the stored entries of a sparse matrix."""

import numpy as np
import scipy.sparse as sp

import outcore as oc
from harness import Target, Workload, workers
from workloads.common import warm_cache

USERS, ITEMS, RATED, RANK = 1_000_000, 100_000, 100, 32
GATHERED = 2**11  # NumPy is quickest when the rows that it has gathered stay in the cache.


def prepare(folder):
    rng, stride = np.random.default_rng(0), ITEMS // RATED
    items = rng.integers(0, stride, (USERS, RATED), "int32") + np.arange(
        0, ITEMS, stride, dtype="int32"
    )
    stars = rng.integers(1, 6, items.size, "int8").astype("float32")
    offsets = np.arange(0, items.size + 1, RATED, dtype="int32")
    ratings = sp.csr_array((stars, items.ravel(), offsets), shape=(USERS, ITEMS))
    sp.save_npz(folder / "ratings.npz", ratings, compressed=False)
    oc.save(ratings, folder / "ratings.zarr", memory="512MiB")
    for name, rows in (("u", USERS), ("v", ITEMS)):
        np.save(folder / f"{name}.npy", rng.random((rows, RANK), "float32") / 2)


def fit(folder, **options):
    ratings, u, v = (oc.open(folder / name) for name in ("ratings.zarr", "u.npy", "v.npy"))
    loss = (((ratings != 0) * (u @ v.T) - ratings) ** 2).sum()
    return oc.compute(loss, *oc.grad(loss, [u, v]), memory="512MiB", **options)


def summarize(loss, for_u, for_v):
    return np.concatenate([[loss / USERS], for_u[-1], for_v[-1] * ITEMS / USERS])


def on_workers(trial):
    warm_cache(trial.folder)
    with workers():
        return summarize(*trial.repeat(lambda: fit(trial.folder), 2))


def on_threads(trial):
    warm_cache(trial.folder)
    return summarize(*trial.repeat(lambda: fit(trial.folder), 2))


def by_gathering(trial):
    ratings = sp.load_npz(trial.folder / "ratings.npz")
    u, v = (np.load(trial.folder / name) for name in ("u.npy", "v.npy"))
    users, items = ratings.tocoo().coords
    with trial:
        errors = -ratings.data
        for some in (slice(at, at + GATHERED) for at in range(0, ratings.nnz, GATHERED)):
            errors[some] += np.einsum("ij,ij->i", u.take(users[some], 0), v.take(items[some], 0))
        residuals = sp.csr_array((errors, items, ratings.indptr), shape=ratings.shape)
        results = (errors**2).sum(), 2 * (residuals @ v), 2 * (residuals.T @ u)
    return summarize(*results)


WORKLOADS = {
    "sparse-fit": Workload(
        "The loss and gradients of a rank-32 fit to 10^8 entries of 1,000,000 x 100,000 float32",
        prepare,
        {"outcore": on_workers, "outcore, no cluster": on_threads, "NumPy": by_gathering},
        [Target("NumPy", 2)],
        tolerance=1e-4,
    )
}
