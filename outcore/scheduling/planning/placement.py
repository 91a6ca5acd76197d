"""Deciding, stage by stage, between memory and store."""

from __future__ import annotations

from collections.abc import Callable, Collection

from outcore.base.regions import whole
from outcore.graph.core.node import Stage
from outcore.scheduling.identity.identify import digest
from outcore.scheduling.planning.budget import Budget
from outcore.scheduling.planning.fit import Lowered
from outcore.scheduling.planning.lower import stages_read_by
from outcore.storage.tiles import metadata
from outcore.storage.tiles.layout import Tiles
from outcore.storage.tiles.memory import AlreadyThere, HeldTiles, SharedArray
from outcore.storage.tiles.store import TileStore

# Dask copies whole tiles between workers, so only small stages are kept in workers' memory.
_MOST_HELD_BYTES = 2**24
_MOST_HELD_TILES = 256


def size_of(stage: Stage) -> int:
    """The bytes that all of a stage takes in memory."""
    return stage.block_bytes(whole(stage.shape))


def choose_in_memory(
    lowered: Lowered, budget: Budget, stored: Collection[Stage]
) -> dict[Stage, int]:
    """Choose the stages to keep in memory, and give the bytes of each. `stored` are ruled out."""
    spare = lowered.room(budget) - lowered.concurrency(budget) * lowered.task_bytes
    excluded, chosen = set(stored), dict[Stage, int]()
    candidates = [stage for stage in lowered.stages if stage not in excluded]
    if budget.workers:
        spare = min(spare, _MOST_HELD_BYTES)
        for stage in candidates:
            if _can_travel(stage, chosen) and 2 * size_of(stage) <= spare:
                chosen[stage] = 2 * size_of(stage)
                spare -= chosen[stage]
        return chosen
    for stage in sorted(candidates, key=size_of):
        # Room for the results has been reserved already.
        is_free = stage in lowered.results or stage.resident is not None
        if is_free or size_of(stage) <= spare:
            chosen[stage] = 0 if is_free else size_of(stage)
            spare -= chosen[stage]
    return chosen


def _can_travel(stage: Stage, held: Collection[Stage]) -> bool:
    """Whether workers can pass the stage's tiles along the edges of the task graph."""
    if stage.supplied is not None or stage.tile_count > _MOST_HELD_TILES:
        return False
    tiles = list(stage.tiles())
    if len(tiles) > 1 and stage.waits_for(tiles[0]) is not None:
        return False  # It reads tiles to which it has no direct edge.
    # A held tile dies with its worker, so it must not rest on scratch that may be freed by then.
    return all(each is stage or each in held for each in stages_read_by(stage))


def place_stages(
    lowered: Lowered,
    is_sent: bool,
    in_memory: Collection[Stage],
    make_store: Callable[[Stage], Tiles],
) -> dict[Stage, Tiles]:
    """Make an empty place for each stage's tiles. With `is_sent`, other processes run the tasks."""

    def place(stage: Stage) -> Tiles:
        if stage.resident is not None and not is_sent:
            return AlreadyThere(stage.layout, stage.resident)
        if stage not in in_memory:
            store = make_store(stage)
            store.is_result = stage in lowered.results
            return store
        # A few tiles strewn over one array would touch most of its huge pages.
        is_thin = 4 * stage.tile_count * stage.tile_bytes < size_of(stage)
        is_scattered = is_thin and stage not in lowered.results
        apart = stage.sparse or stage.layout.fields or is_sent or is_scattered
        return (HeldTiles if apart else SharedArray)(stage.layout)

    return {stage: place(stage) for stage in lowered.stages}


def renew_place(place: Tiles, call: str) -> Tiles:
    """Return an empty place like `place`, for the call of this name. Any process gets the same."""
    if not isinstance(place, TileStore):
        return place if isinstance(place, AlreadyThere) else type(place)(place.layout)
    # A new path and new stamps keep out the tiles of a task that has outlived its call.
    job = digest(place.job, call)
    location = place.location.parent / place.location.name.replace(place.job, job)
    store = metadata.new_store(location, place.layout, job)
    store.is_result = place.is_result
    return store
