"""From a reduction's state to its result. Each writes `out`, which has at least one axis."""

import numpy as np

from outcore.base.dtypes import BFLOAT16
from outcore.kernels.reductions.state import components

# Scaling a mantissa by two to this power, or its negative, gives inf or zero.
BEYOND_RANGE = 2200
_NORMAL_RANGE = 1000


def _cast(values: np.ndarray, out: np.ndarray) -> None:
    if out.dtype == BFLOAT16:
        values = _rounded_to_odd(values)
    np.copyto(out, values, casting="unsafe")


def _rounded_to_odd(values: np.ndarray) -> np.ndarray:
    """float32 values that round to bfloat16 as `values` would in a single step."""
    narrow = values.astype(np.float32)
    inexact, too_far = narrow != values, np.abs(narrow) > np.abs(values)
    bits = narrow.view(np.uint32)
    bits -= too_far
    bits |= inexact
    return narrow


def first_plane(state: np.ndarray, out: np.ndarray) -> None:
    _cast(state[0], out)


def zero_if_empty(state: np.ndarray, out: np.ndarray) -> None:
    _cast(np.where(state[-1] == 0, 0, state[0]), out)


def product(state: np.ndarray, out: np.ndarray) -> None:
    if state.dtype.kind in "iu":
        return _cast(state[0], out)
    if out.dtype.kind == state.dtype.kind == "f" and abs(state[1]).max(initial=0) < _NORMAL_RANGE:
        # Writing the exponents' bits is several times faster than ldexp.
        scales = ((state[1] + (2.0**52 + 1023)).view(np.int64) << 52).view(np.float64)
        return _cast(np.multiply(state[0], scales, out=scales), out)
    powers = np.clip(state[1].real, -BEYOND_RANGE, BEYOND_RANGE).astype(np.intc)
    values = out if out.dtype == state.dtype else np.empty(out.shape, state.dtype)
    for part, scaled in zip(components(state[0]), components(values), strict=True):
        np.ldexp(part, powers, out=scaled)
    return _cast(values, out)


def exponent(state: np.ndarray, out: np.ndarray) -> None:
    """Zero for a product that is zero, inf or NaN, as in `frexp`."""
    _cast(np.where(np.isfinite(state[0]) & (state[0] != 0), state[1].real, 0), out)


def mean(state: np.ndarray, out: np.ndarray) -> None:
    counts = np.maximum(state[-1].real, 1)
    if state.dtype.kind == "i":
        return _integer_mean(state[0], state[1], counts, out)
    values = np.empty(out.shape, state.dtype)
    # Part by part, because complex division would turn an infinite sum into NaN.
    for part, divided in zip(components(state[0]), components(values), strict=True):
        np.divide(part, counts, out=divided)
    return _cast(values, out)


def _integer_mean(low: np.ndarray, high: np.ndarray, counts: np.ndarray, out: np.ndarray) -> None:
    truncate = out.dtype.kind in "iu"
    _cast((low - np.fmod(low, counts)) // counts if truncate else low / counts, out)
    beyond = high != low >> 63
    if beyond.any():
        sums = (high[beyond].astype(object) << 64) + low[beyond].view(np.uint64).astype(object)
        sizes = counts[beyond].astype(object)
        if truncate:
            quotients = np.where(sums < 0, -(-sums // sizes), sums // sizes)
            out[beyond] = (quotients % 2**64).astype(np.uint64)
        else:
            out[beyond] = (sums / sizes).astype(np.float64)
