"""Everyday expressions, each written once for outcore and its peer wherever both can read it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg

import outcore as oc
from workloads.drawn_inputs import Draw


class Row(NamedTuple):
    """`expression` takes the operands from files, and then the `extras` from memory."""

    operands: Callable
    expression: Callable
    extras: Callable = lambda draw, x: []
    peer: Callable | None = None  # By default, it is the expression itself.
    share: float = 1  # The expression needs this much of its files.
    through: str = "Python"  # A command's expression takes paths, and gives its arguments.


def one(draw):
    return draw.matrices()


def two(draw):
    return draw.matrices(2)


def halved(make):
    """Leave room in the budget for a result that is as large as the operand."""
    return lambda draw: make(Draw(draw.rng, draw.size // 2))


def tall(draw):
    return draw.matrices(kinds=["tall", "thin"], most=256)


def vector(axis):
    return lambda draw, x: [draw.values((x.shape[axis],), x.dtype)]


def few_columns(draw, x):
    return [draw.values((x.shape[1], min(draw.between(4, 32), x.shape[1] // 2)), x.dtype)]


def some_rows(draw, x):
    return [draw.rng.integers(x.shape[0], size=max(1, x.shape[0] // 100))]


def mask_of_rows(draw, x):
    return [draw.rng.random(len(x)) < 0.5]


def labels(draw, x):
    return [draw.rng.permutation(len(x)) % min(len(x) // 4, draw.between(10, 1000))]


def with_sorted_ids(draw):
    (x,) = tall(draw)
    return [x, np.arange(len(x), dtype=np.int32) // draw.between(8, 100)]


def add_by_label(x, ids):
    sums = np.zeros((ids.max() + 1, x.shape[1]), x.dtype)
    np.add.at(sums, ids, x)
    return sums


def multiply_runs(x, ids):
    return np.multiply.reduceat(x, np.flatnonzero(np.diff(ids, prepend=-1)))


def sparse_and_columns(draw):
    (x,) = draw.sparse()
    return [x, draw.values((x.shape[1], 8), x.dtype)]


def softmax(x):
    powers = np.exp(x - x.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


def area_mean(field):
    return field.weighted(np.cos(np.deg2rad(field.lat))).mean(["lat", "lon"])


ROWS = {
    "sum": Row(one, lambda x: x.sum()),
    "row-sums": Row(one, lambda x: x.sum(1)),
    "column-means": Row(one, lambda x: x.mean(0)),
    "column-deviations": Row(one, lambda x: x.std(0)),
    "row-variances": Row(one, lambda x: x.var(1)),
    "column-maxima": Row(one, lambda x: x.max(0)),
    "row-ranges": Row(one, lambda x: x.max(1) - x.min(1)),
    "row-argmax": Row(one, lambda x: x.argmax(1)),
    "column-argmin": Row(one, lambda x: x.argmin(0)),
    "row-norms": Row(one, lambda x: np.linalg.norm(x, axis=1)),
    "any-nan": Row(one, lambda x: np.isnan(x).any()),
    "nanmean": Row(one, lambda x: np.nanmean(x, 0)),
    "count-above": Row(one, lambda x: (x > 1).sum(0)),
    "mean-where": Row(one, lambda x: np.where(x > 1, x, 0).mean(1)),
    "clipped-mean": Row(one, lambda x: np.clip(x, 0.7, 1.3).mean(0)),
    "log-sum-exp": Row(one, lambda x: np.log(np.exp(x).sum(1))),
    "entropy": Row(one, lambda x: -(x * np.log(x)).sum()),
    "weighted-mean": Row(one, lambda x, w: np.average(x, 0, w), vector(0)),
    "largest-step": Row(one, lambda x: abs(x[1:] - x[:-1]).max(0)),
    "distances": Row(two, lambda x, y: ((x - y) ** 2).sum(1)),
    "distances-to-one": Row(one, lambda x, v: np.sqrt(((x - v) ** 2).sum(1)), vector(1)),
    "absolute-error": Row(two, lambda x, y: abs(x - y).mean()),
    "row-dots": Row(two, lambda x, y: np.einsum("ij,ij->i", x, y)),
    "blend": Row(two, lambda x, y: 0.9 * x + 0.1 * y),
    "standardize": Row(halved(one), lambda x: (x - x.mean(0)) / x.std(0)),
    "softmax": Row(halved(one), softmax),
    "row-cumsum": Row(halved(one), lambda x: np.cumsum(x, 1)),
    "column-cumsum": Row(halved(one), lambda x: np.cumsum(x, 0)),
    "integer-means": Row(Draw.integers, lambda x: x.mean(0)),
    "integer-row-sums": Row(Draw.integers, lambda x: x.sum(1)),
    "integer-matches": Row(Draw.integers, lambda x: (x == 2).mean(1)),
    "first-rows": Row(one, lambda x: x[: len(x) // 2].std(0), share=0.5),
    "random-rows": Row(tall, lambda x, rows: x[rows], some_rows),
    "masked-mean": Row(one, lambda x, mask: x[mask].mean(0), mask_of_rows),
    "sums-by-label": Row(
        tall, lambda x, ids: oc.unsorted_segment_sum(x, ids, ids.max() + 1), labels, add_by_label
    ),
    "matrix-vector": Row(one, lambda x, v: x @ v, vector(1)),
    "vector-matrix": Row(one, lambda x, v: v @ x, vector(0)),
    "projection": Row(tall, lambda x, w: x @ w, few_columns),
    "gram": Row(tall, lambda x: x.T @ x),
    "covariance": Row(tall, lambda x: np.cov(x, rowvar=False)),
    "triangular-solve": Row(
        Draw.triangle,
        lambda t, b: oc.solve_triangular(t, b, lower=True),
        vector(0),
        lambda t, b: scipy.linalg.solve_triangular(t, b, lower=True),
    ),
    "batched-products": Row(lambda draw: draw.stacks(2), lambda a, b: a @ b),
    "batched-means": Row(lambda draw: draw.stacks(1), lambda a: a.mean((1, 2))),
    "batched-cholesky": Row(halved(Draw.positive_definite_stack), np.linalg.cholesky),
    "sparse-row-sums": Row(Draw.sparse, lambda s: s.sum(1)),
    "sparse-column-means": Row(Draw.sparse, lambda s: s.mean(0)),
    "sparse-row-maxima": Row(Draw.sparse, lambda s: s.max(1)),
    "sparse-counts": Row(Draw.sparse, lambda s: (s > 1).sum(0)),
    "sparse-logs": Row(Draw.sparse, lambda s: np.log1p(s).sum(0), peer=lambda s: s.log1p().sum(0)),
    "sparse-vector": Row(Draw.sparse, lambda s, v: s @ v, vector(1)),
    "sparse-random-rows": Row(Draw.sparse, lambda s, rows: s[rows], some_rows),
    "time-mean": Row(Draw.field, lambda f: f.mean("time"), through="xarray"),
    "time-deviation": Row(Draw.field, lambda f: f.std("time"), through="xarray"),
    "area-mean": Row(Draw.field, area_mean, through="xarray"),
    "monthly-means": Row(Draw.field, lambda f: f.groupby("time.month").mean(), through="xarray"),
    "convert": Row(one, lambda x: ["convert", x], peer=lambda x: x, through="command"),
    "segment-prod": Row(
        with_sorted_ids,
        lambda x, ids: ["segment-prod", x, ids, "-o"],
        peer=multiply_runs,
        through="command",
    ),
    "sparse-matmul": Row(
        sparse_and_columns,
        lambda s, w: ["sparse-matmul", s, w, "-o"],
        peer=lambda s, w: s @ w,
        through="command",
    ),
}
