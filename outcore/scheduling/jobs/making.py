"""Planning a job, and making those of its tiles that no earlier run has committed."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from outcore.base.errors import BudgetError, JobStoppedError
from outcore.graph.core.lowering import TaskLimits
from outcore.graph.core.materialize import in_row_order
from outcore.graph.core.node import Node, Stage
from outcore.graph.core.records import RecordStage
from outcore.scheduling.disks import check_disks
from outcore.scheduling.identity.identify import digest
from outcore.scheduling.jobs.job import TILES_PREFIX, Job
from outcore.scheduling.jobs.outputs import Output
from outcore.scheduling.lowering import end_in_stores, lower_graph
from outcore.scheduling.planning.fit import Lowered, refusal
from outcore.scheduling.planning.lower import own_stage
from outcore.scheduling.planning.summary import PlanData
from outcore.scheduling.run import Earlier, plan_run
from outcore.scheduling.session import Session
from outcore.storage.files.shared_disk import wait_to_see
from outcore.storage.tiles import metadata
from outcore.storage.tiles.layout import Tiles
from outcore.storage.tiles.store import TileStore


@dataclasses.dataclass(frozen=True)
class TileMaker:
    """Takes one job from its tensor to its committed tiles."""

    session: Session
    root: Node
    output: Output
    job: Job

    def plan(self) -> PlanData:
        """Plan the whole job. Nothing is written beside the output."""
        lowered = self.lower()
        make_store = partial(self._make_store, lowered, "plan", None)
        run = plan_run(self.session, lowered, lowered.stages, make_store)
        check_disks(run.plan, run.schedule.places.values())
        return run.plan

    def lower_pinned(self, record: Mapping[str, Any], tiles: str, seed: str) -> Lowered:
        """Lower the job as it was for `record`, and refuse if that gives other tiles now."""
        budget = self.session.budget
        lowered = self.lower(TaskLimits(**record["tiling"]))
        if not lowered.concurrency(budget):
            what = f"resuming {self.output.location} with the tiles that it was started with"
            error = refusal(what, lowered.task_bytes + lowered.reserved, lowered.compiled, budget)
            raise BudgetError(f"{error}, or pass overwrite=True (--overwrite) to start again")
        if name_tiles(seed, lowered) != tiles:
            raise self.job.stale("it would now be cut into other tiles")
        return lowered

    def lower(self, pinned: TaskLimits | None = None) -> Lowered:
        """Lower the job within the `pinned` limits, or else within the best for the budget."""
        stage_of = in_row_order if self.output.writer.in_row_order else own_stage
        ending = partial(end_in_stores, stage_of=stage_of)
        return lower_graph(self.session, [self.root], ending, portable=True, pinned=pinned)

    @contextmanager
    def make(
        self, lowered: Lowered, tiles: str, repaired: TileStore | None = None
    ) -> Iterator[Tiles]:
        """Make the tiles that are missing or unsound, and give the place of the result.

        That is `repaired`, whose tiles have been checked already, or else in the job's folder. The
        run is shown as finished only when the block, which publishes the result, has ended.
        """
        make_store = partial(self._make_store, lowered, tiles, repaired)
        find_earlier = partial(self._find_earlier, repaired)
        run = plan_run(self.session, lowered, lowered.stages, make_store, find_earlier)
        with run.execute_and_hold(list({self.job, self.job.scratch}), str(self.output.location)):
            result = run.schedule.places[lowered.results[0]]
            count = lowered.results[0].tile_count
            if not wait_to_see(self.job.folder, lambda: len(result.committed()) == count):
                missing = count - len(result.committed())
                raise JobStoppedError(
                    f"{missing} tiles that tasks wrote are not in {result.label}; check that "
                    "every worker shares that storage, and that nothing else removes files there"
                )
            yield result

    def _make_store(
        self, lowered: Lowered, tiles: str, result: Tiles | None, stage: Stage
    ) -> Tiles:
        # A task left over from another job finds its own folder gone, and cannot write here.
        position = lowered.stages.index(stage)
        name = f"{TILES_PREFIX}{tiles}/{position}-{stage.name}"
        if stage is lowered.results[0]:
            folder = self.job.folder / name
            return result or self.output.writer.place(self.output, folder, stage.layout, tiles)
        folder = self.job.scratch.folder / name
        return metadata.new_store(folder, stage.layout, f"{tiles}/{position}")

    def _find_earlier(self, checked: Tiles | None, places: Mapping[Stage, Tiles]) -> Earlier:
        done, retired = {}, [stage for stage, place in places.items() if place.is_retired()]
        discard_unsound = self.session.executor.discard_unsound
        for stage, place in places.items():
            if stage in retired:
                place.retire()  # An earlier run may have died while retiring it.
            elif sound := place.committed() if place is checked else discard_unsound(place):
                done[stage] = sound
        return Earlier(done, retired)


def name_tiles(seed: str, lowered: Lowered) -> str:
    """Return the stamp of the tiles that one run of a job gives under one tiling."""
    grids = [(s.name, s.dtype.name, s.layout.grid.starts, s.shape) for s in lowered.stages]
    choices = [s.arrangement for s in lowered.stages if isinstance(s, RecordStage)]
    return digest(seed, dataclasses.astuple(lowered.limits), grids, *filter(None, choices))
