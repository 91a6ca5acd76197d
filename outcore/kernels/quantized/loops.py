"""The compiled element loops of the quantized ops, over flat contiguous arrays.

No loop uses fastmath: a fused multiply-add would change the last bit, and with it some codes.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy import float32

from outcore.kernels.jit.compile import Input, Loop, Output, jit, jit_helper

_BUFFER = 2**16
_HALF = float32(0.5)
# Adding 0.5 itself would carry the float just below a half up to 1.
_ALMOST_HALF = np.nextafter(_HALF, float32(0))
_LARGEST_INT32_FLOAT = 2**31 - 128


@jit_helper
def _round(value: Any) -> Any:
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


@cache
def make_quantizer(dtype: np.dtype, rounding: str) -> Loop:
    """Return the quantizing loop. `rounding` is the mode, or the round mode of SCALED."""
    lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
    bottom, top = float(lowest), float(min(highest, _LARGEST_INT32_FLOAT))
    min_first, min_combined = rounding == "MIN_FIRST", rounding == "MIN_COMBINED"
    to_even = rounding == "HALF_TO_EVEN"
    saturates_past_top = highest > top and not min_first

    def quantize(
        values: Input, codes: Output, lo: float32, hi: float32, scale: float32, shift: float32
    ) -> None:
        for i in range(len(codes)):
            if min_first:
                code = _round(values[i] * scale) - shift
            elif min_combined:
                steps = (_clip(values[i], lo, hi) - lo) * scale
                code = steps + _HALF if lowest == 0 else _round(steps + float32(bottom))
            else:
                steps = _clip(values[i], lo, hi) * scale
                code = np.rint(steps) if to_even else _round(steps)
            clipped = np.int32(_clip(code, float32(bottom), float32(top)))
            codes[i] = highest if saturates_past_top and code > float32(top) else clipped

    return jit(quantize)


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
        code = _round((float32(codes[i]) * step + base) * scale) - shift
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
