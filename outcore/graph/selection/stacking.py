"""Turning a stack of the same statistic of many selections into one pass over their source.

xarray's `groupby` and `resample` build such graphs, as does `np.stack([x[ids == i].mean(0) ...])`.
The graphs of all the groups are walked in step. A node that has been reduced over its group's rows
becomes one with a first axis for the groups, and one that still has them becomes an expression
that a `GroupPass` evaluates.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from outcore.base.regions import Shape, whole
from outcore.base.traversal import ancestors
from outcore.graph.array.elementwise import Elementwise
from outcore.graph.array.indexing import Slice
from outcore.graph.array.rearrange import Concatenate
from outcore.graph.array.views import Transpose, UnitAxes, transpose, unit_axes
from outcore.graph.core.canonical import make_key
from outcore.graph.core.leaves import Full, constant, value_of
from outcore.graph.core.lowering import Planner
from outcore.graph.core.materialize import materialize
from outcore.graph.core.node import Node, node
from outcore.graph.reductions.bundle import Bundle
from outcore.graph.reductions.op import Reduce
from outcore.graph.reductions.shared_pass import Unpack
from outcore.graph.selection.group_tiles import GroupPass, StandIns
from outcore.graph.selection.groups import Groups
from outcore.graph.selection.op import Take, take
from outcore.graph.selection.positions import Locate
from outcore.graph.selection.vectors import replace_at
from outcore.kernels.reductions.entries import Reducer
from outcore.storage.formats.in_memory.arrays import hash_arrays

Peers = tuple[Node, ...]  # These are the nodes at one place in the graphs of all the groups.

_FEWEST_GROUPS = 3
_MOST_ROWS = 2**20  # Every task holds the rows of the groups.
_MOST_REDUCTIONS = 8


class _UnlikeError(Exception):
    """The graphs of the groups differ, or have a node that cannot be stacked."""


class _Shared(NamedTuple):
    """A node that is the same for every group."""

    node: Node


class _Stacked(NamedTuple):
    """A node whose first axis is that of the groups."""

    node: Node


class _Rows(NamedTuple):
    """An expression of stand-ins, over the rows along `axis`, which counts from the end."""

    node: Node
    axis: int


_Value = _Shared | _Stacked | _Rows


@node
class _GroupReduce(Node):
    """One result of a `GroupPass`. Those that can share a pass are gathered afterwards."""

    expression: Node
    reductions: tuple[Reducer, ...]
    groups: Groups
    given: Shape
    axis: int
    axes: tuple[int, ...]
    dtype: np.dtype

    def __post_init__(self) -> None:
        self.name = self.reductions[0].name
        sizes = tuple(1 if a in self.axes else n for a, n in enumerate(self.given))
        self.shape = replace_at(sizes, self.axis, len(self.groups))


@node
class _Store(Node):
    """The stored values of `operand`, which are much quicker to read than packed results."""

    operand: Node
    reads_once = True

    def __post_init__(self) -> None:
        self.name, self.shape, self.dtype = (
            self.operand.name,
            self.operand.shape,
            self.operand.dtype,
        )

    def lower(self, planner: Planner) -> Node:
        return materialize(planner, self.operand)


def stack_groups(order: Sequence[Node]) -> dict[Node, Node]:
    """Map each such stack in a graph, and the nodes that are made for it, to its replacement."""
    stacker, replacements = _Stacker(), dict[Node, Node]()
    for each in order:
        if (
            isinstance(each, Concatenate)
            and len(each.inputs) == each.shape[each.axis] >= _FEWEST_GROUPS
        ):
            with suppress(_UnlikeError):
                replacements[each] = stacker.stack(each)
    return replacements | stacker.share_passes()


def _require(condition: object) -> None:
    if not condition:
        raise _UnlikeError


class _Stacker:
    def __init__(self) -> None:
        self._groups: dict[str, Groups] = {}  # Statistics of the same groups share a pass.
        self._stand_ins: dict[Any, Node] = {}
        self._data: dict[Node, Node] = {}  # These two have the node behind each stand-in.
        self._tables: dict[Node, Node] = {}
        self._reduced: list[_GroupReduce] = []
        # Each node's value takes this many passes, one after another. Only equals can share one.
        self._depths: dict[Node, int] = {}

    def stack(self, joined: Concatenate) -> Node:
        """Return the replacement of `joined`, or raise _UnlikeError."""
        tops = joined.operands
        self._selected: Groups | None = None
        self._found: list[_GroupReduce] = []
        values: dict[Peers, _Value] = {}
        for peers in ancestors([tops], _list_inputs):
            values[peers] = self._convert(peers, [values[each] for each in _list_inputs(peers)])
        _require(isinstance(values[tops], _Stacked) and self._found)
        result = _move_groups(values[tops].node, joined.axis - joined.ndim)
        self._reduced += self._found
        self._depths[joined] = max(self._depths[each] for each in self._found)
        return _Store(result)

    def _convert(self, peers: Peers, inputs: list[_Value]) -> _Value:
        first = peers[0]
        if _is_shared(peers):
            return _Shared(first)
        if isinstance(first, Take | Slice):
            return self._select(peers)
        if isinstance(first, Full):
            _require(len({repr(each.value) for each in peers}) == 1)  # type: ignore[attr-defined]
            sizes = zip(*(each.shape for each in peers), strict=True)
            shape = tuple(each[0] if len(set(each)) == 1 else 1 for each in sizes)
            return _Shared(Full(shape, first.dtype, first.value))
        if isinstance(first, Elementwise):
            return self._apply(peers, inputs)
        if isinstance(first, Reduce | Locate) and isinstance(inputs[0], _Rows):
            return self._reduce(tuple(map(_as_reduce, peers)), inputs[0])
        _require(isinstance(inputs[0], _Stacked) and not isinstance(first, Locate))
        _require(
            len({(x.shape, getattr(x, "axes", ()), getattr(x, "reduction", 0)) for x in peers}) == 1
        )
        x, axes = inputs[0].node, tuple(axis + 1 for axis in getattr(first, "axes", ()))
        if isinstance(first, Reduce):
            return _Stacked(replace(first, operand=x, axes=axes))
        if isinstance(first, Transpose):
            return _Stacked(transpose(x, (0, *axes)))
        return _Stacked(unit_axes(x, (len(peers), *first.shape)))

    def _select(self, peers: Peers) -> _Rows:
        x, parts = peers[0].inputs[0], list(map(_list_taken, peers))
        axes = [a for a in range(x.ndim) if any(not _is_equal(p[a], parts[0][a]) for p in parts)]
        _require(len(axes) == 1 and all(each.inputs[0] is x for each in peers))
        rest = replace_at(parts[0], axis := axes[0], range(x.shape[axis]))
        _require(all(isinstance(each, range) for each in rest))
        _require(sum(each.shape[axis] for each in peers) <= _MOST_ROWS)
        lists = [np.asarray(part[axis], np.int64) for part in parts]
        _require(all((np.diff(each) > 0).all() for each in lists))
        union, rows = np.unique(np.concatenate(lists), return_inverse=True)
        _require(len(union) == len(rows))
        vectors = rows.astype(np.int32), np.cumsum([0, *map(len, lists)])
        groups = self._groups.setdefault(key := hash_arrays(*vectors), Groups(key, *vectors))
        self._selected = self._selected or groups
        _require(groups is self._selected)
        if (name := (x, axis, rest, union.tobytes())) not in self._stand_ins:
            # No expression may see a row that is in no group, since that could raise an error.
            x = x if rest == whole(x.shape) else Slice(x, rest)
            self._data[self._add_stand_in(name, x)] = (
                x if len(union) == x.shape[axis] else take(x, union, axis)
            )
        return _Rows(self._stand_ins[name], axis - x.ndim)

    def _add_stand_in(self, name: Any, x: Node) -> Node:
        self._stand_ins[name] = Full((), x.dtype, len(self._stand_ins))
        self._depths[self._stand_ins[name]] = self._find_depth(x)
        return self._stand_ins[name]

    def _find_depth(self, x: Node) -> int:
        return max(self._depths.get(each, 0) for each in ancestors([x]))

    def _apply(self, peers: Any, inputs: list[_Value]) -> _Value:
        first, remaining = peers[0], iter(inputs)
        _require(len({(x.function, make_key(x.options, id), len(x.operands)) for x in peers}) == 1)
        operands = [
            next(remaining) if isinstance(each[0], Node) else _stack_numbers(first, each)
            for each in zip(*(x.operands for x in peers), strict=True)
        ]
        axes = {each.axis for each in operands if isinstance(each, _Rows)}
        _require(len(axes) <= 1)
        if axes:
            nodes = tuple(self._stand_in_for(each, *axes) for each in operands)
            return _Rows(replace(first, operands=nodes), *axes)
        _require(len({each.shape for each in peers}) == 1)
        nodes = tuple(_pad(each, first.ndim) for each in operands)
        result = replace(first, operands=nodes)
        _require(result.shape == (len(peers), *first.shape))
        return _Stacked(result)

    def _stand_in_for(self, value: Any, axis: int) -> Any:
        if not isinstance(value, _Shared | _Stacked):
            return value.node if isinstance(value, _Rows) else value
        x = value.node
        if isinstance(x, Full):
            x = Full((), x.dtype, x.value)
        elif isinstance(value, _Stacked):
            x = _move_groups(x, axis)
        else:
            _require(x.ndim < -axis or x.shape[axis] == 1)
        if (name := (value, axis)) not in self._stand_ins:
            self._tables[self._add_stand_in(name, x)] = x
        return self._stand_ins[name]

    def _reduce(self, peers: Any, rows: _Rows) -> _Stacked:
        assert self._selected is not None
        first, groups, axis = peers[0], self._selected, rows.axis + peers[0].ndim
        kinds = {
            (type(x.reduction), x.name, x.reduction.state_type(x.operand.dtype)) for x in peers
        }
        _require(len(kinds) == 1 and len({(x.axes, x.shape) for x in peers}) == 1)
        _require(axis in first.axes)
        sizes = (replace_at(x.operand.shape, axis, len(groups.rows)) for x in peers)
        _require(len(given := set(sizes)) == 1)
        _require([x.operand.shape[axis] for x in peers] == np.diff(groups.offsets).tolist())
        rules = tuple(each.reduction for each in peers)
        reduced = _GroupReduce(rows.node, rules, groups, given.pop(), axis, first.axes, first.dtype)
        self._found.append(reduced)
        self._depths[reduced] = self._find_depth(rows.node) + 1
        moved = transpose(reduced, (axis, *(a for a in range(first.ndim) if a != axis)))
        return _Stacked(unit_axes(moved, (len(peers), *first.shape)))

    def share_passes(self) -> dict[Node, Node]:
        """Map each reduction to its part of a pass."""
        sharing: dict[Any, list[_GroupReduce]] = defaultdict(list)
        for x in self._reduced:
            data = frozenset(each for each in ancestors([x.expression]) if each in self._data)
            sharing[data, x.groups, x.given, x.axis, x.axes, self._depths[x]].append(x)
        replacements: dict[Node, Node] = {}
        for alike in sharing.values():
            for start in range(0, len(alike), _MOST_REDUCTIONS):
                shared = self._make_pass(members := alike[start : start + _MOST_REDUCTIONS])
                for at, each in enumerate(members):
                    replacements[each] = Unpack(shared, at, len(members), each.dtype, each.name)
        return replacements

    def _make_pass(self, members: list[_GroupReduce]) -> GroupPass:
        first, expressions = members[0], tuple(each.expression for each in members)
        leaves, dtypes = list(ancestors(expressions)), tuple(each.dtype for each in members)
        data, tables = ([x for x in leaves if x in known] for known in (self._data, self._tables))
        rules = list(zip(*(each.reductions for each in members), strict=True))
        bundles = {each: Bundle(each, expressions, dtypes) for each in set(rules)}

        def pad(x: Node) -> Node:
            return unit_axes(x, (1,) * (first.ndim - x.ndim) + x.shape)

        return GroupPass(
            tuple(pad(self._data[each]) for each in data),
            tuple(pad(self._tables[each]) for each in tables),
            StandIns((*data, *tables)),
            tuple(bundles[each] for each in rules),
            first.groups,
            first.given,
            first.axis,
            first.axes,
        )


def _is_shared(peers: Peers) -> bool:
    return all(each is peers[0] for each in peers)


def _list_inputs(peers: Peers) -> list[Peers]:
    _require(all(each.size and not each.sparse for each in peers))
    if _is_shared(peers) or all(isinstance(each, Take | Slice) for each in peers):
        return []
    _require(isinstance(peers[0], Elementwise | Reduce | Locate | UnitAxes | Transpose | Full))
    _require(len({(type(x), x.dtype, x.ndim, len(x.inputs)) for x in peers}) == 1)
    return list(zip(*(each.inputs for each in peers), strict=True))


def _as_reduce(x: Any) -> Reduce:
    # A group's rows are taken in their order, so their positions hold.
    return Reduce(x.operand, x.position, (x.axis,), x.dtype) if isinstance(x, Locate) else x


def _list_taken(selection: Any) -> tuple[Any, ...]:
    if isinstance(selection, Slice):
        return selection.taken
    return replace_at(whole(selection.shape), selection.axis, value_of(selection.indices))


def _is_equal(a: Any, b: Any) -> bool:
    return isinstance(a, range) and isinstance(b, range) and a == b


def _stack_numbers(op: Elementwise, numbers: tuple[Any, ...]) -> Any:
    """Return the number if all are the same, or else all in the dtype that NumPy gives each."""
    _require(len(set(map(type, numbers))) == 1)
    if len(set(map(repr, numbers))) == 1:
        return numbers[0]
    kernel: Any = op.function.kernel
    _require(len(op.inputs) == 1 and len(op.operands) == 2 and isinstance(kernel, np.ufunc))
    dtypes = (each.dtype if isinstance(each, Node) else type(each) for each in op.operands)
    try:
        with np.errstate(over="raise"):
            loop = kernel.resolve_dtypes((*dtypes, None))
            return _Stacked(constant(numbers, loop[isinstance(op.operands[0], Node)]))
    except (TypeError, ArithmeticError):
        raise _UnlikeError from None


def _pad(value: Any, ndim: int) -> Any:
    """Return an operand for a node that has `ndim` axes after that of the groups."""
    if not isinstance(value, _Stacked):
        return value.node if isinstance(value, _Shared) else value
    count, *shape = value.node.shape
    return unit_axes(value.node, (count, *(1,) * (ndim - len(shape)), *shape))


def _move_groups(x: Node, axis: int) -> Node:
    """Put the first axis in the place of `axis`, which counts from the end and has size 1."""
    count, *shape = _pad(_Stacked(x), -axis).shape
    _require(shape.pop(place := axis + len(shape)) == 1)
    order = (*range(1, place + 1), 0, *range(place + 1, len(shape) + 1))
    return transpose(unit_axes(x, (count, *shape)), order)
