"""The methods of NumPy's arrays that are its functions under the same names."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np

_Self = TypeVar("_Self")


class _Method(Protocol):
    """Tells type checkers that a method of a tensor gives a tensor."""

    def __get__(self, tensor: _Self, owner: Any = None) -> Callable[..., _Self]: ...


def _delegate(function: Callable[..., Any], call: str, result: str) -> _Method:
    def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return function(self, *arguments, **keywords)

    method.__name__ = call.partition("(")[0]
    method.__doc__ = (
        f"As in NumPy.\n\n>>> oc.asarray([[1, 4], [3, 2]]).{call}.compute().tolist()\n{result}\n"
    )
    return method


class ArrayMethods:
    """A base of `Tensor`. Each method names NumPy's function, and an example with its result."""

    argmax = _delegate(np.argmax, "argmax(1)", "[1, 0]")
    argmin = _delegate(np.argmin, "argmin(1)", "[0, 1]")
    clip = _delegate(
        lambda x, min=None, max=None: np.clip(x, min, max), "clip(2, 3)", "[[2, 3], [3, 2]]"
    )
    conjugate = _delegate(lambda x: x.conj(), "conjugate()", "[[1, 4], [3, 2]]")
    copy = _delegate(np.copy, "copy()", "[[1, 4], [3, 2]]")
    cumprod = _delegate(np.cumprod, "cumprod()", "[1, 4, 12, 24]")
    cumsum = _delegate(np.cumsum, "cumsum(0)", "[[1, 4], [4, 6]]")
    diagonal = _delegate(np.diagonal, "diagonal()", "[1, 2]")
    dot = _delegate(np.dot, "dot([1, 1])", "[5, 5]")
    flatten = _delegate(np.ravel, "flatten()", "[1, 4, 3, 2]")
    ravel = _delegate(np.ravel, "ravel()", "[1, 4, 3, 2]")
    round = _delegate(np.round, "round(-1)", "[[0, 0], [0, 0]]")
    squeeze = _delegate(np.squeeze, "squeeze()", "[[1, 4], [3, 2]]")
    swapaxes = _delegate(np.swapaxes, "swapaxes(0, 1)", "[[1, 3], [4, 2]]")
    take = _delegate(np.take, "take([1, 1, 0], axis=1)", "[[4, 4, 1], [2, 2, 3]]")
    trace = _delegate(np.trace, "trace()", "3")
