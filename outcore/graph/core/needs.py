"""Which blocks a region of a fused expression needs, and in what bands it is evaluated."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from outcore.base.regions import Region, Shape, band, extent, round_up, volume
from outcore.base.units import MiB
from outcore.graph.core.node import Fused, Node, Read, SelfReading, node
from outcore.storage.source import Block

Need = tuple[Node, Region]


# A region of up to this size is evaluated in one piece.
BAND_ELEMENTS = 2**16
# A piece of this size is still in the cache when it is used, and repays the calls that read it.
CACHED_BYTES = 4 * MiB


@node
class Unbanded(Fused):
    """`operand`, for a reader whose regions are small enough for the cache already."""

    operand: Node
    levels = 0

    def __post_init__(self) -> None:
        x = self.operand
        self.shape, self.dtype, self.name, self.pattern = x.shape, x.dtype, x.name, x.pattern

    @property
    def grain(self) -> Shape:
        return self.operand.grain

    def needs(self, region: Region) -> list[Need]:
        return [(self.operand, region)]

    def working_bytes(self, region: Region) -> int:
        return 0

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        return blocks[0]


def list_needs(target: Node, region: Region) -> dict[Need, list[Need]]:
    """Map each block behind a region to the blocks that it needs, which are listed before it."""
    found: dict[Need, list[Need]] = {}
    _visit((target, region), found)
    return found


def _visit(request: Need, found: dict[Need, list[Need]]) -> None:
    if request not in found:
        each, part = request
        needs = list(each.needs(part)) if isinstance(each, Fused) else []
        for need in needs:
            _visit(need, found)
        found[request] = needs


def band_as_stored(target: Node, shape: Shape, elements: int, grain: Shape) -> Shape:
    """Do as `band` does, in the order in which the elements of `target` are stored."""
    if target.is_column_major:
        return band(shape[::-1], elements, grain[::-1])[::-1]
    return band(shape, elements, grain)


def choose_band(target: Node, region: Region) -> Shape:
    """Return the box in which `region` is evaluated, so that temporaries stay in the cache."""
    elements = min(2**20, max(BAND_ELEMENTS, volume(region) // 4))
    grain = target.grain
    if target.is_column_major:  # The band may go into rows, which should fill whole cache lines.
        grain = (*grain[:-1], round_up(16, grain[-1]))
    box = band_as_stored(target, extent(region), elements, grain)
    return tuple(n if b >= len(r) else b for b, r, n in zip(box, region, target.shape, strict=True))


def is_banded(target: Node, region: Region) -> bool:
    """Whether `Reader.read` evaluates `region` band by band. A mere view needs no bands."""
    if target.sparse or not isinstance(target, Fused) or volume(region) <= BAND_ELEMENTS:
        return False
    if isinstance(target, Unbanded):
        return False
    return any(isinstance(each, Fused) and each.cost for each, _ in list_needs(target, region))


def expand(reads: Iterable[Read]) -> tuple[float, list[Read]]:
    """Return the weighted flops of the fused nodes behind `reads`, and the stored reads."""
    flops, stored = 0.0, []
    for read in reads:
        if not isinstance(read.node, Fused):
            stored.append(read)
            continue
        for each, region in list_needs(read.node, read.region) if volume(read.region) else ():
            if isinstance(each, SelfReading):
                own, behind = each.plan(region)
                flops += own * read.times
                stored += [Read(x, part, times * read.times) for x, part, times in behind]
            elif isinstance(each, Fused):
                elements = each.block_bytes(region) / each.dtype.itemsize
                flops += each.cost * elements * read.times
            else:
                stored.append(Read(each, region, read.times))
    return flops, stored
