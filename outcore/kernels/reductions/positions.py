"""The position of the largest or smallest element along one axis, in one pass over the data.

The data must arrive in order. A state counts the elements that it has seen, which turns a position
within a block into a position along the axis.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from outcore.base.dtypes import widen
from outcore.base.errors import InvalidArgumentError
from outcore.kernels.reductions.axes import copy_as, is_thin, reduce_lines, view_lines
from outcore.kernels.reductions.state import choose_state_dtype


@dataclass(frozen=True)
class Position:
    """A reduction whose state has three planes: the best value, its position, and the count."""

    name: str
    is_largest: bool
    skips_nan: bool
    counted = True

    def state_type(self, dtype: np.dtype) -> tuple[int, np.dtype]:
        """Return the number of planes and the dtype of the state for data of `dtype`."""
        return 3, choose_state_dtype(dtype)

    def start(self, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        """Return the state of no data."""
        return np.zeros((3, *shape), self.state_type(dtype)[1])

    def absorb_axes(self, state: np.ndarray, data: np.ndarray, axes: Sequence[int]) -> None:
        """Add `data`, reduced over its one axis in `axes`. This allocates up to two copies."""
        lines = view_lines(data.astype(widen(data.dtype), copy=False), axes)
        cube = copy_as(lines.cube.T, lines.cube.dtype) if is_thin(lines.cube) else lines.cube
        is_first = not state[2].any()
        other = state if is_first else np.empty_like(state)
        other[0], other[1], other[2] = *map(lines.restore, self._locate(cube)), cube.shape[1]
        if not is_first:
            self.merge(state, other)

    def _locate(self, cube: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the best value of each line, and where it first occurs."""
        if cube.shape[2] == 1 and not self.skips_nan:
            found = (np.argmax if self.is_largest else np.argmin)(cube, 1, keepdims=True)
            return np.take_along_axis(cube, found, 1), found
        plain, skipping = (np.maximum, np.fmax) if self.is_largest else (np.minimum, np.fmin)
        best = reduce_lines(skipping if self.skips_nan else plain, cube, cube.dtype)[:, np.newaxis]
        is_best = cube == best
        if np.isnan(best).any():
            is_best |= np.isnan(cube) & np.isnan(best)
        if cube.shape[2] == 1:
            return best, is_best.argmax(1)
        # Across rows, `argmax` would transpose. The first match has the most rows left.
        depth = cube.shape[1]
        left = np.arange(depth, 0, -1, dtype=np.min_scalar_type(depth))[:, np.newaxis]
        return best, depth - reduce_lines(np.maximum, is_best.view(np.uint8) * left, left.dtype)

    def absorb_rows(self, state: np.ndarray, data: np.ndarray, ids: np.ndarray, first: int) -> None:
        """Stored entries do not tell their positions, so a sparse operand is read as dense."""
        raise NotImplementedError

    def merge(self, state: np.ndarray, other: np.ndarray) -> None:
        """Add `other`, whose data comes later, to `state`. Of equal values, the first wins."""
        old, new = state[:1], other[:1]
        wins = new > old if self.is_largest else new < old
        winner, loser = (old, new) if self.skips_nan else (new, old)
        wins = (wins | (np.isnan(winner) & ~np.isnan(loser)) | (state[2:] == 0)) & (other[2:] > 0)
        np.copyto(state[1:2], state[2:] + other[1:2], where=wins)
        np.copyto(old, new, where=wins)
        state[2:] += other[2:]

    def finish(self, state: np.ndarray, out: np.ndarray) -> None:
        """Write the positions into `out`."""
        if self.skips_nan and np.isnan(state[0]).any():
            raise InvalidArgumentError(
                f"{self.name}: a slice holds only NaN; leave it out, or use np.nan_to_num first"
            )
        out[...] = state[1]


ARGMAX = Position("argmax", True, False)
ARGMIN = Position("argmin", False, False)
NANARGMAX = Position("nanargmax", True, True)
NANARGMIN = Position("nanargmin", False, True)
