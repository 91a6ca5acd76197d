"""The positions of non-zeros. Their number is the result's shape, so they are found at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from outcore.api.core.expression import Expression
from outcore.base.errors import InvalidArgumentError
from outcore.graph.array.elementwise import cast
from outcore.graph.selection.keys import merge_axes
from outcore.graph.selection.nonzero import EntryPositions
from outcore.graph.selection.tosparse import DropZeros


def nonzero(a: Expression) -> tuple[Expression, ...]:
    """As in NumPy. The positions are kept in scratch, for as long as the results are in use."""
    x = a._as_operand("nonzero")
    if not x.ndim:
        raise InvalidArgumentError("nonzero: a scalar has no positions; use np.atleast_1d first")
    *leading, width = x.shape
    mask = merge_axes(cast(x, np.dtype(bool)), (int(np.prod(leading)), width))
    positions = Expression(EntryPositions(a._plain(DropZeros(mask)).persist()._node))
    rows, found = positions[0], [positions[1]]
    for size in leading[:0:-1]:
        rows, found = rows // max(1, size), [rows % max(1, size), *found]
    return (rows, *found) if leading else tuple(found)


def _flatnonzero(a: Expression) -> Expression:
    flat, *others = nonzero(a if a.ndim else a.reshape(1))
    for positions, size in zip(others, a.shape[1:], strict=True):
        flat = flat * size + positions
    return flat


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.nonzero: nonzero,
    np.flatnonzero: _flatnonzero,
    np.argwhere: lambda a: np.stack([a._plain(each._node) for each in nonzero(a)], axis=1),
}
