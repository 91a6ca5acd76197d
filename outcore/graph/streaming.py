"""Choosing which ops are streamed into the tasks that read them, and which are stored.

An op that only feeds reductions, selections and smaller results is first lowered in a streamed
form. Each stage that reads it is then charged for the tiles that it would make. If a reader does
not fit the budget, or the readers together cost more than storing would, the op moves on to its
next form, and whatever depends on it is lowered again. Its last form is the stored one.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import islice

from outcore.base.regions import Region, Shape, ceil_div, volume, whole
from outcore.base.traversal import ancestors
from outcore.graph.array.elementwise import Elementwise
from outcore.graph.core import cost
from outcore.graph.core.lowering import Planner, TaskTooLargeError
from outcore.graph.core.materialize import fused_behind, materialize
from outcore.graph.core.needs import expand, list_needs
from outcore.graph.core.node import Fused, Leaf, Node, Read, Stage, list_streamed_inputs
from outcore.graph.core.streamed import InBatches, Streamed, in_batches
from outcore.graph.core.traffic import (
    count_bytes,
    read_seconds,
    sample_reads,
    sample_tiles,
    sum_over_boxes,
)

# A result that is no larger than one tile of this edge is simply kept, unless memory is short.
_SMALL_EDGE = 1024
# A read of this many elements in a row is as quick as any.
_LONGEST_LINE = 12 * 1024
# Each streamed stage inside another holds a tile of its own in the same task.
_DEEPEST_NESTING = 3
# Streaming may take this many times as long as storing: more, the more disk it saves.
_LEAST_TOLERANCE, _MOST_TOLERANCE = 1.25, 8
# Making tiles again is free of charge up to this share of their reader's own arithmetic.
_NEGLIGIBLE_SHARE = 0.1

# This lowers an op. It is given the op, and a way to lower the op over its lowered inputs.
Lowering = Callable[[Node, Callable[[], Node]], Node]


class _TooCostlyError(Exception):
    """The form of a streamed op does not suit one of its readers."""

    def __init__(self, streamed: Node) -> None:
        self.streamed = streamed


def lower_streaming(planner: Planner, outputs: Sequence[Node], lower: Lowering) -> list[Node]:
    """Lower each op behind `outputs` through `lower`, streaming those for which that pays."""
    order = list(ancestors(outputs))
    chooser, position = _Chooser(planner, lower, _find_candidates(planner, order, outputs)), 0
    while True:
        try:
            for op in order[position:]:
                chooser.visit(op)
            ends = {each: chooser.finish(each) for each in dict.fromkeys(outputs)}
            return [ends[each] for each in outputs]
        except _TooCostlyError as error:
            position = order.index(chooser.demote(error.streamed))


def _find_candidates(
    planner: Planner, order: Sequence[Node], outputs: Sequence[Node]
) -> dict[Node, Shape]:
    """Map the ops that may be streamed to the grain of the tensors that they are combined with."""
    # This is the size of the largest tensor that would be stored with each node's values in it.
    kept: dict[Node, float] = defaultdict(float, {each: _measure(each) for each in outputs})
    grains: dict[Node, Shape] = {}
    candidates = {}
    for each in reversed(order):
        is_large = each.size > planner.cap(_SMALL_EDGE) ** 2 or 4 * _measure(each) > planner.memory
        is_large &= not each.sparse
        if is_large and type(each).stream is not Node.stream and kept[each] < _measure(each):
            candidates[each] = grains.get(each, each.grain)
        passes_on = each in candidates or (isinstance(each, Fused) and not each.sparse)
        size = kept[each] if passes_on else math.inf
        if each.reads_once:
            size = 0 if each.sparse else min(size, _measure(each))
        for operand in each.inputs:
            kept[operand] = max(kept[operand], size)
            if isinstance(each, Elementwise) and operand.shape == each.shape and is_large:
                grains[operand] = grains.get(each) or _find_grain_of_data(each)
    return candidates


def _find_grain_of_data(target: Node) -> Shape:
    """Return the largest grain among the inputs that an element-wise expression lines up."""

    def list_alike(each: Node) -> list[Node]:
        return [x for x in each.inputs if isinstance(each, Elementwise) and x.shape == each.shape]

    data = (each for each in ancestors([target], list_alike) if not isinstance(each, Elementwise))
    return max(map(_find_quick_box, data), key=math.prod, default=(1,) * target.ndim)


def _find_quick_box(data: Node) -> Shape:
    """Return the chunk of an input, or else a long part of one line, which is a single read."""
    if not isinstance(data, Leaf) or sum(edge > 1 for edge in data.grain) > 1:
        return data.grain
    axis = 0 if data.is_column_major else data.ndim - 1
    length = ceil_div(size := data.shape[axis], ceil_div(size, _LONGEST_LINE))
    return tuple(length if at == axis else 1 for at in range(data.ndim))


def _measure(target: Node) -> int:
    return target.size * target.dtype.itemsize


class _Chooser:
    """The lowered form of each op so far, and what reading the streamed ones costs."""

    def __init__(self, planner: Planner, lower: Lowering, candidates: dict[Node, Shape]) -> None:
        self._planner, self._lower, self._candidates = planner, lower, candidates
        self._lowered: dict[Node, Node] = {}
        self._inputs: dict[Node, list[Node]] = {}  # Each op was last lowered over these.
        self._ranks: dict[Node, int] = defaultdict(int)  # An op has given up this many forms.
        self._ops: dict[Node, Node] = {}  # This has the op behind each streamed stage.
        self._seconds: dict[Node, dict[Node, float]] = defaultdict(dict)  # They are by reader.
        self._in_batches = cache(in_batches)

    def demote(self, streamed: Node) -> Node:
        """Give up a form, and return its op."""
        self._ranks[op := self._ops[streamed]] += 1
        del self._inputs[op]
        return op

    def visit(self, op: Node) -> None:
        """Lower `op`, unless it was lowered over the same inputs before."""
        inputs = [self._lowered[each] for each in op.inputs]
        if self._inputs.get(op) != inputs:
            if op in self._inputs:  # Over other inputs, a form that was given up may do.
                self._ranks[op] = 0
            lower = partial(self._lower, op, partial(self._lower_op, op))
            self._lowered[op], self._inputs[op] = self._charge(op, inputs, lower), inputs

    def finish(self, output: Node) -> Node:
        """Return the lowered form of an output, which is stored if it streams anything."""
        if not (root := self._lowered[output]).streamed:
            return root
        return self._charge(root, [root], lambda: materialize(self._planner, in_batches(root)))

    def _lower_op(self, op: Node) -> Node:
        if isinstance(op, Fused) and not op.sparse and not op.reads_once:
            return op.rewire(self._lowered.__getitem__).lower(self._planner)
        rewired = op.rewire(lambda each: self._in_batches(self._lowered[each]))
        if op in self._candidates and _count_nesting(rewired) < _DEEPEST_NESTING:
            forms = rewired.stream(self._planner, self._candidates[op])
            for form in islice(forms, self._ranks[op], None):
                self._ops.update(dict.fromkeys(form.streamed, op))
                return form
        if not op.reads_once:
            for each in list_streamed_inputs(rewired):
                raise _TooCostlyError(each)
        return rewired.lower(self._planner)

    def _charge(self, op: Node, inputs: Sequence[Node], lower: Callable[[], Node]) -> Node:
        """Return `lower()`, unless the stages that it makes cannot afford what they stream."""
        streamed = list(dict.fromkeys(each for operand in inputs for each in operand.streamed))
        if not streamed:
            return lower()
        try:
            result = lower()
        except TaskTooLargeError:
            raise _TooCostlyError(max(streamed, key=lambda each: each.stage.peak)) from None
        made = list(ancestors([result], lambda each: () if each in inputs else each.inputs))
        new = (x.stage if isinstance(x, Streamed) else x for x in made if x not in inputs)
        stages = [each for each in new if isinstance(each, Stage)]
        for each in streamed:
            readers = [x for x in stages if each in list_streamed_inputs(x)]
            if readers:
                self._seconds[each][op] = sum(self._estimate_making(x, each) for x in readers)
                if sum(self._seconds[each].values()) > self._allow(each):
                    raise _TooCostlyError(each)
        return result

    def _estimate_making(self, reader: Stage, streamed: Streamed) -> float:
        """Return the time that all slots spend while `reader` makes tiles of `streamed`."""
        reads, scale = sample_reads(reader)
        made = scale * sum(times * _count_used(streamed, x, part) for x, part, times in reads)
        idleness = max(1, self._planner.slots * reader.tiles_per_task / max(1, reader.tile_count))
        seconds = read_seconds(streamed, whole(streamed.shape)) * made / streamed.size
        # Batches may also cut across the chunks of the reader's other inputs.
        behind = {x for each in list_streamed_inputs(reader) for x in fused_behind(each)}
        others = [read for read in expand(reads)[1] if read.node not in behind]
        once = count_bytes(Read(x, whole(x.shape)) for x in dict.fromkeys(r.node for r in others))
        seconds += cost.seconds(read=max(0, scale * count_bytes(others) - 2 * once))
        coords, scale = sample_tiles(reader)
        own = cost.seconds(scale * sum(reader.work(coord).flops for coord in coords))
        seconds = max(0, seconds - _NEGLIGIBLE_SHARE * own)
        # A task that is short anyway keeps no slot waiting for long.
        return seconds * (idleness if seconds > 10 * cost.TASK_SECONDS else 1)

    def _allow(self, streamed: Streamed) -> float:
        """Return the time up to which streaming is better than storing."""
        stage, size = streamed.stage, _measure(streamed)
        share = min(1, stage.tile_count * stage.tile_bytes / size)
        once = sum(read_seconds(each, whole(each.shape)) for each in stage.inputs)
        reading = size * len(self._seconds[streamed])
        arithmetic = streamed.weighted_flops * streamed.size
        stored = once + cost.seconds(share * arithmetic, reading, share * size, tasks=1)
        data = [each for each in fused_behind(streamed) if not isinstance(each, Fused)]
        needed = max(self._planner.memory, count_bytes(Read(x, whole(x.shape)) for x in data))
        return stored * min(_MOST_TOLERANCE, max(_LEAST_TOLERANCE, math.sqrt(size / needed)))


def _count_used(streamed: Streamed, target: Node, region: Region) -> float:
    """Count the elements of `streamed` behind a region of `target`."""
    if streamed not in target.streamed or not volume(region):
        return 0
    total = 0.0
    for each, part in list_needs(target, region):
        if isinstance(each, InBatches):  # A triangle uses some batches, and skips others.
            total += sum_over_boxes(
                partial(_count_used, streamed, each.operand), part, each.batch, 8
            )
        elif each is streamed:
            total += volume(part)
    return total


def _count_nesting(target: Node) -> int:
    """Count the streamed stages that lie inside each other behind the inputs of `target`."""
    return max((1 + _count_nesting(each) for each in list_streamed_inputs(target)), default=0)
