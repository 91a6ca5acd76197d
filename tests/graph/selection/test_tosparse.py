"""`tosparse` and `nonzero` find the non-zeros of a tensor that is never stored."""

import itertools

import dask
import numpy as np
import pytest
import scipy.sparse as sp

import outcore as oc
from helpers import random


def mostly_zero(rng, shape, density, dtype="float64"):
    values = 9 * random(rng, shape, np.result_type(dtype, float))
    return values.astype(dtype) * (rng.random(shape) < density)


@pytest.mark.parametrize("dtype", ["float32", "int8", "bool", "complex128"])
@pytest.mark.parametrize(("density", "max_tile"), [(0, None), (0.02, 8), (0.9, 13), (0.3, None)])
def test_only_the_non_zeros_are_stored(dtype, density, max_tile, rng):
    array = mostly_zero(rng, (45, 31), density, dtype)
    result = oc.asarray(array).T.tosparse().to_scipy(max_tile=max_tile, threads=2)
    assert (result.dtype, result.nnz) == (array.dtype, np.count_nonzero(array))
    np.testing.assert_array_equal(result.toarray(), array.T)


def test_stored_zeros_go_and_nans_stay():
    matrix = sp.csr_array(([0.0, np.nan, 2], [0, 1, 1], [0, 2, 3]))
    for x in (oc.asarray(matrix), oc.asarray(matrix).todense(), oc.asarray(matrix.toarray())):
        np.testing.assert_array_equal(x.tosparse().to_scipy().data, [np.nan, 2])
    assert oc.asarray(np.ones((0, 3))).tosparse().to_scipy().shape == (0, 3)


def test_a_product_that_fills_in_becomes_sparse_again():
    x = oc.asarray(sp.csr_array([[1.0, 1], [1, -1]]))
    assert (x @ x).tosparse().compute().nnz == 2


@pytest.mark.parametrize("cluster", [0, 700])
def test_a_thresholded_product_is_never_stored(cluster, rng, tmp_path):
    x = random(rng, (3000, 8), "float32")
    x[:cluster] = 3
    t, product = oc.asarray(x), x @ x.T
    close, options = oc.where((p := t @ t.T) > 15, p, 0).tosparse(), {"memory": "48MiB"}
    plan = oc.plan(close, **options)
    assert plan.bytes_written < product.nbytes / 3
    result = oc.save(close, tmp_path / "close", **options).to_scipy().toarray()
    is_clear = abs(product - 15) > 1e-4
    np.testing.assert_allclose(result[is_clear], (product * (product > 15))[is_clear], rtol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bool", "complex128"])
def test_a_few_non_zeros_take_one_pass(dtype, rng, tmp_path):
    np.save(tmp_path / "x.npy", array := mostly_zero(rng, (300, 200), 0.002, dtype))
    few = oc.open(tmp_path / "x.npy").tosparse()
    assert oc.plan(few, max_tile=64).bytes_read < array.size / 10  # Planning has read it.
    result = oc.save(few, tmp_path / "few", max_tile=64, threads=2).to_scipy()
    np.testing.assert_array_equal(result.toarray(), array, strict=True)


def test_the_gradient_passes_through(rng):
    x = oc.asarray(array := mostly_zero(rng, (9, 7), 0.3))
    (gradient,) = oc.grad((x.tosparse() @ np.arange(7.0)).sum() + (x.tosparse() ** 2).sum(), [x])
    np.testing.assert_allclose(gradient.compute(), np.arange(7) + 2 * array)


def test_a_function_that_changes_its_values_is_an_error():
    calls = itertools.count()
    x = oc.asarray(np.eye(40))
    drifting = oc.map_blocks(lambda block: block + next(calls), x, dtype="float64")
    with pytest.raises(oc.OutcoreError, match="tosparse: the matrix has more non-zeros"):
        drifting.tosparse().compute()


@pytest.mark.parametrize("array", [np.ones(3), np.ones((2, 2), "float16")])
def test_what_cannot_be_sparse_is_refused(array):
    with pytest.raises(oc.OutcoreError, match=r"tosparse: .*; (reshape|use astype)"):
        oc.asarray(array).tosparse()


@pytest.mark.parametrize("shape", [(300,), (23, 41), (4, 1, 9, 6), (0, 3), (3, 0, 2), (5, 1)])
@pytest.mark.parametrize(("density", "max_tile"), [(0, None), (0.1, 7), (0.9, 16), (0.4, None)])
def test_positions_are_numpys(shape, density, max_tile, rng):
    array = mostly_zero(rng, shape, density)
    with dask.config.set({"outcore.max_tile": max_tile}):
        found = oc.compute(*np.nonzero(oc.asarray(array)))
    np.testing.assert_array_equal(found, np.nonzero(array), strict=True)


def test_the_other_spellings_and_a_sparse_matrix(rng, tmp_path):
    array = mostly_zero(rng, (23, 41), 0.2)
    x = oc.save(sp.csr_array(array.T), tmp_path / "x", max_tile=9).T
    np.testing.assert_array_equal(oc.compute(*np.where(x > 1), max_tile=5), np.where(array > 1))
    np.testing.assert_array_equal(oc.compute(*x.nonzero()), array.nonzero())
    np.testing.assert_array_equal(np.flatnonzero(x).compute(), np.flatnonzero(array))
    np.testing.assert_array_equal(np.argwhere(x).compute(), np.argwhere(array))
    with pytest.raises(oc.OutcoreError, match="nonzero: a scalar"):
        np.nonzero(x.sum())
