"""Sharing out spare memory, so that tasks can read ahead and commit while they compute.

Overlap uses only what the tiles leave free. It therefore changes neither a tiling nor a result.
"""

from __future__ import annotations

import heapq
from collections.abc import Mapping
from typing import NamedTuple

from outcore.base.allocation import count_cores
from outcore.base.temporary import has_cached_writes
from outcore.base.traversal import ancestors
from outcore.base.units import MiB
from outcore.graph.core.node import Leaf, Stage
from outcore.scheduling.planning.budget import Budget
from outcore.scheduling.planning.fit import Lowered
from outcore.scheduling.planning.schedule import Schedule
from outcore.storage.files.location import Location

# The rest of the spare memory is a margin for what the allocator keeps back.
_SPARE_SHARE = 0.75
_MOST_AHEAD_BYTES = 64 * MiB
# With an object store, overlap leaves this much to the client's library, replies and buffers, and
# at most this share of the room. On S3, workers that kept less than it free began to spill.
_REMOTE_CLIENT_BYTES, _REMOTE_CLIENT_SHARE = 144 * MiB, 0.55
_UPLOAD_BYTES = 24 * MiB


class Overlap(NamedTuple):
    """The bytes that a task may hold besides its own peak."""

    ahead: int = 0  # This is for blocks that are read before they are needed.
    behind: int = 0  # This is for a tile that is committed while the next is computed.


class TaskMemory(NamedTuple):
    """`room` is what the tasks of one process may hold together, their overlap included."""

    room: int
    overlaps: Mapping[Stage, Overlap] = {}
    client: int = 0  # An object store's client holds this much besides.

    def overlap_of(self, stage: Stage) -> Overlap:
        return self.overlaps.get(stage) or Overlap()


def share_memory(schedule: Schedule, lowered: Lowered, budget: Budget, held: int) -> TaskMemory:
    """Give each stage its overlap. `held` is what the stages that stay in memory take."""
    room, threads = lowered.room(budget) - held, max(1, lowered.concurrency(budget))
    inputs = (each.data for each in ancestors(lowered.roots) if isinstance(each, Leaf))
    locations = [each.location for each in (*schedule.places.values(), *inputs)]
    is_remote = any(each and not each.is_local for each in locations)
    client = min(_REMOTE_CLIENT_BYTES, int(_REMOTE_CLIENT_SHARE * room)) * is_remote
    overlaps, sizes = {}, []
    for stage, steps in schedule.by_stage.items():
        spare = int(_SPARE_SHARE * max(0, (room - client) // threads - stage.peak))
        overlap = overlaps[stage] = _choose_overlap(
            schedule, stage, spare, budget.count_slots(threads)
        )
        tasks = heapq.nlargest(budget.threads, (step.memory for step in steps)) or [stage.peak]
        sizes += [size + sum(overlap) for size in tasks]
    shared = min(room, sum(heapq.nlargest(budget.threads, sizes)))
    return TaskMemory(shared, overlaps, min(client, room - shared))


def _choose_overlap(schedule: Schedule, stage: Stage, spare: int, slots: int) -> Overlap:
    steps, location = schedule.by_stage[stage], schedule.places[stage].location
    ahead = int(min(_MOST_AHEAD_BYTES, max((step.bytes_read for step in steps), default=0)))
    behind = stage.tile_bytes + min(stage.tile_bytes, MiB)
    if location is not None and not location.is_local:
        behind += min(_UPLOAD_BYTES, 3 * stage.tile_bytes)
    # A stage that keeps its recent tiles has counted their commits in its own peak.
    if (
        not _hides_commit(stage, location, slots)
        or stage.recent_tiles
        or behind + min(ahead, behind) // 4 > spare
    ):
        behind = 0
    return Overlap(min(ahead, spare - behind), behind)


def _hides_commit(stage: Stage, location: Location | None, slots: int) -> bool:
    """Whether committing on a second thread saves time, while `slots` tasks run."""
    if location is None or not location.is_local:
        return location is not None
    # Copying to the page cache needs a core. Without a spare one, it would only disturb the cache.
    return stage.tile_bytes >= MiB and (
        slots < count_cores() or not has_cached_writes(location.path)
    )
