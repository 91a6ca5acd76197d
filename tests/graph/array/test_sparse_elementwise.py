"""Element-wise functions whose result is zero wherever their sparse operands are stay sparse."""

import numpy as np
import pytest
import scipy.sparse as sp

import outcore as oc
from helpers import dense

ROWS = np.arange(23)[:, None] % 3 == 0

KEEPING_ZEROS = {
    "threshold": lambda s, t: np.where(s > 0.5, s, 0),
    "numpy_scalars": lambda s, t: np.where(s > np.float64(0.5), s, np.float32(0)),
    "other_branch": lambda s, t: np.where(s < -0.5, 0, s),
    "other_matrix": lambda s, t: np.where(t > 0, s, 0),
    "either_matrix": lambda s, t: np.where(s > t, s, t),
    "some_rows": lambda s, t: np.where(ROWS, s, 0.0),
    "a_vector": lambda s, t: np.where(s > 0, np.arange(23), 0),
    "transposed": lambda s, t: np.where(s.T != 0, s, 0),
    "both_masks": lambda s, t: (s > 0) & (t < 0) | (s > 1),
    "hypot": lambda s, t: np.hypot(s, t.T),
    "clip": lambda s, t: np.clip(s, np.float64(-0.5), np.float64(1)),
    "same_entries": lambda s, t: np.maximum(s, s * s) - s,
}


@pytest.fixture
def arrays(rng):
    s, t = rng.standard_normal((2, 23, 23)) * (rng.random((2, 23, 23)) < 0.3)
    s[8:20, :10], s[3, 4], t[5, 6] = 0, np.nan, np.inf
    return s, t


@pytest.mark.parametrize("name", KEEPING_ZEROS)
def test_the_result_is_sparse_and_has_numpys_values(name, arrays, tmp_path):
    function, expected = KEEPING_ZEROS[name], KEEPING_ZEROS[name](*arrays)
    s, t = map(sp.csr_array, arrays)
    stored = oc.save(s, tmp_path / "s", max_tile=7), oc.save(t.T, tmp_path / "t", max_tile=5).T
    for operands in (map(oc.asarray, (s, t)), stored):
        tensor = function(*operands)
        result = tensor.to_scipy(threads=2)
        assert tensor.is_sparse
        assert result.dtype == expected.dtype
        np.testing.assert_array_equal(result.toarray(), expected)
        assert result.nnz == np.count_nonzero(expected)


def test_a_threshold_of_a_huge_matrix_costs_its_entries():
    s = oc.asarray(sp.csr_array(([0.2, 0.9], ([0, 7], [10**9 - 1, 3])), shape=(10**5, 10**9)))
    assert oc.where(s > 0.5, s, 0).sum().item() == 0.9


def test_a_full_dense_operand_makes_where_dense(arrays):
    s, full = oc.asarray(sp.csr_array(arrays[0])), arrays[1]
    for function in (lambda s: np.where(s > 0, full, 0), lambda s: np.where(full > 0, s, 0)):
        assert not function(s).is_sparse
        np.testing.assert_array_equal(function(s).compute(max_tile=6), function(arrays[0]))


@pytest.mark.parametrize(
    "function",
    [lambda s: oc.where(s > 0, s, 1), lambda s: s >= np.float64(0), lambda s: s == 2 * s],
)
def test_filling_in_is_still_refused(function):
    with pytest.raises(oc.OutcoreError, match="would fill in the zeros"):
        function(oc.eye(3, sparse=True))


@pytest.mark.parametrize("density", [0.02, 0.5])
def test_a_threshold_of_a_product_holds_whether_or_not_that_fills_in(density):
    x = sp.random_array((30, 30), density=density, rng=0, format="csr")
    product, expected = oc.matmul(x, x), (x @ x).toarray()
    result = oc.where(product > 0.1, np.arange(30.0), 0).compute()
    np.testing.assert_array_equal(dense(result), np.where(expected > 0.1, np.arange(30.0), 0))


def test_a_dense_where_keeps_the_sign_of_a_zero():
    mask, values = np.array([[1.0, 0, 2]]), np.array([[-0.0, 3, 4]])
    found, expected = oc.where(oc.asarray(sp.csr_array(mask)), values, 0), np.where(mask, values, 0)
    for view in (lambda x: x, lambda x: x.T, lambda x: x[:, [2, 0]], lambda x: np.signbit(x).sum()):
        assert view(found).compute().tobytes() == view(expected).tobytes()
