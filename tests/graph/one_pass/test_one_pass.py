"""Products and reductions of one input read it once, and give what NumPy gives."""

from unittest.mock import patch

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.special
import zarr
from declared_reads import check_declarations

import outcore as oc
from helpers import dense, random
from outcore.graph.core import cost
from strict_runs import send_stages, shuffle_tasks


def read_slowly():
    """Plan for a disk so slow that even a small input is worth a pass."""
    return patch.object(cost, "READ_BYTES_PER_SECOND", 1e5)


def with_gradients(loss_of, by_hand):
    """The loss and its gradients: by `oc.grad` for tensors, and `by_hand` for arrays."""

    def results(x, y, w):
        loss = loss_of(x, y, w)
        return loss, *(oc.grad(loss, [w]) if isinstance(w, oc.Tensor) else [by_hand(x, y, w)])

    return results


def cross_entropy(x, y, w):
    z = x @ w
    top = z.max(1)
    return (np.log(np.exp(z - top[:, None]).sum(1)) + top - (z * y).sum(1)).mean()


def impute_and_project(x, y, w):
    filled = np.where(x.real > 1, x.mean(1, keepdims=True), x)
    return filled @ w, abs(filled).max(1)


def unpack_and_project(x, y, w):
    codes = (abs(x) * 40).astype("uint8")[:, :, None] >> np.uint8([0, 2, 4, 6]) & 3
    dosages = codes.reshape(x.shape[0], -1)[:, :-3].astype("float64")
    return dosages @ np.concatenate([w, w, w, w[3:]]), dosages.var(1)


def refit(x, y, w):
    residual = x - y @ w.T
    return (abs(residual) ** 2).sum(), residual @ w, y.T @ residual


def filter_rows(x, y, w):
    kept = np.arange(len(x)) % 7 > 0
    x, y = x[kept], y[kept]
    return (x.T @ np.tanh(x @ w - y),)


def descend(x, y, w):
    for _ in range(3):
        w = w - x.T @ np.tanh(x @ w - y) / x.size
    return (w,)


# Each takes a tall `x`, `y` with its rows and `w` with its columns, and needs so many passes.
COMPOSITIONS = {
    "logistic": (
        with_gradients(
            lambda x, y, w: np.logaddexp(0, -y[:, 0] * (x @ w[:, 0])).sum(),
            lambda x, y, w: x.T @ (-y * scipy.special.expit(-y * (x @ w)) * [1, 0, 0]),
        ),
        1,
    ),
    "softmax": (
        with_gradients(
            cross_entropy,
            lambda x, y, w: x.T @ (scipy.special.softmax(x @ w, 1) - y) / len(y),
        ),
        1,
    ),
    "normal_equations": (lambda x, y, w: (x.conj().T @ x, x.T @ y, x.mean(0), x.var(0)), 1),
    "both_sides": (lambda x, y, w: (x @ w, y.T @ x, x.sum(1), x.sum(0)), 1),
    "transposed": (lambda x, y, w: (w.T @ x.T, (x.T * y[:, 0]).sum(1)), 1),
    "positions": (lambda x, y, w: (np.argmax(x.real, 0), np.argmin((x @ w).real, 1)), 1),
    "target_column": (lambda x, y, w: (x[:-9, 1:].T @ (x[:-9, 1:] @ w[1:, 0] - y[9:, 0]),), 1),
    "filtered": (filter_rows, 1),
    "imputed": (impute_and_project, 1),
    "unpacked": (unpack_and_project, 1),
    "residual": (refit, 1),
    "centred": (lambda x, y, w: ((c := x - x.mean(0)).T @ (c @ w), abs(c).max(0)), 2),
    "iterated": (descend, 3),
}
SPARSE = ("logistic", "softmax", "normal_equations", "both_sides", "transposed", "iterated")


def draw(rows, columns, dtype="float64"):
    rng = np.random.default_rng(rows)
    return [random(rng, shape, dtype) for shape in ((rows, columns), (rows, 3), (columns, 3))]


def store(folder, kind, x):
    if kind == "chunked":
        chunks = x.shape[0] // 9, x.shape[1] // 2 + 1
        zarr.create_array(folder / "x.zarr", data=x, chunks=chunks, compressors=None)
        return oc.open(folder / "x.zarr")
    np.save(folder / "x.npy", x)
    return oc.open(folder / "x.npy")


def assert_shared_and_right(results_of, stored, arrays, **options):
    tensors = results_of(stored, *map(oc.asarray, arrays[1:]))
    with shuffle_tasks(0), send_stages(), check_declarations():
        assert any(each.dtype == "uint8" for each in oc.plan(*tensors, **options).stages)
        found = oc.compute(*tensors, **options)
    for ours, theirs in zip(found, results_of(*arrays), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(dense(ours), theirs, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("memory", ["256MiB", "4GiB"])
@pytest.mark.parametrize("name", COMPOSITIONS)
def test_a_large_input_is_read_once_a_round(name, memory, tmp_path):
    def make_empty(name, shape):
        np.lib.format.open_memmap(tmp_path / f"{name}.npy", "w+", "float64", shape)
        return oc.open(tmp_path / f"{name}.npy")

    x, y = make_empty("x", (4_000_000, 300)), make_empty("y", (4_000_000, 3))
    results_of, passes = COMPOSITIONS[name]
    plan = oc.plan(*results_of(x, y, oc.asarray(np.ones((300, 3)))), memory=memory, threads=2)
    assert plan.bytes_read < 1.1 * passes * x.nbytes
    assert plan.bytes_written < 0.06 * x.nbytes


@pytest.mark.parametrize("kind", ["flat", "chunked"])
@pytest.mark.parametrize("name", COMPOSITIONS)
@read_slowly()
def test_a_pass_gives_what_numpy_gives(name, kind, tmp_path):
    arrays = draw(403, 21)
    options = {"threads": 2, "max_tile": 37 if kind == "flat" else None}
    assert_shared_and_right(
        COMPOSITIONS[name][0], store(tmp_path, kind, arrays[0]), arrays, **options
    )


@pytest.mark.parametrize("name", SPARSE)
def test_a_sparse_input_shares_its_tiles(name, tmp_path):
    x, y, w = draw(1500, 60)
    x[abs(x) < 1] = x[500:900] = 0
    stored = oc.save(sp.csr_array(x), tmp_path / "x.zarr", max_tile=200)
    with read_slowly():
        assert_shared_and_right(COMPOSITIONS[name][0], stored, [x, y, w], threads=2)


@pytest.mark.parametrize("name", ["normal_equations", "both_sides", "residual"])
@read_slowly()
def test_complex_results(name, tmp_path):
    arrays = draw(403, 21, "complex128")
    stored = store(tmp_path, "flat", arrays[0])
    assert_shared_and_right(COMPOSITIONS[name][0], stored, arrays, threads=2)


@read_slowly()
def test_a_file_in_column_order_is_cut_into_columns(tmp_path):
    x, y, w = draw(403, 21)
    stored = store(tmp_path, "flat", np.asfortranarray(x.T)).T
    assert_shared_and_right(COMPOSITIONS["softmax"][0], stored, [x, y, w], threads=2)


@read_slowly()
def test_integers_stay_exact_and_checked(tmp_path):
    x, y, w = (np.int64(2**25 * each) for each in draw(403, 21))
    stored = store(tmp_path, "flat", x)
    found = oc.compute(stored @ w, stored.T @ y, stored.T @ stored, stored.sum(0), threads=2)
    for ours, theirs in zip(found, (x @ w, x.T @ y, x.T @ x, x.sum(0)), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    for too_large in (stored @ (w << 20), stored.T @ (y << 20)):
        with pytest.raises(oc.OutcoreError, match="matmul: a value does not fit"):
            oc.compute(too_large, stored.sum(0), threads=2)


@read_slowly()
def test_a_product_that_two_rounds_need_has_the_same_bits_in_both(tmp_path, rng):
    x, w, h = (random(rng, shape, "float32") for shape in ((1203, 1203), (1203, 70), (70, 1203)))
    residual = (stored := store(tmp_path, "flat", x)) - oc.matmul(w, h)
    matches = (residual == residual.max(0)).sum(0)
    assert oc.compute(matches, stored.sum(0), memory="256MiB", threads=2)[0].min() >= 1


def test_a_generated_matrix_is_evaluated_once():
    points, entries = np.linspace(0, 1, 1500), []

    def kernel(a, b):
        entries.append(len(a) * len(b))
        return np.exp(-abs(a[:, None] - b))

    matrix = oc.pairwise(kernel, points)
    entries.clear()
    twice, (nearest, _) = matrix.T @ (matrix @ points), oc.topk(matrix, 2, 0)
    found = oc.compute(twice, nearest, threads=2)
    assert sum(entries) == matrix.size
    expected = kernel(points, points)
    np.testing.assert_allclose(found[0], expected @ (expected @ points))
    np.testing.assert_array_equal(found[1], np.sort(expected, 0)[:-3:-1])


def test_a_large_result_does_not_hold_up_the_small_ones(tmp_path):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "float64", (4_000_000, 100))
    x = oc.open(tmp_path / "x.npy")
    results = x @ np.ones((100, 100)), x @ np.ones(100), x.sum(0), x.T @ x
    plan = oc.plan(*results, memory="512MiB", threads=2)
    assert plan.bytes_read < 2.1 * x.nbytes
    assert plan.bytes_written < 1.1 * x.nbytes
