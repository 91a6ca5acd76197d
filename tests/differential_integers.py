"""Random integer sums and products near the limits of their dtype, checked with Python's integers.

A result that fits must be exact, and any other must be refused.
"""

import numpy as np
import pytest
import scipy.sparse as sp

import outcore as oc

DTYPES = "int8", "uint8", "int16", "int32", "uint32", "int64", "int64", "uint64"


def pick(rng, items):
    return items[rng.integers(len(items))]


def draw_integers(rng, shape, dtype, largest):
    """Integers up to about `largest` in size, of which many may be zero."""
    limits = np.iinfo(dtype)
    high = min(limits.max, max(1, int(largest)))
    low = -high if limits.min and rng.random() < 0.7 else 0
    values = rng.integers(low, high, shape, dtype, endpoint=True)
    return values * (rng.random(shape) < pick(rng, (0.2, 1, 1)))


def by_segment(ufunc, x, ids, count):
    return np.array([ufunc.reduce(x[ids == at], 0, initial=ufunc.identity) for at in range(count)])


def scan_by_segment(ufunc, x, ids):
    return np.array([ufunc.reduce(x[: at + 1][ids[: at + 1] == i], 0) for at, i in enumerate(ids)])


def draw_reduction(rng, dtype, room, wrap):
    name, ufunc = pick(rng, (("sum", np.add), ("sum", np.add), ("prod", np.multiply)))
    shape, axis, count = tuple(rng.integers(1, 40, 2)), int(rng.integers(2)), 3
    terms = pick(rng, (shape[axis], shape[0] / count + 1))
    x = draw_integers(rng, shape, dtype, room / terms if name == "sum" else room ** (1 / terms))
    ids, t, exact = rng.integers(0, count, shape[0]), wrap(x), x.astype(object)
    order = np.sort(ids)
    return pick(
        rng,
        [
            (getattr(t, name)(axis, dtype), ufunc.reduce(exact, axis)),
            (getattr(np, f"cum{name}")(t, axis, dtype), ufunc.accumulate(exact, axis)),
            (
                getattr(oc, f"segment_{name}")(t, order, count),
                by_segment(ufunc, exact, order, count),
            ),
            (
                getattr(oc, f"unsorted_segment_{name}")(t, ids, count),
                by_segment(ufunc, exact, ids, count),
            ),
            (
                getattr(oc, f"unsorted_segment_cum{name}")(t, ids, count),
                scan_by_segment(ufunc, exact, ids),
            ),
        ],
    )


def draw_product(rng, dtype, room, wrap):
    (rows, inner, columns), share = rng.integers(1, 40, 3), rng.random()
    a = draw_integers(rng, (rows, inner), dtype, (room / inner) ** share)
    b = draw_integers(rng, (inner, columns), dtype, (room / inner) ** (1 - share))
    c = draw_integers(rng, (inner, rows), dtype, (room / inner) ** 0.5)
    (a, b, c), (x, y, z) = map(wrap, (a, b, c)), (each.astype(object) for each in (a, b, c))
    return pick(
        rng,
        [
            (a @ b, x @ y),
            (oc.matmul(a, b, sparse=True), x @ y),
            (oc.sparse_matmul(a, b), x @ y),
            (c.T @ c, z.T @ z),
            (np.einsum("ij,jk->ki", a, b), (x @ y).T),
            (np.einsum("ij,ij->j", c, c), (z * z).sum(0)),
        ],
    )


def check_integer_case(seed, client=False):
    """Run the case that `seed` stands for."""
    rng = np.random.default_rng(seed)
    dtype = np.dtype(pick(rng, DTYPES))
    limits = np.iinfo(dtype)

    def wrap(array):
        return oc.asarray(sp.csr_array(array) if rng.random() < 0.4 else array)

    room = limits.max * 2 ** rng.uniform(0, 4)
    tensor, exact = pick(rng, (draw_reduction, draw_product))(rng, dtype, room, wrap)
    options = {"client": client, "progress": False, "max_tile": pick(rng, (None, 6, 16))}
    if limits.min <= exact.min() and exact.max() <= limits.max:
        result = tensor.todense().compute(**options)
        assert (result.dtype, result.tolist()) == (dtype, exact.tolist()), f"seed {seed}"
    else:
        with pytest.raises(oc.OutcoreError, match="does not fit"):
            tensor.compute(**options)
