"""The sum of squared deviations from the mean, in one pass over the data.

Each block is measured around its own mean, and blocks are merged by the update of Chan, Golub and
LeVeque. A mean is kept as a pivot plus a small offset. The difference of two means then stays
accurate when the data lies far from zero, so the result is as accurate as that of two passes.
"""

from collections.abc import Sequence

import numpy as np

from outcore.base import buffers


class Moments:
    """A reduction whose state has four planes: pivot, offset, squared deviations and count."""

    name = "var"
    counted = True

    def state_type(self, dtype: np.dtype) -> tuple[int, np.dtype]:
        """Return the number of planes and the dtype of the state for data of `dtype`."""
        return 4, np.dtype("complex128" if dtype.kind == "c" else "float64")

    def start(self, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        """Return the state of no data."""
        planes, state_dtype = self.state_type(dtype)
        return np.zeros((planes, *shape), state_dtype)

    def absorb_axes(self, state: np.ndarray, data: np.ndarray, axes: Sequence[int]) -> None:
        """Add `data`, reduced over `axes`. This allocates `data` again in the state's dtype."""
        axes, count = tuple(axes), data.size // state[:1].size
        if data.flags.c_contiguous:  # On a worker, fresh memory takes longer than the arithmetic.
            deviations = buffers.empty(data.shape, state.dtype)
            deviations[...] = data
        else:
            deviations = data.astype(state.dtype)
        pivot = deviations.sum(axes, keepdims=True) / max(1, count)
        deviations -= pivot
        total = deviations.sum(axes)
        squares = _square_in_place(deviations).sum(axes)
        self._add(state, pivot.reshape(state.shape[1:]), total, squares, np.array(count))

    def absorb_rows(self, state: np.ndarray, data: np.ndarray, ids: np.ndarray, first: int) -> None:
        """Add row `r` of `data`, which has one column, to segment `ids[r] - first`."""
        ids, deviations = ids - first, data[:, 0].astype(state.dtype)

        def add_up(values: np.ndarray) -> np.ndarray:
            sums = np.zeros(state.shape[1], values.dtype)
            np.add.at(sums, ids, values)
            return sums

        counts = np.bincount(ids, minlength=state.shape[1])
        pivot = add_up(deviations) / np.maximum(counts, 1)
        deviations -= pivot[ids]
        total = add_up(deviations)
        self._add(state[..., 0], pivot, total, add_up(_square_in_place(deviations)), counts)

    def _add(
        self,
        state: np.ndarray,
        pivot: np.ndarray,
        total: np.ndarray,
        squares: np.ndarray,
        count: np.ndarray,
    ) -> None:
        """Add `count` values whose deviations from `pivot` have this total and sum of squares."""
        offset = total / np.maximum(count, 1)
        # Squares that overflowed stay infinite, as in NumPy, where subtracting could give NaN.
        around_mean = np.where(np.isinf(squares), squares, squares - abs(offset) * abs(total))
        _merge(state, pivot, offset, np.maximum(around_mean, 0), count)

    def merge(self, state: np.ndarray, other: np.ndarray) -> None:
        """Add `other` to `state`, in place."""
        _merge(state, other[0], other[1], other[2], other[3].real)

    def finish(self, state: np.ndarray, out: np.ndarray) -> None:
        """Write the sum of squared deviations into `out`."""
        out[...] = state[2].real


MOMENTS = Moments()


def _square_in_place(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "c":
        return np.square(values.real, out=values.real) + np.square(values.imag, out=values.imag)
    return np.square(values, out=values)


def _merge(
    state: np.ndarray, pivot: np.ndarray, offset: np.ndarray, squares: np.ndarray, count: np.ndarray
) -> None:
    before = state[3].real
    np.copyto(state[:1], pivot, where=before == 0)
    share = count / np.maximum(before + count, 1)
    distance = np.where(count == 0, 0, (pivot - state[0]) + (offset - state[1]))
    state[1] += distance * share
    state[2] += squares + abs(distance) * (share * before) * abs(distance)
    state[3] += count
