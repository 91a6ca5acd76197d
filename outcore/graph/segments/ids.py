"""Checking segment ids."""

from __future__ import annotations

import numpy as np

from outcore.base.dtypes import INTEGERS, NUMERIC, check_dtype
from outcore.base.errors import BudgetError, InvalidArgumentError
from outcore.graph.array.elementwise import cast
from outcore.graph.core.node import Node
from outcore.kernels.reductions.declared import first_descent

ID_DTYPES = (np.dtype("int32"), np.dtype("int64"))
_HUGE_COUNT = 2**34


def convert_ids(op: str, ids: Node) -> Node:
    """Return integer `ids` in a dtype that the compiled loops take."""
    if ids.size:  # An empty list arrives as floats.
        check_dtype(op, "the ids' dtype", ids.dtype, INTEGERS)
    return ids if ids.dtype in ID_DTYPES else cast(ids, ID_DTYPES[1])


def check_row_ids(op: str, data: Node, ids: Node) -> Node:
    """Check that there is one id for each row of `data`, and return the converted ids."""
    check_dtype(op, "the data", data.dtype, NUMERIC)
    if not data.ndim or ids.shape != data.shape[:1]:
        raise InvalidArgumentError(
            f"{op}: the data has shape {data.shape} and the ids {ids.shape}; give a vector with "
            "one id for each row"
        )
    return convert_ids(op, ids)


def check_range(op: str, lowest: int, highest: int, segments: int) -> None:
    """Raise unless the ids from `lowest` to `highest` all name one of the segments."""
    if lowest < 0:
        raise InvalidArgumentError(f"{op}: id {lowest} is negative; ids start from 0")
    if highest >= segments:
        raise InvalidArgumentError(
            f"{op}: id {highest} does not fit {segments} segments; the ids must be below "
            "num_segments and, without it, sorted"
        )


def check_segment_count(op: str, segments: int, rows: int) -> None:
    """Refuse a huge number of segments for a few rows, as when labels are taken for ids."""
    if segments > max(_HUGE_COUNT, 1000 * rows):
        raise BudgetError(
            f"{op}: nearly all of {segments:,} segments would be empty, since there are {rows:,} "
            "rows; number the groups from 0 up with oc.group_ids"
        )


def check_order(op: str, ids: np.ndarray, rows: range | list[int]) -> None:
    """Raise unless `ids`, which were taken from `rows`, are sorted."""
    if (at := first_descent(ids)) >= 0:
        raise InvalidArgumentError(
            f"{op}: the ids are not sorted: row {rows[at]} has id {ids[at]}, after {ids[at - 1]} "
            f"in row {rows[at - 1]}; sort the rows by id, or use an unsorted segment op"
        )


def add_next_row(ids: Node, rows: range) -> range:
    """Extend `rows` by one, so that the order is checked across their end too."""
    return range(rows.start, min(rows.stop + 1, ids.size))


def check_unsorted(op: str, ids: np.ndarray, segments: int) -> np.ndarray:
    """Return unsorted `ids`, unless one is too large. Compiled loops rely on that."""
    check_range(op, 0, max(-1, int(ids.max())), segments)
    return ids
