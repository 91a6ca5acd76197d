"""Products of dense-stored matrices."""

from functools import partial

import numpy as np

import outcore as oc
from harness import Target, Workload
from workloads.common import (
    corner,
    dask_open,
    dask_to_zarr,
    gemm_rate,
    saved_on_workers,
    tensorflow,
    warm_cache,
    write_rows,
)


def prepare(size, density, folder):
    def normal(rng, rows):
        return rng.standard_normal((len(rows), size), "float32")

    def thinned(rng, rows):
        return normal(rng, rows) * (rng.random((len(rows), size), "float32") < density)

    write_rows(folder / "a.npy", (size, size), "float32", thinned)
    write_rows(folder / "b.npy", (size, size), "float32", normal)


def prepare_with_zarr(size, folder):
    import zarr

    prepare(size, 1, folder)
    for name in "ab":
        data = np.load(folder / f"{name}.npy")
        zarr.create_array(folder / f"{name}.zarr", data=data, chunks=(4096, 4096), compressors=None)


def dense_product(folder):
    return oc.open(folder / "a.npy") @ oc.open(folder / "b.npy")


def sparse_product(folder):
    a, b = oc.open(folder / "a.npy"), oc.open(folder / "b.npy")
    return oc.raw_ops.SparseMatMul(a=a, b=b, a_is_sparse=True)


def dask_product(folder):
    return dask_open(folder / "a.npy", 4096) @ dask_open(folder / "b.npy", 4096)


def cubed_product(trial):
    import cubed
    import zarr

    warm_cache(trial.folder)
    trial.notes.append("2 processes, allowed 2 GB each, from Zarr")
    spec = cubed.Spec(
        work_dir=str(trial.folder / "out"),
        allowed_mem="2GB",
        executor_name="processes",
        executor_options={"max_workers": 2},
        zarr_compressor=None,
    )
    a, b = (cubed.from_zarr(trial.folder / f"{name}.zarr", spec=spec) for name in "ab")
    path = trial.output()
    with trial:
        cubed.to_zarr(a @ b, path)
    return corner(zarr.open_array(path, mode="r"))


def in_memory(multiplier, trial):
    work = multiplier(*(np.load(trial.folder / f"{name}.npy") for name in "ab"))
    return corner(trial.repeat(work)).copy()


def by_outcore(a, b):
    return lambda: oc.raw_ops.SparseMatMul(a=a, b=b, a_is_sparse=True).compute()


def by_tensorflow(a, b):
    tf = tensorflow()
    a, b = tf.constant(a), tf.constant(b)
    return lambda: np.asarray(tf.raw_ops.SparseMatMul(a=a, b=b, a_is_sparse=True))


def by_sgemm(a, b):
    return lambda: a @ b


def at_density(percent):
    speed = 2 if percent <= 1 else 0.9
    return Workload(
        f"SparseMatMul, 4,096 cubed, dense-stored with {percent:g}% non-zeros, in memory",
        partial(prepare, 4096, percent / 100),
        {
            "outcore": partial(in_memory, by_outcore),
            "TensorFlow": partial(in_memory, by_tensorflow),
            "sgemm": partial(in_memory, by_sgemm),
        },
        [Target("TensorFlow", speed), Target("sgemm", speed)],
        tolerance=1e-4,
    )


WORKLOADS = {
    "matmul": Workload(
        "Dense matmul, 16,384 cubed, float32, file to Zarr, 2 workers of 512 MiB",
        partial(prepare_with_zarr, 16384),
        {
            "outcore": partial(saved_on_workers, tensor_of=dense_product, sample_of=corner),
            "sgemm": partial(gemm_rate, flops=2 * 16384**3, dtype="float32"),
            "dask.array": partial(dask_to_zarr, array_of=dask_product, sample_of=corner),
            "Cubed": cubed_product,
        },
        [Target("sgemm", 0.85), Target("dask.array", 1), Target("Cubed", 1)],
        tolerance=1e-4,
    ),
    "sparse-matmul": Workload(
        "SparseMatMul, 8,192 cubed, dense-stored with 1% non-zeros, file to Zarr, 2 workers",
        partial(prepare, 8192, 0.01),
        {
            "outcore": partial(
                saved_on_workers, tensor_of=sparse_product, sample_of=corner, times=2
            ),
            "dask.array": partial(dask_to_zarr, array_of=dask_product, sample_of=corner),
        },
        [Target("dask.array", 2)],
        tolerance=1e-4,
    ),
    **{f"density-{percent:g}": at_density(percent) for percent in (50, 20, 10, 1, 0.1)},
}
