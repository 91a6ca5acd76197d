"""Sums of squares that neither overflow nor underflow, by Blue's method.

Such a sum has three planes: for the squares of moderate values, of huge ones scaled down, and of
tiny ones scaled up. The planes are added as they are, and ordinary data uses only the first.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from outcore.base.dtypes import widest
from outcore.kernels.reductions.axes import SHORT_ROW, copy_as, is_thin, reduce_lines, view_lines

PLANES = 3
_HUGE, _SCALE = 2.0**450, 2.0**600

AddUp = Callable[[np.ndarray], np.ndarray]


def square_and_add(values: np.ndarray, add_up: AddUp) -> np.ndarray | None:
    """Return `add_up` of the squares, or None if those need scaling. `values` is overwritten."""
    parts = (values.real, values.imag) if values.dtype.kind == "c" else (values,)
    underflows: list[str] = []
    with np.errstate(all="ignore", under="call", call=lambda kind, _: underflows.append(kind)):
        first, *others = [np.square(part, out=part) for part in parts]
    sums = add_up(first + others[0] if others else first)
    if (sums > _HUGE**2).any() or (underflows and (sums < _HUGE**-2).any()):
        return None
    return sums


def add_squares_of_lines(cube: np.ndarray) -> np.ndarray | None:
    """Do as `square_and_add` along the middle axis, but in one pass and without overwriting.

    This cannot tell an underflow from zeros, so it gives None for any sum that may hide one.
    """
    if cube.dtype != np.float64:
        return None
    if cube.shape[2] == 1 and cube.shape[1] >= SHORT_ROW:
        sums = np.vecdot(cube.mT, cube.mT)
    else:
        sums = np.einsum("odi,odi->oi", cube, cube)
    return None if (sums > _HUGE**2).any() or (sums < _HUGE**-2).any() else sums


def add_lines(cube: np.ndarray) -> np.ndarray:
    """Add up the middle axis."""
    return reduce_lines(np.add, cube, cube.dtype)


def widen_lines(cube: np.ndarray) -> np.ndarray:
    """Return the same lines in double precision, contiguous and with long rows. It may copy."""
    cube, dtype = cube.T if is_thin(cube) else cube, widest(cube.dtype)
    return cube if cube.dtype == dtype and cube.flags.c_contiguous else copy_as(cube, dtype)


def add_scaled(values: np.ndarray, add_up: AddUp) -> list[np.ndarray]:
    """Return `add_up` of the squares that belong to each plane."""
    sizes = np.asarray(np.abs(values))
    is_huge, is_tiny = sizes > _HUGE, sizes < 1 / _HUGE
    planes = []
    for members, scale in ((~(is_huge | is_tiny), 1), (is_huge, 1 / _SCALE), (is_tiny, _SCALE)):
        part = np.multiply(sizes, scale, out=np.zeros_like(sizes), where=members)
        planes.append(add_up(np.square(part, out=part)))
        del part
    return planes


def divide_squares(planes: np.ndarray, divisor: float, is_root: bool) -> np.ndarray:
    """Return the sum that `planes` hold over `divisor`, or the square root of that."""
    moderate, huge, tiny = planes
    finish: AddUp = np.sqrt if is_root else np.asarray
    if not huge.any() and not tiny.any():
        return finish(moderate / divisor)
    large = finish((huge + moderate / _SCALE / _SCALE) / divisor) * _SCALE
    small = finish((tiny + moderate * _SCALE * _SCALE) / divisor) / _SCALE
    if not is_root:
        large, small = large * _SCALE, small / _SCALE
    middle = finish((moderate + tiny / _SCALE / _SCALE) / divisor)
    return np.where(huge > 0, large, np.where(moderate < _HUGE**-1, small, middle))


def copy_widely(data: np.ndarray) -> np.ndarray:
    """Copy `data` into double precision."""
    return copy_as(data, widest(data.dtype))


def add_by_id(ids: np.ndarray, count: int, values: np.ndarray) -> np.ndarray:
    """Return the sum of the `values` that have each id from 0 to `count`."""
    sums = np.zeros(count, values.dtype)
    np.add.at(sums, ids, values)
    return sums


@dataclass(frozen=True)
class Squares:
    """The reduction to the sum of squared absolute values over `divisor`, or to its root."""

    name: str
    divisor: float
    is_root: bool
    counted = False

    def state_type(self, dtype: np.dtype) -> tuple[int, np.dtype]:
        """Return the number of planes and the dtype of the state."""
        return PLANES, np.dtype("float64")

    def start(self, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        """Return the state of no data."""
        return np.zeros((PLANES, *shape))

    def absorb_axes(self, state: np.ndarray, data: np.ndarray, axes: Sequence[int]) -> None:
        """Add `data`, reduced over `axes`. This allocates `data` again in double precision."""
        lines = view_lines(data, axes)
        if (sums := add_squares_of_lines(widen_lines(lines.cube))) is not None:
            state[0] += lines.restore(sums)
        else:
            self._absorb(state, lines.cube, lambda squares: lines.restore(add_lines(squares)))

    def absorb_rows(self, state: np.ndarray, data: np.ndarray, ids: np.ndarray, first: int) -> None:
        """Add row `r` of `data`, which has one column, to segment `ids[r] - first`."""
        ids, count = ids - first, state.shape[1]
        self._absorb(state[..., 0], data[:, 0], lambda squares: add_by_id(ids, count, squares))

    def _absorb(self, state: np.ndarray, data: np.ndarray, add_up: AddUp) -> None:
        if (sums := square_and_add(copy_widely(data), add_up)) is not None:
            state[0] += sums
        else:
            state += add_scaled(copy_widely(data), add_up)

    def merge(self, state: np.ndarray, other: np.ndarray) -> None:
        """Add `other` to `state`, in place."""
        state += other

    def finish(self, state: np.ndarray, out: np.ndarray) -> None:
        """Write the result into `out`."""
        out[...] = divide_squares(state, self.divisor, self.is_root)
