"""Trying a user's function on made-up blocks, to see that their cuts do not change its values.

A function that raises on made-up values is not judged, as it may take only real ones.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import combinations
from typing import Any

import numpy as np
import scipy.sparse as sp

from outcore.api.core.conversion import TensorLike, as_nodes, to_user
from outcore.base.dtypes import as_dtype
from outcore.base.errors import InvalidArgumentError, UnsupportedError
from outcore.base.regions import Shape
from outcore.base.sparse_arrays import from_user, is_sparse
from outcore.graph.array.views import broadcast_shape, normal_axes, unit_axes
from outcore.graph.core.node import Node
from outcore.graph.custom.ops import MapAlongAxes, MapBlocks, make_up_arguments, protect

Function = Callable[..., Any]

# A function may round in single precision inside, and differently for another shape.
_LEAST_TOLERANCE = 1e-4
_CUTS = slice(1, None), slice(None, -1)


def make_map_blocks(
    function: Function,
    tensors: Sequence[TensorLike],
    dtype: Any,
    whole_axes: int | Sequence[int],
    shape: int | Sequence[int] | None,
) -> Node:
    """Return the node for `oc.map_blocks`. A trial finds its dtype, and whether it is sparse."""
    if not tensors:
        raise InvalidArgumentError("map_blocks: expected at least one tensor after the function")
    operands = tuple(as_nodes("map_blocks", *tensors))
    given = broadcast_shape("map_blocks", *(each.shape for each in operands))
    axes, sparse = tuple(sorted(normal_axes("map_blocks", whole_axes, len(given)))), False
    wanted = given if shape is None else _parse_shape(shape)
    sizes = _match_axes(given, axes, wanted)
    if dtype is None or operands[0].sparse:
        sample = try_on(
            "map_blocks", function, [_make_ones(each, axes, len(given)) for each in operands]
        )
        sparse = from_user(sample, "map_blocks") is not None
        dtype = dtype or (sample if sparse else np.asarray(sample)).dtype
        _check_blockwise(function, operands, axes, sizes)
    dtype, kinds = as_dtype(dtype, "map_blocks"), tuple(each.sparse for each in operands)
    if wanted == given:
        return MapBlocks(function, operands, dtype, axes, sparse, kinds, None)
    return unit_axes(
        MapAlongAxes(function, operands, dtype, axes, False, kinds, None, sizes), wanted
    )


def _parse_shape(shape: Any) -> Shape:
    with suppress(TypeError):
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
        if min(sizes, default=0) >= 0:
            return sizes
    raise InvalidArgumentError(f"map_blocks: shape is {shape!r}; give sizes from 0 up")


def _match_axes(given: Shape, whole_axes: Shape, wanted: Shape) -> tuple[int | None, ...]:
    """Return the size that `wanted` has for each whole axis, or None if it drops the axis."""
    free = [axis for axis in range(len(given)) if axis not in whole_axes]
    found = {}  # Readings that put the other axes in the same places come to the same.
    for kept in (
        combinations(whole_axes, len(wanted) - len(free)) if len(wanted) >= len(free) else ()
    ):
        sizes = dict(zip(order := sorted((*free, *kept)), wanted, strict=True))
        if all(sizes[axis] == given[axis] for axis in free):
            found[tuple(map(order.index, free))] = tuple(map(sizes.get, whole_axes))
    if not found:
        raise InvalidArgumentError(
            f"map_blocks: shape {wanted} does not follow from {given} by changing or dropping the "
            f"whole axes {whole_axes}; name each axis that the function changes in whole_axes="
        )
    if len(found) > 1:
        raise InvalidArgumentError(
            f"map_blocks: shape {wanted} does not tell which of the whole axes {whole_axes} of "
            f"{given} are dropped; have the function keep those with size 1"
        )
    return found.popitem()[1]


def _make_ones(x: Node, whole_axes: Sequence[int], ndim: int) -> Any:
    block = np.ones(_shape_sample(x, whole_axes, ndim, 2), x.dtype)
    return to_user(sp.csr_array(block)) if x.sparse else block


def try_on(op: str, function: Function, samples: Sequence[Any]) -> Any:
    """Call `function` on made-up samples, and turn whatever it raises into advice."""
    if not callable(function):
        raise UnsupportedError(f"{op}: the first argument is {function!r}; give a function")
    try:
        with np.errstate(all="ignore"):
            return function(*samples)
    except Exception as error:
        advice = "or pass dtype= if it takes only real values"
        if any(map(is_sparse, samples)):
            advice = "or call .todense() on the input if it takes no sparse block"
        raise InvalidArgumentError(
            f"{op}: the function raised {error!r} on a small sample; fix it, {advice}"
        ) from error


def check_pairwise(function: Function, operands: Sequence[Node]) -> None:
    """Raise if an entry depends on any point but its own two."""
    rng, params = np.random.default_rng(0), make_up_arguments(operands)[2:]
    # Estimating a covariance, as some distances do, takes more points than features.
    count = 6 + min(math.prod(operands[0].shape[1:]), 100)
    a, b = (_draw(rng, (count, *x.shape[1:]), x.dtype) for x in operands[:2])
    halves = slice(count // 2, None), slice(None, count // 2)
    is_local = True
    with suppress(Exception), np.errstate(all="ignore"):
        matrix = _call(function, [a, b, *params])
        is_local = all(
            _agree(matrix[rows, columns], _call(function, [a[rows], b[columns], *params]), [a, b])
            for rows, columns in (halves, halves[::-1])
        )
    if not is_local:
        raise InvalidArgumentError(
            "pairwise: an entry changes with the other points of its block, or from call to call, "
            "so the matrix would depend on its tiles. Work out what takes all the points, such as "
            "their variances, beforehand, and pass it in params="
        )


def _check_blockwise(
    function: Function, operands: Sequence[Node], whole_axes: Shape, sizes: Sequence[int | None]
) -> None:
    """Raise if a value depends on where a block is cut along an axis that is not whole."""
    rng, ndim = np.random.default_rng(0), max(x.ndim for x in operands)
    blocks = [_draw(rng, _shape_sample(x, whole_axes, ndim, 3), x.dtype) for x in operands]

    def cut(block: np.ndarray, part: slice) -> np.ndarray:
        axes = enumerate(block.shape, ndim - block.ndim)
        key: list[Any] = [slice(None) if a in whole_axes or n < 2 else part for a, n in axes]
        return block[*key, ...]

    def call(arrays: Sequence[np.ndarray]) -> np.ndarray:
        pairs = zip(arrays, operands, strict=True)
        found = _call(function, [sp.csr_array(array) if x.sparse else array for array, x in pairs])
        return np.expand_dims(
            found, [a for a, n in zip(whole_axes, sizes, strict=True) if n is None]
        )

    is_local = True
    with suppress(Exception), np.errstate(all="ignore"):
        result = call(blocks)
        due = np.broadcast_shapes(*(block.shape for block in blocks))
        is_misshapen = (
            np.delete(result.shape, whole_axes).tolist() != np.delete(due, whole_axes).tolist()
        )
        is_local = is_misshapen or all(
            _agree(cut(result, part), call([cut(block, part) for block in blocks]), blocks)
            for part in _CUTS
        )
    if not is_local:
        advice = "" if operands[0].sparse else "; or, if it draws random numbers, pass dtype="
        raise InvalidArgumentError(
            "map_blocks: a value changes with where its block is cut, or from call to call; name "
            "the axes along which the function works in whole_axes=" + advice
        )


def _shape_sample(x: Node, whole_axes: Sequence[int], ndim: int, edge: int) -> Shape:
    """Return the shape of a small block of `x`, which keeps whole axes unless they are long."""
    sizes = enumerate(x.shape, ndim - x.ndim)
    return tuple(n if a in whole_axes and n <= 2**20 else min(n, edge) for a, n in sizes)


def _draw(rng: np.random.Generator, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Draw numbers from 0 to 1, or integers that are small enough to index almost anything."""
    return np.asarray(rng.random(shape) * (2 if dtype.kind in "biu" else 1), dtype)


def _call(function: Function, blocks: Sequence[Any]) -> np.ndarray:
    result = function(*map(protect, blocks))
    return np.array(result.todense() if hasattr(result, "todense") else result)


def _agree(expected: np.ndarray, found: np.ndarray, inputs: Sequence[np.ndarray]) -> bool:
    """Whether two results differ only by rounding. A wrong shape is reported by the run."""
    if expected.shape != found.shape:
        return True
    # Halves, including bfloat16, which NumPy does not describe, have at least 8 bits.
    roundings = [
        2.0**-7 if x.itemsize == 2 else float(np.finfo(x.dtype).eps)
        for x in (found, *inputs)
        if x.dtype.kind not in "biu"
    ]
    tolerance = max(_LEAST_TOLERANCE, max(roundings, default=0) ** (1 / 3))
    expected, found = expected.astype(complex), found.astype(complex)
    largest = abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(found, expected, rtol=0, atol=tolerance * largest, equal_nan=True)
