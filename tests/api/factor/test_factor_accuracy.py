"""Factors and solves are right at any scale, or refuse with a remedy that works."""

import time

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import cg, minres
from scipy.spatial.distance import cdist

import outcore as oc
from outcore.graph.core import cost

pytestmark = pytest.mark.filterwarnings("error::outcore.OutcoreWarning")
SIZE = 96
POINTS = np.sort(np.random.default_rng(0).random((SIZE, 1)), axis=0)
A = np.exp(-30 * cdist(POINTS, POINTS, "sqeuclidean")) + 0.1 * np.eye(SIZE)
X = np.random.default_rng(1).standard_normal(SIZE)
# The matrix is scaled by these on both sides, so its entries reach from 1e-150 to 1e150.
SCALES = {
    "tiny": np.full(SIZE, 1e-75),
    "huge": np.full(SIZE, 1e75),
    "graded": np.logspace(-75, 75, SIZE),
    "mixed": np.random.default_rng(2).permutation(np.logspace(-75, 75, SIZE)),
}
FACTORS = {
    "dense": oc.cho_factor,
    "sparse": lambda a, **options: oc.cho_factor(sp.csr_array(a), **options),
    "low rank": lambda a, **options: oc.cho_factor(a, tolerance=1e-10, **options),
}
each_scale = pytest.mark.parametrize("scales", SCALES.values(), ids=SCALES)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-7 * np.abs(expected).max())


def squared_exponential(a, b):
    return np.exp(-10 * cdist(a, b, "sqeuclidean"))


def laplacian(weights):
    links = np.diag(weights, 1) + np.diag(weights, -1)
    return np.diag(links.sum(1)) - links


@each_scale
@pytest.mark.parametrize("kind", FACTORS)
def test_a_factor_at_any_scale(kind, scales):
    factor, b = FACTORS[kind](scales[:, None] * A * scales).persist(max_tile=48), scales * (A @ X)
    x, refined, logdet, variances, inverse, lower, order, error = oc.compute(
        factor.solve(b),
        factor.solve(b, refine=4),
        factor.logdet(),
        factor.inverse_diagonal(),
        oc.cho_inverse(factor),
        factor.lower.todense(),
        factor.permutation,
        factor.error(),
    )
    assert_close(x * scales, X)
    np.testing.assert_allclose(refined * scales, X, rtol=1e-10)
    assert logdet - 2 * np.log(scales).sum() == pytest.approx(np.linalg.slogdet(A)[1], abs=1e-6)
    assert_close(variances * scales**2, np.linalg.inv(A).diagonal())
    assert_close(scales[:, None] * inverse * scales, np.linalg.inv(A))
    assert_close(lower / scales[order, None], np.linalg.cholesky(A[np.ix_(order, order)]))
    assert error < 1e-9


@each_scale
@pytest.mark.parametrize(
    ("copies", "size", "max_tile"), [(1, 96, None), (1, 96, 32), (2000, 4, None)]
)
def test_cholesky_and_its_solves_at_any_scale(scales, copies, size, max_tile):
    a, x, scales = A[:size, :size], X[:size], scales[:: SIZE // size]
    lower = oc.cholesky(np.tile(scales[:, None] * a * scales, (copies, 1, 1)))
    lower, expected = lower.compute(max_tile=max_tile)[-1], np.linalg.cholesky(a)
    assert_close(lower / scales[:, None], expected)
    solved, inverse, logdet, halfway = oc.compute(
        oc.cho_solve(lower, scales * (a @ x)),
        oc.cho_inverse(lower),
        oc.logdet(lower),
        oc.solve_triangular(lower * scales, scales * (expected @ x)),
        max_tile=max_tile,
    )
    assert_close(np.array([solved, halfway]) * scales, [x, x])
    assert_close(scales[:, None] * inverse * scales, np.linalg.inv(a))
    assert logdet - 2 * np.log(scales).sum() == pytest.approx(np.linalg.slogdet(a)[1])


@each_scale
@pytest.mark.parametrize("sides", ["rows", "columns", "both"])
@pytest.mark.parametrize("width", [1, SIZE])
def test_numpys_solve_and_slogdet_at_any_scale(scales, sides, width):
    a = np.triu(np.tril(np.random.default_rng(3).standard_normal(A.shape), width), -width)
    a += np.diag(3 * np.sign(a.diagonal()))
    rows, columns = {
        "rows": (scales**2, scales**0),
        "columns": (scales**0, scales**2),
        "both": (scales, scales[::-1]),
    }[sides]
    scaled = oc.asarray(rows[:, None] * a * columns)
    x, (sign, logarithm) = oc.compute(
        np.linalg.solve(scaled, rows * (a @ X)), np.linalg.slogdet(scaled)
    )
    assert_close(x * columns, X)
    assert (sign, logarithm - 2 * np.log(scales).sum()) == pytest.approx(np.linalg.slogdet(a))


def test_numpys_solve_refuses_what_is_singular_to_working_precision():
    a, b = oc.asarray(np.arange(1, 10).reshape(3, 3) / 10), np.ones(3)
    with pytest.raises(np.linalg.LinAlgError, match=r"singular.* np\.linalg\.lstsq"):
        np.linalg.solve(a, b).compute()
    assert_close((a @ np.linalg.lstsq(a, b)[0]).compute(), b)
    with pytest.raises(np.linalg.LinAlgError, match="singular to working precision"):
        oc.compute(np.linalg.slogdet(a))
    assert np.isfinite(np.linalg.slogdet(oc.add_diagonal(a, 1e-6))[1].compute())
    assert oc.compute(*np.linalg.slogdet(oc.asarray(np.ones((2, 2))))) == (0, -np.inf)


@pytest.mark.parametrize("uneven", ["nuggets", "amplitudes"])
def test_a_low_rank_factor_is_as_accurate_in_small_rows_as_in_large(uneven):
    rng = np.random.default_rng(0)
    kernel, b = oc.pairwise(squared_exponential, rng.random((600, 2))), rng.standard_normal(600)
    if uneven == "nuggets":
        a = oc.add_diagonal(kernel, np.append(1e8, np.full(599, 0.01)))
    else:
        amplitudes = 10 ** rng.uniform(0, 4, 600)
        a = amplitudes[:, None] * oc.add_diagonal(kernel, 0.01) * amplitudes
    factor = oc.cho_factor(a, tolerance=1e-8)
    logdet, x, dense = oc.compute(factor.logdet(), factor.solve(b), a, max_tile=150)
    assert logdet == pytest.approx(np.linalg.slogdet(dense)[1], abs=1e-4)
    assert np.linalg.norm(x - np.linalg.solve(dense, b)) < 1e-5 * np.linalg.norm(x)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("max_tile", [None, 16])
@pytest.mark.parametrize("kind", [*FACTORS, "cholesky"])
def test_a_singular_laplacian_is_an_error(kind, max_tile, dtype):
    def logdet(a):
        if kind == "low rank":
            return oc.cho_factor(a, tolerance=2e-5).logdet().compute(max_tile=max_tile)
        return oc.logdet(FACTORS.get(kind, oc.cholesky)(a)).compute(max_tile=max_tile)

    for seed in range(4):
        a = laplacian(np.random.default_rng(seed).uniform(0.1, 1, 40)).astype(dtype)
        with pytest.raises(np.linalg.LinAlgError, match=r"singular to working|on the tolerance"):
            logdet(a)
    for repaired in a[1:, 1:], a + np.eye(41, dtype=dtype) / 64:
        assert logdet(repaired) == pytest.approx(np.linalg.slogdet(repaired)[1], rel=1e-3)


@pytest.mark.parametrize(("max_tile", "copies"), [(None, 1), (16, 1), (None, 2000)])
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
def test_a_singular_matrix_is_found_though_no_pivot_is_tiny(max_tile, copies, dtype):
    for seed in range(40 if copies == 1 else 5):
        real, imaginary = np.random.default_rng(seed).standard_normal((2, 29, 30))
        z = real + 1j * imaginary if dtype == "complex128" else real
        a = np.tile((z.conj().T @ z).astype(dtype), (copies, 1, 1))
        with pytest.raises(np.linalg.LinAlgError, match="not positive definite"):
            oc.cholesky(a).compute(max_tile=max_tile)


def test_a_dense_laplacian_is_found_whatever_its_weights():
    with pytest.raises(np.linalg.LinAlgError, match="not positive definite"):
        oc.cho_factor(sp.csr_array(laplacian(np.logspace(6, -6, 40) / 3)).toarray()).logdet().item()


def test_a_small_pivot_of_a_large_single_precision_matrix_is_accepted():
    a = np.eye(3000, dtype="float32")
    a[-1, -2] = a[-2, -1] = 0.9995
    assert oc.logdet(oc.cholesky(a)).item() == pytest.approx(np.log(1 - 0.9995**2), rel=1e-3)


def test_a_sparse_laplacian_is_found_whatever_its_weights():
    a = sp.block_diag([A[:3, :3], laplacian(np.logspace(6, -6, 40) / 3)])
    with pytest.raises(np.linalg.LinAlgError, match=r"row 3 .* sum to zero"):
        oc.plan(oc.cho_factor(a))


@pytest.mark.parametrize("copies", [1, 2000])
def test_a_tiny_pivot_is_accepted_on_request(copies):
    a = np.tile([[1, 1], [1, 1 + 2.0**-50]], (copies, 1, 1))
    with pytest.raises(np.linalg.LinAlgError, match=r"pivot 2 .* 8.9e-16 .* allow_singular=True"):
        oc.cholesky(a).compute()
    assert oc.cholesky(a, allow_singular=True).compute()[-1, 1, 1] == 2.0**-25
    for factor in FACTORS.values():
        with pytest.raises(np.linalg.LinAlgError, match="allow_singular=True"):
            factor(a[0]).logdet().compute()
        assert factor(a[0], allow_singular=True).sample([0, 1]).compute()[1] == 2.0**-25


def test_a_pivot_is_measured_against_the_matrix_and_not_against_a_partial(monkeypatch):
    seconds = cost.seconds  # Only slow updates are cut into partials.
    monkeypatch.setattr(cost, "seconds", lambda *sizes, **more: 1e5 * seconds(*sizes, **more))
    a = np.eye(256)
    a[0, -1] = a[-1, 0] = 1
    a[-1, -1] += 2.0**-50
    assert "cholesky_partial" in str(oc.plan(oc.cholesky(a), max_tile=32, threads=8))
    with pytest.raises(np.linalg.LinAlgError, match=r"pivot 256 .* singular"):
        oc.cholesky(a).compute(max_tile=32, threads=8)


@pytest.mark.parametrize("max_tile", [None, 48])
@pytest.mark.parametrize("kind", [*FACTORS, "cholesky"])
def test_an_indefinite_matrix_is_told_from_a_singular_one(kind, max_tile):
    a = A - 0.5 * np.eye(SIZE)
    with pytest.raises(np.linalg.LinAlgError, match=r"indefinite .*\.minres\(a, b\)") as caught:
        oc.logdet(FACTORS.get(kind, oc.cholesky)(a)).compute(max_tile=max_tile)
    assert "its diagonal" not in str(caught.value)


def test_minres_and_cg_take_a_tensor():
    for solver, a in (minres, A - 0.5 * np.eye(SIZE)), (cg, A):
        x, failure = solver(oc.asarray(a), X)
        assert not failure
        assert np.linalg.norm(a @ x - X) < 1e-2


def test_refining_is_judged_in_small_rows_too():
    scales = np.logspace(0, 12, SIZE)
    factor = oc.cho_factor(scales[:, None] * A * scales, tolerance=0.005).persist(max_tile=24)
    b = scales * (A @ X)
    with pytest.raises(oc.ConvergenceError, match="`refine` more steps") as caught:
        factor.solve(b, refine=1).compute()
    assert 1e-8 < caught.value.reached < 1
    assert_close(factor.solve(b, refine=8).compute() * scales, X)


def test_too_many_points_for_a_low_rank_factor_are_refused_at_once():
    kernel = oc.pairwise(squared_exponential, np.zeros((3 * 10**6, 1)))
    started = time.process_time()
    with pytest.raises(oc.BudgetError, match=r"most 2,621,440, whatever the memory.* subset"):
        oc.plan(oc.cho_factor(oc.add_diagonal(kernel, 0.1), tolerance=1e-8))
    assert time.process_time() - started < 1


@pytest.mark.parametrize("kind", ["sparse", "low rank"])
def test_what_stands_in_for_the_gradient_of_a_factor(kind):
    diagonal, b = oc.asarray(np.ones(SIZE)), oc.asarray(X)
    a = oc.add_diagonal(sp.csr_array(A) if kind == "sparse" else A, diagonal)
    f = oc.cho_factor(a, tolerance=None if kind == "sparse" else 1e-10)
    with pytest.raises(oc.OutcoreError, match=r"inverse_diagonal.*solve\(da @ x\).*todense"):
        oc.grad(f.logdet(), [diagonal])
    dense, x = oc.cho_factor(a.todense()), f.solve(b)
    found = f.inverse_diagonal(), -f.solve(oc.eye(SIZE) @ x).sum(), *oc.grad(x[0], [b])
    expected = (
        *oc.grad(dense.logdet(), [diagonal]),
        oc.grad(dense.solve(b).sum(), [diagonal])[0].sum(),
        *oc.grad(dense.solve(b)[0], [b]),
    )
    for pair in zip(oc.compute(*found), oc.compute(*expected), strict=True):
        assert_close(*pair)
