"""Reductions, segment ops and diagonals of a sparse matrix cost its entries, not its shape."""

import numpy as np
import pytest
import scipy.sparse as sp

import outcore as oc
from helpers import dense

REDUCTIONS = [np.max, np.min, np.any, np.all, np.prod, np.var, np.std, np.linalg.norm, np.mean]
SORTED = [oc.segment_sum, oc.segment_prod, oc.segment_mean, oc.segment_min, oc.segment_max]
UNSORTED = [oc.unsorted_segment_sum, oc.unsorted_segment_prod]


@pytest.fixture
def array():
    """It has empty tiles, full lines of one sign, and an infinity and a NaN beside zeros."""
    rng = np.random.default_rng(0)
    values = rng.standard_normal((23, 19)) * (rng.random((23, 19)) < 0.3)
    values[8:20, :10] = 0
    values[:2], values[:, -1] = -1 - rng.random((2, 19)), -1 - rng.random(23)
    values[5, 3], values[6, 12] = np.inf, np.nan
    return values


def sparse_forms(array, path):
    yield oc.asarray(sp.csr_array(array))
    yield oc.save(sp.csr_array(array.T), path / "x.zarr", max_tile=6).T


@pytest.mark.parametrize("axis", [0, 1, None])
def test_reductions_count_the_zeros(axis, array, tmp_path):
    array = np.where(np.isfinite(array), array, 2) if axis is None else array
    with np.errstate(all="ignore"):
        expected = [function(array, axis=axis) for function in REDUCTIONS]
    for x, max_tile in zip(sparse_forms(array, tmp_path), (None, 5), strict=True):
        tensors = [function(x, axis=axis) for function in REDUCTIONS]
        alone = [each.compute(max_tile=max_tile) for each in tensors]
        for results in (alone, oc.compute(*tensors, max_tile=max_tile, threads=2)):
            for result, right in zip(results, expected, strict=True):
                assert result.dtype == right.dtype
                np.testing.assert_allclose(result, right, rtol=1e-12)


@pytest.mark.parametrize("function", SORTED + UNSORTED)
def test_segment_ops_count_the_zeros(function, array, tmp_path):
    ids = np.repeat([0, 2, 3, 7, 8], [2, 1, 9, 8, 3])
    if function in UNSORTED:
        ids[2:] = np.random.default_rng(0).permutation(ids[2:] - 3 * (ids[2:] == 2))
    expected = function(array, ids, 10).compute()
    for x, max_tile in zip(sparse_forms(array, tmp_path), (None, 4), strict=True):
        result = function(x, ids, 10).compute(max_tile=max_tile, threads=2)
        np.testing.assert_allclose(result, expected, rtol=1e-12)


@pytest.mark.parametrize("k", [-20, -3, 0, 7])
def test_diagonals(k, array, tmp_path):
    for x, max_tile in zip(sparse_forms(array, tmp_path), (None, 4), strict=True):
        np.testing.assert_array_equal(
            np.diagonal(x, k).compute(max_tile=max_tile), np.diagonal(array, k)
        )
        result = (x - 2 * oc.eye(19, 23, -k, sparse=True).T).compute(max_tile=max_tile)
        np.testing.assert_array_equal(dense(result), array - 2 * np.eye(23, 19, k))


def test_a_huge_matrix_with_one_entry_is_quick():
    n = 10**6
    x = oc.asarray(sp.csr_array(([3.0], ([5], [5])), shape=(n, n)))
    ids = np.arange(n) // (n // 2)
    for tensor, expected in [
        (x.max(), 3),
        (x.min(), 0),
        (x.any(), True),
        (x.all(), False),
        (x.prod(), 0),
        (x.var(), 9e-12),
        (x.std(0)[5], 3e-3),
        (np.linalg.norm(x), 3),
        (np.trace(x), 3),
        (oc.segment_max(x, ids)[0, 5], 3),
        (oc.unsorted_segment_sum(x, 1 - ids, 2)[1, 5], 3),
    ]:
        assert oc.plan(tensor, memory="1GiB", threads=2).flops < 100 * n
        assert tensor.compute(memory="1GiB", threads=2) == pytest.approx(expected, rel=1e-5)


def test_adding_a_diagonal_reads_the_matrix_once(tmp_path):
    n, options = 100_000, {"memory": "512MiB", "threads": 2}
    matrix = sp.random_array((n, n), density=5 / n, rng=0, format="csr")
    a, v = oc.save(matrix, tmp_path / "a.zarr", **options), np.ones(n)
    plain = oc.plan(a @ v, **options).bytes_read
    for shifted in (oc.add_diagonal(a, 1.0), oc.eye(n, sparse=True) + a):
        assert oc.plan(shifted @ v, **options).bytes_read < 1.5 * plain
        np.testing.assert_allclose((shifted @ v).compute(**options), matrix @ v + v)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", ["bool", "int8", "complex64"])
@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (1, 1), (40, 3)])
def test_reductions_of_other_dtypes_and_empty_shapes(shape, dtype):
    array = (np.arange(np.prod(shape)).reshape(shape) % 4).astype(dtype)
    x, functions = oc.asarray(sp.csr_array(array)), (np.all, np.any, np.var, np.sum)
    for axis in (0, None):
        results = oc.compute(*(function(x, axis) for function in functions))
        for result, function in zip(results, functions, strict=True):
            np.testing.assert_allclose(result, function(array, axis), rtol=1e-6)
    np.testing.assert_array_equal(np.diagonal(x).compute(), np.diagonal(array))
    np.testing.assert_array_equal(dense(oc.add_diagonal(x, 1.0).compute()), array + np.eye(*shape))
