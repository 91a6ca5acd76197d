"""Where the pieces of each bucket are, and reading them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import scipy.sparse as sp

from outcore.base.pattern import balanced_starts
from outcore.graph.core.node import Node, Read
from outcore.graph.core.reader import Reader
from outcore.graph.core.records import declare_read


def choose_splitters(sample: np.ndarray, buckets: int) -> np.ndarray:
    """Return the first keys of buckets that share `sample` evenly. A key is a row of numbers."""
    if not len(sample):
        return np.zeros((buckets, sample.shape[1]), sample.dtype)
    return sample[np.lexsort(sample.T[::-1])[np.arange(buckets) * len(sample) // buckets]]


def read_piece(
    reader: Reader, records: Node, position: int, items: range, widths: Mapping[str, int]
) -> list[np.ndarray]:
    """Read some `items` of a record. `widths` has the elements for each item, field by field."""
    return [
        reader.record(records, position, field, range(items.start * width, items.stop * width))
        for field, width in widths.items()
    ]


class Exchange:
    """The pieces of some records. `counts[chunk, bucket]` is the number of items in each.

    Only pieces that have items are kept, so input that is nearly in order needs a small table.
    """

    def __init__(self, counts: Any) -> None:
        by_chunk = sp.csr_array(counts, dtype=np.int64)
        before = np.concatenate([[0], by_chunk.data.cumsum()])
        starts = before[:-1] - before[by_chunk.indptr[:-1]].repeat(np.diff(by_chunk.indptr))
        self.counts = by_chunk.tocsc()
        self._starts = starts[np.argsort(by_chunk.indices, kind="stable")]
        self.sizes: np.ndarray = self.counts.sum(axis=0)  # These are the buckets' items.

    def reverse(self) -> Exchange:
        """Return the way back: each bucket has written a record, and each chunk collects."""
        return Exchange(self.counts.T)

    def split(self, most: int) -> tuple[Exchange, np.ndarray]:
        """Cut the buckets into parts of consecutive pieces, with `most` items or a single piece.

        Return the exchange whose buckets are those parts, and the bucket of each part.
        """
        table, cuts = self.counts, [[first] for first in self.counts.indptr[:-1].tolist()]
        for bucket in np.flatnonzero(self.sizes > most).tolist():
            first, stop = table.indptr[bucket : bucket + 2].tolist()
            before = np.concatenate([[0], table.data[first:stop].cumsum()])
            cuts[bucket] = [first + at for at in balanced_starts(before, most, stop - first)]
        offsets = [*(cut for each in cuts for cut in each), table.nnz]
        shape = table.shape[0], len(offsets) - 1
        parts = Exchange(sp.csc_array((table.data, table.indices, offsets), shape=shape))
        return parts, np.arange(len(cuts)).repeat(list(map(len, cuts)))

    def list_pieces(self, bucket: int, positions: Any = None) -> list[tuple[int, range]]:
        """List the record and the items of each of a bucket's pieces, in the chunks' order.

        Chunk `i` is in the record `positions[i]`, which is `i` by default.
        """
        own = slice(*self.counts.indptr[bucket : bucket + 2])
        chunks, starts = self.counts.indices[own].tolist(), self._starts[own]
        spans = map(range, starts.tolist(), (starts + self.counts.data[own]).tolist())
        records = chunks if positions is None else (int(positions[at]) for at in chunks)
        return list(zip(records, spans, strict=True))

    def declare(
        self, records: Node, bucket: int, item_bytes: int, positions: Any = None
    ) -> list[Read]:
        """Declare what `collect` reads. The `positions` must be in order."""
        chunks = self.counts.indices[slice(*self.counts.indptr[bucket : bucket + 2])]
        if not len(chunks):
            return []
        first, last = (int(at if positions is None else positions[at]) for at in chunks[[0, -1]])
        return [declare_read(records, range(first, last + 1), int(self.sizes[bucket]) * item_bytes)]

    def collect(
        self,
        reader: Reader,
        records: Node,
        bucket: int,
        widths: Mapping[str, int],
        positions: Any = None,
        most: int | None = None,
        backwards: bool = False,
    ) -> Iterator[tuple[slice, list[np.ndarray]]]:
        """Yield where each piece lies in the bucket, and its fields, `most` items at a time."""
        pieces, done = [], 0
        for position, items in self.list_pieces(bucket, positions):
            for first in range(0, len(items), most or len(items)):
                some = items[first : first + (most or len(items))]
                pieces.append((slice(done, done + len(some)), position, some))
                done += len(some)
        for place, position, some in reversed(pieces) if backwards else pieces:
            yield place, read_piece(reader, records, position, some, widths)
