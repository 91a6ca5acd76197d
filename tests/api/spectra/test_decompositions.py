"""QR, least squares, the largest singular triplets and eigenpairs, and SciPy's iterations."""

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
import scipy.sparse.linalg as spla

import outcore as oc
from helpers import dense, positive_definite, random
from outcore.api.spectra.passes import Passes
from outcore.api.spectra.singular import TallForm

pytestmark = pytest.mark.filterwarnings("error::outcore.OutcoreWarning")


def with_values(rng, shape, values, dtype="float64"):
    left, right = (np.linalg.qr(random(rng, (size, len(values)), dtype))[0] for size in shape)
    return (left * values @ right.conj().T).astype(dtype)


def assert_triplets(found, matrix, tolerance=1e-7):
    u, s, vh = oc.compute(*found)
    expected = np.linalg.svd(matrix, compute_uv=False)
    limit = 2 * tolerance * expected[0]
    np.testing.assert_allclose(s, expected[: len(s)], atol=limit, rtol=0)
    assert abs(matrix @ vh.conj().T - u * s).max() <= limit
    assert abs(u.conj().T @ matrix - s[:, None] * vh).max() <= limit
    for vectors in (u, vh.T):
        np.testing.assert_allclose(vectors.conj().T @ vectors, np.eye(len(s)), atol=10 * tolerance)
    largest = vh[range(len(s)), (abs(vh) >= 0.999 * abs(vh).max(1, keepdims=True)).argmax(1)]
    np.testing.assert_allclose(largest, abs(largest), atol=tolerance)


@pytest.mark.parametrize("values", [np.geomspace(1, 1e-15, 12), [3, 2, 1]])
def test_q_is_orthonormal_at_any_condition_or_rank(values, rng):
    x = with_values(rng, (500, 12), values)
    q, r = oc.compute(*oc.qr(x), max_tile=40)
    assert abs(q.T @ q - np.eye(12)).max() < 1e-14
    assert abs(q @ r - x).max() < 1e-14
    assert (np.triu(r) == r).all()
    assert (r.diagonal() >= 0).all()


def test_least_squares_is_as_accurate_as_lapack(rng):
    x, truth = with_values(rng, (3000, 20), np.geomspace(1, 1e-10, 20)), random(rng, 20)
    theirs = np.linalg.norm(np.linalg.lstsq(x, x @ truth)[0] - truth)
    assert np.linalg.norm(oc.lstsq(x, x @ truth).compute(max_tile=200) - truth) < 10 * theirs


def test_dependent_columns_are_an_error_unless_the_shortest_solution_is_asked_for(rng):
    x, y = with_values(rng, (90, 6), [5, 2, 1]), random(rng, (90, 2))
    expected = np.linalg.lstsq(x, y)
    with pytest.raises(np.linalg.LinAlgError, match=r"rank 3.*ridge.*shortest=True"):
        oc.lstsq(x, y).compute(max_tile=20)
    np.testing.assert_allclose(oc.lstsq(x, y, shortest=True).compute(max_tile=20), expected[0])
    np.testing.assert_allclose(oc.lstsq(x, y, ridge=1e-12).compute(), expected[0])
    np.testing.assert_allclose(x[:, :3] @ oc.lstsq(x[:, :3], y).compute(), x @ expected[0])
    solution, _, rank, values = oc.compute(*np.linalg.lstsq(oc.asarray(x), y))
    np.testing.assert_allclose(solution, expected[0])
    np.testing.assert_allclose(values, expected[3], atol=1e-14)
    assert rank == 3


def test_a_real_sparse_least_squares_problem(data):
    x, y = (scipy.io.mmread(data / f"illc1033{end}.mtx.gz") for end in ("", "_rhs1"))
    found = oc.lstsq(oc.open(data / "illc1033.mtx.gz"), dense(y)).compute()
    np.testing.assert_allclose(found, np.linalg.lstsq(x.toarray(), dense(y))[0], atol=1e-7)


@pytest.mark.parametrize("size", [5, 1030])
def test_numpys_solve_and_slogdet(size, rng):
    a, b = positive_definite(rng, size), random(rng, size)
    found = oc.compute(np.linalg.solve(oc.asarray(a), b), *np.linalg.slogdet(oc.asarray(a)))
    for ours, theirs in zip(found, (np.linalg.solve(a, b), *np.linalg.slogdet(a)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-10)


@pytest.mark.parametrize(
    ("left", "right"), [((5, 5), (5, 40)), ((1, 7, 3, 3), (2, 1, 3, 20)), ((30, 3, 3), (3,))]
)
def test_batches_and_wide_right_sides_of_small_matrices_may_be_large(left, right, rng, monkeypatch):
    monkeypatch.setattr("outcore.api.numpy_functions.matrices._MOST_GENERAL", 50)
    a, b = random(rng, left), random(rng, right)
    solution, determinants = oc.compute(
        np.linalg.solve(oc.asarray(a), b), np.linalg.slogdet(oc.asarray(a))
    )
    np.testing.assert_allclose(solution, np.linalg.solve(a, b))
    np.testing.assert_allclose(determinants.logabsdet, np.linalg.slogdet(a).logabsdet)


def test_a_large_solve_never_ignores_a_triangle(rng):
    a = positive_definite(rng, 1030)
    a[3, 1000] += 0.01
    with pytest.raises(oc.OutcoreError, match="symmetric"):
        np.linalg.solve(oc.asarray(a), a[0]).compute()


def test_a_singular_matrix_is_a_linalg_error():
    with pytest.raises(np.linalg.LinAlgError):
        np.linalg.solve(oc.asarray(np.ones((2, 2))), [1, 2]).compute()


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(("shape", "dtype"), [((200, 70), "float64"), ((60, 150), "complex128")])
def test_singular_triplets(shape, dtype, kind, center, rng):
    x = (random(rng, shape, dtype) + 2) * (rng.random(shape) < 0.2)
    assert_triplets(oc.svd(kind(x), 3, center, max_tile=64), x - center * x.mean(0))


@pytest.mark.parametrize(
    "values", [[5, 5, 5, 5, 1], [1, 1e-2, 1e-4, 1e-5], [2, 1]], ids=["repeated", "graded", "rank 2"]
)
def test_hard_spectra(values, rng):
    x = with_values(rng, (120, 80), values)
    assert_triplets(oc.svd(x, 4, tolerance=1e-6), x, 1e-6)


def test_single_precision_in_gives_single_precision_out(rng):
    x = random(rng, (50, 20), "float32")
    found = oc.svd(x, 20)
    assert [each.dtype for each in found] == [np.float32] * 3
    assert_triplets(found, x.astype(float), 1e-6)


def make_graph(rng, size=20_000):
    """A sparse symmetric matrix, with three eigenvalues far above the rest."""
    noise = sp.random_array((size, size), density=2 / size, rng=rng)
    return sp.csr_array(noise + noise.T + sp.diags_array(np.r_[90, 80, 70, np.zeros(size - 3)]))


def test_a_matrix_too_wide_for_its_gram_matrix_is_iterated_on(rng):
    a = make_graph(rng)
    expected = spla.eigsh(a, 3, return_eigenvectors=False)
    np.testing.assert_allclose(oc.svd(a, 3)[1].compute(), np.sort(expected)[::-1])


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_a_tall_dense_matrix_is_iterated_on(dtype, rng, monkeypatch):
    monkeypatch.setattr(Passes, "estimate_seconds", lambda _, tensor: tensor.size**3)
    x = with_values(rng, (900, 150), 0.5 ** np.arange(40), dtype) + 1
    assert_triplets(oc.svd(x, 3, center=True), x - x.mean(0, np.result_type(x, float)), 1e-6)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize(("shape", "vectors"), [((10**5, 500), 18), ((10**5, 10**5), 60)])
def test_a_tall_dense_matrix_is_read_once_a_step(shape, vectors, dtype, tmp_path):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", dtype, shape)
    x = oc.open(tmp_path / "x.npy")
    form = TallForm(x, False, Passes("svd", {}, None))
    form.matrix = form.matrix - np.ones(shape[1])  # This stands for the means.
    step = form.multiply_gram(np.broadcast_to(form.dtype.type(1), (shape[1], vectors)))
    assert oc.plan(step, memory="8GiB", threads=2).bytes_read < 1.1 * x.nbytes


def test_a_basis_that_exceeds_the_budget_is_stored(rng, client, monkeypatch):
    monkeypatch.setattr(Passes, "fits", lambda *_: False)
    a = with_values(rng, (80, 80), [9, 4, 1e-3])
    a = a @ a.T
    w, v = oc.compute(*oc.eigh(a, 2, client=client))
    np.testing.assert_allclose(w, [81, 16])
    np.testing.assert_allclose(a @ v, v * w, atol=1e-5)


def test_eigenpairs_of_a_kernel_are_the_same_in_any_tiling():
    points = np.linspace(0, 1, 1200) ** 2
    kernel = oc.pairwise(lambda a, b: np.exp(-abs(a[:, None] - b)), points)
    (w, v), (_, again) = (oc.compute(*oc.eigh(kernel, 4, max_tile=n)) for n in (300, None))
    np.testing.assert_allclose(w, np.linalg.eigvalsh(kernel.compute())[:-5:-1])
    np.testing.assert_allclose(v, again, atol=1e-8)


def test_the_highest_eigenvalues_are_not_the_largest_in_size():
    assert oc.eigh(np.diag([-9.0, 1, 2]), 2)[0].compute().tolist() == [2, 1]


@pytest.mark.parametrize("find", [oc.eigh, oc.svd])
def test_a_tolerance_that_is_not_reached_is_an_error_with_the_results_so_far(find, rng):
    a, position = make_graph(rng), int(find is oc.svd)
    with pytest.raises(oc.ConvergenceError, match=r"error may be.*max_passes") as caught:
        find(a, 2, max_passes=3)
    reached = caught.value.reached[position].compute()
    np.testing.assert_allclose(reached, [90, 80], rtol=0.05)
    for remedy in {"max_passes": 20}, {"max_passes": 3, "tolerance": 0.5}:
        np.testing.assert_allclose(find(a, 2, **remedy)[position].compute(), reached, rtol=0.05)


def test_a_checkpoint_spares_the_steps_that_are_done(rng, tmp_path):
    a = oc.save(make_graph(rng, 2000), tmp_path / "a.zarr")

    def run():
        values = oc.eigh(a, 2, tolerance=1e-3, checkpoint=tmp_path / "steps")[0].compute()
        files = (tmp_path / "steps").rglob("zarr.json")
        return values.tolist(), {path: path.stat().st_mtime_ns for path in files}

    first = run()
    assert len(first[1]) > 1
    assert run() == first


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: oc.svd(np.ones((3, 2)), 3), "at most 2"),
        (lambda: oc.svd(np.ones((3, 2)), 0), "k"),
        (lambda: oc.svd(np.ones(3), 1), "one matrix"),
        (lambda: oc.svd([[1.0, np.nan]], 1), "NaN"),
        (lambda: oc.svd([[1e-310, 0]], 1), "lost to rounding"),
        (lambda: oc.svd(np.full((9, 9), 1e308), 1), "overflow"),
        (lambda: oc.svd(np.full((9, 9), 1e38, "float32"), 1), "overflows float32"),
        (lambda: oc.svd(np.eye(2), 1, tolerance=1e-17), "between 4e-15 and 1"),
        (lambda: oc.lstsq(np.ones((2, 3)), np.ones(2)), "fewer rows.*shortest=True"),
        (lambda: oc.eigh([[1.0, 2], [0, 1]], 1), "not symmetric"),
        (lambda: oc.lstsq(np.ones((3, 2)), np.ones(2)), "as many rows"),
        (lambda: oc.lstsq(np.ones((3, 2)), np.ones(3), ridge=-1), "ridge"),
        (lambda: oc.lstsq([[1.0], [np.nan]], [1, 2]).compute(), "NaN"),
        (lambda: oc.grad(oc.svd(x := oc.eye(2), 1)[0].sum(), [x]), "none for its vectors"),
    ],
)
def test_bad_requests_are_refused(call, message):
    with pytest.raises(oc.OutcoreError, match=message):
        call()


@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array])
def test_scipys_iterations_take_a_tensor(kind, rng, tmp_path):
    a, x, b = positive_definite(rng, 40), random(rng, (40, 15)), random(rng, 40)
    square, tall = oc.save(kind(a), tmp_path / "a.zarr"), oc.asarray(kind(x))
    np.testing.assert_allclose(spla.cg(square, b, rtol=1e-12)[0], np.linalg.solve(a, b))
    np.testing.assert_allclose(spla.lsqr(tall, b, atol=1e-13)[0], np.linalg.lstsq(x, b)[0])
    np.testing.assert_allclose(spla.eigsh(square, 2)[0], np.linalg.eigvalsh(a)[-2:])
    np.testing.assert_allclose(spla.svds(tall, 2, rng=0)[1], np.linalg.svdvals(x)[1::-1])


def test_lobpcg_takes_a_wrapped_tensor(rng):
    a = positive_definite(rng, 40)
    found = spla.lobpcg(spla.aslinearoperator(oc.asarray(a)), random(rng, (40, 2)), maxiter=99)[0]
    np.testing.assert_allclose(found, np.linalg.eigvalsh(a)[:-3:-1])


def test_the_adjoint_product_conjugates(rng):
    a, b = random(rng, (4, 3), "complex64"), random(rng, 4, "complex128")
    np.testing.assert_allclose(oc.asarray(a).rmatvec(b), a.conj().T @ b)
