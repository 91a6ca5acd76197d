"""Finding the products and reductions in a graph that can share a pass over an input.

The input is cut into bands along one axis. In `X.T @ f(X @ w)`, a band of X gives a band of
`X @ w`, so both products need only that band. In `X.T @ (X - X.mean(0))`, the product has to wait
for a total over all bands, and so belongs to a later round.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from outcore.base.regions import whole
from outcore.base.traversal import ancestors
from outcore.base.units import MiB
from outcore.graph.array.elementwise import Elementwise
from outcore.graph.array.indexing import Slice
from outcore.graph.array.views import Broadcast, Transpose, UnitAxes
from outcore.graph.core import cost
from outcore.graph.core.leaves import Full
from outcore.graph.core.lowering import Planner
from outcore.graph.core.materialize import fused_behind
from outcore.graph.core.node import Fused, Leaf, Node
from outcore.graph.core.traffic import read_seconds
from outcore.graph.linalg.matmul.op import MatMul
from outcore.graph.one_pass.axes import Cuts, is_accumulating, list_cuts, trace_band
from outcore.graph.one_pass.body import Body
from outcore.graph.one_pass.op import OnePass, PassResult, count_node_bytes, is_worth_a_pass
from outcore.graph.selection.op import Take
from outcore.graph.selection.sampling.ops import SampledProduct
from outcore.graph.selection.sampling.views import SampledView
from outcore.storage.source import Source

# A product with a larger operand or total is bound by its arithmetic, and has better tilings.
_MOST_WHOLE_BYTES = 32 * MiB
_THIN_EDGE = 128  # A dense product with no more vectors than this is still bound by reading.
# What has more than this share of the input's bytes costs too much to store for a pass's sake.
_SMALL_SHARE = 1 / 4
_DEEPEST_INPUT = 32

Users = Mapping[Node, Sequence[Node]]


def list_shared_inputs(order: Sequence[Node]) -> list[Node]:
    """List the nodes that are slow enough to read for a pass to be shared, the slowest first."""
    if sum(map(is_accumulating, order)) < 2:
        return []
    # Bands go through these along any axis, so what lies behind them is the input.
    passed = Elementwise | Transpose | UnitAxes | Broadcast | SampledView
    seconds: dict[Node, float] = {}
    for each in order:
        likely = _preview(each)
        if (
            isinstance(likely, Leaf | Fused)
            and not isinstance(likely, passed)
            and _is_readable(likely)
        ):
            seconds[each] = read_seconds(likely, whole(each.shape)) if each.size else 0
    slow = (each for each in seconds if seconds[each] > cost.TASK_SECONDS)
    return sorted(slow, key=seconds.__getitem__, reverse=True)


def _preview(each: Node) -> Node:
    """Return a node that costs about as much to read as `each` will once it is lowered."""
    if isinstance(each, Take) and each.is_sorted and not each.sparse:
        return Slice(each.operand, whole(each.shape)) if each.size <= each.operand.size else each
    return each


def _is_readable(target: Node) -> bool:
    """Whether it is known, before lowering, what a band of `target` costs."""
    depths: dict[Node, int] = defaultdict(int)
    for each in fused_behind(target):
        if isinstance(each, Fused):
            depths[each] = each.levels + max((depths[x] for x in each.inputs), default=0)
        elif isinstance(each, Leaf):
            # A sparse matrix in memory gets its tiles when it is lowered.
            if not isinstance(each.data, Source) or (each.sparse and not each.data.location):
                return False
        elif each.sparse or _is_large(each, target):
            return False
    if depths[target] > _DEEPEST_INPUT:
        return False
    if target.sparse:
        return target.pattern is not None and target.pattern.grid.counts[1] == 1
    return target.pattern is None  # Otherwise each product should skip the zeros in its own way.


def _is_large(each: Node, beside: Node) -> bool:
    return count_node_bytes(each) > _SMALL_SHARE * count_node_bytes(beside)


def _rounds_by_tiles(op: Node) -> bool:
    return isinstance(op, MatMul) or (isinstance(op, SampledProduct) and op.has_many_entries)


def share_bands(planner: Planner, outputs: Sequence[Node], shared: Node) -> dict[Node, Node]:
    """Map each op that should be made in a pass over `shared` to its replacement."""
    users: dict[Node, list[Node]] = defaultdict(list)
    for each in ancestors(outputs):
        for operand in each.inputs:
            users[operand].append(each)
    for axis in [0] if shared.sparse else range(shared.ndim):
        replacements: dict[Node, Node] = {}
        for body in _find_bodies(planner, shared, axis, users, set(outputs)):
            # What lies behind a small source is not lowered yet, and hardly counts.
            likely = [
                _preview(x) if _is_large(x, shared) else Full(x.shape, x.dtype, 0)
                for x in body.sources
            ]
            if is_worth_a_pass(planner, body, likely):
                packed = OnePass(body.sources, body)
                for at, each in enumerate(body.results):
                    replacements[each] = PassResult(packed, at, each.shape, each.dtype, each.name)
        if replacements:
            return replacements
    return {}


def _find_bodies(
    planner: Planner, shared: Node, axis: int, users: Users, outputs: Collection[Node]
) -> list[Body]:
    if 2 * max(2, shared.grain[axis]) > shared.shape[axis]:
        return []
    left_out: set[Node] = set()
    while True:
        sweep = _Sweep(planner, shared, axis, users, left_out)
        bodies = list(sweep.list_bodies(outputs))
        cut = (x for body in bodies for x in body.results if body.axes[x] is not None)
        if not (large := {each for each in cut if _is_large(each, shared)}):
            return bodies
        left_out |= large


class _Sweep:
    """Follows the bands of `shared` through all that is made from it, except the ops `left_out`."""

    def __init__(
        self, planner: Planner, shared: Node, axis: int, users: Users, left_out: Collection[Node]
    ) -> None:
        self.shared, self.users = shared, users
        self.room = planner.memory // 8
        self.axes: dict[Node, int] = {shared: axis}
        self.cuts: dict[Node, Cuts] = {}
        # This is the first round in which a node can be had, by bands if it is among `axes`.
        self.rounds: dict[Node, int] = {shared: 0}
        self.members: dict[int, list[Node]] = defaultdict(list)
        for op in list(ancestors([shared], lambda each: users.get(each, ())))[-2::-1]:
            if op in left_out or not self._follow(op):
                self.rounds[op] = max(self.rounds.get(x, 0) + (x in self.axes) for x in op.inputs)

    def _follow(self, op: Node) -> bool:
        known = [(at, self.axes[x]) for at, x in enumerate(op.inputs) if x in self.axes]
        for axis, cuts in list_cuts(op) if known else ():
            if all(cuts[at] == own for at, own in known) and self._is_admitted(op, axis, cuts):
                first = max(self.rounds.get(each, 0) for each in op.inputs)
                self.cuts[op], self.rounds[op] = cuts, first + (axis is None)
                if axis is not None:
                    self.axes[op] = axis
                if is_accumulating(op):
                    self.members[first].append(op)
                return True
        return False

    def _is_admitted(self, op: Node, axis: int | None, cuts: Cuts) -> bool:
        held = (x for x, cut in zip((op, *op.inputs), (axis, *cuts), strict=True) if cut is None)
        has_other_sparse = any(x.sparse and x not in self.axes for x in op.inputs)
        is_thin = isinstance(op, MatMul) and not self.shared.sparse and min(op.shape) <= _THIN_EDGE
        most = self.room if is_thin else min(self.room, _MOST_WHOLE_BYTES)
        return not has_other_sparse and all(count_node_bytes(x) <= most for x in held)

    def list_bodies(self, outputs: Collection[Node]) -> Iterator[Body]:
        """Yield a body for each round in which several ops read the input."""
        for members in self.members.values():
            if len(members) > 1 and (body := self._build(dict.fromkeys(members), outputs)):
                yield body

    def _find_cuts(self, op: Node, axis: int | None, members: Collection[Node]) -> Cuts | None:
        """Return the cuts of the inputs of `op`, or None if the pass reads it as a source."""
        if op in self.rounds:
            is_step = op in members or (op in self.axes and not is_accumulating(op))
            return self.cuts.get(op) if is_step else None
        # A large product that is not made from the input, as in `X - W @ H`, is made by bands too.
        is_made = isinstance(op, MatMul) or not is_accumulating(op)
        if axis is None or not is_made or not _is_large(op, self.shared):
            return None
        cuts = trace_band(op, axis)
        return cuts if cuts and self._is_admitted(op, axis, cuts) else None

    def _build(self, members: Collection[Node], outputs: Collection[Node]) -> Body | None:
        axes, is_step, clashes = {x: self.axes.get(x) for x in members}, dict[Node, bool](), []

        def list_inputs(op: Node) -> Sequence[Node]:
            is_step[op] = (cuts := self._find_cuts(op, axes[op], members)) is not None
            for each, cut in zip(op.inputs, cuts or (), strict=False):
                if axes.setdefault(each, cut) != cut:
                    clashes.append(each)
            return op.inputs if cuts else ()

        order = list(ancestors(members, list_inputs))
        others = [each for each in order if not is_step[each] and each is not self.shared]
        large = (_preview(each) for each in others if _is_large(each, self.shared))
        if clashes or self.shared not in axes or not all(map(_is_readable, large)):
            return None
        steps, wanted = [each for each in order if is_step[each]], set[Node]()
        for each in reversed(steps):
            # A step that is not a member is made again wherever else it is wanted.
            elsewhere = (
                not is_step.get(x) or (x in wanted and x not in members) for x in self.users[each]
            )
            if each in outputs or any(elsewhere):
                wanted.add(each)
        # If it is made again, it must have the same bits, as `d == d.max(0)` requires.
        if any(_rounds_by_tiles(each) for each in wanted.difference(members)):
            return None
        results = tuple(each for each in members if each in wanted)
        return Body((self.shared, *others), tuple(steps), results, axes)
