"""Copying a remote input into scratch, when reading it in place would fetch much that is unused."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from outcore.base.regions import Grid, Shape, band, round_up, whole
from outcore.base.units import MiB
from outcore.graph.core.lowering import SLAB_EDGE, Planner
from outcore.graph.core.materialize import Materialize
from outcore.graph.core.needs import expand
from outcore.graph.core.node import Leaf, Node, Stage, ancestors, node
from outcore.graph.core.traffic import sample_work
from outcore.storage.source import Source
from outcore.storage.tiles.layout import Layout

_MOST_FETCHED = 1.5  # Reads may fetch this many times the bytes that they use.


@node
class Fetch(Materialize):
    """A copy of a remote input, in tiles that suit its file and slabs that suit its readers."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.name = "fetch"


def _is_plain_remote(each: Node) -> bool:
    if not isinstance(each, Leaf) or each.sparse or each.source.pattern is not None:
        return False
    return each.source.location is not None and not each.source.location.is_local


def find_wasteful_sources(stages: Sequence[Stage]) -> set[Source]:
    """Find the remote inputs of which `stages` fetch much more than they use, and than a copy."""
    leaves = set(filter(_is_plain_remote, ancestors(stages)))
    fetched: dict[Source, float] = Counter()  # type: ignore[assignment]
    used: dict[Source, float] = Counter()  # type: ignore[assignment]
    for works, scale in map(sample_work, stages if leaves else ()):
        for each, region, times in expand(read for work in works for read in work.reads)[1]:
            if isinstance(each, Leaf) and each in leaves:
                fetched[each.source] += scale * times * each.source.fetched_bytes(region)
                used[each.source] += scale * times * each.block_bytes(region)
    return {
        source
        for source, size in fetched.items()
        if size > max(_MOST_FETCHED * used[source], source.fetched_bytes(whole(source.shape)) + MiB)
    }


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
