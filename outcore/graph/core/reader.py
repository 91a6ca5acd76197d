"""Reading blocks and records inside a task, and evaluating fused expressions."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from outcore.base import buffers
from outcore.base.regions import Region, boxes, extent, index, volume
from outcore.graph.core.footprint import count_slab_bytes, footprint
from outcore.graph.core.needs import BAND_ELEMENTS, Need, choose_band, is_banded, list_needs
from outcore.graph.core.node import Fused, Leaf, Node, Read, SelfReading, Stage
from outcore.graph.core.reads import FieldRead, Reads, list_streamed
from outcore.graph.core.stream import ReadAhead
from outcore.storage.source import Block, Source

# What was read ahead for one piece: its stored blocks by `Need`, a record's vectors, or None.
Fetched = Any
# A read, with its bands if it is evaluated in bands.
Cut = tuple[Read | FieldRead, list[Read] | None]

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


def _allocate(target: Node, region: Region) -> np.ndarray:
    if target.is_column_major:
        return buffers.empty(extent(region)[::-1], target.dtype).T
    return buffers.empty(extent(region), target.dtype)


def _cut(read: Read | FieldRead) -> Cut:
    if isinstance(read, FieldRead) or read.node.sparse:
        return read, None
    target, region, _ = read
    is_assembled = not all(region) or (isinstance(target, Fused) and is_banded(target, region))
    return read, _cut_into_bands(target, region) if is_assembled else None


class Reader(Iterator[Block]):
    """A stream of blocks, which the caller must not modify. `checkpoint` may raise before each.

    Take them with `next`, since a loop variable or a `zip` would hold one while the next is read.
    Only stored blocks are read ahead. Fused nodes, users' functions among them, are always
    evaluated on the task's own thread.
    """

    _cuts: Iterator[Cut] = iter(())
    _fetched: Iterator[Fetched] = iter(())
    _upcoming: Cut | None = None

    def __init__(
        self,
        stored: Callable[[Stage], Source],
        checkpoint: Callable[[], None] = lambda: None,
        ahead: ReadAhead | None = None,
        held: dict[Any, Any] | None = None,
    ) -> None:
        # All of a task's readers share this. Streamed nodes keep their current tiles in it.
        self.held = {} if held is None else held
        self._stored, self._checkpoint, self.ahead = stored, checkpoint, ahead or ReadAhead()

    def stream(self, reads: Reads) -> Reader:
        """Return a reader for any number of `reads`. A task narrows a `Bound` with this."""
        other = Reader(self._stored, self._checkpoint, self.ahead, self.held)
        other._cuts, cuts = itertools.tee(map(_cut, list_streamed(reads)))
        other._fetched = self._follow(p for r, ps in cuts for p in ([r] if ps is None else ps))
        return other

    def take(self, out: np.ndarray | None = None) -> Block:
        """Return the next block. A dense one may be taken into `out`."""
        (read, bands), self._upcoming = self._upcoming or next(self._cuts), None
        if isinstance(read, FieldRead):
            self._checkpoint()
            return next(self._fetched) or self.ahead.wait_for(self._fetch, read)
        target, region, _ = read
        if bands is not None:
            out = _allocate(target, region) if out is None else out
            return self._assemble(region, bands, self._fetched, out)
        fetched = next(self._fetched)
        if out is None:
            return self._evaluate(target, region, None, fetched)
        if fetched or not isinstance(target, Fused) or volume(region) <= BAND_ELEMENTS:
            return self._assemble(region, [read], iter([fetched]), out)
        bands = _cut_into_bands(target, region)  # A large view is copied band by band.
        return self._assemble(region, bands, self._follow(iter(bands)), out)

    __next__ = take

    def regions(self) -> Iterator[Region]:
        """Yield the region of the next block until none is left. Take blocks after each."""
        while upcoming := self._upcoming or next(self._cuts, None):
            self._upcoming = upcoming
            yield upcoming[0][1]  # type: ignore[misc]

    def read(self, target: Node, region: Region) -> Block:
        """One block. In a task, it must lie within a `Bound`."""
        if _cut(read := Read(target, region))[1] is None:
            return self._evaluate(target, region, None, None)
        return next(self.stream([read]))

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
        blocks, steps = fetched or {}, list_needs(target, region)
        last_users = {need: request for request, needs in steps.items() for need in needs}
        for request, needs in steps.items():
            each, part = request
            into = out if each is target else None
            if isinstance(each, SelfReading):
                blocks[request] = each.evaluate(part, self, into)
            elif isinstance(each, Fused):
                blocks[request] = each.apply(part, [blocks[need] for need in needs], into)
            elif request not in blocks:
                blocks[request] = self.ahead.wait_for(self._read_stored, each, part, into)
            # The next step then gets a buffer that is still in the cache.
            for need in needs:
                if last_users[need] is request:
                    blocks.pop(need, None)
        return blocks[target, region]

    def _read_stored(self, target: Node, region: Region, out: np.ndarray | None) -> Block:
        if _is_never_made(target, region):
            zeros = buffers.empty(extent(region), target.dtype) if out is None else out
            zeros[...] = 0
            return zeros
        source = self._source(target)
        size = source.fetched_bytes(region)
        self.ahead.bytes_read += size
        return self.ahead.time_read(source.read, region, out) if size else source.read(region, out)

    def _source(self, target: Node) -> Source:
        if isinstance(target, Leaf):
            return target.source
        assert isinstance(target, Stage), f"{target} was not lowered"
        return self._stored(target)

    def _follow(self, pieces: Iterator[Read | FieldRead]) -> Iterator[Fetched]:
        if not self.ahead.free:
            return itertools.repeat(None)
        return self.ahead.follow(pieces, self._fetch, self._measure_fetch)

    def _list_fetchable(self, piece: Read) -> list[Need]:
        stored = (need for need in list_needs(*piece[:2]) if not isinstance(need[0], Fused))
        return [(each, part) for each, part in stored if self._source(each).is_read_ahead]

    def _fetch(self, piece: Read | FieldRead) -> Fetched:
        if isinstance(piece, Read):
            return {need: self._read_stored(*need, None) for need in self._list_fetchable(piece)}
        place: Any = self._source(piece.node)
        if place.location is None:
            return place.read_fields(piece.position, piece.spans)
        vectors = self.ahead.time_read(place.read_fields, int(piece.position), piece.spans)
        size = sum(vector.nbytes for vector in vectors)
        self.ahead.bytes_read += size
        return vectors

    def _measure_fetch(self, piece: Read | FieldRead) -> int:
        def count_copies(each: Node) -> int:
            location = self._source(each).location
            return 0 if location is None else 1 if location.is_local else _REMOTE_COPIES

        if isinstance(piece, Read):
            return sum(footprint(x, at) * count_copies(x) for x, at in self._list_fetchable(piece))
        # A finished store has measured its records.
        size = piece.count_bytes(is_likely=isinstance(piece.node, Leaf))
        return (size + count_slab_bytes(piece.node)) * count_copies(piece.node)
