"""Derivatives of NumPy's ufuncs, written as NumPy expressions over nodes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from outcore.graph.core.node import Node

_LN2, _LN10 = math.log(2), math.log(10)
_STEPS = ("floor", "ceil", "rint", "trunc", "sign", "floor_divide")

# Each ufunc has one partial derivative for each operand. It takes the operands, then the result.
RULES: dict[str, Sequence[Callable[..., Any]]] = {
    "add": (lambda a, b, y: 1, lambda a, b, y: 1),
    "subtract": (lambda a, b, y: 1, lambda a, b, y: -1),
    "multiply": (lambda a, b, y: b, lambda a, b, y: a),
    "divide": (lambda a, b, y: 1 / b, lambda a, b, y: -y / b),
    # Adding the comparisons keeps 0**0 and 0**b from giving 0 * inf.
    "power": (
        lambda a, b, y: b * a ** (b - 1 + (b == 0)),
        lambda a, b, y: y * np.log(a + (a == 0)),
    ),
    "remainder": (lambda a, b, y: 1, lambda a, b, y: -(a // b)),
    "maximum": (lambda a, b, y: a >= b, lambda a, b, y: a < b),
    "minimum": (lambda a, b, y: a <= b, lambda a, b, y: a > b),
    "hypot": (lambda a, b, y: a / y, lambda a, b, y: b / y),
    "arctan2": (lambda a, b, y: b / (a * a + b * b), lambda a, b, y: -a / (a * a + b * b)),
    "logaddexp": (lambda a, b, y: np.exp(a - y), lambda a, b, y: np.exp(b - y)),
    "positive": (lambda x, y: 1,),
    "negative": (lambda x, y: -1,),
    "conjugate": (lambda x, y: 1,),
    "absolute": (lambda x, y: np.conjugate(np.sign(x)),),
    "fabs": (lambda x, y: np.sign(x),),
    "square": (lambda x, y: 2 * x,),
    "sqrt": (lambda x, y: 0.5 / y,),
    "cbrt": (lambda x, y: 1 / (3 * y * y),),
    "reciprocal": (lambda x, y: -y * y,),
    "exp": (lambda x, y: y,),
    "exp2": (lambda x, y: y * _LN2,),
    "expm1": (lambda x, y: np.exp(x),),
    "log": (lambda x, y: 1 / x,),
    "log2": (lambda x, y: 1 / (x * _LN2),),
    "log10": (lambda x, y: 1 / (x * _LN10),),
    "log1p": (lambda x, y: 1 / (1 + x),),
    "sin": (lambda x, y: np.cos(x),),
    "cos": (lambda x, y: -np.sin(x),),
    "tan": (lambda x, y: 1 + y * y,),
    "sinh": (lambda x, y: np.cosh(x),),
    "cosh": (lambda x, y: np.sinh(x),),
    "tanh": (lambda x, y: 1 - y * y,),
    "arcsin": (lambda x, y: 1 / np.cos(y),),
    "arccos": (lambda x, y: -1 / np.sin(y),),
    "arctan": (lambda x, y: 1 / (1 + x * x),),
    "arcsinh": (lambda x, y: 1 / np.cosh(y),),
    "arccosh": (lambda x, y: 1 / np.sinh(y),),
    "arctanh": (lambda x, y: 1 / (1 - x * x),),
    "expit": (lambda x, y: y * (1 - y),),
    "erf": (lambda x, y: np.exp(-x * x) * (2 / math.sqrt(math.pi)),),
    **dict.fromkeys(_STEPS, (lambda *_: 0,) * 2),
}


class _Term(NDArrayOperatorsMixin):
    """Lets the rules apply NumPy's operators and ufuncs to a node."""

    def __init__(self, node: Node, build: Callable[..., Node]) -> None:
        self.node, self.build = node, build

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **_: Any) -> _Term:
        return _Term(self.build(ufunc, *map(_unwrap, inputs)), self.build)


def _unwrap(value: Any) -> Any:
    if isinstance(value, _Term):
        return value.node
    return value.item() if isinstance(value, np.generic) else value


def chain(
    name: str,
    at: int,
    upstream: Node,
    operands: Sequence[Any],
    result: Node,
    build: Callable[..., Node],
) -> Node | None:
    """`upstream` times the conjugate of the partial derivative, as TensorFlow defines it."""
    terms = [_Term(v, build) if isinstance(v, Node) else v for v in (*operands, result)]
    with np.errstate(all="ignore"):
        factor = _unwrap(RULES[name][at](*terms))
    if name == "conjugate":
        return build(np.conjugate, upstream)
    if not isinstance(factor, Node):
        if factor in (0, 1):
            return upstream if factor else None
        return build(np.multiply, upstream, factor.conjugate())
    conjugated = build(np.conjugate, factor) if factor.dtype.kind == "c" else factor
    return build(np.multiply, upstream, conjugated)
