"""Gradients against finite differences."""

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.special

import outcore as oc
from helpers import random
from outcore.graph.array.derivatives import RULES

IDS = np.array([0, 0, 0, 2, 2, 3])
SPARSE = sp.random_array((5, 6), density=0.4, rng=0)


def hermitian(a):
    return oc.add_diagonal(a @ a.conj().mT, 1.0)


SMOOTH = {
    "broadcast": lambda a, b: a[:, :1] * b[0] / (3 + b[1, 1]) - a,
    "views": lambda a, b: oc.concatenate([a.T[::-2], b[1:3]]).reshape(3, -1)[None],
    "reductions": lambda a, b: a.sum(0) * b.mean(1) + a.prod(1) + b.var(),
    "parts": lambda a, b: a.real * b.imag + abs(a) + a.conj(),
    "triangles": lambda a, b: oc.add_diagonal(oc.tril(a, -1) + oc.triu(b), oc.diagonal(a)),
    "trace": lambda a, b: oc.trace(a @ b, 1),
    "matmul": lambda a, b: a.reshape(3, 2, 6) @ b @ a[0],
    "sparse_operand": lambda a, b: oc.matmul(SPARSE, a) + (oc.asarray(SPARSE) * b[0]) @ b,
    "cholesky": lambda a, b: oc.cholesky(hermitian(a.reshape(2, 3, 6))) * b[0, :3],
    "spread": lambda a, b: a.std(0, ddof=1) * b.var(1) + np.linalg.norm(a * b),
    "logdet": lambda a, b: oc.logdet(oc.cholesky(hermitian(a) + hermitian(b))),
    "solve": lambda a, b: oc.solve_triangular(oc.add_diagonal(a, 5), b, lower=True),
    "solve_upper": lambda a, b: oc.solve_triangular(a + 5 * oc.eye(6), b[0], False, adjoint=True),
    "cho_solve": lambda a, b: oc.cho_solve(oc.cholesky(hermitian(a)), b),
    "cho_inverse": lambda a, b: oc.cho_inverse(oc.cholesky(hermitian(a))) * b,
    "segments": lambda a, b: (
        oc.segment_prod(a, IDS) * oc.segment_sum(b, IDS) + oc.segment_mean(a, IDS)
    ),
    "unsorted": lambda a, b: (
        oc.unsorted_segment_prod(a, IDS[::-1] - 1, 4) + oc.unsorted_segment_sum(b, IDS % 3, 4)
    ),
    "scans": lambda a, b: oc.segment_cumprod(a, IDS) * oc.segment_cumsum(b, IDS, reverse=True),
    "exclusive": lambda a, b: oc.segment_cumprod(a * b, IDS, reverse=True, exclusive=True),
    "persisted": lambda a, b: np.exp(p := (a @ b / 9).persist()).persist() * a + p,
    "persisted_factor": lambda a, b: oc.cho_solve(oc.cholesky(hermitian(a)).persist(), b),
    "persisted_logdet": lambda a, b: oc.logdet(
        oc.cholesky(hermitian((a + b).reshape(2, 3, 6))).persist()
    ),
    "take": lambda a, b: a[[4, 0, 4, 2]][:, [1, 1, 5]] * b[np.ix_([0, 1, 3, 5], [0, 2, 3])],
    "einsum": lambda a, b: np.einsum("ij,kj->ki", a, b) + np.cov(a) + np.diff(b, prepend=0),
    "qr": lambda a, b: (f := oc.qr(oc.concatenate([a, b])))[0][3:9] + f[1],
    "lstsq": lambda a, b: oc.lstsq(a[:, :3], b) + oc.lstsq(b[:, 3:], a[0], ridge=0.5)[:, None],
    "general": lambda a, b: np.linalg.solve(a + 5 * oc.eye(6), b) * np.linalg.slogdet(b)[1],
    "spectra": lambda a, b: oc.svd(a, 2, center=True)[1] * oc.eigh(hermitian(b), 2)[0],
    "second_order": lambda a, b: oc.grad(np.exp(a.real @ b.real / 9).sum(), [a])[0],
}
REAL_ONLY = {
    "selection": lambda a, b: oc.where(a > b, oc.relu(a), oc.clip(b, -0.5, a)),
    "gaps": lambda a, b: np.nanmean(oc.where(a > 1, np.nan, a), 0) * np.nanstd(b, 1),
    "extremes": lambda a, b: a.max(0) * b.min() + oc.segment_max(a, IDS) - oc.segment_min(b, IDS),
}


def assert_gradients(function, arrays, rng, max_tile=4):
    tensors = [oc.asarray(array) for array in arrays]
    y = function(*tensors)
    upstream = random(rng, y.shape, y.dtype)
    gradients = oc.compute(*oc.grad(y, tensors, upstream), max_tile=max_tile)
    for at, (array, gradient) in enumerate(zip(arrays, gradients, strict=True)):
        assert (gradient.shape, gradient.dtype) == (array.shape, array.dtype)
        step = 1e-6 * random(rng, array.shape, array.dtype)
        ends = [[*tensors[:at], oc.asarray(array + s), *tensors[at + 1 :]] for s in (step, -step)]
        change = (function(*ends[0]) - function(*ends[1])).compute() / 2
        expected = np.vdot(upstream, change).real
        assert np.vdot(gradient, step).real == pytest.approx(expected, rel=1e-5, abs=1e-12)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, "float64") for name in SMOOTH | REAL_ONLY] + [(name, "complex128") for name in SMOOTH],
)
def test_ops(name, dtype):
    rng = np.random.default_rng(0)
    assert_gradients((SMOOTH | REAL_ONLY)[name], [random(rng, (6, 6), dtype) for _ in "ab"], rng)


@pytest.mark.parametrize("name", RULES)
def test_ufuncs(name):
    rng, ufunc = np.random.default_rng(1), getattr(np, name, None) or getattr(scipy.special, name)
    arrays = [rng.uniform(0.1, 0.9, 5) + (name == "arccosh") for _ in range(ufunc.nin)]
    assert_gradients(ufunc, arrays, rng, None)


@pytest.mark.parametrize("function", [oc.segment_prod, oc.segment_cumprod])
def test_products_are_right_at_zeros(function):
    data, ids = np.array([2.0, 0, 3, 0, 5, 0, 7, 4]), np.array([0, 0, 0, 1, 1, 1, 2, 2])
    assert_gradients(lambda x: function(x, ids), [data], np.random.default_rng(2), 2)


def test_a_product_that_underflows_still_has_a_gradient():
    x = oc.asarray(np.float32([1e-30, 1e-30, 1e20]))
    (gradient,) = oc.grad(oc.segment_prod(x, [0, 0, 0]), [x])
    np.testing.assert_allclose(gradient.compute(), [1e-10, 1e-10, 0], rtol=1e-6)


def test_relu_makes_the_upstream_gradient_sparse():
    a, b = oc.asarray(np.float32([[1]])), np.float32([[-np.inf, 2]])
    through_relu = oc.grad(oc.relu(oc.sparse_matmul(a, b)), [a])[0]
    through_maximum = oc.grad(np.maximum(oc.sparse_matmul(a, b), 0), [a])[0]
    np.testing.assert_array_equal(oc.compute(through_relu, through_maximum), [[[2]], [[np.nan]]])


def test_an_unused_tensor_gets_zeros_only_on_request():
    x, unused = oc.asarray([1.0]), oc.asarray([1.0, 2.0])
    with pytest.raises(oc.OutcoreError, match=r"not computed from xs\[1\].*allow_unused=True"):
        oc.grad(x * 2, [x, unused])
    assert oc.grad(x * 2, [unused], allow_unused=True)[0].compute().tolist() == [0, 0]


def test_an_index_that_is_written_twice_is_refused():
    v = oc.asarray([3.0, 1.0])
    with pytest.raises(oc.OutcoreError, match="very tensor"):
        oc.grad(v[0] ** 2, [v[0]])
    first = v[0]
    assert oc.grad(first**2, [first])[0].item() == 6


def test_a_plan_takes_what_compute_takes():
    x = oc.asarray([1.0, 2.0])
    value = (x * x).sum()
    (gradient,) = oc.grad(value, [x])
    for nested in ([value, gradient], {"value": value, "gradients": [gradient]}):
        assert oc.plan(nested).tasks == oc.plan(value, gradient).tasks


@pytest.mark.filterwarnings("error")
def test_a_gradient_that_is_truly_zero_is_quiet():
    x = oc.asarray([1.5])
    for y in (np.floor(x), (x > 0).astype(float), (x > 0).persist().astype(float)):
        assert oc.grad(y, [x])[0].item() == 0


@pytest.mark.parametrize(
    "function", [lambda x: oc.map_blocks(np.exp, x), lambda x: oc.dequantize(oc.quantize(x, 0, 1))]
)
def test_an_op_without_a_gradient_says_so(function):
    x = oc.asarray(np.float32([0.5]))
    with pytest.raises(oc.OutcoreError, match="no gradient"):
        oc.grad(function(x), [x])


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (lambda x: x.T, lambda a: a @ a.T),
        (lambda x: x.T, lambda a: a.T * a.T),
        (lambda x: x.T.T, lambda a: a.T @ a),
        (lambda x: x.T, lambda a: np.cumsum(a, axis=1) * a),
        (lambda x: x.T, lambda a: oc.triu(a) * a),
        (lambda x: np.cumsum(x, axis=1), lambda a: a @ a.T),
        (oc.triu, lambda a: a @ a.T),
        (lambda x: x[None].transpose(2, 0, 1), lambda a: a.transpose(1, 0, 2) ** 2),
        (lambda x: (x * (1 + 2j)).conj(), lambda a: (a * a.conj()).real),
    ],
)
def test_a_view_that_a_later_view_undoes_gets_its_whole_gradient(make, use):
    def differentiate_twice(a):
        (first,) = oc.grad(np.sin(use(a)).sum(), [a])
        return oc.compute(first, *oc.grad(abs(first).sum(), [a]))

    view = make(oc.asarray(np.random.default_rng(0).random((4, 4))))
    np.testing.assert_allclose(
        differentiate_twice(view), differentiate_twice(oc.asarray(view.compute()))
    )
