"""From a lowered graph to committed tiles: place the stages, schedule them, and execute."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import scipy.sparse as sp

from outcore.base.regions import Coord, whole
from outcore.base.warning import warn
from outcore.graph.core.node import Node, Stage
from outcore.graph.core.reader import Reader
from outcore.scheduling.disks import check_disks, check_temporary_folder, name_io_errors
from outcore.scheduling.identity.identify import inputs_of
from outcore.scheduling.planning.fit import Lowered
from outcore.scheduling.planning.overlap import TaskMemory, share_memory
from outcore.scheduling.planning.placement import choose_in_memory, place_stages, renew_place
from outcore.scheduling.planning.schedule import Schedule
from outcore.scheduling.planning.summary import PlanData, summarize
from outcore.scheduling.running.executor import Runner
from outcore.scheduling.running.progress import Progress
from outcore.scheduling.running.task import make_tiles
from outcore.scheduling.session import Session
from outcore.scheduling.workspace import MANIFEST, Workspace
from outcore.storage.source import Block
from outcore.storage.tiles import metadata
from outcore.storage.tiles.layout import Tiles


class Earlier(NamedTuple):
    """What earlier runs of a job left: the tiles that they committed, and the stages they freed."""

    done: Mapping[Stage, Collection[Coord]] = {}
    retired: Collection[Stage] = ()


@dataclass
class PlannedRun:
    """All that the runs of one plan share. Each run adds its own progress, and its places.

    `execute` runs the plan once, into `schedule.places`. `repeat` makes new places each time.
    """

    session: Session
    lowered: Lowered
    schedule: Schedule
    memory: TaskMemory
    plan: PlanData
    earlier: Earlier
    runner: Runner | None = None  # The first run makes it. Reset it to pickle the stages again.

    def __post_init__(self) -> None:
        schedule = self.schedule
        pairs = zip(self.plan.stages, schedule.places, strict=True)
        # A run goes by the name of its costliest op.
        costliest = max(pairs, key=lambda pair: pair[0].seconds, default=None)
        self.title = costliest[1].op_name if costliest else ""
        inputs = inputs_of(self.lowered.roots)
        self._input_files = {data.location for data in inputs if data.location}
        busy = [s for s, steps in schedule.by_stage.items() if steps or s in schedule.supplied]
        self._used = dict.fromkeys([*busy, *schedule.results])

    def set_up(self, places: Mapping[Stage, Tiles], workspaces: Sequence[Workspace] = ()) -> None:
        """Check the disks and the workers, make the stores, and upload what tasks cannot reach.

        `workspaces` hold the stores, and are by default the session's scratch.
        """
        executor, marks = self.session.executor, []
        if stores := [at.path for stage in self._used if (at := places[stage].location)]:
            check_disks(self.plan, places.values())
            if not workspaces:
                check_temporary_folder(self.plan, self.session.options)
            for workspace in workspaces or [self.session.scratch]:
                if any(path.startswith(workspace.folder.path) for path in stores):
                    workspace.claim()
                    marks.append(workspace.folder / MANIFEST)
        executor.check_visible(self._input_files, marks)
        for stage in self._used:
            (place := places[stage]).prepare()
            if stage.supplied is None:
                continue
            if not stage.supplied.is_resident:
                stage.supplied.copy_into(place, self.session.options.client)
            elif place.location is not None:
                make_tiles(stage, list(stage.tiles()), {stage: place}, executor.checkpoint)

    def execute(self, workspaces: Sequence[Workspace] = (), is_probe: bool = False) -> None:
        """Make every tile that is missing."""
        with self.execute_and_hold(workspaces, is_probe=is_probe):
            pass

    def repeat(self) -> list[Block]:
        """Run the plan in new places, and return the value of each root."""
        with self.execute_and_hold(is_repeat=True) as places:
            return self.gather(places)

    @contextmanager
    def execute_and_hold(
        self,
        workspaces: Sequence[Workspace] = (),
        output: str = "",
        is_probe: bool = False,
        is_repeat: bool = False,
    ) -> Iterator[Mapping[Stage, Tiles]]:
        """Make the missing tiles, and yield the places. To watchers, the block ends the run."""
        session, schedule, places = self.session, self.schedule, self.schedule.places
        title = f"{self.title} to {output.rpartition('/')[2]}" if output else self.title
        progress = Progress(
            title, self.plan, schedule, self.earlier.retired, session.options.client, session.budget
        )
        progress.is_probe, progress.is_watched = is_probe, bool(session.watchers)
        progress.output = output or None
        if is_repeat:
            places = {stage: renew_place(place, progress.id) for stage, place in places.items()}
        with session.watch(progress), name_io_errors():
            self.set_up(places, workspaces)
            self.runner = self.runner or session.executor.bind(schedule, self.memory, self.plan)
            progress.begin_tasks()
            self.runner(places, progress)
            for message in sorted(progress.warnings):
                progress.free_terminal()
                warn(message)
            yield places

    def gather(self, places: Mapping[Stage, Tiles] | None = None) -> list[Block]:
        """Read the value of each root from `places`, by default those that `execute` filled."""
        reader = Reader((places or self.schedule.places).__getitem__)

        def read(root: Node, stage: Stage) -> Block:
            if root.sparse and not root.size:
                return sp.csr_array(root.shape, dtype=root.dtype)
            block = reader.read(root, whole(root.shape))
            # A sparse tile may share its buffers with the matrix that it was cut from.
            return block.copy() if root.sparse and stage.tile_count == 1 else block

        return list(map(read, self.lowered.roots, self.lowered.results))


def plan_run(
    session: Session,
    lowered: Lowered,
    stored: Collection[Stage] = (),
    make_store: Callable[[Stage], Tiles] | None = None,
    find_earlier: Callable[[Mapping[Stage, Tiles]], Earlier] = lambda places: Earlier(),
    is_exported: bool = False,
) -> PlannedRun:
    """Plan a run. The `stored` stages go to the disk, and the others if memory is short.

    By default stores are made in the session's scratch, and nothing has been done before.
    An exported run is left to any of Dask's schedulers, so its arrays in memory are uploaded.
    """
    budget = session.budget
    in_memory = choose_in_memory(lowered, budget, stored)
    make_store = make_store or partial(_make_temporary_store, session)
    places = place_stages(lowered, is_exported or bool(budget.workers), in_memory, make_store)
    earlier = find_earlier(places)
    schedule = Schedule(places, lowered.results, *earlier)
    held = sum(in_memory.values())
    memory = share_memory(schedule, lowered, budget, held)
    plan = summarize(schedule, lowered, budget, held, memory)
    return PlannedRun(session, lowered, schedule, memory, plan, earlier)


def _make_temporary_store(session: Session, stage: Stage) -> Tiles:
    name = uuid.uuid4().hex
    return metadata.new_store(session.scratch.folder / f"{stage.name}-{name}", stage.layout, name)
