"""Replaying a stage's reads, to learn how often its tasks make each tile of a streamed stage."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

from outcore.base.regions import Coord, Grid, Region, boxes, extent, volume
from outcore.graph.core.needs import choose_band, is_banded, list_needs
from outcore.graph.core.node import Node, Read, SelfReading, Stage, list_streamed_inputs
from outcore.graph.core.reads import Bound, Pieces, list_streamed

# After this many reads, the replay of a task stops at the next tile that it would make.
_ENOUGH_READS = 32
_MOST_READS = 2048


def find_uses(target: Node, region: Region) -> Iterator[tuple[Node, Region]]:
    """Yield the regions of streamed stages that one evaluation of `region` uses, in its order."""
    for each, part in list_needs(target, region) if volume(region) else ():
        if each in each.streamed:
            yield each, part
        elif isinstance(each, SelfReading):
            yield from (use for need in each.list_parts(part) for use in find_uses(*need))


def replay_reads(stage: Stage, coords: Iterable[Coord]) -> dict[Node, float]:
    """Return, for each streamed stage, the elements that these tasks make for each one used."""
    made, used = Counter[Node](), Counter[Node]()
    grids: dict[Node, Grid] = {x: x.stage.layout.grid for x in list_streamed_inputs(stage)}
    for coord in coords:
        held: dict[Node, Region] = {}
        uses = (use for read in islice(_list_bands(stage, coord), _MOST_READS) for use in read)
        for count, (each, region) in enumerate(uses):
            grid = grids[each]
            tiles = list(boxes(grid.touching(region), (1,) * each.ndim))
            if count >= _ENOUGH_READS and tiles != [held.get(each)]:
                break
            used[each] += volume(region)
            for tile in tiles[tiles[0] == held.get(each) :]:
                made[each] += volume(grid.region(tuple(span.start for span in tile)))
            held[each] = tiles[-1]
    return {each: made[each] / used[each] if used[each] else 1 for each in grids}


def _list_bands(stage: Stage, coord: Coord) -> Iterator[Iterator[tuple[Node, Region]]]:
    """Yield the uses of each band that a task evaluates. It is taken to read all of a `Bound`."""
    declared = (
        Pieces(x.node, x.region, x.box or extent(x.region)) if isinstance(x, Bound) else x
        for x in stage.reads(coord)
        if not isinstance(x, Bound) or x.node.streamed
    )
    for read in list_streamed(declared):
        if isinstance(read, Read) and read.node.streamed:
            target, region, _ = read
            box = choose_band(target, region) if is_banded(target, region) else target.shape
            yield from (find_uses(target, band) for band in boxes(region, box))
