"""A folder of write-once tiles. A tile is committed exactly when its file exists."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np

from outcore.base.errors import IntegrityError
from outcore.base.regions import Coord, Region, Shape
from outcore.storage.files.location import (
    PARTIAL_SUFFIX,
    ZARR_METADATA_NAMES,
    Location,
    RangeReader,
)
from outcore.storage.files.shared_disk import wait_to_see
from outcore.storage.source import Block
from outcore.storage.tiles import shards
from outcore.storage.tiles.layout import Layout, Tiles

METADATA = "zarr.json"
_TOMBSTONE = "retired"
_MOST_REMEMBERED_SLOTS = 2**15


def chunk_name(coord: Coord) -> str:
    """The path of a tile's file within its store, as Zarr has it."""
    return "/".join(["c", *map(str, coord)])


class TileStore(Tiles):
    """What dense and sparse stores share. `job` is mixed into every tile's stamp."""

    location: Location
    chunk_shape: Shape  # This is the shape of a shard in the Zarr array.
    slab_shape: Shape
    is_finished = False
    lease: object = None  # For a store in scratch, this keeps it from being removed.

    def __init__(self, location: Location, layout: Layout, job: str) -> None:
        super().__init__(layout)
        self.location, self.job, self.label = location, job, str(location)
        self._indexes: dict[Coord, list[int]] = {}

    @property
    @abstractmethod
    def slab_bytes(self) -> int: ...

    @abstractmethod
    def _slabs(self, coord: Coord, block: Block) -> Iterable[tuple[int, np.ndarray]]: ...

    @abstractmethod
    def tile_bytes(self, coord: Coord) -> int:
        """The size of a tile's file; at most, if sparse."""

    @property
    def slots(self) -> int:
        return math.prod(self.chunk_shape) // math.prod(self.slab_shape)

    def name(self, coord: Coord) -> str:
        return chunk_name(coord)

    def count_requests(self, region: Region) -> int:
        # Each tile's index is a request of its own.
        return super().count_requests(region) + sum(1 for _ in self.layout.tiles(region))

    def fingerprint(self) -> str:
        # Stamps bind every tile to the job, so the job's name stands for the contents.
        return self.job

    def read_signature(self) -> object:
        return self.location.signature(ZARR_METADATA_NAMES)

    def write(self, coord: Coord, block: Block) -> None:
        parts = shards.encode(self._slabs(coord, block), self.slots, self._stamp(coord))
        self.location.put(self.name(coord), parts, self._reserved_bytes(coord))

    def _reserved_bytes(self, coord: Coord) -> int:
        """Return the size of a tile's file if it is known beforehand, or else 0."""
        return 0 if self.sparse else self.tile_bytes(coord)

    def has(self, coord: Coord) -> bool:
        return (self.location / self.name(coord)).is_file()

    def committed(self) -> set[Coord]:
        files = self.location.files()
        return (
            {tile for tile in self.layout.tiles() if self.name(tile) in files} if files else set()
        )

    def check(self, coord: Coord) -> None:
        """Read the whole tile, and raise IntegrityError if it is damaged."""
        self._indexes.pop(coord, None)
        with self._shard(coord, waits=False) as shard:
            for _ in shard.slabs(shard.stored_slots()):
                pass

    def discard(self, coord: Coord) -> None:
        (self.location / self.name(coord)).remove()

    def prepare(self) -> None:
        """Make the store ready to take tiles, also if it was retired."""
        self.location.make_folder()
        if self.is_retired():
            (self.location / _TOMBSTONE).remove()

    def retire(self) -> None:
        """Free the tiles, leaving word for a replayed producer that nothing needs them."""
        with suppress(FileNotFoundError):  # A run that needed none of the tiles made no folder.
            self.location.put(_TOMBSTONE, [b""])
        with suppress(PermissionError):  # A role that may not delete can still finish the job.
            (self.location / "c").remove()

    def is_retired(self) -> bool:
        return not self.is_result and (self.location / _TOMBSTONE).is_file()

    def sweep(self) -> None:
        """Remove what killed writers left."""
        for name in self.location.files():
            if name.endswith(PARTIAL_SUFFIX):
                (self.location / name).remove()

    def _stamp(self, coord: Coord) -> bytes:
        return shards.stamp_for(f"{self.job}/{chunk_name(coord)}")

    @contextmanager
    def _damage_named(self, coord: Coord) -> Iterator[None]:
        try:
            yield
        except (shards.DamagedShardError, FileNotFoundError) as error:
            if self.lease is not None and not self.location.exists():
                raise IntegrityError(
                    f"the scratch of a persisted tensor, {self.label}, is gone. It lasts only "
                    "while the process that called persist uses it; to keep a tensor, use oc.save"
                ) from None
            fault = "it is missing" if isinstance(error, FileNotFoundError) else error
            raise IntegrityError(
                f"{self.label}: chunk {self.name(coord)} cannot be read: {fault}. "
                "Run `outcore verify` on the store, then rerun the job that wrote it"
            ) from None

    @contextmanager
    def _open_tile(self, coord: Coord, waits: bool = True) -> Iterator[RangeReader]:
        """Open a tile's file. One that another host has just committed may be slow to show."""
        path = self.location / self.name(coord)
        with ExitStack() as stack:
            try:
                file = stack.enter_context(path.ranges())
            except FileNotFoundError:
                if self.is_finished or not waits:
                    raise
                wait_to_see(path, lambda: path.is_file() or self._is_given_up())
                file = stack.enter_context(path.ranges())
            yield file

    def _is_given_up(self) -> bool:
        return self.is_retired() or not self.location.exists()

    @contextmanager
    def _shard(self, coord: Coord, waits: bool = True) -> Iterator[shards.Shard]:
        with self._damage_named(coord), self._open_tile(coord, waits) as file:
            offsets = self._indexes.get(coord)
            if offsets is None:
                offsets = shards.read_index(file, self.slots, self._stamp(coord))
                self._remember_index(coord, offsets)
            yield shards.Shard(file, offsets, self.slab_bytes)

    def _remember_index(self, coord: Coord, offsets: list[int]) -> None:
        # A finished store can be replaced while it is read, so its stamps are checked each time.
        if not self.is_finished and not self.location.is_local:
            if len(self._indexes) * self.slots > _MOST_REMEMBERED_SLOTS:
                self._indexes = {}
            self._indexes[coord] = offsets
