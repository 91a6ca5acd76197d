"""Each op at one size and at ten times the data, on the same two workers of 512 MiB."""

from functools import partial

import outcore as oc
from harness import Target, Workload
from workloads import cholesky, products, segments
from workloads.common import saved_on_workers, write_rows


def prepare_codes(size, folder):
    for name in "xy":
        write_rows(
            folder / f"{name}.npy",
            (size,),
            "uint8",
            lambda rng, rows: rng.integers(0, 256, len(rows), "uint8"),
        )


def quantized_product(folder):
    x, y = (oc.QuantizedTensor(oc.open(folder / f"{name}.npy"), -1, 1) for name in "xy")
    return x * y


def constant_copy(folder):
    size = (folder / "x.npy").stat().st_size
    return oc.immutable_const(folder / "x.npy", "uint8", size)


def prepare_both(prepare, sizes, folder):
    for name, size in zip(("small", "large"), sizes, strict=True):
        (folder / name).mkdir()
        prepare(size, folder / name)


def at_size(name, tensor_of, times, trial):
    saved_on_workers(trial, lambda folder: tensor_of(folder / name), first_element, times)


def first_element(tensor):
    return tensor[(0,) * tensor.ndim]


def prepare_product(size, folder):
    products.prepare(size, 0.01, folder)


def prepare_segments(rows, folder):
    segments.prepare((rows, 32), 100, folder)


def scaled(name, prepare, sizes, tensor_of, power):
    """The flops grow as the data to the given `power`."""
    work = 10**power
    return Workload(
        f"{name} of size {sizes[0]:,} and {sizes[1]:,}: 10 times the data, {work:.0f} the flops",
        partial(prepare_both, prepare, sizes),
        {
            "small": partial(at_size, "small", tensor_of, 3),
            "large": partial(at_size, "large", tensor_of, 1),
        },
        [Target("small", 1 / (1.25 * work), "large")],
    )


WORKLOADS = {
    "scale-cholesky": scaled("Cholesky", cholesky.prepare, (5181, 16384), cholesky.factor, 1.5),
    "scale-sparse-matmul": scaled(
        "SparseMatMul", prepare_product, (5181, 16384), products.sparse_product, 1.5
    ),
    "scale-segment-prod": scaled(
        "SegmentProd", prepare_segments, (4 * 10**6, 4 * 10**7), segments.product, 1
    ),
    "scale-quantized-mul": scaled(
        "QuantizedMul", prepare_codes, (10**8, 10**9), quantized_product, 1
    ),
    "scale-constant": scaled(
        "ImmutableConst", prepare_codes, (2 * 10**8, 2 * 10**9), constant_copy, 1
    ),
}
