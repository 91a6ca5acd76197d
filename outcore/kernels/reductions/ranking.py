"""The best `k` elements along one axis, in one pass over the data.

A line's state lies along one more axis, which comes last: `k` values, their positions, and the
number of elements that it has seen. The data must arrive in order. NaN ranks above every number,
as in `np.sort`, and of equal values the earlier is the better.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from outcore.base.dtypes import widen
from outcore.kernels.reductions.entries import locate_entries
from outcore.kernels.reductions.state import choose_state_dtype

# This is the position of a place that holds no element yet. Each state's dtype holds it exactly.
_VACANT = 2**62


@dataclass(frozen=True)
class Ranking:
    """A reduction whose result is its state, with the best element first."""

    k: int
    is_largest: bool
    name = "topk"

    @property
    def words(self) -> int:
        """The size of the last axis."""
        return 2 * self.k + 1

    def state_type(self, dtype: np.dtype) -> tuple[int, np.dtype]:
        """Return the number of planes and the dtype of the state for data of `dtype`."""
        return 1, choose_state_dtype(dtype)

    def start(self, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        """Return the state of no data. `shape` includes the last axis."""
        state = np.zeros((1, *shape), wide := choose_state_dtype(dtype))
        if wide.kind == "f":
            state[..., : self.k] = -np.inf if self.is_largest else np.nan
        else:
            state[..., : self.k] = np.iinfo(wide).min if self.is_largest else np.iinfo(wide).max
        state[..., self.k : -1] = _VACANT
        return state

    def absorb_axes(self, state: np.ndarray, data: np.ndarray, axes: Sequence[int]) -> None:
        """Add `data`, reduced over its one axis in `axes`. This may copy both."""
        from outcore.kernels.reductions import ranking_loops

        # The axes are taken in the order in which they lie in memory.
        order = sorted(range(data.ndim), key=lambda axis: -data.strides[axis])
        data, at = _widen(np.ascontiguousarray(data.transpose(order))), order.index(axes[0])
        outer, size = math.prod(data.shape[:at]), data.shape[at]
        with _view_lines(np.expand_dims(state[0], axes[0]).transpose(*order, -1)) as heaps:
            if outer == len(heaps):
                ranking_loops.offer_rows(heaps, data.reshape(outer, size), self.is_largest)
            else:
                ranking_loops.offer_columns(heaps, data.reshape(outer, size, -1), self.is_largest)
        state[..., -1] += size

    def absorb_entries(
        self, state: np.ndarray, block: sp.csr_array | sp.csc_array, axis: int, first: int
    ) -> None:
        """Add a sparse block that begins `first` elements along `axis`.

        Only the elements up to each line's last entry are added. All that was skipped is zero.
        """
        from outcore.kernels.reductions import ranking_loops

        if not block.has_sorted_indices:
            block = block.sorted_indices()
        lines, places = (locate_entries(block, each).astype(np.int64) for each in (1 - axis, axis))
        places += first
        values = np.ascontiguousarray(block.data, state.dtype)
        with _view_lines(state) as heaps:
            ranking_loops.offer_entries(heaps, lines, places, values, self.is_largest)

    def fill_with_zeros(self, state: np.ndarray, size: int) -> None:
        """Add zeros to each line until it has seen `size` elements."""
        from outcore.kernels.reductions import ranking_loops

        with _view_lines(state) as heaps:
            ranking_loops.offer_last_zeros(heaps, size, self.is_largest)

    def merge(self, state: np.ndarray, other: np.ndarray) -> None:
        """Add `other`, whose data comes later, to `state`."""
        from outcore.kernels.reductions import ranking_loops

        with _view_lines(state) as heaps:
            later = np.ascontiguousarray(other).reshape(heaps.shape)
            ranking_loops.merge_heaps(heaps, later, self.is_largest)

    def finish(self, state: np.ndarray, out: np.ndarray) -> None:
        """Write the state into `out`, sorted."""
        from outcore.kernels.reductions import ranking_loops

        out[...] = state[0]
        with _view_lines(out) as heaps:
            ranking_loops.sort_heaps(heaps, self.is_largest)


def _widen(data: np.ndarray) -> np.ndarray:
    """Return `data` in a dtype that the loops take."""
    return data.view(np.uint8) if data.dtype == bool else data.astype(widen(data.dtype), copy=False)


@contextmanager
def _view_lines(state: np.ndarray) -> Iterator[np.ndarray]:
    """Give `state` as a contiguous matrix with a row for each line. It may be changed."""
    copy = np.ascontiguousarray(state)
    yield copy.reshape(-1, state.shape[-1])
    if not np.may_share_memory(copy, state):
        state[...] = copy
