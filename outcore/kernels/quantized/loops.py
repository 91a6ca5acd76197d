"""The compiled element loops of the quantized ops, over flat contiguous arrays.

No loop uses fastmath: a fused multiply-add would change the last bit, and with it some codes.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy import float32

from outcore.kernels.jit.compile import Input, Loop, Output, jit, jit_helper, jit_inline

_BUFFER = 2**16
_HALF = float32(0.5)
# Adding 0.5 itself would carry the float just below a half up to 1.
_ALMOST_HALF = np.nextafter(_HALF, float32(0))
_LARGEST_INT32_FLOAT = 2**31 - 128
_ROUNDINGS = "MIN_FIRST", "MIN_COMBINED", "HALF_TO_EVEN", "HALF_AWAY_FROM_ZERO"
_MIN_FIRST, _MIN_COMBINED, _TO_EVEN = range(3)


@jit_helper
def round_away(value: Any) -> Any:
    """Round to nearest, with ties away from zero."""
    return np.trunc(value + np.copysign(_ALMOST_HALF, value))


@jit_helper
def _clip(value: Any, low: Any, high: Any) -> Any:
    """Clip `value`. NaN gives `low`, so that the result can always be made an integer."""
    value = value if value > low else low
    return value if value < high else high


@jit
def multiply(x: Input, y: Input, z: Output, x_zero: int, y_zero: int) -> None:
    """Multiply codes, each taken relative to the code of zero."""
    for i in range(len(z)):
        z[i] = (x[i] - x_zero) * (y[i] - y_zero)


@jit
def add_looked_up(x: Input, y: Input, z: Output, x_table: Input, y_table: Input) -> None:
    """Add the entries that two codes pick from their tables."""
    for i in range(len(z)):
        z[i] = x_table[x[i]] + y_table[y[i]]


def _describe_coding(dtype: np.dtype, rounding: str) -> tuple[int, int, int]:
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max), _ROUNDINGS.index(rounding)


@jit_inline
def _encode(value: Any, lo: Any, hi: Any, scale: Any, shift: Any, coding: Any) -> Any:
    lowest, highest, rounding = coding
    bottom, top = float32(lowest), float32(min(highest, _LARGEST_INT32_FLOAT))
    if rounding == _MIN_FIRST:
        code = round_away(value * scale) - shift
    elif rounding == _MIN_COMBINED:
        steps = (_clip(value, lo, hi) - lo) * scale
        code = steps + _HALF if lowest == 0 else round_away(steps + bottom)
    else:
        steps = _clip(value, lo, hi) * scale
        code = np.rint(steps) if rounding == _TO_EVEN else round_away(steps)
    saturates = highest > _LARGEST_INT32_FLOAT and rounding != _MIN_FIRST and code > top
    return np.int32(highest) if saturates else np.int32(_clip(code, bottom, top))


@cache
def make_quantizer(dtype: np.dtype, rounding: str) -> Loop:
    """Return the quantizing loop. `rounding` is the mode, or the round mode of SCALED."""
    coding = _describe_coding(dtype, rounding)

    def quantize(
        values: Input, codes: Output, lo: float32, hi: float32, scale: float32, shift: float32
    ) -> None:
        for i in range(len(codes)):
            codes[i] = _encode(values[i], lo, hi, scale, shift, coding)

    return jit(quantize)


@cache
def make_grouped_quantizer(dtype: np.dtype, rounding: str) -> Loop:
    """Return the same loop for elements that each have a range of their own."""
    coding = _describe_coding(dtype, rounding)

    def quantize_grouped(
        values: Input, lo: Input, hi: Input, scale: Input, shift: Input, codes: Output
    ) -> None:
        for i in range(len(codes)):
            codes[i] = _encode(values[i], lo[i], hi[i], scale[i], shift[i], coding)

    return jit(quantize_grouped)


@jit
def dequantize_grouped(codes: Input, shift: Input, step: Input, base: Input, out: Output) -> None:
    """Turn codes that each have a range of their own into values."""
    for i in range(len(out)):
        out[i] = (float32(codes[i]) - shift[i]) * step[i] + base[i]


@jit
def dequantize(codes: Input, values: Output, shift: float32, scale: float32, base: float32) -> None:
    """Turn codes into the values that they stand for."""
    for i in range(len(values)):
        values[i] = (float32(codes[i]) - shift) * scale + base


@jit
def requantize_unsigned(codes: Input, out: Output, gain: int, offset: int) -> None:
    """Turn qint32 codes into quint8 ones, in fixed point."""
    for i in range(len(out)):
        out[i] = _clip((((codes[i] * gain) >> 32) + offset) >> 16, 0, 255)


@jit
def requantize_signed(
    codes: Input, out: Output, step: float32, base: float32, scale: float32, shift: float32
) -> None:
    """Turn qint32 codes into qint8 ones, by way of float32."""
    for i in range(len(out)):
        code = round_away((float32(codes[i]) * step + base) * scale) - shift
        out[i] = np.int32(_clip(code, float32(-128), float32(127)))


def cut_flat_pieces(
    inputs: Sequence[np.ndarray], out: np.ndarray, produced: np.dtype
) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield matching pieces of the broadcast `inputs`, then of `out` as dtype `produced`.

    Whatever is not contiguous passes through a buffer of 2**16 elements.
    """
    arrays = (*inputs, out)
    if out.dtype == produced and all(_is_plain(array, out.shape) for array in arrays):
        yield tuple(array.reshape(-1) for array in arrays)
        return
    access: Any = [["readonly", "contig", "aligned", "nbo"]] * len(inputs)
    with np.nditer(
        arrays,
        ["external_loop", "buffered", "grow_inner", "zerosize_ok"],
        [*access, ["writeonly", "contig", "aligned"]],
        [*(array.dtype for array in inputs), produced],
        casting="unsafe",
        buffersize=_BUFFER,
    ) as pieces:
        for *sources, target in pieces:
            # Older NumPy may hand over a broadcast input with stride 0 in spite of "contig".
            yield *map(np.ascontiguousarray, sources), target


def _is_plain(array: np.ndarray, shape: tuple[int, ...]) -> bool:
    flags = array.flags
    return array.shape == shape and flags.c_contiguous and flags.aligned and array.dtype.isnative
