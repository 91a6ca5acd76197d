"""How many bytes reads take from storage, which hands out whole chunks and slabs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import partial

from outcore.base.regions import (
    Coord,
    Region,
    Shape,
    count_pieces,
    extent,
    index,
    round_up,
    sample_boxes,
    sample_positions,
    volume,
    whole,
)
from outcore.graph.core import cost
from outcore.graph.core.needs import BAND_ELEMENTS, choose_band, expand, is_banded, list_needs
from outcore.graph.core.node import Fused, Leaf, Node, Read, Stage
from outcore.graph.core.reads import Bound, FieldRead, Pieces, Slabs, bound_records, get_fields
from outcore.graph.core.replay import replay_reads


def count_bytes(stored: Iterable[Read]) -> float:
    """Return the bytes that reads of leaves and stages fetch, if every stage is on the disk."""
    return sum(_count_one(read.node, read.region) * read.times for read in stored)


def _count_one(target: Node, region: Region) -> int:
    if isinstance(target, Leaf):
        return target.source.fetched_bytes(region)
    if _has_records(target):  # They may be far smaller than their bounds.
        return int(get_fields(target).likely_bytes[index(region)].sum())
    if not target.sparse:
        region = tuple(
            range(span.start // grain * grain, min(size, round_up(span.stop, grain)))
            for span, grain, size in zip(region, target.grain, target.shape, strict=True)
        )
    return target.block_bytes(region)


def _has_records(target: Node) -> bool:
    return isinstance(target, Stage) and target.layout.fields is not None


def count_fetched(target: Node, region: Region) -> float:
    """Return the bytes that are fetched to evaluate `region` in one piece."""
    return count_bytes(expand([Read(target, region)])[1])


def count_banded(target: Node, region: Region) -> float:
    """Return the bytes that are fetched to evaluate `region` in bands, as a `Reader` does."""
    if not isinstance(target, Fused) or target.sparse:
        return count_fetched(target, region)
    return sum_over_boxes(partial(count_fetched, target), region, choose_band(target, region), 16)


def count_refetches(target: Node, region: Region, box: Shape) -> float:
    """Return the `times` of a `Read` of `region` that a task makes one `box` at a time."""

    def count(piece: Region) -> float:
        return (count_banded if is_banded(target, piece) else count_fetched)(target, piece)

    at_once = count_banded(target, region)
    # A read that fetches nothing must still be declared, so the factor is never zero.
    return (at_once and sum_over_boxes(count, region, box, 32) / at_once) or 1


def sum_over_boxes(
    measure: Callable[[Region], float], region: Region, box: Shape, samples: int
) -> float:
    """Add up `measure` over the boxes that cut `region`, from a sample if there are many."""
    sample, count = sample_boxes(region, box, samples)
    return sum(map(measure, sample)) * count / max(1, len(sample))


def plan_reads(stage: Stage, coord: Coord) -> list[Read]:
    """Return a tile's reads as the planner costs them: regions, and how often each is fetched."""
    groups = (x.list_reads(x.span) if isinstance(x, Slabs) else [x] for x in stage.reads(coord))
    reads = [x if isinstance(x, Read) else _plan_read(stage, x) for group in groups for x in group]
    if not any(read.node.streamed for read in reads):
        return reads
    remakes = count_remakes(stage)
    return [
        Read(x, region, times * max((remakes[each] for each in x.streamed), default=1))
        for x, region, times in reads
    ]


def count_remakes(stage: Stage) -> dict[Node, float]:
    """Return, for each stage that `stage` streams, the elements made for each that is used."""
    if not stage.remakes:
        stage.remakes.update(replay_reads(stage, sample_tiles(stage, 4)[0]))
    return stage.remakes


def _plan_read(stage: Stage, read: Pieces | FieldRead | Bound) -> Read:
    if isinstance(read, FieldRead):
        record = range(read.position, read.position + 1)
        read = bound_records(read.node, record, read.count_bytes(is_likely=True))
    elif isinstance(read, Pieces):
        read = Bound(read.node, read.region, box=read.box)
    target, region, times, box, used, _ = read
    if (used := used or region) != region:
        total = count_fetched(target, region)
        times *= count_fetched(target, used) / total if total else volume(used) / volume(region)
    if box and not target.sparse and math.prod(map(count_pieces, used, box)) > 1:
        if (key := (target, extent(used), box)) not in stage.refetches:
            # Measured at the origin, it does not depend on which tile was costed first.
            stage.refetches[key] = count_refetches(target, whole(extent(used)), box)
        times *= stage.refetches[key]
    return Read(target, region, times)


def sample_reads(stage: Stage, most: int = 8) -> tuple[list[Read], float]:
    """Return the reads of a few of a stage's tiles, and how many tiles each stands for."""
    coords, scale = sample_tiles(stage, most)
    return [read for coord in coords for read in plan_reads(stage, coord)], scale


def sample_tiles(stage: Stage, most: int = 8) -> tuple[list[Coord], float]:
    """Return a few of a stage's tiles, and how many tiles each stands for."""
    counts = stage.layout.grid.counts
    if stage.pattern is None:
        coords = sample_positions(counts, most)
    else:
        tiles = stage.pattern.counts.tocoo()
        positions = sample_positions((*counts[:-2], tiles.nnz), most)
        coords = [(*batch, int(tiles.row[at]), int(tiles.col[at])) for *batch, at in positions]
    return coords, stage.tile_count / max(1, len(coords))


def find_chunk(target: Node) -> Shape:
    """Return the chunk shape of the largest data behind `target`, along the axes of `target`.

    Unlike `grain`, this ignores small operands, such as the means that are subtracted from a
    matrix. It is all ones for data that is small, sparse, in memory or in a flat file.
    """
    everything = whole(target.shape)
    if target.sparse or target.size <= BAND_ELEMENTS:
        return (1,) * target.ndim
    stored = expand([Read(target, everything)])[1]
    largest = max(stored, key=lambda read: count_bytes([read]), default=None)
    if largest is None or largest.node.sparse or not count_bytes([largest]):
        return (1,) * target.ndim
    if any(isinstance(x, Fused) and x.levels > 1 for x, _ in list_needs(target, everything)):
        # Such a node, a reshape for one, may need a block for each element of a thin layer.
        return target.grain if is_chunked(largest.node) else (1,) * target.ndim

    def count(region: Region) -> float:
        return count_bytes(r for r in expand([Read(target, region)])[1] if r.node is largest.node)

    # One layer across an axis fetches as large a share of the data as a chunk is of that axis.
    layers = [(*everything[:a], range(1), *everything[a + 1 :]) for a in range(target.ndim)]
    total = count(everything)
    return tuple(
        max(1, min(grain, round(size * count(layer) / total)))
        for layer, size, grain in zip(layers, target.shape, target.grain, strict=True)
    )


def is_chunked(target: Node) -> bool:
    """Whether reading a part of `target` may fetch much more than that part."""
    return math.prod(find_chunk(target)) > 1


def count_decodings(shape: Shape, chunk: Shape, piece: Shape) -> float:
    """Return how often each chunk is fetched, on average, when `shape` is read in pieces."""
    return math.prod(
        1 + (min(edge, size) - math.gcd(edge, step)) / step
        for size, edge, step in zip(shape, chunk, piece, strict=True)
        if step < size
    )


def read_seconds(target: Node, region: Region) -> float:
    """Estimate the time to read `region`, counting the whole of each grain that it touches."""
    flops, stored = expand([Read(target, region)])
    fetched = 0.0
    for each, part, times in stored:
        if each.sparse:
            fetched += times * each.block_bytes(part)
        elif _has_records(each):
            fetched += times * _count_one(each, part)
        elif not isinstance(each, Leaf) or each.source.fetched_bytes(part):
            sizes = zip(extent(part), each.grain, each.shape, strict=True)
            least = each.block_bytes(whole([min(n, max(size, g)) for size, g, n in sizes]))
            exact = each.source.fetched_bytes(part) if isinstance(each, Leaf) else 0
            fetched += times * max(least, exact)
    return cost.seconds(flops, fetched)
