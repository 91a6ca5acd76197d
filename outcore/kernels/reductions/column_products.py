"""The products of one column's sorted segments, written straight into the result.

A state would take 16 bytes and three passes for each segment, which is most of the work when
segments are short.
"""

import numpy as np

from outcore.kernels.reductions.declared import PROD


class ColumnProducts:
    """Fills the contiguous `out`, whose first element is segment `first`, from rows in order."""

    def __init__(self, out: np.ndarray, first: int) -> None:
        self._out, self._first = out, first
        # The last segment seen may go on in the next rows, so its state is carried.
        self._last, self._carry = -1, PROD.start((), out.dtype)

    @staticmethod
    def takes(dtype: np.dtype) -> bool:
        """Return whether data of `dtype` can be multiplied this way."""
        return dtype.char in "fd"

    def add(self, data: np.ndarray, ids: np.ndarray) -> bool:
        """Take the next rows, or return False if their ids descend or have no place in `out`."""
        from outcore.kernels.reductions.loops import multiply_column

        if data.shape != ids.shape or not self._out.flags.c_contiguous:
            raise AssertionError(f"{data.shape} rows with {ids.shape} ids, or a strided result")
        data, ids = np.require(data, self._out.dtype, ["C", "A"]), np.require(ids, None, ["C", "A"])
        self._last = multiply_column(self._out, data, ids, self._first, self._last, self._carry)
        return self._last >= 0

    def close(self) -> None:
        """Write 1 for the empty segments at the end."""
        self._out[self._last + 1 :] = 1
