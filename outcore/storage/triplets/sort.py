"""Putting triplets in row-major order with duplicates summed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
import scipy.sparse as sp

from outcore.base.errors import FormatError
from outcore.base.integers import find_wrapped
from outcore.base.regions import Shape, split
from outcore.storage.source import Triplets
from outcore.storage.tiles.sparse import index_dtype


def sorting_bytes(dtype: np.dtype) -> int:
    """The peak memory for each triplet being sorted: three copies, a key and a permutation."""
    return 3 * (16 + dtype.itemsize) + 24


def capacity_of(memory: int, dtype: np.dtype) -> int:
    """How many triplets to handle at once. More than a few million only miss the cache."""
    return min(max(memory // sorting_bytes(dtype), 1024), 2**22)


def taken(triplets: Triplets, which: Any) -> Triplets:
    """The triplets that the NumPy index `which` selects."""
    return Triplets(*(array[which] for array in triplets))


def joined(parts: Sequence[Triplets]) -> Triplets:
    """The triplets of all the parts, in order."""
    return Triplets(*map(np.concatenate, zip(*parts, strict=True)))


def canonical(triplets: Triplets, shape: Shape, label: str) -> Triplets:
    """Sort triplets by row and then column, and sum the duplicates."""
    rows, columns = triplets.rows, triplets.columns
    if np.all((rows[1:] > rows[:-1]) | ((rows[1:] == rows[:-1]) & (columns[1:] > columns[:-1]))):
        return triplets
    first, bits = int(rows.min()), len(rows).bit_length()
    keys = (int(rows.max()) + 1 - first) * shape[1]
    if keys < 2**63:
        order = np.subtract(rows, first, dtype=np.int64)
        order *= shape[1]
        order += columns
        order = _order_stably(order, bits) if keys << bits < 2**63 else order.argsort(kind="stable")
    else:
        order = np.lexsort((columns, rows))
    ordered = taken(triplets, order)
    del order
    return _sum_duplicates(ordered, label)


def _order_stably(keys: np.ndarray, bits: int) -> np.ndarray:
    """Sort with each position in its key's low `bits`, which is far faster than argsort."""
    keys <<= bits
    keys |= np.arange(len(keys))
    keys.sort()
    keys &= (1 << bits) - 1
    return keys


def _sum_duplicates(triplets: Triplets, label: str) -> Triplets:
    rows, columns, values = triplets
    is_new = np.append(True, (rows[1:] != rows[:-1]) | (columns[1:] != columns[:-1]))
    if is_new.all():
        return triplets
    firsts = np.flatnonzero(is_new)
    sums = np.add.reduceat(values, firsts, dtype=values.dtype)
    if values.dtype.kind in "iu":
        wrapped = firsts[find_wrapped(sums, np.add.reduceat(values, firsts, dtype=np.float64))]
        if wrapped.size:
            raise FormatError(
                f"{label}: the duplicate entries at [{rows[wrapped[0]]}, {columns[wrapped[0]]}] "
                f"(counting from 0) overflow {values.dtype} when summed; store them as floats"
            )
    return Triplets(rows[firsts], columns[firsts], sums)


def list_dtypes(shape: Shape, dtype: np.dtype) -> dict[str, np.dtype]:
    """Return the narrowest dtypes for the triplets of a matrix."""
    return dict(zip(Triplets._fields, (*map(index_dtype, shape), dtype), strict=True))


def sort_batches(
    batches: Iterable[Triplets], shape: Shape, dtype: np.dtype, label: str, capacity: int
) -> Triplets | None:
    """Join batches in `canonical` order. Return None if they exceed `capacity` even when summed."""
    held, size = Triplets(*(np.empty(capacity, x) for x in list_dtypes(shape, dtype).values())), 0

    def put(first: int, triplets: Triplets) -> int:
        for array, items in zip(held, triplets, strict=True):
            array[first : first + len(items)] = items
        return first + len(triplets.rows)

    for batch in batches:
        if size + len(batch.rows) > capacity:
            size = put(0, canonical(taken(held, slice(size)), shape, label))
        if size + len(batch.rows) > capacity:
            return None
        size = put(size, batch)
    return canonical(taken(held, slice(size)), shape, label)


def as_csr(triplets: Triplets, shape: Shape) -> sp.csr_array:
    """Return the matrix of canonical triplets."""
    width = index_dtype(max(*shape, len(triplets.rows)))
    offsets = np.zeros(shape[0] + 1, width)
    np.add.at(offsets[1:], triplets.rows, width.type(1))
    np.cumsum(offsets, out=offsets)
    columns = triplets.columns.astype(width, copy=False)
    return sp.csr_array((triplets.values, columns, offsets), shape=shape)


def regroup(batches: Iterable[Triplets], size: int) -> Iterator[Iterator[Triplets]]:
    """Yield runs of batches with `size` triplets. The last run ends only when `batches` has."""

    def number() -> Iterator[tuple[int, Triplets]]:
        done = 0
        for batch in batches:
            for span in split(range(done, done + len(batch.rows)), size):
                yield span.start // size, taken(batch, slice(span.start - done, span.stop - done))
            done += len(batch.rows)

    return (map(itemgetter(1), run) for _, run in groupby(number(), itemgetter(0)))
