"""Steps in a form that other processes can run."""

from __future__ import annotations

import io
import pickle
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import cloudpickle
from dask.task_spec import DataNode, TaskRef

from outcore.base.errors import ClusterError, InvalidArgumentError
from outcore.base.process import find_worker
from outcore.base.regions import Coord
from outcore.base.retrying import retry
from outcore.base.version import __version__
from outcore.graph.core.node import Stage
from outcore.scheduling.leases import Lease
from outcore.scheduling.planning.budget import WORKER_SHARE, find_worker_limit
from outcore.scheduling.planning.lower import stages_read_by
from outcore.scheduling.planning.overlap import Overlap, TaskMemory
from outcore.scheduling.planning.schedule import Schedule, Step
from outcore.scheduling.running.blas_threads import serial_blas
from outcore.scheduling.running.dask_graph import Key, dask_tasks, do_nothing
from outcore.scheduling.running.gate import MemoryGate
from outcore.scheduling.running.task import make_tiles
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout, Tiles
from outcore.storage.tiles.memory import HeldTiles

# A larger program is sent to each worker once, rather than with each task.
_INLINE_BYTES = 2**14
# A worker waits this long before it hands a task back, while the driver steers tasks away from it.
_DECLINING_SECONDS = 0.3

Held = dict[tuple[int, Coord], Block]  # The number is the stage's position in the plan.


class Fit(NamedTuple):
    """What a plan has assumed of each worker. By default it suits any."""

    limit: int = 0  # No worker that was there at the start has a lower limit on its memory.
    beside: int = 0  # A worker holds this much besides its tasks.

    def find_room(self, limit: int) -> int | None:
        """Return the room for tasks on a worker with this limit, or None if it is as planned."""
        return int(WORKER_SHARE * limit) - self.beside if 0 < limit < self.limit else None


@dataclass(frozen=True)
class Program:
    """One stage, and where the tiles that it reads and writes are."""

    topic: str
    position: int
    room: int  # These are the bytes that all tasks in one process may hold together.
    overlap: Overlap
    code: bytes = field(repr=False)  # It may hold credentials.
    fit: Fit
    version: str = field(default_factory=lambda: __version__)


class _Elsewhere(Stage):
    """Stands for a stage that a program only reads, and so keeps the program small."""

    def __init__(self, name: str, layout: Layout) -> None:
        self.name = name
        self.set_layout(layout)


class _StagePickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, stage: Stage | None, planned: Mapping[Stage, Any]) -> None:
        super().__init__(file)
        self.stage, self.planned = stage, planned

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Stage) and value is not self.stage and value in self.planned:
            return _Elsewhere, (value.name, value.layout)
        if isinstance(value, Lease):  # A cached program must not keep scratch alive.
            return str, (value.path,)
        return super().reducer_override(value)


def pickle_stage(value: Any, stage: Stage | None, planned: Mapping[Stage, Any]) -> bytes:
    """`value`, with every planned stage but `stage` reduced to its layout."""
    file = io.BytesIO()
    try:
        _StagePickler(file, stage, planned).dump(value)
    except (TypeError, pickle.PicklingError) as error:
        raise InvalidArgumentError(
            f"a function cannot be sent to the workers ({error}); make it use no "
            "locks, open files or clients from outside"
        ) from error
    return file.getvalue()


def portable_tasks(
    schedule: Schedule,
    keys: list[Key],
    end: Key,
    memory: TaskMemory,
    fit: Fit = Fit(),  # noqa: B008
) -> dict[Key, Any]:
    """Tasks that report to the topic `end[0]`, if they run on a worker."""
    positions = {stage: position for position, stage in enumerate(schedule.places)}
    programs: dict[Stage, Any] = {}
    shared = {}
    for stage, position in positions.items():
        if schedule.by_stage[stage]:
            used = [(s, positions[s], schedule.places[s]) for s in {stage, *stages_read_by(stage)}]
            code = pickle_stage((stage, used), stage, positions)
            overlap = memory.overlap_of(stage)
            programs[stage] = Program(end[0], position, memory.room, overlap, code, fit)
            if len(code) > _INLINE_BYTES:
                key = f"program-0x{end[0]}", position
                shared[key], programs[stage] = DataNode(key, programs[stage]), TaskRef(key)

    def call(step: Step) -> tuple[Any, ...]:
        assert step.stage is not None
        place = schedule.places[step.stage]
        if step.kind == "tiles":
            return (
                run_program,
                programs[step.stage],
                step.position,
                step.memory,
                tuple(step.coords),
            )
        return (do_nothing,) if place.location is None else (_release, place)

    return dask_tasks(schedule, keys, end, call) | shared


def _release(place: Tiles, *_: Any) -> None:
    retry(place.retire)


@lru_cache(maxsize=8)
def _load_program(code: bytes) -> tuple[Stage, list[tuple[Stage, int, Tiles]]]:
    return pickle.loads(code)


def run_program(
    program: Program, position: int, size: int, coords: Sequence[Coord], *inputs: Held | None
) -> Held | None:
    """Do the step at `position`, which needs `size` bytes. Returns tiles that are not stored."""
    overlap, room = _check_worker(program, size)
    stage, used = _load_program(program.code)
    places, held = {}, {}
    for each, at, place in used:
        if place.location is None:
            place = held[at] = HeldTiles(place.layout)
        places[each] = place
    for blocks in filter(None, inputs):
        for (at, coord), block in blocks.items():
            held[at].write(coord, block)
    with _gate.admit(size, overlap, room, _free_thread) as slot, serial_blas():
        _tell(program.topic, [position])
        receipt = make_tiles(stage, coords, places, slot=slot)
    _tell(program.topic, [position, *map(int, receipt[:4]), *receipt[4:]])
    if program.position not in held:
        return None
    return {(program.position, coord): held[program.position].blocks[coord] for coord in coords}


def _check_worker(program: Program, size: int) -> tuple[Overlap, int]:
    """Return a task's overlap and room here. A late worker gets tasks before the driver sees it."""
    if (worker := find_worker()) is None:
        return program.overlap, program.room
    if program.version != __version__:
        raise ClusterError(
            f"worker {worker.address} has outcore {__version__}. Install outcore "
            f"{program.version} there"
        )
    if (room := program.fit.find_room(find_worker_limit(worker))) is None:
        return program.overlap, program.room
    if size > room:
        time.sleep(_DECLINING_SECONDS)
        raise sys.modules["distributed"].Reschedule
    return Overlap(), min(room, program.room)


def _tell(topic: str, event: list[Any]) -> None:
    if (worker := find_worker()) is not None:
        worker.log_event(topic, event)


def _free_thread() -> None:
    if find_worker() is not None:
        sys.modules["distributed"].secede()


# Runs that share a worker share its memory, so there is one gate for the process.
_gate = MemoryGate()
