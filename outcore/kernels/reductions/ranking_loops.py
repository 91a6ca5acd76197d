"""Compiled loops on the states of `ranking.py`. A row of `heaps` is a heap with its worst on top.

Few elements of a long line beat the top, so runs of them are first compared with it in vectors.
"""

import numpy as np

from outcore.kernels.jit.compile import Input, Output, jit, jit_helper, jit_inline
from outcore.kernels.reductions.ranking import VACANT

_RUN = 128


@jit_inline
def _beats(value: float, place: float, other: float, its_place: float, largest: bool) -> bool:
    if value < other or value > other:
        return (value > other) == largest
    if (value != value) == (other != other):
        return place < its_place
    return (value != value) == largest


@jit_helper
def _replace_top(heap: Output, size: int, value: float, place: float, largest: bool) -> None:
    """Put an element in the place of the worst among the first `size`."""
    k, at = len(heap) // 2, 0
    while 2 * at + 1 < size:
        child = 2 * at + 1
        if child + 1 < size and _beats(
            heap[child], heap[k + child], heap[child + 1], heap[k + child + 1], largest
        ):
            child += 1
        if not _beats(value, place, heap[child], heap[k + child], largest):
            break
        heap[at], heap[k + at], at = heap[child], heap[k + child], child
    heap[at], heap[k + at] = value, place


@jit_inline
def _offer(heap: Output, value: float, place: float, largest: bool) -> bool:
    """Keep an element if it is among the best, and say whether it is."""
    k, wide, own = len(heap) // 2, heap.dtype.type(value), heap.dtype.type(place)
    is_kept = _beats(wide, own, heap[0], heap[k], largest)
    if is_kept:
        _replace_top(heap, k, wide, own, largest)
    return is_kept


@jit_inline
def _may_beat(value: float, top: float, largest: bool) -> bool:
    """Whether `value` may beat the earlier `top`. A NaN on either side leaves that open."""
    return not (value <= top if largest else value >= top)


@jit_inline
def _is_full(heap: Input) -> bool:
    return heap[len(heap) // 2] < VACANT


@jit
def offer_rows(heaps: Output, data: Input, largest: bool) -> None:
    """Offer each row of `data` to its heap."""
    for line in range(len(data)):
        heap = heaps[line]
        seen = np.int64(heap[-1])
        for start in range(0, data.shape[1], _RUN):
            run, top, count = data[line, start : start + _RUN], data.dtype.type(heap[0]), 0
            for at in range(len(run)):
                count = np.int32(count + _may_beat(run[at], top, largest))
            if count or not _is_full(heap):
                for at in range(len(run)):
                    if _may_beat(run[at], top, largest) or not _is_full(heap):
                        _offer(heap, run[at], seen + start + at, largest)
                        top = data.dtype.type(heap[0])


@jit
def offer_columns(heaps: Output, data: Input, largest: bool) -> None:
    """Offer each column of each matrix in `data` to its heap."""
    height, width = data.shape[1:]
    tops = np.empty(width, data.dtype)
    for matrix in range(len(data)):
        own = heaps[matrix * width : (matrix + 1) * width]
        seen = np.int64(own[0, -1])
        for column in range(width):
            tops[column] = own[column, 0]
        for row in range(height):
            is_filling = seen + row < heaps.shape[1] // 2
            for start in range(0, width, _RUN):
                run, near, count = data[matrix, row, start : start + _RUN], tops[start:], 0
                for at in range(len(run)):
                    count = np.int32(count + _may_beat(run[at], near[at], largest))
                if count or is_filling:
                    for at in range(len(run)):
                        if is_filling or _may_beat(run[at], near[at], largest):
                            _offer(own[start + at], run[at], seen + row, largest)
                            near[at] = own[start + at, 0]


@jit_helper
def _offer_zeros(heap: Output, stop: int, largest: bool) -> None:
    """Offer zeros up to the position `stop`. Once one is not kept, no later one would be."""
    for place in range(np.int64(heap[-1]), stop):
        if not _offer(heap, 0, place, largest):
            break
    heap[-1] = stop


@jit
def offer_entries(heaps: Output, lines: Input, places: Input, values: Input, largest: bool) -> None:
    """Offer entries whose places ascend in each line, and the zeros before them."""
    for at in range(len(values)):
        heap = heaps[lines[at]]
        _offer_zeros(heap, places[at], largest)
        _offer(heap, values[at], places[at], largest)
        heap[-1] = places[at] + 1


@jit
def offer_last_zeros(heaps: Output, size: int, largest: bool) -> None:
    """Offer each line the zeros between its last entry and `size`."""
    for line in range(len(heaps)):
        _offer_zeros(heaps[line], size, largest)


@jit
def merge_heaps(heaps: Output, later: Input, largest: bool) -> None:
    """Offer each heap the elements of the one in `later`."""
    k = heaps.shape[1] // 2
    for line in range(len(heaps)):
        heap, other = heaps[line], later[line]
        for at in range(k):
            if other[k + at] < VACANT:
                _offer(heap, other[at], heap[-1] + other[k + at], largest)
        heap[-1] += other[-1]


@jit
def sort_heaps(heaps: Output, largest: bool) -> None:
    """Sort each heap, with the best first."""
    k = heaps.shape[1] // 2
    for line in range(len(heaps)):
        heap = heaps[line]
        for last in range(k - 1, 0, -1):
            value, place = heap[last], heap[k + last]
            heap[last], heap[k + last] = heap[0], heap[k]
            _replace_top(heap, last, value, place, largest)
