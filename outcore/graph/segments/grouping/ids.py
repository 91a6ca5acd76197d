"""The ids that grouping leaves in scratch, as a vector."""

from __future__ import annotations

from typing import Any

import numpy as np

from outcore.base import buffers
from outcore.base.regions import Grid, Region, extent, index, meet, shift, split
from outcore.base.units import MiB
from outcore.graph.segments.grouping.stages import SHORT_CODES
from outcore.kernels.labels.keys import translate
from outcore.storage.formats.tables.labels import Labels
from outcore.storage.source import Source
from outcore.storage.tiles.packed import RecordStore

_PIECE_ROWS = 2**18


class GroupIds(Source):
    """It is identified by its labels and not by its scratch, so a job that reads it can resume."""

    dtype = np.dtype("int32")

    def __init__(
        self,
        labels: Labels,
        grid: Grid,
        keys: RecordStore,
        ids: RecordStore,
        counts: np.ndarray,
        shares: np.ndarray,
    ) -> None:
        """Each chunk has `counts` keys of its own, and those of the first too if it `shares`."""
        self._labels, self._grid, self._ids = labels, grid, ids
        self._counts, self._shares, self._positions = counts, shares, np.cumsum(counts > 0) - 1
        self._keys = keys if (counts < SHORT_CODES).any() else None
        self._shared = ids.read_field(0, "ids") if shares.any() else None
        self.shape, self.label, self.untracked = labels.shape, labels.label, labels.untracked
        self.location, self.searched = ids.location, labels.searched

    def fingerprint(self) -> str:
        return f"ids of {self._labels.fingerprint()}"

    @property
    def overhead(self) -> int:
        return min(4 * MiB, 2**12 + 32 * self._grid.tile[0])

    def read(self, region: Region, out: np.ndarray | None = None) -> np.ndarray:
        out = buffers.empty(extent(region), self.dtype) if out is None else out
        for chunk in self._grid.touching(region)[0]:
            own, table = self._grid.span(0, chunk), self._read_table(chunk)
            for rows in split(meet(own, region[0]), _PIECE_ROWS):
                part, span = out[index((rows,), region)], shift(rows, -own.start)
                if table is None:
                    part[...] = self._ids.read_field(int(self._positions[chunk]), "ids", span)
                else:
                    assert self._keys is not None
                    codes = self._keys.read_field(chunk, "codes", span)
                    if part.flags.carray and part.dtype == self.dtype:
                        translate(codes, table, part)
                    else:
                        part[...] = table[codes]
        return out

    def _read_table(self, chunk: int) -> np.ndarray | None:
        """Return the id for each of a chunk's codes, if those are short."""
        if self._counts[chunk] >= SHORT_CODES:
            return None
        parts: list[Any] = [self._shared] if self._shares[chunk] else []
        if self._counts[chunk]:
            parts.append(self._ids.read_field(int(self._positions[chunk]), "ids"))
        table = buffers.empty((sum(map(len, parts)) + 1,), self.dtype)
        return np.concatenate([*parts, [-1]], out=table)
