"""Telling whether integer results fit their dtype."""

import numpy as np

from outcore.base.errors import InvalidArgumentError


def find_magnitude(values: np.ndarray) -> int:
    """Return the largest absolute value, or 0 if there is none."""
    # One pass is enough if none is negative, which the first few values suggest.
    if values.dtype == np.int64 and values.size > 2**14 and values.flat[:64].min() >= 0:
        highest = int(values.view(np.uint64).max())
        if highest < 2**63:
            return highest
    highest = int(values.max(initial=0))
    return max(highest, -int(values.min(initial=0))) if values.dtype.kind == "i" else highest


def make_overflow_error(op: str, dtype: np.dtype) -> InvalidArgumentError:
    """Return the error for a result of `op` that `dtype` cannot hold."""
    wider = "'float64'" if dtype.itemsize == 8 else "'int64' or 'float64'"
    error = InvalidArgumentError(
        f"{op}: a value does not fit {dtype.name}; convert the data with .astype to {wider}, and "
        "ask for no narrower dtype"
    )
    error.is_final = True
    return error


def check_fits(op: str, values: np.ndarray, dtype: np.dtype) -> None:
    """Raise if converting `values` to the integer `dtype` would wrap one around."""
    if np.can_cast(values.dtype, dtype) or not values.size:
        return
    limits = np.iinfo(dtype)
    # Python compares a float with an integer exactly, and NumPy does not.
    if not (limits.min - 1 < values.min().item() and values.max().item() < limits.max + 1):
        raise make_overflow_error(op, dtype)


def find_wrapped(results: np.ndarray, estimates: np.ndarray) -> np.ndarray:
    """Mark the integer `results` that have wrapped around, given `estimates`, which are changed.

    Wrapping moves a result by a multiple of 2**bits. An estimate may be off by under half of that.
    """
    estimates -= results
    return np.abs(estimates, out=estimates) > 2.0 ** (8 * results.itemsize - 1)
