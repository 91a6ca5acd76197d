"""The quantized ops, bit for bit as TensorFlow computes them on a CPU.

The precision and the order of every step matter: a symmetric range puts zero on a rounding tie.
Each array op is one pass, and allocates only buffers of 2**16 elements, for strided operands.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy import float32, float64

from outcore.base.dtypes import BFLOAT16, QUANTIZED, check_dtype
from outcore.base.errors import InvalidArgumentError

Bound = float | np.floating | np.ndarray
Range = tuple[float32, float32]

MODES = ("MIN_COMBINED", "MIN_FIRST", "SCALED")
ROUND_MODES = ("HALF_AWAY_FROM_ZERO", "HALF_TO_EVEN")

_FLOAT32 = np.dtype("float32")
_QUINT8, _QINT8, _QINT32 = QUANTIZED["quint8"], QUANTIZED["qint8"], QUANTIZED["qint32"]
_ZERO, _LARGEST = float32(0), np.finfo(float32).max
_WIDTH_OF_ZEROS = float32(0.01)  # A factor of `quantized_mul` must have some width.


@np.errstate(all="ignore")
def product_range(min_x: Bound, max_x: Bound, min_y: Bound, max_y: Bound) -> Range:
    """Return the bounds of `quantized_mul`'s result."""
    (x_lo, x_hi), (y_lo, y_hi) = (
        check_factor_range("x", min_x, max_x),
        check_factor_range("y", min_y, max_y),
    )
    step = ((x_hi - x_lo) / 255) * ((y_hi - y_lo) / 255)
    return step * float32(-(2**31)), step * float32(2**31)


@np.errstate(all="ignore")
def matmul_range(min_a: Bound, max_a: Bound, min_b: Bound, max_b: Bound) -> Range:
    """Return the bounds of QuantizedMatMul's result."""
    a = check_factor_range("a", min_a, max_a, "QuantizedMatMul")
    return product_range(*a, *check_factor_range("b", min_b, max_b, "QuantizedMatMul"))


@np.errstate(all="ignore")
def find_matmul_zero(low: Bound, high: Bound, *, name: str, out: Any) -> np.int64:
    """Return the code that QuantizedMatMul takes for zero in its operand `name`."""
    return np.int64(_code_of_zero(*check_factor_range(name, low, high, "QuantizedMatMul")))


@np.errstate(all="ignore")
def quantized_mul(
    x: np.ndarray,
    y: np.ndarray,
    min_x: Bound,
    max_x: Bound,
    min_y: Bound,
    max_y: Bound,
    out: np.ndarray | None = None,
    wraps: bool = True,
) -> np.ndarray:
    """Return the qint32 product of two quint8 arrays, broadcast as in NumPy."""
    from outcore.kernels.quantized import loops

    x_zero = _code_of_zero(*check_factor_range("x", min_x, max_x))
    y_zero = _code_of_zero(*check_factor_range("y", min_y, max_y))
    check_dtype("quantized_mul", "x", _native_dtype(x), [_QUINT8])
    check_dtype("quantized_mul", "y", _native_dtype(y), [_QUINT8])
    try:
        shape = np.broadcast_shapes(x.shape, y.shape)
    except ValueError:
        raise InvalidArgumentError(
            f"quantized_mul: shapes {x.shape} and {y.shape} do not broadcast; "
            "each pair of trailing sizes must be equal, or one of them 1"
        ) from None
    if not wraps and _find_reach(x_zero) * _find_reach(y_zero) >= 2**31:
        _check_products(x, y, x_zero, y_zero)
    out = _prepare_output("quantized_mul", out, shape, _QINT32)
    for pieces in loops.cut_flat_pieces([x, y], out, _QINT32):
        loops.multiply(*pieces, x_zero, y_zero)
    return out


@np.errstate(all="ignore")
def quantize_range(min_range: Bound, max_range: Bound, **options: Any) -> Range:
    """Return the bounds of `quantize`'s result, given the same `options`."""
    return _quantize_scaling(min_range, max_range, **options)[:2]


@np.errstate(all="ignore")
def quantize(
    values: np.ndarray,
    min_range: Bound,
    max_range: Bound,
    *,
    dtype: np.dtype,
    mode: str,
    round_mode: str,
    narrow_range: bool,
    ensure_minimum_range: float | None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Return the saturated codes of float32 `values`. NaN gets the lower bound's code, or less."""
    from outcore.kernels.quantized import loops

    dtype = np.dtype(dtype)
    options = dtype, mode, round_mode, narrow_range, ensure_minimum_range
    lo, hi, scale = _quantize_scaling(min_range, max_range, *options)
    check_dtype("quantize", "the input", _native_dtype(values), [_FLOAT32])
    shift = _round(lo * scale) - float32(np.iinfo(dtype).min)
    out = _prepare_output("quantize", out, values.shape, dtype)
    loop = loops.make_quantizer(dtype, round_mode if mode == "SCALED" else mode)
    for pieces in loops.cut_flat_pieces([values], out, dtype):
        loop(*pieces, lo, hi, scale, shift)
    return out


def check_dequantize(stored: np.dtype, mode: str, dtype: np.dtype) -> None:
    """Raise unless `mode` can turn codes of dtype `stored` into values of `dtype`."""
    _check_choice("dequantize", "mode", mode, MODES)
    check_dtype("dequantize", "the input", stored, QUANTIZED.values())
    allowed = [_FLOAT32, BFLOAT16] if mode == "MIN_COMBINED" else [_FLOAT32]
    check_dtype("dequantize", f"the output dtype in {mode} mode", dtype, allowed)


@np.errstate(all="ignore")
def dequantize(
    codes: np.ndarray,
    min_range: Bound,
    max_range: Bound,
    *,
    mode: str,
    narrow_range: bool,
    dtype: np.dtype,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Return the values that `codes` stand for. The bounds are used as given."""
    from outcore.kernels.quantized import loops

    dtype, stored = np.dtype(dtype), _native_dtype(codes)
    lo, hi = _convert_bounds("dequantize", min_range, max_range)
    check_dequantize(stored, mode, dtype)
    lowest, highest = np.iinfo(stored).min, np.iinfo(stored).max
    if mode == "MIN_COMBINED":
        line = float32(lowest), (hi - lo) / float32(highest - lowest), lo
    elif mode == "MIN_FIRST":
        line = _ZERO, *_min_first_line(lo, hi, stored)
    else:
        step = hi / float32(highest)
        line = (
            _ZERO,
            max(lo / float32(lowest + int(narrow_range)), step) if lowest else step,
            -_ZERO,
        )
    out = _prepare_output("dequantize", out, codes.shape, dtype)
    for pieces in loops.cut_flat_pieces([codes], out, _FLOAT32):
        loops.dequantize(*pieces, *line)
    return out


@np.errstate(all="ignore")
def requantize_range(output_min: Bound, output_max: Bound) -> Range:
    """Return the bounds of `requantize`'s result, which are those requested."""
    lo, hi = _check_order("requantize", output_min, output_max)
    if lo > 0:
        raise InvalidArgumentError(
            f"requantize: the requested minimum is {lo!s}; pass one that is 0 or less"
        )
    return lo, hi


@np.errstate(all="ignore")
def requantize(
    codes: np.ndarray,
    input_min: Bound,
    input_max: Bound,
    output_min: Bound,
    output_max: Bound,
    *,
    dtype: np.dtype,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Return qint32 `codes` as quint8 or qint8 codes for the output bounds."""
    from outcore.kernels.quantized import loops

    dtype = np.dtype(dtype)
    lo, hi = _convert_bounds("requantize", input_min, input_max)
    new_lo, new_hi = requantize_range(output_min, output_max)
    check_dtype("requantize", "the input", _native_dtype(codes), [_QINT32])
    check_dtype("requantize", "the output dtype", dtype, [_QUINT8, _QINT8])
    if not np.isfinite(hi - lo):
        raise InvalidArgumentError(
            f"requantize: the input range is [{lo!s}, {hi!s}]; pass bounds of finite width"
        )
    constants: tuple[Any, ...]
    if dtype == _QUINT8:
        loop, constants = loops.requantize_unsigned, _fixed_point(lo, hi, new_lo, new_hi)
    else:
        scale = float32(255 / float64(new_hi - new_lo)) if new_hi > new_lo else _ZERO
        shift = _round(new_lo * scale) + 128
        loop = loops.requantize_signed
        constants = *_min_first_line(lo, hi, _QINT32), scale, shift
    out = _prepare_output("requantize", out, codes.shape, dtype)
    for pieces in loops.cut_flat_pieces([codes], out, dtype):
        loop(*pieces, *constants)
    return out


@np.errstate(all="ignore")
def requantization_range(
    smallest_code: Any, largest_code: Any, input_min: Bound, input_max: Bound
) -> Range:
    """Return the values of two qint32 codes, the first lowered to 0 if it is positive."""
    lo, hi = _convert_bounds("requantization_range", input_min, input_max)
    step = float64(hi - lo) * (2**32 / (2**32 - 1)) / 2**32
    base = float64(_round(lo / float32(step)) * float32(step))
    smallest, largest = (
        lo if lo == hi else float32(base + (float64(float32(code)) + 2**31) * step)
        for code in (smallest_code, largest_code)
    )
    return min(_ZERO, smallest), largest


def _round(value: Any) -> Any:
    """Round to nearest, with ties away from zero, in the precision of `value`."""
    whole = np.trunc(value)
    return whole + np.sign(value) if abs(value - whole) >= 0.5 else whole


def _find_reach(zero: int) -> int:
    """Return how far a quint8 code can be from the code of zero."""
    return max(abs(zero), abs(255 - zero))


def _check_products(x: np.ndarray, y: np.ndarray, x_zero: int, y_zero: int) -> None:
    with np.nditer([x, y], ["buffered", "external_loop", "zerosize_ok"]) as pieces:
        for a, b in pieces:
            if abs((a - float64(x_zero)) * (b - float64(y_zero)) + 0.5).max() > 2**31:
                raise InvalidArgumentError(
                    "quantized_mul: a product does not fit qint32, because the ranges lie far from "
                    "zero; quantize again, as in oc.quantize(oc.dequantize(x))"
                )


def _code_of_zero(lo: float32, hi: float32) -> int:
    return -int(_round(float64(lo) * (256 / (float64(hi - lo) * (256 / 255)))))


def _quantize_scaling(
    min_range: Bound,
    max_range: Bound,
    dtype: np.dtype,
    mode: str,
    round_mode: str,
    narrow_range: bool,
    ensure_minimum_range: float | None,
) -> tuple[float32, float32, float32]:
    """Return the final bounds, and the number of codes in a unit."""
    check_dtype("quantize", "the output dtype", dtype, QUANTIZED.values())
    _check_choice("quantize", "mode", mode, MODES)
    round_modes = ROUND_MODES if mode == "SCALED" else ROUND_MODES[:1]
    _check_choice("quantize", f"round_mode in {mode} mode", round_mode, round_modes)
    given_lo, given_hi = _check_order("quantize", min_range, max_range)
    lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
    if ensure_minimum_range is not None:
        least_width = max(float32(1), abs(given_lo), abs(given_hi)) * float32(ensure_minimum_range)
    elif given_lo or given_hi:  # With a smaller step, the codes in a unit would overflow.
        least_width = (highest - lowest) * np.finfo(float32).smallest_normal
    else:
        least_width = _WIDTH_OF_ZEROS
    lo = min(_ZERO, given_lo)
    hi = max(_ZERO, given_hi, lo + least_width)
    if mode != "SCALED":
        return lo, hi, float32((highest - lowest) / float64(hi - lo))
    bottom, top = float32(lowest + int(narrow_range)), float32(highest)
    scale = min(bottom / lo if bottom * lo > 0 else _LARGEST, top / hi if hi > 0 else _LARGEST)
    return bottom / scale, top / scale, scale


def _min_first_line(lo: float32, hi: float32, dtype: np.dtype) -> tuple[float32, float32]:
    """Return the value of one step, and that of code 0."""
    lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
    step = float32(float64(hi - lo) / (highest - lowest))
    base = lo if lo == hi else _round(lo / step) * step
    return step, base - float32(lowest) * step


def _fixed_point(lo: float32, hi: float32, new_lo: float32, new_hi: float32) -> tuple[int, int]:
    """Return the gain and the offset, with 16 fractional bits, that take qint32 to quint8."""
    width = float64(new_hi - new_lo)
    if not width:
        return 0, 32768
    gain = 255 * 65536 * float64(hi - lo) / width
    middle = (lo + hi) / 2 * float32(255 / width) * 65536
    if not (abs(gain) < 2**63 and abs(middle) < 2**62):
        raise InvalidArgumentError(
            f"requantize: the requested range [{new_lo!s}, {new_hi!s}] is too narrow for the "
            f"input range [{lo!s}, {hi!s}] in 64-bit fixed point; request a wider one"
        )
    return int(gain), int(middle) - int(_round(65536 * (float64(new_lo) * 255) / width)) + 32768


def _convert_bounds(op: str, lo: Bound, hi: Bound) -> Range:
    if np.ndim(lo) or np.ndim(hi):
        raise InvalidArgumentError(
            f"{op}: the bounds have shapes {np.shape(lo)} and {np.shape(hi)}; pass scalars"
        )
    return float32(np.asarray(lo)[()]), float32(np.asarray(hi)[()])


def _check_order(op: str, min_range: Bound, max_range: Bound) -> Range:
    lo, hi = _convert_bounds(op, min_range, max_range)
    if np.isnan(lo) or np.isnan(hi):
        raise InvalidArgumentError(
            f"{op}: the range is [{lo!s}, {hi!s}], as it is when it is taken from data that holds "
            "NaN; give both bounds, or replace NaN first, as in oc.where(np.isnan(x), 0, x)"
        )
    if not 0 <= hi - lo < np.inf:
        raise InvalidArgumentError(
            f"{op}: the range is [{lo!s}, {hi!s}]; pass a maximum that is no less than the "
            "minimum, and a finite float32 distance from it"
        )
    return lo, hi


def check_factor_range(
    name: str, min_range: Bound, max_range: Bound, op: str = "quantized_mul"
) -> Range:
    """Return the bounds of the operand `name`, which must have a positive and finite width."""
    lo, hi = _convert_bounds(op, min_range, max_range)
    if not 0 < hi - lo < np.inf:
        raise InvalidArgumentError(
            f"{op}: min_{name} is {lo!s} and max_{name} is {hi!s}; pass a max_{name} "
            f"that is greater than min_{name}, and a finite float32 distance from it"
        )
    return lo, hi


def _check_choice(op: str, what: str, choice: str, allowed: Collection[str]) -> None:
    if choice not in allowed:
        raise InvalidArgumentError(f"{op}: {what} is {choice!r}; use {' or '.join(allowed)}")


def _native_dtype(array: np.ndarray) -> np.dtype:
    return np.dtype(array.dtype.type)


def _prepare_output(
    op: str, out: np.ndarray | None, shape: tuple[int, ...], dtype: np.dtype
) -> np.ndarray:
    if out is None:
        return np.empty(shape, dtype)
    if out.shape != shape or out.dtype != dtype:
        raise InvalidArgumentError(
            f"{op}: out is {out.dtype} of shape {out.shape}; pass {dtype} of shape {shape}"
        )
    return out
