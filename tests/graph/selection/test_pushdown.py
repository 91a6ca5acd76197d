"""A selection moves toward the sources, so that only what it selects is computed."""

import numpy as np
import pytest
import scipy.sparse as sp

import outcore as oc
from cases import kernel
from helpers import dense, positive_definite, random

PICKED = [69999, 3, 65000]


def test_rows_of_a_huge_sparse_product_cost_those_rows():
    x = sp.random_array((70_000, 3), density=0.5, rng=0, format="csr")
    t = oc.asarray(x)
    rows = (t @ t.T)[PICKED]
    assert oc.plan(rows).bytes_written < 2**23
    np.testing.assert_allclose(dense(rows.compute()), (x[PICKED] @ x.T).toarray())


@pytest.mark.parametrize("key", [PICKED, np.s_[5:70_000:30_000], np.arange(70_000) % 30_000 == 7])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_selection_passes_through_a_chain(key, axis, rng):
    x, scale = random(rng, (70_000, 3)), random(rng, 70_000)

    def chain(product, kernel, scale):
        return np.tanh(product.T * scale + kernel).astype("float32")

    t, index = oc.asarray(x), (slice(None),) * axis + (key,)
    selected = chain(t @ t.T, oc.pairwise(kernel, t), scale)[index]
    assert oc.plan(selected).flops < 100 * selected.size
    a, b = (x, x[key]) if axis else (x[key], x)
    expected = chain(b @ a.T, kernel(a, b), scale[key] if axis else scale)
    np.testing.assert_allclose(selected.compute(), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("reduce", [np.sum, np.std, np.argmax])
def test_a_selection_passes_through_a_reduction(reduce, rng):
    x = random(rng, (70_000, 3))
    t = oc.asarray(x)
    selected = reduce(t @ t.T, axis=1)[[*PICKED, 3]]
    assert oc.plan(selected).flops < 2e7
    np.testing.assert_allclose(selected.compute(), reduce(x[[*PICKED, 3]] @ x.T, axis=1))


@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array])
def test_only_the_selected_columns_are_solved_for(kind, rng):
    a, u, v = positive_definite(rng, 50), random(rng, (50, 2)), random(rng, (70_000, 2))
    solved = oc.cho_factor(kind(a)).solve(oc.matmul(u, v.T))[10:, PICKED]
    assert oc.plan(solved).bytes_written < 2**20
    np.testing.assert_allclose(solved.compute(), np.linalg.solve(a, u @ v[PICKED].T)[10:])


def test_a_corner_of_a_gram_matrix_is_exactly_symmetric(rng):
    x = random(rng, (900, 70))
    t = oc.asarray(x)
    corner = (t @ t.T)[5:300, 5:300].compute(max_tile=100)
    np.testing.assert_array_equal(corner, corner.T)
    np.testing.assert_allclose(corner, x[5:300] @ x[5:300].T)


def test_a_selection_adds_no_pass_and_no_shuffle_of_a_large_operand(rng, tmp_path):
    x = oc.save(random(rng, (20_000, 50)), tmp_path / "x.npy")
    product, shuffled = x @ random(rng, (50, 4)), rng.permutation(20_000)[:9000]
    for tensors in ([product[:, 0], product[:, 3]], [product, product[7]], [x.sum(1)[shuffled]]):
        plan = oc.plan(*tensors)
        assert plan.bytes_read < 1.3 * x.nbytes
        assert plan.bytes_written < 0.2 * x.nbytes


def draw_key(rng, size):
    start, stop = sorted(rng.integers(0, size + 1, 2).tolist())
    keys = [
        slice(start, stop, int(rng.integers(1, 4))),
        slice(stop, start, -int(rng.integers(1, 4))),
        rng.integers(0, size, rng.integers(1, size + 3)),
        rng.random(size) < rng.random(),
        slice(size - 1, size),
    ]
    return keys[rng.integers(len(keys))]


@pytest.mark.parametrize("seed", range(40))
def test_random_selections_agree_with_numpy(seed):
    rng = np.random.default_rng(seed)
    a, b, w = random(rng, (2, 14, 3)), random(rng, (3, 14)), random(rng, (14, 1))
    s = sp.random_array((14, 14), density=0.1, rng=rng, format="csr")

    def build(a, b, w, s):
        product = a @ b
        steps = [
            product * w + product.sum(1, keepdims=True),
            (product[0] @ product[0]).T - w.T,
            np.broadcast_to(product.max(0), (3, 14, 14)),
            s * product[1] + s @ s,
            (s @ s.T) * w,
            product.transpose(2, 0, 1)[:, None] ** 2,
        ]
        keys, results = np.random.default_rng(seed), []
        for _ in range(2):
            x = steps[seed % len(steps)]
            for axis in keys.integers(0, x.ndim, 3):
                x = x[(slice(None),) * axis + (draw_key(keys, x.shape[axis]),)] if x.size else x
            results.append(x)
        return results[: 1 + seed // len(steps) % 2]

    tensors = build(*map(oc.asarray, (a, b, w, s)))
    for result, right in zip(oc.compute(*tensors), build(a, b, w, s.toarray()), strict=True):
        np.testing.assert_allclose(dense(result), right, atol=1e-12)
