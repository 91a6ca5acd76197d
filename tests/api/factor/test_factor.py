"""`cho_factor` and `Factor`, against NumPy on the dense matrix."""

import sys

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

import outcore as oc
from helpers import dense, positive_definite, random
from sparse_matrices import PATTERNS, arrow, fill_pattern, grid_laplacian, shuffle
from strict_runs import send_stages, shuffle_tasks

pytestmark = pytest.mark.filterwarnings("error::outcore.OutcoreWarning")


def check(factor, a, **options):
    """Compare everything that a factor offers with the dense matrix `a`."""
    wide, size = a.astype(np.result_type(a, np.float64)), len(a)
    b, identity = random(np.random.default_rng(0), (size, 3), a.dtype), np.eye(size, dtype=a.dtype)
    lower, order, x, column, logdet, variances = oc.compute(
        factor.lower,
        factor.permutation,
        factor.solve(b),
        factor.solve(b[:, 0]),
        factor.logdet(),
        factor.inverse_diagonal(),
        **options,
    )
    stored = factor.persist(**options)
    draws, precise = oc.compute(stored.sample(identity), stored.sample(identity, precision=True))
    white = stored.whiten(b).compute(**options)
    inverse, lower = np.linalg.inv(wide), dense(lower)
    assert (lower.dtype, x.dtype, draws.dtype) == (a.dtype,) * 3
    assert (logdet.dtype, variances.dtype) == (a.real.dtype,) * 2
    for found, expected in [
        (lower, np.linalg.cholesky(wide[np.ix_(order, order)])),
        (x, inverse @ b),
        (column, inverse @ b[:, 0]),
        (logdet, np.linalg.slogdet(wide)[1]),
        (variances, inverse.diagonal().real),
        (draws @ draws.conj().T, wide),
        (precise @ precise.conj().T, inverse),
        (white.conj().T @ white, b.conj().T @ inverse @ b),
        (draws @ white, b),
    ]:
        assert found.shape == expected.shape
        assert abs(found - expected).max() <= 100 * np.finfo(a.dtype).eps * abs(expected).max()


@pytest.mark.parametrize("max_tile", [None, 11])
@pytest.mark.parametrize("name", PATTERNS)
def test_every_shape_of_tree(name, max_tile):
    a = fill_pattern(PATTERNS[name]())
    with shuffle_tasks(0), send_stages():
        check(oc.cho_factor(a), a.toarray(), max_tile=max_tile)


@pytest.mark.parametrize(
    ("name", "dtype", "max_tile"),
    [
        pytest.param("cube", dtype, 14, marks=pytest.mark.integration)
        for dtype in ("float32", "complex64")
    ]
    + [(name, "complex128", edge) for name in ("cube", "full") for edge in (14, 40, None)],
)
def test_every_dtype(name, dtype, max_tile):
    a = fill_pattern(PATTERNS[name](), dtype)
    check(oc.cho_factor(a), a.toarray(), max_tile=max_tile)


@pytest.mark.parametrize("ordering", ["natural", "given"])
@pytest.mark.parametrize("name", ["square", "random"])
def test_an_order_that_is_asked_for_is_kept(name, ordering):
    a = fill_pattern(PATTERNS[name]())
    order = np.arange(a.shape[0])
    order = np.random.default_rng(3).permutation(order) if ordering == "given" else order
    factor = oc.cho_factor(a, order if ordering == "given" else ordering)
    assert factor.permutation.compute().tolist() == order.tolist()
    with shuffle_tasks(1), send_stages():
        check(factor, a.toarray(), max_tile=12)


def test_auto_reorders_only_when_that_is_better():
    for pattern in grid_laplacian(300), grid_laplacian(3, 100):
        assert oc.cho_factor(pattern).permutation.compute().tolist() == list(range(300))
    assert oc.cho_factor(fill_pattern(arrow(400))).permutation.compute()[-1] == 0
    a = shuffle(grid_laplacian(40, 40))
    assert 20 * oc.plan(oc.cho_factor(a)).flops < oc.plan(oc.cho_factor(a, "natural")).flops


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_a_dense_matrix_has_the_same_interface(dtype):
    a = positive_definite(np.random.default_rng(0), 40, dtype)
    check(oc.cho_factor(a), a, max_tile=16)


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
def test_an_empty_matrix(convert):
    factor = oc.cho_factor(convert(np.zeros((0, 0))))
    assert factor.solve(np.zeros((0, 2))).compute().shape == (0, 2)
    assert factor.sample(np.zeros(0)).compute().shape == (0,)
    assert factor.lower.compute().shape == (0, 0)
    assert factor.permutation.compute().shape == factor.inverse_diagonal().compute().shape == (0,)
    assert float(factor.logdet()) == float(factor.error()) == 0


def test_right_hand_sides_may_be_sparse_complex_wider_or_absent():
    a, rng = fill_pattern(PATTERNS["square"](), "float32"), np.random.default_rng(0)
    factor, size = oc.cho_factor(a).persist(), a.shape[0]
    sparse = sp.random_array((size, 300), density=0.02, rng=0)
    for b in sparse, random(rng, size, "complex128"), np.arange(size):
        x = factor.solve(b).compute()
        assert x.dtype == np.result_type(np.float32, b.dtype)
        assert abs(a @ x - dense(b)).max() < 1e-5 * abs(b).max()
    assert factor.solve(np.zeros((size, 0))).compute().shape == (size, 0)


def test_the_matrix_may_be_a_triangle_integers_or_an_expression():
    a, b = shuffle(grid_laplacian(9, 8)), np.arange(72.0)
    t, dense_a = oc.asarray(a), a.toarray()
    for given, expected in [
        (sp.tril(a), dense_a),
        (a.astype(np.int32), dense_a),
        (oc.add_diagonal(2 * t, 1.0), 2 * dense_a + np.eye(72)),
        (t.T @ t, dense_a @ dense_a),
    ]:
        assert abs(expected @ oc.cho_factor(given).solve(b).compute() - b).max() < 1e-10


@pytest.mark.parametrize("suffix", [".mtx", ".zarr"])
def test_lower_saves_as_a_sparse_matrix(tmp_path, suffix):
    factor = oc.cho_factor(fill_pattern(PATTERNS["cube"]()))
    saved = oc.save(factor.lower, tmp_path / f"l{suffix}", max_tile=16)
    assert saved.is_sparse
    assert np.array_equal(dense(saved.compute()), dense(factor.lower.compute(max_tile=16)))


@pytest.mark.parametrize("convert", [sp.csr_array, dense])
@pytest.mark.parametrize("scale", [1, 1e-25])
def test_error_estimates_the_true_error(convert, scale):
    a = fill_pattern(PATTERNS["cube"](), "complex64") * np.float32(scale)
    factor = oc.cho_factor(convert(sp.tril(a))).persist()
    lower, order = dense(factor.lower.compute()).astype(complex), factor.permutation.compute()
    wide = a.toarray().astype(complex)[np.ix_(order, order)]
    expected = np.linalg.norm(wide - lower @ lower.conj().T, 2) / np.linalg.norm(wide, 2)
    assert expected / 2 < float(factor.error()) < 2 * expected


@pytest.mark.parametrize("name", ["bcsstk01", "1138_bus", "bcsstk13", "mhd1280b"])
def test_public_matrices_have_tiny_residuals(data, name):
    a = scipy.io.mmread(data / f"{name}.mtx", spmatrix=False).tocsr()
    b = a @ np.random.default_rng(0).standard_normal(a.shape[0])
    x = oc.cho_factor(oc.open(data / f"{name}.mtx")).solve(b).compute()
    assert abs(a @ x - b).max() < 1e-14 * (abs(a).sum(axis=1).max() * abs(x).max() + abs(b).max())


@pytest.mark.parametrize("max_tile", [None, 8])
@pytest.mark.parametrize("value", [-1, 0, np.nan, np.inf])
def test_a_bad_pivot_is_named_by_the_users_row(value, max_tile):
    a = sp.lil_array(PATTERNS["square"]())
    a[37, 37] = value
    with pytest.raises(np.linalg.LinAlgError, match=r"cho_factor: .* pivot of row 37 \(") as caught:
        oc.cho_factor(a).logdet().compute(max_tile=max_tile)
    assert isinstance(caught.value, oc.OutcoreError)


def test_a_matrix_of_zeros_is_not_positive_definite():
    with pytest.raises(np.linalg.LinAlgError, match="row 0 "):
        oc.cho_factor(sp.csr_array((3, 3))).logdet().compute()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_singular_laplacian_never_passes_silently(dtype):
    for size in range(10, 34, 2):
        weights = abs(fill_pattern(shuffle(grid_laplacian(size, size)), seed=size))
        weights.setdiag(0)
        a = (sp.diags_array(weights.sum(axis=1)) - weights).astype(dtype)
        with pytest.raises(np.linalg.LinAlgError, match="singular to working precision"):
            oc.cho_factor(a).logdet().compute()


def test_triangles_that_disagree_get_a_message():
    a = fill_pattern(PATTERNS["square"](), "complex128")
    unconjugated = sp.tril(a) + sp.tril(a, -1).T
    for wrong in sp.triu(a), unconjugated:
        with pytest.raises(ValueError, match=r"not symmetric.* oc\.tril\(a\)"):
            oc.cho_factor(wrong).logdet().compute()
    assert (
        oc.cho_factor(oc.tril(unconjugated)).logdet().compute()
        == oc.cho_factor(a).logdet().compute()
    )


def test_bad_arguments_are_refused_at_once():
    a = grid_laplacian(4)
    for call, message in [
        (lambda: oc.cho_factor(a[:3]), "one square matrix"),
        (lambda: oc.cho_factor(np.ones((2, 3, 3))), "one square matrix"),
        (lambda: oc.cho_factor(np.eye(2, dtype="float16")), "cho_factor: .*float16"),
        (lambda: oc.cho_factor(a, "amd"), "ordering is 'amd'"),
        (lambda: oc.cho_factor(a, [0, 1, 1, 3]), "from 0 to 3 once"),
        (lambda: oc.cho_factor(a, [0.0, 1.0, 2.0, 3.0]), "from 0 to 3 once"),
        (lambda: oc.cho_factor(np.eye(2), [1, 0]), "dense matrix"),
        (lambda: oc.cho_factor(a).solve(np.ones(5)), "solve: .* 4 rows"),
        (lambda: oc.matmul(oc.cho_factor(a), a), "not a tensor"),
    ]:
        with pytest.raises(oc.OutcoreError, match=message):
            call()


def test_only_dissection_needs_pymetis(monkeypatch):
    monkeypatch.setitem(sys.modules, "pymetis", None)
    a = shuffle(grid_laplacian(11, 7), seed=9)
    with pytest.raises(ImportError, match="'metis' extra"):
        oc.cho_factor(a).logdet().compute()
    assert float(oc.cho_factor(a, "natural").logdet()) > 0
