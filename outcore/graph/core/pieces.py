"""Reading a large region piece by piece: streaming the pieces, and telling the plan their cost."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator

from outcore.base.regions import Region, Shape, count_pieces, extent, volume
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Node, Read
from outcore.graph.core.reader import Reader
from outcore.graph.core.traffic import count_fetched, count_refetches
from outcore.storage.source import Block

# A stream lists its reads, and one task may make millions of them.
_LONGEST_STREAM = 256
_SHORT_SLAB_ELEMENTS = 2**14


def stream_lazily(reader: Reader, reads: Iterable[Read]) -> Iterator[Block]:
    """Yield the blocks of any number of `reads`.

    Take them with `next`. A loop variable or a `zip` would hold a block while the next is read.
    """
    remaining = iter(reads)
    while batch := list(itertools.islice(remaining, _LONGEST_STREAM)):
        yield from reader.stream(batch)


def takes_slow_pieces(planner: Planner) -> bool:
    """Whether an op should end its candidates with pieces so small that they are slow.

    Otherwise it is quicker to run fewer tasks at once, which leaves each of them more memory.
    """
    return planner.slots == 1


def shorten_slab(tile: Shape) -> Shape | None:
    """Return a short slab for a narrow tile that is read a few rows at a time, or else None."""
    # A slab must divide its tile. Below this height, the nearest divisor could be tiny.
    width, least = math.prod(tile[1:]), math.isqrt(tile[0]) + 1
    fits = width * least <= _SHORT_SLAB_ELEMENTS
    return (_SHORT_SLAB_ELEMENTS // width, *tile[1:]) if fits else None


class PieceCosts:
    """Declares the reads that a stage makes in pieces, each of which fetches whole chunks."""

    def __init__(self) -> None:
        self._refetches: dict[tuple[Node, Shape, Shape], float] = {}

    def declare(self, target: Node, region: Region, box: Shape, used: Region | None = None) -> Read:
        """Return the read of `region` one `box` at a time. Only `used` is likely to be fetched."""
        if used is None or used == region:
            return Read(target, region, self._count_refetches(target, region, box))
        total = count_fetched(target, region)
        share = count_fetched(target, used) / total if total else volume(used) / volume(region)
        return Read(target, region, share * self._count_refetches(target, used, box))

    def _count_refetches(self, target: Node, region: Region, box: Shape) -> float:
        if target.sparse or math.prod(map(count_pieces, region, box)) < 2:
            return 1
        if (key := (target, extent(region), box)) not in self._refetches:
            self._refetches[key] = count_refetches(target, region, box)
        return self._refetches[key]
