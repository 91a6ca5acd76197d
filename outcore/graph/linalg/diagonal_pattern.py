"""The pattern of a sparse diagonal matrix, which is known exactly for any tiling."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from outcore.base.pattern import Pattern, subdivide
from outcore.base.regions import Grid, meet, shift


@dataclass(frozen=True, eq=False)
class DiagonalPattern(Pattern):
    """A matrix with entries only on diagonal `k`, of which any region is cheap to make."""

    k: int

    @staticmethod
    def count_on(grid: Grid, k: int) -> DiagonalPattern:
        """Count the places of diagonal `k` in each tile of `grid`."""
        rows = meet(range(grid.shape[0]), shift(range(grid.shape[1]), -k))
        cuts = np.union1d(grid.edges(0), grid.edges(1) - k)
        cuts = cuts[(cuts >= rows.start) & (cuts <= rows.stop)]
        firsts = cuts[:-1], cuts[:-1] + k
        tiles = tuple(np.searchsorted(grid.edges(a), firsts[a], "right") - 1 for a in (0, 1))
        counts = sp.coo_array((np.diff(cuts), tiles), shape=grid.counts)
        return DiagonalPattern(grid, Pattern.of(grid, counts).counts, k)

    @cached_property
    def T(self) -> Pattern:
        return self.count_on(self.grid.select((1, 0)), -self.k)

    def regrid(self, grid: Grid) -> Pattern:
        return Pattern(grid, self.count_on(grid, self.k).counts)

    def __add__(self, other: Pattern) -> Pattern:
        """Tile the sum as the other matrix is tiled, so that each of its tiles is read once."""
        starts, tile = list(other.grid.starts), other.grid.tile
        if min(tile) > (most := max(1, self.most, other.most)):
            # The diagonal would outweigh the other matrix's tiles, so those are cut into bands.
            starts[0] = subdivide(starts[0], self.grid.shape[0], most)
        grid = Grid(self.grid.shape, tuple(starts))
        return Pattern.of(grid, self.regrid(grid).counts + other.regrid(grid).counts)

    __radd__ = __add__
