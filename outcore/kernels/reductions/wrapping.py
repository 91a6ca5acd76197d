"""Noticing when an integer sum or product wraps around."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from outcore.base.warning import warn
from outcore.kernels.reductions.declared import SUM, Reduction

_FLOAT64 = np.dtype("float64")


@dataclass(frozen=True)
class WrapCheck:
    """`reduction` of integers of `dtype`, which warns if the true result does not fit that dtype.

    The first plane of the state is the reduction's own. The others hold the bits of the same
    reduction in float64, which estimates the true result. Sums of up to 32 bits need no estimate,
    because their 64-bit state is exact.
    """

    reduction: Reduction
    dtype: np.dtype
    op: str
    counted = False

    @property
    def name(self) -> str:
        return self.reduction.name

    @property
    def _estimates(self) -> bool:
        return self.reduction != SUM or self.dtype.itemsize == 8

    def state_type(self, dtype: np.dtype) -> tuple[int, np.dtype]:
        """Return the number of planes and the dtype of the state."""
        extra = self.reduction.state_type(_FLOAT64)[0] if self._estimates else 0
        return 1 + extra, self.reduction.state_type(dtype)[1]

    def start(self, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        """Return the state of no data."""
        planes, state_dtype = self.state_type(dtype)
        state, unit = np.empty((planes, *shape), state_dtype), (1,) * len(shape)
        state[:1] = self.reduction.start(unit, dtype)
        if self._estimates:
            _estimate(state)[...] = self.reduction.start(unit, _FLOAT64)
        return state

    def absorb_axes(self, state: np.ndarray, data: np.ndarray, axes: Sequence[int]) -> None:
        """Add `data`, reduced over `axes`."""
        self.reduction.absorb_axes(state[:1], data, axes)
        if self._estimates:
            self.reduction.absorb_axes(_estimate(state), data.astype(_FLOAT64), axes)

    def absorb_rows(self, state: np.ndarray, data: np.ndarray, ids: np.ndarray, first: int) -> None:
        """Add each row of `data` to its segment. This may allocate `data` again as float64."""
        self.reduction.absorb_rows(state[:1], data, ids, first)
        if self._estimates:
            self.reduction.absorb_rows(_estimate(state), data.astype(_FLOAT64), ids, first)

    def merge(self, state: np.ndarray, other: np.ndarray) -> None:
        """Add `other` to `state`, in place."""
        self.reduction.merge(state[:1], other[:1])
        if self._estimates:
            self.reduction.merge(_estimate(state), _estimate(other))

    def scan(
        self, data: np.ndarray, ids: np.ndarray, carry: np.ndarray | None, **order: bool
    ) -> np.ndarray:
        """Return the running state of each row. This may allocate the result twice."""
        carry = self.start(data.shape[1:], data.dtype) if carry is None else carry
        exact = self.reduction.scan(data, ids, carry[:1], **order)
        if not self._estimates:
            return exact
        rough = self.reduction.scan(data.astype(_FLOAT64), ids, _estimate(carry), **order)
        return np.concatenate([exact, rough.view(exact.dtype)])

    def scan_unsorted(
        self, table: np.ndarray, data: np.ndarray, ids: np.ndarray, exclusive: bool
    ) -> np.ndarray:
        """Do as `scan`, with the state of each segment in `table`."""
        exact = self.reduction.scan_unsorted(table[:1], data, ids, exclusive)
        if not self._estimates:
            return exact
        floats = data.astype(_FLOAT64)
        rough = self.reduction.scan_unsorted(_estimate(table), floats, ids, exclusive)
        return np.concatenate([exact, rough.view(exact.dtype)])

    def finish(self, state: np.ndarray, out: np.ndarray) -> None:
        """Write the wrapped result into `out`, and warn if it is not the true one."""
        self.reduction.finish(state[:1], out)
        if self._estimates:
            error = np.empty(out.shape, _FLOAT64)
            self.reduction.finish(_estimate(state), error)
            error -= out
            # Wrapping moves a result by a multiple of 2**bits, and rounding by far less.
            wrapped = np.abs(error, out=error) > 2.0 ** (8 * self.dtype.itemsize - 1)
        else:
            wrapped = state[0] != out
        if wrapped.any():
            wider = "'float64'" if self.dtype.itemsize == 8 else "'int64' or 'float64'"
            warn(
                f"{self.op}: a result does not fit {self.dtype.name} and has wrapped around; "
                f"first convert the data with .astype to {wider}"
            )


def _estimate(state: np.ndarray) -> np.ndarray:
    return state[1:].view(_FLOAT64)
