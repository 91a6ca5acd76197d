"""Working out a dense matrix only at the stored entries of a sparse block."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse as sp

from outcore.base import buffers
from outcore.base.regions import Region, Shape, count_pieces
from outcore.kernels.reductions.entries import locate_entries

# A product that BLAS computes whole is picked from in bands of this size.
BAND_ELEMENTS = 2**18
# BLAS is quicker than dot products once there is an entry for every so many elements.
FULL_FROM = 6


class Cells:
    """The entries of the block for `region`, in cells whose corners are multiples of `cell`.

    The entries of each cell stay in the order of their rows.
    """

    def __init__(self, block: sp.csr_array, region: Region, cell: Shape) -> None:
        self._region, self._order, starts = region, None, np.arange(min(1, block.nnz))
        self._places = [locate_entries(block, 0), block.indices]
        down, across = map(count_pieces, region, cell)
        if down * across > 1:
            rows, columns = (
                (places + np.int64(span.start % edge)) // edge
                for places, span, edge in zip(self._places, region, cell, strict=True)
            )
            # NumPy sorts narrow integers by their digits, which is several times as fast.
            cells = (rows * across + columns).astype(np.min_scalar_type(down * across))
            del rows, columns
            self._order = np.argsort(cells, kind="stable")
            self._places, cells = [x[self._order] for x in self._places], cells[self._order]
            starts = np.append(starts, np.flatnonzero(cells[1:] != cells[:-1]) + 1)
        self._starts = np.append(starts, block.nnz)
        self._lows = [np.minimum.reduceat(x, starts) for x in self._places]
        self._highs = [np.maximum.reduceat(x, starts) for x in self._places]

    def list_regions(self) -> Iterator[Region]:
        """Yield, for each cell that has entries, the smallest region that holds them."""
        ends = list(zip(self._region, self._lows, self._highs, strict=True))
        for at in range(len(self._starts) - 1):
            yield tuple(span[lows[at] : highs[at] + 1] for span, lows, highs in ends)

    def list_entries(self) -> Iterator[tuple[slice | np.ndarray, np.ndarray, np.ndarray]]:
        """Yield each cell's positions in the block's vectors, and its places in its region."""
        (rows, columns), (tops, lefts) = self._places, self._lows
        for at, some in enumerate(slice(*ends) for ends in pairwise(self._starts)):
            positions = some if self._order is None else self._order[some]
            yield positions, rows[some] - tops[at], columns[some] - lefts[at]


def count_sorting_bytes(entries: int, cells: int) -> int:
    """Bound what `Cells` holds for a block that has so many `entries` and `cells`."""
    return 24 * entries if cells == 1 else 56 * entries + 56 * min(entries, cells)


def cut_runs(rows: np.ndarray, elements: int) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Cut sorted `rows` into runs whose length times their distinct rows is at most `elements`.

    Each run comes with those distinct rows, and with the place of each entry's row among them.
    """
    is_first = np.diff(rows, prepend=-1) != 0
    distinct, ranks, start = rows[is_first], is_first.cumsum() - 1, 0
    lengths = np.unique(np.geomspace(1, elements, 2 * elements.bit_length()).astype(int))
    while start < len(rows):
        stops, first = np.minimum(start + lengths, len(rows)), ranks[start]
        stop = stops[(ranks[stops - 1] - first + 1) * (stops - start) <= elements][-1]
        yield slice(start, stop), distinct[first : ranks[stop - 1] + 1], ranks[start:stop] - first
        start = stop


def dot_rows(left: Any, right: Any, i: np.ndarray, j: np.ndarray) -> np.ndarray:
    """Return `(left[i] * right[j]).sum(1)`. A value's bits depend only on its own two rows."""
    from outcore.kernels.sparse import dots

    if len(j) and not 0 <= j.min() <= j.max() < right.shape[0]:  # The loops do not look.
        raise AssertionError("a sparse block has a column outside it")
    values = buffers.empty(i.shape, left.dtype)
    i, j = (np.require(x, j.dtype, ["C", "A"]) for x in (i, j))
    if sp.issparse(left):
        right = right.tocsr() if sp.issparse(right) else np.require(right, requirements="A")
        dots.multiply_sparse_rows(left.tocsr(), right, i, j, values)
    elif sp.issparse(right):
        dots.multiply_sparse_rows(right.tocsr(), np.require(left, requirements="A"), j, i, values)
    else:
        left, right = (np.require(x, requirements=["C", "A"]) for x in (left, right))
        dots.multiply_rows(left, right, i, j, values)
    return values


def pick_products(left: Any, right: Any, i: np.ndarray, j: np.ndarray) -> np.ndarray:
    """Return `(left @ right.T)[i, j]` for sorted `i`, by the quicker of two ways."""
    if sp.issparse(left) or sp.issparse(right) or FULL_FROM * len(i) < len(left) * len(right):
        return dot_rows(left, right, i, j)
    values, height = np.empty(len(i), left.dtype), max(1, BAND_ELEMENTS // len(right))
    for top in range(0, len(left), height):
        some = slice(*i.searchsorted(np.array([top, top + height], i.dtype)))
        values[some] = (left[top : top + height] @ right.T)[i[some] - top, j[some]]
    return values
