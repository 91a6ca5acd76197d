"""`cho_factor` with a tolerance, against NumPy on the dense matrix."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.spatial.distance import cdist

import outcore as oc
from helpers import positive_definite, random
from outcore.graph.linalg.cholesky.low_rank import records, updates
from strict_runs import send_stages, shuffle_tasks

pytestmark = pytest.mark.filterwarnings("error::outcore.OutcoreWarning")


def matern(a, b):
    scaled = 6 * cdist(a, b)
    return (1 + scaled) * np.exp(-scaled)


def wave(a, b):
    return matern(a, b) * np.exp(3j * (a[:, :1] - b[:, 0]))


def smooth(a, b):
    return np.exp(-9 * cdist(a, b, "sqeuclidean"))


def compact(a, b):
    scaled = np.minimum(1, 12 * cdist(a, b))
    return (1 - scaled) ** 4 * (4 * scaled + 1)


def draw(size, dimensions=2):
    return np.random.default_rng(size).random((size, dimensions))


def get_ranks(stored):
    return records.read_ranks(stored._node.data)


def assert_tiles_within(stored, a, tolerance):
    """Check the promise itself, and return L Lᴴ in the user's order."""
    lower, order = oc.compute(stored.lower, stored.permutation)
    assert sorted(order) == list(range(len(a)))
    assert not np.triu(lower, 1).any()
    lower = lower.astype(np.result_type(lower, float))
    product, cuts = lower @ lower.conj().T, records.read_tiling(stored._node.data).starts[1:-1]
    for band in np.split(product - a[np.ix_(order, order)], cuts):
        for tile in np.split(band, cuts, axis=1):
            assert np.linalg.norm(tile, 2) <= tolerance * a.diagonal().real.max()
    back = np.argsort(order)
    return product[np.ix_(back, back)]


def check(factor, a, tolerance, **options):
    """Every method must agree with the matrix that the factor stands for."""
    with shuffle_tasks(0), send_stages():
        stored = factor.persist(**options)
        near = assert_tiles_within(stored, a, tolerance)
        b, identity = random(np.random.default_rng(0), (len(a), 3), a.dtype), np.eye(len(a))
        x, column, logdet, variances, draws, precise, white = oc.compute(
            stored.solve(b),
            stored.solve(b[:, 0]),
            stored.logdet(),
            stored.inverse_diagonal(),
            stored.sample(identity),
            stored.sample(identity, precision=True),
            stored.whiten(b),
            client=options.get("client"),
        )
    assert (x.dtype, logdet.dtype, variances.dtype) == (a.dtype, a.real.dtype, a.real.dtype)
    inverse = np.linalg.inv(near)
    for found, expected in [
        (x, inverse @ b),
        (column, inverse @ b[:, 0]),
        (logdet, np.linalg.slogdet(near)[1]),
        (variances, inverse.diagonal().real),
        (draws @ draws.conj().T, near),
        (precise @ precise.conj().T, inverse),
        (white.conj().T @ white, b.conj().T @ inverse @ b),
        (draws @ white, b),
    ]:
        assert found.shape == expected.shape
        assert abs(found - expected).max() <= 1e4 * np.finfo(a.dtype).eps * abs(expected).max()
    return stored


@pytest.mark.parametrize(
    ("kernel", "dtype", "tolerance"),
    [
        (matern, "float64", 1e-5),
        (compact, "float64", 1e-10),
        (wave, "complex128", 1e-5),
        (matern, "float32", 1e-3),
        (wave, "complex64", 1e-3),
    ],
)
def test_every_method_on_thin_and_dense_tiles(kernel, dtype, tolerance):
    points = draw(523)
    a = oc.add_diagonal(oc.pairwise(kernel, points, dtype=dtype), 0.25)
    stored = check(oc.cho_factor(a, tolerance=tolerance), a.compute(), tolerance, max_tile=70)
    ranks = get_ranks(stored)
    assert ranks.min() < 12
    assert ranks.max() >= 65 or tolerance != 1e-5


def test_every_method_on_workers(client):
    a = oc.add_diagonal(oc.pairwise(matern, draw(280)), 0.25)
    check(oc.cho_factor(a, tolerance=1e-4), a.compute(), 1e-4, max_tile=70, client=client)


@pytest.mark.parametrize("tolerance", [1e-2, 1e-6, 1e-11])
def test_ranks_that_take_several_blocks_of_samples(tolerance):
    a = oc.add_diagonal(oc.pairwise(matern, draw(1200)), 0.1)
    stored = oc.cho_factor(a, tolerance=tolerance).persist(max_tile=300)
    assert_tiles_within(stored, a.compute(), tolerance)
    assert get_ranks(stored).min() < 100


def test_tiles_that_share_a_task_have_the_same_bits():
    factor = oc.cho_factor(oc.add_diagonal(oc.pairwise(matern, draw(800)), 0.1), tolerance=1e-3)
    tasks, bits = set(), set()
    for threads in 1, 4:
        tasks.add(oc.plan(factor, max_tile=50, threads=threads).stages[-1].tasks)
        with shuffle_tasks(threads):
            bits.add(factor.persist(max_tile=50, threads=threads).lower.compute().tobytes())
    assert (tasks, len(bits)) == ({34, 136}, 1)


def test_terms_that_overflow_their_buffer_are_multiplied_out(monkeypatch):
    monkeypatch.setattr(updates, "count_pending_rows", lambda tiling: tiling.most_rank)
    a = oc.add_diagonal(oc.pairwise(wave, draw(800)), 0.1)
    stored = oc.cho_factor(a, tolerance=1e-5).persist(max_tile=100)
    assert_tiles_within(stored, a.compute(), 1e-5)


@pytest.mark.parametrize("scale", [1e-170, 1e170])
def test_the_tolerance_follows_the_diagonal(scale):
    a = oc.add_diagonal(oc.pairwise(matern, draw(400)), 0.1)
    plain, scaled = (
        oc.cho_factor(each, tolerance=1e-4).persist(max_tile=100) for each in (a, scale * a)
    )
    assert_tiles_within(scaled, scale * a.compute(), 1e-4)
    assert abs(get_ranks(scaled) - get_ranks(plain)).max() <= 1


def test_one_large_entry_in_a_far_tile_is_not_missed():
    a = np.eye(400)
    a[397, 2] = a[2, 397] = 0.5
    stored = oc.cho_factor(a, tolerance=1e-8).persist(max_tile=100)
    assert_tiles_within(stored, a, 1e-8)
    assert get_ranks(stored).sum() == 1


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_a_stored_matrix_needs_only_its_lower_triangle(dtype, tmp_path):
    points = np.sort(draw(301, 1), axis=0)
    a = (wave if dtype == "complex128" else matern)(points, points) + np.eye(301)
    np.save(tmp_path / "a.npy", np.tril(a))
    factor = oc.cho_factor(oc.open(tmp_path / "a.npy"), tolerance=1e-9)
    stored = check(factor, a, 1e-9, max_tile=80)
    assert stored.permutation.compute().tolist() == list(range(301))
    assert get_ranks(stored).max() == 2


def test_a_matrix_with_no_structure_stays_dense():
    a = positive_definite(np.random.default_rng(0), 200)
    assert set(get_ranks(check(oc.cho_factor(a, tolerance=1e-8), a, 1e-8, max_tile=50))) == {50}


@pytest.mark.parametrize(("size", "max_tile"), [(1, None), (2, 1), (5, 1), (7, 3), (40, None)])
def test_tiny_matrices(size, max_tile):
    a = oc.add_diagonal(oc.pairwise(matern, draw(size)), 1)
    check(oc.cho_factor(a, tolerance=1e-8), a.compute(), 1e-8, max_tile=max_tile)


def test_an_empty_matrix():
    assert oc.cho_factor(np.empty((0, 0)), tolerance=1e-8).logdet().compute() == 0


VECTOR = 1 + draw(260, 1)[:, 0]
EXPRESSIONS = {
    "scaled": lambda k: 3 * oc.add_diagonal(k, 0.1) / oc.asarray(2.0),
    "a nugget for each point": lambda k: oc.add_diagonal(2 * k, VECTOR),
    "an identity": lambda k: 0.1 * oc.eye(260) + k,
    "rows and columns": lambda k: oc.add_diagonal(VECTOR[:, None] * k * VECTOR, 0.1),
    "two kernels": lambda k: oc.add_diagonal(k * oc.pairwise(smooth, draw(260, 1)) + 1, 0.1),
    "a function of it": lambda k: oc.add_diagonal(np.exp(k.T), 0.1),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_points_are_sorted_behind_an_expression(name):
    a = EXPRESSIONS[name](oc.pairwise(matern, draw(260)))
    stored = oc.cho_factor(a, tolerance=1e-6).persist(max_tile=70)
    near = assert_tiles_within(stored, a.compute(), 1e-6)
    assert (np.diff(stored.permutation.compute()) < 0).any()
    # The nugget was seen, so nothing was added to the diagonal.
    np.testing.assert_allclose(near.diagonal(), a.compute().diagonal(), rtol=1e-13)


def test_a_nugget_that_also_scales_the_matrix_is_kept_there():
    a = oc.add_diagonal(oc.pairwise(matern, draw(200)), 0.1)
    stored = oc.cho_factor(a := a / oc.trace(a), "natural", 1e-6).persist(max_tile=70)
    assert_tiles_within(stored, a.compute(), 1e-6)


def test_a_row_of_the_identity_is_no_nugget():
    kernel = oc.add_diagonal(oc.pairwise(matern, draw(260)), 20)
    a = kernel + oc.eye(1, 260) + oc.eye(260, 1)
    assert_tiles_within(oc.cho_factor(a, tolerance=1e-6).persist(max_tile=70), a.compute(), 1e-6)


def test_the_order_depends_on_no_option_and_can_be_given():
    a = oc.add_diagonal(oc.pairwise(matern, draw(300)), 0.1)
    factor, given = oc.cho_factor(a, tolerance=1e-6), np.random.default_rng(0).permutation(300)
    assert (factor.permutation.compute() == factor.permutation.compute(max_tile=20)).all()
    for ordering, order in [("natural", np.arange(300)), (given, given)]:
        stored = oc.cho_factor(a, ordering, 1e-6).persist(max_tile=80)
        assert_tiles_within(stored, a.compute(), 1e-6)
        assert (stored.permutation.compute() == order).all()


@pytest.mark.parametrize("nugget", [0, 1e-9, 1e-4])
def test_truncation_does_not_make_a_pivot_negative(nugget):
    a = oc.add_diagonal(oc.pairwise(smooth, draw(600)), nugget)
    with pytest.raises(np.linalg.LinAlgError, match="depend on the tolerance of"):
        oc.cho_factor(a, tolerance=1e-4).persist(max_tile=80)
    stored = oc.cho_factor(a, tolerance=1e-4, allow_singular=True).persist(max_tile=80)
    assert_tiles_within(stored, a.compute(), 1e-4)


@pytest.mark.parametrize("ordering", ["auto", "natural"])
def test_duplicate_points_need_a_nugget(ordering):
    points = draw(200)
    points[171] = points[8]
    kernel = oc.pairwise(matern, points)
    with pytest.raises(np.linalg.LinAlgError, match=r"rows 8 and 171 .* duplicate points"):
        oc.cho_factor(kernel, ordering, 1e-12).logdet().compute(max_tile=50)
    check(oc.cho_factor(a := oc.add_diagonal(kernel, 0.1), ordering, 1e-8), a.compute(), 1e-8)


@pytest.mark.parametrize("bad", [-0.99, -2.0, np.nan, np.inf])
def test_a_bad_pivot_is_named_in_the_users_order(bad):
    added = np.ones(200)
    added[123] = bad
    a = oc.add_diagonal(oc.pairwise(smooth, draw(200)), added)
    with pytest.raises(np.linalg.LinAlgError, match="pivot of row 123 "):
        oc.cho_factor(a, tolerance=1e-8).logdet().compute(max_tile=50)


def test_a_nan_below_the_diagonal_is_not_dropped():
    a = np.eye(200)
    a[170, 3] = np.nan
    with pytest.raises(np.linalg.LinAlgError, match="pivot of row 170 "):
        oc.cho_factor(a, tolerance=1e-8).logdet().compute(max_tile=50)


def test_error_is_near_the_true_error():
    a = oc.add_diagonal(oc.pairwise(matern, draw(600)), 0.1)
    stored, dense = oc.cho_factor(a, tolerance=1e-4).persist(max_tile=150), a.compute()
    gap = assert_tiles_within(stored, dense, 1e-4) - dense
    assert 0.5 < float(stored.error()) / (np.linalg.norm(gap, 2) / np.linalg.norm(dense, 2)) <= 1.1


@pytest.mark.parametrize("kernel", [matern, wave])
def test_refining_solves_the_true_system(kernel):
    a = oc.add_diagonal(oc.pairwise(kernel, draw(500)), 0.1)
    stored = oc.cho_factor(a, tolerance=1e-5).persist(max_tile=130)
    b = random(np.random.default_rng(0), (500, 3)) * [1e-200, 0, 1e200]
    expected = np.linalg.solve(a.compute(), b)
    rough, refined = oc.compute(stored.solve(b), stored.solve(b, refine=True))
    assert abs(rough - expected).max() > 1e-9 * abs(expected).max()
    assert (abs(refined - expected).max(0) <= 1e-12 * abs(expected).max(0)).all()


def test_too_few_refining_steps_are_an_error():
    a, b = oc.add_diagonal(oc.pairwise(matern, draw(500)), 0.1), draw(500, 1)[:, 0]
    stored = oc.cho_factor(a, tolerance=0.02).persist(max_tile=130)
    with pytest.raises(oc.ConvergenceError, match="refining has not converged"):
        stored.solve(b, refine=1).compute()
    assert abs(a.compute() @ stored.solve(b, refine=6).compute() - b).max() < 1e-10


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
def test_refining_gives_a_single_precision_factor_double_precision(convert):
    a, b = positive_definite(np.random.default_rng(0), 60, "float32"), np.arange(60.0)
    x = oc.cho_factor(convert(a)).solve(b, refine=True).compute()
    np.testing.assert_allclose(x, np.linalg.solve(np.tril(a) + np.tril(a, -1).T, b), rtol=1e-11)


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_gradient_is_refused(is_stored):
    scale = oc.asarray(2.0)
    factor = oc.cho_factor(
        oc.add_diagonal(scale * oc.pairwise(matern, draw(50)), 1), tolerance=1e-8
    )
    factor = factor.persist() if is_stored else factor
    for y in factor.logdet(), factor.solve(np.ones(50)).sum():
        with pytest.raises(oc.OutcoreError, match="low-rank factor from cho_factor has no grad"):
            oc.grad(y, [scale])


def test_a_compiled_function_takes_new_parameters():
    kernel = oc.pairwise(matern, draw(300))

    def logdet(scale, nugget):
        return oc.cho_factor(oc.add_diagonal(scale * kernel, nugget), tolerance=1e-9).logdet()

    compiled = oc.compile(logdet, 1.0, 1.0, max_tile=80)
    for scale, nugget in (2.0, 0.1), (1e-6, 1e-7):
        expected = np.linalg.slogdet(scale * kernel.compute() + nugget * np.eye(300))[1]
        assert compiled(scale, nugget) == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("moves_points", [False, True])
def test_a_compiled_function_cannot_sort_its_arguments(moves_points):
    def build(vector):
        points = draw(260) / vector[:, None] if moves_points else draw(260)
        return oc.add_diagonal(oc.pairwise(matern, points), vector)

    with pytest.raises(ValueError, match='ordering="natural"'):
        oc.compile(lambda v: oc.cho_factor(build(v), tolerance=1e-9).logdet(), VECTOR)(VECTOR)
    compiled = oc.compile(lambda v: oc.cho_factor(build(v), "natural", 1e-9).logdet(), VECTOR)
    assert compiled(VECTOR) == pytest.approx(np.linalg.slogdet(build(VECTOR).compute())[1])


@pytest.mark.parametrize(
    ("a", "arguments", "message"),
    [
        (np.eye(3), {"tolerance": 0}, "tolerance is 0; for float64, give a number from 2.3e-14"),
        (np.eye(3), {"tolerance": np.nan}, "tolerance is nan"),
        (np.eye(3), {"tolerance": "1e-8"}, "tolerance is '1e-8'"),
        (np.eye(3, dtype="f4"), {"tolerance": 1e-8}, "or use double precision"),
        (sp.eye_array(3), {"tolerance": 1e-8}, "leave out `tolerance`"),
        (np.eye(3), {"tolerance": 1e-8, "ordering": [2, 1, 0]}, "leave out `ordering`"),
    ],
)
def test_bad_arguments(a, arguments, message):
    with pytest.raises(oc.OutcoreError, match=message):
        oc.cho_factor(a, **arguments)
