"""What a scan does with some rows, given a table of the states that flow into them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from outcore.base import buffers
from outcore.base.regions import index, split
from outcore.graph.segments.ids import check_order, check_range, check_unsorted
from outcore.kernels.reductions.declared import Reduction
from outcore.kernels.reductions.wrapping import CheckedProduct

# The states of this many elements stay in the cache until they are rounded.
_BLOCK_ELEMENTS = 15_000


@dataclass(frozen=True)
class ScanRule:
    """A scan over sorted ids. Its table has one state, that of the segment which is still open."""

    op: str
    arithmetic: Reduction | CheckedProduct
    dtype: np.dtype
    reverse: bool
    exclusive: bool
    segments: int = 1  # The table has a state for each of these.
    is_sorted = True

    @property
    def order(self) -> slice:
        """The slice that puts rows into the order in which they are visited."""
        return slice(None, None, -1 if self.reverse else 1)

    def count_state_bytes(self, elements: int) -> int:
        """Return the size of the states of so many elements."""
        planes, dtype = self.arithmetic.state_type(self.dtype)
        return planes * dtype.itemsize * elements

    def count_advance_bytes(self, rows: int, width: int) -> int:
        """Return what `advance` allocates."""
        planes, dtype = self.arithmetic.state_type(self.dtype)
        copies = 2 if isinstance(self.arithmetic, CheckedProduct) else 1
        return rows * width * copies * (planes + 1) * dtype.itemsize

    def check(self, ids: np.ndarray, rows: range) -> None:
        """Raise unless the `ids` of `rows` are valid. Compiled loops rely on that."""
        check_order(self.op, ids, rows)
        check_range(self.op, int(ids[0]), 0, 1)

    def absorb(self, table: np.ndarray, data: np.ndarray, ids: np.ndarray) -> None:
        """Add the rows of the matrix `data` to the states in `table`."""
        self.arithmetic.absorb_rows(table, data, ids, int(ids[self.order][-1]))

    def advance(
        self, table: np.ndarray, data: np.ndarray, ids: np.ndarray, out: np.ndarray
    ) -> None:
        """Scan the matrix `data` into `out`, from the states in `table`."""
        order = {"reverse": self.reverse, "exclusive": self.exclusive}
        states = self.arithmetic.scan(data, ids, table[:, 0], **order)
        self.arithmetic.finish(states.reshape(-1, *out.shape), out)


class UnsortedScanRule(ScanRule):
    """A scan over ids in any order. `advance` also updates the table, so rows can be streamed."""

    is_sorted = False

    @property
    def dropped(self) -> float:
        """The result for a row whose id is negative."""
        return 0 if self.dtype.kind in "iu" else np.nan

    def count_advance_bytes(self, rows: int, width: int) -> int:
        elements = min(rows * width, max(width, _BLOCK_ELEMENTS))
        return 2 * self.count_state_bytes(elements) + 80 * elements

    def check(self, ids: np.ndarray, rows: range) -> None:
        check_unsorted(self.op, ids, self.segments)

    def absorb(self, table: np.ndarray, data: np.ndarray, ids: np.ndarray) -> None:
        self.arithmetic.absorb_rows(table, data, ids, 0)

    def advance(
        self, table: np.ndarray, data: np.ndarray, ids: np.ndarray, out: np.ndarray
    ) -> None:
        data, ids, out = data[self.order], ids[self.order], out[self.order]
        if data.size > _BLOCK_ELEMENTS:  # Faulting in each block's temporaries would be slow.
            buffers.keep_heap(32 * _BLOCK_ELEMENTS)
        for rows in split(range(len(ids)), max(1, _BLOCK_ELEMENTS // data.shape[1])):
            part = index((rows,))
            states = self.arithmetic.scan_unsorted(table, data[part], ids[part], self.exclusive)
            self.arithmetic.finish(states.reshape(-1, *out[part].shape), out[part])
        if ids.min() < 0:
            out[ids < 0] = self.dropped
