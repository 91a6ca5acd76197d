"""NumPy's functions on tensors: lazy and with NumPy's meaning, or else refused."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from outcore.api.core.expression import Expression, apply_ufunc
from outcore.api.numpy_functions import (
    contractions,
    matrices,
    positions,
    shapes,
    statistics,
    values,
)
from outcore.api.numpy_functions.refusals import make_refusal, refuse_call

_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    function: answer
    for module in (contractions, matrices, positions, shapes, statistics, values)
    for function, answer in module.FUNCTIONS.items()
}
_REDUCING: dict[Any, str] = {
    **{np.add: "sum", np.multiply: "prod", np.minimum: "min", np.maximum: "max"},
    **{np.logical_or: "any", np.logical_and: "all"},
}


def call_ufunc(
    ufunc: np.ufunc, method: str, inputs: Sequence[Any], keywords: dict[str, Any]
) -> Any:
    """Answer NumPy's `__array_ufunc__` protocol."""
    name = ufunc.__name__
    if method == "reduce" and ufunc in _REDUCING and set(keywords) <= {"axis", "keepdims"}:
        return getattr(inputs[0], _REDUCING[ufunc])(**{"axis": 0, **keywords})
    if method != "__call__":
        raise make_refusal(f"{name}.{method}", (ufunc, method))
    if keywords:
        raise make_refusal(f"{name} with {next(iter(keywords))}=")
    if ufunc is np.vecdot:
        return contractions.vecdot(*inputs)
    if ufunc is np.divmod:
        return np.floor_divide(*inputs), np.remainder(*inputs)
    if (ufunc.signature and ufunc is not np.matmul) or ufunc.nout != 1:
        raise make_refusal(name)
    return Expression(apply_ufunc(ufunc, inputs))


def call_function(function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Answer NumPy's `__array_function__` protocol."""
    name = f"{function.__module__}.{function.__name__}"
    if function not in _FUNCTIONS:
        raise refuse_call(name, function, arguments, keywords)
    keywords = {key: value for key, value in keywords.items() if key != "out" or value is not None}
    try:
        inspect.signature(_FUNCTIONS[function]).bind(*arguments, **keywords)
    except TypeError as error:
        raise make_refusal(f"{name} with these arguments ({error})") from None
    return _FUNCTIONS[function](*arguments, **keywords)
