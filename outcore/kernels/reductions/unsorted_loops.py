"""The compiled loops that only rows with unsorted ids need."""

from functools import cache

import numpy as np

from outcore.kernels.jit.compile import Input, Loop, Output, StridedInput, StridedOutput, jit
from outcore.kernels.jit.lanes import address_of
from outcore.kernels.reductions.running_lanes import begin, recall, record, take


@cache
def make_unsorted_scanner(name: str, lanes: int) -> Loop:
    """Return the loop of a scan that keeps the state of every segment in `table`."""

    def scan_unsorted(
        out: StridedOutput, data: StridedInput, ids: StridedInput, table: Output, exclusive: bool
    ) -> None:
        (rows, columns), step = data.shape, data.strides[0]
        neutral = begin(name, out.dtype, lanes)
        for row in range(rows):
            segment = ids[np.uint64(row)]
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
