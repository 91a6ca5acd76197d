"""A pass as an op: the sizes of its bands and parts, and whether it saves time."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from outcore.base.regions import Grid, align, ceil_div, round_up, whole
from outcore.base.units import MiB
from outcore.graph.core import cost
from outcore.graph.core.fold import count_parts
from outcore.graph.core.lowering import SLAB_EDGE, Planner
from outcore.graph.core.materialize import fused_behind
from outcore.graph.core.needs import expand
from outcore.graph.core.node import Node, Read, node
from outcore.graph.core.traffic import count_bytes, sample_reads
from outcore.graph.linalg.matmul.dense import ProductTiles
from outcore.graph.linalg.matmul.rule import unwrap
from outcore.graph.one_pass.body import Body
from outcore.graph.one_pass.tiles import PassTiles

# A batch of the widest step stays in the last cache, and repays the calls of all steps.
_BATCH_BYTES = 6 * MiB
_CALL_SECONDS = 2e-5
# An input that is worth a pass is often too large for the page cache.
_UNCACHED_SLOWNESS = 2
# The sources are not lowered yet when a pass is chosen, and may then need more memory.
_SAFE_SHARE = 0.7


@node
class OnePass(Node):
    """The packed results of `body`, whose sources are now `sources`."""

    sources: tuple[Node, ...]
    body: Body
    name, shape, dtype = "pass", (), np.dtype("uint8")

    def lower(self, planner: Planner) -> Node:
        return planner.first_fitting(_propose_stages(planner, self.body, self.sources))


@node
class PassResult(Node):
    """The result at `position` of a pass."""

    packed: Node
    position: int
    shape: tuple[int, ...]
    dtype: np.dtype
    name: str

    def lower(self, planner: Planner) -> Node:
        assert isinstance(self.packed, PassTiles)
        return self.packed.extract(self.position)


def is_worth_a_pass(planner: Planner, body: Body, sources: Sequence[Node]) -> bool:
    """Whether the results fit one pass, and would take longer if each had its own."""
    stages = _propose_stages(planner, body, sources)
    stage = next((each for each in stages if each.peak <= _SAFE_SHARE * planner.memory), None)
    if stage is None or stage.bands.counts[0] < 2:
        return False
    sharing = min(stage.tile_count, planner.slots)
    return _estimate_together(stage) / sharing < _estimate_apart(stage.body) / planner.slots


def count_node_bytes(each: Node) -> int:
    """Return the most bytes that all of a node takes."""
    return each.block_bytes(whole(each.shape))


def _count_fixed_bytes(body: Body) -> int:
    """Count the bytes that each batch goes through whatever its height."""
    return sum(count_node_bytes(each) for each, axis in body.axes.items() if axis is None)


def _propose_stages(planner: Planner, body: Body, sources: Sequence[Node]) -> Iterator[PassTiles]:
    for bands, batch in _propose_bands(planner, body, sources[0]):
        lowered = body.lower(planner, sources, batch)
        in_one = PassTiles(lowered.sources, lowered, bands, Grid(bands.shape, ((0,),)), batch)
        seconds, states = _estimate_together(in_one), sum(x.state_bytes for x in lowered.totals)
        count = count_parts(planner, seconds, seconds / planner.slots, states)
        rows, total = in_one.tile_bytes - states, bands.counts[0]
        # The bands of a sparse input cannot get lower, so only its parts can.
        for share in (8, 16, 32) if sources[0].sparse else (8,):
            if rows > count * (room := min(32 * MiB, planner.memory // share)):
                count = round_up(ceil_div(rows, room), planner.slots)
            count = max(1, min(count, total))
            starts = tuple(bands.starts[0][total * part // count] for part in range(count))
            yield PassTiles(lowered.sources, lowered, bands, Grid(bands.shape, (starts,)), batch)


def _propose_bands(planner: Planner, body: Body, shared: Node) -> Iterator[tuple[Grid, int]]:
    """Yield ever lower bands of the shared input, each with a batch's height."""
    axis, length = body.axes[body.sources[0]] or 0, body.length
    if shared.sparse:
        assert shared.pattern is not None
        bands = shared.pattern.grid.select((axis,))
        yield bands, min(length - 1, bands.tile[0])
        return
    widest = max(count_node_bytes(x) for x, cut in body.axes.items() if cut is not None)
    # A batch must also repay going through the states and what is held whole.
    fixed = _count_fixed_bytes(body) * length // widest
    batch = max(_BATCH_BYTES * length // widest, 2 * fixed, min(8 * fixed, SLAB_EDGE))
    height = _BATCH_BYTES * length // count_node_bytes(shared)
    # Every slot should get a few bands.
    most, unit = planner.cap(length // (4 * planner.slots)), min(length, shared.grain[axis])
    for halvings in range(7):
        lower = align(max(1, min(most, batch) >> halvings), unit)
        step = unit if lower < unit else max(1, (min(most, height) >> halvings) // lower) * lower
        yield Grid.regular((length,), (step,)), lower
    # A source can have a far larger grain once it is lowered, and the pass must still fit.
    for halvings in range(1, unit.bit_length(), 2):
        step = align(unit >> halvings, unit)
        yield Grid.regular((length,), (step,)), align(max(1, min(step, most, batch >> 4)), step)


def _estimate_reading(reads: Iterable[Read], free: Collection[Node] = ()) -> float:
    flops, stored = expand(reads)
    size = count_bytes(read for read in stored if read.node not in free)
    return cost.seconds(flops, _UNCACHED_SLOWNESS * size)


def _estimate_together(stage: PassTiles) -> float:
    body, (reads, scale) = stage.body, sample_reads(stage, 4)
    flops = math.prod(body.estimate_work(range(body.length))[:2])
    calls = len(body.fused) + 8 * len(body.folds)
    each_batch = calls * _CALL_SECONDS + cost.seconds(read=_count_fixed_bytes(body) / 4)
    results = cost.seconds(flops, stage.size, stage.size, stage.tile_count + len(body.results))
    return scale * _estimate_reading(reads) + each_batch * body.length / stage.batch + results


def _estimate_apart(body: Body) -> float:
    products = [each for each in body.folds if isinstance(each, ProductTiles)]
    seconds, readers = cost.seconds(tasks=len(body.folds)), Counter[Node]()
    for fold in reversed(body.folds):
        # A matrix times its own transpose is read once.
        for operand in dict.fromkeys(unwrap(each)[0] for each in fold.inputs):
            seconds += _estimate_reading([Read(operand, whole(operand.shape))], free=products)
            readers.update(fused_behind(operand))
        work = fold.span_work(*body.find_work(fold, range(body.length)))
        making, size = cost.seconds(work.flops * work.slowness), count_node_bytes(fold)
        # A product is either made again for each further reader, or stored.
        storing = cost.seconds(0, readers[fold] * size, size)
        seconds += making + min(max(0, readers[fold] - 1) * making, storing)
    return seconds
