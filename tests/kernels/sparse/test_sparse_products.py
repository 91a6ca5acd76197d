import itertools
import os
import subprocess
import sys
import tracemalloc
from functools import partial

import numpy as np
import pytest
import scipy.sparse
from scipy.sparse import csc_array, csr_array, random_array

from helpers import keep_quick
from outcore.kernels.sparse.products import (
    KERNELS,
    add_measured_product,
    add_sparse_product,
    is_thin,
    sparse_product,
    working_bytes,
)


def frozen(block):
    for array in buffers(block):
        array.flags.writeable = False
    return block


def buffers(block):
    return [block] if isinstance(block, np.ndarray) else [block.data, block.indices, block.indptr]


def nbytes(block):
    return sum(array.nbytes for array in buffers(block))


def wide_indices(block):
    block.indices, block.indptr = block.indices.astype(np.int64), block.indptr.astype(np.int64)
    return block


SPARSE = {"csr": csr_array, "csc": csc_array}
DENSE = {
    "c": np.array,
    "f": lambda x: np.array(x, order="F"),
    "strided": lambda x: np.repeat(x[::-1], 2, axis=1)[::-1, ::2],
}
FORMS = SPARSE | DENSE
PAIRS = [pair for pair in itertools.product(FORMS, FORMS) if set(pair) & set(SPARSE)]
SHAPES = [(1, 1, 1), (70, 90, 1), (1, 90, 70), (9, 1, 7), (67, 131, 83), (150, 2100, 21)]
# The library `sparse` compiles its loops anew in every process, which is slow.
EACH_KERNEL = keep_quick(KERNELS, ["compiled"])
EMPTY_SHAPES = [(0, 3, 4), (3, 0, 4), (3, 4, 0)]


def matrix(rng, shape, density, dtype=np.float32):
    """Small whole numbers, so that every order of summation gives exactly the same."""
    values = rng.integers(-3, 4, shape) + 0j
    values += 1j * rng.integers(-3, 4, shape)
    values *= rng.random(shape) < density
    return (values if np.dtype(dtype).kind == "c" else values.real.astype(int)).astype(dtype)


def spoil(rng, x):
    for value in (np.nan, np.inf, -np.inf, -0.0):
        x[tuple(rng.integers(x.shape))] = value


def termwise(a, b, skip_a, skip_b):
    with np.errstate(invalid="ignore"):
        terms = a[:, :, None] * b
        return np.where(skip_a & (a == 0)[:, :, None] | skip_b & (b == 0), 0, terms).sum(axis=1)


def check(function, a, b, product, **options):
    """Adds into the middle of a larger array, whose border must stay as it was."""
    whole = np.ones((a.shape[0] + 2, b.shape[1] + 3), a.dtype)
    expected = whole.copy()
    expected[1:-1, 2:-1] += product
    function(whole[1:-1, 2:-1], frozen(a), frozen(b), **options)
    np.testing.assert_array_equal(whole, expected)


@pytest.mark.parametrize("kernel", EACH_KERNEL)
@pytest.mark.parametrize(("left", "right"), PAIRS)
def test_every_orientation(left, right, kernel):
    rng = np.random.default_rng(0)
    for (m, k, n), density in itertools.product(SHAPES + EMPTY_SHAPES, (0, 0.003, 0.1, 1)):
        a = matrix(rng, (m, k), density if left in SPARSE else 1)
        b = matrix(rng, (k, n), density if right in SPARSE else 1)
        check(add_sparse_product, FORMS[left](a), FORMS[right](b), a @ b, kernel=kernel)


@pytest.mark.parametrize(("left", "right"), PAIRS)
def test_overwriting_ignores_what_the_accumulator_held(left, right):
    rng = np.random.default_rng(11)
    for (m, k, n), density in itertools.product([*SHAPES, (40, 4200, 128), (3, 0, 4)], (0, 0.1, 1)):
        a, b = matrix(rng, (m, k), density), matrix(rng, (k, n), density)
        acc = np.full((m, n), np.nan, np.float32)
        add_sparse_product(acc, FORMS[left](a), FORMS[right](b), overwrite=True)
        np.testing.assert_array_equal(acc, a @ b)


@pytest.mark.parametrize("filled", [slice(0, 100), slice(2**15, 2**16), slice(-1, None)])
def test_overwriting_clears_long_stretches_of_empty_rows(filled):
    rng = np.random.default_rng(12)
    a, b = np.zeros((2**16 + 9, 40), np.float32), matrix(rng, (40, 2), 1)
    a[filled] = matrix(rng, a[filled].shape, 0.2)
    for kernel in KERNELS:
        acc = np.full((len(a), 2), np.nan, np.float32)
        add_sparse_product(acc, csr_array(a), b, overwrite=True, kernel=kernel)
        np.testing.assert_array_equal(acc, a @ b)


@pytest.mark.parametrize(
    "dtype", keep_quick(["float64", "complex64", "int8", "uint64", "bool"], ["float64", "int8"])
)
def test_other_dtypes(dtype):
    rng = np.random.default_rng(1)
    for (m, k, n), density in itertools.product(SHAPES, (0.1, 1)):
        a, b = matrix(rng, (m, k), density, dtype), matrix(rng, (k, n), density, dtype)
        for left, right in PAIRS:
            check(add_sparse_product, FORMS[left](a), FORMS[right](b), a @ b)
        for form in DENSE.values():
            check(add_measured_product, form(a), form(b), a @ b, skip_zeros_of=None)
        np.testing.assert_array_equal(sparse_product(csr_array(a), csr_array(b)).toarray(), a @ b)


def test_64_bit_indices():
    rng = np.random.default_rng(2)
    a, b = matrix(rng, (90, 200), 0.05), matrix(rng, (200, 70), 0.05)
    for form in SPARSE.values():
        check(add_sparse_product, wide_indices(form(a)), b, a @ b)
        check(add_sparse_product, wide_indices(form(a)), wide_indices(form(b)), a @ b)


@pytest.mark.parametrize("kernel", EACH_KERNEL)
@pytest.mark.parametrize(("left", "right"), PAIRS)
def test_absent_entries_ignore_nan(left, right, kernel):
    rng = np.random.default_rng(3)
    for density, spoiled in itertools.product((0.02, 0.2, 0.9), ("a", "b", "ab")):
        operands = {"a": matrix(rng, (90, 50), density), "b": matrix(rng, (50, 110), density)}
        for name in spoiled:
            spoil(rng, operands[name])
        a, b = operands.values()
        expected = termwise(a, b, left in SPARSE, right in SPARSE)
        check(add_sparse_product, FORMS[left](a), FORMS[right](b), expected, kernel=kernel)


@pytest.mark.parametrize("kernel", EACH_KERNEL)
@pytest.mark.parametrize("density", [0.01, 0.15, 0.9])
def test_lower_triangle(density, kernel):
    x = matrix(np.random.default_rng(4), (300, 700), density)
    for form in SPARSE.values():
        acc, block = np.ones((700, 700), np.float32), frozen(form(x))
        add_sparse_product(acc, block.T, block, lower=True, kernel=kernel)
        np.testing.assert_array_equal(np.tril(acc), np.tril(x.T @ x + 1))


@pytest.mark.parametrize("kernel", EACH_KERNEL)
@pytest.mark.parametrize(("left", "right"), list(itertools.product(DENSE, DENSE)))
def test_measured_product(left, right, kernel):
    rng = np.random.default_rng(5)
    densities = [(0, 1), (0.05, 1), (1, 0.05), (1, 1)]
    for (m, k, n), (of_a, of_b) in itertools.product(SHAPES + EMPTY_SHAPES, densities):
        a, b = matrix(rng, (m, k), of_a), matrix(rng, (k, n), of_b)
        operands = DENSE[left](a), DENSE[right](b)
        check(add_measured_product, *operands, a @ b, skip_zeros_of=None, kernel=kernel)


@pytest.mark.parametrize("kernel", EACH_KERNEL)
@pytest.mark.parametrize("skip", [None, "a", "b"])
@pytest.mark.parametrize("shape", [(70, 67, 90), (1, 67, 90), (70, 67, 1), (5, 1, 4)])
def test_measured_nan_rules(shape, skip, kernel):
    rng, (m, k, n) = np.random.default_rng(6), shape
    densities = (0, 0.03, 0.9)
    for of_a, of_b, spoiled in itertools.product(densities, densities, ("a", "b", "ab")):
        operands = {"a": matrix(rng, (m, k), of_a), "b": matrix(rng, (k, n), of_b)}
        for name in spoiled:
            spoil(rng, operands[name])
        a, b = operands.values()
        expected = termwise(a, b, skip == "a", skip == "b")
        for form in DENSE.values():
            options = {"skip_zeros_of": skip, "kernel": kernel}
            check(add_measured_product, form(a), form(b), expected, **options)


def assert_canonical(result):
    assert isinstance(result, csr_array)
    assert result.data.all()
    fresh = csr_array((result.data, result.indices, result.indptr), shape=result.shape)
    assert fresh.has_canonical_format


@pytest.mark.parametrize("kernel", EACH_KERNEL)
@pytest.mark.parametrize(("left", "right"), list(itertools.product(SPARSE, SPARSE)))
def test_sparse_result(left, right, kernel):
    rng = np.random.default_rng(7)
    for (m, k, n), density in itertools.product(SHAPES + EMPTY_SHAPES, (0, 0.05, 1)):
        a, b = matrix(rng, (m, k), density), matrix(rng, (k, n), density)
        result = sparse_product(frozen(SPARSE[left](a)), frozen(SPARSE[right](b)), kernel=kernel)
        assert_canonical(result)
        np.testing.assert_array_equal(result.toarray(), a @ b)


@pytest.mark.parametrize("kernel", EACH_KERNEL)
def test_billions_of_columns(kernel):
    rng = np.random.default_rng(8)
    a, b = matrix(rng, (20, 30), 0.2), matrix(rng, (30, 64), 0.2)

    def spread(x):
        x = wide_indices(csr_array(x))
        return frozen(csr_array((x.data, x.indices << 27, x.indptr), shape=(x.shape[0], 2**33)))

    result, wide = sparse_product(csr_array(a), spread(b), kernel=kernel), spread(b)
    assert result.shape == (20, 2**33)
    for found, expected in zip(buffers(result), buffers(spread(a @ b)), strict=True):
        np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(sparse_product(wide, wide.T, kernel=kernel).toarray(), b @ b.T)
    check(add_sparse_product, wide, wide.T, b @ b.T, kernel=kernel)


def large(rng, shape, density, form, dtype):
    def sample(size):
        return rng.integers(1, 4, size)

    if density > 0.05:
        values = rng.integers(1, 4, shape, np.int8) * (rng.random(shape, np.float32) < density)
        return FORMS[form](values.astype(dtype))
    block = random_array(shape, density=density, rng=rng, dtype=dtype, data_sampler=sample)
    return SPARSE[form](block) if form in SPARSE else DENSE[form](block.toarray())


def peak_of(run):
    run()  # Compiles.
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        ("compiled", np.float32),
        ("compiled", np.float64),
        pytest.param("pydata", np.float32, marks=pytest.mark.integration),
    ],
)
@pytest.mark.parametrize(
    ("shape", "left", "right"),
    [
        ((2000, 300, 2000), ("csr", 0.01), ("c", 1)),
        ((40, 2000, 40), ("csr", 0.01), ("f", 1)),
        ((3, 2000, 40), ("f", 1), ("csr", 0.01)),
        ((2100, 600, 300), ("csc", 0.6), ("strided", 1)),
        ((600, 2100, 600), ("csr", 0.5), ("csc", 0.5)),
        ((300, 70000, 300), ("csc", 0.03), ("csr", 0.002)),
        ((200, 100000, 200), ("csc", 0.03), ("csc", 0.03)),
        ((20, 300000, 20), ("csr", 0.02), ("csc", 0.02)),
        ((9, 130000, 9), ("csr", 0.0001), ("csc", 0.0001)),
        ((300000, 20, 3), ("csc", 0.02), ("csr", 0.05)),
        ((70000, 30, 40), ("csr", 0.2), ("c", 1)),
        ((2100, 2100, 400), ("f", 0.14), ("c", 1)),
        ((300, 1100, 600), ("strided", 1), ("strided", 1)),
    ],
)
def test_large_blocks_stay_within_the_workspace(shape, left, right, kernel, dtype):
    rng, (m, k, n) = np.random.default_rng(9), shape
    a = large(rng, (m, k), left[1], left[0], dtype)
    b = large(rng, (k, n), right[1], right[0], dtype)
    acc = np.zeros((m, n), dtype)
    if left[0] in SPARSE or right[0] in SPARSE:
        peak = peak_of(lambda: add_sparse_product(acc, a, b, kernel=kernel))
    else:
        peak = peak_of(lambda: add_measured_product(acc, a, b, skip_zeros_of="a", kernel=kernel))
    assert peak <= working_bytes(nbytes(a), nbytes(b), acc.nbytes, kernel)
    expected = 2 * (a @ b)
    np.testing.assert_array_equal(acc, getattr(expected, "toarray", lambda: expected)())


@pytest.mark.parametrize("width", [5000, 600000, 2**33])
def test_peak_of_a_sparse_result(width):
    rng = np.random.default_rng(10)
    a = large(rng, (500, 2000), 0.005, "csr", np.float32)
    coordinates = rng.integers(2000, size=400000), rng.integers(width, size=400000)
    b = csr_array((np.ones(400000, np.float32), coordinates), shape=(2000, width))
    result = sparse_product(a, b)
    assert_canonical(result)
    np.testing.assert_array_equal(result.sum(axis=1), a @ b.sum(axis=1))
    allowed = nbytes(result) + 2**21 + 8 * 500 + 7 * (nbytes(a) + nbytes(b))
    assert peak_of(lambda: sparse_product(a, b)) <= allowed


def test_mismatches_are_refused():
    a, b, acc = csr_array(np.eye(3)), np.eye(3), np.zeros((3, 3))
    for bad in (acc[:2], acc.astype(np.float32), acc.T, frozen(acc.copy())):
        with pytest.raises(AssertionError):
            add_sparse_product(bad, a, b)
    with pytest.raises(AssertionError):
        add_sparse_product(acc, a.tocoo(), b)
    with pytest.raises(ValueError, match="kernel"):
        add_sparse_product(acc, a, b, kernel="other")


@pytest.mark.parametrize("indices", [[1, 0, 2], [0, 3, 1], [0, 1, -1]])
def test_unsorted_or_stray_indices_are_refused(indices):
    a = csr_array((np.ones(3), indices, [0, 2, 2, 3]), shape=(3, 3))
    with pytest.raises(AssertionError, match="sorted"):
        add_sparse_product(np.zeros((3, 3)), a, np.eye(3))


def test_a_second_process_compiles_nothing():
    script = """
import sys
import numpy as np, scipy.sparse
from outcore.kernels.sparse.products import *
assert "numba" not in sys.modules
from numba.core import event
x = (np.random.default_rng(0).random((300, 300)) < 0.01).astype("f")
acc, block = np.zeros_like(x), scipy.sparse.csr_array(x)
for array in (x, block.data, block.indices, block.indptr):
    array.flags.writeable = sys.argv[1] == "writable"
with event.install_recorder("numba:compile") as compilations:
    add_sparse_product(acc, block, x)
    add_sparse_product(acc, x, block)
    add_sparse_product(acc, block.T, block)
    add_measured_product(acc, x, x.T, skip_zeros_of=None)
    sparse_product(block, block)
print(len(compilations.buffer))
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    for mode in ("writable", "read-only"):
        output = subprocess.check_output([sys.executable, "-c", script, mode], env=environment)
    assert int(output) == 0


@pytest.mark.parametrize("form", ["csr", "csc"])
@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@pytest.mark.parametrize(("shape", "density"), [((1100, 1100), 1), ((70_000, 20_000), 5e-4)])
def test_a_few_vectors_need_little_workspace(shape, density, dtype, form):
    rng = np.random.default_rng(9)
    a = scipy.sparse.random_array(shape, density=density, format=form, dtype=dtype, rng=rng)
    for width in (1, max(n for n in range(99) if is_thin(n, a.dtype))):
        b, acc = np.ones((shape[1], width), dtype), np.zeros((shape[0], width), dtype)
        peak = peak_of(partial(add_sparse_product, acc, a, b, overwrite=True))
        assert peak <= working_bytes(nbytes(a), b.nbytes, acc.nbytes, thin=True) == 2**21
        np.testing.assert_allclose(acc, a @ b, rtol=1e-4)


@pytest.mark.parametrize(("width", "dtype"), [(32, "float32"), (24, "float64")])
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_dense_matrix_beyond_the_cache(width, dtype, overwrite, rng):
    a = random_array((300, 20_000), density=1e-3, format="csr", dtype=dtype, rng=rng)
    a = csr_array(a * (np.arange(300) % 7 > 0)[:, None])
    for left in (a, a.T):
        b = rng.random((left.shape[1], width), dtype)
        acc = np.ones((left.shape[0], width + 3), dtype)[:, 1:-2]
        add_sparse_product(acc, left, b, overwrite=overwrite)
        np.testing.assert_allclose(acc, left @ b + (not overwrite), rtol=1e-5)
