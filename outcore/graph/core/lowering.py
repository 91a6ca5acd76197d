"""What an op may ask while it is lowered, and helpers for choosing tiles."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NoReturn, TypeVar

import numpy as np

from outcore.base.errors import BudgetError
from outcore.base.regions import Region, Shape, align, band, ceil_div, round_up
from outcore.base.units import KiB, MiB
from outcore.graph.core.node import Node, Stage
from outcore.kernels.sparse.products import KERNELS
from outcore.storage.source import Block, Entries, Source

Arrays = dict[str, np.ndarray]
AnyStage = TypeVar("AnyStage", bound=Stage)

# These are the values that `TaskLimits.sparse_kernel` takes, the default first.
SPARSE_KERNELS = KERNELS
# The edge of the square slabs in which matrices are stored and streamed.
SLAB_EDGE = 256
_SHORT_SLAB_ELEMENTS = 2**14
# A task may need this many bytes for each entry of a sparse tile.
SPARSE_ENTRY_BYTES = 160
# Planning and scheduling more tiles than this would take too much time and memory.
MOST_TILES = 2_000_000
# The driver holds this much for each task of a run. A budget's margin covers a small task graph.
TASK_BYTES, SMALL_GRAPH_BYTES = 3 * KiB, 4 * MiB


@dataclass(frozen=True)
class TaskLimits:
    """All that tile sizes and reduction orders depend on. A job pins it to resume bit for bit."""

    memory: int  # This is the most that one task may hold.
    slots: int  # This many tasks run at once, over all workers.
    max_tile: int | None
    portable: bool  # If true, tasks may run in other processes, now or after a resume.
    sparse_kernel: str


class TaskTooLargeError(Exception):
    """Work whose smallest sensible task needs `task_bytes`. The planner words it for the user."""

    def __init__(self, what: str, task_bytes: int, smallest: Stage | None = None) -> None:
        self.what, self.task_bytes, self.smallest = what, task_bytes, smallest


class Planner(ABC):
    """What an op may ask about the budget and about its inputs while it chooses its tiles."""

    def __init__(self, limits: TaskLimits) -> None:
        self.limits = limits
        self.memory, self.slots, self.max_tile = limits.memory, limits.slots, limits.max_tile
        # This raises if the driver cannot hold so many bytes for the named op.
        self.check_driver: Callable[[str, int], None] = lambda what, size: None
        self._held: dict[int, np.ndarray] = {}

    @property
    def held_bytes(self) -> int:
        """The bytes of the arrays that the driver holds for ops until the run ends."""
        return sum(array.nbytes for array in self._held.values())

    def hold(self, what: str, array: np.ndarray) -> None:
        """Count an array that the driver keeps for the op `what` until the run ends."""
        self._held[id(array)] = array
        self.check_room(what, 0)

    def check_room(self, what: str, size: int) -> None:
        """Refuse the op `what` unless the driver can hold `size` more bytes while it plans."""
        self.check_driver(what, self.held_bytes + size)

    def check_tasks(self, name: str, shape: Shape, count: int) -> None:
        """Refuse an op of too many tasks before they are listed, which would take long."""
        check_tile_count(name, shape, count)
        self.check_room(
            f"{name} in a run of {count:,} tasks", count * TASK_BYTES - SMALL_GRAPH_BYTES
        )

    @abstractmethod
    def probe(self, target: Node) -> Block:
        """The value of a small lowered node on which sizes depend."""

    @abstractmethod
    def analysis(self, key: object, work: Callable[[], Arrays], of_op: bool = True) -> Arrays:
        """The result of `work`, which is kept for later calls and pinned in a job.

        It may depend only on `key`, which is plain data, and, if `of_op`, on the op being lowered.
        The caller must not modify it.
        """

    @abstractmethod
    def peek(self, target: Node, regions: Sequence[Region]) -> list[np.ndarray] | None:
        """A few elements of a lowered node, or None if getting them would run an op."""

    @abstractmethod
    def import_entries(self, entries: Entries) -> Source:
        """Turn a file that can only be read in order into data that can be read anywhere."""

    def refuse(self, what: str, task_bytes: int) -> NoReturn:
        """Give up on work whose smallest sensible task needs `task_bytes`."""
        raise TaskTooLargeError(what, task_bytes)

    @property
    def sparse_entries(self) -> int:
        """The most entries that a new sparse tile should hold."""
        return max(64, min(2**19, self.memory // SPARSE_ENTRY_BYTES))

    @property
    def takes_slow_pieces(self) -> bool:
        """Whether an op may propose slow, tiny pieces. With more slots, fewer tasks are quicker."""
        return self.slots == 1

    def cap(self, size: int) -> int:
        """Limit a tile's edge to `max_tile`."""
        return max(1, min(size, self.max_tile or size))

    def first_fitting(self, stages: Iterable[AnyStage]) -> AnyStage:
        """Return the first stage within the budget. Raise TaskTooLargeError if there is none."""
        smallest = None
        for stage in stages:
            if stage.peak <= self.memory:
                return stage
            if smallest is None or stage.peak < smallest.peak:
                smallest = stage
        assert smallest is not None
        raise TaskTooLargeError(smallest.name, smallest.peak, smallest)

    def bands(self, shape: Shape, elements: int, grain: Shape | None = None) -> Iterator[Shape]:
        """Yield ever smaller row-major tiles: of whole grains, within a grain, then of any size."""
        # Smaller tiles would fit any budget, but be too many or fetch each grain too often.
        least = max(1, min(elements, max(2**10, min(elements, math.prod(grain or ())) // 16)))
        sizes = [elements >> halvings for halvings in range((elements // least).bit_length())]

        def generate() -> Iterator[Shape]:
            yield from (band(shape, size, grain) for size in sizes)
            if grain:
                one = band(shape, 1, grain)
                yield from (tuple(map(align, band(one, size), one)) for size in sizes)
                yield from (band(shape, size) for size in sizes)

        return (tile for tile, _ in groupby(tuple(map(self.cap, each)) for each in generate()))

    def streaming_elements(self, size: int, itemsize: int) -> int:
        """Return a tile size for one pass over `size` elements that gives every slot some tasks."""
        tile_bytes = min(2**25, max(2**21, size * itemsize // (4 * self.slots)))
        return 2 ** math.ceil(math.log2(max(tile_bytes // itemsize, size // 2**15)))

    def edges(self, size: int) -> list[int]:
        """Return the tile edges that cut `size` evenly into whole slabs, from the largest down."""
        largest = self.cap(size)
        found = {largest, SLAB_EDGE, 128, 64, 32}
        wanted = float(largest)
        while wanted > SLAB_EDGE:
            found.add(round_up(ceil_div(size, ceil_div(size, int(wanted))), SLAB_EDGE))
            wanted *= 0.88
        return sorted((edge for edge in found if edge <= largest), reverse=True)


def check_tile_count(name: str, shape: Shape, tiles: int) -> None:
    """Refuse a run of too many `tiles`, naming the op that has the most."""
    if tiles > MOST_TILES:
        raise BudgetError(
            f"{name} of shape {shape} brings the run to {tiles:,} tiles, and the limit is "
            f"{MOST_TILES:,}; raise memory or max_tile, or compute it in parts"
        )


def matrix_slab(ndim: int) -> Shape:
    """Return the shape of a square slab of one matrix in a stack with `ndim` axes."""
    return (1,) * (ndim - 2) + (SLAB_EDGE, SLAB_EDGE)


def shorten_slab(tile: Shape) -> Shape | None:
    """Return a short slab for a narrow tile that is read a few rows at a time, or else None."""
    # A slab must divide its tile. Below this height, the nearest divisor could be tiny.
    width, least = math.prod(tile[1:]), math.isqrt(tile[0]) + 1
    fits = width * least <= _SHORT_SLAB_ELEMENTS
    return (_SHORT_SLAB_ELEMENTS // width, *tile[1:]) if fits else None
