"""Likely slips are refused or warned of. Right programs stay quiet, and so do the raw ops."""

import numpy as np
import pytest
import scipy.linalg as la
import scipy.sparse as sp

import outcore as oc
from helpers import random

pytestmark = pytest.mark.filterwarnings("error::outcore.OutcoreWarning")
OPTIONS = {"memory": "64MiB", "threads": 2}
K = np.array([[2.0, 1], [1, 2]])


def definite(size, dtype="float64"):
    a = random(np.random.default_rng(size), (size, size), dtype)
    return (a @ a.conj().T / size + np.eye(size)).astype(dtype)


def chain(size):
    return sp.diags_array([-1.0, 4, -1], offsets=[-1, 0, 1], shape=(size, size)).toarray()


def computed(tensor, warning=None):
    if warning is None:
        return tensor.compute(**OPTIONS)
    with pytest.warns(oc.OutcoreWarning, match=warning):
        return tensor.compute(**OPTIONS)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_rounding_and_scaling_are_no_asymmetry(dtype):
    scales = np.logspace(-8, 8, 600, dtype="float32")
    computed(oc.cholesky(scales[:, None] * la.inv(definite(600, dtype)) * scales))


def test_a_sparse_matrix_in_memory_is_judged_far_from_its_diagonal():
    a = sp.lil_array(chain(3000))
    a[0, 2999] = 1
    computed(oc.logdet(oc.cholesky(a.tocsr())), "only the lower triangle")


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
def test_a_sparse_matrix_on_disk_is_judged_far_from_its_diagonal(dtype, tmp_path):
    def factor(name, matrix, warning=None, op=oc.cholesky):
        stored = oc.save(
            (matrix + 9 * sp.eye_array(900)).astype(dtype), tmp_path / name, max_tile=250
        )
        for _ in range(2):  # The second run finds the probe's result kept.
            computed(oc.trace(op(stored)), warning)

    far = sp.diags_array(random(np.random.default_rng(0), (200,), dtype), offsets=700)
    one = sp.coo_array(([1.0], ([0], [899])), shape=far.shape)
    with pytest.raises(oc.OutcoreError, match="triangle that is used is empty"):
        factor("upper", far)
    factor("one more", far + far.conj().T + one, "only the lower triangle")
    factor("negated", far - far.conj().T, "only the lower triangle")
    if dtype == "complex128":
        factor("not conjugated", far + far.T, "only the lower triangle")
    factor("both", far * (1 + 1e-7) + far.conj().T)
    factor("lower", far.T)
    factor("noise", 1e-12 * far)
    factor("upper", far, op=lambda a: oc.raw_ops.Cholesky(input=a))


@pytest.mark.parametrize(
    "solve",
    [
        oc.solve_triangular,
        oc.cho_solve,
        lambda a, b: oc.cho_inverse(a),
        lambda a, b: oc.solve_triangular(a, b, adjoint=True),
    ],
)
def test_a_zero_on_the_diagonal_is_an_error(solve):
    a = np.tril(chain(600))
    a[517, 517] = 0
    for matrix, message in ((a, "row 517"), (np.stack([np.eye(600), a]), r"\(1,\).*row 517")):
        with pytest.raises(np.linalg.LinAlgError, match=message) as caught:
            computed(solve(matrix, np.ones(600)))
        assert isinstance(caught.value, oc.OutcoreError)


def test_raw_ops_neither_warn_nor_raise():
    ops, upper = oc.raw_ops, np.triu(K)
    computed(ops.Cholesky(input=upper))
    computed(ops.MatrixTriangularSolve(matrix=upper, rhs=K))
    assert np.isinf(computed(ops.MatrixTriangularSolve(matrix=[[0.0]], rhs=[[1.0]]))).all()
    computed(ops.QuantizeV2(input=[np.nan], min_range=0, max_range=1e-5, T="quint8").output)
    rows = {"data": np.full(3, 200, "uint8"), "segment_ids": [0, 0, 0]}
    assert computed(ops.SegmentSum(**rows)) == 88
    assert computed(ops.UnsortedSegmentProd(**rows, num_segments=1)) == 0
