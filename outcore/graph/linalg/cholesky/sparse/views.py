"""L as a sparse matrix, read straight from a factor's records."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse as sp

from outcore.base.regions import Coord
from outcore.graph.core.footprint import count_slab_bytes
from outcore.graph.core.node import Node, Stage, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Reads
from outcore.graph.linalg.cholesky.parts import blame_store
from outcore.graph.linalg.cholesky.sparse import records
from outcore.graph.linalg.cholesky.sparse.blocking import Blocking
from outcore.graph.linalg.cholesky.sparse.records import CellStream
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout


@node
class LowerTiles(Stage):
    """Each tile is the non-zeros in some of a cell's columns."""

    factor: Node
    blocking: Blocking
    name = "lower"
    compiled = True

    def __post_init__(self) -> None:
        pattern = self.blocking.find_pattern()
        self.set_layout(Layout(pattern.grid, self.factor.dtype, True, pattern))

    def _find_cell(self, coord: Coord) -> range:
        table, (row, band) = self.blocking, coord
        group = np.searchsorted(table.group_columns, table.band_columns[band], side="right") - 1
        return table.find_cells(int(group), range(row, row + 1))

    def reads(self, coord: Coord) -> Reads:
        return CellStream(self.blocking, self.factor).list_reads(self._find_cell(coord))

    def working_bytes(self) -> int:
        cell = int(np.diff(self.blocking.value_starts).max()) * self.dtype.itemsize
        return cell + count_slab_bytes(self.factor) + records.count_index_bytes(self.blocking)

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        from outcore.kernels.supernodal.cells import compress

        rows, columns = self.layout.grid.region(coord)
        with blame_store(self.factor):
            cell = CellStream(self.blocking, self.factor).take(reader, self._find_cell(coord).start)
            vectors = compress(*cell, rows.start, len(rows), columns.start, columns.stop)
            if self.pattern and len(vectors[0]) > self.pattern.count(coord):
                raise IndexError("a cell has more entries than the table says")
        return sp.csr_array(vectors, shape=(len(rows), len(columns)))
