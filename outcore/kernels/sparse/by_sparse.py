"""Compiled sparse x sparse products, a row of the result at a time so that it stays in cache."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from outcore.kernels.jit.compile import Input, Output, View, jit
from outcore.kernels.jit.lanes import address_of, load, lowest_bit, prefetch, size_of, store
from outcore.kernels.jit.vector import CACHE_LINE
from outcore.kernels.sparse.strided import view_of
from outcore.kernels.sparse.window import MAX_LINES, Window, first_at_least, make_plain, max_entries

_ENTRIES_AHEAD = 4
_BYTES_AHEAD = 4 * CACHE_LINE
_NO_LABELS = np.empty(0, np.int64)


class _Rows(NamedTuple):
    """Some of a block's entries as CSR."""

    indptr: np.ndarray
    indices: np.ndarray
    data: np.ndarray
    first_row: int
    first_column: int
    labels: np.ndarray  # The sorted numbers of the rows, if the empty ones are left out.


def add_product(acc: np.ndarray, a: Window, b: Window, lower: bool) -> None:
    """Add `a @ b` to `acc`. The windows must cover whole blocks."""
    for right in _cut_rows(b):
        # When a's lines are the inner dimension, only those that meet this piece matter.
        skipped, part = 0, a
        if b.by_rows and not a.by_rows:
            skipped = right.first_row
            part = a[:, skipped : skipped + len(right.indptr) - 1]
        for left in _cut_rows(part):
            shifted = left._replace(first_column=left.first_column + skipped)
            _add_rows(view_of(acc), acc.shape[1], *shifted, *right, bool(lower))
            del left, shifted  # Otherwise this piece would be alive while the next is made.
        del right


def _cut_rows(block: Window) -> Iterator[_Rows]:
    if block.by_rows:
        for lines, piece in block.pieces():
            yield _Rows(piece.indptr, piece.indices, piece.data, lines.start, 0, _NO_LABELS)
        return
    # Leaving out the empty rows of a tall block takes a sort, and more memory for each entry.
    tall = block.extent > min(4 * MAX_LINES, 4096 + 2 * block.stored)
    for lines, piece in block.pieces(max_entries(block.data.dtype) // (8 if tall else 1)):
        yield _turn_to_rows(piece, lines.start, tall)


def _turn_to_rows(piece: Window, first_column: int, tall: bool) -> _Rows:
    entries = slice(piece.indptr[0], piece.indptr[-1])
    rows, height, labels = piece.indices[entries], piece.extent, _NO_LABELS
    if tall:
        labels, ranks = np.unique(rows, return_inverse=True)
        rows, height, labels = ranks.astype(rows.dtype), len(labels), labels.astype(np.int64)
    cursors = np.zeros(height + 2, np.int64)
    indices, data = np.empty(len(rows), np.int32), np.empty(len(rows), piece.data.dtype)
    _transpose(piece.indptr, rows, piece.data[entries], cursors, indices, data)
    return _Rows(cursors[:-1], indices, data, 0, first_column, labels)


@jit
def _transpose(
    indptr: Input, indices: Input, data: Input, cursors: Output, lines: Output, values: Output
) -> None:
    # Each cursor starts one slot late, so that the cursors end up as the new indptr.
    for index in indices:
        cursors[np.uint64(index + 2)] += 1
    for index in range(len(cursors) - 2):
        cursors[index + 2] += cursors[index + 1]
    for line in range(len(indptr) - 1):
        start, stop = indptr[line] - indptr[0], indptr[line + 1] - indptr[0]
        for entry in range(np.uint64(start), np.uint64(stop)):
            slot = np.uint64(indices[entry] + 1)
            place = np.uint64(cursors[slot])
            lines[place], values[place] = line, data[entry]
            cursors[slot] += 1


@jit
def _add_rows(
    acc: View,
    width: int,
    a_indptr: Input,
    a_indices: Input,
    a_data: Input,
    a_row: int,
    a_column: int,
    a_labels: Input,
    b_indptr: Input,
    b_indices: Input,
    b_data: Input,
    b_row: int,
    b_column: int,
    b_labels: Input,
    lower: bool,
) -> None:
    """Add the product of two `_Rows`, which arrive field by field."""
    zero, one = a_data.dtype.type(0), np.uint64(1)
    size, b_height, shift = size_of(zero), len(b_indptr) - 1, a_column - b_row
    index_address, data_address = address_of(b_indices), address_of(b_data)
    low, high = -shift, b_height - shift  # The indices of a that can meet a row of b.
    if len(b_labels):
        low, high = b_labels[0] - shift, b_labels[-1] + 1 - shift
    for line in range(len(a_indptr) - 1):
        row = a_labels[line] if len(a_labels) else a_row + line
        target = acc[0] + row * acc[1] + b_column * size
        last_column = (row if lower else width - 1) - b_column
        first = first_at_least(a_indices, a_indptr[line], a_indptr[line + 1], low)
        for entry in range(first, first_at_least(a_indices, first, a_indptr[line + 1], high)):
            inner = a_indices[np.uint64(entry)] + shift
            if len(b_labels):
                label, inner = inner, first_at_least(b_labels, np.int64(0), b_height, inner)
                if b_labels[inner] != label:
                    continue
            elif entry + _ENTRIES_AHEAD < len(a_indices):
                # The rows of b come in an order that the CPU cannot guess.
                coming = a_indices[np.uint64(entry + _ENTRIES_AHEAD)] + shift
                if 0 <= coming < b_height:
                    ahead = b_indptr[np.uint64(coming)]
                    prefetch(index_address + ahead * b_indices.itemsize, _BYTES_AHEAD)
                    prefetch(data_address + ahead * size, _BYTES_AHEAD)
            # Fetch the next row of acc meanwhile, a cache line for each entry.
            if (entry - first) * CACHE_LINE < (
                last_column if last_column < width else width
            ) * size:
                prefetch(target + acc[1] + (entry - first) * CACHE_LINE, CACHE_LINE)
            value = a_data[np.uint64(entry)]
            at, stop = np.uint64(b_indptr[inner]), np.uint64(b_indptr[inner + 1])
            while at < stop and b_indices[at] <= last_column:
                offset = b_indices[at] * size
                total = load(zero, target, offset) + value * b_data[at]
                store(zero, target, offset, total)
                at += one


def multiply(
    a: csr_array, b: csr_array, columns: np.ndarray | None, width: int, room: int
) -> csr_array:
    """Return `a @ b` in canonical form, `width` wide. Column j of b becomes `columns[j]`."""
    left, right = (
        (block.indptr.astype(np.int64), make_plain(block.indices), make_plain(block.data))
        for block in (a, b)
    )
    count = _bound_entries(*left[:2], right[0], b.shape[1])
    if count > room:
        count = _count_entries(*left[:2], *right[:2], np.full(b.shape[1], -1))
    index_type = np.int32 if max(count, width, a.shape[0]) < 2**31 else np.int64
    indptr = np.zeros(a.shape[0] + 1, index_type)
    indices, data = np.empty(count, index_type), np.empty(count, a.dtype)
    labels = _NO_LABELS if columns is None else columns.astype(np.int64, copy=False)
    sums = np.zeros(b.shape[1], a.dtype)
    tree = [np.zeros((b.shape[1] >> bits) + 1, np.int64) for bits in (6, 12, 18)]
    _fill_entries(*left, *right, sums, *tree, labels, indptr, indices, data)
    # The arrays shrink to the entries that were made and are not zero, without a second copy.
    indices.resize(indptr[-1], refcheck=False)
    data.resize(indptr[-1], refcheck=False)
    result = csr_array((data, indices, indptr), shape=(a.shape[0], width))
    result.has_canonical_format = True
    return result


@jit
def _bound_entries(a_indptr: Input, a_indices: Input, b_indptr: Input, width: int) -> int:
    bound = 0
    for row in range(len(a_indptr) - 1):
        terms = 0
        for entry in range(a_indptr[row], a_indptr[row + 1]):
            terms += b_indptr[a_indices[entry] + 1] - b_indptr[a_indices[entry]]
        bound += terms if terms < width else width
    return bound


@jit
def _count_entries(
    a_indptr: Input, a_indices: Input, b_indptr: Input, b_indices: Input, last_seen_in: Output
) -> int:
    count = 0
    for row in range(len(a_indptr) - 1):
        for entry in range(a_indptr[row], a_indptr[row + 1]):
            inner = a_indices[entry]
            for at in range(np.uint64(b_indptr[inner]), np.uint64(b_indptr[inner + 1])):
                column = np.uint64(b_indices[at])
                count += last_seen_in[column] != row
                last_seen_in[column] = row
    return count


@jit
def _fill_entries(
    a_indptr: Input,
    a_indices: Input,
    a_data: Input,
    b_indptr: Input,
    b_indices: Input,
    b_data: Input,
    sums: Output,
    leaves: Output,
    twigs: Output,
    roots: Output,
    labels: Input,
    indptr: Output,
    indices: Output,
    data: Output,
) -> None:
    # A tree of bits, with 64 children to a word, yields a row's columns in order without a sort.
    count = 0
    for row in range(len(a_indptr) - 1):
        for entry in range(a_indptr[row], a_indptr[row + 1]):
            inner, value = a_indices[entry], a_data[entry]
            for at in range(np.uint64(b_indptr[inner]), np.uint64(b_indptr[inner + 1])):
                column = np.int64(b_indices[at])
                sums[np.uint64(column)] += value * b_data[at]
                leaves[np.uint64(column >> 6)] |= 1 << (column & 63)
                twigs[np.uint64(column >> 12)] |= 1 << (column >> 6 & 63)
                roots[np.uint64(column >> 18)] |= 1 << (column >> 12 & 63)
        for root in range(len(roots)):
            root_bits, roots[root] = roots[root], 0
            while root_bits:
                twig = root << 6 | lowest_bit(root_bits)
                root_bits &= root_bits - 1
                twig_bits, twigs[twig] = twigs[twig], 0
                while twig_bits:
                    leaf = twig << 6 | lowest_bit(twig_bits)
                    twig_bits &= twig_bits - 1
                    leaf_bits, leaves[leaf] = leaves[leaf], 0
                    while leaf_bits:
                        column = leaf << 6 | lowest_bit(leaf_bits)
                        leaf_bits &= leaf_bits - 1
                        indices[count] = labels[column] if len(labels) else column
                        data[count], sums[column] = sums[column], 0
                        count += data[count] != 0
        indptr[row + 1] = count
