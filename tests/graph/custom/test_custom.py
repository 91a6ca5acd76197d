"""What a user's function returns is checked against what was declared."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.spatial.distance import cdist, pdist, squareform

import outcore as oc

X = np.array([[0, 300], [3, 0]])


@pytest.mark.parametrize(
    ("function", "x", "dtype", "message"),
    [
        (lambda v: v, X, "int8", "300, which int8 cannot hold"),
        (lambda v: v.astype("uint64") << 62, X, "int64", "int64 cannot hold"),
        (lambda v: v / 4, X, "int64", "float64"),
        (lambda v: v * 1j, X, "bfloat16", "complex128"),
        (lambda v: v[:1], X, "int64", r"shape \(1, 2\)"),
        (np.ma.log, X, None, "masked"),
        (lambda v: v, sp.csr_array(X), "int8", "300, which int8 cannot hold"),
        (lambda v: v / 4, sp.csr_array(X), "int64", "0.75, which int64 cannot hold"),
        (lambda v: v * 1j, sp.csr_array(X), "float64", "300j, which float64 cannot hold"),
    ],
)
def test_a_block_is_never_made_to_fit(function, x, dtype, message):
    with pytest.raises(oc.OutcoreError, match=message):
        oc.map_blocks(function, x, dtype=dtype).compute()


def test_pairwise_blocks_are_checked_too():
    with pytest.raises(oc.OutcoreError, match=r"pairwise: .*256, which int8 cannot hold"):
        oc.pairwise(np.multiply.outer, [16], dtype="int8").compute()


@pytest.mark.parametrize(
    ("function", "x", "dtype", "expected"),
    [
        (lambda v: v, X, "int16", X),
        (lambda v: v / 7, X, "float32", X / 7),
        (np.ma.sqrt, X, "float64", X**0.5),
        (lambda v: v / 7, sp.csr_array(X), "float32", X / 7),
        (lambda v: v / 3, sp.csr_array(X), "int8", X / 3),
    ],
)
def test_a_harmless_cast_works(function, x, dtype, expected):
    result = oc.map_blocks(function, x, dtype=dtype).todense().compute()
    np.testing.assert_array_equal(result, expected.astype(dtype), strict=True)


def test_sparse_entries_that_move_to_an_empty_tile_are_not_dropped():
    x = oc.eye(600, sparse=True)
    with pytest.raises(oc.OutcoreError, match="moved entries"):
        oc.map_blocks(lambda v: v.to_scipy_sparse()[:, ::-1], x, whole_axes=1).compute()
    doubled = oc.map_blocks(lambda v: 2 * v.to_scipy_sparse(), x, whole_axes=1)
    np.testing.assert_array_equal(doubled.todense().compute(), 2 * np.eye(600))


def test_a_sparse_operand_may_be_broadcast():
    row, scales = sp.csr_array([[0.0, 2, 0]]), np.arange(6.0)[:, None]
    result = oc.map_blocks(lambda a, b: sp.csr_array(a.todense() * b), row, scales)
    np.testing.assert_array_equal(result.todense().compute(max_tile=2), row.toarray() * scales)


POINTS = np.random.default_rng(0).random((40, 3))


@pytest.mark.parametrize("dtype", [None, "float64"])
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: np.exp(-cdist(a, b, "seuclidean")),
        lambda a, b: cdist(a, b) / cdist(a, b).max(),
        lambda a, b: (a - a.mean(0)) @ b.T,
        lambda a, b: a @ b.T / len(b),
        lambda a, b: a @ b.T + 0.01 * np.eye(len(a), len(b)),
    ],
)
def test_an_entry_must_not_depend_on_other_points(function, dtype):
    with pytest.raises(oc.OutcoreError, match="changes with the other points"):
        oc.pairwise(function, POINTS, dtype=dtype)


def test_what_takes_all_the_points_goes_in_params():
    x = oc.asarray(POINTS)
    k = oc.pairwise(lambda a, b, v: cdist(a, b, "seuclidean", V=v), x, params=[x.var(0, ddof=1)])
    np.testing.assert_allclose(k.compute(max_tile=7), squareform(pdist(POINTS, "seuclidean")))


def test_a_function_that_takes_only_real_points_needs_a_dtype():
    def look_up(a, b):
        return np.subtract.outer(*([{10: 1.0, 20: 5.0}[key] for key in x] for x in (a, b)))

    with pytest.raises(oc.OutcoreError, match="pass dtype= if"):
        oc.pairwise(look_up, [10, 20])
    assert oc.pairwise(look_up, [10, 20], dtype=float).compute().tolist() == [[0, -4], [4, 0]]


@pytest.mark.parametrize(
    ("function", "axes"),
    [(np.sort, 1), (lambda b: b - b.mean(0), 0), (lambda b: b / b.max(), (0, 1))],
)
def test_a_function_of_whole_axes_must_name_them(function, axes):
    with pytest.raises(oc.OutcoreError, match="in whole_axes="):
        oc.map_blocks(function, POINTS)
    result = oc.map_blocks(function, POINTS, whole_axes=axes).compute(max_tile=7)
    np.testing.assert_allclose(result, function(POINTS))


def test_a_wrong_shape_is_not_blamed_on_the_dtype():
    with pytest.raises(
        oc.OutcoreError, match=r"returned shape \(3,\).*give shape= .* in whole_axes=$"
    ):
        oc.map_blocks(lambda b: b.sum(0), POINTS, dtype=float).compute()
    with pytest.raises(oc.OutcoreError, match=r"pass dtype='float64'$"):
        oc.map_blocks(np.sqrt, [4], dtype=int).compute()
    assert oc.map_blocks(np.sqrt, [4], dtype="float64").item() == 2
