"""The loops over rows whose ids are in no order."""

import numpy as np
import pytest

from outcore.kernels.reductions.buckets import partition_rows
from outcore.kernels.reductions.declared import PROD


def test_a_product_has_the_same_bits_however_its_rows_are_cut():
    rng, segments, rows = np.random.default_rng(0), 500, 20_000
    ids = rng.integers(-1, segments, rows, np.int32)
    data = rng.normal(size=rows) * 2.0 ** rng.choice([0, 40, -40, 240, -260, 1000, -1060], rows)
    data[:6] = 0, 0, np.inf, -np.inf, np.nan, 5e-324
    whole, cut = (PROD.start((segments, 1), data.dtype) for _ in range(2))
    PROD.absorb_rows(whole, data[:, None], ids, 0)
    for top in range(0, rows, 400):  # With fewer rows than segments, mantissas are kept tidy.
        PROD.absorb_rows(cut, data[top : top + 400, None], ids[top : top + 400], 0)
    np.testing.assert_array_equal(whole[0], cut[0])
    is_ordinary = np.isfinite(cut[0]) & (cut[0] != 0)
    assert is_ordinary.sum() > 450
    np.testing.assert_array_equal(whole[1][is_ordinary], cut[1][is_ordinary])


@pytest.mark.parametrize(
    ("dtype", "shape"), [("f8", ()), ("f8", (3,)), ("c16", ()), ("i1", ()), ("f2", (2, 2))]
)
def test_rows_keep_their_order_within_buckets(dtype, shape):
    rng = np.random.default_rng(0)
    ids = rng.integers(-1, 40, 300, np.int32)
    rows = rng.integers(0, 100, (600, *shape)).astype(dtype)[::2]
    moved, places, edges = partition_rows(ids, rows, 3, 6)
    order = np.argsort(ids >> 3, kind="stable")[np.count_nonzero(ids < 0) :]
    np.testing.assert_array_equal(moved, rows[order], strict=True)
    np.testing.assert_array_equal(places, ids[order] & 7)
    np.testing.assert_array_equal(edges, np.searchsorted(ids[order] >> 3, range(7)))
    assert not len(partition_rows(ids | -1, rows, 3, 6)[0])
