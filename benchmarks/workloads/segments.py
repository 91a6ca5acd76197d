"""SegmentProd."""

from functools import partial

import numpy as np

import outcore as oc
from harness import Target, Workload
from workloads.common import (
    bare_copy,
    dask_open,
    dask_to_zarr,
    read_bytes,
    saved_on_workers,
    tensorflow,
    write_rows,
)


def prepare(shape, length, folder):
    def near_one(rng, rows):
        return 1 + (rng.random((len(rows), *shape[1:]), "float32") - 0.5) / 1024

    write_rows(folder / "data.npy", shape, "float32", near_one)
    write_rows(
        folder / "ids.npy",
        shape[:1],
        "int32",
        lambda _, rows: np.arange(rows.start, rows.stop) // length,
    )


def product(folder):
    return oc.segment_prod(oc.open(folder / "data.npy"), oc.open(folder / "ids.npy"))


def last(result):
    return result[-64:]


def flox_product(folder):
    import flox

    data, ids = dask_open(folder / "data.npy", (10**6, -1)), np.load(folder / "ids.npy")
    groups = np.arange(ids[-1] + 1)
    result, _ = flox.groupby_reduce(data.T, ids, func="prod", expected_groups=groups, fill_value=1)
    return result.T.rechunk((20_000, -1))


def bare_read(trial):
    trial.repeat(lambda: [read_bytes(trial.folder / name) for name in ("data.npy", "ids.npy")], 5)


def file_to_memory(trial):
    return last(trial.repeat(lambda: product(trial.folder).compute(), 5)).copy()


def in_memory(multiplier, trial):
    work = multiplier(np.load(trial.folder / "data.npy"), np.load(trial.folder / "ids.npy"))
    return last(trial.repeat(work)).copy()


def by_outcore(data, ids):
    return lambda: oc.raw_ops.SegmentProd(data=data, segment_ids=ids).compute()


def by_tensorflow(data, ids):
    tf = tensorflow()
    data, ids = tf.constant(data), tf.constant(ids)
    return lambda: np.asarray(tf.raw_ops.SegmentProd(data=data, segment_ids=ids))


CONTESTANTS = {
    "outcore, from files": file_to_memory,
    "bare read": bare_read,
    "outcore, in memory": partial(in_memory, by_outcore),
    "TensorFlow": partial(in_memory, by_tensorflow),
}
TARGETS = [
    Target("bare read", 0.5, "outcore, from files"),
    Target("TensorFlow", 1, "outcore, in memory"),
]
WORKLOADS = {
    "segment-prod": Workload(
        "SegmentProd, 16M x 32 float32 into 160,000 segments; outcore is file to Zarr on 2 workers",
        partial(prepare, (16_000_000, 32), 100),
        {
            "outcore": partial(saved_on_workers, tensor_of=product, sample_of=last, times=5),
            "bare read and write": partial(bare_copy, inputs=["*.npy"], size=160_000 * 32 * 4),
            "flox": partial(dask_to_zarr, array_of=flox_product, sample_of=last),
            **CONTESTANTS,
        },
        [Target("flox", 20), Target("bare read and write", 0.6), *TARGETS],
        tolerance=1e-4,
    ),
    **{
        f"segments-of-{length}": Workload(
            f"SegmentProd, 128M float32 in segments of {length:,} rows, no cluster",
            partial(prepare, (2**27,), length),
            CONTESTANTS,
            TARGETS,
            tolerance=1e-3,
        )
        for length in (1, 10, 1000, 10**6)
    },
}
