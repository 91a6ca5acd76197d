"""What a user's function returns is checked against what was declared."""

import numpy as np
import pytest
import scipy.sparse as sp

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
