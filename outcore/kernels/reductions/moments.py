"""Variances and standard deviations, in one pass over the data.

Each block is measured around its own mean, and blocks are merged by the update of Chan, Golub and
LeVeque. A mean is kept as a pivot plus a small offset. The difference of two means then stays
accurate when the data lies far from zero, so the result is as accurate as that of two passes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from outcore.base import buffers
from outcore.base.dtypes import widest
from outcore.kernels.reductions import squares
from outcore.kernels.reductions.axes import view_lines

_PIVOT, _OFFSET, _SQUARES, _COUNT = 0, 1, slice(2, -1), -1
# A difference may be this much smaller than its terms, and still has 15 bits more than float32.
_MOST_CANCELLED = 2**12

# These are the pivot and the offset of each group of values, and the planes of its squares in use.
Measures = list[np.ndarray]


@dataclass(frozen=True)
class Moments:
    """The reduction to the sum of squared deviations over `divisor`, or to its root.

    The planes of its state are the pivot, the offset, those of the squares, and the count.
    """

    name: str
    divisor: float
    is_root: bool
    counted = True

    def state_type(self, dtype: np.dtype) -> tuple[int, np.dtype]:
        """Return the number of planes and the dtype of the state for data of `dtype`."""
        return 3 + squares.PLANES, widest(dtype)

    def start(self, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        """Return the state of no data."""
        planes, state_dtype = self.state_type(dtype)
        return np.zeros((planes, *shape), state_dtype)

    def absorb_axes(self, state: np.ndarray, data: np.ndarray, axes: Sequence[int]) -> None:
        """Add `data`, reduced over `axes`. This allocates `data` again in the state's dtype."""
        lines, count = view_lines(data, axes), np.array(data.size // state[:1].size)
        measures = _measure_quickly(lines.cube) or _measure(
            lines.cube, count, squares.add_lines, lambda each: each[:, np.newaxis]
        )
        _add_measures(state, list(map(lines.restore, measures)), count)

    def absorb_rows(self, state: np.ndarray, data: np.ndarray, ids: np.ndarray, first: int) -> None:
        """Add row `r` of `data`, which has one column, to segment `ids[r] - first`."""
        ids, size = ids - first, state.shape[1]
        counts, add_up = np.bincount(ids, minlength=size), partial(squares.add_by_id, ids, size)
        measures = _measure(data[:, 0], counts, add_up, lambda each: each[ids])
        _add_measures(state[..., 0], measures, counts)

    def merge(self, state: np.ndarray, other: np.ndarray) -> None:
        """Add `other` to `state`, in place."""
        state[_SQUARES] += other[_SQUARES]
        _merge_means(state, other[_PIVOT], other[_OFFSET], other[_COUNT].real)

    def finish(self, state: np.ndarray, out: np.ndarray) -> None:
        """Write the result into `out`."""
        out[...] = squares.divide_squares(state[_SQUARES].real, self.divisor, self.is_root)


def _measure_quickly(cube: np.ndarray) -> Measures | None:
    """Measure each line, unless its squares need care."""
    wide, count = squares.widen_lines(cube), cube.shape[1]
    total = squares.add_lines(wide)
    pivot = total / count
    if cube.dtype.kind == "f" and cube.dtype.itemsize < 8:
        # Single precision leaves digits to spare, so the squares are first taken around zero.
        sums = squares.add_squares_of_lines(wide)
        if sums is not None and (sums < _MOST_CANCELLED * (around := sums - pivot * total)).all():
            return [pivot, np.zeros_like(pivot), around]
    place = buffers.empty(wide.shape, wide.dtype) if np.may_share_memory(wide, cube) else wide
    deviations = np.subtract(wide, pivot[:, np.newaxis], out=place)
    if (sums := squares.add_squares_of_lines(deviations)) is None:
        return None
    total = squares.add_lines(deviations)
    return [pivot, total / count, np.maximum(sums - total / count * total, 0)]


def _measure(
    data: np.ndarray,
    count: np.ndarray,
    add_up: squares.AddUp,
    to_members: Callable[[Any], np.ndarray],
) -> Measures:
    """Measure groups of `count` values. `add_up` sums each, and `to_members` hands values back."""
    deviations = squares.copy_widely(data)
    pivot = add_up(deviations) / np.maximum(count, 1)
    deviations -= to_members(pivot)
    total = add_up(deviations)
    offset = total / np.maximum(count, 1)
    if (sums := squares.square_and_add(deviations, add_up)) is not None:
        return [pivot, offset, np.maximum(sums - abs(offset) * abs(total), 0)]
    np.subtract(data, to_members(pivot), out=deviations, dtype=deviations.dtype)
    deviations -= to_members(offset)
    return [pivot, offset, *squares.add_scaled(deviations, add_up)]


def _add_measures(state: np.ndarray, measures: Measures, count: np.ndarray) -> None:
    pivot, offset, *planes = measures
    for at, plane in enumerate(planes):
        state[_SQUARES][at] += plane
    _merge_means(state, pivot, offset, count)


def _merge_means(
    state: np.ndarray, pivot: np.ndarray, offset: np.ndarray, count: np.ndarray
) -> None:
    """Move each mean toward that of `count` more values, and add the squares between the two."""
    before = state[_COUNT].real
    if not before.any():
        state[_PIVOT], state[_OFFSET], state[_COUNT] = pivot, offset, count
        return
    np.copyto(state[_PIVOT, ...], pivot, where=before == 0)
    share = count / np.maximum(before + count, 1)
    distance = np.where(count == 0, 0, (pivot - state[_PIVOT]) + (offset - state[_OFFSET]))
    state[_OFFSET] += distance * share
    distance, weigh = np.where(before == 0, 0, distance), partial(np.multiply, share * before)
    if (between := squares.square_and_add(distance.copy(), weigh)) is not None:
        state[_SQUARES][0] += between
    else:
        state[_SQUARES] += squares.add_scaled(distance, weigh)
    state[_COUNT] += count
