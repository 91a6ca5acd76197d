"""One call's way from an op graph to finished tiles."""

from __future__ import annotations

import threading
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial

from outcore.base.errors import JobStoppedError
from outcore.base.regions import Coord
from outcore.base.warning import warn
from outcore.graph.core.leaves import Upload
from outcore.graph.core.node import Stage
from outcore.scheduling.disks import check_disks, name_io_errors
from outcore.scheduling.jobs.identity import inputs_of
from outcore.scheduling.options import Options
from outcore.scheduling.planning import budget as budgets
from outcore.scheduling.planning.fit import Lowered
from outcore.scheduling.planning.overlap import TaskMemory
from outcore.scheduling.planning.placement import in_memory, place_stages
from outcore.scheduling.planning.schedule import Schedule
from outcore.scheduling.planning.summary import NOTHING_TO_DO, PlanData, summarize
from outcore.scheduling.running.executor import Executor
from outcore.scheduling.running.progress import Progress, Watcher
from outcore.scheduling.running.task import make_tiles
from outcore.scheduling.running.threads import ThreadExecutor
from outcore.scheduling.workspace import MANIFEST, Workspace, new_scratch
from outcore.storage.formats.dask import DaskArray
from outcore.storage.tiles import metadata
from outcore.storage.tiles.layout import Tiles
from outcore.storage.tiles.packed import RecordStore


@dataclass
class Prepared:
    """A run that is planned and has not started."""

    lowered: Lowered
    schedule: Schedule
    plan: PlanData
    retired: Collection[Stage] = ()
    is_probe: bool = False

    @property
    def memory(self) -> TaskMemory:
        return TaskMemory(self.plan.threads * self.lowered.task_bytes)


@dataclass
class Session:
    options: Options
    watchers: Sequence[Watcher] = ()
    cancelled: threading.Event = field(default_factory=threading.Event)

    @cached_property
    def scratch(self) -> Workspace:
        return new_scratch(self.options)

    @cached_property
    def executor(self) -> Executor:
        options, checkpoint = self.options, partial(_stop_if_set, self.cancelled)
        if options.client is not None:
            # Importing `distributed` is slow, and a run on threads does not need it.
            from outcore.scheduling.running.cluster import ClusterExecutor

            return ClusterExecutor(options, checkpoint)
        budget_for = budgets.for_imagined_cluster if options.workers else budgets.for_this_process
        return ThreadExecutor(budget_for(options), checkpoint)

    @property
    def budget(self) -> budgets.Budget:
        return self.executor.budget

    def temporary_store(self, stage: Stage) -> Tiles:
        name = uuid.uuid4().hex
        new_store = RecordStore if stage.layout.fields else metadata.new_store
        return new_store(self.scratch.folder / f"{stage.name}-{name}", stage.layout, name)

    def prepare(self, lowered: Lowered, stored: Collection[Stage] = ()) -> Prepared:
        """Plan a run that need not survive this process."""
        memory = in_memory(lowered, self.budget, stored)
        schedule = Schedule(
            place_stages(lowered, self.budget, memory, self.temporary_store), lowered.results
        )
        return Prepared(lowered, schedule, summarize(schedule, lowered, self.budget, memory))

    def set_up(self, prepared: Prepared, workspaces: Sequence[Workspace]) -> None:
        """Check the disks and the workers, make the stores, and fill those that tasks cannot."""
        schedule = prepared.schedule
        busy = [s for s, steps in schedule.by_stage.items() if steps or s in schedule.uploads]
        used = {stage: schedule.places[stage] for stage in (*busy, *schedule.results)}
        stores = [place.location.path for place in used.values() if place.location is not None]
        workspaces = [w for w in workspaces if any(s.startswith(w.folder.path) for s in stores)]
        check_disks(prepared.plan, schedule.places.values())
        for workspace in workspaces:
            workspace.claim()
        inputs = {data.location for data in inputs_of(prepared.lowered.roots) if data.location}
        self.executor.check_visible(inputs, [each.folder / MANIFEST for each in workspaces])
        for stage, place in used.items():
            place.prepare()
            if isinstance(stage, Upload):
                self._upload(stage, place)

    def _upload(self, stage: Upload, place: Tiles) -> None:
        source = stage.operand.source
        if isinstance(source, DaskArray):
            if len(place.committed()) < stage.tile_count:
                source.copy_into(place, self.options.client)
        elif place.location is not None:
            make_tiles(stage, list(stage.tiles()), {stage: place}, self.executor.checkpoint)

    def execute(self, title: str, prepared: Prepared, workspaces: Sequence[Workspace]) -> None:
        schedule, options = prepared.schedule, self.options
        progress = Progress(title, prepared.plan, schedule, prepared.retired, options.client)
        progress.is_probe = prepared.is_probe
        with self.watched(progress), name_io_errors():
            self.set_up(prepared, workspaces)
            self.executor.run(schedule, prepared.memory, progress)
        for message in sorted(progress.warnings):
            warn(message)

    def skip(self, title: str) -> None:
        """Tell the watchers of a job that was finished already."""
        with self.watched(Progress(title, NOTHING_TO_DO, Schedule({}, ()), (), None)):
            pass

    @contextmanager
    def watched(self, progress: Progress) -> Iterator[None]:
        with ExitStack() as stack:
            for watcher in self.watchers:
                stack.enter_context(watcher(progress))
            try:
                yield
            except BaseException as error:
                stopped = self.cancelled.is_set() or not isinstance(error, Exception)
                progress.end("cancelled" if stopped else "failed", str(error) or repr(error))
                raise
            progress.end("finished", None)

    def sound_tiles(self, place: Tiles, coords: Collection[Coord]) -> set[Coord]:
        """Those of `coords` that pass their checksums, read wherever the tasks run."""
        return self.executor.find_sound_tiles(place, coords)


def _stop_if_set(cancelled: threading.Event) -> None:
    if cancelled.is_set():
        raise JobStoppedError("the run was cancelled")
