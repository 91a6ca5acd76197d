"""NumPy's functions on tensors: lazy and with NumPy's meaning, or else refused."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from outcore.api import arrays, linalg
from outcore.api.conversion import as_node, as_operand, as_shape
from outcore.api.sources import asarray
from outcore.api.tensor import NUMPY_HANDLERS, Axis, Tensor
from outcore.base.dtypes import as_dtype
from outcore.base.errors import UnsupportedError
from outcore.graph.array import elementwise, statistics, views
from outcore.graph.core.leaves import Full
from outcore.graph.linalg.matrices import DiagonalMatrix
from outcore.graph.segments.scan import scan
from outcore.kernels.reductions.declared import PROD, SUM, Reduction

_REDUCING: dict[Any, str] = {
    **{np.add: "sum", np.multiply: "prod", np.minimum: "min", np.maximum: "max"},
    **{np.logical_or: "any", np.logical_and: "all"},
}


_WITHOUT_NAN = "np.where(np.isnan(x), 0, x)"
_POSITIVE_DEFINITE = "if the matrix a is symmetric positive definite"
# Each of these gives the same answer as the NumPy function, under the condition that it states.
_SUBSTITUTES: dict[Any, str] = {
    np.nansum: f"{_WITHOUT_NAN}.sum(axis)",
    np.nanmean: f"{_WITHOUT_NAN}.sum(axis) / (~np.isnan(x)).sum(axis)",
    np.nanprod: "np.where(np.isnan(x), 1, x).prod(axis)",
    np.nanmax: "np.where(np.isnan(x), -np.inf, x).max(axis), unless a slice is all NaN",
    np.nanmin: "np.where(np.isnan(x), np.inf, x).min(axis), unless a slice is all NaN",
    np.nancumsum: f"np.cumsum({_WITHOUT_NAN}, axis)",
    np.count_nonzero: "(x != 0).sum(axis)",
    np.ptp: "x.max(axis) - x.min(axis)",
    np.linalg.solve: f"oc.cho_solve(oc.cholesky(a), b) {_POSITIVE_DEFINITE}, or "
    "oc.solve_triangular if it is triangular",
    np.linalg.inv: f"oc.cho_inverse(oc.cholesky(a)) {_POSITIVE_DEFINITE}",
    np.linalg.det: f"np.exp(oc.logdet(oc.cholesky(a))) {_POSITIVE_DEFINITE}",
    np.linalg.slogdet: f"oc.logdet(oc.cholesky(a)) for the logarithm, {_POSITIVE_DEFINITE}",
    np.sort: "oc.map_blocks(np.sort, x, whole_axes=-1) to sort along the last axis",
    np.argsort: "oc.map_blocks(np.argsort, x, whole_axes=-1) to sort along the last axis",
    np.fft.fft: "oc.map_blocks(np.fft.fft, x, whole_axes=-1) to transform the last axis",
    np.fft.ifft: "oc.map_blocks(np.fft.ifft, x, whole_axes=-1) to transform the last axis",
    np.round: "oc.map_blocks(lambda block: np.round(block, decimals), x)",
    np.nan_to_num: "oc.map_blocks(np.nan_to_num, x)",
    np.isclose: "oc.map_blocks(np.isclose, a, b)",
    np.allclose: "oc.map_blocks(np.isclose, a, b).all()",
    (np.add, "accumulate"): "np.cumsum(x, axis)",
    (np.multiply, "accumulate"): "np.cumprod(x, axis)",
}


def _make_refusal(what: str, function: Any = None) -> UnsupportedError:
    use = f"use {_SUBSTITUTES[function]}; or " if function in _SUBSTITUTES else ""
    return UnsupportedError(
        f"{what} is not supported on a tensor; {use}call .compute() first if it fits in memory"
    )


def call_ufunc(
    ufunc: np.ufunc, method: str, inputs: Sequence[Any], keywords: dict[str, Any]
) -> Any:
    """Answer NumPy's `__array_ufunc__` protocol."""
    name = ufunc.__name__
    if method == "reduce" and ufunc in _REDUCING and set(keywords) <= {"axis", "keepdims"}:
        return getattr(inputs[0], _REDUCING[ufunc])(**{"axis": 0, **keywords})
    if method != "__call__":
        raise _make_refusal(f"{name}.{method}", (ufunc, method))
    if keywords:
        raise _make_refusal(f"{name} with {next(iter(keywords))}=")
    if ufunc is np.matmul:
        return linalg.matmul(*inputs)
    if ufunc is np.divmod:
        return np.floor_divide(*inputs), np.remainder(*inputs)
    if ufunc.signature or ufunc.nout != 1:
        raise _make_refusal(name)
    return Tensor(elementwise.ufunc(ufunc, *(as_operand(each, name) for each in inputs)))


def call_function(function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Answer NumPy's `__array_function__` protocol."""
    name = f"{function.__module__}.{function.__name__}"
    if function not in _FUNCTIONS:
        raise _make_refusal(name, function)
    keywords = {key: value for key, value in keywords.items() if key != "out" or value is not None}
    try:
        inspect.signature(_FUNCTIONS[function]).bind(*arguments, **keywords)
    except TypeError as error:
        raise _make_refusal(f"{name} with these arguments ({error})") from None
    return _FUNCTIONS[function](*arguments, **keywords)


def _move_last(a: Tensor, first: int, second: int) -> Tensor:
    pair = views.normal_axes("diagonal", (first, second), a.ndim)
    return a.transpose(*(axis for axis in range(a.ndim) if axis not in pair), *pair)


def _diagonal(a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return linalg.diagonal(_move_last(a, axis1, axis2), offset)


def _diag(v: Tensor, k: int = 0) -> Tensor:
    if v.ndim not in (1, 2):
        raise _make_refusal(f"numpy.diag of shape {v.shape}")
    if v.ndim == 2:
        return linalg.diagonal(v, k)
    return Tensor(DiagonalMatrix(as_node(v, "diag"), (len(v) + abs(k),) * 2, k))


def _cholesky(a: Tensor, *, upper: bool = False) -> Tensor:
    return linalg.cholesky(a.mT.conj()).mT.conj() if upper else linalg.cholesky(a)


def _dot(a: Any, b: Any) -> Tensor:
    a, b = asarray(a), asarray(b)
    if not a.ndim or not b.ndim:
        return a * b
    if b.ndim > 2:
        raise _make_refusal(f"numpy.dot with a second operand of shape {b.shape}")
    return a @ b


def _norm(x: Tensor, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Any:
    axes = views.normal_axes("norm", axis, x.ndim)
    if ord is not None and (ord, len(axes)) not in ((2, 1), ("fro", 2)):
        raise _make_refusal(f"numpy.linalg.norm with ord={ord!r}")
    return Tensor(statistics.norm(as_node(x, "norm"), axes, keepdims))


def _expand_dims(a: Tensor, axis: int | Sequence[int]) -> Tensor:
    ndim, sizes = a.ndim + np.size(axis), iter(a.shape)
    new = views.normal_axes("expand_dims", axis, ndim)
    return a.reshape([1 if each in new else next(sizes) for each in range(ndim)])


def _squeeze(a: Tensor, axis: Axis = None) -> Tensor:
    dropped = views.normal_axes("squeeze", axis, a.ndim)
    kept = (n for at, n in enumerate(a.shape) if at not in dropped or (axis is None and n != 1))
    return a.reshape(list(kept))


def _swapaxes(a: Tensor, axis1: int, axis2: int) -> Tensor:
    order = list(range(a.ndim))
    (first,), (second,) = (views.normal_axes("swapaxes", each, a.ndim) for each in (axis1, axis2))
    order[first], order[second] = second, first
    return a.transpose(order)


def _concatenate(tensors: Sequence[Any], axis: int | None = 0) -> Tensor:
    if axis is None:
        return arrays.concatenate([asarray(each).reshape(-1) for each in tensors])
    return arrays.concatenate(tensors, axis)


def _stack(arrays: Sequence[Any], axis: int = 0) -> Tensor:
    return _concatenate([_expand_dims(asarray(each), axis) for each in arrays], axis)


def _make_scan(reduction: Reduction) -> Callable[..., Tensor]:
    def along(a: Tensor, axis: int | None = None) -> Tensor:
        rows = a.reshape(-1) if axis is None else _swapaxes(a, 0, axis)
        rows = rows.astype(np.empty(0, a.dtype).sum().dtype)
        ids = Full(rows.shape[:1], np.dtype("int32"), 0)
        # The integers have 64 bits by now, and NumPy lets those wrap around silently.
        result = Tensor(
            scan(reduction, as_node(rows, f"cum{reduction.name}"), ids, False, False, warns=False)
        )
        return result if axis is None else _swapaxes(result, 0, axis)

    return along


def _make_filler(value: int) -> Callable[..., Tensor]:
    def like(a: Tensor, dtype: Any = None) -> Tensor:
        return Tensor(Full(a.shape, a.dtype if dtype is None else as_dtype(dtype, "like"), value))

    return like


def _clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Tensor:
    return arrays.clip(a, min if a_min is None else a_min, max if a_max is None else a_max)


_METHODS = ("sum", "prod", "mean", "var", "std", "min", "max", "any", "all")
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(np, name): getattr(Tensor, name) for name in _METHODS},
    np.amin: Tensor.min,
    np.amax: Tensor.max,
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a: a.size,
    np.iscomplexobj: lambda x: x.dtype.kind == "c",
    np.result_type: lambda *xs: np.result_type(
        *(x.dtype if isinstance(x, Tensor) else x for x in xs)
    ),
    np.real: lambda val: val.real,
    np.imag: lambda val: val.imag,
    np.astype: Tensor.astype,
    np.zeros_like: _make_filler(0),
    np.ones_like: _make_filler(1),
    np.where: arrays.where,
    np.clip: _clip,
    np.transpose: lambda a, axes=None: a.transpose(axes),
    np.matrix_transpose: lambda x: x.mT,
    np.swapaxes: _swapaxes,
    np.reshape: lambda a, shape: a.reshape(shape),
    np.ravel: lambda a: a.reshape(-1),
    np.expand_dims: _expand_dims,
    np.squeeze: _squeeze,
    np.broadcast_to: lambda array, shape: array._over(
        views.broadcast_to(array._node, as_shape(shape, "broadcast_to"))
    ),
    np.concatenate: _concatenate,
    np.stack: _stack,
    np.cumsum: _make_scan(SUM),
    np.cumprod: _make_scan(PROD),
    np.dot: _dot,
    np.outer: lambda a, b: asarray(a).reshape(-1, 1) * asarray(b).reshape(-1),
    np.diag: _diag,
    np.diagonal: _diagonal,
    np.trace: lambda a, offset=0, axis1=0, axis2=1: _diagonal(a, offset, axis1, axis2).sum(-1),
    np.tril: linalg.tril,
    np.triu: linalg.triu,
    np.linalg.cholesky: _cholesky,
    np.linalg.matmul: lambda x1, x2: linalg.matmul(x1, x2),
    np.linalg.diagonal: linalg.diagonal,
    np.linalg.norm: _norm,
}
NUMPY_HANDLERS.update(ufunc=call_ufunc, function=call_function)
