"""Moving slices and indices toward the sources, so that only what is selected is computed.

Each node hands the parts that are wanted of it on to its inputs, as far as that spares a costly op
some work. The rest of a selection is applied to the node's result.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from outcore.base.traversal import ancestors
from outcore.graph.array.indexing import Slice
from outcore.graph.array.views import Transpose
from outcore.graph.core.leaves import value_of
from outcore.graph.core.node import Node
from outcore.graph.selection.free_axes import find_free_axes, find_saving_share, replace_inputs
from outcore.graph.selection.op import Take, take
from outcore.graph.selection.vectors import is_sorted

# Sorting or composing more indices than this would take memory that no plan counts.
_MOST_INDICES = 2**20


@dataclass(frozen=True, eq=False)
class Indices:
    """Positions along an axis. They compare by identity."""

    values: np.ndarray

    def __len__(self) -> int:
        return len(self.values)


Positions = range | Indices | None  # None stands for all of them.
Part = tuple[Positions, ...]  # This has the positions along each axis.
Cover = tuple[Positions, dict[Positions, Positions]]


def push_selections(outputs: Sequence[Node]) -> Sequence[Node]:
    """Return nodes with the values of `outputs`, whose costly ops make only what is selected."""
    order = list(ancestors(outputs))
    if not any(isinstance(each, Slice | Take) for each in order):
        return outputs
    pushdown = _Pushdown(order)
    for each in outputs:
        pushdown.wanted[each][_all_of(each)] = None
    for each in reversed(order):
        pushdown.hand_on(each)
    for each in order:
        pushdown.make(each)
    return [pushdown.made[each, _all_of(each)] for each in outputs]


class _Pushdown:
    def __init__(self, order: Sequence[Node]) -> None:
        # For each axis, selecting up to this share of it spares some op behind the node work.
        self.limits: dict[Node, list[float]] = {}
        for each in order:
            self.limits[each] = [self._find_limit(each, axis) for axis in range(each.ndim)]
        self.wanted: dict[Node, dict[Part, None]] = defaultdict(dict)
        # A wanted part is the part that is computed, and what is then selected from that.
        self.splits: dict[Node, dict[Part, tuple[Part, Part]]] = {}
        self.needs: dict[tuple[Node, Part], list[Part]] = {}
        self.made: dict[tuple[Node, Part], Node] = {}

    def _find_limit(self, op: Node, axis: int) -> float:
        if _find_own_part(op):
            return self.limits[op.inputs[0]][axis]
        if (followers := find_free_axes(op).get(axis)) is None:
            return 0
        behind = (self.limits[op.inputs[position]][its] for position, its in followers.items())
        return find_saving_share(op, axis) or max(behind, default=0)

    def _is_moving(self, op: Node) -> bool:
        return any(self.limits[op]) and _find_own_part(op) is not None

    def hand_on(self, op: Node) -> None:
        """Decide which parts of `op` are computed, and note what those need of its inputs."""
        self.splits[op] = splits = self._split(op, list(self.wanted.pop(op, ())))
        for part in dict.fromkeys(computed for computed, _ in splits.values()):
            self.needs[op, part] = needs = self._list_needs(op, part)
            for operand, needed in zip(op.inputs, needs, strict=False):
                self.wanted[operand][needed] = None

    def _split(self, op: Node, parts: list[Part]) -> dict[Part, tuple[Part, Part]]:
        whole = _all_of(op)
        if isinstance(op, Transpose):  # This lets both sides of `x @ x.T` share a selection of x.
            return {part: (part, whole) for part in parts}
        # One part covers all that is wanted, so that every reader sees the same bits.
        covers = [self._cover(op, axis, {part[axis] for part in parts}) for axis in range(op.ndim)]
        computed = tuple(positions for positions, _ in covers)
        return {
            part: (computed, tuple(rest[at] for at, (_, rest) in zip(part, covers, strict=True)))
            for part in parts
        }

    def _cover(self, op: Node, axis: int, asked: set[Positions]) -> Cover:
        """Choose what to compute along `axis`, and how to select each of `asked` from that."""
        given, most = [at for at in asked if at], self.limits[op][axis] * op.shape[axis]
        if not given or None in asked or max(map(len, given)) > most:
            return None, {at: at for at in asked}
        # If the operand is no smaller than the result, it is the result that should be shuffled.
        is_shuffled = isinstance(given[0], Indices) and not is_sorted(given[0].values)
        if len(given) == 1 and not (is_shuffled and 0 < find_saving_share(op, axis) < 1):
            return given[0], {given[0]: None}
        if sum(map(len, given)) <= _MOST_INDICES:
            union = np.unique(np.concatenate(list(map(_list_positions, given))))
            if len(union) <= most:
                places = (Indices(union.searchsorted(_list_positions(at))) for at in given)
                return Indices(union), dict(zip(given, places, strict=True))
        return None, {at: at for at in asked}

    def _list_needs(self, op: Node, part: Part) -> list[Part]:
        if self._is_moving(op):
            return [tuple(map(_compose, _find_own_part(op) or (), part))]
        needs = [list(_all_of(each)) for each in op.inputs]
        for axis, followers in find_free_axes(op).items() if any(part) else ():
            for position, its in followers.items():
                needs[position][its] = part[axis]
        return list(map(tuple, needs))

    def make(self, op: Node) -> None:
        """Build the wanted parts of `op`, once those of its inputs are built."""
        computed: dict[Part, Node] = {}
        for wanted, (part, rest) in self.splits[op].items():
            if part not in computed:
                needs = zip(op.inputs, self.needs[op, part], strict=False)
                inputs = [self.made[need] for need in needs]
                is_moving, shape = self._is_moving(op), _measure(op, part)
                computed[part] = inputs[0] if is_moving else replace_inputs(op, inputs, shape)
            self.made[op, wanted] = _select(computed[part], rest)


def _all_of(x: Node) -> Part:
    return (None,) * x.ndim


def _measure(x: Node, part: Part) -> tuple[int, ...]:
    return tuple(n if at is None else len(at) for at, n in zip(part, x.shape, strict=True))


def _find_own_part(op: Node) -> Part | None:
    """Return what `op` selects of its operand, if it is a selection that can move."""
    if isinstance(op, Slice) and op.size:
        pairs = zip(op.taken, op.operand.shape, strict=True)
        return tuple(None if span == range(size) else span for span, size in pairs)
    if isinstance(op, Take) and op.indices.size <= _MOST_INDICES:
        indices = value_of(op.indices)
        assert indices is not None, "the indices are in memory"
        return tuple(Indices(indices) if axis == op.axis else None for axis in range(op.ndim))
    return None


def _compose(first: Positions, then: Positions) -> Positions:
    """Return the positions that selecting `first`, and `then` from those, comes to."""
    if first is None or then is None:
        return then or first
    if isinstance(first, range) and isinstance(then, range):
        step = first.step * then.step if len(then) > 1 else 1
        return range(first[then[0]], first[then[0]] + len(then) * step, step)
    at = _list_positions(then)
    if isinstance(first, range):
        return Indices(first.start + first.step * at.astype(np.int64))
    return Indices(first.values[at])


def _list_positions(at: range | Indices) -> np.ndarray:
    return np.arange(at.start, at.stop, at.step) if isinstance(at, range) else at.values


def _select(x: Node, part: Part) -> Node:
    if any(isinstance(at, range) for at in part):
        pairs = zip(part, x.shape, strict=True)
        x = Slice(x, tuple(at if isinstance(at, range) else range(n) for at, n in pairs))
    lists = [(axis, at.values) for axis, at in enumerate(part) if isinstance(at, Indices)]
    for axis, indices in sorted(lists, key=lambda each: len(each[1]) / x.shape[each[0]]):
        x = take(x, indices, axis)
    return x
