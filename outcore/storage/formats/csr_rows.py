"""Reading another program's CSR matrix in place, a band of rows at a time."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import scipy.sparse as sp

from outcore.base.pattern import MAX_SPARSE_EDGE, Pattern, balanced_starts
from outcore.base.regions import Grid, Region, Shape, ceil_div, index
from outcore.storage.formats.compressed import Compressed
from outcore.storage.source import Source, Triplets
from outcore.storage.tiles.sparse import index_dtype, view_as_csr
from outcore.storage.triplets.sort import canonical, sorting_bytes

_ROWS_AT_ONCE = 2**16


def cut_bands(matrix: Compressed, most: int) -> dict[str, np.ndarray]:
    """Check all the offsets, and cut the rows into bands of at most `most` entries or one row."""
    for vector in (matrix.values, *matrix.indices):
        vector.verify()
    rows, offsets, longest = [0], [0], 0
    for first, edges in matrix.read_offsets(None, _ROWS_AT_ONCE):
        longest = max(longest, int(np.diff(edges).max()))
        while True:
            fitting = first + int(edges.searchsorted(offsets[-1] + most, "right")) - 1
            stop = max(rows[-1] + 1, min(fitting, rows[-1] + MAX_SPARSE_EDGE))
            if stop >= first + len(edges) - 1:  # The band may go on in the next rows.
                break
            rows.append(stop)
            offsets.append(int(edges[stop - first]))
    return {"rows": np.array(rows), "offsets": np.array(offsets), "longest": np.array(longest)}


class CsrRows(Source):
    """A CSR `matrix` in the `bands` of `cut_bands`. Each read checks and orders its own indices."""

    sparse = True
    pattern: Pattern

    def __init__(self, matrix: Compressed, bands: Mapping[str, np.ndarray]) -> None:
        self.matrix, self.shape, self.dtype = matrix, matrix.shape, matrix.dtype
        self.label, self.location, self.untracked = matrix.label, matrix.location, matrix.untracked
        self.libraries, self._longest_row = matrix.libraries, int(bands["longest"])
        self._rows = np.append(bands["rows"], self.shape[0])
        self._offsets = np.append(bands["offsets"], matrix.count)
        grid = Grid(self.shape, (tuple(bands["rows"].tolist()), (0,)))
        self.pattern = Pattern.of(grid, np.diff(self._offsets)[:, None])
        self._sorted_at_once = min(2**15, self.pattern.most // 8 + 1)

    @property
    def grain(self) -> Shape:
        return 1, self.shape[1]

    def fingerprint(self) -> str:
        return self.matrix.fingerprint()

    def working_bytes(self, region: Region) -> int:
        matrix, bands = self.matrix, self.pattern.grid.touching(region)[0]
        entries = int(self._offsets[bands.stop] - self._offsets[bands.start])
        # The vectors may be converted, and are read whole even if only some columns are wanted.
        pairs = (matrix.values, self.dtype), (matrix.indices[0], self._index_dtype)
        converted = sum(vector.dtype.itemsize for vector, dtype in pairs if vector.dtype != dtype)
        spare = sum(dtype.itemsize for _, dtype in pairs) if len(region[1]) < self.shape[1] else 0
        sorting = sorting_bytes(self.dtype) * max(self._sorted_at_once, self._longest_row)
        return matrix.overhead + (converted + spare) * entries + sorting + 40 * len(region[0])

    @property
    def _index_dtype(self) -> np.dtype:
        return index_dtype(max(*self.shape, self.pattern.most))

    def fetched_bytes(self, region: Region) -> int:
        rows, (indices, offsets) = region[0], self.matrix.indices
        first, stop = np.interp([rows.start, rows.stop], self._rows, self._offsets).astype(int)
        spans = (self.matrix.values, first, stop), (indices, first, stop)
        return sum(
            int(min(x.size, ceil_div(stop, x.grain) * x.grain) - first // x.grain * x.grain)
            * x.dtype.itemsize
            for x, first, stop in (*spans, (offsets, rows.start, rows.stop + 1))
        )

    def read(self, region: Region, out: np.ndarray | None = None) -> sp.csr_array:
        (rows, columns), matrix, width = region, self.matrix, self.shape[1]
        ((_, offsets),) = matrix.read_offsets(rows, len(rows) + rows.start)
        span, vector = range(offsets[0], offsets[-1]), matrix.indices[0]
        if not span:
            return sp.csr_array((len(rows), len(columns)), dtype=self.dtype)
        indices = vector.read(span)
        indices = matrix.check_indices(indices, width, vector, span.start, self._index_dtype)
        values = matrix.values.read(span).astype(self.dtype, copy=False)
        offsets = (offsets - span.start).astype(indices.dtype)
        block = view_as_csr((values, indices, offsets), (len(rows), width))
        if not block.has_canonical_format:
            block = self._put_in_order(block, rows.start)
        return block if len(columns) == width else block[:, index(region)[1]]

    def _put_in_order(self, block: sp.csr_array, first_row: int) -> sp.csr_array:
        """Sort the rows and sum their duplicates as an import does, within the block's arrays."""
        offsets, kept, size = block.indptr, np.zeros_like(block.indptr), 0
        starts = balanced_starts(offsets, self._sorted_at_once, self._sorted_at_once)
        for start, stop in zip(starts, (*starts[1:], block.shape[0]), strict=True):
            own = slice(offsets[start], offsets[stop])
            rows = np.repeat(np.arange(start, stop) + first_row, np.diff(offsets[start : stop + 1]))
            found = Triplets(rows, block.indices[own], block.data[own])
            rows, columns, values = canonical(found, self.shape, self.label)
            own = slice(size, size := size + len(rows))
            block.indices[own], block.data[own] = columns, values
            kept[start + 1 : stop + 1] = own.start + rows.searchsorted(
                np.arange(start, stop) + first_row, "right"
            )
        return view_as_csr((block.data[:size], block.indices[:size], kept), block.shape)
