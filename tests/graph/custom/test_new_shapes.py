"""`map_blocks` with `shape`, whose function changes or drops the whole axes."""

import numpy as np
import pytest
import scipy.sparse as sp

import outcore as oc

X = np.random.default_rng(0).random((7, 5, 6))


@pytest.mark.parametrize("max_tile", [None, 2])
@pytest.mark.parametrize(
    ("function", "whole_axes"),
    [
        (lambda b: np.median(b, 0), 0),
        (lambda b: np.median(b, (2, 0)), (2, 0)),
        (lambda b: np.sort(b, 1)[:, :2], 1),
        (lambda b: np.repeat(b, 3, -1), -1),
        (lambda b: b.reshape(len(b), -1), (1, 2)),
        (lambda b: b.max(0)[:, :3], (0, 2)),
        (lambda b: b.argmax(1, keepdims=True), 1),
        (lambda b: b[:, :0], 1),
        (np.median, (0, 1, 2)),
    ],
)
def test_whole_axes_change_or_go(function, whole_axes, max_tile):
    expected = function(X)
    found = oc.map_blocks(function, X, whole_axes=whole_axes, shape=expected.shape)
    np.testing.assert_array_equal(found.compute(max_tile=max_tile), expected, strict=True)


def test_operands_are_broadcast_and_may_be_empty():
    found = oc.map_blocks(np.dot, X[0], X[0, 0], whole_axes=1, shape=5)
    np.testing.assert_allclose(found.compute(max_tile=2), X[0] @ X[0, 0])
    empty = oc.asarray(X[0, :, :0]).map_blocks(lambda b: b.sum(1) + 1, whole_axes=1, shape=5)
    assert empty.compute().tolist() == [1] * 5


def test_a_sparse_matrix_is_scored_in_blocks_that_follow_its_entries():
    x = sp.random_array((40_000, 10**6), density=1e-5, format="csr", rng=0)
    weights = np.random.default_rng(0).random((10**6, 2))
    scores = oc.map_blocks(
        lambda b: b.to_scipy_sparse() @ weights, x, whole_axes=1, shape=(40_000, 2)
    )
    assert oc.plan(scores, threads=2).tasks < 20
    np.testing.assert_allclose(scores.compute(), x @ weights)


def test_tiles_are_sized_by_the_wide_operand():
    x = np.broadcast_to(oc.asarray(1.0), (10**5, 10**5))
    scores = oc.map_blocks(lambda b: np.median(b, 1), x, whole_axes=1, shape=len(x))
    plan = oc.plan(scores, memory="256MiB", threads=2)
    assert plan.threads == 2
    assert plan.peak_memory <= plan.memory


@pytest.mark.parametrize(
    ("function", "whole_axes", "shape", "message"),
    [
        (lambda b: b.sum(1), (), (7, 6), "name each axis that the function changes"),
        (lambda b: b.sum(1), 1, (7, 5), r"\(7, 5\) does not follow"),
        (lambda b: b.sum(1), 1, (7, 1, 1, 6), "does not follow"),
        (lambda b: b.sum(0), (0, 2), (5, 5), "does not tell which"),
        (lambda b: b.sum(1), 1, (7, -1), "give sizes from 0 up"),
        (lambda b: b.sum(1), 1, (7.0, 6), "give sizes from 0 up"),
        (lambda b: b.sum(1), 1, (7, 1, 6), r"shape \(7, 6\), where \(7, 1, 6\) was due"),
        (lambda b: b.sum(1), 1, None, "give shape="),
        (lambda b: (b - b.mean(0)).sum(1), 1, (7, 6), "changes with where its block is cut"),
    ],
)
def test_a_shape_that_does_not_fit_is_refused(function, whole_axes, shape, message):
    with pytest.raises(oc.OutcoreError, match=message):
        oc.map_blocks(function, X, whole_axes=whole_axes, shape=shape).compute()
