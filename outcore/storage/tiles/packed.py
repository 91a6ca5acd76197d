"""Tiles that are a few vectors, packed end to end into the slabs of one shard."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from outcore.base import buffers
from outcore.base.errors import IntegrityError
from outcore.base.regions import Coord, Region, ceil_div, index, round_up, split
from outcore.base.units import KiB
from outcore.storage.files.location import Location
from outcore.storage.source import Block
from outcore.storage.tiles import shards
from outcore.storage.tiles.layout import Fields, Layout, Record
from outcore.storage.tiles.store import TileStore, chunk_name

_LENGTH = np.dtype("<i8")


class PackedStore(TileStore):
    """`packing` is the bytes of a shard and of a slab. By default they suit the `largest` tile."""

    def __init__(
        self,
        location: Location,
        layout: Layout,
        job: str,
        largest: int,
        packing: tuple[int, int] | None,
        largest_slab: int = 256 * KiB,
    ) -> None:
        super().__init__(location, layout, job)
        wanted = ceil_div(largest, 16) if layout.slab is None else layout.slab[-1]
        slab = min(largest_slab, round_up(wanted, 256))
        capacity, slab = packing or (round_up(largest, slab), slab)
        units = (1,) * len(self.shape)
        self._largest, self.chunk_shape, self.slab_shape = (
            largest,
            (*units, capacity),
            (*units, slab),
        )

    @abstractmethod
    def _packed_bytes(self, coord: Coord) -> int:
        """Return the most bytes that a tile's vectors take."""

    @abstractmethod
    def _vectors(self, coord: Coord, block: Block) -> Sequence[np.ndarray]:
        """Return the vectors that are stored for `block`, in order."""

    @property
    def slab_bytes(self) -> int:
        return self.slab_shape[-1]

    @property
    def overhead(self) -> int:
        return self._largest + 2 * self.slab_bytes

    def name(self, coord: Coord) -> str:
        return chunk_name((*coord, 0))

    def tile_bytes(self, coord: Coord) -> int:
        slabs = ceil_div(self._packed_bytes(coord), self.slab_bytes)
        return shards.shard_size(slabs, self.slab_bytes, self.slots)

    def _describe_nonsense(self, coord: Coord, what: str) -> IntegrityError:
        return IntegrityError(
            f"{self.label}: {self.name(coord)} has the right checksum, but holds {what} that is "
            "out of range; restore the store, or save it again with overwrite=True"
        )

    def _read_vector(
        self, shard: shards.Shard, start: int, items: range, dtype: np.dtype
    ) -> np.ndarray:
        """Read the `items` of the vector that begins at byte `start`."""
        if not items:
            return np.empty(0, dtype)
        wanted = range(start + items.start * dtype.itemsize, start + items.stop * dtype.itemsize)
        vector = buffers.empty((len(items),), dtype)  # SciPy would copy a view of a byte array.
        out = vector.view(np.uint8)
        spans = split(wanted, self.slab_bytes)
        slots = [span.start // self.slab_bytes for span in spans]
        views = [out[span.start - wanted.start : span.stop - wanted.start] for span in spans]
        targets = [view if len(view) == self.slab_bytes else None for view in views]
        for span, view, data in zip(spans, views, shard.slabs(slots, targets), strict=True):
            if data is not view:
                first = span.start % self.slab_bytes
                view[...] = data[first : first + len(span)]
        return vector

    def _slabs(self, coord: Coord, block: Block) -> Iterator[tuple[int, np.ndarray]]:
        buffer, filled, slot = np.empty(self.slab_bytes, np.uint8), 0, 0
        for data in map(shards.as_bytes, self._vectors(coord, block)):
            data = data.view()
            data.flags.writeable = False  # Read-only slabs can be written several at a time.
            while data.size:
                taken = min(data.size, buffer.size - filled)
                if taken < buffer.size:
                    buffer[filled : filled + taken] = data[:taken]
                if filled + taken == buffer.size:
                    yield slot, buffer if filled else data[:taken]
                    slot += 1
                data, filled = data[taken:], (filled + taken) % buffer.size
        if filled:
            buffer[filled:] = 0
            yield slot, buffer


class RecordStore(PackedStore):
    """A tile is a record: the lengths of its fields, and then the fields."""

    def __init__(
        self, location: Location, layout: Layout, job: str, packing: tuple[int, int] | None = None
    ) -> None:
        assert layout.fields is not None
        self.fields: Fields = layout.fields
        self._header_bytes = len(self.fields.dtypes) * _LENGTH.itemsize
        largest = self._header_bytes + int(self.fields.record_bytes.max(initial=0))
        # A record is padded to whole slabs, which would waste much of one that is mostly small.
        slab = 256 * KiB if self.fields.estimates is None else 64 * KiB
        super().__init__(location, layout, job, largest, packing, slab)
        self._lengths: dict[int, list[int]] = {}

    def _packed_bytes(self, coord: Coord) -> int:
        if self.fields.estimates is not None and coord[0] in self._lengths:
            return self._header_bytes + self.measure_record(coord[0])
        return self._header_bytes + int(self.fields.likely_bytes[coord[0]])

    def write(self, coord: Coord, block: Record) -> None:
        lengths = [np.size(block[name]) for name in self.fields.dtypes]
        if (lengths > self.fields.bounds[coord[0]]).any():
            raise AssertionError(f"record {coord[0]} exceeds its planned size")
        self._lengths[coord[0]] = lengths  # The file's space is reserved by these.
        super().write(coord, block)

    def measure_field(self, position: int, name: str) -> int:
        """Return the length of one field of a committed record."""
        if position not in self._lengths:
            self.read_field(position, name, range(0))
        return self._lengths[position][list(self.fields.dtypes).index(name)]

    def measure_record(self, position: int) -> int:
        """Return the bytes that a committed record's fields take."""
        dtypes = self.fields.dtypes
        return sum(self.measure_field(position, name) * dtypes[name].itemsize for name in dtypes)

    def _vectors(self, coord: Coord, block: Record) -> Sequence[np.ndarray]:
        vectors = [np.asarray(block[name], dtype) for name, dtype in self.fields.dtypes.items()]
        return [np.array(self._lengths[coord[0]], _LENGTH), *vectors]

    def fetched_bytes(self, region: Region) -> int:
        return int(self.fields.likely_bytes[index(region)].sum())

    def read(self, region: Region, out: np.ndarray | None = None) -> list[Record]:
        spans = dict.fromkeys(self.fields.dtypes)
        return [dict(zip(spans, self.read_fields(at, spans), strict=True)) for at in region[0]]

    def read_fields(self, position: int, spans: Mapping[str, range | None]) -> list[np.ndarray]:
        dtypes, vectors, start = self.fields.dtypes, {}, self._header_bytes
        with self._shard((position,)) as shard:
            if position not in self._lengths:  # Reading them costs a whole slab.
                header = self._read_vector(shard, 0, range(len(dtypes)), _LENGTH)
                if ((header < 0) | (header > self.fields.bounds[position])).any():
                    raise self._describe_nonsense((position,), "a length")
                self._lengths[position] = header.tolist()
            for (name, dtype), length in zip(dtypes.items(), self._lengths[position], strict=True):
                if name in spans:
                    span = spans[name]
                    items = range(length) if span is None else range(length)[span.start : span.stop]
                    vectors[name] = self._read_vector(shard, start, items, dtype)
                start += length * dtype.itemsize
        return [vectors[name] for name in spans]
