"""Reducing a sparse block: its stored entries one by one, and then all of its zeros at once."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import scipy.sparse as sp


class Reducer(Protocol):
    """The arithmetic of a reduction, as `declared.Reduction` documents it."""

    @property
    def name(self) -> str: ...

    @property
    def counted(self) -> bool: ...

    def state_type(self, dtype: np.dtype) -> tuple[int, np.dtype]: ...

    def start(self, shape: Sequence[int], dtype: np.dtype) -> np.ndarray: ...

    def absorb_axes(self, state: np.ndarray, data: np.ndarray, axes: Sequence[int]) -> None: ...

    def absorb_rows(
        self, state: np.ndarray, data: np.ndarray, ids: np.ndarray, first: int
    ) -> None: ...

    def merge(self, state: np.ndarray, other: np.ndarray) -> None: ...

    def finish(self, state: np.ndarray, out: np.ndarray) -> None: ...


def locate_entries(block: sp.csr_array | sp.csc_array, axis: int) -> np.ndarray:
    """Return the position along `axis` of each stored entry of `block`."""
    if axis != (block.format == "csc"):
        return block.indices
    return np.repeat(np.arange(block.shape[axis], dtype=block.indices.dtype), np.diff(block.indptr))


def reduce_stored_lines(
    ufunc: np.ufunc, values: np.ndarray, offsets: np.ndarray, totals: np.ndarray
) -> np.ndarray:
    """Combine each of `totals` with the `values` between two neighbouring `offsets`."""
    is_occupied = offsets[1:] > offsets[:-1]
    occupied = slice(None) if is_occupied.all() else np.flatnonzero(is_occupied)
    # For an empty line, `reduceat` would give the next entry.
    totals[occupied] = ufunc(totals[occupied], ufunc.reduceat(values, offsets[:-1][occupied]))
    return totals


def absorb_zeros(reduction: Reducer, state: np.ndarray, zeros: np.ndarray, dtype: np.dtype) -> None:
    """Add to each element of `state` as many zeros of `dtype` as `zeros` says.

    The state of many zeros differs from the state of one zero only in its count.
    """
    nothing, one_zero = (reduction.start((1,) * zeros.ndim, dtype) for _ in range(2))
    reduction.absorb_axes(one_zero, np.zeros((1,) * (zeros.ndim + 1), dtype), (0,))
    other = np.where(zeros > 0, one_zero, nothing)
    if reduction.counted:
        other[-1] = zeros
    reduction.merge(state, other)
