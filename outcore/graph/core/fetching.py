"""Copying a remote input into scratch, when reading it in place would fetch much that is unused."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from outcore.base.regions import Grid, Region, Shape, band, round_up, sample_boxes, volume, whole
from outcore.base.traversal import ancestors
from outcore.base.units import MiB
from outcore.graph.core.lowering import SLAB_EDGE, Planner
from outcore.graph.core.materialize import Materialize
from outcore.graph.core.needs import choose_band, expand, is_banded
from outcore.graph.core.node import Leaf, Node, Read, Stage, node
from outcore.graph.core.traffic import sample_reads
from outcore.storage.source import Source
from outcore.storage.tiles.layout import Layout

_MOST_FETCHED = 1.5  # Reads may fetch this many times the bytes that they use.
# A job that writes little may have been given little disk, so it makes no larger copy than this.
_SMALL_COPY_BYTES = 1024 * MiB


@node
class Fetch(Materialize):
    """A copy of a remote input, in tiles that suit its file and slabs that suit its readers."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.name = "fetch"


def _is_plain_remote(each: Node) -> bool:
    if not isinstance(each, Leaf) or each.sparse or each.source.pattern is not None:
        return False
    return each.source.is_on_server


def find_wasteful_sources(stages: Sequence[Stage]) -> set[Source]:
    """Find the remote inputs of which `stages` fetch much more than they use, and than a copy."""
    leaves: set[Node] = set(filter(_is_plain_remote, ancestors(stages)))
    fetched: dict[Source, float] = Counter()  # type: ignore[assignment]
    used: dict[Source, float] = Counter()  # type: ignore[assignment]
    for reads, scale in map(sample_reads, stages if leaves else ()):
        for read in reads:
            for source, region, times in _list_reads_of(leaves, [read]):
                used[source] += scale * min(1, times) * volume(region) * source.dtype.itemsize
            for source, region, times in _list_reads_of(leaves, _sample_bands(read)):
                fetched[source] += scale * times * source.fetched_bytes(region)
    written = sum(stage.block_bytes(whole(stage.shape)) for stage in stages if fetched)
    sizes = {source: source.fetched_bytes(whole(source.shape)) for source in fetched}
    return {
        source
        for source, size in sizes.items()
        if fetched[source] > max(_MOST_FETCHED * used[source], size + MiB)
        and size <= max(_SMALL_COPY_BYTES, 4 * written)
    }


def _list_reads_of(leaves: set[Node], reads: list[Read]) -> Iterator[tuple[Source, Region, float]]:
    for each, region, times in expand(reads)[1]:
        if isinstance(each, Leaf) and each in leaves:
            yield each.source, region, times


def _sample_bands(read: Read) -> list[Read]:
    """Return a few of the bands in which an expression is evaluated, each standing for many."""
    target, region, times = read
    if not is_banded(target, region):
        return [read]
    sample, count = sample_boxes(region, choose_band(target, region), 8)
    return [Read(target, part, times * count / len(sample)) for part in sample]


def fetch_first(planner: Planner, leaf: Leaf) -> Node:
    """Return a copy of `leaf` that wastes little in fetching, or the leaf if no such copy fits."""
    edge = planner.cap(SLAB_EDGE)
    slab = (1,) * (leaf.ndim - 2) + (edge, edge) if leaf.ndim > 1 else None
    for tile in _propose_tiles(planner, leaf, edge):
        stage = Fetch(leaf, Layout(Grid.regular(leaf.shape, tile), leaf.dtype, slab=slab))
        is_lean = leaf.source.fetched_bytes(whole(tile)) <= 1.25 * leaf.block_bytes(whole(tile))
        if is_lean and stage.peak <= planner.memory:
            return stage
    return leaf


def _propose_tiles(planner: Planner, leaf: Leaf, edge: int) -> Iterator[Shape]:
    """Yield ever smaller bands of rows and of columns. `max_tile` does not apply to them."""
    elements = planner.streaming_elements(leaf.size, leaf.dtype.itemsize)
    for grain in (tuple(round_up(edge, unit) for unit in leaf.grain), leaf.grain):
        for halvings in range(6):
            yield band(leaf.shape, elements >> halvings, grain)
            yield band(leaf.shape[::-1], elements >> halvings, grain[::-1])[::-1]
