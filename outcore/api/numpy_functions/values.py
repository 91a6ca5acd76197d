"""Element-wise functions that are not ufuncs."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from outcore.api.core.conversion import as_integer, as_node, as_operand, as_operands
from outcore.api.core.expression import Expression
from outcore.api.numpy_functions.positions import nonzero
from outcore.api.numpy_functions.refusals import make_refusal
from outcore.graph.array import elementwise
from outcore.graph.array.elementwise import ISCLOSE, NAN_TO_NUM, ROUND
from outcore.graph.array.views import dense
from outcore.graph.core.node import Node


def where(condition: Any, x: Any, y: Any) -> Expression:
    """As in NumPy."""
    mask = Expression(as_node(condition, "where"))
    return Expression(elementwise.where(*as_operands("where", mask, x, y)))


def _where_or_nonzero(condition: Any, *branches: Any) -> Any:
    if len(branches) == 1:
        raise make_refusal("numpy.where with only one of x and y")
    return where(condition, *branches) if branches else nonzero(condition)


def clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Expression:
    """As in NumPy."""
    if (min is not None and a_min is not None) or (max is not None and a_max is not None):
        raise make_refusal("numpy.clip with one end given twice")
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    result = as_node(a, "clip")
    for limit, bound in ((np.maximum, low), (np.minimum, high)):
        if type(bound) is int and result.dtype.kind in "iu":  # NumPy ignores one out of reach.
            reach = np.iinfo(result.dtype)
            bound = (
                None
                if (bound <= reach.min if limit is np.maximum else bound >= reach.max)
                else bound
            )
        if bound is not None:
            result = elementwise.ufunc(limit, *as_operands("clip", Expression(result), bound))
    return Expression(result)


def _round(a: Expression, decimals: int = 0) -> Expression:
    places = as_integer(decimals, "round", "decimals")
    return Expression(elementwise.elementwise(ROUND, as_node(a, "round"), decimals=places))


def _check_numbers(op: str, **given: Any) -> dict[str, Any]:
    for name, value in given.items():
        if value is not None and not isinstance(value, Real):
            raise make_refusal(f"numpy.{op} with a {name} that is not one number")
    return given


def _nan_to_num(
    x: Expression, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Expression:
    if not copy:  # The caller counts on `x` itself changing, and a tensor never does.
        raise make_refusal("numpy.nan_to_num with copy=False")
    replacements = _check_numbers("nan_to_num", nan=nan, posinf=posinf, neginf=neginf)
    return Expression(elementwise.elementwise(NAN_TO_NUM, as_node(x, "nan_to_num"), **replacements))


def _isclose(
    a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Expression:
    operands = (as_operand(each, "isclose") for each in (a, b))
    filled = (dense(each) if isinstance(each, Node) else each for each in operands)
    tolerances = _check_numbers("isclose", rtol=rtol, atol=atol)
    return Expression(
        elementwise.elementwise(ISCLOSE, *filled, **tolerances, equal_nan=bool(equal_nan))
    )


def _allclose(
    a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Expression:
    return _isclose(a, b, rtol, atol, equal_nan).all()


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.iscomplexobj: lambda x: x.dtype.kind == "c",
    np.result_type: lambda *xs: np.result_type(
        *(x.dtype if isinstance(x, Expression) else x for x in xs)
    ),
    np.real: lambda val: val.real,
    np.imag: lambda val: val.imag,
    np.astype: Expression.astype,
    np.where: _where_or_nonzero,
    np.clip: clip,
    np.round: _round,
    np.around: _round,
    np.nan_to_num: _nan_to_num,
    np.isclose: _isclose,
    np.allclose: _allclose,
}
