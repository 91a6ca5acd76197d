import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from direct_imports import import_to

from outcore.base.errors import BudgetError
from outcore.base.pattern import MAX_SPARSE_EDGE
from outcore.base.regions import split, whole
from outcore.base.units import MiB
from outcore.storage.source import Entries, Triplets
from outcore.storage.triplets.loading import load_entries, loaded_bytes


class Listed(Entries):
    label = "listed"

    def __init__(self, shape, rows, columns, values, sparse=True):
        self.shape, self.sparse, self.dtype, self.count = shape, sparse, values.dtype, len(values)
        self.triplets = np.asarray(rows, np.int64), np.asarray(columns, np.int64), values

    def fingerprint(self):
        return "listed"

    def split(self, most):
        return split(range(self.count), most)

    def batches(self, memory, part=None):
        for span in split(part or range(self.count), 777):
            yield Triplets(*(array[span.start : span.stop] for array in self.triplets))

    def expected(self):
        return sp.coo_array((self.triplets[2], self.triplets[:2]), shape=self.shape).tocsr()


def skewed(shape, count, power, seed=0):
    random = np.random.default_rng(seed)
    rows, columns = ((random.random(count) ** power * size).astype(int) for size in shape)
    return Listed(shape, rows, columns, random.integers(-3, 4, count))


def assert_identical(found, expected):
    for name in ("indptr", "indices", "data"):
        np.testing.assert_array_equal(getattr(found, name), getattr(expected, name))


@pytest.mark.parametrize(
    ("shape", "count", "power", "most", "max_tile"),
    [
        ((3000, 500), 30000, 1, 1000, None),
        ((2000, 50000), 30000, 6, 900, None),
        ((3, 9000), 9000, 1, 200, None),
        ((90, 70), 3000, 2, 100, 16),
        ((12, 15), 100, 1, 1, None),
        ((3_000_000, 4), 200, 3, 50, None),
        ((1, 1), 9000, 1, 5, None),
        ((5, 7), 0, 1, 5, None),
        ((0, 7), 0, 1, 5, None),
        ((7, 0), 0, 1, 5, None),
    ],
)
def test_sparse_import(tmp_path, shape, count, power, most, max_tile):
    entries = skewed(shape, count, power)
    store = import_to(tmp_path / "a", entries, 1, most, max_tile)
    assert store.pattern.most <= most
    assert store.pattern.total == entries.expected().nnz
    assert max(store.layout.grid.tile) <= (max_tile or MAX_SPARSE_EDGE)
    assert {path.name for path in (tmp_path / "a").iterdir()} <= {"c", "zarr.json"}
    assert_identical(store.read(whole(shape)), entries.expected())
    assert_identical(load_entries(entries), entries.expected())


def test_narrow_matrices_keep_whole_rows_and_wide_ones_get_square_tiles(tmp_path):
    grids = [
        import_to(tmp_path / str(n), skewed((n, n), 32000, 1), 8 * MiB, 2000).layout.grid
        for n in (8000, 80000)
    ]
    assert grids[0].counts[1] == 1
    assert grids[1].counts[1] == 4


def test_huge_indices_and_empty_space(tmp_path):
    rows, columns = [2**33 + 5, 0, 2**31, 0], [3, 2**40 - 1, 2**33, 2**32]
    entries = Listed((2**34, 2**40), rows, columns, np.arange(1.0, 5))
    store = import_to(tmp_path / "a", entries, 8 * MiB, 100)
    for row, column, value in zip(*entries.triplets, strict=True):
        block = store.read((range(row, row + 1), range(2**40)))
        assert value == block.data[block.indices == column].item()
    assert sum(stat.size for stat in store.location.files().values()) < MiB


@pytest.mark.parametrize("max_tile", [None, 13])
def test_dense_import(tmp_path, max_tile):
    a = np.random.default_rng(0).normal(size=(70, 90))
    columns, rows = np.indices(a.T.shape).reshape(2, -1)
    entries = Listed(a.shape, rows, columns, a.ravel("F"), sparse=False)
    store = import_to(tmp_path / "a", entries, 1, 100, max_tile)
    np.testing.assert_array_equal(store.read(whole(a.shape)), a)


def test_memory_stays_within_the_budget(tmp_path):
    entries = skewed((40000, 40000), 600000, 4)
    tracemalloc.start()
    try:
        import_to(tmp_path / "a", entries, 4 * MiB, 2**18)
        assert tracemalloc.get_traced_memory()[1] < 4 * MiB
        load_entries(entries)
        assert tracemalloc.get_traced_memory()[1] < loaded_bytes(entries)
    finally:
        tracemalloc.stop()


def test_chunks_beyond_the_budget_are_refused(tmp_path):
    entries = skewed((4, 4), 4, 1)
    entries.overhead = 100 * MiB
    with pytest.raises(BudgetError, match="smaller chunks"):
        import_to(tmp_path / "a", entries, 64 * MiB, 100)
