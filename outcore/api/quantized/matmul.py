"""Matrix products of quantized tensors."""

from __future__ import annotations

import math
from typing import overload

import numpy as np

from outcore.api.core.conversion import TensorLike, as_node
from outcore.api.quantized.tensor import QuantizedTensor, expect_quantized
from outcore.api.tensor import Tensor
from outcore.base.dtypes import REAL, check_dtype
from outcore.base.errors import InvalidArgumentError, UnsupportedError
from outcore.graph.array.elementwise import Elementwise, Function, cast, ufunc
from outcore.graph.array.rearrange import reshape
from outcore.graph.array.views import dense, unit_axes
from outcore.graph.core.node import Node
from outcore.graph.quantized.grouped import RANGE_BYTES
from outcore.graph.quantized.matmul import CodeProduct, WeightProduct
from outcore.graph.quantized.ops import FLOAT32, QINT8, QUINT8
from outcore.kernels.quantized import grouped as kernels

_OP = "quantized_matmul"
_STEP = Function("quantized_step", kernels.find_step, temporary_bytes=RANGE_BYTES)
_ZERO = Function("quantized_zero", kernels.find_zero, temporary_bytes=RANGE_BYTES)
_SUM_STEP = Function("quantized_sum_step", kernels.multiply_steps, temporary_bytes=8)


@overload
def quantized_matmul(a: QuantizedTensor, b: QuantizedTensor) -> QuantizedTensor: ...
@overload
def quantized_matmul(a: TensorLike, b: QuantizedTensor) -> Tensor: ...
def quantized_matmul(a: TensorLike, b: QuantizedTensor) -> Tensor:
    """The matrix product of `a` and a matrix of 8-bit codes.

    If `a` is quantized too, the codes are multiplied and summed exactly, into a qint32 tensor.
    Then `a` may have a range for each row, and `b` for each column. If `a` holds plain numbers,
    the result is float32 and `b` may have any ranges; no float copy of it is made.

    >>> weights = oc.quantize([[127.0, 0.0], [-1.0, 127.0]], axis=1, dtype="int8")
    >>> oc.quantized_matmul([[1.0, 2.0]], weights).compute()
    array([[125., 254.]], dtype=float32)
    >>> oc.quantized_matmul(oc.quantize([[1.0, 2.0]], 0, 255), weights).compute()
    array([[125, 254]], dtype=int32)
    """
    b = _expect_codes("b", b)
    if isinstance(a, QuantizedTensor):
        return _multiply_codes(_expect_codes("a", a), b)
    rows = dense(as_node(a, _OP))
    check_dtype(_OP, "a", rows.dtype, REAL)
    if rows.shape[-1:] != b.shape[:1]:
        raise InvalidArgumentError(
            f"{_OP}: shapes {rows.shape} and {b.shape} do not multiply; weights that are stored "
            "as (outputs, inputs) need .T"
        )
    matrix = reshape(cast(rows, FLOAT32), (math.prod(rows.shape[:-1]), b.shape[0]))
    product = WeightProduct(matrix, *b._aligned, b._grouping.groups, (b.mode, b.narrow_range))
    return Tensor(reshape(product, (*rows.shape[:-1], b.shape[1])))


def _expect_codes(name: str, x: TensorLike) -> QuantizedTensor:
    tensor = expect_quantized(_OP, x)
    check_dtype(_OP, name, tensor.dtype, [QUINT8, QINT8])
    if tensor.ndim != 2:
        raise InvalidArgumentError(f"{_OP}: {name} has shape {tensor.shape}; give a matrix")
    return tensor


def _describe_factor(name: str, x: QuantizedTensor, outer_axis: int) -> tuple[Node, Node]:
    """Return the value of one step and the code of zero, for each of an operand's ranges."""
    if x.mode == "MIN_COMBINED" or x.block_size or x.axis not in (None, outer_axis):
        fault = "no code for zero" if x.mode == "MIN_COMBINED" else "ranges along the summed axis"
        raise UnsupportedError(
            f"{_OP}: {name} has {fault}, so the product is not one sum of integers; quantize it "
            f"with axis={outer_axis} in MIN_FIRST or SCALED mode, or pass oc.dequantize(a)"
        )
    coding = ("stored", x.dtype), ("mode", x.mode), ("narrow_range", x.narrow_range)
    bounds = x._aligned[1:]
    return Elementwise(_STEP, bounds, FLOAT32, coding), Elementwise(
        _ZERO, bounds, np.dtype("int64"), coding
    )


def _multiply_codes(a: QuantizedTensor, b: QuantizedTensor) -> QuantizedTensor:
    a_steps, a_zeros = _describe_factor("a", a, 0)
    b_steps, b_zeros = _describe_factor("b", b, 1)
    codes = CodeProduct(a._node, b._node, a_zeros, b_zeros, wraps=False)
    steps: Node = Elementwise(_SUM_STEP, (a_steps, b_steps), FLOAT32, ())
    axes = [each.axis for each in (a, b) if each.axis is not None]
    steps = unit_axes(steps, tuple(codes.shape[axis] for axis in axes))
    low, high = (Tensor(ufunc(np.multiply, steps, end)) for end in (-(2.0**31), 2.0**31))
    axis, block_size = axes[0] if axes else None, 1 if len(axes) == 2 else None
    return QuantizedTensor(Tensor(codes), low, high, axis=axis, block_size=block_size)
