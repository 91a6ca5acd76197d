"""Decompositions, least squares, selection and iteration, beside what analysts use today."""

import time
from functools import partial

import numpy as np
import scipy.sparse as sp

import outcore as oc
from harness import Target, Workload, workers
from workloads.common import dask_open, read_bytes, warm_cache, write_rows

CELLS, GENES, READS, BAND = 800_000, 4000, 80, 20_000
COMPONENTS = 50


def prepare_counts(folder):
    """Each cell is of one of 64 types, and draws its reads from that type's genes."""
    rng = np.random.default_rng(0)
    rates = rng.gamma(2, 1, GENES) * rng.gamma(0.5, 1, (64, GENES))
    genes = np.stack([rng.choice(GENES, 2**16, p=each / each.sum()) for each in rates])
    types = rng.integers(64, size=(CELLS, 1))
    reads = genes.astype("int32")[types, rng.integers(2**16, size=(CELLS, READS), dtype="int32")]
    offsets = np.arange(CELLS + 1, dtype="int32") * READS
    counts = sp.csr_array((np.ones(reads.size, "float32"), reads.ravel(), offsets), (CELLS, GENES))
    counts.sum_duplicates()
    oc.save(counts, folder / "x.zarr")
    oc.save(counts, folder / "csr.zarr", format="anndata")
    sp.save_npz(folder / "x.npz", counts, compressed=False)


def outcore_components(trial):
    warm_cache(trial.folder)
    with workers(), trial:
        u, s, _ = oc.svd(oc.open(trial.folder / "x.zarr"), COMPONENTS, center=True)
        oc.save(u * s, trial.output())
        return (s.astype(float) ** 2 / (CELLS - 1)).compute()


def scanpy_components(trial):
    import anndata
    import scanpy
    import zarr

    warm_cache(trial.folder)
    group = zarr.open_group(trial.folder / "csr.zarr", mode="r")
    trial.notes.append("8 GiB workers")
    with workers("8GiB"), trial:
        x = anndata.experimental.read_elem_lazy(group, chunks=(BAND, GENES))
        cells = anndata.AnnData(x.astype(float))
        scanpy.pp.pca(cells, COMPONENTS, svd_solver="covariance_eigh")
        cells.obsm["X_pca"].compute()
    return cells.uns["pca"]["variance"] * CELLS / (CELLS - 1)  # This path divides by the rows.


def sklearn_components(solver, trial):
    from sklearn.decomposition import PCA

    counts = sp.load_npz(trial.folder / "x.npz").astype(float)
    with trial:
        (model := PCA(COMPONENTS, svd_solver=solver, random_state=0)).fit_transform(counts)
    return model.explained_variance_


def prepare_decaying(folder):
    """The singular values fall by 5% each, down to a floor of noise."""
    directions = np.linalg.qr(np.random.default_rng(1).standard_normal((5000, 200)))[0].T
    directions *= 0.95 ** np.arange(200)[:, None]

    def rows_of(rng, rows):
        noise = (rng.random((len(rows), 5000), "float32") - 0.5) / 500
        return rng.standard_normal((len(rows), 200)) @ directions + noise

    write_rows(folder / "x.npy", (200_000, 5000), "float64", rows_of)


def note_residual(trial, u, s, vh):
    x = np.load(trial.folder / "x.npy", mmap_mode="r")
    sides = x @ vh.T - u * s, x.T @ u - vh.T * s
    worst = max(np.linalg.norm(each, axis=0).max() for each in sides)
    trial.notes.append(f"longest residual {worst / s[0]:.1e} of the largest value")
    return s


def outcore_triplets(trial):
    warm_cache(trial.folder)
    with workers(), trial:
        found = oc.compute(*oc.svd(oc.open(trial.folder / "x.npy"), COMPONENTS))
    return note_residual(trial, *found)


def dask_triplets(trial):
    import dask
    import dask.array as da

    warm_cache(trial.folder)
    x = dask_open(trial.folder / "x.npy", (4000, -1))
    trial.notes.append("8 GiB workers")
    # These settings reach a residual of about 1e-7 in the fewest flops.
    settings = {"n_power_iter": 2, "n_oversamples": 50, "iterator": "QR", "seed": 0}
    with workers("8GiB"), trial:
        found = dask.compute(*da.linalg.svd_compressed(x, COMPONENTS, **settings))
    return note_residual(trial, *found)


def prepare_regression(folder):
    """The condition number is 1e10, and every true coefficient is 1."""
    rotation = np.linalg.qr(np.random.default_rng(1).standard_normal((200, 200)))[0]
    mixing = np.geomspace(1, 1e-10, 200)[:, None] * rotation

    def rows_of(rng, rows):
        return (rng.random((len(rows), 200)) - 0.5) @ mixing

    write_rows(folder / "x.npy", (4_000_000, 200), "float64", rows_of)
    np.save(folder / "y.npy", np.load(folder / "x.npy", mmap_mode="r") @ np.ones(200))


def note_error(trial, coefficients):
    trial.notes.append(f"relative error {np.linalg.norm(coefficients - 1) / 200**0.5:.1e}")
    return coefficients


def outcore_fit(trial):
    warm_cache(trial.folder)
    with workers(), trial:
        found = oc.lstsq(*(oc.open(trial.folder / f"{name}.npy") for name in "xy")).compute()
    return note_error(trial, found)


def dask_fit(trial):
    import dask.array as da

    warm_cache(trial.folder)
    x, y = (
        dask_open(trial.folder / "x.npy", (50_000, -1)),
        dask_open(trial.folder / "y.npy", 50_000),
    )
    trial.notes.append("8 GiB workers")
    with workers("8GiB"), trial:
        found = da.linalg.lstsq(x, y)[0].compute()
    return note_error(trial, found)


def lapack_fit(trial):
    x, y = (np.load(trial.folder / f"{name}.npy", mmap_mode="r") for name in "xy")
    with trial:
        found = np.linalg.lstsq(x, y, rcond=1e-14)[0]
    return note_error(trial, found)


TABLE = 500_000, 1000


def prepare_table(folder):
    write_rows(folder / "x.npy", TABLE, "float64", lambda rng, rows: rng.random((len(rows), 1000)))


def outcore_moments(trial):
    warm_cache(trial.folder)
    masks = [np.random.default_rng(0).random(size) < 0.5 for size in TABLE]

    def find_moments():
        kept = oc.open(trial.folder / "x.npy")[np.ix_(*masks)]
        return oc.compute(kept.mean(0), kept.var(0))

    with workers():
        started = time.perf_counter()
        find_moments()
        trial.first = time.perf_counter() - started
        return trial.repeat(find_moments)


def bare_read(name, trial):
    paths = trial.folder / name, *(trial.folder / name).rglob("*")
    trial.repeat(lambda: read_bytes(*(path for path in paths if path.is_file())))


PAGES, LINKS, STEPS = 5_000_000, 20, 30


def prepare_links(folder):
    """Row i lists the pages that link to page i, each weighted by its own number of links."""
    sources = np.random.default_rng(0).integers(PAGES, size=PAGES * LINKS, dtype="int32")
    weights = (1 / np.maximum(1, np.bincount(sources))).astype("float32")[sources]
    links = sp.csr_array((weights, sources, np.arange(PAGES + 1, dtype="int32") * LINKS))
    links.sum_duplicates()
    oc.save(links, folder / "links.zarr")
    sp.save_npz(folder / "links.npz", links, compressed=False)


def rank_pages(trial, multiply):
    ranks = np.full(PAGES, 1 / PAGES, "float32")
    for _ in range(STEPS):
        with trial:
            ranks = 0.85 * multiply(ranks) + 0.15 / PAGES
    trial.first = trial.times[0]
    return ranks[:1000]


def outcore_ranks(trial):
    warm_cache(trial.folder)
    with workers():
        return rank_pages(trial, oc.open(trial.folder / "links.zarr").matvec)


def scipy_ranks(trial):
    return rank_pages(trial, sp.load_npz(trial.folder / "links.npz").__matmul__)


WORKLOADS = {
    "pca": Workload(
        "50 principal components of sparse 800,000 x 4,000 counts",
        prepare_counts,
        {
            "outcore": outcore_components,
            "scanpy": scanpy_components,
            "scikit-learn, ARPACK": partial(sklearn_components, "arpack"),
            "scikit-learn, covariance": partial(sklearn_components, "covariance_eigh"),
        },
        [
            Target("scanpy", 3),
            Target("scikit-learn, ARPACK", 1),
            Target("scikit-learn, covariance", 1),
        ],
        tolerance=1e-6,
    ),
    "svd": Workload(
        "50 singular triplets of dense 200,000 x 5,000",
        prepare_decaying,
        {"outcore": outcore_triplets, "svd_compressed": dask_triplets},
        [Target("svd_compressed", 2)],
    ),
    "lstsq": Workload(
        "Least squares of 4,000,000 x 200, at a condition of 1e10",
        prepare_regression,
        {"outcore": outcore_fit, "dask.array": dask_fit, "LAPACK": lapack_fit},
        [Target("dask.array", 2)],
        tolerance=1e-4,
    ),
    "select": Workload(
        "Mean and variance of half the rows and columns of 4 GB",
        prepare_table,
        {"outcore": outcore_moments, "bare read": partial(bare_read, "x.npy")},
        [Target("bare read", 0.5)],
    ),
    "pagerank": Workload(
        "One of 30 steps of PageRank, on 5,000,000 pages and 100,000,000 links",
        prepare_links,
        {
            "outcore": outcore_ranks,
            "bare read": partial(bare_read, "links.zarr"),
            "SciPy in memory": scipy_ranks,
        },
        [Target("bare read", 1 / 1.5)],
        tolerance=1e-5,
    ),
}
