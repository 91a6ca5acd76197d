"""`svd`, `eigh`, `lstsq` and `qr` are right at any scale, or say that they cannot be."""

import tracemalloc

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp

import outcore as oc
from helpers import random
from outcore.api.spectra.passes import Passes

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::outcore.OutcoreWarning")
SCALES = 1e-170, 1e-150, 1e-85, 1e85, 1e150, 1e170


def assert_triplets(found, matrix, expected):
    u, s, vh = oc.compute(*found)
    np.testing.assert_allclose(s, expected[: len(s)], rtol=1e-6, atol=1e-14 * expected[0])
    for gap in matrix @ vh.conj().T - u * s, matrix.conj().T @ u - vh.conj().T * s:
        assert abs(gap).max() <= 2e-7 * expected[0]
    for vectors in u, vh.T:
        np.testing.assert_allclose(vectors.conj().T @ vectors, np.eye(len(s)), atol=1e-7)


def make_diagonal(*first, size=1200):
    return sp.diags_array(np.r_[first, np.linspace(0.1, 0, size - len(first))]).tocsr()


@pytest.mark.parametrize("scale", SCALES)
def test_every_op_holds_at_any_scale(scale, rng):
    x, y = random(rng, (60, 8)) + 1, random(rng, 60)
    centred, square = x - x.mean(0), x.T @ x
    assert_triplets(oc.svd(x * scale, 3, True), centred * scale, np.linalg.svdvals(centred) * scale)
    w = oc.eigh(square * scale, 2)[0].compute()
    np.testing.assert_allclose(w / scale, np.linalg.eigvalsh(square)[:-3:-1])
    fit, q, r = oc.compute(oc.lstsq(x * scale, y), *oc.qr(x * scale), max_tile=20)
    np.testing.assert_allclose(fit * scale, np.linalg.lstsq(x, y)[0])
    np.testing.assert_allclose(q @ (r / scale), x, atol=1e-13)


@pytest.mark.parametrize("scale", [1e-170, 1e-85, 1e150])
def test_iterations_hold_at_any_scale(scale):
    a = make_diagonal(9, 5) * scale
    np.testing.assert_allclose(oc.eigh(a, 2)[0].compute() / scale, [9, 5])
    assert_triplets(oc.svd(a, 2), a, np.array([9, 5]) * scale)


@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(("shape", "mean"), [((3000, 40), 1e7), ((20, 90), 1e13)])
def test_means_far_above_the_deviations_cost_no_digits(shape, mean, kind, rng):
    x = rng.standard_normal(shape) + mean
    x[:, 0], x[:, 1] = 1.1e150, rng.random(len(x)) < 0.1
    centred = x - x[0]
    centred -= centred.mean(0)
    assert_triplets(oc.svd(kind(x), 2, center=True), centred, np.linalg.svdvals(centred))


@pytest.mark.integration
def test_a_sparse_matrix_with_one_large_mean_is_iterated_on(rng):
    x = sp.random_array((600, 300), density=0.02, rng=rng).toarray() * 0.9 ** np.arange(300)
    x[:, 7] = 1e9 + rng.random(600)
    centred = x - x.mean(0)
    assert_triplets(oc.svd(sp.csr_array(x), 2, True), centred, np.linalg.svdvals(centred))


@pytest.mark.parametrize(("shape", "dtype"), [((90, 30), "float64"), ((270, 300), "complex128")])
def test_squares_hide_no_singular_value(shape, dtype, rng):
    x = random(rng, shape, dtype) * 0.9 ** np.arange(shape[1])
    x[:, 3] *= 1e9
    assert_triplets(oc.svd(x, 4), x, np.linalg.svdvals(x))


@pytest.mark.integration
def test_a_stored_basis_finds_hidden_singular_values_too(monkeypatch):
    monkeypatch.setattr(Passes, "fits", lambda *_: False)
    a = make_diagonal(1e9, 50, size=300)
    assert_triplets(oc.svd(a, 2), a, np.array([1e9, 50]))


def test_a_small_eigenvalue_is_judged_by_its_own_size():
    w = oc.eigh(make_diagonal(1e9, 0.2, 0.15), 3)[0].compute()
    np.testing.assert_allclose(w, [1e9, 0.2, 0.15], rtol=1e-4)


@pytest.mark.parametrize("size", [20, 1200])
@pytest.mark.parametrize("find", [oc.svd, oc.eigh])
def test_values_that_rounding_hides_are_refused(find, size):
    a, position = make_diagonal(1e20, 3, 2, size=size), int(find is oc.svd)
    with pytest.raises(oc.ConvergenceError, match=r"lost to rounding; scale.*a k of 1$") as caught:
        find(a, 3)
    assert caught.value.reached[position][0].item() == pytest.approx(1e20)
    assert find(a, 1)[position].item() == pytest.approx(1e20)


@pytest.mark.parametrize("values", [[7] * 30, [7, 7, 3], []], ids=["repeated", "rank 3", "zero"])
def test_repeated_values_are_found_as_often_as_they_occur(values):
    diagonal = np.r_[values, np.zeros(1100 - len(values))]
    a = sp.diags_array(diagonal).tocsr()
    w, v = oc.compute(*oc.eigh(a, 12))
    np.testing.assert_allclose(w, diagonal[:12], atol=1e-12)
    np.testing.assert_allclose(v.T @ v, np.eye(12), atol=1e-12)
    assert_triplets(oc.svd(a[:300, :300], 12), a[:300, :300], diagonal)


def test_a_value_just_above_a_cluster_is_not_missed():
    a = sp.diags_array(np.r_[np.ones(49_999), 1 + 3e-6]).tocsr()
    assert oc.eigh(a, 1)[0].item() == pytest.approx(1 + 3e-6, abs=1e-7)


@pytest.mark.parametrize(
    ("size", "large"),
    [(30, 1e9), (2000, 1e9), pytest.param(50_000, 9, marks=pytest.mark.integration)],
)
def test_one_entry_that_is_not_symmetric_is_refused(size, large):
    a = make_diagonal(large, size=size) + sp.csr_array(([0.001], ([3], [25])), shape=(size, size))
    with pytest.raises(oc.OutcoreError, match=r"not symmetric.*\(a \+ a.conj\(\).T\) / 2"):
        oc.eigh(a, 1)
    assert oc.eigh((a + a.conj().T) / 2, 1)[0].item() == pytest.approx(large)


def test_symmetry_is_hermitian_and_allows_for_rounding(rng):
    b = random(rng, (40, 40), "complex64")
    with pytest.raises(oc.OutcoreError, match="not Hermitian"):
        oc.eigh(b + b.T, 1)
    a = b * rng.random(40, "float32") @ b.conj().T
    assert (a != a.conj().T).any()
    for each in a, a.astype(complex):
        assert oc.eigh(each, 1)[0].item() == pytest.approx(np.linalg.eigvalsh(a)[-1], rel=1e-6)


def test_least_squares_judges_the_rank_with_scaled_columns():
    t = 4.1e9 + 200 * np.arange(60)
    x, y = np.column_stack([t, np.ones(60)]), 3 * np.arange(60)
    assert oc.lstsq(x, y)[0].item() == pytest.approx(0.015, rel=1e-9)
    ours, theirs = oc.compute(*np.linalg.lstsq(oc.asarray(x), y)), np.linalg.lstsq(x, y)
    np.testing.assert_allclose(ours[0], theirs[0])
    assert ours[2] == theirs[2] == 1


@pytest.mark.parametrize("ridge", [0, 2.0])
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_least_squares_and_qr_hold_for_badly_scaled_columns(dtype, ridge, rng):
    x, y = random(rng, (80, 7), dtype), random(rng, 80)
    scales = 10.0 ** rng.permutation(np.linspace(-150, 150, 7))
    fit, q, r = oc.compute(oc.lstsq(x * scales, y, ridge), *oc.qr(x * scales), max_tile=20)
    expected = np.linalg.solve(x.conj().T @ x + np.diag(ridge / scales**2), x.conj().T @ y)
    np.testing.assert_allclose(fit * scales, expected, rtol=1e-10)
    np.testing.assert_allclose(q @ (r / scales), x, atol=1e-13)


@pytest.mark.parametrize("power", [4, 8, 12, 16, 75, 150])
def test_least_squares_with_badly_scaled_rows_is_right_or_refused(power, rng):
    x, truth = random(rng, (80, 5)), random(rng, 5)
    weights = np.where(np.isin(np.arange(80), [30, 71]), 10.0**power, 1)[:, np.newaxis]
    fit = oc.lstsq(x * weights, x * weights @ truth)
    if power <= 12:
        np.testing.assert_allclose(fit.compute(max_tile=20), truth, atol=1e-6)
        return
    with pytest.raises(np.linalg.LinAlgError, match="rows"):
        fit.compute(max_tile=20)


def test_columns_that_only_single_precision_tells_apart_are_dependent(rng):
    x = random(rng, (50, 2), "float32")
    with pytest.raises(np.linalg.LinAlgError, match="rank 2"):
        oc.lstsq(np.column_stack([x, x.sum(1)]), random(rng, 50, "float32")).compute()


def test_a_shortest_solution_that_rounding_decides_is_refused(rng):
    t, y = 1e12 * random(rng, 60), random(rng, 60)
    with pytest.raises(np.linalg.LinAlgError, match="scale the columns alike"):
        oc.lstsq(np.column_stack([t, t, np.ones(60)]), y, shortest=True).compute()
    x = np.column_stack([t / 1e12, t / 1e12, np.ones(60)])
    np.testing.assert_allclose(oc.lstsq(x, y, shortest=True).compute(), np.linalg.lstsq(x, y)[0])


def test_a_wide_or_singular_system_has_a_shortest_solution(rng):
    x, y = random(rng, (3, 8)), random(rng, 3)
    np.testing.assert_allclose(oc.lstsq(x, y, shortest=True).compute(), scipy.linalg.pinv(x) @ y)
    with pytest.raises(np.linalg.LinAlgError, match="shortest"):
        np.linalg.solve(oc.asarray(np.ones((2, 2))), [2, 2]).compute()
    np.testing.assert_allclose(oc.lstsq(np.ones((2, 2)), [2, 2], shortest=True).compute(), 1)


@pytest.mark.integration
def test_the_calling_process_keeps_to_the_budget_on_a_cluster(client, tmp_path):
    a = oc.save(make_diagonal(9e4, size=400_000), tmp_path / "a.zarr")
    tracemalloc.start()
    try:
        w = oc.eigh(a, 1, client=client, memory="400MiB")[0].item()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert w == pytest.approx(9e4)
    assert peak < 0.6 * 400 * 2**20


def test_a_matrix_that_must_be_loaded_and_does_not_fit_is_refused():
    with pytest.raises(oc.BudgetError, match="lower k"):
        oc.eigh(oc.eye(4000), 2000, memory="64MiB")
    assert oc.eigh(oc.eye(4000), 1, memory="64MiB")[0].item() == pytest.approx(1)


def test_a_checkpoint_notices_another_matrix(rng, tmp_path):
    def find():
        return oc.svd(oc.open(tmp_path / "a.npy"), 1, checkpoint=tmp_path / "steps")

    x = random(rng, (30, 4))
    np.save(tmp_path / "a.npy", x)
    old = find()
    x[0, 0] = 100
    np.save(tmp_path / "a.npy", x)
    assert_triplets(find(), x, np.linalg.svdvals(x))
    with pytest.raises(oc.OutcoreError):
        old[0].compute()
