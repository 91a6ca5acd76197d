"""Sparse times a dense expression costs the stored entries, and so does its gradient."""

import numpy as np
import pytest
import scipy.sparse as sp
from declared_reads import check_declarations
from scipy.special import expit

import outcore as oc
from cases import kernel
from helpers import dense, random
from outcore.graph.core import cost
from strict_runs import send_stages

HUGE = 300_000


def scatter(rng, shape, count):
    places = [rng.integers(0, size, count) for size in shape]
    return sp.csr_array((1 + rng.random(count), places), shape)


def scaled_kernel(a, b, scale):
    return np.exp(-scale * ((a[:, None] - b) ** 2).sum(-1))


def pairs(x, y):
    return oc.pairwise(kernel, x, y) if isinstance(x, oc.Tensor) else kernel(x, y)


def filled(s):
    return s.todense() if isinstance(s, oc.Tensor) else s


EXPRESSIONS = {
    "product": lambda s, u, v, d: s * (u @ v.T),
    "transposes": lambda s, u, v, d: (s.T * ((u @ v.T).T + v @ u.T + u[:, 0])).T,
    "quotient": lambda s, u, v, d: s / np.exp(u @ v.T - u[:, :1] + v[:, 1]),
    "pairwise": lambda s, u, v, d: pairs(u, v) * s * pairs(v, 2 * u).T,
    "stored": lambda s, u, v, d: np.sin(d) * s + s * (d > u @ v.T),
    "residuals": lambda s, u, v, d: (s > 1.5) * (u @ v.T - s) ** 2,
    "other_entries": lambda s, u, v, d: s * (d + s[::-1]),
    "where": lambda s, u, v, d: np.where(s > 1.2, u @ v.T - s, 0),
    "where_dense": lambda s, u, v, d: np.where(d > 0, s, 0) ** 2,
    "constant": lambda s, u, v, d: s * np.broadcast_to(v[:, 0], d.shape) * np.ones_like(d),
    "halves": lambda s, u, v, d: s * (d.astype("float16") + 1) + s * (d.astype("float16") + d),
    "integers": lambda s, u, v, d: s * ((9 * u).astype(int) @ (9 * v).astype(int).T),
    "sparse_side": lambda s, u, v, d: s * (s @ d[:37] + (s.T @ (u @ u.T)).T + d @ s[:37]),
    "sparse_sides": lambda s, u, v, d: s * np.exp(filled(s @ s[:37].T)),
    "complex": lambda s, u, v, d: s * ((u + 1j) @ (v - 2j).conj().T),
    "own_maximum": lambda s, u, v, d: s * ((p := u @ v.T) >= p.max(1, keepdims=True)),
    "sparse_vectors": lambda s, u, v, d: s * (d + s[5:6] - s[:, 2:3]) + (s.T * (d + s[7:8]).T).T,
    "signed_zeros": lambda s, u, v, d: np.signbit(z := -filled(s)).sum(0) + np.arctan2(0, z).sum(0),
    "filled_in": lambda s, u, v, d: (filled(s) ** 2 - filled(s[::-1])).max(1),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
@pytest.mark.parametrize(("count", "max_tile"), [(150, None), (1500, 16)])
def test_values_are_numpys(name, count, max_tile, rng):
    s = scatter(rng, (41, 37), count)
    others = [random(rng, shape) for shape in ((41, 5), (37, 5), s.shape)]
    result = EXPRESSIONS[name](*map(oc.asarray, (s, *others))).compute(max_tile=max_tile, threads=2)
    expected = EXPRESSIONS[name](s.toarray(), *others)
    assert result.dtype == expected.dtype
    np.testing.assert_allclose(dense(result), expected, rtol=1e-10)


@pytest.mark.parametrize("max_tile", [None, 5])
def test_a_nan_reaches_only_the_stored_entries(max_tile, rng):
    s, u, v = scatter(rng, (30, 30), 60), random(rng, (30, 7)), random(rng, (30, 7))
    u[3, 2], v[8, 6] = np.nan, np.inf
    t = oc.asarray(s)
    result = (oc.where(t > 1.5, t, 0) * oc.matmul(u, v.T)).compute(max_tile=max_tile)
    with np.errstate(invalid="ignore"):
        expected = np.where(s.toarray() > 1.5, s.toarray() * (u @ v.T), 0)
    np.testing.assert_allclose(dense(result), expected)


@pytest.mark.parametrize("top", [lambda p: p.max(1, keepdims=True), lambda p: oc.topk(p, 1)[0]])
def test_a_product_never_exceeds_its_own_maximum(top, rng):
    u, v = random(rng, (300, 40)), random(rng, (300, 40))
    s = sp.csr_array((np.ones(300), (np.arange(300), (u @ v.T).argmax(1))), (300, 300))
    p = oc.matmul(u, v.T)
    np.testing.assert_array_equal(dense((oc.asarray(s) * np.sqrt(top(p) - p)).compute()), 0)


def test_a_huge_matrix_costs_its_entries(rng, tmp_path):
    s, x = scatter(rng, (HUGE, HUGE), 3000), random(rng, (HUGE, 2))
    (i, j), t = s.tocoo().coords, oc.save(x, tmp_path / "x.npy")
    total = (oc.asarray(s) * (np.tanh(t @ t.T) + oc.pairwise(kernel, t))).sum()
    values = np.tanh((x[i] * x[j]).sum(1)) + np.exp(-((x[i] - x[j]) ** 2).sum(1))
    assert oc.plan(total, memory="512MiB").bytes_written < 2**23
    assert total.compute(memory="32MiB") == pytest.approx(s.data @ values)


def test_a_huge_product_with_a_sparse_side_costs_the_entries(rng):
    s, x, w = (
        scatter(rng, (HUGE, HUGE), 3000),
        scatter(rng, (HUGE, 5), HUGE),
        random(rng, (HUGE, 5)),
    )
    (i, j), t = s.tocoo().coords, oc.asarray(x)
    w[:, 0] = np.nan  # Only the rows of x that have this column meet it.
    sampled = oc.asarray(s) * (t @ w.T + oc.matmul(t, t.T, sparse=False))
    assert oc.plan(sampled).flops < 1e6
    terms = np.where(x[i].toarray() != 0, x[i].toarray() * (w[j] + x[j].toarray()), 0)
    np.testing.assert_allclose(sampled.to_scipy().data, s.data * terms.sum(1))


def test_a_file_is_read_only_around_the_entries(rng, tmp_path):
    s, x = scatter(rng, (3000, 3000), 40), random(rng, (3000, 3000), "float32")
    np.save(tmp_path / "x.npy", x)
    product = oc.asarray(s) * oc.open(tmp_path / "x.npy")
    assert oc.plan(product).bytes_read < x.nbytes / 50
    np.testing.assert_array_equal(product.to_scipy().data, s.data * x[s.tocoo().coords])


LOSSES = {
    "masked": lambda r, p: (((r != 0) * p - r) ** 2).sum(),
    "weighted": lambda r, p: ((r != 0) * (p - r) ** 2).sum(),
    "where": lambda r, p: (oc.where(r != 0, p - r, 0) ** 2).sum(),
    "norm": lambda r, p: np.linalg.norm(r.T - p.T * (r > 0).T) ** 2,
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_fit_and_its_gradient_cost_the_entries(name, rng):
    r = scatter(rng, (HUGE, HUGE // 2), 2000)
    a, b = random(rng, (HUGE, 2)), random(rng, (HUGE // 2, 2))
    (i, j), u, v = r.tocoo().coords, oc.asarray(a), oc.asarray(b)
    a[i[0]], b[j[0]] = (r.data[0], 0), (1, 0)  # This residual is exactly zero, and is dropped.
    loss = LOSSES[name](oc.asarray(r), u @ v.T)
    tensors = loss, *oc.grad(loss, [u, v])
    assert oc.plan(*tensors).flops < 1e8
    errors = sp.csr_array(((a[i] * b[j]).sum(1) - r.data, (i, j)), r.shape)
    expected = (errors.data**2).sum(), 2 * errors @ b, 2 * errors.T @ a
    for result, right in zip(oc.compute(*tensors), expected, strict=True):
        np.testing.assert_allclose(result, right, atol=1e-10)


def test_the_gradient_of_pairwise_costs_the_entries(rng):
    s, points = scatter(rng, (40_000, 40_000), 500), random(rng, (40_000, 2))
    (i, j), x, scale = s.tocoo().coords, oc.asarray(points), oc.asarray(0.3)
    total = (oc.asarray(s) * oc.pairwise(scaled_kernel, x, params=[scale])).sum()
    for_points, for_scale = oc.compute(*oc.grad(total, [x, scale]))
    steps, expected = points[i] - points[j], np.zeros_like(points)
    terms = s.data * np.exp(-0.3 * (steps**2).sum(1))
    np.add.at(expected, i, -0.6 * terms[:, None] * steps)
    np.add.at(expected, j, 0.6 * terms[:, None] * steps)
    np.testing.assert_allclose(for_points, expected, atol=1e-12)
    assert for_scale == pytest.approx(-terms @ (steps**2).sum(1))


@pytest.mark.parametrize("wants_matrix", [False, True])
@pytest.mark.parametrize("is_product", [False, True])
def test_two_derivatives_agree_with_those_of_the_dense_matrix(wants_matrix, is_product, rng):
    s, a, b = scatter(rng, (20, 20), 150), random(rng, (20, 3)), random(rng, (20, 3))

    def differentiate(s):
        u, v, bias = oc.asarray(a), oc.asarray(b), oc.asarray(b[:, 0])
        weights = s @ s if is_product else s  # This product turns out to be dense.
        loss = ((weights * expit(u @ v.T + bias) - weights) ** 2).sum()
        xs = [u, v, bias, s][: 3 + wants_matrix]
        first = oc.grad(loss, xs)
        return oc.compute(*first, *oc.grad(sum((x**2).sum() for x in first), xs))

    results = differentiate(oc.asarray(s)), differentiate(oc.asarray(s.toarray()))
    for result, right in zip(*results, strict=True):
        np.testing.assert_allclose(result, right, atol=1e-9)


def test_absent_entries_add_no_nan_to_a_gradient():
    s, x = sp.csr_array([[4.0, 0], [0, 1]]), oc.asarray([[1.0, -1], [0, 4]])
    (gradient,) = oc.grad(np.sqrt(oc.asarray(s) * np.sqrt(x)).sum(), [x])
    np.testing.assert_allclose(gradient.compute(), [[0.5, 0], [0, 2**0.5 / 16]])


def test_a_compiled_fit_takes_new_factors(rng):
    r, v = scatter(rng, (50, 40), 100), random(rng, (40, 3))

    def slope(u):
        return oc.grad(LOSSES["masked"](oc.asarray(r), u @ v.T), [u])[0]

    compiled = oc.compile(slope, np.zeros((50, 3)))
    for u in random(rng, (2, 50, 3)):
        np.testing.assert_allclose(compiled(u), 2 * ((r.toarray() != 0) * (u @ v.T) - r) @ v)


@pytest.mark.parametrize("name", LOSSES)
def test_a_stored_fit_takes_one_pass(name, rng, tmp_path, monkeypatch):
    monkeypatch.setattr(cost, "READ_BYTES_PER_SECOND", 1e8)  # So a small input is worth a pass.
    r, a, b = scatter(rng, (4000, 3000), 200_000), random(rng, (4000, 4)), random(rng, (4, 3000))
    (i, j), w, h, bias = r.tocoo().coords, oc.asarray(a), oc.asarray(b), oc.asarray(np.zeros(3000))
    a[i[0]], b[:, j[0]] = (r.data[0], 0, 0, 0), (1, 0, 0, 0)  # This residual is dropped.
    loss = LOSSES[name](oc.save(r, tmp_path / "r", memory="8MiB"), w @ h + bias)
    tensors = loss, *oc.grad(loss, [w, h, bias])
    passes = 2 if name == "norm" else 1  # The slope of a norm waits for its value.
    assert oc.plan(*tensors).bytes_read < (passes + 0.9) * 12 * r.nnz
    errors = sp.csr_array(((a[i] * b.T[j]).sum(1) - r.data, (i, j)), r.shape)
    expected = (errors.data**2).sum(), 2 * errors @ b.T, 2 * a.T @ errors, 2 * errors.sum(0)
    with send_stages(), check_declarations():
        results = oc.compute(*tensors, threads=2)
    for result, right in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, right, atol=1e-10)
