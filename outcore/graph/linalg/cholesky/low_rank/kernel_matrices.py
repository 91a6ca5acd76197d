"""Seeing through a matrix that is made from points: sorting them, and finding its nugget."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from outcore.base.errors import InvalidArgumentError
from outcore.base.regions import whole
from outcore.base.traversal import ancestors
from outcore.graph.array.elementwise import Elementwise, cast
from outcore.graph.array.views import Broadcast, Transpose, UnitAxes, dense
from outcore.graph.core.leaves import Full, constant
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Leaf, Node, node
from outcore.graph.custom.ops import Pairwise
from outcore.graph.linalg.matrices import DiagonalMatrix
from outcore.kernels.dense.kd_order import order_by_kd_tree
from outcore.storage.formats.in_memory.arrays import Argument

# Points are sorted in the calling process, so more numbers than this keep their order.
_MOST_SORTED = 2**24


def uses_arguments(nodes: Sequence[Node]) -> bool:
    """Whether any of `nodes` depends on an argument of a compiled function."""
    return any(isinstance(x, Leaf) and isinstance(x.data, Argument) for x in ancestors(nodes))


def _refuse_arguments(target: Node) -> None:
    if uses_arguments([target]):
        raise InvalidArgumentError(
            "compile: cho_factor sorts the points, and any vector beside them, while it plans, so "
            "they cannot depend on an argument. Pass scales to pairwise in params=, or put near "
            'points in near rows and pass ordering="natural"'
        )


def load_small(planner: Planner, target: Node) -> np.ndarray:
    """Return the value of a lowered node, without a run if it needs none."""
    found = planner.peek(target, [whole(target.shape)])
    return planner.probe(target) if found is None else found[0]


@node
class PointOrder(Node):
    """The order in which a k-d tree has the rows of `points`."""

    points: Node
    name = "sort_points"

    def __post_init__(self) -> None:
        self.shape, self.dtype = self.points.shape[:1], np.dtype(np.int64)

    def lower(self, planner: Planner) -> Node:
        def sort() -> dict[str, np.ndarray]:
            points = load_small(planner, self.points)
            return {"order": order_by_kd_tree(points.reshape(len(points), -1))}

        _refuse_arguments(self.points)
        return constant(planner.analysis("order", sort)["order"], self.dtype).lower(planner)


@node
class Reordered(Node):
    """A small `operand` with its slices along `axis` in the given `order`."""

    operand: Node
    order: Node
    axis: int
    name = "reorder"

    def __post_init__(self) -> None:
        self.shape, self.dtype = self.operand.shape, self.operand.dtype

    def lower(self, planner: Planner) -> Node:
        _refuse_arguments(self.operand)
        values, order = load_small(planner, self.operand), load_small(planner, self.order)
        return constant(values.take(order, self.axis)).lower(planner)


def _is_square_diagonal(each: object) -> bool:
    """A single row or column is not one, since it is broadcast over the whole matrix."""
    return isinstance(each, DiagonalMatrix) and not each.k and each.shape[-1] == each.shape[-2] > 1


def _list_operands(each: Node) -> tuple[Node, ...]:
    """List the inputs of a node that can be reordered by reordering those inputs."""
    is_plain = isinstance(each, Elementwise | Broadcast | Transpose | UnitAxes)
    return each.inputs if each.size > 1 and (is_plain or _is_square_diagonal(each)) else ()


def find_points(matrix: Node) -> Node | None:
    """Return the points of a matrix that `reorder` can take, or None if it is any other."""
    size, found = matrix.shape[0], []
    for each in ancestors([matrix], _list_operands):
        if isinstance(each, Pairwise) and each.shape == matrix.shape:
            if max(each.x.size, each.y.size) > _MOST_SORTED:
                return None
            found.append(each.x)
        elif _list_operands(each) or isinstance(each, Full):
            continue
        elif each.size > size or each.sparse:
            return None
    return found[0] if found else None


def reorder(matrix: Node, order: Node) -> Node:
    """Return `matrix[order][:, order]`, by reordering the points and vectors behind it."""
    made: dict[Node, Node] = {}
    for each in ancestors([matrix], _list_operands):
        if each.size == 1 or isinstance(each, Full):
            made[each] = each
        elif _list_operands(each):
            made[each] = each.rewire(made.__getitem__)
        elif isinstance(each, Pairwise) and each.shape == matrix.shape:
            x, y = (Reordered(points, order, 0) for points in (each.x, each.y))
            made[each] = replace(each, x=x, y=y)
        else:
            made[each] = Reordered(each, order, each.shape.index(order.size))
    return made[matrix]


def _is_diagonal(each: object) -> bool:
    if isinstance(each, Elementwise) and each.name in ("multiply", "cast"):
        others = [operand for operand in each.inputs if operand.size > 1]
        return len(others) == 1 and _is_diagonal(others[0])
    return _is_square_diagonal(each)


def remove_nuggets(matrix: Node) -> Node:
    """Return `matrix` without the diagonal matrices that were added to it."""
    made: dict[Node, Node] = {}
    for each in ancestors([matrix], lambda x: x.inputs if isinstance(x, Elementwise) else ()):
        # Any other op, such as a trace, could carry the change off the diagonal.
        made[each] = each.rewire(made.__getitem__) if isinstance(each, Elementwise) else each
        if isinstance(each, Elementwise) and each.name == "add" and each.shape == matrix.shape:
            rest = [x for x in made[each].operands if not _is_diagonal(x)]  # type: ignore[attr-defined]
            if len(rest) == 1 and getattr(rest[0], "shape", None) == each.shape:
                made[each] = cast(dense(rest[0]), each.dtype)
    return made[matrix]
