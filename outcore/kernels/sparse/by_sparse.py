"""Compiled sparse x sparse products, a row of the result at a time so that it stays in cache."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from outcore.kernels.jit import memory as simd
from outcore.kernels.sparse.strided import LINE, View, compiled, read_only, view_of
from outcore.kernels.sparse.window import MAX_LINES, Window, first_at_least, max_entries

_ENTRIES_AHEAD = 4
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
    """acc += a @ b for whole blocks."""
    for right in _row_pieces(b):
        # When a's lines are the inner dimension, only those that meet this piece matter.
        skipped, part = 0, a
        if b.by_rows and not a.by_rows:
            skipped = right.first_row
            part = a[:, skipped : skipped + len(right.indptr) - 1]
        for left in _row_pieces(part):
            shifted = left._replace(first_column=left.first_column + skipped)
            _add_rows(view_of(acc), acc.shape[1], tuple(shifted), tuple(right), bool(lower))
            del left, shifted  # Or two pieces would be alive while the next is made.
        del right


def _row_pieces(block: Window) -> Iterator[_Rows]:
    if block.by_rows:
        for lines, piece in block.pieces():
            yield _Rows(piece.indptr, piece.indices, piece.data, lines.start, 0, _NO_LABELS)
        return
    # Leaving out the empty rows of a tall block takes a sort, and more memory for each entry.
    tall = block.extent > min(4 * MAX_LINES, 4096 + 2 * block.stored)
    for lines, piece in block.pieces(max_entries(block.data.dtype) // (8 if tall else 1)):
        yield _turned(piece, lines.start, tall)


def _turned(piece: Window, first_column: int, tall: bool) -> _Rows:
    entries = slice(piece.indptr[0], piece.indptr[-1])
    rows, height, labels = piece.indices[entries], piece.extent, _NO_LABELS
    if tall:
        labels, ranks = np.unique(rows, return_inverse=True)
        rows, height, labels = ranks.astype(rows.dtype), len(labels), labels.astype(np.int64)
    indptr, indices, data = _transpose(piece.indptr, read_only(rows), piece.data[entries], height)
    return _Rows(indptr, read_only(indices), read_only(data), 0, first_column, labels)


@compiled
def _transpose(indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, extent: int) -> Any:
    # Each line's cursor starts one slot late, so that it ends where an indptr has it.
    cursors = np.zeros(extent + 2, np.int64)
    for index in indices:
        cursors[np.uint64(index + 2)] += 1
    for index in range(extent):
        cursors[index + 2] += cursors[index + 1]
    lines, values = np.empty(len(data), np.int32), np.empty(len(data), data.dtype)
    for line in range(len(indptr) - 1):
        start, stop = indptr[line] - indptr[0], indptr[line + 1] - indptr[0]
        for entry in range(np.uint64(start), np.uint64(stop)):
            slot = np.uint64(indices[entry] + 1)
            place = np.uint64(cursors[slot])
            lines[place], values[place] = line, data[entry]
            cursors[slot] += 1
    return cursors[:-1], lines, values


@compiled
def _add_rows(acc: View, width: int, a: Any, b: Any, lower: bool) -> None:
    a_indptr, a_indices, a_data, a_row, a_column, a_labels = a
    b_indptr, b_indices, b_data, b_row, b_column, b_labels = b
    zero, one = a_data.dtype.type(0), np.uint64(1)
    size, b_height, shift = simd.size_of(zero), len(b_indptr) - 1, a_column - b_row
    index_address, data_address = np.int64(b_indices.ctypes.data), np.int64(b_data.ctypes.data)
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
                    for offset in range(0, 4 * LINE, LINE):
                        simd.prefetch(index_address + ahead * b_indices.itemsize + offset)
                        simd.prefetch(data_address + ahead * size + offset)
            # Fetch the next row of acc meanwhile, a cache line for each entry.
            if (entry - first) * LINE < min(last_column, width) * size:
                simd.prefetch(target + acc[1] + (entry - first) * LINE)
            value = a_data[np.uint64(entry)]
            at, stop = np.uint64(b_indptr[inner]), np.uint64(b_indptr[inner + 1])
            while at < stop and b_indices[at] <= last_column:
                offset = b_indices[at] * size
                total = simd.load(zero, target, offset) + value * b_data[at]
                simd.store(zero, target, offset, total)
                at += one


def product(a: csr_array, b: csr_array, columns: np.ndarray | None, width: int) -> csr_array:
    """a @ b in canonical form, `width` wide. Column j of b is columns[j] of the result."""
    left, right = (
        (block.indptr.astype(np.int64), read_only(block.indices), read_only(block.data))
        for block in (a, b)
    )
    count = _count_entries(left, right, b.shape[1])
    index_type = np.int32 if max(count, width, a.shape[0]) < 2**31 else np.int64
    indptr = np.zeros(a.shape[0] + 1, index_type)
    indices, data = np.empty(count, index_type), np.empty(count, a.dtype)
    labels = _NO_LABELS if columns is None else columns.astype(np.int64, copy=False)
    _fill_entries(left, right, b.shape[1], labels, indptr, indices, data)
    # Sums that came to zero were dropped; shrink without a second copy.
    indices.resize(indptr[-1], refcheck=False)
    data.resize(indptr[-1], refcheck=False)
    result = csr_array((data, indices, indptr), shape=(a.shape[0], width))
    result.has_canonical_format = True
    return result


@compiled
def _count_entries(a: Any, b: Any, width: int) -> int:
    (a_indptr, a_indices, _), (b_indptr, b_indices, _) = a, b
    last_seen_in, count = np.full(width, -1, np.int64), 0
    for row in range(len(a_indptr) - 1):
        for entry in range(a_indptr[row], a_indptr[row + 1]):
            inner = a_indices[entry]
            for at in range(np.uint64(b_indptr[inner]), np.uint64(b_indptr[inner + 1])):
                column = np.uint64(b_indices[at])
                count += last_seen_in[column] != row
                last_seen_in[column] = row
    return count


@compiled
def _fill_entries(
    a: Any,
    b: Any,
    width: int,
    labels: np.ndarray,
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
) -> None:
    (a_indptr, a_indices, a_data), (b_indptr, b_indices, b_data) = a, b
    sums, count = np.zeros(width, data.dtype), 0
    # A tree of bits, 64 children to a word, yields a row's columns in order with no sort.
    leaves = np.zeros((width >> 6) + 1, np.int64)
    twigs = np.zeros((width >> 12) + 1, np.int64)
    roots = np.zeros((width >> 18) + 1, np.int64)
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
                twig = root << 6 | simd.lowest_bit(root_bits)
                root_bits &= root_bits - 1
                twig_bits, twigs[twig] = twigs[twig], 0
                while twig_bits:
                    leaf = twig << 6 | simd.lowest_bit(twig_bits)
                    twig_bits &= twig_bits - 1
                    leaf_bits, leaves[leaf] = leaves[leaf], 0
                    while leaf_bits:
                        column = leaf << 6 | simd.lowest_bit(leaf_bits)
                        leaf_bits &= leaf_bits - 1
                        indices[count] = labels[column] if len(labels) else column
                        data[count], sums[column] = sums[column], 0
                        count += data[count] != 0
        indptr[row + 1] = count
