"""How a band along one axis goes through an op."""

from __future__ import annotations

import math
from collections.abc import Iterator

from outcore.base.regions import Shape
from outcore.graph.array.elementwise import Elementwise
from outcore.graph.array.indexing import Embed, Slice
from outcore.graph.array.rearrange import Concatenate, Reshape, group_axes
from outcore.graph.array.views import Broadcast, Transpose, UnitAxes
from outcore.graph.core.node import Node
from outcore.graph.linalg.matmul.op import MatMul
from outcore.graph.reductions.op import Reduce
from outcore.graph.reductions.shared_pass import SharedPass, Unpack
from outcore.graph.reductions.tiles import Arithmetic
from outcore.graph.reductions.topk import TopK
from outcore.graph.selection.positions import Locate
from outcore.graph.selection.sampling.ops import SampledProduct
from outcore.graph.selection.sampling.views import AtEntries

# For each input of an op, the axis along which it is cut into bands, or None if it is used whole.
Cuts = tuple[int | None, ...]


def describe_reduction(op: Node) -> tuple[Arithmetic, tuple[int, ...]] | None:
    """Return the arithmetic and the axes of `op`, if it is a reduction that a pass can make."""
    match op:
        case Reduce(_, arithmetic, axes) | SharedPass(_, arithmetic, axes):
            return arithmetic, axes
        case TopK(x, ranking, axes) if not x.sparse:
            return ranking, axes
        case Locate(_, position, axis):
            return position, (axis,)
    return None


def is_accumulating(op: Node) -> bool:
    """Whether `op` is a product or a reduction, which would otherwise have a pass of its own."""
    return (isinstance(op, MatMul) and op.ndim == 2) or describe_reduction(op) is not None


def list_cuts(op: Node) -> Iterator[tuple[int | None, Cuts]]:
    """Yield each way to make `op` from bands: its own axis, and the cuts of its inputs.

    Its own axis is None if the whole of `op` is accumulated over the bands.
    """
    if not all(each.size for each in op.inputs):
        return
    for axis in range(op.ndim):
        if op.shape[axis] > 1 and (cuts := trace_band(op, axis)) is not None:
            yield axis, cuts
    if reduction := describe_reduction(op):
        yield from ((None, (axis,)) for axis in reduction[1])
    elif is_accumulating(op):
        yield None, (1, 0)


def trace_band(op: Node, axis: int) -> Cuts | None:
    """Return the cuts of the inputs, if each band of `op` follows from the same band of theirs."""
    if is_accumulating(op):
        if isinstance(op, MatMul):
            return (None, 1) if axis else (0, None)
        return (axis,) if op.shape[axis : axis + 1] == op.inputs[0].shape[axis : axis + 1] else None
    match op:
        # A sparse result asks a dense operand only for its entries, which a band cannot do.
        case Elementwise() | Broadcast() if all(_is_in_proportion(op, x) for x in op.inputs):
            return tuple(_align(axis - op.ndim, each.shape) for each in op.inputs)
        case AtEntries():
            return tuple(_align(axis - op.ndim, each.shape) for each in op.inputs)
        case SampledProduct(_, left, right) if not left.sparse and not right.sparse:
            return (axis, None, 0) if axis else (axis, 0, None)
        case Transpose(_, axes):
            return (axes[axis],)
        case UnitAxes(x) | Reshape(x):
            return _find_kept_axis(x.shape, op.shape, axis)
        case Slice(x, taken) if taken[axis] == range(x.shape[axis]):
            return (axis,)
        case Embed(_, taken) if taken[axis] == range(op.shape[axis]):
            return (axis,)
        case Concatenate() if axis != op.axis:
            return (axis,) * len(op.inputs)
        case Unpack():
            return (axis,)
    return None


def _is_in_proportion(op: Node, operand: Node) -> bool:
    return not op.sparse or operand.sparse or operand.shape != op.shape


def _align(from_end: int, shape: Shape) -> int | None:
    """Return the axis of `shape` that lies so far from its end, unless it is broadcast."""
    return len(shape) + from_end if len(shape) >= -from_end and shape[from_end] > 1 else None


def _find_kept_axis(old: Shape, new: Shape, axis: int) -> Cuts | None:
    size = new[axis]
    for before, after in group_axes(old, new):
        if axis in range(len(new))[after] and math.prod(new[after]) == size and size in old[before]:
            return (before.start + old[before].index(size),)
    return None
