"""Ops that are right alone, in the combinations that once went wrong."""

import numpy as np
import pytest
import scipy.sparse as sp

import outcore as oc
from helpers import dense, random


def sparse_tensor(values):
    return oc.asarray(sp.csr_array(np.array(values)))


def test_reading_only_the_known_zeros_of_a_product():
    column = sp.csr_array(([1.0], ([0], [0])), shape=(8, 8))
    product = oc.matmul(column, np.ones((8, 8)))
    assert not product[5:].compute(max_tile=2).any()
    nothing = oc.matmul(sp.csr_array((300, 300)), np.ones((300, 300)))
    assert not (nothing + 0).compute(max_tile=100).any()


@pytest.mark.parametrize("max_tile", [None, 2])
def test_sparse_matmul_takes_batches(max_tile):
    rng = np.random.default_rng(0)
    a, b = random(rng, (2, 1, 4, 5), "float32"), random(rng, (3, 5, 3), "float32")
    a[..., 0] = 0
    expected = a @ b
    b[:, 0] = np.nan
    product = oc.sparse_matmul(a, b, a_is_sparse=True).compute(max_tile=max_tile)
    np.testing.assert_allclose(product, expected, atol=1e-5)


@pytest.mark.parametrize("function", [np.maximum, np.minimum])
def test_extremes_of_sparse_tensors_keep_every_nan(function):
    a, b = np.array([[np.nan, 0, 1, 2, 0]]), np.array([[0, np.nan, np.nan, 3, -np.inf]])
    for right in (sparse_tensor(b), sparse_tensor(b.T).T):
        result = function(sparse_tensor(a), right).compute()
        np.testing.assert_array_equal(dense(result), function(a, b))


def test_a_sparse_product_planned_as_dense_is_still_used_as_sparse(tmp_path):
    x = sparse_tensor([[3.0, 4.0], [0.0, 0.0], [0.0, 2.0]])
    gram, norms = x @ x.T, np.array([5.0, 0.0, 2.0])
    cosines = [[1, 0, 0.8], [0, 0, 0], [0.8, 0, 1]]
    np.testing.assert_allclose(dense((gram / norms / norms[:, None]).compute()), cosines)
    scaled = oc.save(oc.asarray([1, np.inf, 1]) * gram, tmp_path / "scaled.zarr")
    np.testing.assert_array_equal(dense(scaled.compute()), dense(gram.compute()))
    stored = oc.map_blocks(lambda block: block.tocoo().astype(bool), gram)
    assert stored.sum().item() == 4


def test_adding_16_bit_floats_to_a_sparse_diagonal():
    result = oc.add_diagonal(sparse_tensor(np.eye(2)), np.float16([1, 2])).compute()
    np.testing.assert_array_equal(dense(result), np.diag([2, 3]))


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x + x.T / 2,
        lambda x: np.tril(x + 1, -1),
        lambda x: np.concatenate([x, np.ones((1, 6))]),
        lambda x: np.concatenate([x[:1], x[:-2] + x[2:], x[-1:]]),
    ],
    ids=["forks", "triangles", "appends", "stencil"],
)
def test_long_loops_are_planned_quickly(step):
    expected = random(np.random.default_rng(0), (6, 6))
    tensor = oc.asarray(expected)
    for _ in range(40):
        tensor, expected = step(tensor), step(expected)
    np.testing.assert_allclose(tensor.compute(), expected)


def test_a_very_wide_step_fits_a_small_budget():
    picked = oc.eye(10**6)[:: 10**5, :: 10**5]
    np.testing.assert_array_equal(picked.compute(memory="256MiB"), np.eye(10))


@pytest.mark.parametrize("max_tile", [None, 4])
def test_a_dask_array_of_a_chain_of_like_ops(max_tile):
    ones = np.ones((6, 6))
    exported = (oc.triu(ones) @ ones @ ones).to_dask(max_tile=max_tile)
    np.testing.assert_array_equal(exported.compute(), np.triu(ones) @ ones @ ones)


def test_an_absurd_diagonal_is_refused():
    with pytest.raises(oc.OutcoreError, match="k is"):
        oc.eye(300, k=10**30)
