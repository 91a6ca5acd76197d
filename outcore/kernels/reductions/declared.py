"""Reductions that can be computed piece by piece, each declared once.

A *state* is an array of shape `(planes, *shape)`. It may be stored, sliced along its trailing axes
and merged with others, and is rounded to the result's dtype only by `finish`.

A *block* is at most 2**15 elements (256 KiB as float64), or one row if that is longer.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from outcore.base import buffers, dtypes
from outcore.base.errors import InvalidArgumentError, UnsupportedError
from outcore.base.regions import band, boxes, index, whole
from outcore.kernels.reductions import finishers
from outcore.kernels.reductions import state as accumulators
from outcore.kernels.reductions.state import Accumulator, Planes

_BLOCK = 2**15


@dataclass(frozen=True)
class Reduction:
    """A rule for accumulating data of any dtype, and for turning the state into a result."""

    name: str
    accumulator: Callable[[np.dtype], Accumulator]
    finisher: Callable[[np.ndarray, np.ndarray], None]
    counted: bool = False  # Whether a last plane counts the elements.
    takes_complex: bool = True

    def state_type(self, dtype: np.dtype) -> tuple[int, np.dtype]:
        """Return the number of planes and the dtype of the state for data of `dtype`."""
        dtype = np.dtype(dtype)
        if not self.takes_complex and dtype.kind == "c":
            dtypes.check_dtype(self.name, "the data", dtype, dtypes.REAL)
        accumulator = self.accumulator(dtype)
        return len(accumulator.neutral) + self.counted, accumulator.dtype

    def start(self, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        """Return the state of no data."""
        planes, state_dtype = self.state_type(dtype)
        state = buffers.empty((planes, *shape), state_dtype)
        neutrals = *self.accumulator(state_dtype).neutral, 0
        for plane in range(planes):
            state[plane] = neutrals[plane]
        return state

    def absorb_rows(self, state: np.ndarray, data: np.ndarray, ids: np.ndarray, first: int) -> None:
        """Add row `r` of `data` to segment `ids[r] - first`, or drop it if that is out of range.

        `state` is `(planes, segments, columns)`. This allocates a block of data and of ids if
        they are strided or need converting (16-bit floats, ANY, ALL), and otherwise nothing.
        """
        from outcore.kernels.reductions import loops, unsorted_loops

        _check_rows(self.name, data, ids)
        self._check_state(state, (*state.shape[1:2], data.shape[1]), data.dtype)
        if not data.size or not state.size:
            return
        columns = data.shape[1]
        target = state if _has_contiguous_rows(state) else np.ascontiguousarray(state)
        name, plain = self.accumulator(data.dtype).name, _view_bools_as_bytes(target)
        for block, block_ids in _prepare_inputs(data, ids, state.dtype):
            if columns == 1 and _are_scattered(block_ids):
                loop = unsorted_loops.make_scattered_absorber(
                    name, int(self.counted), _is_real_product(name, state)
                )
                loop(plain, block[:, 0], block_ids, first)
            elif columns == 1:
                loops.make_column_absorber(name, int(self.counted))(
                    plain, block[:, 0], block_ids, first
                )
            else:
                loop = loops.make_row_absorber(name, int(self.counted), loops.choose_lanes(columns))
                loop(plain, block, block_ids, first)
        if target is not state:
            state[...] = target

    @np.errstate(all="ignore")
    def absorb_axes(self, state: np.ndarray, data: np.ndarray, axes: Sequence[int]) -> None:
        """Add `data`, reduced over `axes`, to a state of shape `(planes, *remaining axes)`.

        This allocates a second state, and up to two copies of `data`.
        Only a product that leaves float64's range needs Numba. It may then take a copy of `data`,
        and four more bytes for each element.
        """
        axes = tuple(sorted(axis % data.ndim for axis in axes))
        kept = tuple(axis for axis in range(data.ndim) if axis not in axes)
        self._check_state(state, tuple(data.shape[axis] for axis in kept), data.dtype)
        if not data.size:
            return
        accumulator = self.accumulator(data.dtype)
        try:
            partial = accumulator.reduce_array(data, axes)
        except FloatingPointError:
            partial = tuple(self._reduce_as_segments(data, axes, kept)[:, np.newaxis])
        _merge(accumulator, state, partial)
        if self.counted:
            state[-1:] += data.size // state[:1].size

    @np.errstate(all="ignore")
    def merge(self, state: np.ndarray, other: np.ndarray) -> None:
        """Add `other` to `state`, in place. This allocates a few blocks."""
        planes = tuple(np.broadcast_to(other, state.shape)[:, np.newaxis])
        _merge(self.accumulator(state.dtype), state, planes)
        if self.counted:
            state[-1:] += other[-1:]

    @np.errstate(all="ignore")
    def finish(self, state: np.ndarray, out: np.ndarray) -> None:
        """Write the result into `out`, rounding or wrapping once. This allocates a few blocks."""
        if state.shape[1:] != out.shape:
            raise InvalidArgumentError(
                f"{self.name}: a state of shape {state.shape} cannot fill shape {out.shape}"
            )
        if not out.ndim:
            state, out = state[:, np.newaxis], out[np.newaxis]
        for block in _cut_blocks(out.shape):
            self.finisher(state[:, *block], out[block])

    def scan(
        self,
        data: np.ndarray,
        ids: np.ndarray,
        carry: np.ndarray | None,
        *,
        reverse: bool,
        exclusive: bool,
    ) -> np.ndarray:
        """Return the running state of each row within its segment, as `(planes, rows, columns)`.

        The first segment visited starts from `carry`, a `(planes, columns)` state. Beside the
        result, this allocates a copy of `data` if that needs converting or has strided rows.
        """
        from outcore.kernels.reductions import loops

        if self.counted:
            raise UnsupportedError(f"{self.name}: only sums and products have a scan")
        _check_rows(self.name, data, ids)
        columns = data.shape[1]
        carry = self.start((columns,), data.dtype) if carry is None else np.array(carry, order="C")
        self._check_state(carry, (columns,), data.dtype)
        states = buffers.empty((len(carry), *data.shape), carry.dtype)
        if data.size:
            name, out = self.accumulator(data.dtype).name, _view_bools_as_bytes(states)
            if not _is_loop_ready(data, carry.dtype):
                data = _convert(data, carry.dtype)
            data, ids = _view_bools_as_bytes(data), np.require(ids, _id_dtype(ids), "A")
            if reverse:
                out, data, ids = out[:, ::-1], data[::-1], ids[::-1]
            loop = loops.make_scanner(name, loops.choose_lanes(columns))
            loop(out, data, ids, _view_bools_as_bytes(carry), exclusive)
        return states

    def scan_unsorted(
        self, table: np.ndarray, data: np.ndarray, ids: np.ndarray, exclusive: bool
    ) -> np.ndarray:
        """Do as `scan`, with the state of each segment in `table`, which is updated.

        `table` is `(planes, segments, columns)`. A row whose id is outside it gets an empty state.
        """
        from outcore.kernels.reductions import loops, unsorted_loops

        _check_rows(self.name, data, ids)
        self._check_state(table, (*table.shape[1:2], data.shape[1]), data.dtype)
        states = buffers.empty((len(table), *data.shape), table.dtype)
        name, lanes = self.accumulator(data.dtype).name, loops.choose_lanes(data.shape[1])
        if not _is_loop_ready(data, table.dtype):
            data = _convert(data, table.dtype)
        is_plain = _is_real_product(name, table) and lanes == 1 and not exclusive
        loop = unsorted_loops.make_unsorted_scanner(name, lanes, is_plain)
        loop(states, data, np.require(ids, _id_dtype(ids), "A"), table, exclusive)
        return states

    def _check_state(self, state: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> None:
        """The compiled loops trust shapes, and NumPy would broadcast a wrong one."""
        planes, state_dtype = self.state_type(dtype)
        if state.shape != (planes, *shape) or state.dtype != state_dtype:
            raise InvalidArgumentError(
                f"{self.name}: expected a {state_dtype} state of shape {(planes, *shape)}, "
                f"got {state.dtype} of shape {state.shape}"
            )

    def _reduce_as_segments(
        self, data: np.ndarray, axes: tuple[int, ...], kept: tuple[int, ...]
    ) -> np.ndarray:
        state = self.start([data.shape[axis] for axis in kept], data.dtype)
        results = math.prod(state.shape[1:])
        length = data.size // results
        if data.ndim - 1 in axes:
            rows = data.transpose(kept + axes).reshape(-1, 1)
            ids = np.repeat(np.arange(results, dtype=np.int32), length)
            self.absorb_rows(state.reshape(-1, results, 1), rows, ids, 0)
        else:
            rows = data.transpose(axes + kept).reshape(length, results)
            self.absorb_rows(state.reshape(-1, 1, results), rows, np.zeros(length, np.int32), 0)
        return state


SUM = Reduction("sum", accumulators.total, finishers.first_plane)
PROD = Reduction("prod", accumulators.product, finishers.product)
MEAN = Reduction("mean", accumulators.unwrapped_total, finishers.mean, counted=True)
MIN = Reduction(
    "min", accumulators.minimum, finishers.zero_if_empty, counted=True, takes_complex=False
)
MAX = Reduction(
    "max", accumulators.maximum, finishers.zero_if_empty, counted=True, takes_complex=False
)
# A scan has no empty segments, so its minimum and maximum need no count.
RUNNING_MIN = Reduction("min", accumulators.minimum, finishers.first_plane, takes_complex=False)
RUNNING_MAX = Reduction("max", accumulators.maximum, finishers.first_plane, takes_complex=False)
ANY = Reduction("any", accumulators.any_true, finishers.first_plane)
ALL = Reduction("all", accumulators.all_true, finishers.first_plane)
PROD_MANTISSA = Reduction("prod_mantissa", accumulators.scaled_product, finishers.first_plane)
PROD_EXPONENT = Reduction("prod_exponent", accumulators.scaled_product, finishers.exponent)


def is_sum(reduction: object) -> bool:
    """Whether this is a sum, checked or not, which the zeros of a sparse matrix do not change."""
    return isinstance(reduction, Reduction) and reduction.name == "sum"


def first_descent(ids: np.ndarray) -> int:
    """Return the first `i` with `ids[i] < ids[i - 1]`, or -1. This allocates at most 256 KiB."""
    step = 8 * _BLOCK
    for start in range(1, len(ids), step):
        piece = ids[start - 1 : start + step]
        descends = piece[1:] < piece[:-1]
        position = int(descends.argmax())
        if descends[position]:
            return start + position
    return -1


def _is_real_product(name: str, state: np.ndarray) -> bool:
    return name == "scaled_product" and state.dtype.kind == "f"


def _are_scattered(ids: np.ndarray) -> bool:
    """Whether the ids begin in no order, so that looking for runs of equal ones would not pay."""
    return len(ids) > 64 and int(np.count_nonzero(ids[1:65] < ids[:64])) > 16


def _cut_blocks(shape: tuple[int, ...]) -> Iterator[tuple[Any, ...]]:
    if math.prod(shape) <= _BLOCK:
        return iter([(...,)])
    return map(index, boxes(whole(shape), band(shape, _BLOCK)))


def _merge(accumulator: Accumulator, state: np.ndarray, other: Planes) -> None:
    """Merge planes into `state`. They have a first axis of length 1, so that none is 0-D."""
    if len(accumulator.neutral) == 1:
        accumulator.ufunc(state[:1], other[0], out=state[:1])
        return
    for block in _cut_blocks(state.shape[1:]):
        old, new = (tuple(x[:, *block] for x in planes) for planes in (state[:, np.newaxis], other))
        for target, plane in zip(
            old, accumulator.tidy(accumulator.combine(old, new)), strict=False
        ):
            target[...] = plane


def _check_rows(op: str, data: np.ndarray, ids: np.ndarray) -> None:
    if data.ndim != 2 or ids.shape != data.shape[:1]:
        raise InvalidArgumentError(
            f"{op}: expected a matrix and one id a row, got shapes {data.shape} and {ids.shape}"
        )


def _has_contiguous_rows(array: np.ndarray) -> bool:
    return array.flags.aligned and (array.shape[-1] == 1 or array.strides[-1] == array.itemsize)


def _view_bools_as_bytes(array: np.ndarray) -> np.ndarray:
    return array.view(np.uint8) if array.dtype.kind == "b" else array


def _id_dtype(ids: np.ndarray) -> np.dtype:
    return ids.dtype if ids.dtype == np.int32 else np.dtype("int64")


def _loop_dtype(dtype: np.dtype, state_dtype: np.dtype) -> np.dtype:
    """Return the dtype in which the compiled loops read data of `dtype`."""
    if state_dtype.kind == "b" or (state_dtype.kind == "f" and dtype.kind in "biu"):
        return state_dtype
    return dtypes.widen(np.dtype(dtype.type))


def _is_loop_ready(data: np.ndarray, state_dtype: np.dtype) -> bool:
    return data.dtype == _loop_dtype(data.dtype, state_dtype) and _has_contiguous_rows(data)


@np.errstate(all="ignore")
def _convert(data: np.ndarray, state_dtype: np.dtype) -> np.ndarray:
    return _view_bools_as_bytes(np.require(data, _loop_dtype(data.dtype, state_dtype), ["C", "A"]))


def _prepare_inputs(
    data: np.ndarray, ids: np.ndarray, state_dtype: np.dtype
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the data and ids whole if the loops can read them, or else converted in blocks."""
    id_dtype, columns = _id_dtype(ids), data.shape[1]
    ids_ready = ids.dtype == id_dtype and _has_contiguous_rows(ids)
    if ids_ready and _is_loop_ready(data, state_dtype) and (columns > 1 or data.flags.contiguous):
        yield _view_bools_as_bytes(data), ids
        return
    step = max(1, _BLOCK // columns)
    for start in range(0, len(ids), step):
        rows = slice(start, start + step)
        yield _convert(data[rows], state_dtype), np.require(ids[rows], id_dtype, ["C", "A"])
