"""Reductions and scans over segments of rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from outcore.api.conversion import TensorLike, as_integer, as_nodes
from outcore.api.tensor import Tensor
from outcore.base.dtypes import as_dtype
from outcore.base.errors import InvalidArgumentError
from outcore.graph.array.indexing import getitem
from outcore.graph.core.materialize import fused_behind
from outcore.graph.core.node import Fused, Leaf, Node
from outcore.graph.segments.missing import reduce_with_options, scan_with_options
from outcore.graph.segments.op import sorted_segments, unsorted_segments
from outcore.graph.segments.scan import scan, unsorted_scan
from outcore.kernels.reductions.declared import (
    MAX,
    MEAN,
    MIN,
    PROD,
    RUNNING_MAX,
    RUNNING_MIN,
    SUM,
    Reduction,
)
from outcore.storage.source import Source


def _read_last_id(ids: Node) -> int:
    """Read the last id at once, because the result's shape depends on it."""
    readable = all(
        isinstance(each, Fused) or (isinstance(each, Leaf) and isinstance(each.data, Source))
        for each in fused_behind(ids)
    )
    options = {"client": False, "progress": False, "report": False} if readable else {}
    return int(Tensor(getitem(ids, -1)).compute(**options))


def _as_count(count: Any, op: str) -> int:
    return as_integer(
        count.compute() if isinstance(count, Tensor) else count, op, "num_segments", 0
    )


def reduce_sorted(reduction: Reduction, data: TensorLike, ids: TensorLike) -> Tensor:
    """Reduce over sorted ids as TensorFlow does: the dtype stays, and integers wrap around."""
    rows, labels = as_nodes(f"segment_{reduction.name}", data, ids)
    return Tensor(sorted_segments(reduction, rows, labels, None, _read_last_id, wraps=True))


def reduce_unsorted(reduction: Reduction, data: TensorLike, ids: TensorLike, count: int) -> Tensor:
    """Do as `reduce_sorted`, with ids in any order."""
    op = f"unsorted_segment_{reduction.name}"
    count = _as_count(count, op)
    rows, labels = as_nodes(op, data, ids)
    return Tensor(unsorted_segments(reduction, rows, labels, count, wraps=True))


def _check_options(op: str, skipna: Any, dtype: Any) -> tuple[bool, np.dtype | None]:
    if skipna not in (True, False):
        raise InvalidArgumentError(f"{op}: skipna is {skipna!r}; give True or False")
    return skipna, None if dtype is None else as_dtype(dtype, op)


def _reduce(
    reduction: Reduction, data: TensorLike, ids: TensorLike, count: Any, *options: Any
) -> Tensor:
    op = f"segment_{reduction.name}"
    rows, labels = as_nodes(op, data, ids)

    def apply(each: Reduction, x: Node) -> Node:
        return sorted_segments(each, x, labels, count, _read_last_id, wraps=False)

    return Tensor(reduce_with_options(op, apply, reduction, rows, *_check_options(op, *options)))


def _reduce_unsorted(
    reduction: Reduction, data: TensorLike, ids: TensorLike, count: Any, *options: Any
) -> Tensor:
    op = f"unsorted_segment_{reduction.name}"
    count = _as_count(count, op)
    rows, labels = as_nodes(op, data, ids)

    def apply(each: Reduction, x: Node) -> Node:
        return unsorted_segments(each, x, labels, count, wraps=False)

    return Tensor(reduce_with_options(op, apply, reduction, rows, *_check_options(op, *options)))


def _scan(
    reduction: Reduction, data: TensorLike, ids: TensorLike, order: tuple[bool, bool], *options: Any
) -> Tensor:
    op = f"segment_cum{reduction.name}"
    rows, labels = as_nodes(op, data, ids)

    def apply(each: Reduction, x: Node) -> Node:
        return scan(each, x, labels, *order)

    return Tensor(scan_with_options(op, apply, reduction, rows, *_check_options(op, *options)))


def _scan_unsorted(
    reduction: Reduction,
    data: TensorLike,
    ids: TensorLike,
    count: Any,
    order: tuple[bool, bool],
    *options: Any,
) -> Tensor:
    op = f"unsorted_segment_cum{reduction.name}"
    count = _as_count(count, op)
    rows, labels = as_nodes(op, data, ids)

    def apply(each: Reduction, x: Node) -> Node:
        return unsorted_scan(each, x, labels, count, *order)

    return Tensor(scan_with_options(op, apply, reduction, rows, *_check_options(op, *options)))


def segment_prod(
    data: TensorLike,
    ids: TensorLike,
    num_segments: int | None = None,
    *,
    skipna: bool = False,
    dtype: Any = None,
) -> Tensor:
    """The product of the rows that share an id, and 1 for an id that does not occur.

    `ids` are sorted, one for each row. Without `num_segments` the last id is read at once, since
    the shape depends on it. Partial products never overflow, so the tiling does not matter.
    The data is converted to `dtype`, which by default is its own, or int64 for booleans. An integer
    that does not fit it is an error. `skipna` leaves out NaN.

    >>> oc.segment_prod([2, 3, 4], [0, 0, 2]).compute()
    array([6, 1, 4])
    """
    return _reduce(PROD, data, ids, num_segments, skipna, dtype)


def segment_sum(
    data: TensorLike,
    ids: TensorLike,
    num_segments: int | None = None,
    *,
    skipna: bool = False,
    dtype: Any = None,
) -> Tensor:
    """As `segment_prod`, with sums, and 0 for an id that does not occur.

    >>> oc.segment_sum([2, 3, 4], [0, 0, 2]).compute()
    array([5, 0, 4])
    """
    return _reduce(SUM, data, ids, num_segments, skipna, dtype)


def segment_mean(
    data: TensorLike,
    ids: TensorLike,
    num_segments: int | None = None,
    *,
    skipna: bool = False,
    dtype: Any = None,
) -> Tensor:
    """As `segment_sum`, with means. That of integers is a float64.

    With `skipna`, the mean, minimum or maximum of a segment that has no number is NaN.

    >>> oc.segment_mean([2, 3, 4], [0, 0, 2]).compute()
    array([2.5, 0. , 4. ])
    """
    return _reduce(MEAN, data, ids, num_segments, skipna, dtype)


def segment_min(
    data: TensorLike,
    ids: TensorLike,
    num_segments: int | None = None,
    *,
    skipna: bool = False,
    dtype: Any = None,
) -> Tensor:
    """As `segment_sum`, with minima.

    >>> oc.segment_min([2, 3, 4], [0, 0, 2]).compute()
    array([2, 0, 4])
    """
    return _reduce(MIN, data, ids, num_segments, skipna, dtype)


def segment_max(
    data: TensorLike,
    ids: TensorLike,
    num_segments: int | None = None,
    *,
    skipna: bool = False,
    dtype: Any = None,
) -> Tensor:
    """As `segment_sum`, with maxima.

    >>> oc.segment_max([2, 3, 4], [0, 0, 2]).compute()
    array([3, 0, 4])
    """
    return _reduce(MAX, data, ids, num_segments, skipna, dtype)


def unsorted_segment_prod(
    data: TensorLike, ids: TensorLike, num_segments: int, *, skipna: bool = False, dtype: Any = None
) -> Tensor:
    """As `segment_prod`, with ids in any order. A negative id drops its row.

    >>> oc.unsorted_segment_prod([2, 3, 4], [1, -1, 1], 2).compute()
    array([1, 8])
    """
    return _reduce_unsorted(PROD, data, ids, num_segments, skipna, dtype)


def unsorted_segment_sum(
    data: TensorLike, ids: TensorLike, num_segments: int, *, skipna: bool = False, dtype: Any = None
) -> Tensor:
    """As `unsorted_segment_prod`, with sums.

    >>> oc.unsorted_segment_sum([2, 3, 4], [1, -1, 1], 2).compute()
    array([0, 6])
    """
    return _reduce_unsorted(SUM, data, ids, num_segments, skipna, dtype)


def unsorted_segment_mean(
    data: TensorLike, ids: TensorLike, num_segments: int, *, skipna: bool = False, dtype: Any = None
) -> Tensor:
    """As `segment_mean`, with ids in any order. A negative id drops its row.

    >>> oc.unsorted_segment_mean([2.0, 3.0, 4.0], [1, -1, 1], 2).compute()
    array([0., 3.])
    """
    return _reduce_unsorted(MEAN, data, ids, num_segments, skipna, dtype)


def unsorted_segment_min(
    data: TensorLike, ids: TensorLike, num_segments: int, *, skipna: bool = False, dtype: Any = None
) -> Tensor:
    """As `segment_min`, with ids in any order. A negative id drops its row.

    >>> oc.unsorted_segment_min([2.0, 3.0, 4.0], [1, -1, 1], 2).compute()
    array([0., 2.])
    """
    return _reduce_unsorted(MIN, data, ids, num_segments, skipna, dtype)


def unsorted_segment_max(
    data: TensorLike, ids: TensorLike, num_segments: int, *, skipna: bool = False, dtype: Any = None
) -> Tensor:
    """As `segment_max`, with ids in any order. A negative id drops its row.

    >>> oc.unsorted_segment_max([2.0, 3.0, 4.0], [1, -1, 1], 2).compute()
    array([0., 4.])
    """
    return _reduce_unsorted(MAX, data, ids, num_segments, skipna, dtype)


def segment_cumprod(
    data: TensorLike,
    ids: TensorLike,
    *,
    reverse: bool = False,
    exclusive: bool = False,
    skipna: bool = False,
    dtype: Any = None,
) -> Tensor:
    """The running product within each segment of sorted `ids`, from its first row or its last.

    With `skipna`, a NaN stays in its own row and reaches no other, as in pandas.

    >>> oc.segment_cumprod([2, 3, 4, 5], [0, 0, 1, 1]).compute()
    array([ 2,  6,  4, 20])
    """
    return _scan(PROD, data, ids, (reverse, exclusive), skipna, dtype)


def segment_cumsum(
    data: TensorLike,
    ids: TensorLike,
    *,
    reverse: bool = False,
    exclusive: bool = False,
    skipna: bool = False,
    dtype: Any = None,
) -> Tensor:
    """As `segment_cumprod`, with sums. With `exclusive`, each row leaves itself out.

    >>> oc.segment_cumsum([2, 3, 4, 5], [0, 0, 1, 1], reverse=True).compute()
    array([5, 3, 9, 5])
    """
    return _scan(SUM, data, ids, (reverse, exclusive), skipna, dtype)


def segment_cummin(
    data: TensorLike,
    ids: TensorLike,
    *,
    reverse: bool = False,
    skipna: bool = False,
    dtype: Any = None,
) -> Tensor:
    """As `segment_cumprod`, with the smallest value so far.

    >>> oc.segment_cummin([2, 1, 4, 5], [0, 0, 1, 1]).compute()
    array([2, 1, 4, 4])
    """
    return _scan(RUNNING_MIN, data, ids, (reverse, False), skipna, dtype)


def segment_cummax(
    data: TensorLike,
    ids: TensorLike,
    *,
    reverse: bool = False,
    skipna: bool = False,
    dtype: Any = None,
) -> Tensor:
    """As `segment_cumprod`, with the largest value so far.

    >>> oc.segment_cummax([2, 1, 4, 5], [0, 0, 1, 1]).compute()
    array([2, 2, 4, 5])
    """
    return _scan(RUNNING_MAX, data, ids, (reverse, False), skipna, dtype)


def unsorted_segment_cumprod(
    data: TensorLike,
    ids: TensorLike,
    num_segments: int,
    *,
    reverse: bool = False,
    exclusive: bool = False,
    skipna: bool = False,
    dtype: Any = None,
) -> Tensor:
    """As `segment_cumprod`, with ids in any order. Each segment is scanned in row order.

    A row with a negative id belongs to no segment. Its result is NaN, or 0 for integers.

    >>> oc.unsorted_segment_cumprod([2, 3, 4, 5], [1, 0, 1, 0], 2).compute()
    array([ 2,  3,  8, 15])
    """
    return _scan_unsorted(PROD, data, ids, num_segments, (reverse, exclusive), skipna, dtype)


def unsorted_segment_cumsum(
    data: TensorLike,
    ids: TensorLike,
    num_segments: int,
    *,
    reverse: bool = False,
    exclusive: bool = False,
    skipna: bool = False,
    dtype: Any = None,
) -> Tensor:
    """As `unsorted_segment_cumprod`, with sums.

    >>> oc.unsorted_segment_cumsum([2, 3, 4, 1], [1, 0, 1, 0], 2).compute()
    array([2, 3, 6, 4])
    """
    return _scan_unsorted(SUM, data, ids, num_segments, (reverse, exclusive), skipna, dtype)


def unsorted_segment_cummin(
    data: TensorLike,
    ids: TensorLike,
    num_segments: int,
    *,
    reverse: bool = False,
    skipna: bool = False,
    dtype: Any = None,
) -> Tensor:
    """As `unsorted_segment_cumprod`, with the smallest value so far.

    >>> oc.unsorted_segment_cummin([2, 3, 4, 1], [1, 0, 1, 0], 2).compute()
    array([2, 3, 2, 1])
    """
    return _scan_unsorted(RUNNING_MIN, data, ids, num_segments, (reverse, False), skipna, dtype)


def unsorted_segment_cummax(
    data: TensorLike,
    ids: TensorLike,
    num_segments: int,
    *,
    reverse: bool = False,
    skipna: bool = False,
    dtype: Any = None,
) -> Tensor:
    """As `unsorted_segment_cumprod`, with the largest value so far.

    >>> oc.unsorted_segment_cummax([2, 3, 4, 1], [1, 0, 1, 0], 2).compute()
    array([2, 3, 4, 3])
    """
    return _scan_unsorted(RUNNING_MAX, data, ids, num_segments, (reverse, False), skipna, dtype)
