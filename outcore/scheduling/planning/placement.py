"""Deciding, stage by stage, between memory and store."""

from __future__ import annotations

from collections.abc import Callable, Collection

from outcore.base.regions import whole
from outcore.graph.core.leaves import Upload
from outcore.graph.core.node import Stage
from outcore.scheduling.planning.budget import Budget
from outcore.scheduling.planning.fit import Lowered
from outcore.scheduling.planning.lower import stages_read_by
from outcore.storage.tiles.layout import Tiles
from outcore.storage.tiles.memory import AlreadyThere, HeldTiles, SharedArray

# Dask moves held tiles between workers whole, so only little is worth holding there.
_MOST_HELD_BYTES = 2**24
_MOST_HELD_TILES = 256


def size_of(stage: Stage) -> int:
    return stage.block_bytes(whole(stage.shape))


def _made_bytes(stage: Stage) -> int:
    return stage.tile_count * stage.tile_bytes


def in_memory(lowered: Lowered, budget: Budget, stored: Collection[Stage]) -> dict[Stage, int]:
    """The stages to keep in memory, those in `stored` aside, and the bytes that each adds."""
    spare = lowered.room(budget) - lowered.concurrency(budget) * lowered.task_bytes
    candidates = [stage for stage in lowered.stages if stage not in stored]
    chosen: dict[Stage, int] = {}
    if budget.workers:
        spare = min(spare, _MOST_HELD_BYTES)
        for stage in candidates:
            if _can_travel(stage, chosen) and 2 * size_of(stage) <= spare:
                chosen[stage] = 2 * size_of(stage)
                spare -= chosen[stage]
        return chosen
    for stage in sorted(candidates, key=size_of):
        free = stage in lowered.results or _is_there(stage)  # results are reserved already
        if free or size_of(stage) <= spare:
            chosen[stage] = 0 if free else size_of(stage)
            spare -= chosen[stage]
    return chosen


def _is_there(stage: Stage) -> bool:
    return isinstance(stage, Upload) and stage.is_in_memory


def _can_travel(stage: Stage, held: Collection[Stage]) -> bool:
    # A held tile dies with its worker, so it must not rest on scratch that may be freed by then.
    if isinstance(stage, Upload) or stage.tile_count > _MOST_HELD_TILES:
        return False
    tiles = list(stage.tiles())
    if len(tiles) > 1 and stage.waits_for(tiles[0]) is not None:
        return False  # it reads tiles that it has no edge to
    return all(each is stage or each in held for each in stages_read_by(stage))


def place_stages(
    lowered: Lowered, budget: Budget, memory: Collection[Stage], store: Callable[[Stage], Tiles]
) -> dict[Stage, Tiles]:
    def place(stage: Stage) -> Tiles:
        if isinstance(stage, Upload) and stage.is_in_memory and not budget.workers:
            return AlreadyThere(stage.layout, stage.operand.source)
        if stage not in memory:
            return store(stage)
        # A few tiles strewn over one array would touch most of its huge pages.
        scattered = stage not in lowered.results and 4 * _made_bytes(stage) < size_of(stage)
        apart = stage.sparse or stage.layout.fields or budget.workers or scattered
        return (HeldTiles if apart else SharedArray)(stage.layout)

    return {stage: place(stage) for stage in lowered.stages}
