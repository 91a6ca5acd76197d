"""QuantizedMul."""

from functools import partial

import numpy as np

import outcore as oc
from harness import Target, Workload
from workloads.common import (
    bare_copy,
    dask_to_zarr,
    saved_on_workers,
    tensorflow,
    write_rows,
)

SIZE = 2**29
RANGES = {"min_x": -1.0, "max_x": 254.0, "min_y": -2.0, "max_y": 253.0}


def prepare(folder):
    import zarr

    for seed, name in enumerate("xy"):
        rng, path = np.random.default_rng(seed), folder / f"{name}.npy"
        write_rows(
            path,
            (SIZE,),
            "uint8",
            lambda _, rows, rng=rng: rng.integers(0, 256, len(rows), "uint8"),
        )
        oc.save(oc.open(path), folder / f"{name}.zarr")
        zarr.create_array(
            folder / f"plain-{name}", data=np.load(path), chunks=(2**23,), compressors=None
        )


def product(folder):
    x, y = (oc.open(folder / f"{name}.zarr") for name in "xy")
    return oc.raw_ops.QuantizedMul(x=x, y=y, **RANGES).z


def dask_product(folder):
    import dask.array as da

    x, y = (da.from_zarr(folder / f"plain-{name}").astype("int32") for name in "xy")
    return (x - 1) * (y - 2)


def last(result):
    return result[-1000:]


def in_memory(multiplier, trial):
    work = multiplier(*(np.load(trial.folder / f"{name}.npy") for name in "xy"))
    return last(trial.repeat(work)).copy()


def by_outcore(x, y):
    return lambda: oc.raw_ops.QuantizedMul(x=x, y=y, **RANGES).z.compute()


def by_tensorflow(x, y):
    tf = tensorflow()
    x, y = (tf.bitcast(tf.constant(each), tf.quint8) for each in (x, y))
    return lambda: np.asarray(tf.bitcast(tf.raw_ops.QuantizedMul(x=x, y=y, **RANGES).z, tf.int32))


WORKLOADS = {
    "quantized-mul": Workload(
        "QuantizedMul, 2^29 elements; outcore is store to store on 2 workers of 512 MiB",
        prepare,
        {
            "outcore": partial(saved_on_workers, tensor_of=product, sample_of=last, times=3),
            "bare read and write": partial(bare_copy, inputs=["[xy].npy"], size=4 * SIZE),
            "dask.array": partial(
                dask_to_zarr, array_of=dask_product, sample_of=last, times=1, memory="1GiB"
            ),
            "outcore, in memory": partial(in_memory, by_outcore),
            "TensorFlow": partial(in_memory, by_tensorflow),
        },
        [
            Target("dask.array", 2),
            Target("bare read and write", 0.7),
            Target("TensorFlow", 3, "outcore, in memory"),
        ],
        tolerance=0,
    )
}
