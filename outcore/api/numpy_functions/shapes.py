"""Functions that move, join or select elements."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from outcore.api.core.conversion import as_index_array, as_integer, as_nodes, as_shape
from outcore.api.core.expression import Axis, Expression, as_expression
from outcore.api.numpy_functions.refusals import make_refusal
from outcore.base.dtypes import as_dtype
from outcore.base.errors import InvalidArgumentError
from outcore.graph.array import rearrange, views
from outcore.graph.core.leaves import Full
from outcore.graph.selection.keys import merge_axes


def expand_dims(a: Expression, axis: int | Sequence[int]) -> Expression:
    """As in NumPy."""
    ndim, sizes = a.ndim + np.size(axis), iter(a.shape)
    new = views.normal_axes("expand_dims", axis, ndim)
    return a.reshape([1 if each in new else next(sizes) for each in range(ndim)])


def squeeze(a: Expression, axis: Axis = None) -> Expression:
    """As in NumPy."""
    dropped = views.normal_axes("squeeze", axis, a.ndim)
    kept = (n for at, n in enumerate(a.shape) if at not in dropped or (axis is None and n != 1))
    return a.reshape(list(kept))


def swapaxes(a: Expression, axis1: int, axis2: int) -> Expression:
    """As in NumPy."""
    order = list(range(a.ndim))
    (first,), (second,) = (views.normal_axes("swapaxes", each, a.ndim) for each in (axis1, axis2))
    order[first], order[second] = second, first
    return a.transpose(order)


def _moveaxis(a: Expression, source: Any, destination: Any) -> Expression:
    moved, places = (views.normal_axes("moveaxis", each, a.ndim) for each in (source, destination))
    if len(moved) != len(places):
        raise InvalidArgumentError(f"moveaxis: give one destination for each of the axes {source}")
    taken, rest = (
        dict(zip(places, moved, strict=True)),
        (n for n in range(a.ndim) if n not in moved),
    )
    return a.transpose([taken[at] if at in taken else next(rest) for at in range(a.ndim)])


def _slice_along(a: Expression, axis: int, part: Any) -> Expression:
    return a[*[slice(None)] * axis, part]


def _flip(m: Expression, axis: Axis = None) -> Expression:
    axes = views.normal_axes("flip", axis, m.ndim)
    return m[tuple(slice(None, None, -1 if at in axes else 1) for at in range(m.ndim))]


def concatenate(tensors: Sequence[Any], axis: int | None = 0) -> Expression:
    """As in NumPy."""
    if axis is None:
        tensors, axis = [as_expression(each).reshape(-1) for each in tensors], 0
    return Expression(rearrange.concatenate(as_nodes("concatenate", *tensors), axis))


def _stack(arrays: Sequence[Any], axis: int = 0) -> Expression:
    return concatenate([expand_dims(as_expression(each), axis) for each in arrays], axis)


def _pad_shape(a: Any, ndim: int) -> Expression:
    tensor = as_expression(a)
    return tensor if tensor.ndim >= ndim else expand_dims(tensor, range(ndim - tensor.ndim))


def _hstack(tup: Sequence[Any]) -> Expression:
    parts = [_pad_shape(each, 1) for each in tup]
    return concatenate(parts, int(parts[0].ndim > 1))


def _column_stack(tup: Sequence[Any]) -> Expression:
    return concatenate([x.reshape(-1, 1) if x.ndim < 2 else x for x in map(as_expression, tup)], 1)


def _take(a: Any, indices: Any, axis: int | None = None, mode: str = "raise") -> Expression:
    tensor, positions = as_expression(a), as_index_array(indices)
    if mode != "raise":
        raise make_refusal(f"numpy.take with mode={mode!r}")
    if positions.dtype == bool:  # NumPy would silently take the elements 0 and 1.
        raise InvalidArgumentError("take: the indices are booleans; for a mask, write x[mask]")
    if axis is None:
        return tensor._over(merge_axes(tensor._node, (tensor.size,)))[positions]
    return _slice_along(tensor, views.normal_axes("take", [axis], tensor.ndim)[0], positions)


def _diff(
    a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None
) -> Expression:
    x, steps = as_expression(a), as_integer(n, "diff", "n", 0)
    (axis,) = views.normal_axes("diff", axis, x.ndim)
    if steps and (prepend is not None or append is not None):
        end = tuple(1 if at == axis else n for at, n in enumerate(x.shape))
        parts = (as_expression(each) for each in (prepend, x, append) if each is not None)
        x = concatenate([each if each.ndim else broadcast_to(each, end) for each in parts], axis)
    for _ in range(steps):
        later, earlier = (_slice_along(x, axis, part) for part in (slice(1, None), slice(-1)))
        x = later != earlier if x.dtype == bool else later - earlier
    return x


def broadcast_to(array: Expression, shape: Any) -> Expression:
    """As in NumPy."""
    return array._over(views.broadcast_to(array._node, as_shape(shape, "broadcast_to")))


def _full_like(
    a: Expression, fill_value: Any, dtype: Any = None, *, shape: Any = None
) -> Expression:
    dtype = a.dtype if dtype is None else as_dtype(dtype, "like")
    sizes = a.shape if shape is None else as_shape(shape, "like")
    if type(fill_value) is int and fill_value in (0, 1):
        return Expression(Full(sizes, dtype, fill_value))
    return broadcast_to(as_expression(fill_value).astype(dtype), sizes)


def _reshape(a: Expression, shape: Any, order: str = "C") -> Expression:
    if order != "C":
        raise make_refusal(f"numpy.reshape with order={order!r}")
    return a.reshape(shape)


def size(a: Expression, axis: Axis = None) -> int:
    """As in NumPy."""
    return math.prod(a.shape[each] for each in views.normal_axes("size", axis, a.ndim))


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: size,
    np.copy: lambda a: a._over(a._node),
    np.zeros_like: lambda a, dtype=None, *, shape=None: _full_like(a, 0, dtype, shape=shape),
    np.ones_like: lambda a, dtype=None, *, shape=None: _full_like(a, 1, dtype, shape=shape),
    np.full_like: _full_like,
    np.transpose: lambda a, axes=None: a.transpose(axes),
    np.matrix_transpose: lambda x: x.mT,
    np.swapaxes: swapaxes,
    np.moveaxis: _moveaxis,
    np.flip: _flip,
    np.reshape: _reshape,
    np.ravel: lambda a: a.reshape(-1),
    np.expand_dims: expand_dims,
    np.squeeze: squeeze,
    np.atleast_1d: lambda a: _pad_shape(a, 1),
    np.atleast_2d: lambda a: _pad_shape(a, 2),
    np.broadcast_to: broadcast_to,
    np.concatenate: concatenate,
    np.stack: _stack,
    np.hstack: _hstack,
    np.vstack: lambda tup: concatenate([_pad_shape(each, 2) for each in tup]),
    np.column_stack: _column_stack,
    np.take: _take,
    np.ix_: lambda *vectors: np.ix_(*map(as_index_array, vectors)),
    np.diff: _diff,
}
