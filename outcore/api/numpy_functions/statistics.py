"""Reductions and scans beyond the tensor's own methods, and those that skip NaN."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from outcore.api.core.conversion import as_node
from outcore.api.core.expression import Axis, Expression, as_expression
from outcore.api.numpy_functions import shapes
from outcore.api.numpy_functions.matrices import diagonal
from outcore.api.numpy_functions.values import clip, where
from outcore.base.dtypes import INEXACT, as_dtype, real_of, widest
from outcore.base.errors import InvalidArgumentError
from outcore.graph.array.elementwise import FILL_NAN, elementwise
from outcore.graph.array.integers import convert_exactly
from outcore.graph.array.views import normal_axes
from outcore.graph.core.leaves import Full
from outcore.graph.reductions.statistics import add_squares
from outcore.graph.segments.scan import scan
from outcore.graph.selection.positions import locate_extreme
from outcore.kernels.reductions import positions
from outcore.kernels.reductions.declared import PROD, SUM, Reduction
from outcore.kernels.reductions.squares import Squares

Function = Callable[..., Expression]

# This many squares of deviations up to 2e150 add up within the range of float64.
_LONGEST_UNSCALED = 2**24


def _make_scan(reduction: Reduction) -> Function:
    def along(a: Expression, axis: int | None = None, dtype: Any = None) -> Expression:
        rows = a.reshape(-1) if axis is None else shapes.swapaxes(a, 0, axis)
        op = f"cum{reduction.name}"
        dtype = np.empty(0, a.dtype).sum().dtype if dtype is None else as_dtype(dtype, op)
        ids = Full(rows.shape[:1], np.dtype("int32"), 0)
        x = convert_exactly(as_node(rows, op), dtype, op)
        result = Expression(scan(reduction, x, ids, False, False))
        return result if axis is None else shapes.swapaxes(result, 0, axis)

    return along


def _make_locator(position: positions.Position) -> Function:
    def locate(a: Expression, axis: int | None = None, *, keepdims: bool = False) -> Expression:
        return Expression(locate_extreme(as_node(a, position.name), position, axis, keepdims))

    return locate


def _fill_nan(a: Expression, value: float) -> Expression:
    """Unlike `where`, this keeps a sparse tensor sparse."""
    return (
        Expression(elementwise(FILL_NAN, as_node(a, "nan"), value=value))
        if a.dtype in INEXACT
        else a
    )


def _make_skipping(function: Function, neutral: float) -> Function:
    def skip(a: Expression, axis: Axis = None, dtype: Any = None, **keywords: Any) -> Expression:
        return function(_fill_nan(a, neutral), axis, dtype, **keywords)

    return skip


def _count_present(a: Expression, axis: Axis, keepdims: bool) -> Expression:
    return shapes.size(a, axis) - np.isnan(a).sum(axis, keepdims=keepdims)


def _make_extreme(function: Function, neutral: float) -> Function:
    def extreme(a: Expression, axis: Axis = None, *, keepdims: bool = False) -> Expression:
        found = function(_fill_nan(a, neutral), axis, keepdims=keepdims)
        if a.dtype not in INEXACT:
            return found
        return where(_count_present(a, axis, keepdims) > 0, found, np.nan).astype(a.dtype)

    return extreme


def _find_mean_dtype(a: Expression, dtype: Any) -> np.dtype:
    return np.dtype(dtype or (a.dtype if a.dtype in INEXACT else np.float64))


def _nanmean(
    a: Expression, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False
) -> Expression:
    total = _fill_nan(a, 0).sum(axis, widest(a.dtype), keepdims=keepdims)
    return (total / _count_present(a, axis, keepdims)).astype(_find_mean_dtype(a, dtype))


def _make_spread(op: str, is_root: bool) -> Function:
    def spread(
        a: Expression,
        axis: Axis = None,
        dtype: Any = None,
        *,
        ddof: float = 0,
        keepdims: bool = False,
    ) -> Expression:
        x = a.todense()
        deviations = where(np.isnan(x), 0, x - _nanmean(a, axis, widest(a.dtype), keepdims=True))
        # Dividing by a power of four is exact, and keeps a long sum of squares in range.
        rule = Squares(op, 4.0 ** (a.size.bit_length() // 2), is_root)
        scaled = Expression(add_squares(rule, as_node(deviations, op), axis, keepdims))
        share = (_count_present(a, axis, keepdims) - ddof) / rule.divisor
        result = where(share > 0, scaled / (np.sqrt(share) if is_root else share), np.nan)
        return result.astype(real_of(_find_mean_dtype(a, dtype)))

    return spread


def _count_nonzero(a: Expression, axis: Axis = None, *, keepdims: bool = False) -> Expression:
    return a.astype(bool).sum(axis, keepdims=keepdims)


def _ptp(a: Expression, axis: Axis = None, *, keepdims: bool = False) -> Expression:
    highest, lowest = a.max(axis, keepdims=keepdims), a.min(axis, keepdims=keepdims)
    if a.dtype.kind != "i":
        return highest - lowest
    width = highest.astype("uint64") - lowest.astype("uint64")  # Here, wrapping cancels out.
    return Expression(convert_exactly(width._node, a.dtype, "ptp"))


def _average(
    a: Any, axis: Axis = None, weights: Any = None, *, keepdims: bool = False
) -> Expression:
    x = as_expression(a)
    if weights is None:
        return x.mean(axis, keepdims=keepdims)
    w, axes = as_expression(weights), normal_axes("average", axis, x.ndim)
    if w.shape != x.shape:
        if axis is None or w.shape != tuple(x.shape[each] for each in axes):
            raise InvalidArgumentError(
                f"average: weights of shape {w.shape} fit neither the shape {x.shape} nor its "
                f"axis {axis}; give one weight for each element, or for each slice"
            )
        sizes = [size if at in axes else 1 for at, size in enumerate(x.shape)]
        w = w.transpose(np.argsort(axes)).reshape(sizes)
    dtype = np.result_type(_find_mean_dtype(x, None), w.dtype)
    w = w.astype(widest(dtype))  # In a narrower dtype, the products could leave its range.
    return ((x * w).sum(axis, keepdims=keepdims) / w.sum(axis, keepdims=keepdims)).astype(dtype)


def _join_variables(m: Any, y: Any, rowvar: bool) -> Expression:
    parts = [as_expression(each) for each in (m, y) if each is not None]
    if any(each.ndim > 2 for each in parts):
        raise InvalidArgumentError("cov: an operand has more than two axes; give a matrix")
    rows = [x.reshape(1, -1) if x.ndim < 2 else x if rowvar else x.T for x in parts]
    return (shapes.concatenate(rows) if y is not None else rows[0]).todense()


def _multiply_deviations(x: Expression, freedom: float, is_relative: bool) -> Expression:
    """Return the covariances of the rows, or of multiples of them if it `is_relative`."""
    # The means stay in double precision, so that a large one costs no digits.
    centred = x - x.mean(1, widest(x.dtype), keepdims=True)
    # Products of two doubles may leave the range, and their sum may if it is very long.
    is_double = x.dtype == widest(x.dtype)
    if is_double and is_relative:
        highest = abs(x).max(1, keepdims=True) if x.size else 1
        centred = centred * (1 / highest)
    elif is_double and x.shape[1] > _LONGEST_UNSCALED:
        scale = 2.0 ** -((x.shape[1] // _LONGEST_UNSCALED).bit_length() // 2)
        centred, freedom = centred * scale, freedom * scale**2
    return shapes.squeeze(centred @ centred.conj().T / max(0, freedom))


def _cov(
    m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None
) -> Expression:
    x = _join_variables(m, y, rowvar)
    return _multiply_deviations(x, x.shape[1] - (int(not bias) if ddof is None else ddof), False)


def _corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Expression:
    rows = _join_variables(x, y, rowvar)
    covariance = _multiply_deviations(rows, rows.shape[1] - 1, True)
    if not covariance.ndim:
        return covariance / covariance
    deviations = np.sqrt(diagonal(covariance).real)
    scaled = covariance / deviations[:, None] / deviations
    return scaled if scaled.dtype.kind == "c" else clip(scaled, -1, 1)


_METHODS = ("sum", "prod", "mean", "var", "std", "min", "max", "any", "all")
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(np, name): getattr(Expression, name) for name in _METHODS},
    np.amin: Expression.min,
    np.amax: Expression.max,
    np.cumsum: _make_scan(SUM),
    np.cumprod: _make_scan(PROD),
    np.argmax: _make_locator(positions.ARGMAX),
    np.argmin: _make_locator(positions.ARGMIN),
    np.nanargmax: _make_locator(positions.NANARGMAX),
    np.nanargmin: _make_locator(positions.NANARGMIN),
    np.nansum: _make_skipping(Expression.sum, 0),
    np.nanprod: _make_skipping(Expression.prod, 1),
    np.nancumsum: _make_skipping(_make_scan(SUM), 0),
    np.nancumprod: _make_skipping(_make_scan(PROD), 1),
    np.nanmin: _make_extreme(Expression.min, np.inf),
    np.nanmax: _make_extreme(Expression.max, -np.inf),
    np.nanmean: _nanmean,
    np.nanvar: _make_spread("nanvar", is_root=False),
    np.nanstd: _make_spread("nanstd", is_root=True),
    np.count_nonzero: _count_nonzero,
    np.ptp: _ptp,
    np.average: _average,
    np.cov: _cov,
    np.corrcoef: _corrcoef,
}
