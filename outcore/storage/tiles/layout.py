"""A tensor that is written once, a tile at a time, wherever the tiles are kept."""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from outcore.base import buffers
from outcore.base.errors import IntegrityError
from outcore.base.pattern import Pattern
from outcore.base.regions import Coord, Grid, Region, Shape, extent, whole
from outcore.storage.source import Block, Source

Record = Mapping[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Fields:
    """The named vectors of each record, and in `bounds[record, field]` their greatest lengths."""

    dtypes: Mapping[str, np.dtype]
    bounds: np.ndarray
    estimates: np.ndarray | None = None  # Records that are far below their bounds have these bytes.

    @cached_property
    def record_bytes(self) -> np.ndarray:
        """The most bytes that each record holds."""
        return self.bounds @ np.array([dtype.itemsize for dtype in self.dtypes.values()])

    @property
    def likely_bytes(self) -> np.ndarray:
        """The bytes to expect of each record, for planning I/O and disk, but never memory."""
        return self.record_bytes if self.estimates is None else self.estimates

    def bounds_of(self, name: str) -> np.ndarray:
        return self.bounds[:, list(self.dtypes).index(name)]


@dataclass(frozen=True, eq=False)
class Layout:
    """How a tensor is cut into tiles, and which of them exist."""

    grid: Grid
    dtype: np.dtype
    sparse: bool = False
    pattern: Pattern | None = None  # It covers the last two axes. A sparse layout has one.
    # By default a dense tile's slabs are bands of whole rows. Other tiles' slabs count bytes.
    slab: Shape | None = None
    fields: Fields | None = None  # With these, the grid has one axis, and each tile is a record.

    def tiles(self, region: Region | None = None) -> Iterator[Coord]:
        """The tiles that overlap `region` and are not known to be zero."""
        region = whole(self.grid.shape) if region is None else region
        positions = self.grid.touching(region)
        if self.pattern is None:
            return itertools.product(*positions)
        occupied = self.pattern.occupied(region)
        return (batch + tile for batch in itertools.product(*positions[:-2]) for tile in occupied)


class Tiles(Source):
    """The defaults suit tiles in memory, which cost no I/O and do not outlive their run."""

    label = "memory"
    is_result = False  # A result is never retired, which spares its tasks a question to the store.

    def __init__(self, layout: Layout) -> None:
        self.layout, self.shape, self.dtype = layout, layout.grid.shape, layout.dtype
        self.pattern, self.sparse = layout.pattern, layout.sparse

    def fingerprint(self) -> str:
        raise AssertionError("only a finished store is an input")

    def prepare(self) -> None:
        """Get ready to take tiles, also after `retire`."""

    def buffer(self, coord: Coord) -> np.ndarray | None:
        """Where to compute a dense tile. Other kinds of tile bring their own memory."""
        if self.sparse or self.layout.fields:
            return None
        return buffers.empty(extent(self.layout.grid.region(coord)), self.dtype)

    def read_field(self, position: int, name: str, span: range | None = None) -> np.ndarray:
        """One field of a record, or a part of it."""
        return self.read_fields(position, {name: span})[0]

    def read_fields(self, position: int, spans: Mapping[str, range | None]) -> list[np.ndarray]:
        """Some fields of a record, each whole or the given span of it."""
        (record,) = self.read((range(position, position + 1),))
        return [record[n] if s is None else record[n][s.start : s.stop] for n, s in spans.items()]

    @abstractmethod
    def write(self, coord: Coord, block: Block) -> None: ...

    def tile_bytes(self, coord: Coord) -> int:
        """The bytes that writing a tile puts on the disk; at most, if sparse."""
        return 0

    def has(self, coord: Coord) -> bool:
        return False

    def committed(self) -> set[Coord]:
        return set()

    def check(self, coord: Coord) -> None:
        """Read a whole committed tile, and raise IntegrityError if it is damaged."""

    def is_sound(self, coord: Coord) -> bool:
        try:
            self.check(coord)
        except IntegrityError:
            return False
        return True

    def discard(self, coord: Coord) -> None:
        """Forget a committed tile."""

    def retire(self) -> None:
        """Free the tiles, which nothing will read again."""

    def is_retired(self) -> bool:
        return False
