"""A schedule as Dask tasks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dask.task_spec import Task, TaskRef

from outcore.scheduling.planning.schedule import Schedule, Step

Key = tuple[Any, ...]


class _QueuedTask(Task):
    """Data producers wait on the scheduler by priority, rather than pile up on one worker."""

    __slots__ = ()

    @property
    def data_producer(self) -> bool:
        return True


def do_nothing(*_: Any) -> None:
    """The function of a task that only waits."""


def task_keys(schedule: Schedule, run: str) -> list[Key]:
    """Keys hold the run's id, since a scheduler answers a key that it knows with the old result."""
    groups = {stage: f"{stage.name}-{at}x{run}" for at, stage in enumerate(schedule.places)}

    def key(step: Step) -> Key:
        if step.stage is None or step.kind == "release":
            return f"{'wait' if step.kind == 'gate' else 'free_scratch'}-0x{run}", step.position
        return groups[step.stage], *(step.coords[0] or (0,))

    return [key(step) for step in schedule.steps]


def dask_tasks(
    schedule: Schedule, keys: list[Key], end: Key, call: Callable[[Step], tuple[Any, ...]]
) -> dict[Key, Task]:
    """`call` gives a step's function and first arguments. The task `end` waits for all."""
    tasks: dict[Key, Task] = {}
    for step, key in zip(schedule.steps, keys, strict=True):
        head = (do_nothing,) if step.kind == "gate" else call(step)
        waits = (TaskRef(keys[other.position]) for other in step.after)
        tasks[key] = (_QueuedTask if step.kind == "tiles" else Task)(key, *head, *waits)
    tasks[end] = Task(
        end, do_nothing, *(TaskRef(keys[step.position]) for step in schedule.last_steps)
    )
    return tasks
