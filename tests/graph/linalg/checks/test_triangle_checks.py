"""A triangle that an op does not use is an error, unless the caller says that it does not count."""

import numpy as np
import pytest
import scipy.linalg as la
import scipy.sparse as sp
from scipy.sparse.linalg import gmres
from scipy.spatial.distance import cdist

import outcore as oc
from helpers import positive_definite

pytestmark = pytest.mark.filterwarnings("error::outcore.OutcoreWarning")
A = np.array([[4.0, 2], [2, 3]])
FACTORS = {
    "dense": oc.cho_factor,
    "sparse": lambda a, **options: oc.cho_factor(
        a if isinstance(a, oc.Tensor) else sp.csr_array(a), **options
    ),
    "low rank": lambda a, **options: oc.cho_factor(a, tolerance=1e-10, **options),
}


def chain(size):
    return sp.diags_array([-1.0, 4, -1], offsets=[-1, 0, 1], shape=(size, size)).toarray()


def changed(a, *places):
    a = a.copy()
    for place in places:
        a[place] += 1
    return a


def refused(tensor, message, **options):
    with pytest.raises(oc.OutcoreError, match=message):
        tensor.compute(threads=2, **options)


def is_scanned(tensor, **options):
    return any(stage.name == "check_triangles" for stage in oc.plan(tensor, **options).stages)


def matern(a, b):
    return np.exp(-cdist(a, b))


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(
    "a", [A, chain(600), positive_definite(np.random.default_rng(0), 9, "c16")]
)
def test_a_matrix_or_an_upper_factor_is_no_lower_factor(a, convert):
    b, upper, expected = a.sum(1), la.cholesky(a), np.linalg.slogdet(a)[1]
    refused(oc.logdet(convert(a)), r"both triangles .* oc\.cho_factor\(a\)")
    for wrong in a, upper:
        refused(oc.cho_solve(convert(wrong), b), r"oc\.cho_factor\(a\).*\(factor, False\)")
        refused(oc.cho_inverse(convert(wrong)), "cho_inverse: expected a lower")
        refused(oc.solve_triangular(convert(wrong), b), "lower=False .* lower=True")
    packed = upper.conj().T + np.triu(a, 1)
    for factor in oc.cho_factor(convert(a)), (convert(upper), False), (convert(packed), True):
        x, inverse, logdet = oc.compute(
            oc.cho_solve(factor, b), oc.cho_inverse(factor), oc.logdet(factor)
        )
        np.testing.assert_allclose([x, inverse @ b], 1)
        assert logdet == pytest.approx(expected)
    for factor in upper, -upper.conj().T, upper.conj().T + np.triu(np.where(a, np.nan, 0), 1):
        assert float(oc.logdet(convert(factor))) == pytest.approx(expected)
    for lower, triangle in (True, np.tril(a)), (False, np.triu(a)):
        x = oc.solve_triangular(convert(a), triangle.sum(1), lower=lower).compute()
        np.testing.assert_allclose(x, 1)


@pytest.mark.parametrize("dtype", ["int8", "bfloat16"])
def test_logdet_of_a_full_matrix_of_another_dtype(dtype):
    refused(oc.logdet(A.astype(dtype)), "both triangles")


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array, lambda a: np.stack([np.eye(90), a])])
def test_a_factor_is_judged_far_from_its_diagonal(convert):
    upper, b = convert(changed(4 * np.eye(90), (3, 85))), np.ones(90)
    refused(oc.cho_solve(upper, b), "above the diagonal", max_tile=16)
    for options in {}, {"adjoint": True}, {"unit_diagonal": True}:
        refused(oc.solve_triangular(upper, b, **options), "lower=False", max_tile=16)
    both = convert(changed(4 * np.eye(90), (3, 85), (60, 20)))
    refused(oc.logdet(both), "both triangles", max_tile=16)


def test_a_gradient_alone_judges_the_triangle_too():
    b = oc.asarray(np.ones(2))
    refused(oc.grad(oc.solve_triangular(np.triu(A), b).sum(), [b])[0], "lower=False")


def test_the_empty_side_of_a_known_triangle_is_refused_at_once():
    factor, b = oc.cholesky(A), np.ones(2)
    with pytest.raises(oc.OutcoreError, match=r"pass lower=True; .* transpose=True"):
        oc.solve_triangular(factor, b, lower=False)
    with pytest.raises(oc.OutcoreError, match="pass lower=False"):
        oc.solve_triangular(factor.T, b)
    x, y = oc.compute(
        oc.solve_triangular(factor.T, b, lower=False),
        oc.solve_triangular(factor, b, lower=True, transpose=True),
    )
    np.testing.assert_allclose([x, y], [la.solve_triangular(la.cholesky(A), b)] * 2)


def test_what_is_triangular_by_construction_is_not_scanned():
    a, b = oc.asarray(chain(40)), np.ones(40)
    assert is_scanned(oc.cho_solve(a, b))
    for factor in oc.tril(a), oc.cholesky(a), oc.add_diagonal(oc.triu(a).T, 1):
        assert not any(map(is_scanned, (oc.cho_solve(factor, b), oc.logdet(factor))))
    assert not is_scanned(oc.solve_triangular(a, b, lower=True))
    assert is_scanned(oc.cho_solve(oc.tril(a) + 1, b))


@pytest.mark.parametrize("max_tile", [None, 32])
@pytest.mark.parametrize("kind", FACTORS)
def test_cho_factor_judges_the_whole_matrix(kind, max_tile):
    factor, b, scales = FACTORS[kind], np.ones(90), np.logspace(-70, 70, 90)
    for wrong in (
        changed(4 * np.eye(90), (3, 85)),
        changed(chain(90), (85, 3)),
        scales[:, None] * changed(chain(90), (3, 85)) * scales,
    ):
        message = r"not symmetric: \[(3, 85|85, 3)\] .* oc\.tril\(a\)"
        refused(factor(wrong).solve(b), message, max_tile=max_tile)
    refused(factor(np.eye(90) * (2 + 1j)).logdet(), "not symmetric", max_tile=max_tile)
    wrong = changed(chain(90), (3, 85))
    given = oc.asarray(sp.csr_array(wrong) if kind == "sparse" else wrong)
    for right, meant in [
        (factor(oc.tril(given)), chain(90)),
        (factor(oc.triu(given), lower=False), changed(wrong, (85, 3))),
        (factor(np.tril(chain(90))), chain(90)),
        (factor(chain(90) + 1e-12 * np.triu(np.ones((90, 90)), 1)), chain(90)),
    ]:
        np.testing.assert_allclose(meant @ right.solve(b).compute(max_tile=max_tile), b)


def test_a_large_matrix_with_one_stray_entry():
    m = changed(4 * np.eye(1500), (3, 1400))
    refused(oc.cho_factor(m).solve(np.ones(1500)), r"\[3, 1400\]")
    refused(oc.cholesky(m), "triangle that is used is empty")


def test_what_is_symmetric_by_construction_is_not_scanned():
    rng = np.random.default_rng(0)
    x, y, v = (oc.asarray(rng.random(shape)) for shape in [(40, 40), (40, 40), 40])
    z = x + 1j * y
    gram = x.T @ x
    for a in (
        oc.add_diagonal(gram, v),
        (x + x.T) / 2 + 3 * oc.eye(40),
        v[:, None] * np.exp(gram) * v + 1,
        oc.add_diagonal(z @ z.conj().T, 1.0),
    ):
        assert not is_scanned(oc.cho_factor(a), max_tile=16)
    for a in x.T @ y, x - x.T, v * gram, gram + v, z @ z.T, 1j * gram, gram + oc.eye(40, k=1):
        refused(oc.cho_factor(a).logdet(), "not symmetric", max_tile=16)


@pytest.mark.parametrize("tolerance", [None, 1e-8])
def test_a_kernel_is_judged_by_a_sample(tolerance):
    points, evaluated = np.arange(1024.0)[:, None], []

    def counted(a, b):
        evaluated.append(len(a) * len(b))
        return matern(a, b)

    def factor(kernel):
        return oc.cho_factor(oc.pairwise(kernel, points), tolerance=tolerance).logdet()

    def across(a, b):  # Only entries between the two halves differ from their mirror images.
        return matern(a, b) + 1e-4 * ((a < 512) & (b.T >= 512))

    def near(a, b):
        return matern(a, b) + 0.1 * ((a == 50) & (b.T == 51))

    for kernel in across, near:
        refused(factor(kernel), "not symmetric", max_tile=128)
    if tolerance is None:
        factor(counted).compute(max_tile=128)
        assert sum(evaluated) < 0.95 * 1024**2


FORMS = {
    "small": (5, np.asarray),
    "tiled": (600, np.asarray),
    "computed": (600, lambda a: oc.asarray(a) @ np.eye(600)),
    "sparse": (600, sp.csr_array),
    "lazy sparse": (600, lambda a: 1.0 * oc.asarray(sp.csr_array(a))),
    "batch": (5, lambda a: np.stack([chain(5), np.tril(chain(5)), a])),
    "compiled batch": (4, lambda a: np.tile(a, (2000, 1, 1))),
}


@pytest.mark.parametrize("form", FORMS)
def test_cholesky_uses_the_lower_triangle_unless_that_is_empty(form):
    size, convert = FORMS[form]
    a = chain(size)

    def last(matrix):
        return oc.cholesky(matrix).compute(threads=2).reshape(-1, size, size)[-1]

    upper = oc.asarray(convert(np.triu(a)))
    refused(oc.cholesky(upper), r"a\.conj\(\)\.mT.*oc\.tril\(oc\.triu\(a\)\)")
    np.testing.assert_array_equal(last(oc.tril(oc.triu(upper))), 2 * np.eye(size))
    if form != "batch":
        np.testing.assert_allclose(last(upper.conj().mT), np.linalg.cholesky(a), atol=1e-12)
    bounded = np.vstack([np.eye(1, size), a[1:]])
    with pytest.warns(oc.OutcoreWarning, match="only the lower triangle"):
        np.testing.assert_allclose(last(convert(bounded)), np.linalg.cholesky(bounded), atol=1e-12)
    rounded, unset = a + 1e-9 * np.triu(a, 1), np.tril(a) + np.triu(np.where(a, np.nan, 0), 1)
    noisy = np.eye(size) + 1e-17 * np.triu(a)
    for right in (a, np.tril(a), rounded, noisy, *[unset] * (form != "computed")):
        np.testing.assert_allclose(last(convert(right)), np.linalg.cholesky(right), atol=1e-12)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_check_finite(bad):
    lower, b = np.tril(A), np.array([1, bad])
    for call in (
        lambda b, **options: oc.solve_triangular(lower, b, **options),
        lambda b, **options: oc.cho_solve(lower, b, **options),
        lambda b, **options: oc.cho_solve(oc.cho_factor(A), b, **options),
    ):
        assert not np.isfinite(call(b).compute()).all()
        refused(call(b, check_finite=True), "check_finite .* np.nan_to_num")
        finite = np.nan_to_num(oc.asarray(b), posinf=0)
        assert np.isfinite(call(finite, check_finite=True).compute()).all()
    refused(oc.solve_triangular(np.diag(b), [1.0, 1], check_finite=True), "check_finite")
    refused(oc.cholesky(A + np.diag(b[1:], -1), check_finite=True), "NaN or an infinity")


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
def test_numpys_solve_points_to_gmres_for_a_large_general_matrix(convert, monkeypatch):
    monkeypatch.setattr("outcore.api.numpy_functions.matrices._MOST_GENERAL", 50)
    for a in changed(chain(90), (3, 85)), np.tril(chain(90)):
        t, b = oc.asarray(convert(a)), a.sum(1)
        for max_tile in None, 32:
            refused(np.linalg.solve(t, b), r"not symmetric.*gmres\(a, b\)", max_tile=max_tile)
        refused(np.linalg.slogdet(t).sign, "slogdet: .* not symmetric")
        refused(np.linalg.solve(t, np.ones((2, 90, 1))), "not symmetric")
        np.testing.assert_allclose(gmres(t, b)[0], 1, rtol=1e-3)
