"""What `svd` and `eigh` look for, and how far an answer is from it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from outcore.api.spectra.passes import Array, Passes
from outcore.base.errors import SingularMatrixError

# A residual of this many rounding errors is as small as one can be trusted to be.
ROUNDING = 16 * float(np.finfo(np.float64).eps)
# The rounding errors of anything smaller underflow.
TINY = 1e-290
LEAST_BLOCKS = 3


class Pairs(NamedTuple):
    """Eigenpairs, the largest first, or singular triplets with `A @ vectors == left * values`."""

    values: np.ndarray
    vectors: Array
    residuals: np.ndarray  # These are the lengths of A v - w v, or of Aᴴ u - s v.
    norm: float  # This is the largest value in size, as far as is known.
    beyond: float = 0  # This is the size of a value a little past the last one.
    left: Array = None

    def measure_error(self, tolerance: float) -> float:
        """Return the longest residual as a share of the norm, or more if it rivals its own value.

        A value's error is about the square of its residual, so a small value has the digits of a
        large one once its residual is √`tolerance` of it. No residual can get below rounding.
        """
        if not self.norm:
            return float(self.residuals.any())
        sizes = np.maximum(abs(self.values), self.beyond) / self.norm
        allowed = np.clip(tolerance**0.5 * sizes, ROUNDING, tolerance)
        return float((self.residuals / self.norm / allowed).max() * tolerance)


@dataclass(frozen=True)
class Problem:
    """What is wanted of a matrix with `size` columns."""

    size: int
    dtype: np.dtype
    count: int
    is_finished: Callable[[Pairs], bool]
    passes: Passes

    @property
    def block(self) -> int:
        """The number of vectors that each pass multiplies."""
        return self.count + max(8, self.count // 5)

    @property
    def can_iterate(self) -> bool:
        """Whether the basis of an iteration would be much smaller than the matrix."""
        return self.size >= 2 * LEAST_BLOCKS * self.block


def check_finite(op: str, matrix: np.ndarray) -> np.ndarray:
    """Return `matrix`, which is the op's own or a product with it, if it is finite."""
    # Whole temporaries would not be in the budget.
    if not all(np.isfinite(matrix[at : at + 128]).all() for at in range(0, len(matrix), 128)):
        raise SingularMatrixError(
            f"{op}: the matrix holds a NaN or an infinity, or its products overflow; drop or "
            "fill those entries, or scale it down"
        )
    return matrix
