"""A stage in a form that other processes can run, and the function that runs it there."""

from __future__ import annotations

import io
import pickle
import sys
import time
from collections.abc import Collection, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from outcore.base.errors import ClusterError, InvalidArgumentError
from outcore.base.process import find_worker
from outcore.base.regions import Coord, Shape
from outcore.base.version import __version__
from outcore.graph.core.node import Stage
from outcore.scheduling.leases import Lease
from outcore.scheduling.planning.budget import WORKER_SHARE, find_worker_limit
from outcore.scheduling.planning.overlap import Overlap
from outcore.scheduling.planning.placement import renew_place
from outcore.scheduling.running.blas_threads import serial_blas
from outcore.scheduling.running.gate import MemoryGate
from outcore.scheduling.running.task import make_tiles
from outcore.storage.formats.in_memory.arrays import Argument
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout, Tiles
from outcore.storage.tiles.memory import HeldTiles

# A worker that is too small for a task hands it back after this long, so as not to spin.
_DECLINING_SECONDS = 0.3

Held = dict[tuple[int, Coord], Block]  # These are tiles in memory, by stage position and coord.
Places = list[tuple[Stage, int, Tiles]]  # Each stage comes with its position in the plan.

_arguments: ContextVar[Sequence[np.ndarray]] = ContextVar("arguments")


class Fit(NamedTuple):
    """What a plan has assumed of each worker. By default it suits any."""

    limit: int = 0  # No worker that was there at the start has a lower limit on its memory.
    beside: int = 0  # A worker holds this much besides its tasks.

    def find_room(self, limit: int) -> int | None:
        """Return the room for tasks on a worker with this limit, or None if it is as planned."""
        return int(WORKER_SHARE * limit) - self.beside if 0 < limit < self.limit else None


@dataclass(frozen=True)
class Program:
    """One stage, pickled with the places that it reads and writes. All runs of a plan share it."""

    position: int
    room: int  # These are the bytes that all tasks in one process may hold together.
    overlap: Overlap
    code: bytes = field(repr=False)  # It may hold credentials.
    fit: Fit
    version: str = field(default_factory=lambda: __version__)


@dataclass(frozen=True)
class Call:
    """What differs from one run of a plan to the next."""

    topic: str  # Tasks log their events under this name.
    name: str | None  # If given, tasks use the places that `renew_place` makes for this name.
    arguments: Sequence[np.ndarray] = field(repr=False)


class _SentArgument(Argument):
    """Takes its value from the running task's `Call`, since calls share the unpickled stage."""

    def __init__(self, position: int, shape: Shape, dtype: np.dtype) -> None:
        super().__init__(shape, dtype)
        self._position = position

    @property
    def value(self) -> np.ndarray:  # type: ignore[override]
        return _arguments.get()[self._position]


class _Elsewhere(Stage):
    """Stands for a stage that a program only reads, and so keeps the program small."""

    def __init__(self, name: str, layout: Layout) -> None:
        self.name = name
        self.set_layout(layout)


class _StagePickler(cloudpickle.Pickler):
    stage: Stage | None
    planned: Collection[Stage]
    arguments: list[Argument] | None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Stage) and value is not self.stage and value in self.planned:
            return _Elsewhere, (value.name, value.layout)
        if isinstance(value, Argument) and self.arguments is not None and value.value is not None:
            if value not in self.arguments:
                self.arguments.append(value)
            return _SentArgument, (self.arguments.index(value), value.shape, value.dtype)
        if isinstance(value, Lease):  # A cached program must not keep scratch alive.
            return str, (value.path,)
        return super().reducer_override(value)


def pickle_stage(
    value: Any,
    stage: Stage | None,
    planned: Collection[Stage],
    arguments: list[Argument] | None = None,
) -> bytes:
    """Pickle `value`, with every planned stage but `stage` reduced to its layout.

    Given a list of `arguments`, it adds those that it meets, and leaves their values out.
    """
    pickler = _StagePickler(file := io.BytesIO())
    pickler.stage, pickler.planned, pickler.arguments = stage, planned, arguments
    try:
        pickler.dump(value)
    except (TypeError, pickle.PicklingError) as error:
        raise InvalidArgumentError(
            f"a function cannot be sent to the workers ({error}); make it use no "
            "locks, open files or clients from outside"
        ) from error
    return file.getvalue()


_unpickle = lru_cache(maxsize=8)(pickle.loads)


@lru_cache(maxsize=8)
def _load_program(code: bytes, call: str | None) -> tuple[Stage, Places]:
    stage, used = _unpickle(code)
    return stage, [(s, at, renew_place(place, call) if call else place) for s, at, place in used]


def run_program(
    program: Program,
    call: Call,
    position: int,
    size: int,
    coords: Sequence[Coord],
    *inputs: Held | None,
) -> Held | None:
    """Do the step at `position`, which needs `size` bytes. Return the tiles that are not stored."""
    overlap, room = _check_worker(program, size)
    stage, used = _load_program(program.code, call.name)
    places, held = {}, {}
    for each, at, place in used:
        if place.location is None:
            place = held[at] = HeldTiles(place.layout)
        places[each] = place
    for blocks in filter(None, inputs):
        for (at, coord), block in blocks.items():
            held[at].write(coord, block)
    with _gate.admit(size, overlap, room, _free_thread) as slot, serial_blas:
        _tell(call.topic, [position])
        (context := copy_context()).run(_arguments.set, call.arguments)
        receipt = context.run(make_tiles, stage, coords, places, slot=slot)
    _tell(call.topic, [position, *map(int, receipt[:4]), *receipt[4:]])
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
