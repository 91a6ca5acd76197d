"""What the engine adds to any op: first runs, a distant store, and compiled functions."""

import os
import sys
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse as sp

import outcore as oc
from harness import Target, Workload, workers
from slow_link import slow_link
from workloads import cholesky, products
from workloads.common import corner, fixed_time, read_bytes, saved_on_workers, warm_cache

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests" / "scheduling" / "jobs"))
from s3_server import BUCKET, ENVIRONMENT, s3_server


def factor_on_s3(seconds, trial):
    """The matrix, the job and the factor are all on the server, which shares the two cores."""
    os.environ |= ENVIRONMENT
    with s3_server(trial.folder / "out") as direct:
        source = f"s3://{BUCKET}/a.zarr"
        oc.save(np.tril(oc.open(trial.folder / "a.npy")), source, storage_options=direct)
        with slow_link(int(direct["endpoint_url"].rpartition(":")[2]), seconds) as port, workers():
            options = {"storage_options": direct | {"endpoint_url": f"http://127.0.0.1:{port}"}}
            with trial:
                factor = oc.cholesky(oc.open(source, **options))
                result = oc.save(factor, f"s3://{BUCKET}/l.zarr", memory="512MiB", **options)
            return corner(result).compute(client=False)


def wait_for_first_task(trial):
    from outcore.api.core.options import new_session
    from outcore.api.running.calls import save_in, saving

    def watch(progress):
        record = progress.record

        def note_time(*event):
            trial.times[:] = trial.times or [time.perf_counter() - started]
            record(*event)

        progress.record = note_time
        return nullcontext()

    with workers():
        started = time.perf_counter()
        session = new_session("save", {"memory": "512MiB"})
        session.watchers = [*session.watchers, watch]
        save_in(saving(session, cholesky.factor(trial.folder), trial.output(), False))


def multiply_first(is_compiled, trial):
    cache = trial.folder / ("kernels" if is_compiled else "out/kernels")
    os.environ["NUMBA_CACHE_DIR"] = str(cache)
    multiply = partial(saved_on_workers, trial, products.sparse_product, corner)
    if is_compiled and not cache.exists():
        multiply()
        trial.times.clear()
    return multiply()


def multiply_later_and_wait(trial):
    sample = multiply_first(True, trial)
    trial.notes.append(f"the run alone took {trial.times[0]:.2f} s")
    trial.times[0] += 3
    return sample


def prepare_graph(folder):
    size = 10**6
    matrix = sp.random_array((size, size), density=10 / size, format="csr", rng=0)
    sp.save_npz(folder / "a.npz", matrix, compressed=False)
    oc.save(matrix, folder / "a.zarr")


def draw_vector():
    return np.random.default_rng(0).random(10**6)


def compiled_product(memory, trial):
    warm_cache(trial.folder)
    matrix, vector = oc.open(trial.folder / "a.zarr"), draw_vector()
    started = time.perf_counter()
    product = oc.compile(lambda v: matrix @ v, vector, memory=memory)
    product(vector)
    trial.first = time.perf_counter() - started
    return trial.repeat(lambda: product(vector), 20)[-64:]


def scipy_product(trial):
    matrix, vector = sp.load_npz(trial.folder / "a.npz"), draw_vector()
    return trial.repeat(lambda: matrix @ vector, 20)[-64:]


def read_store(trial):
    files = [path for path in (trial.folder / "a.zarr").rglob("*") if path.is_file()]
    trial.repeat(lambda: read_bytes(*files), 20)


def sum_twice(first, trial):
    oc.asarray(sp.eye_array(3)).sum().compute()
    for _ in range(2):
        with trial:
            total = oc.open(trial.folder / "a.npz").sum(1)[-64:].compute(memory="256MiB")
    del trial.times[first]
    return total


WORKLOADS = {
    "cholesky-s3": Workload(
        "Cholesky, n = 16,384, from and to an S3 server, 2 workers of 512 MiB",
        partial(cholesky.prepare, 16384),
        {"outcore": partial(factor_on_s3, 0.030), "no delay": partial(factor_on_s3, 0)},
        [Target("no delay", 1 / 1.25)],
    ),
    "first-task": Workload(
        "From the call of oc.save to its first task, on a fresh cluster",
        partial(cholesky.prepare, 4096),
        {"outcore": wait_for_first_task, "0.5 s": partial(fixed_time, 0.5)},
        [Target("0.5 s", 1)],
    ),
    "first-compile": Workload(
        "SparseMatMul, 8,192 cubed, on a fresh cluster and with no kernel compiled yet",
        partial(products.prepare, 8192, 0.01),
        {"outcore": partial(multiply_first, False), "a later run + 3 s": multiply_later_and_wait},
        [Target("a later run + 3 s", 1)],
        tolerance=1e-4,
    ),
    "compiled-product": Workload(
        "A compiled product of a stored matrix with 10 million non-zeros and a vector, no cluster",
        prepare_graph,
        {
            "outcore": partial(compiled_product, "1GiB"),
            "SciPy, in memory": scipy_product,
            "outcore, in 96 MiB": partial(compiled_product, "96MiB"),
            "bare read": read_store,
        },
        [Target("SciPy, in memory", 1), Target("bare read", 1 / 1.5, "outcore, in 96 MiB")],
    ),
    "import-twice": Workload(
        "The row sums of one .npz file, opened twice in a process",
        prepare_graph,
        {"first use": partial(sum_twice, True), "second use": partial(sum_twice, False)},
    ),
}
