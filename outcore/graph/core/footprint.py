"""The memory that reading a region of a node takes."""

from __future__ import annotations

import numpy as np

from outcore.base.regions import Region, Shape, extent, volume, whole
from outcore.base.units import KiB
from outcore.graph.core.needs import Need, choose_band, is_banded, list_needs
from outcore.graph.core.node import Fused, Leaf, Node, Stage
from outcore.graph.core.reads import get_fields

# A read of records holds the slabs at its two ends besides its result.
SLAB_BYTES = 256 * KiB


class Selective(Fused):
    """A fused node whose regions read different operands, or none at all."""

    def measure_operands(self, region: Region) -> tuple[int, int]:
        """Return the `split_footprint` of the costliest operands, for any region of this size."""

        def place(operand: Node) -> Region:
            if operand.sparse:
                return heaviest_region(operand)
            return whole(tuple(map(min, extent(region), operand.shape)))

        held, freed = zip(*(split_footprint(x, place(x)) for x in set(self.inputs)), strict=True)
        return max(held), max(freed)


def footprint(target: Node, region: Region, *, into: bool = False) -> int:
    """Return the most bytes that reading `region` holds. The buffer to read `into` is left out."""
    return sum(split_footprint(target, region, into=into))


def joint_footprint(*needs: Need) -> int:
    """Return the most bytes that reading some regions in turn holds, if all of them are kept."""
    held, freed = zip(*(split_footprint(*need) for need in needs), strict=True)
    return sum(held) + max(freed)


def split_footprint(target: Node, region: Region, *, into: bool = False) -> tuple[int, int]:
    """Return the bytes that live as long as the block, and those that are freed after the read."""
    if not volume(region) or not target.size:
        return 0, 0
    if into and not isinstance(target, Fused) and not target.sparse:
        return 0, _read_overhead(target, region)
    if (into or is_banded(target, region)) and not target.sparse:
        sizes = zip(region, choose_band(target, region), strict=True)
        first = tuple(span[:size] for span, size in sizes)
        return 0 if into else target.block_bytes(region), sum(_measure_blocks(target, first))
    return _measure_blocks(target, region)


def _measure_blocks(target: Node, region: Region) -> tuple[int, int]:
    blocks = list_needs(target, region)
    held = sum(n.working_bytes(r) if isinstance(n, Fused) else n.block_bytes(r) for n, r in blocks)
    others = [n.measure_operands(r) for n, r in blocks if isinstance(n, Selective)]
    # Blocks are read one at a time, so only the largest overhead counts.
    freed = [*(_read_overhead(*need) for need in blocks), *(size for _, size in others)]
    return held + sum(size for size, _ in others), max(freed)


def _read_overhead(target: Node, region: Region) -> int:
    # Joining several sparse tiles goes through coordinates, which triples them for a moment.
    joining = 3 * target.block_bytes(region) if target.sparse and _joins(target, region) else 0
    if isinstance(target, Leaf):
        return target.source.working_bytes(region) + joining
    if isinstance(target, Stage):
        slabs = 2 * min(target.tile_bytes, 2**20)
        return slabs + (target.tile_bytes + joining if target.sparse else 0)
    return 0


def _joins(target: Node, region: Region) -> bool:
    return target.pattern is not None and volume(target.pattern.grid.touching(region)) > 1


def heaviest_region(target: Node, box: Shape | None = None) -> Region:
    """Return the tile of a sparse node that can take the most bytes, once it is cut to `box`."""
    assert target.pattern is not None
    grid, counts, box = target.pattern.grid, target.pattern.counts.tocoo(), box or target.shape
    if not counts.nnz:
        return whole(tuple(map(min, grid.tile, box)))
    heights = np.minimum(np.diff(grid.edges(0)), box[0])[counts.row].astype(float)
    widths = np.minimum(np.diff(grid.edges(1)), box[1])[counts.col]
    most = int(np.argmax(3 * np.minimum(counts.data, heights * widths) + heights))
    tile = grid.region((int(counts.row[most]), int(counts.col[most])))
    return tuple(span[:size] for span, size in zip(tile, box, strict=True))


def tile_footprint(target: Node, copies: int) -> int:
    """Return the bytes to read a sparse node's heaviest tile and to hold `copies` more of it."""
    region = heaviest_region(target)
    return footprint(target, region) + copies * target.block_bytes(region)


def count_slab_bytes(records: Node) -> int:
    """Return the most that a read of some records holds besides its result."""
    return 2 * min(SLAB_BYTES, int(get_fields(records).record_bytes.max()) // 16 + 512)
