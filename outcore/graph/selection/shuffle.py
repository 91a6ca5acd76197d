"""The two index vectors of a shuffle that is too long for the driver to work them out.

Tasks split the indices a chunk at a time. The driver only counts how many each chunk gives to each
band, which says where every piece belongs.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from outcore.base.regions import Coord, Grid, ceil_div
from outcore.graph.array.indexing import getitem
from outcore.graph.core import cost
from outcore.graph.core.footprint import footprint
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Node, Read, Stage, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Bound, Reads
from outcore.graph.selection.vectors import INDICES_IN_A_SLAB, SPLITTING_BYTES, split_shuffle
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout


@node
class SplitChunks(Stage):
    """Row 0 has each chunk's indices by band. Row 1 has the place of each index among all bands.

    In row 0, chunk `i` has its piece of band `j` from `cuts[i, j]` up to `cuts[i, j + 1]`.
    """

    indices: Node
    chunk: int
    cuts: np.ndarray
    name, slowness = "split_indices", 10 * cost.SIMPLE

    def __post_init__(self) -> None:
        grid = Grid.regular((2, self.indices.size), (2, self.chunk))
        self.set_layout(Layout(grid, self.indices.dtype, slab=(1, INDICES_IN_A_SLAB)))

    def reads(self, coord: Coord) -> Reads:
        return [Read(self.indices, (self.layout.grid.span(1, coord[1]),))]

    def working_bytes(self) -> int:
        reading = footprint(self.indices, (range(self.chunk),))
        return reading + SPLITTING_BYTES * self.chunk + self.cuts.nbytes

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        at, cuts = coord[1], self.cuts
        out[0], out[1] = split_shuffle(next(reader), cuts[at, :-1])
        # Before a piece come the earlier chunks' pieces of its band, and all of the earlier bands.
        shifts = cuts[:at, 1:].sum(0) + cuts[at + 1 :, :-1].sum(0)
        out[1] += np.repeat(shifts.astype(self.dtype), np.diff(cuts[at]))[out[1]]
        return out


@node
class BandIndices(Stage):
    """Each tile joins one band's pieces from all the chunks."""

    chunks: Node
    chunk: int
    cuts: np.ndarray
    band: int
    name, slowness = "join_indices", 1

    def __post_init__(self) -> None:
        grid = Grid.regular(self.chunks.shape[1:], (self.band,))
        self.set_layout(Layout(grid, self.chunks.dtype, slab=(INDICES_IN_A_SLAB,)))

    def reads(self, coord: Coord) -> Reads:
        count = len(self.layout.grid.span(0, coord[0]))
        share = min(1, (count + len(self.cuts) * self.chunks.grain[1]) / self.size)
        bounds = self.cuts[:, coord[0] : coord[0] + 2] + self.chunk * np.c_[: len(self.cuts)]
        listed = (Read(self.chunks, (range(1), range(a, b))) for a, b in bounds if a < b)
        return [Bound(self.chunks, (range(1), range(self.size)), share, listed=listed)]

    def working_bytes(self) -> int:
        piece = range(min(self.chunk, self.band))
        return footprint(self.chunks, (range(1), piece)) + self.cuts.nbytes + 512 * len(self.cuts)

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        filled = 0
        for _, piece in reader.regions():
            out[filled : filled + len(piece)] = next(reader)[0]
            filled += len(piece)
        return out


def split_in_tasks(
    planner: Planner, indices: np.ndarray, supplied: Node, ordered: np.ndarray, band: int
) -> tuple[Node, Node]:
    """Return lowered nodes for what `split_shuffle` gives with bands of `band` indices.

    Tasks read the `indices` from `supplied`, and `ordered` has them sorted.
    """
    chunk = INDICES_IN_A_SLAB * max(1, planner.memory // (4 * SPLITTING_BYTES * INDICES_IN_A_SLAB))
    starts, firsts = np.arange(0, len(indices), band), ordered[::band]
    shape = ceil_div(len(indices), chunk), len(starts) + 1
    planner.check_room("take", ordered.nbytes + 8 * shape[0] * shape[1])
    cuts = np.empty(shape, np.int64)
    # So many copies of a band's first index still belong to earlier bands.
    ties = starts - ordered.searchsorted(firsts)
    for at in range(len(cuts)):
        part = np.sort(indices[at * chunk : (at + 1) * chunk])
        below = part.searchsorted(firsts)
        tied = np.minimum(ties, part.searchsorted(firsts, "right") - below)
        cuts[at], ties = np.append(below + tied, len(part)), ties - tied
    planner.hold("take", cuts)
    chunks = planner.first_fitting([SplitChunks(supplied, chunk, cuts)])
    return planner.first_fitting([BandIndices(chunks, chunk, cuts, band)]), getitem(chunks, (1,))
