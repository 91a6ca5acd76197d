"""Compiled loops on the states of `ranking.py`. A row of `heaps` is a heap with its worst on top.

Few elements of a long line beat the top, so runs of them are first compared with it in vectors.
"""

import numpy as np

from outcore.kernels.jit.compile import Input, Output, jit, jit_helper, jit_inline

_RUN = 64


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
def _any_may_beat(data: Input, start: int, size: int, top: float, largest: bool) -> bool:
    # With unsigned indices and no branch, these loops become vector instructions.
    first, found = np.uint64(start), False
    if largest:
        for at in range(np.uint64(size)):
            found |= _may_beat(data[first + at], top, True)
    else:
        for at in range(np.uint64(size)):
            found |= _may_beat(data[first + at], top, False)
    return found


@jit
def offer_rows(heaps: Output, data: Input, largest: bool) -> None:
    """Offer each row of `data` to its heap."""
    flat, width, k = data.reshape(-1), data.shape[1], heaps.shape[1] // 2
    for line in range(len(data)):
        first, seen = line * width, np.int64(heaps[line, -1])
        filling = min(width, max(0, k - seen))
        for at in range(filling):
            _offer(heaps[line], flat[first + at], seen + at, largest)
        top = data.dtype.type(heaps[line, 0])
        if not _any_may_beat(flat, first + filling, width - filling, top, largest):
            continue
        for start in range(filling, width, _RUN):
            size = min(_RUN, width - start)
            if _any_may_beat(flat, first + start, size, top, largest):
                for at in range(start, start + size):
                    if _may_beat(flat[first + at], top, largest):
                        _offer(heaps[line], flat[first + at], seen + at, largest)
                        top = data.dtype.type(heaps[line, 0])


@jit_inline
def _any_may_beat_its_own(data: Input, start: int, tops: Input, run: range, largest: bool) -> bool:
    first, found = np.uint64(start), False
    if largest:
        for at in range(np.uint64(run.start), np.uint64(run.stop)):
            found |= _may_beat(data[first + at], tops[at], True)
    else:
        for at in range(np.uint64(run.start), np.uint64(run.stop)):
            found |= _may_beat(data[first + at], tops[at], False)
    return found


@jit
def offer_columns(heaps: Output, data: Input, largest: bool) -> None:
    """Offer each column of each matrix in `data` to its heap."""
    flat, (height, width), k = data.reshape(-1), data.shape[1:], heaps.shape[1] // 2
    tops = np.empty(width, data.dtype)
    for matrix in range(len(data)):
        own = heaps[matrix * width : (matrix + 1) * width]
        seen = np.int64(own[0, -1])
        for at in range(width):
            tops[at] = own[at, 0]
        for row in range(height):
            first, is_filling = (matrix * height + row) * width, seen + row < k
            for start in range(0, width, _RUN):
                run = range(start, min(start + _RUN, width))
                if is_filling or _any_may_beat_its_own(flat, first, tops, run, largest):
                    for at in run:
                        if is_filling or _may_beat(flat[first + at], tops[at], largest):
                            _offer(own[at], flat[first + at], seen + row, largest)
                            tops[at] = own[at, 0]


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
            if other[k + at] < other[-1]:  # Otherwise the place is vacant.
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
