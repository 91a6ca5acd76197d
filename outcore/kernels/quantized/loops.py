"""The compiled element loops of the quantized ops, over flat contiguous arrays.

None uses fastmath: a fused multiply-add would change the last bit, and with it some codes.
"""

from functools import cache
from typing import Any

import numpy as np
from numba import types
from numba.extending import register_jitable

from outcore.kernels.jit.compile import Loop, reads, specialise, writes

_UINT8, _INT32, _FLOAT32 = np.dtype("uint8"), np.dtype("int32"), np.dtype("float32")
_HALF = np.float32(0.5)
# Adding 0.5 itself would carry the float just below a half up to 1.
_ALMOST_HALF = np.nextafter(_HALF, np.float32(0))
_LARGEST_INT32_FLOAT = 2**31 - 128


@register_jitable
def _round(value: Any) -> Any:
    """To nearest, ties away from zero."""
    return np.trunc(value + np.copysign(_ALMOST_HALF, value))


@register_jitable
def _clip(value: Any, low: Any, high: Any) -> Any:
    """NaN gives `low`, so that converting the result to an integer is always defined."""
    value = value if value > low else low
    return value if value < high else high


@cache
def multiplier() -> Loop:
    def multiply(x: np.ndarray, y: np.ndarray, z: np.ndarray, x_zero: int, y_zero: int) -> None:
        for i in range(len(z)):
            z[i] = (x[i] - x_zero) * (y[i] - y_zero)

    codes = reads(_UINT8, 1)
    return specialise(multiply, (), codes, codes, writes(_INT32, 1), types.int64, types.int64)


@cache
def quantizer(dtype: np.dtype, rounding: str) -> Loop:
    """`rounding` is MIN_FIRST, MIN_COMBINED, or for SCALED the round mode."""
    lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
    bottom, top = float(lowest), float(min(highest, _LARGEST_INT32_FLOAT))
    min_first, min_combined = rounding == "MIN_FIRST", rounding == "MIN_COMBINED"
    to_even = rounding == "HALF_TO_EVEN"
    saturates_past_top = highest > top and not min_first

    def quantize(
        values: np.ndarray, codes: np.ndarray, lo: float, hi: float, scale: float, shift: float
    ) -> None:
        for i in range(len(codes)):
            if min_first:
                code = _round(values[i] * scale) - shift
            elif min_combined:
                steps = (_clip(values[i], lo, hi) - lo) * scale
                code = steps + _HALF if lowest == 0 else _round(steps + np.float32(bottom))
            else:
                steps = _clip(values[i], lo, hi) * scale
                code = np.rint(steps) if to_even else _round(steps)
            clipped = np.int32(_clip(code, np.float32(bottom), np.float32(top)))
            codes[i] = highest if saturates_past_top and code > np.float32(top) else clipped

    arrays = reads(_FLOAT32, 1), writes(dtype, 1)
    return specialise(quantize, (dtype, rounding), *arrays, *[types.float32] * 4)


@cache
def dequantizer(dtype: np.dtype) -> Loop:
    def dequantize(
        codes: np.ndarray, values: np.ndarray, shift: float, scale: float, base: float
    ) -> None:
        for i in range(len(values)):
            values[i] = (np.float32(codes[i]) - shift) * scale + base

    arrays = reads(dtype, 1), writes(_FLOAT32, 1)
    return specialise(dequantize, (dtype,), *arrays, *[types.float32] * 3)


@cache
def fixed_point_requantizer() -> Loop:
    def requantize_unsigned(codes: np.ndarray, out: np.ndarray, gain: int, offset: int) -> None:
        for i in range(len(out)):
            out[i] = _clip((((codes[i] * gain) >> 32) + offset) >> 16, 0, 255)

    arrays = reads(_INT32, 1), writes(_UINT8, 1)
    return specialise(requantize_unsigned, (), *arrays, types.int64, types.int64)


@cache
def float_requantizer() -> Loop:
    def requantize_signed(
        codes: np.ndarray, out: np.ndarray, step: float, base: float, scale: float, shift: float
    ) -> None:
        for i in range(len(out)):
            code = _round((np.float32(codes[i]) * step + base) * scale) - shift
            out[i] = np.int32(_clip(code, np.float32(-128), np.float32(127)))

    arrays = reads(_INT32, 1), writes(np.dtype("int8"), 1)
    return specialise(requantize_signed, (), *arrays, *[types.float32] * 4)
