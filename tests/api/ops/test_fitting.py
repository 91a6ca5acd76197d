"""Gradients through `pairwise`, and the cost of a Gaussian process's likelihood."""

import numpy as np
import pytest
import scipy.special
from scipy.spatial.distance import cdist

import outcore as oc
from helpers import positive_definite, random
from outcore.base.traversal import ancestors
from outcore.graph.custom import pairwise_gradient
from outcore.graph.linalg.solve import Solve
from strict_runs import shuffle_tasks

pytestmark = pytest.mark.filterwarnings("error::outcore.OutcoreWarning")
RNG = np.random.default_rng(0)
X, Y = RNG.random((23, 2)), RNG.random((17, 2))


def matern_of(scaled):
    return (1 + scaled) * np.exp(-scaled)


def squares(a, b, lengths):
    return ((a[:, None] - b) / lengths) ** 2


KERNELS = {
    "sqrt": lambda a, b, s, v: s * matern_of(np.sqrt(squares(a, b, v).sum(-1))),
    "power": lambda a, b, s, v: s * matern_of(np.sum(squares(a, b, v), axis=2) ** 0.5),
    "norm": lambda a, b, s, v: matern_of(np.linalg.norm((a[:, None] - b) / v, axis=-1)) * s,
    "hypot": lambda a, b, s, v: matern_of(
        np.hypot((a[:, :1] - b[:, 0]) / v[0], (a[:, 1:] - b[:, 1]) * s)
    ),
    "powered": lambda a, b, s, v: np.exp(-(squares(a, b, v).mean(-1) ** s)),
    "product": lambda a, b, s, v: (s + (a * v) @ b.T) ** 3,
    "unused": lambda a, b, s, v: np.cos(a[:, :1] - b[:, 1]) * s,
    "complex": lambda a, b, s, v: np.exp(1j * s * ((a[:, None] - b) * v).sum(-1)),
}


def differentiate_numerically(function, arguments, at, step=1e-6):
    found = np.empty(np.shape(arguments[at]))
    for position in np.ndindex(found.shape):
        ends = []
        for sign in (1, -1):
            moved = np.array(arguments[at])
            moved[position] += sign * step
            ends.append(function(*arguments[:at], moved, *arguments[at + 1 :]))
        found[position] = (ends[0] - ends[1]) / (2 * step)
    return found


def check_gradients(kernel, points, params, wanted=None, **keywords):
    """With one set of points, it is both sides, and the diagonal has distances of zero."""
    arguments, count = [*points, *params], len(points)
    weights = random(np.random.default_rng(1), (len(points[0]), len(points[-1])))
    tensors, wanted = list(map(oc.asarray, arguments)), wanted or range(len(arguments))
    matrix = oc.pairwise(kernel, *tensors[:count], params=tensors[count:], **keywords)
    lazy = oc.grad((matrix * weights).real.sum(), [tensors[at] for at in wanted])
    with shuffle_tasks(0):
        found = oc.compute(*lazy, max_tile=7)

    def total(*values):
        return (kernel(values[0], values[count - 1], *values[count:]) * weights).real.sum()

    for at, gradient in zip(wanted, found, strict=True):
        expected = differentiate_numerically(total, arguments, at)
        np.testing.assert_allclose(gradient, expected, rtol=1e-6, atol=1e-6, strict=True)


@pytest.fixture
def _small_squares(monkeypatch):
    monkeypatch.setattr(pairwise_gradient, "_LEAST_EDGE", 12)


@pytest.mark.usefixtures("_small_squares")
@pytest.mark.parametrize("name", KERNELS)
def test_parameters_and_points_are_traced(name):
    for points in [X], [X, Y]:
        check_gradients(KERNELS[name], points, [1.3, np.array([0.4, 0.7])])


def test_only_a_root_loses_its_slope_at_zero():
    def kernel(a, b, power):
        return (a @ b.T) ** power + np.cbrt(squares(a, b, 1).sum(-1)) ** 3

    check_gradients(kernel, [np.round(2 * X) - 1], [1.0], wanted=[0])


def test_a_function_that_treats_tensors_differently_is_refused():
    def kernel(a, b, scale):
        distances = shifted = cdist(a, b) / scale
        shifted += 1
        return shifted * distances

    scale = oc.asarray(2.0)
    with pytest.raises(oc.OutcoreError, match="changes an array in place"):
        oc.grad(oc.pairwise(kernel, X, params=[scale]).sum(), [scale])[0].compute()


def test_duplicate_points_give_no_nan():
    check_gradients(KERNELS["sqrt"], [np.vstack([Y, Y[:2]])], [1.3, np.array([0.4, 0.7])])


def test_what_is_not_wanted_may_go_to_any_library():
    def kernel(a, b, length, order):
        return scipy.special.jv(float(order), cdist(a, b)) * np.exp(-cdist(a, b) / length)

    check_gradients(kernel, [X], [0.3, 1.5], wanted=[1])


@pytest.mark.parametrize(
    "kernel",
    [
        lambda a, b, s: s * np.exp(-cdist(a / s, b / s)),
        lambda a, b, s: s * cdist(a, b) * float(s),
        lambda a, b, s: cdist(a, b) * (s if s > 0 else -s),
        lambda a, b, s: scipy.special.jv(1, s * cdist(a, b)),
    ],
)
def test_a_function_that_cannot_be_traced_is_refused_at_once(kernel):
    scale = oc.asarray(2.0)
    with pytest.raises(oc.OutcoreError, match=r"cannot be traced .* params\[0\].* derivative="):
        oc.grad(oc.pairwise(kernel, X, params=[scale]).sum(), [scale])


def bessel(a, b, scale):
    return scipy.special.j0(scale * cdist(a, b))


def differentiate_bessel(a, b, scale):
    distances = cdist(a, b)
    slope = -scipy.special.j1(scale * distances)
    along = (slope * scale / np.maximum(distances, 1e-300))[..., None] * (a[:, None] - b)
    return along, -along, slope * distances


@pytest.mark.usefixtures("_small_squares")
def test_a_derivative_from_the_user():
    for points in [X], [X, Y]:
        check_gradients(bessel, points, [3.0], derivative=differentiate_bessel)


@pytest.mark.parametrize(
    ("derivative", "message"),
    [
        (lambda a, b, s: cdist(a, b), "must return a tuple of 3"),
        (lambda a, b, s: (None, None, None), r"returned None for params\[0\]"),
        (lambda a, b, s: (None, None, cdist(a, b)[:1]), r"shape \(1, 3\) for params\[0\]"),
    ],
)
def test_a_derivative_of_the_wrong_form(derivative, message):
    scale = oc.asarray(2.0)
    with pytest.raises(oc.OutcoreError, match=message):
        oc.grad(oc.pairwise(bessel, X, params=[scale], derivative=derivative).sum(), [scale])


def test_params_must_be_a_tuple_of_small_tensors():
    with pytest.raises(oc.OutcoreError, match="params is a ndarray; give a tuple"):
        oc.pairwise(bessel, X, params=np.ones(1))
    with pytest.raises(oc.OutcoreError, match="the limit is 1,048,576"):
        oc.pairwise(bessel, X, params=[oc.eye(2000)])


def test_a_saved_gradient_follows_its_parameters_and_derivative(tmp_path):
    def save(value, derivative=differentiate_bessel):
        scale = oc.asarray(value)
        matrix = oc.pairwise(bessel, X, params=[scale], derivative=derivative)
        return oc.save(oc.grad(matrix.sum(), [scale])[0], tmp_path / "g.zarr").compute()

    assert save(2.0) == save(2.0)
    for change in (3.0,), (2.0, lambda a, b, s: (None, None, cdist(a, b))):
        with pytest.raises(oc.OutcoreError, match="changed"):
            save(*change)


FACTORS = {
    "cholesky": oc.cholesky,
    "cho_factor": oc.cho_factor,
    "persisted": lambda a: oc.cho_factor(a).persist(),
}


def likelihood(factor, y):
    return -0.5 * ((y.conj() * oc.cho_solve(factor, y)).real.sum() + oc.logdet(factor))


@pytest.mark.parametrize("kind", FACTORS)
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("columns", [(), (3,), (17,)])
def test_the_gradient_of_a_likelihood_does_not_go_back_through_the_factor(kind, dtype, columns):
    rng = np.random.default_rng(0)
    a, y, other = positive_definite(rng, 30, dtype), *random(rng, (2, 30, *columns), dtype)
    matrix = oc.asarray(a)
    factor = FACTORS[kind](matrix)
    total = likelihood(factor, y) + (oc.cho_solve(factor, y) * other.conj()).real.sum()
    (gradient,) = oc.grad(total, [matrix])
    solves = [each for each in ancestors([gradient._node]) if isinstance(each, Solve)]
    assert all(each.shape[1] == (*columns, 1)[0] for each in solves if not each.lower_triangle)
    x, u = (np.linalg.solve(a, each).reshape(30, -1) for each in (y, other))
    expected = (x @ x.conj().T - np.linalg.inv(a) - u @ x.conj().T - x @ u.conj().T) / 2
    np.testing.assert_allclose(gradient.compute(max_tile=16), expected, atol=1e-12)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("columns", [(), (17,)])
def test_the_gradient_of_a_likelihood_can_be_differentiated_again(dtype, columns):
    rng = np.random.default_rng(0)
    a, y = positive_definite(rng, 8, dtype), random(rng, (8, *columns), dtype)
    direction, weights = (positive_definite(rng, 8, dtype) for _ in "ab")

    def slope(matrix):
        (gradient,) = oc.grad(likelihood(oc.cholesky(matrix), y), [matrix])
        return (gradient * weights.conj()).real.sum()

    matrix, step = oc.asarray(a), 1e-6
    (second,) = oc.grad(slope(matrix), [matrix])
    above, below = (float(slope(oc.asarray(a + s * direction))) for s in (step, -step))
    found = np.vdot(second.compute(), direction).real
    assert found == pytest.approx((above - below) / (2 * step), rel=1e-6)


def test_solves_that_are_not_one_cho_solve_are_not_paired():
    rng = np.random.default_rng(0)
    a, (y, z) = positive_definite(rng, 8), random(rng, (2, 8))

    def total(matrix, solve):
        factor = np.linalg.cholesky(matrix)
        half = solve(factor, y, False)
        return solve(factor, 2 * half + z, True) @ z + half @ y

    matrix = oc.asarray(a)
    lazy = total(matrix, lambda t, b, adjoint: oc.solve_triangular(t, b, adjoint=adjoint))

    def reference(m):
        return total((m + m.T) / 2, lambda t, b, adjoint: np.linalg.solve(t.T if adjoint else t, b))

    expected = differentiate_numerically(reference, [a], 0)
    np.testing.assert_allclose(oc.grad(lazy, [matrix])[0].compute(), expected, atol=1e-7)


@pytest.mark.parametrize("is_stored", [False, True])
def test_the_logdet_of_a_changed_factor_is_not_taken_for_the_factors(is_stored):
    a = positive_definite(np.random.default_rng(0), 8)
    matrix = oc.asarray(a)
    factor = oc.cholesky(matrix).persist() if is_stored else oc.cholesky(matrix)
    total = oc.logdet(oc.add_diagonal(factor, 1.0)) + oc.logdet(factor)

    def reference(m):
        pivots = np.linalg.cholesky((m + m.T) / 2).diagonal()
        return 2 * np.log((pivots + 1) * pivots).sum()

    expected = differentiate_numerically(reference, [a], 0)
    np.testing.assert_allclose(oc.grad(total, [matrix])[0].compute(), expected, atol=1e-7)


def fit(points, y, kind, scale, lengths, nugget):
    kernel = oc.pairwise(KERNELS["sqrt"], points, params=(scale, lengths))
    value = likelihood(FACTORS[kind](oc.add_diagonal(kernel, nugget)), y)
    return value, *oc.grad(value, [scale, lengths, nugget])


@pytest.mark.parametrize("kind", ["cholesky", "cho_factor"])
def test_a_likelihood_and_its_gradient_cost_three_and_a_half_factorizations(kind):
    size, params = 30_000, map(oc.asarray, (1.0, np.ones(2), 0.1))
    results = fit(RNG.random((size, 2)), np.ones(size), kind, *params)
    assert 3 < oc.plan(*results, workers=2, memory="512MiB").flops / (size**3 / 3) <= 3.5


@pytest.mark.parametrize("on_workers", [False, True])
def test_a_compiled_likelihood(on_workers, request):
    y, client = X[:, 0] - 0.5, on_workers and request.getfixturevalue("client")
    compiled = oc.compile(
        lambda *p: fit(X, y, "cho_factor", *p), 1.0, np.ones(2), 1.0, client=client
    )

    def reference(scale, lengths, nugget):
        a = KERNELS["sqrt"](X, X, scale, lengths) + nugget * np.eye(len(X))
        return -0.5 * (y @ np.linalg.solve(a, y) + np.linalg.slogdet(a)[1])

    for params in [1.3, np.array([0.4, 0.7]), 0.1], [0.5, np.array([0.2, 0.1]), 0.3]:
        value, *slopes = compiled(*params)
        assert value == pytest.approx(reference(*params), rel=1e-12)
        for at, slope in enumerate(slopes):
            expected = differentiate_numerically(reference, params, at)
            np.testing.assert_allclose(slope, expected, rtol=1e-6)
