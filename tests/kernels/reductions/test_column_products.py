"""The direct product of one column agrees with exact arithmetic, however its rows are cut."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

import outcore as oc
from outcore.base.errors import InvalidArgumentError
from outcore.kernels.reductions.column_products import ColumnProducts


def products(data, ids, segments, cuts=(), first=0):
    out = np.full(segments, -7, data.dtype)
    column = ColumnProducts(out, first)
    for start, stop in itertools.pairwise([0, *cuts, len(ids)]):
        assert column.add(data[start:stop], ids[start:stop])
    column.close()
    return out


def exact(data, ids, segments):
    totals = [Fraction(1)] * segments
    for value, segment in zip(data.tolist(), ids.tolist(), strict=True):
        totals[segment] *= Fraction(value)
    with np.errstate(over="ignore"):
        rounded = [math.inf * (1 if t > 0 else -1) if abs(t) >= 2**1024 else t for t in totals]
        return np.array([float(total) for total in rounded]).astype(data.dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("spread", [0.1, 31, 120])
@pytest.mark.parametrize(
    "steps", [(1,), (1, 1, 1, 3), (0, 0, 1), (0,) * 20 + (2,), (0,) * 700 + (1,)]
)
def test_any_lengths_gaps_and_sizes(dtype, spread, steps):
    rng = np.random.default_rng(0)
    ids = 2 + rng.choice(steps, 2100).cumsum()
    powers = rng.uniform(-spread, spread, len(ids))
    data = (rng.choice([-1, 1], len(ids)) * 2**powers).astype(dtype)
    data[rng.integers(0, len(ids), 2)] = 0
    segments = ids[-1] + 3
    expected, limits = exact(data, ids, segments), np.finfo(dtype)
    for cuts in ((), (1, 2, 700, 1212, 2099)):
        found = products(data, ids + 5, segments, cuts, first=5)
        np.testing.assert_allclose(found, expected, 99 * limits.eps, limits.smallest_subnormal)


@pytest.mark.parametrize(
    ("factors", "expected"),
    [
        ([0, 1, 1e30, 1e30], 0),
        ([0, np.inf], np.nan),
        ([np.nan, 2], np.nan),
        ([2.0**-120] * 10 + [2.0**120] * 10, 1),
        ([2.0**31] * 40 + [2.0**-31] * 40, 1),
        ([2.0**-31] * 16 + [2.0**31] * 16, 1),
    ],
)
def test_a_short_segment_among_others_keeps_its_range(factors, expected):
    data = np.array([1, 1, *factors, *[1] * 30], "float32")
    ids = np.array([0, 1, *[2] * len(factors), 3, *[4] * 29])
    np.testing.assert_array_equal(products(data, ids, 5), [1, 1, expected, 1, 1])


def test_every_descent_and_stray_id_is_refused():
    data, ordered = np.ones(1100, "float32"), np.arange(1100, dtype="int32")
    for row, change in itertools.product(range(1100), (-2, 2, 2000)):
        ids = ordered.copy()
        ids[row] += change
        assert not ColumnProducts(np.empty(1100, "float32"), 0).add(data, ids), (row, change)


@pytest.mark.parametrize("row", [0, 512, 1023, 1099])
@pytest.mark.parametrize("stray", [-(2**63), 2**63 - 1])
def test_an_id_that_wraps_is_refused(row, stray):
    ids = np.arange(1100) // 2 + 5
    ids[row] = stray
    assert not ColumnProducts(np.empty(550), 5).add(np.ones(1100), ids)


@pytest.mark.parametrize("change", [-(2**19), -2, 2, 2**19])
def test_disorder_is_found_at_and_between_the_borders_of_tiles(change):
    size, rng = 2**22, np.random.default_rng(0)
    data, ids = np.ones(size, "float32"), np.arange(size, dtype="int32") // 2 + 2**19
    borders = [2**18, 2**20, 2**21, 3 * 2**20]
    for row in [*(at + step for at in borders for step in (-1, 0, 1)), *rng.integers(1, size, 8)]:
        ids[row] += change
        with pytest.raises(InvalidArgumentError, match="not sorted"):
            oc.segment_prod(data, ids).compute(threads=2)
        ids[row] -= change
    assert (oc.segment_prod(data, ids).compute(threads=2) == 1).all()
