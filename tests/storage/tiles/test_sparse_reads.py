"""A sparse tile reads the same as a whole and by rows, however its vectors are aligned."""

import numpy as np
import pytest
import scipy.sparse as sp

from outcore.base.pattern import Pattern
from outcore.base.regions import Grid
from outcore.storage.files.locate import locate
from outcore.storage.tiles.layout import Layout
from outcore.storage.tiles.sparse import SparseStore


@pytest.mark.parametrize("dtype", ["bool", "int16", "float64", "complex128"])
@pytest.mark.parametrize("width", [900, 2**33])
@pytest.mark.parametrize(("entries", "planned"), [(0, 5), (700, 700), (701, 701), (700, 2001)])
def test_whole_tiles_and_rows_agree(dtype, width, entries, planned, tmp_path):
    at, shape = np.arange(entries), (40, width)
    matrix = sp.csr_array(((at + 1).astype(dtype), (at % 40, width - 1 - at)), shape)
    grid = Grid.regular(shape, shape)
    layout = Layout(grid, matrix.dtype, True, Pattern.of(grid, np.array([[planned]])))
    store = SparseStore(locate(tmp_path), layout, "job")
    store.write((0, 0), matrix)
    for rows in (range(40), range(3, 17)):
        block = store.read((rows, range(width)))
        assert all(each.flags.aligned for each in (block.data, block.indices, block.indptr))
        block.check_format()
        assert (block != matrix[rows.start : rows.stop]).nnz == 0
