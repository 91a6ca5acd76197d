"""Running a schedule on a `distributed` cluster."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import distributed
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from outcore.base.errors import JobStoppedError
from outcore.base.regions import Coord
from outcore.graph.core.node import Stage
from outcore.scheduling.options import Options
from outcore.scheduling.planning.budget import Budget, for_workers
from outcore.scheduling.planning.overlap import TaskMemory
from outcore.scheduling.planning.schedule import Schedule
from outcore.scheduling.planning.summary import PlanData
from outcore.scheduling.running import preflight
from outcore.scheduling.running.dask_graph import DaskGraph
from outcore.scheduling.running.executor import Executor, Runner, select_sound
from outcore.scheduling.running.programs import Fit
from outcore.scheduling.running.progress import Progress
from outcore.scheduling.running.roster import Roster
from outcore.scheduling.running.task import Receipt
from outcore.scheduling.running.waiting import gather_results, name_lost_cluster, wait_for_futures
from outcore.storage.files.location import Location
from outcore.storage.tiles.layout import Tiles

# A task's receipt travels apart from its result, and may arrive this many seconds later.
_RECEIPT_SECONDS = 2


class ClusterExecutor(Executor):
    """Runs tasks on the workers of `options.client`, which it surveys once."""

    def __init__(self, options: Options, checkpoint: Callable[[], None]) -> None:
        self.client, self.patience = options.client, options.patience
        self._options, self._libraries = options, set[str]()
        self._visible: tuple[Collection[Location], Collection[Location]] = (), ()
        super().__init__(self._survey(), checkpoint)

    def _survey(self) -> Budget:
        self._workers = preflight.survey(self.client, self.patience, sorted(self._libraries))
        awaited = preflight.count_awaited(self.client, len(self._workers))
        return for_workers(self._options, list(self._workers.values()), awaited)

    def load_libraries(self, names: Collection[str]) -> None:
        if not self._libraries.issuperset(names):
            self._libraries.update(names)
            self.budget = self._survey()

    def check_visible(self, inputs: Collection[Location], marks: Collection[Location]) -> None:
        # Inputs are looked for once. `Roster` checks the workers that join later.
        preflight.check_visible(self.client, {*inputs} - {*self._visible[0]}, marks)
        self._visible = inputs, marks

    def bind(self, schedule: Schedule, memory: TaskMemory, plan: PlanData) -> Runner:
        limits = (each.limit or self.budget.memory for each in self._workers.values())
        fit = Fit(min(limits), plan.peak_memory - memory.room)
        return partial(self._run, DaskGraph(schedule, memory, fit))

    def _run(self, graph: DaskGraph, places: Mapping[Stage, Tiles], progress: Progress) -> None:
        client, schedule, stages = self.client, graph.schedule, list(places)
        if not schedule.steps:
            return
        tasks, (*keys, end) = graph.make_tasks(progress.id, places)
        priorities, highest = dict(zip(keys, schedule.priorities, strict=True)), len(keys)
        progress.count_workers(0, sum(each.threads for each in self._workers.values()))
        limits = {address: worker.limit for address, worker in self._workers.items()}
        sizes = [(keys[s.position], s.memory) for s in schedule.steps if s.kind == "tiles"]
        roster = Roster(progress, limits, self._visible, graph.fit, sizes)

        def checkpoint() -> None:
            self.checkpoint()
            roster.poll()

        layer = MaterializedLayer(tasks, {"priority": lambda key: priorities.get(key, highest)})
        held = [s for s in schedule.results if places[s].location is None]
        wanted = [end, *(keys[s.position] for stage in held for s in schedule.by_stage[stage])]
        futures: list[Any] = []
        with name_lost_cluster(), _listen_for_receipts(progress, end[0]):
            try:
                with distributed.span(f"outcore {progress.title}"):
                    layers = HighLevelGraph({end[0]: layer}, {end[0]: set()})
                    futures = client.get(layers, wanted, sync=False)
                wait_for_futures(
                    client, futures, self.patience, checkpoint, lambda: progress.last_event
                )
                for blocks in gather_results(client, futures[1:], self.patience):
                    for (position, coord), block in blocks.items():
                        places[stages[position]].write(coord, block)
                if progress.tasks_restarted:
                    roster.refresh()
            except Exception as error:
                if client.status == "running" and not isinstance(error, JobStoppedError):
                    roster.refresh()  # A worker that has just joined may be the real cause.
                raise
            finally:
                for future in futures:
                    future.release()

    def find_sound_tiles(self, place: Tiles, coords: Collection[Coord]) -> set[Coord]:
        if not coords:
            return set()
        self.check_visible((), [place.location] if place.location else [])
        ordered, count = tuple(sorted(coords)), min(self.budget.slots, len(coords))
        with name_lost_cluster():
            futures = [
                self.client.submit(select_sound, place, ordered[first::count], pure=False)
                for first in range(count)
            ]
            wait_for_futures(self.client, futures, self.patience, self.checkpoint)
            sound = set[Coord]().union(*gather_results(self.client, futures, self.patience))
        # A worker that has lost the disk would call every tile damaged, so those are read again.
        return sound | super().find_sound_tiles(place, set(coords) - sound)


@contextmanager
def _listen_for_receipts(progress: Progress, topic: str) -> Iterator[None]:
    # A client keeps a handler for ever, and the run's progress would keep its inputs alive.
    listening = [progress]

    def hear(event: tuple[float, Sequence[Any]]) -> None:
        position, *receipt = event[1]
        for each in list(listening):
            each.record(position, Receipt(*receipt) if receipt else None)

    progress.client.subscribe_topic(topic, hear)
    try:
        yield
        deadline = time.monotonic() + _RECEIPT_SECONDS
        while progress.tasks_done < progress.tasks and time.monotonic() < deadline:
            time.sleep(0.002)
    finally:
        listening.clear()
        with suppress(Exception):
            progress.client.unsubscribe_topic(topic)
