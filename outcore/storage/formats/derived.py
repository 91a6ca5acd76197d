"""Sources whose values follow, block by block, from what another source stores."""

from __future__ import annotations

import math

import numpy as np

from outcore.base import buffers
from outcore.base.regions import Region, Shape, band, boxes, extent, index, volume
from outcore.storage.formats.packing import Coding
from outcore.storage.source import Source

_DECODED_AT_ONCE = 2**20


class Derived(Source):
    """A view of `stored`, which is the same input as far as jobs and messages go."""

    def __init__(self, stored: Source) -> None:
        self.stored, self.label, self.location = stored, stored.label, stored.location
        self.shape, self.dtype = stored.shape, stored.dtype

    @property
    def untracked(self) -> str | None:  # type: ignore[override]
        return self.stored.untracked

    def fingerprint(self) -> str:
        return repr((type(self).__name__, self.stored.fingerprint()))

    def read_signature(self) -> object:
        return self.stored.read_signature()


class Transposed(Derived):
    """An array whose axes are stored in reverse order."""

    def __init__(self, stored: Source) -> None:
        super().__init__(stored)
        self.shape, self.is_column_major = stored.shape[::-1], len(stored.shape) > 1

    @property
    def grain(self) -> Shape:
        return self.stored.grain[::-1]

    @property
    def overhead(self) -> int:
        return self.stored.overhead

    def read(self, region: Region, out: np.ndarray | None = None) -> np.ndarray:
        return self.stored.read(region[::-1], None if out is None else out.T).T


class Decoded(Derived):
    """An array that is scaled and masked. Times stay the stored numbers."""

    def __init__(self, stored: Source, coding: Coding) -> None:
        super().__init__(stored)
        self.coding, self.dtype, self.libraries = coding, coding.dtype, stored.libraries

    def fingerprint(self) -> str:
        return repr((super().fingerprint(), self.coding))

    @property
    def grain(self) -> Shape:
        return self.stored.grain

    @property
    def overhead(self) -> int:
        # The three extra bytes are for the masks.
        held = math.prod(self._band) * (self.stored.dtype.itemsize + 3)
        return self.stored.overhead + (0 if self.coding.changes_nothing else held)

    @property
    def _band(self) -> Shape:
        return band(self.shape, _DECODED_AT_ONCE, self.stored.grain)

    def fetched_bytes(self, region: Region) -> int:
        return self.stored.fetched_bytes(region)

    def count_requests(self, region: Region) -> int:
        return self.stored.count_requests(region)

    def read(self, region: Region, out: np.ndarray | None = None) -> np.ndarray:
        if self.coding.changes_nothing:
            return self.stored.read(region, out)
        if out is None:
            out = buffers.empty(extent(region), self.dtype)
        is_small = volume(region) <= math.prod(self._band)
        for part in [region] if is_small else boxes(region, self._band):
            values = out[index(part, region)]
            place = values if self.dtype == self.stored.dtype else None
            self.coding.decode(self.stored.read(part, place), values)
        return out
