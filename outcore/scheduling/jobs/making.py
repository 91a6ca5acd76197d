"""Planning a job, and making those of its tiles that no earlier run has committed."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any

from outcore.base.errors import (
    BudgetError,
    JobStoppedError,
)
from outcore.graph.core.lowering import TaskLimits, TaskTooLargeError
from outcore.graph.core.materialize import in_row_order
from outcore.graph.core.node import Node, Stage
from outcore.scheduling.computing import lower_for_storing, title_of
from outcore.scheduling.disks import check_disks
from outcore.scheduling.jobs.identity import digest
from outcore.scheduling.jobs.job import TILES_PREFIX, Job
from outcore.scheduling.jobs.outputs import Output
from outcore.scheduling.planning.fit import Lowered, fit_to_budget, refusal
from outcore.scheduling.planning.lower import own_stage
from outcore.scheduling.planning.placement import place_stages
from outcore.scheduling.planning.schedule import Schedule
from outcore.scheduling.planning.summary import PlanData, summarize
from outcore.scheduling.session import Prepared, Session
from outcore.scheduling.workspace import Workspace
from outcore.storage.files.location import Location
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
        lowered = self.lower(self.session.scratch, None)
        places = self.place(lowered, "plan", None)
        schedule = Schedule(places, lowered.results)
        plan = summarize(schedule, lowered, self.session.budget, {})
        check_disks(plan, places.values())
        return plan

    def lower_pinned(self, tiling: Mapping[str, Any], tiles: str, seed: str) -> Lowered:
        """Lower the job as it was first lowered, and refuse if that gives other tiles now."""
        budget, lowered = self.session.budget, self.lower(self.job.scratch, TaskLimits(**tiling))
        if not lowered.concurrency(budget):
            what = f"resuming {self.output.location} with the tiles that it was started with"
            error = refusal(what, lowered.task_bytes + lowered.reserved, lowered.compiled, budget)
            raise BudgetError(f"{error}, or pass overwrite=True (--overwrite) to start again")
        if name_tiles(seed, lowered) != tiles:
            raise self.job.stale("this outcore would cut it into other tiles")
        return lowered

    def lower(self, imports: Workspace, pinned: TaskLimits | None) -> Lowered:
        """Lower the job within the `pinned` limits, or else within the best for the budget."""
        stage_of = in_row_order if self.output.writer.in_row_order else own_stage
        session, outputs = self.session, [self.root]
        lower = partial(lower_for_storing, session, outputs, imports, stage_of)
        if pinned is None:
            return fit_to_budget(outputs, lower, session.budget, session.options, portable=True)
        try:
            return lower(pinned)
        except TaskTooLargeError as error:
            raise refusal(error.what, error.task_bytes, True, session.budget) from None

    def place(self, lowered: Lowered, tiles: str, result: Tiles | None) -> dict[Stage, Tiles]:
        """Give each stage its place. The result goes to `result`, or else to the job's folder."""
        positions = {stage: position for position, stage in enumerate(lowered.stages)}
        scratch: Location = self.job.scratch.folder

        def store(stage: Stage) -> Tiles:
            # A task left over from another job finds its own folder gone, and cannot write here.
            name = f"{TILES_PREFIX}{tiles}/{positions[stage]}-{stage.name}"
            if stage is lowered.results[0]:
                folder = self.job.folder / name
                return result or self.output.writer.place(self.output, folder, stage.layout, tiles)
            return metadata.new_store(scratch / name, stage.layout, f"{tiles}/{positions[stage]}")

        return place_stages(lowered, self.session.budget, (), store)

    def execute(
        self, lowered: Lowered, places: dict[Stage, Tiles], checked: TileStore | None
    ) -> Tiles:
        """Make the tiles that are missing or unsound. Those in `checked` are known to be sound."""
        done, retired = {}, [stage for stage, place in places.items() if place.is_retired()]
        for stage, place in places.items():
            if stage in retired:
                place.retire()  # An earlier run may have died while retiring it.
            elif committed := place.committed():
                sound = (
                    committed if place is checked else self.session.sound_tiles(place, committed)
                )
                for coord in committed - sound:
                    place.discard(coord)
                done[stage] = sound
        schedule = Schedule(places, lowered.results, done, retired)
        plan = summarize(schedule, lowered, self.session.budget, {})
        title = f"{title_of(plan)} to {self.output.location.name}"
        workspaces = list({self.job, self.job.scratch})
        self.session.execute(title, Prepared(lowered, schedule, plan, retired), workspaces)
        result = places[lowered.results[0]]
        if missing := lowered.results[0].tile_count - len(result.committed()):
            raise JobStoppedError(
                f"{missing} tiles that tasks wrote are not in {result.label}; check that every "
                "worker shares that storage, and that nothing else removes files there"
            )
        return result


def name_tiles(seed: str, lowered: Lowered) -> str:
    """Return the stamp of the tiles that one run of a job gives under one tiling."""
    grids = [(s.name, s.dtype.name, s.layout.grid.starts, s.shape) for s in lowered.stages]
    return digest(seed, dataclasses.astuple(lowered.limits), grids)
