"""Reductions and scans over segments of rows: four templates, each bound to several reductions."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, Concatenate, ParamSpec

import numpy as np

from outcore.api.core.conversion import TensorLike, as_integer, as_nodes
from outcore.api.core.options import RunOptions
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

_Arguments = ParamSpec("_Arguments")

_SHARED_TEXT = """\
The data is converted to `dtype`, which by default is its own. But booleans give int64 sums and
products, and integers a float64 mean. An integer result that does not fit is an error. Partial
products never overflow, so the tiling does not matter.

A reduction gives 1 as the product for an id that does not occur, and otherwise 0. `skipna` leaves
out NaN, and the mean, minimum or maximum of no number is then NaN.

A scan starts from the last row if `reverse`. With `exclusive`, a running sum or product leaves out
the row itself. With `skipna`, a NaN stays in its own row and reaches no other, as in pandas."""


def read_last_id(ids: Node) -> int:
    """Read the last id at once, because the result's shape depends on it."""
    readable = all(
        isinstance(each, Fused) or (isinstance(each, Leaf) and isinstance(each.data, Source))
        for each in fused_behind(ids)
    )
    options: RunOptions = {"client": False, "progress": False, "report": False} if readable else {}
    return int(Tensor(getitem(ids, -1)).compute(**options))


def as_count(count: Any, op: str) -> int:
    """Check `num_segments`, which is computed now if it is a tensor."""
    return as_integer(
        count.compute() if isinstance(count, Tensor) else count, op, "num_segments", 0
    )


def _check_options(op: str, skipna: Any, dtype: Any) -> tuple[bool, np.dtype | None]:
    if skipna not in (True, False):
        raise InvalidArgumentError(f"{op}: skipna is {skipna!r}; give True or False")
    return skipna, None if dtype is None else as_dtype(dtype, op)


def _check_exclusive(op: str, reduction: Reduction, exclusive: bool) -> None:
    if exclusive and reduction not in (SUM, PROD):
        raise InvalidArgumentError(f"{op}: the first row would have no value; leave out exclusive")


def segment_reduce(
    reduction: Reduction,
    data: TensorLike,
    ids: TensorLike,
    num_segments: int | None = None,
    *,
    skipna: bool = False,
    dtype: Any = None,
) -> Tensor:
    """Reduce the rows that share an id. `ids` are sorted, one for each row.

    Without `num_segments` the last id is read at once, since the shape depends on it.

    >>> oc.segment_sum([2, 3, 4], [0, 0, 2]).compute().tolist()
    [5, 0, 4]
    """
    rows, labels = as_nodes(op := f"segment_{reduction.name}", data, ids)

    def apply(each: Reduction, x: Node) -> Node:
        return sorted_segments(each, x, labels, num_segments, read_last_id, wraps=False)

    options = _check_options(op, skipna, dtype)
    return Tensor(reduce_with_options(op, apply, reduction, rows, *options))


def unsorted_segment_reduce(
    reduction: Reduction,
    data: TensorLike,
    ids: TensorLike,
    num_segments: int,
    *,
    skipna: bool = False,
    dtype: Any = None,
) -> Tensor:
    """Reduce the rows that share an id. `ids` are in any order, and a negative one drops its row.

    >>> oc.unsorted_segment_sum([2, 3, 4], [1, -1, 1], 2).compute().tolist()
    [0, 6]
    """
    count = as_count(num_segments, op := f"unsorted_segment_{reduction.name}")
    rows, labels = as_nodes(op, data, ids)

    def apply(each: Reduction, x: Node) -> Node:
        return unsorted_segments(each, x, labels, count, wraps=False)

    options = _check_options(op, skipna, dtype)
    return Tensor(reduce_with_options(op, apply, reduction, rows, *options))


def segment_scan(
    reduction: Reduction,
    data: TensorLike,
    ids: TensorLike,
    *,
    reverse: bool = False,
    exclusive: bool = False,
    skipna: bool = False,
    dtype: Any = None,
) -> Tensor:
    """Give each row the result so far over the rows that share its id. `ids` are sorted.

    >>> oc.segment_cumsum([3, 2, 4, 5], [0, 0, 1, 1]).compute().tolist()
    [3, 5, 4, 9]
    """
    rows, labels = as_nodes(op := f"segment_cum{reduction.name}", data, ids)
    _check_exclusive(op, reduction, exclusive)

    def apply(each: Reduction, x: Node) -> Node:
        return scan(each, x, labels, reverse, exclusive)

    return Tensor(scan_with_options(op, apply, reduction, rows, *_check_options(op, skipna, dtype)))


def unsorted_segment_scan(
    reduction: Reduction,
    data: TensorLike,
    ids: TensorLike,
    num_segments: int,
    *,
    reverse: bool = False,
    exclusive: bool = False,
    skipna: bool = False,
    dtype: Any = None,
) -> Tensor:
    """Give each row the result so far over the rows that share its id. `ids` are in any order.

    A row with a negative id belongs to no segment. Its result is NaN, or 0 for integers.

    >>> oc.unsorted_segment_cumsum([2, 3, 4, 1], [1, 0, 1, 0], 2).compute().tolist()
    [2, 3, 6, 4]
    """
    count = as_count(num_segments, op := f"unsorted_segment_cum{reduction.name}")
    rows, labels = as_nodes(op, data, ids)
    _check_exclusive(op, reduction, exclusive)

    def apply(each: Reduction, x: Node) -> Node:
        return unsorted_scan(each, x, labels, count, reverse, exclusive)

    return Tensor(scan_with_options(op, apply, reduction, rows, *_check_options(op, skipna, dtype)))


def bind(
    template: Callable[Concatenate[Reduction, _Arguments], Tensor],
    reduction: Reduction,
    result: str,
    details: str = _SHARED_TEXT,
) -> Callable[_Arguments, Tensor]:
    """Return the public function for one reduction. `result` is what the example gives with it."""

    def function(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> Tensor:
        return template(reduction, *arguments, **keywords)

    word = reduction.name
    name = template.__name__.lstrip("_").replace("reduce", word).replace("Reduce", word.title())
    function.__name__ = function.__qualname__ = name.replace("scan", f"cum{word}")
    function.__module__ = template.__module__
    function.__signature__ = inspect.signature(partial(template, reduction))  # type: ignore[attr-defined]
    if text := inspect.getdoc(template):  # `python -OO` drops docstrings.
        summary, example = text.split(">>> ")
        call = example.splitlines()[0].replace("sum", word).replace("Sum", word.title())
        function.__doc__ = f"{summary}{details}\n\n>>> {call}\n{result}\n"
    return function


segment_prod = bind(segment_reduce, PROD, "[6, 1, 4]")
segment_sum = bind(segment_reduce, SUM, "[5, 0, 4]")
segment_mean = bind(segment_reduce, MEAN, "[2.5, 0.0, 4.0]")
segment_min = bind(segment_reduce, MIN, "[2, 0, 4]")
segment_max = bind(segment_reduce, MAX, "[3, 0, 4]")

unsorted_segment_prod = bind(unsorted_segment_reduce, PROD, "[1, 8]")
unsorted_segment_sum = bind(unsorted_segment_reduce, SUM, "[0, 6]")
unsorted_segment_mean = bind(unsorted_segment_reduce, MEAN, "[0.0, 3.0]")
unsorted_segment_min = bind(unsorted_segment_reduce, MIN, "[0, 2]")
unsorted_segment_max = bind(unsorted_segment_reduce, MAX, "[0, 4]")

segment_cumprod = bind(segment_scan, PROD, "[3, 6, 4, 20]")
segment_cumsum = bind(segment_scan, SUM, "[3, 5, 4, 9]")
segment_cummin = bind(segment_scan, RUNNING_MIN, "[3, 2, 4, 4]")
segment_cummax = bind(segment_scan, RUNNING_MAX, "[3, 3, 4, 5]")

unsorted_segment_cumprod = bind(unsorted_segment_scan, PROD, "[2, 3, 8, 3]")
unsorted_segment_cumsum = bind(unsorted_segment_scan, SUM, "[2, 3, 6, 4]")
unsorted_segment_cummin = bind(unsorted_segment_scan, RUNNING_MIN, "[2, 3, 2, 1]")
unsorted_segment_cummax = bind(unsorted_segment_scan, RUNNING_MAX, "[2, 3, 4, 3]")
