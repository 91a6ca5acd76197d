"""Integer sums and products that raise if a result does not fit its dtype."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from outcore.base.integers import check_fits, find_wrapped, make_overflow_error
from outcore.kernels.reductions.declared import PROD, Reduction

_FLOAT64 = np.dtype("float64")


@dataclass(frozen=True)
class CheckedSum(Reduction):
    """A sum whose state is exact. It has 64 bits if those are sure to do, and otherwise 128."""

    op: str = "sum"

    def finish(self, state: np.ndarray, out: np.ndarray) -> None:
        """Write the sums into `out`, or raise."""
        low = state[:1]
        if len(state) == 2:
            is_unsigned = out.dtype.kind == "u"
            if (state[1:] != (0 if is_unsigned else low >> 63)).any():
                raise make_overflow_error(self.op, out.dtype)
            low = low.view(np.uint64) if is_unsigned else low
        check_fits(self.op, low, out.dtype)
        super().finish(state, out)


@dataclass(frozen=True)
class CheckedProduct:
    """The first plane of the state is the product in 64 bits, which may wrap around.

    The others hold the bits of the same product in float64, which tells whether it did.
    """

    op: str
    name = "prod"
    counted = False

    def state_type(self, dtype: np.dtype) -> tuple[int, np.dtype]:
        """Return the number of planes and the dtype of the state."""
        return 1 + PROD.state_type(_FLOAT64)[0], PROD.state_type(dtype)[1]

    def start(self, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        """Return the state of no data."""
        planes, state_dtype = self.state_type(dtype)
        state, unit = np.empty((planes, *shape), state_dtype), (1,) * len(shape)
        state[:1] = PROD.start(unit, dtype)
        _estimate(state)[...] = PROD.start(unit, _FLOAT64)
        return state

    def absorb_axes(self, state: np.ndarray, data: np.ndarray, axes: Sequence[int]) -> None:
        """Add `data`, reduced over `axes`."""
        PROD.absorb_axes(state[:1], data, axes)
        PROD.absorb_axes(_estimate(state), data.astype(_FLOAT64), axes)

    def absorb_rows(self, state: np.ndarray, data: np.ndarray, ids: np.ndarray, first: int) -> None:
        """Add each row of `data` to its segment. This allocates `data` again as float64."""
        PROD.absorb_rows(state[:1], data, ids, first)
        PROD.absorb_rows(_estimate(state), data.astype(_FLOAT64), ids, first)

    def merge(self, state: np.ndarray, other: np.ndarray) -> None:
        """Add `other` to `state`, in place."""
        PROD.merge(state[:1], other[:1])
        PROD.merge(_estimate(state), _estimate(other))

    def scan(
        self, data: np.ndarray, ids: np.ndarray, carry: np.ndarray | None, **order: bool
    ) -> np.ndarray:
        """Return the running state of each row. This allocates the result twice."""
        carry = self.start(data.shape[1:], data.dtype) if carry is None else carry
        exact = PROD.scan(data, ids, carry[:1], **order)
        rough = PROD.scan(data.astype(_FLOAT64), ids, _estimate(carry), **order)
        return np.concatenate([exact, rough.view(exact.dtype)])

    def scan_unsorted(
        self, table: np.ndarray, data: np.ndarray, ids: np.ndarray, exclusive: bool
    ) -> np.ndarray:
        """Do as `scan`, with the state of each segment in `table`."""
        exact = PROD.scan_unsorted(table[:1], data, ids, exclusive)
        rough = PROD.scan_unsorted(_estimate(table), data.astype(_FLOAT64), ids, exclusive)
        return np.concatenate([exact, rough.view(exact.dtype)])

    def finish(self, state: np.ndarray, out: np.ndarray) -> None:
        """Write the products into `out`, or raise."""
        PROD.finish(state[:1], out)
        estimates = np.empty(out.shape, _FLOAT64)
        PROD.finish(_estimate(state), estimates)
        if find_wrapped(out, estimates).any():
            raise make_overflow_error(self.op, out.dtype)


def _estimate(state: np.ndarray) -> np.ndarray:
    return state[1:].view(_FLOAT64)
