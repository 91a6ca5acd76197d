"""Quick estimates for a run, from a few tiles of each stage and without its task graph."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from outcore.base.regions import volume, whole
from outcore.graph.core import cost
from outcore.graph.core.lowering import MOST_TILES, SMALL_GRAPH_BYTES, TASK_BYTES
from outcore.graph.core.materialize import Materialize
from outcore.graph.core.needs import expand
from outcore.graph.core.node import Leaf, Node, Read, Stage
from outcore.graph.core.traffic import count_bytes, is_chunked, sample_reads, sample_tiles

# The driver holds this much for each tile of a run, besides what it holds for the tile's task.
_TILE_BYTES = 256


class Load(NamedTuple):
    """The seconds that one core would spend on a stage, and how many tasks share them."""

    reading: float
    other: float
    tasks: float


def estimate_loads(
    stages: Sequence[Stage], results: Collection[Stage]
) -> tuple[list[Load], list[Load]]:
    """Return the loads of `stages` as they are tiled, and the loads that no tiling can avoid."""
    planned, least = [], []
    for stage in stages:
        (coords, scale), tasks = sample_tiles(stage), stage.tile_count / stage.tiles_per_task
        fused, stored = expand(sample_reads(stage)[0])
        works = map(stage.work, coords)
        written = min(stage.tile_count * stage.tile_bytes, stage.block_bytes(whole(stage.shape)))
        own = cost.seconds(scale * sum(work.flops * work.slowness for work in works), 0, written)
        reading, evaluating = (
            cost.seconds(read=scale * count_bytes(stored)),
            cost.seconds(scale * fused),
        )
        avoidable = cost.seconds(tasks=tasks) + _estimate_decoding_again(stored, scale)
        planned.append(Load(reading, own + evaluating + avoidable, tasks))
        if stage in results or not isinstance(stage, Materialize):  # A copy may be avoidable.
            once = count_bytes(Read(x, whole(x.shape)) for x in {each.node for each in stored})
            # An expression is evaluated again as often as its data is read again.
            share = min(1, cost.seconds(read=once) / reading) if reading else 1
            least.append(Load(share * reading, own + share * evaluating, math.inf))
    return planned, least


def _estimate_decoding_again(stored: Sequence[Read], scale: float) -> float:
    """Return the time spent on decoding the inputs' chunks more than once."""
    extra = 0.0
    for leaf in {read.node for read in stored if isinstance(read.node, Leaf)}:
        if is_chunked(leaf):
            fetched = scale * count_bytes(read for read in stored if read.node is leaf)
            extra += max(0, fetched - leaf.block_bytes(whole(leaf.shape)))
    return cost.seconds(read=(cost.DECODING_SLOWNESS - 1) * extra)


def count_graph_bytes(tasks: float, tiles: float) -> int:
    """Return what the driver holds to schedule and follow a run."""
    return int(tasks * TASK_BYTES + tiles * _TILE_BYTES)


def estimate_graph_bytes(stages: Sequence[Stage], results: Collection[Stage]) -> int:
    """Return the driver's memory for the tasks of `stages`, which are listed inputs first."""

    def count(stage: Stage, tiles: float) -> int:
        return count_graph_bytes(tiles / stage.tiles_per_task, tiles)

    most = sum(count(stage, stage.tile_count) for stage in stages)
    if most <= SMALL_GRAPH_BYTES or sum(stage.tile_count for stage in stages) > MOST_TILES:
        return most
    # Only the tiles that something reads are made.
    wanted: dict[Node, float] = defaultdict(float)
    for stage in reversed(stages):
        sampled, scale = sample_reads(stage)
        reads = expand(sampled)[1]
        is_chained = stage.peers or any(read.node is stage for read in reads)
        is_whole = stage in results or stage.exhaustive or is_chained
        wanted[stage] = stage.tile_count if is_whole else min(stage.tile_count, wanted[stage])
        for source, region, _ in reads:
            if isinstance(source, Stage):
                touched = volume(source.layout.grid.touching(region))
                wanted[source] += touched * scale * wanted[stage] / stage.tile_count
    return sum(count(stage, min(stage.tile_count, wanted[stage])) for stage in stages)


def estimate_seconds(loads: Sequence[Load], slots: int, threads: int) -> float:
    """Return the time of `loads` with `slots` tasks at once, of which `threads` share a process."""
    # The threads of one process share its disk, so each of them reads more slowly.
    slowness = threads**0.75
    return sum(
        (each.reading * slowness + each.other) / max(1, min(slots, each.tasks)) for each in loads
    )
