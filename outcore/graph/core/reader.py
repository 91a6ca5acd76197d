"""Evaluating regions of fused expressions, inside a task."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from outcore.base import buffers
from outcore.base.regions import Region, boxes, extent, index, volume
from outcore.graph.core.footprint import footprint
from outcore.graph.core.needs import BAND_ELEMENTS, Need, choose_band, is_banded, list_needs
from outcore.graph.core.node import Fused, Leaf, Node, Read, Stage
from outcore.graph.core.stream import ReadAhead
from outcore.storage.source import Block, Source

Fetched = dict[Need, Block] | None  # These are the stored blocks that were read ahead.

# A remote block is also held as a reply, and as the pieces in which that arrived.
_REMOTE_COPIES = 3


def _is_never_made(target: Node, region: Region) -> bool:
    """Whether a dense stage has no tile here. One that makes no tile at all is never set up."""
    if not isinstance(target, Stage) or target.sparse or target.pattern is None:
        return False
    return target.pattern.misses(region)


def _cut_into_bands(target: Node, region: Region) -> list[Read]:
    """The pieces in which a region of a dense node is evaluated into a buffer."""
    if not volume(region):
        return []
    if not isinstance(target, Fused) or volume(region) <= BAND_ELEMENTS:
        return [Read(target, region)]
    return [Read(target, part) for part in boxes(region, choose_band(target, region))]


def _is_assembled(target: Node, region: Region) -> bool:
    """Whether reading `region` fills a new buffer piece by piece."""
    return not target.sparse and (not volume(region) or is_banded(target, region))


class Reader:
    """A task's way to its operands. `checkpoint` is called before each read and may raise.

    Only stored blocks are read ahead. Fused nodes, users' functions among them, are always
    evaluated on the task's own thread.
    """

    def __init__(
        self,
        stored: Callable[[Stage], Source],
        checkpoint: Callable[[], None] = lambda: None,
        ahead: ReadAhead | None = None,
    ) -> None:
        self._stored, self._checkpoint, self._ahead = stored, checkpoint, ahead or ReadAhead()
        self.bytes_read = 0

    def read(self, target: Node, region: Region) -> Block:
        """A block that the caller must not modify."""
        if _is_assembled(target, region):
            return self.read_into(target, region, buffers.empty(extent(region), target.dtype))
        return self._evaluate(target, region, None, None)

    def read_into(self, target: Node, region: Region, out: np.ndarray) -> np.ndarray:
        """Fill `out` with a region of a dense node."""
        bands = _cut_into_bands(target, region)
        return self._assemble(region, bands, self._follow(bands), out)

    def stream(self, reads: Iterable[Read]) -> Iterator[Block]:
        """Yield what `read` would for each of `reads`, while the next ones are being fetched."""
        cut = [
            (read, _cut_into_bands(*read[:2]) if _is_assembled(*read[:2]) else None)
            for read in reads
        ]
        fetched = self._follow(
            p for read, bands in cut for p in ([read] if bands is None else bands)
        )
        # No block is bound to a name here, or it would be held while the next one is read.
        for (target, region, _), bands in cut:
            if bands is None:
                yield self._evaluate(target, region, None, next(fetched))
            else:
                yield self._assemble(
                    region, bands, fetched, buffers.empty(extent(region), target.dtype)
                )

    def record(
        self, records: Node, position: int, field: str, span: range | None = None
    ) -> np.ndarray:
        """One field of a record, or the part `span` of it. The caller must not modify it."""
        self._checkpoint()
        place: Any = self._source(records)
        vector = self._ahead.wait_for(place.read_field, int(position), field, span)
        self.bytes_read += vector.nbytes if place.location is not None else 0
        return vector

    def _assemble(
        self, region: Region, bands: list[Read], fetched: Iterator[Fetched], out: np.ndarray
    ) -> np.ndarray:
        for target, part, _ in bands:
            view = out[index(part, region)]
            into = view if out.dtype == target.dtype else None
            if (block := self._evaluate(target, part, into, next(fetched))) is not view:
                view[...] = block
            del block
        return out

    def _evaluate(
        self, target: Node, region: Region, out: np.ndarray | None, fetched: Fetched
    ) -> Block:
        self._checkpoint()
        blocks = fetched or {}
        for request, needs in list_needs(target, region).items():
            each, part = request
            into = out if each is target else None
            if isinstance(each, Fused):
                blocks[request] = each.apply(part, [blocks[need] for need in needs], into)
            elif request not in blocks:
                blocks[request] = self._ahead.wait_for(self._read_stored, each, part, into)
        return blocks[target, region]

    def _read_stored(self, target: Node, region: Region, out: np.ndarray | None) -> Block:
        if _is_never_made(target, region):
            zeros = buffers.empty(extent(region), target.dtype) if out is None else out
            zeros[...] = 0
            return zeros
        source = self._source(target)
        size = source.fetched_bytes(region)
        self.bytes_read += size
        return self._ahead.time_read(source.read, region, out) if size else source.read(region, out)

    def _source(self, target: Node) -> Source:
        if isinstance(target, Leaf):
            return target.source
        assert isinstance(target, Stage), f"{target} was not lowered"
        return self._stored(target)

    def _follow(self, pieces: Iterable[Read]) -> Iterator[Fetched]:
        if not self._ahead.free:
            return itertools.repeat(None)
        return self._ahead.follow(pieces, self._fetch, self._measure_fetch)

    def _list_fetchable(self, piece: Read) -> list[Need]:
        stored = (need for need in list_needs(*piece[:2]) if not isinstance(need[0], Fused))
        return [(each, part) for each, part in stored if self._source(each).location is not None]

    def _fetch(self, piece: Read) -> dict[Need, Block]:
        return {need: self._read_stored(*need, None) for need in self._list_fetchable(piece)}

    def _measure_fetch(self, piece: Read) -> int:
        def measure(each: Node, part: Region) -> int:
            location = self._source(each).location
            return footprint(each, part) * (1 if location and location.is_local else _REMOTE_COPIES)

        return sum(measure(*need) for need in self._list_fetchable(piece))
