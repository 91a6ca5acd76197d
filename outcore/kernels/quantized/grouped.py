"""Quantizing with many ranges. Each gives the bits that it would give as a tensor's only range.

The bounds are arrays here, which broadcast against the elements.
"""

from typing import Any

import numpy as np
from numpy import float32, float64

from outcore.base.errors import InvalidArgumentError
from outcore.kernels.quantized.ops import quantize_range

_LARGEST = np.finfo(float32).max
Arrays = tuple[np.ndarray, ...]


def round_away(values: np.ndarray) -> np.ndarray:
    """Round to nearest, with ties away from zero, in the precision of `values`."""
    whole = np.trunc(values)
    return np.where(abs(values - whole) >= 0.5, whole + np.sign(values), whole)


@np.errstate(all="ignore")
def find_scaling(low: np.ndarray, high: np.ndarray, **options: Any) -> Arrays:
    """Return the final bounds, the number of codes in a unit, and the shift of MIN_FIRST."""
    if (faulty := ~((high - low >= 0) & (high - low < np.inf))).any():
        quantize_range(low[faulty][0], high[faulty][0], **options)  # This raises the error.
    least_width = np.maximum(1, np.maximum(abs(low), abs(high)))
    least_width = least_width * float32(options["ensure_minimum_range"])
    lo = np.minimum(0, low)
    hi = np.maximum(np.maximum(0, high), lo + least_width)
    lowest, highest = np.iinfo(options["dtype"]).min, np.iinfo(options["dtype"]).max
    if options["mode"] != "SCALED":
        scale = np.minimum((highest - lowest) / (hi - lo).astype(float64), _LARGEST).astype(float32)
    else:
        bottom, top = float32(lowest + int(options["narrow_range"])), float32(highest)
        below = np.where(bottom * lo > 0, bottom / lo, _LARGEST)
        scale = np.minimum(np.minimum(below, np.where(hi > 0, top / hi, _LARGEST)), _LARGEST)
        lo, hi = bottom / scale, top / scale
    return lo, hi, scale, round_away(lo * scale) - float32(lowest)


def pick_bound(low: np.ndarray, high: np.ndarray, *, out: Any, which: int, **options: Any) -> Any:
    """Return the lower or the upper bounds of `encode`'s result."""
    return find_scaling(low, high, **options)[which]


def encode(
    values: np.ndarray, scaling: Arrays, out: np.ndarray, mode: str, round_mode: str
) -> None:
    """Put the codes of float32 `values` in `out`. `scaling` is from `find_scaling`."""
    from outcore.kernels.quantized import loops

    loop = loops.make_grouped_quantizer(out.dtype, round_mode if mode == "SCALED" else mode)
    for pieces in loops.cut_flat_pieces([values, *scaling], out, out.dtype):
        loop(*pieces)


@np.errstate(all="ignore")
def find_line(
    low: np.ndarray, high: np.ndarray, stored: np.dtype, mode: str, narrow_range: bool
) -> Arrays:
    """Return the terms of `value = (code - shift) * step + base`, in that order."""
    lowest, highest = np.iinfo(stored).min, np.iinfo(stored).max
    shift = np.asarray(lowest if mode == "MIN_COMBINED" else 0, float32)
    if mode == "MIN_COMBINED":
        return shift, (high - low) / float32(highest - lowest), low
    if mode == "MIN_FIRST":
        step = ((high - low).astype(float64) / (highest - lowest)).astype(float32)
        base = np.where(step == 0, low, round_away(low / step) * step)
        return shift, step, base - float32(lowest) * step
    step = high / float32(highest)
    if lowest:
        step = np.maximum(low / float32(lowest + int(narrow_range)), step)
    return shift, step, -shift


def decode(codes: np.ndarray, line: Arrays, out: np.ndarray) -> None:
    """Put the values that `codes` stand for in `out`. `line` is from `find_line`."""
    from outcore.kernels.quantized import loops

    for pieces in loops.cut_flat_pieces([codes, *line], out, np.dtype(float32)):
        loops.dequantize_grouped(*pieces)


@np.errstate(all="ignore")
def find_step(low: np.ndarray, high: np.ndarray, *, out: Any, **coding: Any) -> np.ndarray:
    """Return the value of one step between codes."""
    return find_line(low, high, **coding)[1]


@np.errstate(all="ignore")
def multiply_steps(a: np.ndarray, b: np.ndarray, *, out: Any) -> np.ndarray:
    """Return the step of a qint32 product. Its range, 2**32 steps wide, must fit float32."""
    steps = np.multiply(a, b, out=out)
    if not abs(steps).max(initial=0) <= _LARGEST / float32(2**32):
        raise InvalidArgumentError(
            "quantized_matmul: the operands' ranges are so wide that the product's range does "
            "not fit float32; pass oc.dequantize(a) for a float32 result"
        )
    return steps


@np.errstate(all="ignore")
def find_zero(low: np.ndarray, high: np.ndarray, *, out: Any, **coding: Any) -> np.ndarray:
    """Return the code that stands for zero, in MIN_FIRST or SCALED mode."""
    if coding["mode"] == "SCALED":
        return np.zeros(low.shape, np.int64)
    steps = np.where(low == 0, 0, round_away(low / find_line(low, high, **coding)[1]))
    if (faulty := ~(abs(steps) <= 2**16)).any():
        raise InvalidArgumentError(
            f"quantized_matmul: the range [{low[faulty][0]!s}, {high[faulty][0]!s}] lies too far "
            "from zero for its width; quantize with a range that holds zero"
        )
    return np.iinfo(coding["stored"]).min - steps.astype(np.int64)
