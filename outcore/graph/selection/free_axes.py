"""The free axes of ops. A slice of the result along one needs only that slice of the inputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from outcore.base.regions import Shape
from outcore.graph.array.elementwise import Elementwise
from outcore.graph.array.views import Broadcast, ToDense, Transpose, UnitAxes
from outcore.graph.core.node import Node
from outcore.graph.custom.ops import Pairwise
from outcore.graph.linalg.cholesky.parts import FactorSweeps
from outcore.graph.linalg.matmul.op import MatMul
from outcore.graph.linalg.matmul.rule import symmetry
from outcore.graph.linalg.solve import Solve
from outcore.graph.reductions.op import Reduce
from outcore.graph.selection.positions import Locate
from outcore.graph.selection.sampling.ops import Sample
from outcore.graph.selection.tosparse import DropZeros

# For each free axis, this maps the positions of inputs to their axes that follow it.
FreeAxes = dict[int, dict[int, int]]

_COSTLY = MatMul | Pairwise | Reduce | Locate | Solve | FactorSweeps | DropZeros


def find_free_axes(op: Node) -> FreeAxes:
    """Return the free axes of `op`. It has none if it is not known to have any."""
    last = op.ndim - 1
    match op:
        # A sparse operand that is broadcast counts as dense, which a slice could change.
        case Elementwise() if any(x.sparse and x.shape != op.shape for x in op.inputs):
            return {}
        case Elementwise() | Broadcast() | ToDense() | Sample() | DropZeros():
            return _align(op, op.ndim)
        case Transpose():
            return {axis: {0: its} for axis, its in enumerate(op.axes)}
        case UnitAxes():
            kept = ([a for a, n in enumerate(x.shape) if n != 1] for x in (op, op.operand))
            return {axis: {0: its} for axis, its in zip(*kept, strict=True)}
        # Indices would lose the pattern of zero tiles that such a product counts on.
        case MatMul() if not op.rule.trusts_patterns:
            sides = {last - 1: {0: op.a.ndim - 2}, last: {1: op.b.ndim - 1}}
            return _align(op, op.ndim - 2) | sides
        case Pairwise():
            return {0: {0: 0}, 1: {1: 0}}
        case Reduce() | Locate():
            reduced = op.axes if isinstance(op, Reduce) else (op.axis,)
            return {axis: {0: axis} for axis in range(op.ndim) if axis not in reduced}
        case Solve() | FactorSweeps():
            return {last: {1: last}}
    return {}


def _align(op: Node, count: int) -> FreeAxes:
    """Match the first `count` axes of `op` with those of its inputs, as broadcasting does."""
    return {
        axis: {
            position: its
            for position, x in enumerate(op.inputs)
            if (its := axis + x.ndim - op.ndim) >= 0 and x.shape[its] == op.shape[axis]
        }
        for axis in range(count)
    }


def find_saving_share(op: Node, axis: int) -> float:
    """Return the largest share of `axis` that is worth computing alone, or 0 if `op` is cheap."""
    if not isinstance(op, _COSTLY) or (followers := find_free_axes(op).get(axis)) is None:
        return 0
    # A part of a symmetric product is not symmetric, so it costs twice its share.
    is_halved = isinstance(op, MatMul) and symmetry(op.a, op.b, op.rule) is not None
    grows = all(op.inputs[position].size < op.size for position in followers)
    return 1 if grows and not is_halved else 0.5


def replace_inputs(op: Node, inputs: Sequence[Node], shape: Shape) -> Node:
    """Return `op` over `inputs`, which give it `shape`. Unlike `rewire`, this goes by position."""
    if shape == op.shape and all(new is old for new, old in zip(inputs, op.inputs, strict=True)):
        return op
    remaining = iter(inputs)
    arguments = {name: _swap(value, remaining) for name, value in op.arguments().items()}
    return type(op)(**arguments | ({"shape": shape} if "shape" in arguments else {}))


def _swap(value: Any, remaining: Iterator[Node]) -> Any:
    if type(value) is tuple:
        return tuple(next(remaining) if isinstance(item, Node) else item for item in value)
    return next(remaining) if isinstance(value, Node) else value
