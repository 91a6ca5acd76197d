"""Reductions and scans over segments of rows."""

from __future__ import annotations

from outcore.api.conversion import TensorLike, as_integer, as_nodes
from outcore.api.tensor import Tensor
from outcore.graph.array.indexing import getitem
from outcore.graph.core.materialize import fused_behind
from outcore.graph.core.node import Fused, Leaf, Node
from outcore.graph.segments.op import sorted_segments, unsorted_segments
from outcore.graph.segments.scan import scan
from outcore.kernels.reductions.declared import MAX, MEAN, MIN, PROD, SUM, Reduction
from outcore.storage.source import Source


def _read_last_id(ids: Node) -> int:
    """Read the last id at once, because the result's shape depends on it."""
    readable = all(
        isinstance(each, Fused) or (isinstance(each, Leaf) and isinstance(each.data, Source))
        for each in fused_behind(ids)
    )
    options = {"client": False, "progress": False, "report": False} if readable else {}
    return int(Tensor(getitem(ids, -1)).compute(**options))


def reduce_sorted(
    reduction: Reduction,
    data: TensorLike,
    ids: TensorLike,
    count: int | None = None,
    *,
    warns: bool = True,
) -> Tensor:
    """Reduce over sorted ids. Without `warns`, integers wrap around silently, as in TensorFlow."""
    rows, labels = as_nodes(f"segment_{reduction.name}", data, ids)
    return Tensor(sorted_segments(reduction, rows, labels, count, _read_last_id, warns))


def reduce_unsorted(
    reduction: Reduction, data: TensorLike, ids: TensorLike, count: int, *, warns: bool = True
) -> Tensor:
    """Do as `reduce_sorted`, with ids in any order."""
    op = f"unsorted_segment_{reduction.name}"
    count = as_integer(
        count.compute() if isinstance(count, Tensor) else count, op, "num_segments", 0
    )
    rows, labels = as_nodes(op, data, ids)
    return Tensor(unsorted_segments(reduction, rows, labels, count, warns))


def segment_prod(data: TensorLike, ids: TensorLike, num_segments: int | None = None) -> Tensor:
    """The product of the rows that share an id, and 1 for an id that does not occur.

    `ids` are sorted, one for each row. Without `num_segments` the last id is read at once, since
    the shape depends on it. Partial products never overflow, so the tiling does not matter.
    The result has the data's dtype. An integer that does not fit wraps around, with a warning.

    >>> oc.segment_prod([2, 3, 4], [0, 0, 2]).compute()
    array([6, 1, 4])
    """
    return reduce_sorted(PROD, data, ids, num_segments)


def segment_sum(data: TensorLike, ids: TensorLike, num_segments: int | None = None) -> Tensor:
    """As `segment_prod`, with sums, and 0 for an id that does not occur.

    >>> oc.segment_sum([2, 3, 4], [0, 0, 2]).compute()
    array([5, 0, 4])
    """
    return reduce_sorted(SUM, data, ids, num_segments)


def segment_mean(data: TensorLike, ids: TensorLike, num_segments: int | None = None) -> Tensor:
    """As `segment_sum`, with means. As in TensorFlow, that of integers is cut toward zero.

    >>> oc.segment_mean([2.0, 3.0, 4.0], [0, 0, 2]).compute()
    array([2.5, 0. , 4. ])
    """
    return reduce_sorted(MEAN, data, ids, num_segments)


def segment_min(data: TensorLike, ids: TensorLike, num_segments: int | None = None) -> Tensor:
    """As `segment_sum`, with minima.

    >>> oc.segment_min([2, 3, 4], [0, 0, 2]).compute()
    array([2, 0, 4])
    """
    return reduce_sorted(MIN, data, ids, num_segments)


def segment_max(data: TensorLike, ids: TensorLike, num_segments: int | None = None) -> Tensor:
    """As `segment_sum`, with maxima.

    >>> oc.segment_max([2, 3, 4], [0, 0, 2]).compute()
    array([3, 0, 4])
    """
    return reduce_sorted(MAX, data, ids, num_segments)


def unsorted_segment_prod(data: TensorLike, ids: TensorLike, num_segments: int) -> Tensor:
    """As `segment_prod`, with ids in any order. A negative id drops its row.

    >>> oc.unsorted_segment_prod([2, 3, 4], [1, -1, 1], 2).compute()
    array([1, 8])
    """
    return reduce_unsorted(PROD, data, ids, num_segments)


def unsorted_segment_sum(data: TensorLike, ids: TensorLike, num_segments: int) -> Tensor:
    """As `unsorted_segment_prod`, with sums.

    >>> oc.unsorted_segment_sum([2, 3, 4], [1, -1, 1], 2).compute()
    array([0, 6])
    """
    return reduce_unsorted(SUM, data, ids, num_segments)


def segment_cumprod(
    data: TensorLike, ids: TensorLike, *, reverse: bool = False, exclusive: bool = False
) -> Tensor:
    """The running product within each segment of sorted `ids`, from its first row or its last.

    >>> oc.segment_cumprod([2, 3, 4, 5], [0, 0, 1, 1]).compute()
    array([ 2,  6,  4, 20])
    """
    rows, labels = as_nodes("segment_cumprod", data, ids)
    return Tensor(scan(PROD, rows, labels, reverse, exclusive, warns=True))


def segment_cumsum(
    data: TensorLike, ids: TensorLike, *, reverse: bool = False, exclusive: bool = False
) -> Tensor:
    """As `segment_cumprod`, with sums. With `exclusive`, each row leaves itself out.

    >>> oc.segment_cumsum([2, 3, 4, 5], [0, 0, 1, 1], reverse=True).compute()
    array([5, 3, 9, 5])
    """
    rows, labels = as_nodes("segment_cumsum", data, ids)
    return Tensor(scan(SUM, rows, labels, reverse, exclusive, warns=True))
