"""Dense tiles, stored as an ordinary sharded Zarr v3 array."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np

from outcore.base import buffers
from outcore.base.regions import (
    Coord,
    Grid,
    Region,
    Shape,
    ceil_div,
    extent,
    index,
    overlap,
    round_up,
)
from outcore.base.units import KiB
from outcore.storage.files.location import Location
from outcore.storage.files.remote_reader import JOINED_BYTES
from outcore.storage.tiles import shards
from outcore.storage.tiles.layout import Layout
from outcore.storage.tiles.store import TileStore

# A slab of this size is verified and copied while it is still in a core's cache.
_SLAB_BYTES = 512 * KiB


class DenseStore(TileStore):
    """A store in which each tile is one shard, cut into slabs of equal shape."""

    def __init__(
        self, location: Location, layout: Layout, job: str, slab: Shape | None = None
    ) -> None:
        super().__init__(location, layout, job)
        self.slab_shape = slab or slab_shape(layout)
        self.chunk_shape = tuple(map(round_up, layout.grid.tile, self.slab_shape))
        self._slab_grid = Grid.regular(self.shape, self.slab_shape)
        self._slabs_along = tuple(map(ceil_div, self.chunk_shape, self.slab_shape))

    @property
    def slab_bytes(self) -> int:
        return math.prod(self.slab_shape) * self.dtype.itemsize

    @property
    def grain(self) -> Shape:
        return self.slab_shape

    @property
    def overhead(self) -> int:
        return 2 * self.slab_bytes

    def fetched_bytes(self, region: Region) -> int:
        if self.pattern is None or self.pattern.fills(region):
            return super().fetched_bytes(region)
        parts = ((*region[:-2], *part) for part in self.pattern.cut_occupied(region))
        return sum(TileStore.fetched_bytes(self, part) for part in parts)

    def count_requests(self, region: Region) -> int:
        total = 0
        for coord in self.layout.tiles(region) if self.shape else ():
            slots, _ = self._list_slabs(overlap(region, self.layout.grid.region(coord)))
            runs = 1 + sum(b != a + 1 for a, b in itertools.pairwise(slots))
            total += 1 + max(runs, ceil_div(len(slots) * self.slab_bytes, JOINED_BYTES))
        return total or int(not self.shape)

    def tile_bytes(self, coord: Coord) -> int:
        slabs = math.prod(map(ceil_div, extent(self.layout.grid.region(coord)), self.slab_shape))
        return shards.shard_size(slabs, self.slab_bytes, self.slots)

    def read(self, region: Region, out: np.ndarray | None = None) -> np.ndarray:
        if out is None:
            out = buffers.empty(extent(region), self.dtype)
        if not self.shape:
            out[...] = self._read_scalar()
            return out
        tiles = list(self.layout.tiles(region))
        if len(tiles) < math.prod(extent(self.layout.grid.touching(region))):
            out[...] = 0
        for coord in tiles:
            slots, spans = self._list_slabs(overlap(region, self.layout.grid.region(coord)))
            # Indices are worked out for each axis, since doing so for each slab rivals its read.
            places = itertools.product(*map(_locate_in_span, spans, region))
            parts = itertools.product(*map(_locate_in_slabs, spans, region))
            views = [out[place] for place in places]
            with self._shard(coord) as shard:
                slabs = shard.slabs(slots, list(map(self._view_as_slab, views)))
                for part, view, data in zip(parts, views, slabs, strict=True):
                    if not np.may_share_memory(data, view):
                        view[...] = data.view(self.dtype).reshape(self.slab_shape)[part]
        return out

    def _view_as_slab(self, view: np.ndarray) -> np.ndarray | None:
        """Return the bytes of `view`, if a slab can be read straight into them."""
        fits = view.shape == self.slab_shape and view.dtype == self.dtype
        return shards.as_bytes(view) if fits and view.flags.c_contiguous else None

    def write(self, coord: Coord, block: np.ndarray) -> None:
        if self.shape:
            super().write(coord, block)
        else:  # Zarr cannot shard a scalar.
            data = shards.as_bytes(block)
            self.location.put(self.name(coord), [data.data, shards.checksum(data)])

    def check(self, coord: Coord) -> None:
        if self.shape:
            super().check(coord)
        else:
            self._read_scalar()

    def _read_scalar(self) -> np.ndarray:
        with self._damage_named(()), self._open_tile(()) as file:
            data = file.read(0, self.dtype.itemsize + shards.CRC_SIZE).copy()
            return (
                shards.verify_checksum(data, self.dtype.itemsize, "it").view(self.dtype).reshape(())
            )

    def _list_slabs(self, region: Region) -> tuple[list[int], list[list[range]]]:
        """List the slots of the slabs that meet a region in one tile, and their spans by axis."""
        positions, slots = self._slab_grid.touching(region), [0]
        for along, count in zip(positions, self._slabs_along, strict=True):
            slots = [slot * count + position % count for slot in slots for position in along]
        spans = [[self._slab_grid.span(a, p) for p in along] for a, along in enumerate(positions)]
        return slots, spans

    def _slabs(self, coord: Coord, block: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        region = self.layout.grid.region(coord)
        buffer, block = buffers.empty(self.slab_shape, self.dtype), block.view()
        block.flags.writeable = False  # Read-only slabs can be written several at a time.
        slots, spans = self._list_slabs(region)
        for slot, box in zip(slots, itertools.product(*spans), strict=True):
            part = block[index(box, region)]
            if part.shape != self.slab_shape:
                buffer[...] = 0
            elif part.flags.c_contiguous:
                yield slot, part
                continue
            buffer[index(box, box)] = part
            yield slot, buffer


def _locate_in_span(slabs: list[range], span: range) -> list[slice]:
    return [slice(max(0, each.start - span.start), each.stop - span.start) for each in slabs]


def _locate_in_slabs(slabs: list[range], span: range) -> list[slice]:
    return [
        slice(max(0, span.start - each.start), min(each.stop, span.stop) - each.start)
        for each in slabs
    ]


def slab_shape(layout: Layout) -> Shape:
    """Choose a slab that divides the tile wherever another tile follows it."""
    tile, counts = layout.grid.tile, layout.grid.counts
    slab = [1] * len(tile)
    for axis in reversed(range(len(tile))):
        fitting = max(1, _SLAB_BYTES // layout.dtype.itemsize // math.prod(slab))
        wanted = min(tile[axis], layout.slab[axis] if layout.slab else fitting)
        if counts[axis] > 1:
            slab[axis] = _find_near_divisor(tile[axis], wanted)
        elif layout.slab and tile[axis] >= 4 * wanted:
            slab[axis] = wanted  # Readers line up with it, and little is padded.
        else:
            slab[axis] = ceil_div(tile[axis], ceil_div(tile[axis], wanted))
    return tuple(slab)


def _find_near_divisor(size: int, wanted: int) -> int:
    if size % wanted == 0:
        return wanted
    small = [d for d in range(1, math.isqrt(size) + 1) if size % d == 0]
    return min(small + [size // d for d in small], key=lambda d: abs(math.log(d / wanted)))
