"""Evaluating a region of a fused expression, and what that takes in memory and I/O."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from outcore.base import buffers
from outcore.base.regions import Region, Shape, band, boxes, extent, index, volume, whole
from outcore.graph.core import cost
from outcore.graph.core.node import Fused, Node, Read, Stage
from outcore.storage.source import Block, Data, Source

Need = tuple[Node, Region]

# A region of up to this size is evaluated in one piece.
BAND_ELEMENTS = 2**16


class Leaf(Node):
    """A node that is read straight from its data."""

    data: Data

    @property
    def source(self) -> Source:
        assert isinstance(self.data, Source), "data that needs importing is replaced by lowering"
        return self.data


def requests(target: Node, region: Region) -> dict[Need, list[Need]]:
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


def choose_band(target: Node, region: Region) -> Shape:
    """Return the box in which `region` is evaluated, so that temporaries stay in the cache."""
    elements = min(2**20, max(BAND_ELEMENTS, volume(region) // 4))
    box = band(extent(region), elements, target.grain)
    return tuple(n if b >= len(r) else b for b, r, n in zip(box, region, target.shape, strict=True))


def is_banded(target: Node, region: Region) -> bool:
    """Whether `Reader.read` evaluates `region` band by band. A mere view needs no bands."""
    if target.sparse or not isinstance(target, Fused) or volume(region) <= BAND_ELEMENTS:
        return False
    return any(isinstance(each, Fused) and each.cost for each, _ in requests(target, region))


def footprint(target: Node, region: Region, *, into: bool = False) -> int:
    """Return the most bytes that reading `region` holds. The buffer to read `into` is left out."""
    return sum(split_footprint(target, region, into=into))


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
    blocks = requests(target, region)
    held = sum(n.working_bytes(r) if isinstance(n, Fused) else n.block_bytes(r) for n, r in blocks)
    return held, max(_read_overhead(each, part) for each, part in blocks)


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


def expand(reads: Iterable[Read]) -> tuple[float, list[Read]]:
    """Return the weighted flops of the fused nodes behind `reads`, and the stored reads."""
    flops, stored = 0.0, []
    for read in reads:
        if not isinstance(read.node, Fused):
            stored.append(read)
            continue
        for each, region in requests(read.node, read.region) if volume(read.region) else ():
            if isinstance(each, Fused):
                elements = each.block_bytes(region) / each.dtype.itemsize
                flops += each.cost * elements * read.times
            else:
                stored.append(Read(each, region, read.times))
    return flops, stored


def read_seconds(target: Node, region: Region) -> float:
    """Estimate the time to read `region`, counting the whole of each grain that it touches."""
    flops, stored = expand([Read(target, region)])
    fetched = 0
    for each, part, _ in stored:
        if each.sparse:
            fetched += each.block_bytes(part)
        elif not isinstance(each, Leaf) or each.source.fetched_bytes(part):
            sizes = zip(extent(part), each.grain, each.shape, strict=True)
            least = each.block_bytes(whole([min(n, max(size, g)) for size, g, n in sizes]))
            fetched += max(least, each.source.fetched_bytes(part) if isinstance(each, Leaf) else 0)
    return cost.seconds(flops, fetched)


def _is_never_made(target: Node, region: Region) -> bool:
    """Whether a dense stage has no tile here. One that makes no tile at all is never set up."""
    if not isinstance(target, Stage) or target.sparse or target.pattern is None:
        return False
    return target.pattern.misses(region)


class Reader:
    """A task's way to its operands. `checkpoint` is called before each read and may raise."""

    def __init__(
        self, stored: Callable[[Stage], Source], checkpoint: Callable[[], None] = lambda: None
    ) -> None:
        self._stored, self._checkpoint = stored, checkpoint
        self.bytes_read = 0

    def read(self, target: Node, region: Region) -> Block:
        """A block that the caller must not modify."""
        if not target.sparse and (not volume(region) or is_banded(target, region)):
            return self.read_into(target, region, buffers.empty(extent(region), target.dtype))
        return self._evaluate(target, region, None)

    def read_into(self, target: Node, region: Region, out: np.ndarray) -> np.ndarray:
        """Fill `out` with a region of a dense node."""
        if volume(region):
            fused = isinstance(target, Fused)
            for part in boxes(region, choose_band(target, region)) if fused else [region]:
                view = out[index(part, region)]
                block = self._evaluate(target, part, view if out.dtype == target.dtype else None)
                if block is not view:
                    view[...] = block
        return out

    def ahead(self, target: Node, region: Region) -> None:
        """Start fetching a region from the disk while the task computes."""
        for each, part, _ in expand([Read(target, region)])[1]:
            if volume(part):
                self._source(each).prefetch(part)

    def _source(self, target: Node) -> Source:
        if isinstance(target, Leaf):
            return target.source
        assert isinstance(target, Stage), f"{target} was not lowered"
        return self._stored(target)

    def _evaluate(self, target: Node, region: Region, out: np.ndarray | None) -> Block:
        self._checkpoint()
        blocks: dict[Need, Block] = {}
        for request, needs in requests(target, region).items():
            each, part = request
            into = out if each is target else None
            if isinstance(each, Fused):
                blocks[request] = each.apply(part, [blocks[need] for need in needs], into)
            elif _is_never_made(each, part):
                blocks[request] = buffers.empty(extent(part), each.dtype) if into is None else into
                blocks[request][...] = 0
            else:
                source = self._source(each)
                blocks[request] = source.read(part, into)
                self.bytes_read += source.fetched_bytes(part)
        return blocks[target, region]
