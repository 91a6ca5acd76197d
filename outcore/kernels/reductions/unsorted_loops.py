"""The compiled loops that only rows with unsorted ids need."""

from functools import cache

import numpy as np

from outcore.kernels.jit.compile import (
    Input,
    Loop,
    Output,
    StridedInput,
    StridedOutput,
    jit,
    jit_inline,
)
from outcore.kernels.jit.lanes import address_of, load, prefetch, store
from outcore.kernels.reductions.running_lanes import begin, deposit, recall, record, take

# The state of the row that is this far ahead is fetched into the cache.
_ROWS_AHEAD = 24

_EXPONENT_BITS = 0x7FF << 52
_HALF = 1022  # This is the stored exponent of a mantissa in [0.5, 1).
_MOST_DRIFT = 2.0**250


@jit_inline
def _multiply_plainly(state: np.ndarray, segment: int, factor: float) -> bool:
    """Multiply a real scaled product in a few instructions, unless the result is not normal."""
    at = np.uint64(segment)
    bits = np.float64(state[0, at, 0] * factor).view(np.int64)
    exponent = bits >> 52 & 0x7FF
    if np.uint64(exponent - 2) >= np.uint64(0x7FF - 2):
        return False
    state[0, at, 0] = np.int64(bits & ~_EXPONENT_BITS | _HALF << 52).view(np.float64)
    state[1, at, 0] += exponent - _HALF
    return True


@jit_inline
def _tidy_mantissas(state: np.ndarray, segments: int) -> None:
    for segment in range(segments):
        _multiply_plainly(state, segment, 1.0)


@cache
def make_scattered_absorber(name: str, is_counted: int, is_real_product: bool) -> Loop:
    """Return the loop that adds one column to its segments, where few neighbours share an id.

    If rows outnumber segments, real mantissas are left to drift and are tidied at the end. That
    changes no bit, and spares a visit to the exponent for each row.
    """

    def absorb_scattered(state: StridedOutput, data: Input, ids: Input, first: int) -> None:
        source, target, size = address_of(data), address_of(state), data.itemsize
        (planes, segments, _), (across, step, _) = state.shape, state.strides
        is_large, last = segments * planes > 2**17, len(ids) - 1
        drifts = is_real_product & (len(ids) >= segments)
        for row in range(len(ids)):
            if is_large:
                ahead = ids[np.uint64(min(row + _ROWS_AHEAD, last))] - first
                place = target + (ahead if 0 <= ahead < segments else 0) * step
                prefetch(place, 1)
                prefetch(place + (0 if drifts else planes - 1) * across, 1)
            segment = ids[np.uint64(row)] - first
            if np.uint64(segment) < np.uint64(segments):
                if is_real_product:
                    product = load(0.0, target, segment * step) * data[np.uint64(row)]
                    if drifts and 1 / _MOST_DRIFT < abs(product) < _MOST_DRIFT:
                        store(0.0, target, segment * step, product)
                        continue
                    if _multiply_plainly(state, segment, data[np.uint64(row)]):
                        continue
                single = begin(name, state.dtype, 1)
                total = take(name, single, data.dtype, (source + row * size, size), None, 1, 0)
                deposit(name, total, (target + segment * step, across), None, is_counted, 1)
        if is_real_product:
            _tidy_mantissas(state, segments * drifts)

    return jit(absorb_scattered)


@cache
def make_unsorted_scanner(name: str, lanes: int, is_real_product: bool) -> Loop:
    """Return the loop of a scan that keeps the state of every segment in `table`.

    With `is_real_product`, the scan must be of one column, and not exclusive.
    """

    def scan_unsorted(
        out: StridedOutput, data: StridedInput, ids: StridedInput, table: Output, exclusive: bool
    ) -> None:
        (rows, columns), step = data.shape, data.strides[0]
        neutral = begin(name, out.dtype, lanes)
        for row in range(rows):
            segment = ids[np.uint64(row)]
            if is_real_product:  # noqa: SIM102
                if 0 <= segment < table.shape[1] and _multiply_plainly(
                    table, segment, data[row, 0]
                ):
                    out[0, row, 0], out[1, row, 0] = table[0, segment, 0], table[1, segment, 0]
                    continue
            for column in range(0, columns, lanes):
                count, across = min(lanes, columns - column), column * out.itemsize
                place = address_of(out) + row * out.strides[1] + across, out.strides[0]
                if not 0 <= segment < table.shape[1]:
                    record(name, neutral, place, count)
                    continue
                kept = address_of(table) + segment * table.strides[1] + across, table.strides[0]
                source = address_of(data) + row * step + column * data.itemsize
                before = recall(neutral, kept, count)
                after = take(name, before, data.dtype, (source, step), count, 1, 0)
                record(name, after, kept, count)
                record(name, before if exclusive else after, place, count)

    return jit(scan_unsorted)


@jit
def count_buckets(ids: Input, shift: int, counts: Output) -> None:
    """Add to `counts` the rows of each bucket, which is `id >> shift`. Negative ids have none."""
    for segment in ids:
        if segment >= 0:
            counts[np.uint64(segment >> shift)] += 1


@jit
def place_rows(ids: Input, shift: int, cursors: Output, order: Output) -> None:
    """List the rows of each bucket in `order`, from where `cursors` says that it starts."""
    for row in range(len(ids)):
        if ids[row] >= 0:
            bucket = np.uint64(ids[row] >> shift)
            order[np.uint64(cursors[bucket])] = row
            cursors[bucket] += 1


@cache
def make_row_mover(fixed: int) -> Loop:
    """Return the loop that copies rows to their buckets, and notes their ids within those.

    It is for rows of `fixed` words, or of any number if that is 0.
    """

    def move_rows(
        ids: Input, rows: Input, shift: int, cursors: Output, places: Output, out: Output
    ) -> None:
        width = np.uint64(fixed or rows.shape[1])
        mask = (1 << shift) - 1
        source, target = rows.reshape(-1), out.reshape(-1)
        for row in range(np.uint64(len(ids))):
            segment = ids[row]
            if segment >= 0:
                bucket = np.uint64(segment >> shift)
                at = np.uint64(cursors[bucket])
                cursors[bucket] += 1
                places[at] = segment & mask
                for word in range(width):
                    target[at * width + word] = source[row * width + word]

    return jit(move_rows)
