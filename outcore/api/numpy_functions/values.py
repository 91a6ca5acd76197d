"""Element-wise functions that are not ufuncs."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from outcore.api import arrays
from outcore.api.conversion import as_integer, as_node, as_operand
from outcore.api.numpy_functions.refusals import make_refusal
from outcore.api.tensor import Tensor
from outcore.graph.array.elementwise import ISCLOSE, NAN_TO_NUM, ROUND, elementwise
from outcore.graph.array.views import dense
from outcore.graph.core.node import Node


def _clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Tensor:
    return arrays.clip(a, min if a_min is None else a_min, max if a_max is None else a_max)


def _round(a: Tensor, decimals: int = 0) -> Tensor:
    places = as_integer(decimals, "round", "decimals")
    return Tensor(elementwise(ROUND, as_node(a, "round"), decimals=places))


def _check_numbers(op: str, **given: Any) -> dict[str, Any]:
    for name, value in given.items():
        if value is not None and not isinstance(value, Real):
            raise make_refusal(f"numpy.{op} with a {name} that is not one number")
    return given


def _nan_to_num(
    x: Tensor, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Tensor:
    if not copy:  # The caller counts on `x` itself changing, and a tensor never does.
        raise make_refusal("numpy.nan_to_num with copy=False")
    replacements = _check_numbers("nan_to_num", nan=nan, posinf=posinf, neginf=neginf)
    return Tensor(elementwise(NAN_TO_NUM, as_node(x, "nan_to_num"), **replacements))


def _isclose(
    a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    operands = (as_operand(each, "isclose") for each in (a, b))
    filled = (dense(each) if isinstance(each, Node) else each for each in operands)
    tolerances = _check_numbers("isclose", rtol=rtol, atol=atol)
    return Tensor(elementwise(ISCLOSE, *filled, **tolerances, equal_nan=bool(equal_nan)))


def _allclose(
    a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    return _isclose(a, b, rtol, atol, equal_nan).all()


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.iscomplexobj: lambda x: x.dtype.kind == "c",
    np.result_type: lambda *xs: np.result_type(
        *(x.dtype if isinstance(x, Tensor) else x for x in xs)
    ),
    np.real: lambda val: val.real,
    np.imag: lambda val: val.imag,
    np.astype: Tensor.astype,
    np.where: arrays.where,
    np.clip: _clip,
    np.round: _round,
    np.around: _round,
    np.nan_to_num: _nan_to_num,
    np.isclose: _isclose,
    np.allclose: _allclose,
}
