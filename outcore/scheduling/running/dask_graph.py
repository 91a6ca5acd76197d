"""A schedule as Dask tasks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from dask.task_spec import DataNode, Task, TaskRef

from outcore.base.retrying import retry
from outcore.graph.core.node import Stage
from outcore.scheduling.planning.lower import stages_read_by
from outcore.scheduling.planning.overlap import TaskMemory
from outcore.scheduling.planning.schedule import Schedule, Step
from outcore.scheduling.running.programs import Call, Fit, Program, pickle_stage, run_program
from outcore.storage.formats.in_memory.arrays import Argument
from outcore.storage.tiles.layout import Tiles

Key = tuple[Any, ...]

# Anything larger is sent to each worker once, rather than with each task.
_INLINE_BYTES = 2**14


class _QueuedTask(Task):
    """Dask queues data producers on the scheduler by priority, and not all on one worker."""

    __slots__ = ()

    @property
    def data_producer(self) -> bool:
        return True


class DaskGraph:
    """Pickles a schedule's stages once, and then makes the tasks for any number of runs."""

    def __init__(self, schedule: Schedule, memory: TaskMemory, fit: Fit = Fit()) -> None:  # noqa: B008
        self.schedule, self.fit, places = schedule, fit, schedule.places
        self._positions = {stage: position for position, stage in enumerate(places)}
        self._arguments: list[Argument] = []
        self._programs: dict[Stage, Program] = {}
        for stage, position in self._positions.items():
            if schedule.by_stage[stage]:
                used = [(s, self._positions[s], places[s]) for s in {stage, *stages_read_by(stage)}]
                code = pickle_stage((stage, used), stage, places, self._arguments)
                overlap = memory.overlap_of(stage)
                self._programs[stage] = Program(position, memory.room, overlap, code, fit)

    def _name_step(self, step: Step, run: str) -> Key:
        """Keys hold the run's id, since Dask answers a key that it knows with the old result."""
        if step.stage is None or step.kind == "release":
            return f"{'wait' if step.kind == 'gate' else 'free_scratch'}-0x{run}", step.position
        return f"{step.stage.name}-{self._positions[step.stage]}x{run}", *(step.coords[0] or (0,))

    def make_tasks(
        self, run: str, places: Mapping[Stage, Tiles]
    ) -> tuple[dict[Key, Any], list[Key]]:
        """Return one run's tasks, and the keys of its steps and of a last task that waits for all.

        On a worker, a task logs its events under the first part of that last key.
        """
        schedule, end, tasks = self.schedule, (f"outcore-0x{run}", 0), dict[Key, Any]()

        def share(key: Key, value: object, size: int) -> object:
            if size <= _INLINE_BYTES:
                return value
            tasks[key] = DataNode(key, value)
            return TaskRef(key)

        # A worker in this process would otherwise see the caller's own arrays.
        values = [np.array(each.value) for each in self._arguments]
        call = Call(end[0], None if places is schedule.places else run, values)
        sent = share((f"arguments-0x{run}", 0), call, sum(each.nbytes for each in values))
        programs = {
            stage: share((f"program-0x{run}", each.position), each, len(each.code))
            for stage, each in self._programs.items()
        }
        keys = [self._name_step(step, run) for step in schedule.steps]
        for step, key in zip(schedule.steps, keys, strict=True):
            waits = [TaskRef(keys[other.position]) for other in step.after]
            if step.stage and step.kind == "tiles":
                work = step.position, step.memory, tuple(step.coords)
                tasks[key] = _QueuedTask(
                    key, run_program, programs[step.stage], sent, *work, *waits
                )
            elif step.stage and places[step.stage].location is not None:
                tasks[key] = Task(key, _release, places[step.stage], *waits)
            else:
                tasks[key] = Task(key, _wait, *waits)
        tasks[end] = Task(end, _wait, *(TaskRef(keys[s.position]) for s in schedule.last_steps))
        return tasks, [*keys, end]


def _wait(*_: Any) -> None:
    """Do nothing. A task with this function ends when those that it refers to have."""


def _release(place: Tiles, *_: Any) -> None:
    retry(place.retire)
