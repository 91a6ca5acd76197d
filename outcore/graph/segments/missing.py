"""`skipna` and `dtype` for segment ops, as compositions around the plain ops."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from outcore.base.dtypes import INEXACT, REAL, check_dtype, widest
from outcore.base.errors import InvalidArgumentError
from outcore.graph.array.elementwise import FILL_NAN, cast, elementwise, ufunc, where
from outcore.graph.array.integers import convert_exactly
from outcore.graph.array.views import dense, unit_axes
from outcore.graph.core.leaves import Full
from outcore.graph.core.node import Node
from outcore.graph.reductions.op import FLOAT64, INT64
from outcore.kernels.reductions.declared import MEAN, SUM, Reduction

# This applies the plain op with some reduction to some data, over the ids of the call.
Apply = Callable[[Reduction, Node], Node]

_NEUTRAL = {"sum": 0.0, "mean": 0.0, "prod": 1.0, "min": np.inf, "max": -np.inf}


def _fill_missing(x: Node, reduction: Reduction) -> Node:
    return elementwise(FILL_NAN, x, value=_NEUTRAL[reduction.name])


def _apply_as(op: str, apply: Apply, reduction: Reduction, x: Node, dtype: np.dtype | None) -> Node:
    """Apply the op to `x` converted to `dtype`. By default, booleans count as they do in NumPy."""
    is_extreme = reduction.name in ("min", "max")
    if dtype is None:
        dtype = INT64 if x.dtype == bool and not is_extreme else x.dtype
    if dtype.kind == "b" and is_extreme:
        return cast(apply(reduction, cast(cast(x, dtype), np.dtype("uint8"))), dtype)
    return apply(reduction, convert_exactly(x, dtype, op))


def _check_holds_nan(op: str, dtype: np.dtype) -> None:
    if dtype not in INEXACT:
        raise InvalidArgumentError(
            f"{op}: with skipna the result may hold NaN, and dtype is {dtype.name}; give a float"
        )


def reduce_with_options(
    op: str, apply: Apply, reduction: Reduction, x: Node, skipna: bool, dtype: np.dtype | None
) -> Node:
    """Reduce `x`. With `skipna`, the mean, minimum or maximum of no number is NaN."""
    if reduction.name in ("min", "max") and x.dtype.kind == "c":
        check_dtype(op, "the data", x.dtype, REAL)
    if reduction == MEAN and x.dtype not in INEXACT and dtype is None:
        x = cast(x, FLOAT64)
    if not skipna or x.dtype not in INEXACT:
        return _apply_as(op, apply, reduction, x, dtype)
    filled = _fill_missing(x, reduction)
    if not reduction.counted:
        return _apply_as(op, apply, reduction, filled, dtype)
    _check_holds_nan(op, dtype := x.dtype if dtype is None else dtype)
    is_missing = ufunc(np.isnan, x)
    if x.sparse:  # Counting what is missing keeps to the stored entries.
        sizes = apply(SUM, Full(x.shape[:1], FLOAT64, 1))
        gaps = apply(SUM, cast(is_missing, FLOAT64))
        counts = ufunc(np.subtract, unit_axes(sizes, (sizes.size, 1)), gaps)
    else:
        counts = apply(SUM, cast(ufunc(np.logical_not, is_missing), FLOAT64))
    if reduction == MEAN:
        totals = apply(SUM, cast(cast(filled, dtype), widest(dtype)))
        result = ufunc(np.divide, totals, ufunc(np.maximum, counts, 1))
    else:
        result = apply(reduction, cast(filled, dtype))
    return cast(where(ufunc(np.equal, counts, 0), np.nan, result), dtype)


def scan_with_options(
    op: str, apply: Apply, reduction: Reduction, x: Node, skipna: bool, dtype: np.dtype | None
) -> Node:
    """Scan `x`. With `skipna`, a NaN stays in its own row and reaches no other, as in pandas."""
    if not reduction.takes_complex and x.dtype.kind == "c":
        check_dtype(op, "the data", x.dtype, REAL)
    if not skipna or x.dtype not in INEXACT:
        return _apply_as(op, apply, reduction, x, dtype)
    _check_holds_nan(op, dtype := x.dtype if dtype is None else dtype)
    result = apply(reduction, cast(_fill_missing(x, reduction), dtype))
    return cast(where(ufunc(np.isnan, dense(x)), np.nan, result), dtype)
