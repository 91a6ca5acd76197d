"""The quantized ops. Codes are element-wise, so a chain of them is one pass over the data.

A range is a pair of float32 scalars, which may themselves be lazy.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from outcore.base.dtypes import QUANTIZED, check_dtype
from outcore.base.errors import InvalidArgumentError
from outcore.graph.array.elementwise import Elementwise, Function, cast
from outcore.graph.array.views import dense
from outcore.graph.core import cost
from outcore.graph.core.leaves import constant, value_of
from outcore.graph.core.node import Node
from outcore.graph.reductions.op import reduce
from outcore.kernels.quantized import addition
from outcore.kernels.quantized import ops as kernels
from outcore.kernels.reductions.declared import MAX, MIN

FLOAT32 = np.dtype("float32")
QUINT8, QINT8, QINT32 = QUANTIZED["quint8"], QUANTIZED["qint8"], QUANTIZED["qint32"]


def refuse_nan(values: np.ndarray) -> None:
    """Raise if values that are to be quantized hold NaN."""
    if values.size and np.isnan(values.min()):
        raise InvalidArgumentError(
            "quantize: the data holds NaN, for which no code stands; replace it first, as in "
            "oc.where(np.isnan(x), 0, x)"
        )


def _quantize_numbers(values: np.ndarray, *bounds: Any, **options: Any) -> np.ndarray:
    refuse_nan(values)
    return kernels.quantize(values, *bounds, **options)


def narrow_bound(bound: np.ndarray, other: np.ndarray, *, out: Any = None) -> np.ndarray:
    """Return one end of a range as float32, which must not round the whole range to zero."""
    size = np.maximum(abs(bound), abs(other))
    if (is_lost := (size > 0) & (size < np.finfo(FLOAT32).tiny)).any():
        raise InvalidArgumentError(
            f"quantize: a range reaches only {size[is_lost].max():.2g}, and ranges are float32; "
            "multiply the data by a large number first"
        )
    return bound.astype(FLOAT32)


def narrow_bounds(low: Node, high: Node) -> list[Node]:
    """Return both ends of ranges as float32."""
    narrow = Function("quantized_range", narrow_bound)
    return [
        Elementwise(narrow, ends, FLOAT32)
        if ends[0].dtype == np.float64
        else cast(ends[0], FLOAT32)
        for ends in ((low, high), (high, low))
    ]


_loop = partial(Function, compiled=True, uses_out=True)
_MULTIPLY = _loop("quantized_mul", kernels.quantized_mul, cost.SIMPLE / 2)
_ADD = _loop("quantized_add", addition.quantized_add)
_MATMUL_ZERO = Function("quantized_zero", kernels.find_matmul_zero)
_QUANTIZE = _loop("quantize", kernels.quantize, quantizes=True)
_QUANTIZE_NUMBERS = _loop("quantize", _quantize_numbers, quantizes=True)
_DEQUANTIZE = _loop("dequantize", kernels.dequantize)
_REQUANTIZE = _loop("requantize", kernels.requantize)

Range = tuple[Node, Node]


class Quantized(NamedTuple):
    """Integer codes, and the bounds of the real values that they stand for."""

    codes: Node
    low: Node
    high: Node


def _pick_bound(*operands: np.ndarray, out: Any, rule: Any, which: int, **options: Any) -> Any:
    return rule(*operands, **options)[which]


_BOUND = Function("quantized_range", _pick_bound)


def _derive_range(op: str, rule: Callable[..., Any], *operands: Node, **options: Any) -> Range:
    """Return the bounds that `rule` gives. Known operands are tried now, so errors come early."""
    _check_scalars(op, *operands)
    values = [value_of(each) for each in operands]
    if all(value is not None for value in values):
        low, high = rule(*values, **options)
        return constant(low, FLOAT32), constant(high, FLOAT32)
    settings = (("rule", rule), *options.items())
    low, high = (Elementwise(_BOUND, operands, FLOAT32, (*settings, ("which", i))) for i in (0, 1))
    return low, high


def _check_scalars(op: str, *bounds: Node) -> None:
    for bound in bounds:
        if bound.ndim:
            raise InvalidArgumentError(f"{op}: a bound has shape {bound.shape}; pass a scalar")


def _inline_if_known(bound: Node) -> Node | float:
    """A node would be read again for each band, which takes long beside so light an op."""
    return bound if (value := value_of(bound)) is None else value.item()


def quantized_mul(x: Quantized, y: Quantized, wraps: bool) -> Quantized:
    """Return the qint32 product of two quint8 tensors, and its range."""
    check_dtype("quantized_mul", "x", x.codes.dtype, [QUINT8])
    check_dtype("quantized_mul", "y", y.codes.dtype, [QUINT8])
    bounds = x.low, x.high, y.low, y.high
    result = _derive_range("quantized_mul", kernels.product_range, *bounds)
    operands = dense(x.codes), dense(y.codes), *map(_inline_if_known, bounds)
    return Quantized(Elementwise(_MULTIPLY, operands, QINT32, (("wraps", wraps),)), *result)


def quantized_add(x: Quantized, y: Quantized) -> Quantized:
    """Return the qint32 sum of two quint8 tensors, and its range."""
    bounds = x.low, x.high, y.low, y.high
    result = _derive_range("QuantizedAdd", addition.sum_range, *bounds)
    single = "x" if x.codes.size == 1 else "y" if y.codes.size == 1 else None
    operands = dense(x.codes), dense(y.codes), *bounds
    return Quantized(Elementwise(_ADD, operands, QINT32, (("single", single),)), *result)


def describe_matmul(a: Quantized, b: Quantized) -> tuple[list[Node], Range]:
    """Return the code of zero in each operand of QuantizedMatMul, and the result's range."""
    zeros: list[Node] = [
        Elementwise(_MATMUL_ZERO, (x.low, x.high), np.dtype("int64"), (("name", name),))
        for name, x in (("a", a), ("b", b))
    ]
    bounds = a.low, a.high, b.low, b.high
    return zeros, _derive_range("QuantizedMatMul", kernels.matmul_range, *bounds)


def quantize(x: Node, low: Node, high: Node, refuses_nan: bool, **options: Any) -> Quantized:
    """Return the codes of `x`, and their range. `options` are those of the kernel."""
    check_dtype("quantize", "the input", x.dtype, [FLOAT32])
    kernels.quantize_range(0, 1, **options)  # This checks the options, even if the range is lazy.
    result = _derive_range("quantize", kernels.quantize_range, low, high, **options)
    operands = dense(x), low, high
    function = _QUANTIZE_NUMBERS if refuses_nan else _QUANTIZE
    codes = Elementwise(function, operands, options["dtype"], tuple(options.items()))
    return Quantized(codes, *result)


def dequantize(x: Quantized, mode: str, narrow_range: bool, dtype: np.dtype) -> Node:
    """Return the real values that the codes stand for."""
    _check_scalars("dequantize", x.low, x.high)
    kernels.check_dequantize(x.codes.dtype, mode, dtype)
    options = ("mode", mode), ("narrow_range", bool(narrow_range)), ("dtype", dtype)
    return Elementwise(_DEQUANTIZE, (dense(x.codes), x.low, x.high), dtype, options)


def requantize(x: Quantized, low: Node, high: Node, dtype: np.dtype) -> Quantized:
    """Turn qint32 codes into 8-bit ones for the range from `low` to `high`."""
    check_dtype("requantize", "the input", x.codes.dtype, [QINT32])
    check_dtype("requantize", "the output dtype", dtype, [QUINT8, QINT8])
    _check_scalars("requantize", x.low, x.high)
    result = _derive_range("requantize", kernels.requantize_range, low, high)
    operands = dense(x.codes), x.low, x.high, low, high
    return Quantized(Elementwise(_REQUANTIZE, operands, dtype, (("dtype", dtype),)), *result)


def requantization_range(x: Quantized) -> Range:
    """Return the range that qint32 codes really use."""
    check_dtype("requantization_range", "the input", x.codes.dtype, [QINT32])
    extremes = reduce(x.codes, MIN), reduce(x.codes, MAX)
    return _derive_range(
        "requantization_range", kernels.requantization_range, *extremes, x.low, x.high
    )
