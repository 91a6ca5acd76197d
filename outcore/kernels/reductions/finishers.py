"""Turn a reduction's state into its result. Each function fills `out`, which is not 0-D."""

import numpy as np

from outcore.base import buffers
from outcore.base.dtypes import BFLOAT16
from outcore.kernels.reductions.state import scale

# Scaling a mantissa by two to this power, or its negative, gives inf or zero.
BEYOND_RANGE = 2200
_NORMAL_RANGE = 1000


def _cast(values: np.ndarray, out: np.ndarray) -> None:
    if out.dtype == BFLOAT16:
        values = _round_to_odd(values)
    np.copyto(out, values, casting="unsafe")


def _round_to_odd(values: np.ndarray) -> np.ndarray:
    """Return float32 values that round to bfloat16 as `values` would in a single step."""
    narrow = values.astype(np.float32)
    inexact, too_far = narrow != values, np.abs(narrow) > np.abs(values)
    bits = narrow.view(np.uint32)
    bits -= too_far
    bits |= inexact
    return narrow


def first_plane(state: np.ndarray, out: np.ndarray) -> None:
    """Write the first plane as it is."""
    _cast(state[0], out)


def zero_if_empty(state: np.ndarray, out: np.ndarray) -> None:
    """Write the first plane, or zero where there was no data."""
    _cast(state[0] if state[-1].min(initial=1) else np.where(state[-1] == 0, 0, state[0]), out)


def product(state: np.ndarray, out: np.ndarray) -> None:
    """Write an integer product, or join a mantissa and its exponent."""
    if state.dtype.kind in "iu":
        return _cast(state[0], out)
    if out.dtype.kind == state.dtype.kind == "f":
        scales = np.abs(state[1], out=buffers.empty(out.shape, np.float64))
        if scales.max(initial=0) < _NORMAL_RANGE:
            # Writing the exponents' bits is several times faster than ldexp.
            bits = np.add(state[1], 2.0**52 + 1023, out=scales).view(np.int64)
            bits <<= 52
            return _cast(np.multiply(state[0], scales, out=scales), out)
    powers = np.clip(state[1].real, -BEYOND_RANGE, BEYOND_RANGE).astype(np.intc)
    return _cast(scale(state[0], powers), out)


def exponent(state: np.ndarray, out: np.ndarray) -> None:
    """Write the exponent of a product. As in `frexp`, that of zero, inf or NaN is zero."""
    _cast(np.where(np.isfinite(state[0]) & (state[0] != 0), state[1].real, 0), out)


def mean(state: np.ndarray, out: np.ndarray) -> None:
    """Write the sum over the count, or zero where there was no data."""
    counts = np.maximum(state[-1].real, 1)
    if state.dtype.kind == "i":
        return _divide_integers(state[0], state[1], counts, out)
    values = np.empty(out.shape, state.dtype)
    # The components are divided apart, as complex division would turn an infinite sum into NaN.
    np.divide(state[0].real, counts, out=values.real)
    if state.dtype.kind == "c":
        np.divide(state[0].imag, counts, out=values.imag)
    return _cast(values, out)


def _divide_integers(
    low: np.ndarray, high: np.ndarray, counts: np.ndarray, out: np.ndarray
) -> None:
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
