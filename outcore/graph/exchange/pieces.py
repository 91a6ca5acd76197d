"""Where the pieces of each bucket are, and reading them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import scipy.sparse as sp

from outcore.base.pattern import balanced_starts
from outcore.graph.core.node import Node
from outcore.graph.core.reads import Bound, FieldRead, bound_records, get_fields


def choose_splitters(sample: np.ndarray, buckets: int) -> np.ndarray:
    """Return the first keys of buckets that share `sample` evenly. A key is a row of numbers."""
    if not len(sample):
        return np.zeros((buckets, sample.shape[1]), sample.dtype)
    return sample[np.lexsort(sample.T[::-1])[np.arange(buckets) * len(sample) // buckets]]


def number_buckets(order: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return each item's bucket, if bucket `i` has the items `order[edges[i] : edges[i + 1]]`."""
    ids = np.empty(len(order), np.min_scalar_type(len(edges) - 1))
    ids[order] = np.arange(len(edges) - 1, dtype=ids.dtype).repeat(np.diff(edges))
    return ids


def locate_piece(
    records: Node, position: int, items: range, widths: Mapping[str, int]
) -> FieldRead:
    """Return the read of some `items` of a record. `widths` has each field's elements per item."""
    spans = {field: range(items.start * n, items.stop * n) for field, n in widths.items()}
    return FieldRead(records, position, spans)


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

    @classmethod
    def of(cls, counts: Iterable[tuple[np.ndarray, np.ndarray]], buckets: int) -> Exchange:
        """Join, for each chunk, the ascending buckets that it has items for, and their counts."""
        used, sizes = zip(*counts, strict=True)
        offsets, shape = np.cumsum([0, *map(len, used)]), (len(used), buckets)
        return cls(sp.csr_array((np.concatenate(sizes), np.concatenate(used), offsets), shape))

    @classmethod
    def count(cls, ids: np.ndarray, edges: np.ndarray, buckets: int) -> Exchange:
        """Count the items, whose buckets are `ids`, in the chunks between `edges`."""
        counts = map(np.bincount, np.split(ids, edges[1:-1]))
        return cls.of(((np.flatnonzero(each), each[each > 0]) for each in counts), buckets)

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

    def list_pieces(self, bucket: int, most: int | None = None) -> list[tuple[slice, int, range]]:
        """List a bucket's pieces in the chunks' order, cut to at most `most` items.

        Each is its place in the bucket, its chunk, and its items in that chunk's record.
        """
        own, pieces, done = slice(*self.counts.indptr[bucket : bucket + 2]), [], 0
        columns = self.counts.indices[own], self._starts[own], self.counts.data[own]
        for chunk, start, size in zip(*(each.tolist() for each in columns), strict=True):
            for first in range(0, size, most or size):
                items = range(start, start + size)[first : first + (most or size)]
                pieces.append((slice(done, done + len(items)), chunk, items))
                done += len(items)
        return pieces

    def declare(
        self,
        records: Node,
        bucket: int,
        widths: Mapping[str, int],
        positions: Any = None,
        most: int | None = None,
        order: slice = slice(None),
    ) -> list[Bound]:
        """Declare a read for each of `list_pieces(bucket, most)[order]`.

        Chunk `i` is in the record `positions[i]`, which is `i` by default. Those must ascend.
        """

        def list_reads() -> Iterator[FieldRead]:
            for _, chunk, items in self.list_pieces(bucket, most)[order]:
                yield locate_piece(records, int(at[chunk]), items, widths)

        chunks = self.counts.indices[slice(*self.counts.indptr[bucket : bucket + 2])]
        if not len(chunks):
            return []
        at = range(records.size) if positions is None else positions
        dtypes = get_fields(records).dtypes
        size = int(self.sizes[bucket]) * sum(
            n * dtypes[field].itemsize for field, n in widths.items()
        )
        return [
            bound_records(records, range(at[chunks[0]], at[chunks[-1]] + 1), size, list_reads())
        ]
