"""Exact nearest neighbours from a file, beside the libraries that hold the points in memory."""

import runpy
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np

import outcore as oc
from harness import Target, Workload, workers
from workloads.common import warm_cache, write_rows

POINTS, QUERIES, FEATURES, NEAREST = 1_000_000, 10_000, 128, 10
EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "nearest_neighbours.py"
# So many queries load each contestant's code before it is timed.
WARMING = 32


def prepare(folder):
    def rows_of(rng, rows):
        return rng.standard_normal((len(rows), FEATURES), "float32")

    write_rows(folder / "points.npy", (POINTS, FEATURES), "float32", rows_of)
    np.save(folder / "queries.npy", rows_of(np.random.default_rng(1), range(QUERIES)))


def time_search(trial, search):
    queries = np.load(trial.folder / "queries.npy")
    search(queries[:WARMING])
    with trial:
        return search(queries)


def by_outcore(cluster, trial):
    find_nearest, path = runpy.run_path(str(EXAMPLE))["find_nearest"], trial.folder / "points.npy"

    def search(queries):
        return oc.compute(*find_nearest(oc.open(path), queries, NEAREST), memory="512MiB")[0]

    warm_cache(trial.folder)
    with cluster():
        return time_search(trial, search)


def by_faiss(trial):
    import faiss

    (index := faiss.IndexFlatL2(FEATURES)).add(np.load(trial.folder / "points.npy"))
    return time_search(trial, lambda queries: np.sqrt(index.search(queries, NEAREST)[0]))


def by_sklearn(trial):
    from sklearn.neighbors import NearestNeighbors

    model = NearestNeighbors(n_neighbors=NEAREST, algorithm="brute")
    model.fit(np.load(trial.folder / "points.npy"))
    return time_search(trial, lambda queries: model.kneighbors(queries)[0])


WORKLOADS = {
    "neighbours": Workload(
        "The 10 nearest of 1,000,000 x 128 float32 for 10,000 queries, from a file",
        prepare,
        {
            "outcore": partial(by_outcore, workers),
            "outcore, no cluster": partial(by_outcore, nullcontext),
            "FAISS": by_faiss,
            "scikit-learn": by_sklearn,
        },
        [Target("FAISS", 1.2), Target("scikit-learn", 1.2)],
        tolerance=1e-4,
    )
}
