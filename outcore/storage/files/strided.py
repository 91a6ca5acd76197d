"""Reading a strided box of a file into an array, with few requests and few copies.

The file is never mapped, because touching the map of a file that was cut short kills the process.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from outcore.base import buffers
from outcore.base.regions import Shape, boxes, ceil_div, index, whole
from outcore.base.units import MiB
from outcore.storage.files.location import FillRequest, RangeReader

_MOST_REQUESTS = 4096  # Each request is a few Python objects, which take memory too.
_LONGEST_REQUEST = 1024 * MiB  # The system cuts longer reads short.


class Medium(NamedTuple):
    """How a file is best read."""

    latency: int  # One more request takes as long as copying this many bytes.
    window: int  # Bytes that cannot land in place pass through a buffer of this size.
    in_place: bool  # If true, a request can fill the caller's array with no copy.


def measure_span(shape: Shape, steps: Shape, itemsize: int) -> int:
    """Count the bytes from a box's lowest element to the end of its highest."""
    return itemsize + sum((size - 1) * abs(step) for size, step in zip(shape, steps, strict=True))


def estimate_fetch(shape: Shape, strides: Shape, itemsize: int, medium: Medium) -> tuple[int, int]:
    """Count the bytes and the requests that `read_strided` takes for a box of a remote file."""
    axes = sorted((a for a, size in enumerate(shape) if size > 1), key=lambda a: -abs(strides[a]))
    sizes, steps = tuple(shape[a] for a in axes), tuple(strides[a] for a in axes)
    choices = [
        (math.prod(sizes[:outer]), measure_span(sizes[outer:], steps[outer:], itemsize))
        for outer in range(len(axes) + 1)
    ]
    pieces, span = min(choices, key=lambda each: each[0] * (medium.latency + each[1]))
    return pieces * span, pieces * ceil_div(span, medium.window)


def read_strided(
    file: RangeReader, out: np.ndarray, dtype: np.dtype, first: int, strides: Shape, medium: Medium
) -> None:
    """Fill `out` with the elements from byte `first` on. Raise EOFError if the file is short."""
    steps = zip(out.shape, out.strides, strides, strict=True)
    is_alike = out.dtype == dtype and all(n == 1 or ours == theirs for n, ours, theirs in steps)
    if medium.in_place and is_alike and out.flags.forc and out.nbytes <= _LONGEST_REQUEST:
        _fill(file, [(first, [out.ravel("K").view(np.uint8)])])
    else:
        _ReadPlan(out, dtype, first, strides, medium).run(file)


class _ReadPlan:
    """The requests that fill `out`, whose axes are put in the file's order.

    There is one request for each position along the `outer` axes, and it spans all the others.
    """

    def __init__(
        self, out: np.ndarray, dtype: np.dtype, first: int, strides: Shape, medium: Medium
    ) -> None:
        axes = sorted(range(out.ndim), key=lambda a: (out.shape[a] > 1, -abs(strides[a])))
        flips: Any = *(slice(None, None, -1 if step < 0 else 1) for step in strides), ...
        self.out, self.dtype, self.medium = out[flips].transpose(axes).squeeze(), dtype, medium
        self.steps = tuple(abs(strides[axis]) for axis in axes if out.shape[axis] > 1)
        self.start = first + sum(
            min(0, (n - 1) * s) for n, s in zip(out.shape, strides, strict=True)
        )
        self.outer = min(range(self.out.ndim + 1), key=self._estimate)

    def _estimate(self, outer: int) -> int:
        span = measure_span(self.out.shape[outer:], self.steps[outer:], self.dtype.itemsize)
        copied = 0 if self._lands_in_place(outer) else self.out.nbytes
        return math.prod(self.out.shape[:outer]) * (self.medium.latency + span) + copied

    def _lands_in_place(self, outer: int) -> bool:
        corner: Any = *(0,) * outer, ...
        piece = self.out[corner]
        is_alike = piece.dtype == self.dtype and piece.strides == self.steps[outer:]
        return self.medium.in_place and is_alike and piece.flags.c_contiguous and piece.ndim > 0

    def run(self, file: RangeReader) -> None:
        in_place, window = self._lands_in_place(self.outer), self.medium.window
        if self.outer and not self.medium.in_place:
            window //= 2  # Several replies are copied into one buffer, so they are held twice.
        box = self._fit_box(_LONGEST_REQUEST if in_place else window)
        for part in boxes(whole(self.out.shape), box):
            target = self.out[index(part)]
            start = self.start + sum(s.start * n for s, n in zip(part, self.steps, strict=True))
            offsets = list_offsets(start, target.shape[: self.outer], self.steps[: self.outer])
            if in_place:
                _fill(file, zip(offsets, zip(_split_bytes(target, self.outer)), strict=True))
            else:
                target[...] = self._fetch(file, offsets, target.shape)

    def _fetch(self, file: RangeReader, offsets: list[int], shape: Shape) -> np.ndarray:
        outer, inner = shape[: self.outer], self.steps[self.outer :]
        span = measure_span(shape[self.outer :], inner, self.dtype.itemsize)
        if len(offsets) > 1:
            held = buffers.empty((len(offsets), span), np.uint8)
            _fill(file, zip(offsets, zip(held), strict=True))
        elif (held := file.read(offsets[0], span)).size < span:
            raise EOFError
        strides = *held.reshape(*outer, span).strides[:-1], *inner
        return np.ndarray(shape, self.dtype, held, 0, strides)

    def _fit_box(self, window: int) -> Shape:
        """Grow a box from the innermost axis while its requests fit in `window` bytes."""
        box, span, requests = list(self.out.shape), self.dtype.itemsize, 1
        for axis in reversed(range(len(box))):
            if axis >= self.outer:
                box[axis] = min(box[axis], max(0, window - span) // max(1, self.steps[axis]) + 1)
                span += (box[axis] - 1) * self.steps[axis]
            else:
                box[axis] = min(box[axis], max(1, min(window // span, _MOST_REQUESTS) // requests))
                requests *= box[axis]
        return tuple(box)


def list_offsets(start: int, shape: Shape, steps: Shape) -> list[int]:
    """List the offset of each position in a box, in C order."""
    offsets = [start]
    for size, step in zip(shape, steps, strict=True):
        offsets = [offset + at * step for offset in offsets for at in range(size)]
    return offsets


def _split_bytes(array: np.ndarray, outer: int) -> Iterator[np.ndarray]:
    """Yield the bytes at each position along the `outer` axes. The others must be contiguous."""
    rows = array.reshape(*(array.shape[:outer] or (1,)), -1).view(np.uint8)
    for position in np.ndindex(rows.shape[:-2]):
        yield from rows[position]


def _fill(file: RangeReader, requests: Iterable[FillRequest]) -> None:
    if not all(file.fill(requests)):
        raise EOFError
