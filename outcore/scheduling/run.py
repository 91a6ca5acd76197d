"""From a lowered graph to committed tiles: place the stages, schedule them, and execute."""

from __future__ import annotations

import copy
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
from outcore.scheduling.planning.placement import choose_in_memory, place_stages
from outcore.scheduling.planning.schedule import Schedule
from outcore.scheduling.planning.summary import PlanData, summarize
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
    """A run that has not started. Nothing of it is on the disk yet."""

    session: Session
    lowered: Lowered
    schedule: Schedule
    memory: TaskMemory
    plan: PlanData
    earlier: Earlier
    in_memory: Collection[Stage]

    def __post_init__(self) -> None:
        pairs = zip(self.plan.stages, self.schedule.places, strict=True)
        # A run goes by the name of its costliest op.
        costliest = max(pairs, key=lambda pair: pair[0].seconds, default=None)
        self.title = costliest[1].op_name if costliest else ""
        inputs = inputs_of(self.lowered.roots)
        self._input_files = {data.location for data in inputs if data.location}

    def set_up(self, workspaces: Sequence[Workspace] = ()) -> None:
        """Check the disks and the workers, make the stores, and fill those that tasks cannot.

        `workspaces` hold the stores, and are by default the session's scratch.
        """
        schedule, executor = self.schedule, self.session.executor
        busy = [s for s, steps in schedule.by_stage.items() if steps or s in schedule.supplied]
        used = {stage: schedule.places[stage] for stage in (*busy, *schedule.results)}
        marks = []
        if stores := [place.location.path for place in used.values() if place.location]:
            check_disks(self.plan, schedule.places.values())
            if not workspaces:
                check_temporary_folder(self.plan, self.session.options)
            for workspace in workspaces or [self.session.scratch]:
                if any(path.startswith(workspace.folder.path) for path in stores):
                    workspace.claim()
                    marks.append(workspace.folder / MANIFEST)
        executor.check_visible(self._input_files, marks)
        for stage, place in used.items():
            place.prepare()
            if stage.supplied is None:
                continue
            if not stage.supplied.is_resident:
                stage.supplied.copy_into(place, self.session.options.client)
            elif place.location is not None:
                make_tiles(stage, list(stage.tiles()), {stage: place}, executor.checkpoint)

    def execute(self, is_probe: bool = False) -> None:
        """Make every tile that is missing."""
        with self.execute_and_hold(is_probe=is_probe):
            pass

    @contextmanager
    def execute_and_hold(
        self, workspaces: Sequence[Workspace] = (), output: str = "", is_probe: bool = False
    ) -> Iterator[None]:
        """Make every tile that is missing. To its watchers, the run ends when the block does."""
        session, retired = self.session, self.earlier.retired
        title = f"{self.title} to {output.rpartition('/')[2]}" if output else self.title
        progress = Progress(
            title, self.plan, self.schedule, retired, session.options.client, session.budget
        )
        progress.is_probe, progress.is_watched = is_probe, bool(session.watchers)
        progress.output = output or None
        with session.watch(progress), name_io_errors():
            self.set_up(workspaces)
            progress.begin_tasks()
            session.executor.run(self.schedule, self.memory, progress)
            for message in sorted(progress.warnings):
                progress.free_terminal()
                warn(message)
            yield

    def gather(self) -> list[Block]:
        """The value of each root, once the run has been executed."""
        reader = Reader(self.schedule.places.__getitem__)

        def read(root: Node, stage: Stage) -> Block:
            if root.sparse and not root.size:
                return sp.csr_array(root.shape, dtype=root.dtype)
            block = reader.read(root, whole(root.shape))
            # A sparse tile may share its buffers with the matrix that it was cut from.
            return block.copy() if root.sparse and stage.tile_count == 1 else block

        return list(map(read, self.lowered.roots, self.lowered.results))

    def again(self) -> PlannedRun:
        """The same steps with empty places, for a run on temporary stores."""
        schedule, session = copy.copy(self.schedule), self.session
        make_store = partial(_make_temporary_store, session)
        schedule.places = place_stages(self.lowered, session.budget, self.in_memory, make_store)
        run = copy.copy(self)
        run.schedule = schedule
        return run


def plan_run(
    session: Session,
    lowered: Lowered,
    stored: Collection[Stage] = (),
    make_store: Callable[[Stage], Tiles] | None = None,
    find_earlier: Callable[[Mapping[Stage, Tiles]], Earlier] = lambda places: Earlier(),
) -> PlannedRun:
    """Plan a run. The `stored` stages go to the disk, and the others if memory is short.

    By default stores are made in the session's scratch, and nothing has been done before.
    """
    budget = session.budget
    in_memory = choose_in_memory(lowered, budget, stored)
    make_store = make_store or partial(_make_temporary_store, session)
    places = place_stages(lowered, budget, in_memory, make_store)
    earlier = find_earlier(places)
    schedule = Schedule(places, lowered.results, *earlier)
    held = sum(in_memory.values())
    memory = share_memory(schedule, lowered, budget, held)
    plan = summarize(schedule, lowered, budget, held, memory)
    return PlannedRun(session, lowered, schedule, memory, plan, earlier, in_memory)


def _make_temporary_store(session: Session, stage: Stage) -> Tiles:
    name = uuid.uuid4().hex
    return metadata.new_store(session.scratch.folder / f"{stage.name}-{name}", stage.layout, name)
