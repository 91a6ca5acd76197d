"""Element-wise functions that NumPy has no ufunc for. Each may use `out`, and returns a block."""

from typing import Any

import numpy as np

from outcore.base.dtypes import BFLOAT16
from outcore.base.errors import SingularMatrixError
from outcore.kernels.reductions.state import scale


def cast(x: np.ndarray, *, dtype: np.dtype, out: np.ndarray | None) -> np.ndarray:
    """Convert `x` to `dtype`, as `astype` does."""
    if out is None:
        return x.astype(dtype)
    np.copyto(out, x, casting="unsafe")
    return out


def where(condition: Any, x: Any, y: Any, *, out: np.ndarray | None) -> np.ndarray:
    """Take `x` where `condition` holds, and `y` elsewhere.

    NumPy branches on each element, which is ten times as slow if the condition is irregular. So
    this picks the bits of a large block arithmetically.
    """
    if out is None or out.size < 2**12 or out.itemsize > 8:
        return np.where(condition, x, y)
    bits = out.view(f"u{out.itemsize}")
    # For a Python number, `np.where` has its own rules of conversion.
    first, second = (
        np.where(True, each, out.dtype.type(0)) if np.isscalar(each) else each for each in (x, y)
    )
    first, second = (
        each.astype(out.dtype, copy=False).view(bits.dtype) for each in (first, second)
    )
    is_zero = second.size == 1 and not second.any()
    differences = first if is_zero else np.bitwise_xor(first, second, out=bits)
    np.multiply(differences, np.asarray(condition, bool), out=bits)
    if not is_zero:
        bits ^= second
    return out


def real(x: np.ndarray, *, out: np.ndarray | None) -> np.ndarray:
    """Copy the real part."""
    return np.array(x.real)


def imag(x: np.ndarray, *, out: np.ndarray | None) -> np.ndarray:
    """Copy the imaginary part."""
    return np.array(x.imag)


def ones(x: np.ndarray, *, out: np.ndarray | None) -> np.ndarray:
    """Return 1 for each element, which marks the stored entries of a sparse matrix."""
    return np.ones(x.shape)


def relu(x: np.ndarray, *, out: np.ndarray | None) -> np.ndarray:
    """Turn negative elements into zero."""
    return np.maximum(x, x.dtype.type(0), out=out)


def relu_grad(upstream: np.ndarray, x: np.ndarray, *, out: np.ndarray | None) -> np.ndarray:
    """Pass `upstream` on where `x` is positive."""
    return np.where(x > 0, upstream, upstream.dtype.type(0))


def scaled(*operands: np.ndarray, divide: bool, matrix: int, out: np.ndarray | None) -> np.ndarray:
    """Multiply or divide so that the zeros of operand `matrix` stay zero, as if absent."""
    result = (np.divide if divide else np.multiply)(operands[0], operands[1], out=out)
    np.copyto(result, 0, where=operands[matrix] == 0)
    return result


def regular_part(x: np.ndarray, *, out: np.ndarray | None) -> np.ndarray:
    """Turn the zeros and NaNs of `x` into 1, and its infinities into their sign."""
    replacement = np.where(x.real == -np.inf, -1, 1).astype(x.dtype)
    return np.where((x == 0) | ~np.isfinite(x), replacement, x)


def product_of_others(
    x: np.ndarray,
    mantissa: np.ndarray,
    exponent: np.ndarray,
    zeros: np.ndarray,
    infinities: np.ndarray,
    nans: np.ndarray,
    *,
    out: np.ndarray | None,
) -> np.ndarray:
    """Return the product of a group without `x`.

    The group is given as the product of its `regular_part`s, mantissa * 2**exponent, and counts
    of its other members. Dividing in that form cannot overflow or underflow on the way.
    """
    own = regular_part(x, out=None).astype(mantissa.dtype)
    shift = np.frexp(np.maximum(abs(own.real), abs(own.imag)))[1]
    quotient = mantissa / scale(own, -shift)
    result = scale(quotient, np.clip(exponent - shift, -5000, 5000).astype(np.int32))
    zero, infinite = zeros > (x == 0), infinities > np.isinf(x)
    result = np.where(zero, 0, np.where(infinite, quotient * np.inf, result))
    return np.where((zero & infinite) | (nans > np.isnan(x)), np.nan, result)


def require_finite(x: np.ndarray, *, op: str, out: Any) -> np.ndarray:
    """Return `x`, if it holds no NaN and no infinity."""
    if not np.isfinite(x).all():
        raise SingularMatrixError(
            f"{op}: check_finite found a NaN or an infinity; replace it first, with np.nan_to_num"
        )
    return x


def fill_nan(x: np.ndarray, *, value: float, out: np.ndarray | None) -> np.ndarray:
    """Turn each NaN into `value`."""
    if not (is_nan := np.isnan(x)).any():
        return x
    return where(is_nan, x.dtype.type(value), x, out=np.empty_like(x) if out is None else out)


def nan_to_num(x: np.ndarray, *, out: np.ndarray | None, **replacements: Any) -> np.ndarray:
    """Apply `np.nan_to_num`, which itself leaves bfloat16 alone."""
    if x.dtype != BFLOAT16:
        return np.nan_to_num(x, **replacements)
    largest = float(np.uint16(0x7F7F).view(x.dtype))
    given = {name: value for name, value in replacements.items() if value is not None}
    limits: dict[str, Any] = {"posinf": largest, "neginf": -largest} | given
    return np.nan_to_num(x.astype(np.float32), **limits).astype(x.dtype)


def round_to(x: np.ndarray, *, decimals: int, out: np.ndarray | None) -> np.ndarray:
    """Apply `np.round`."""
    return np.round(x, decimals)


def isclose(a: Any, b: Any, *, out: np.ndarray | None, **tolerances: Any) -> np.ndarray:
    """Apply `np.isclose`."""
    return np.isclose(a, b, **tolerances)


def scramble(counters: np.ndarray, *, out: np.ndarray | None) -> np.ndarray:
    """Map integers to numbers from -1 to 1 that look random, by the SplitMix64 generator."""
    bits = (counters.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits.view(np.int64) / 2.0**63
