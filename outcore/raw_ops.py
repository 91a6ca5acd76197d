"""TensorFlow's `tf.raw_ops`, with its names, keywords, dtypes, outputs and errors.

Results are lazy tensors. Dtypes are never promoted, and quantized values go in and come out as
their storage integers. As in TensorFlow, Python floats mean float32 and Python ints int32.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from outcore.api import sources
from outcore.api.core.conversion import TensorLike, as_node
from outcore.api.ops import linalg
from outcore.api.ops.segments import as_count, bind, read_last_id
from outcore.api.quantized.ranges import RangeGroups, as_bound
from outcore.api.tensor import Tensor
from outcore.base import dtypes
from outcore.base.dtypes import BFLOAT16, INEXACT, LINALG, NUMERIC, as_dtype, check_dtype
from outcore.base.errors import InvalidArgumentError, UnsupportedError
from outcore.graph.array.views import dense, transpose, unit_axes
from outcore.graph.core.node import Node
from outcore.graph.linalg.cholesky import op as cholesky
from outcore.graph.linalg.matmul.op import matmul
from outcore.graph.linalg.matmul.rule import ProductRule
from outcore.graph.linalg.solve import solve
from outcore.graph.quantized import grouped
from outcore.graph.quantized import ops as quantized
from outcore.graph.quantized.matmul import CodeProduct
from outcore.graph.quantized.ops import FLOAT32, QINT32, QUINT8, Quantized
from outcore.graph.segments.ids import ID_DTYPES
from outcore.graph.segments.op import sorted_segments, unsorted_segments
from outcore.kernels.reductions.declared import MAX, MEAN, MIN, PROD, SUM, Reduction

__all__ = [
    "BatchMatMulV2",
    "Cholesky",
    "Dequantize",
    "ImmutableConst",
    "MatMul",
    "MatrixTriangularSolve",
    "QuantizeV2",
    "QuantizedAdd",
    "QuantizedMatMul",
    "QuantizedMul",
    "RequantizationRange",
    "Requantize",
    "SegmentMax",
    "SegmentMean",
    "SegmentMin",
    "SegmentProd",
    "SegmentSum",
    "SparseMatMul",
    "UnsortedSegmentProd",
    "UnsortedSegmentSum",
]

_MULTIPLIED = (*INEXACT, *ID_DTYPES)


class QuantizedMulOutput(NamedTuple):
    """The outputs of QuantizedMul and QuantizedAdd, under TensorFlow's names."""

    z: Tensor
    min_z: Tensor
    max_z: Tensor


class QuantizedMatMulOutput(NamedTuple):
    """The outputs of QuantizedMatMul, under TensorFlow's names."""

    out: Tensor
    min_out: Tensor
    max_out: Tensor


class QuantizedOutput(NamedTuple):
    """The codes and their range, under TensorFlow's names."""

    output: Tensor
    output_min: Tensor
    output_max: Tensor


class RangeOutput(NamedTuple):
    """The two ends of a range, under TensorFlow's names."""

    output_min: Tensor
    output_max: Tensor


def _convert_input(op: str, name: str, value: TensorLike, allowed: Collection[np.dtype]) -> Tensor:
    if type(value) in (list, tuple, int, float):
        array = np.asarray(value)
        usual = [FLOAT32] if array.dtype.kind == "f" and array.size else [ID_DTYPES[0], *allowed]
        with np.errstate(all="ignore"):
            fitting = (
                d
                for d in usual
                if d in allowed and (usual == [d] or (array.astype(d) == array).all())
            )
            value = array.astype(next(fitting, array.dtype)) if array.dtype.kind in "if" else array
    node = dense(as_node(value, op))
    check_dtype(op, name, node.dtype, allowed)
    return Tensor(node)


def _convert_matrices(
    op: str, allowed: Collection[np.dtype], batched: bool, **values: TensorLike
) -> list[Tensor]:
    tensors = [_convert_input(op, name, value, allowed) for name, value in values.items()]
    for name, tensor in zip(values, tensors, strict=True):
        if tensor.ndim < 2 or (tensor.ndim > 2 and not batched):
            rank = "at least 2" if batched else "2"
            raise InvalidArgumentError(
                f"{op}: {name} has shape {tensor.shape}; its rank must be {rank}"
            )
    return tensors


def _check_same_dtype(op: str, a: Tensor, b: Tensor) -> None:
    if a.dtype != b.dtype:
        raise UnsupportedError(f"{op}: the operands are {a.dtype} and {b.dtype}; cast one of them")


def _multiply(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> Tensor:
    left, right = a.mT if transpose_a else a, b.mT if transpose_b else b
    return Tensor(matmul(left._node, right._node, ProductRule(wraps=True)))


def SparseMatMul(
    *,
    a: TensorLike,
    b: TensorLike,
    transpose_a: bool = False,
    transpose_b: bool = False,
    a_is_sparse: bool = False,
    b_is_sparse: bool = False,
    name: str | None = None,
) -> Tensor:
    """The float32 product of two float32 or bfloat16 matrices.

    >>> oc.raw_ops.SparseMatMul(a=[[0.0, 2.0]], b=[[1.0], [3.0]], a_is_sparse=True).compute()
    array([[6.]], dtype=float32)
    """
    a, b = _convert_matrices("SparseMatMul", (FLOAT32, BFLOAT16), False, a=a, b=b)
    if a.is_sparse or b.is_sparse:  # A graph's hints were written for dense operands.
        a_is_sparse = b_is_sparse = False
    return linalg.sparse_matmul(a, b, transpose_a, transpose_b, a_is_sparse, b_is_sparse)


def MatMul(
    *,
    a: TensorLike,
    b: TensorLike,
    transpose_a: bool = False,
    transpose_b: bool = False,
    grad_a: bool = False,
    grad_b: bool = False,
    name: str | None = None,
) -> Tensor:
    """The product of two matrices. Transposing does not conjugate.

    >>> oc.raw_ops.MatMul(a=[[1, 2]], b=[[3, 4]], transpose_b=True).compute()
    array([[11]], dtype=int32)
    """
    a, b = _convert_matrices("MatMul", _MULTIPLIED, False, a=a, b=b)
    _check_same_dtype("MatMul", a, b)
    return _multiply(a, b, transpose_a, transpose_b)


def BatchMatMulV2(
    *,
    x: TensorLike,
    y: TensorLike,
    adj_x: bool = False,
    adj_y: bool = False,
    grad_x: bool = False,
    grad_y: bool = False,
    name: str | None = None,
) -> Tensor:
    """The products of two broadcast batches of matrices. The adjoint conjugates.

    >>> oc.raw_ops.BatchMatMulV2(x=np.ones((5, 2, 3)), y=np.ones((2, 4)), adj_x=True).shape
    (5, 3, 4)
    """
    x, y = _convert_matrices("BatchMatMulV2", _MULTIPLIED, True, x=x, y=y)
    _check_same_dtype("BatchMatMulV2", x, y)
    return _multiply(x.conj() if adj_x else x, y.conj() if adj_y else y, adj_x, adj_y)


def Cholesky(*, input: TensorLike, name: str | None = None) -> Tensor:
    """Lower factors. That of a matrix which is not positive definite is a triangle of NaN.

    >>> oc.raw_ops.Cholesky(input=[[[4.0]], [[-1.0]]]).compute().ravel()
    array([ 2., nan], dtype=float32)
    """
    return Tensor(
        cholesky.Cholesky(_convert_input("Cholesky", "input", input, LINALG)._node, strict=False)
    )


def MatrixTriangularSolve(
    *,
    matrix: TensorLike,
    rhs: TensorLike,
    lower: bool = True,
    adjoint: bool = False,
    name: str | None = None,
) -> Tensor:
    """Solve with one triangle of each matrix. A zero on the diagonal gives inf or NaN.

    >>> oc.raw_ops.MatrixTriangularSolve(matrix=[[2.0]], rhs=[[6.0]]).compute()
    array([[3.]], dtype=float32)
    """
    matrix, rhs = _convert_matrices("MatrixTriangularSolve", LINALG, True, matrix=matrix, rhs=rhs)
    _check_same_dtype("MatrixTriangularSolve", matrix, rhs)
    triangle = matrix.conj().mT if adjoint else matrix
    return Tensor(solve(triangle._node, rhs._node, bool(lower) != bool(adjoint)))


def ImmutableConst(
    *, dtype: Any, shape: Any, memory_region_name: Any, package: Any = None, name: str | None = None
) -> Tensor:
    """The bare elements in a file, in C order.

    For a `memmapped_package://` region, `package` is the file that TensorFlow would have mounted.

    >>> np.arange(3, dtype="uint8").tofile("a.bin")
    >>> oc.raw_ops.ImmutableConst(dtype="quint8", shape=[2], memory_region_name="a.bin").compute()
    array([0, 1], dtype=uint8)
    """
    return sources.immutable_const(memory_region_name, dtype, shape, package=package)


def _convert_segments(op: str, data: TensorLike, ids: TensorLike) -> tuple[Node, Node]:
    rows = _convert_input(op, "data", data, NUMERIC)
    return rows._node, _convert_input(op, "segment_ids", ids, ID_DTYPES)._node


def _SegmentReduce(
    reduction: Reduction, *, data: TensorLike, segment_ids: TensorLike, name: str | None = None
) -> Tensor:
    """Reduce the rows that share an id. The ids are sorted.

    >>> oc.raw_ops.SegmentSum(data=[2, 3, 4], segment_ids=[0, 0, 2]).compute()
    array([5, 0, 4], dtype=int32)
    """
    rows, ids = _convert_segments(f"Segment{reduction.name.title()}", data, segment_ids)
    return Tensor(sorted_segments(reduction, rows, ids, None, read_last_id, wraps=True))


def _UnsortedSegmentReduce(
    reduction: Reduction,
    *,
    data: TensorLike,
    segment_ids: TensorLike,
    num_segments: Any,
    name: str | None = None,
) -> Tensor:
    """Reduce the rows that share an id. The ids are in any order.

    >>> oc.raw_ops.UnsortedSegmentSum(data=[2, 3], segment_ids=[1, 1], num_segments=2).compute()
    array([0, 5], dtype=int32)
    """
    op = f"UnsortedSegment{reduction.name.title()}"
    rows, ids = _convert_segments(op, data, segment_ids)
    return Tensor(unsorted_segments(reduction, rows, ids, as_count(num_segments, op), wraps=True))


_WRAPS = "The dtype stays, and integers wrap around."
SegmentProd = bind(_SegmentReduce, PROD, "array([6, 1, 4], dtype=int32)", _WRAPS)
SegmentSum = bind(_SegmentReduce, SUM, "array([5, 0, 4], dtype=int32)", _WRAPS)
SegmentMean = bind(_SegmentReduce, MEAN, "array([2, 0, 4], dtype=int32)", _WRAPS)
SegmentMin = bind(_SegmentReduce, MIN, "array([2, 0, 4], dtype=int32)", _WRAPS)
SegmentMax = bind(_SegmentReduce, MAX, "array([3, 0, 4], dtype=int32)", _WRAPS)
UnsortedSegmentProd = bind(_UnsortedSegmentReduce, PROD, "array([1, 6], dtype=int32)", _WRAPS)
UnsortedSegmentSum = bind(_UnsortedSegmentReduce, SUM, "array([0, 5], dtype=int32)", _WRAPS)


def _convert_quantized(
    op: str, codes: TensorLike, allowed: Collection[np.dtype], low: TensorLike, high: TensorLike
) -> Quantized:
    node = _convert_input(op, "the quantized input", codes, allowed)._node
    return Quantized(node, as_bound(low, op), as_bound(high, op))


def _convert_along_axis(
    op: str, x: TensorLike, allowed: Collection[np.dtype], *bounds: TensorLike, axis: int, mode: str
) -> tuple[Quantized, RangeGroups]:
    """Convert an input and its bounds. An axis of size 1 counts as none, as in TensorFlow."""
    node = _convert_input(op, "the quantized input", x, allowed)._node
    if axis < -1:
        raise InvalidArgumentError(f"{op}: axis is {axis}; give one from 0 up, or -1 for none")
    grouping = RangeGroups.parse(op, node.shape, None if axis == -1 else axis, None)
    low, high = (as_bound(each, op, grouping.bounds_shape) for each in bounds)
    if low.size == 1:
        return Quantized(node, unit_axes(low, ()), unit_axes(high, ())), RangeGroups(node.shape)
    if mode == "MIN_FIRST":
        raise UnsupportedError(f"{op}: MIN_FIRST takes no axis; use SCALED, or oc.quantize")
    return Quantized(node, grouping.align(low), grouping.align(high)), grouping


def QuantizedAdd(
    *,
    x: TensorLike,
    y: TensorLike,
    min_x: TensorLike,
    max_x: TensorLike,
    min_y: TensorLike,
    max_y: TensorLike,
    Toutput: Any = "qint32",
    name: str | None = None,
) -> QuantizedMulOutput:
    """The qint32 sum of two quint8 tensors, and its range.

    >>> z = oc.raw_ops.QuantizedAdd(x=[3], y=[4], min_x=0, max_x=255, min_y=0, max_y=255)
    >>> oc.dequantize(oc.QuantizedTensor(*z)).compute().round(2)
    array([7.], dtype=float32)
    """
    op = "QuantizedAdd"
    check_dtype(op, "Toutput", as_dtype(Toutput, op), [QINT32])
    left = _convert_quantized(op, x, [QUINT8], min_x, max_x)
    right = _convert_quantized(op, y, [QUINT8], min_y, max_y)
    return QuantizedMulOutput(*map(Tensor, quantized.quantized_add(left, right)))


def QuantizedMatMul(
    *,
    a: TensorLike,
    b: TensorLike,
    min_a: TensorLike,
    max_a: TensorLike,
    min_b: TensorLike,
    max_b: TensorLike,
    Toutput: Any = "qint32",
    transpose_a: bool = False,
    transpose_b: bool = False,
    Tactivation: Any = "quint8",
    name: str | None = None,
) -> QuantizedMatMulOutput:
    """The qint32 product of two quint8 matrices, and its range. Overflow wraps.

    >>> ranges = {"min_a": 0, "max_a": 1, "min_b": 0, "max_b": 1}
    >>> oc.raw_ops.QuantizedMatMul(a=[[1, 2]], b=[[3], [4]], **ranges).out.compute()
    array([[11]], dtype=int32)
    """
    op = "QuantizedMatMul"
    check_dtype(op, "Toutput", as_dtype(Toutput, op), [QINT32])
    left = _convert_quantized(op, a, [QUINT8], min_a, max_a)
    right = _convert_quantized(op, b, [QUINT8], min_b, max_b)
    zeros, bounds = quantized.describe_matmul(left, right)
    a_zero, b_zero = (unit_axes(each, (1, 1)) for each in zeros)
    a_codes = transpose(left.codes) if transpose_a else left.codes
    b_codes = transpose(right.codes) if transpose_b else right.codes
    product = CodeProduct(a_codes, b_codes, a_zero, b_zero, wraps=True)
    return QuantizedMatMulOutput(*map(Tensor, (product, *bounds)))


def QuantizedMul(
    *,
    x: TensorLike,
    y: TensorLike,
    min_x: TensorLike,
    max_x: TensorLike,
    min_y: TensorLike,
    max_y: TensorLike,
    Toutput: Any = "qint32",
    name: str | None = None,
) -> QuantizedMulOutput:
    """The qint32 product of two quint8 tensors, and its range.

    >>> z = oc.raw_ops.QuantizedMul(x=[3], y=[4], min_x=0, max_x=1, min_y=0, max_y=1).z
    >>> z.compute()
    array([12], dtype=int32)
    """
    op = "QuantizedMul"
    check_dtype(op, "Toutput", as_dtype(Toutput, op), [QINT32])
    left = _convert_quantized(op, x, [QUINT8], min_x, max_x)
    right = _convert_quantized(op, y, [QUINT8], min_y, max_y)
    return QuantizedMulOutput(*map(Tensor, quantized.quantized_mul(left, right, wraps=True)))


def QuantizeV2(
    *,
    input: TensorLike,
    min_range: TensorLike,
    max_range: TensorLike,
    T: Any,
    mode: str = "MIN_COMBINED",
    round_mode: str = "HALF_AWAY_FROM_ZERO",
    narrow_range: bool = False,
    axis: int = -1,
    ensure_minimum_range: float = 0.01,
    name: str | None = None,
) -> QuantizedOutput:
    """The codes of float32 values, and the range that they stand for.

    >>> oc.raw_ops.QuantizeV2(input=[1.0], min_range=0, max_range=1, T="quint8").output.compute()
    array([255], dtype=uint8)
    """
    op = "QuantizeV2"
    given, grouping = _convert_along_axis(
        op, input, [FLOAT32], min_range, max_range, axis=axis, mode=mode
    )
    options: dict[str, Any] = {
        "dtype": as_dtype(T, op),
        "mode": mode,
        "round_mode": round_mode,
        "narrow_range": bool(narrow_range),
        "ensure_minimum_range": float(ensure_minimum_range),
    }
    if grouping.axis is None:
        return QuantizedOutput(*map(Tensor, quantized.quantize(*given, False, **options)))
    codes, *bounds = grouped.quantize(*given, grouping.groups, False, **options)
    low, high = (Tensor(unit_axes(each, grouping.bounds_shape)) for each in bounds)
    return QuantizedOutput(Tensor(codes), low, high)


def Dequantize(
    *,
    input: TensorLike,
    min_range: TensorLike,
    max_range: TensorLike,
    mode: str = "MIN_COMBINED",
    narrow_range: bool = False,
    axis: int = -1,
    dtype: Any = "float32",
    name: str | None = None,
) -> Tensor:
    """The values that codes stand for.

    >>> oc.raw_ops.Dequantize(input=np.uint8([255]), min_range=0, max_range=2).compute()
    array([2.], dtype=float32)
    """
    op = "Dequantize"
    parts, grouping = _convert_along_axis(
        op, input, dtypes.QUANTIZED.values(), min_range, max_range, axis=axis, mode=mode
    )
    result = as_dtype(dtype, op)
    if grouping.axis is None:
        return Tensor(quantized.dequantize(parts, mode, narrow_range, result))
    return Tensor(grouped.dequantize(parts, grouping.groups, mode, narrow_range, result))


def Requantize(
    *,
    input: TensorLike,
    input_min: TensorLike,
    input_max: TensorLike,
    requested_output_min: TensorLike,
    requested_output_max: TensorLike,
    out_type: Any,
    name: str | None = None,
) -> QuantizedOutput:
    """qint32 codes as 8-bit ones for the requested range.

    >>> bounds = {"requested_output_min": 0, "requested_output_max": 1, "out_type": "quint8"}
    >>> oc.raw_ops.Requantize(input=[2**30], input_min=-2, input_max=2, **bounds).output.compute()
    array([255], dtype=uint8)
    """
    op = "Requantize"
    parts = _convert_quantized(op, input, [QINT32], input_min, input_max)
    low, high = as_bound(requested_output_min, op), as_bound(requested_output_max, op)
    return QuantizedOutput(
        *map(Tensor, quantized.requantize(parts, low, high, as_dtype(out_type, op)))
    )


def RequantizationRange(
    *, input: TensorLike, input_min: TensorLike, input_max: TensorLike, name: str | None = None
) -> RangeOutput:
    """The range that qint32 codes really use.

    >>> float(oc.raw_ops.RequantizationRange(input=[2**30], input_min=-2, input_max=2).output_max)
    1.0
    """
    parts = _convert_quantized("RequantizationRange", input, [QINT32], input_min, input_max)
    return RangeOutput(*map(Tensor, quantized.requantization_range(parts)))
