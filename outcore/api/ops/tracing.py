"""Differentiating a user's function on one block, by calling it with tensors.

Only the arguments whose gradients are wanted become tensors, so the function can give the others
to any library. Those tensors have no value during the call. Whatever tries to turn one into a
number therefore fails, where it would otherwise drop a part of the gradient unseen.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from outcore.api.tensor import Tensor
from outcore.base.errors import InvalidArgumentError, UnsupportedError
from outcore.base.regions import index, whole
from outcore.base.traversal import ancestors
from outcore.graph.array.elementwise import Elementwise, cast, ufunc, where
from outcore.graph.core.leaves import Parameter, constant
from outcore.graph.core.node import Fused, Leaf, Node
from outcore.graph.custom.ops import protect
from outcore.graph.gradients.autodiff import gradients
from outcore.graph.linalg.matmul.op import MatMul
from outcore.graph.reductions.op import Reduce
from outcore.graph.reductions.statistics import SumOfSquares
from outcore.kernels.reductions.declared import SUM
from outcore.storage.formats.in_memory.arrays import Argument

Function = Callable[..., Any]

_CHECKED_POINTS = 16


def pull_back(
    function: Function,
    derivative: Function | None,
    blocks: Sequence[np.ndarray],
    upstream: np.ndarray,
    positions: Sequence[int],
) -> list[np.ndarray]:
    """Return the gradients of `(function(*blocks) * upstream).sum()` for those at `positions`."""
    blocks = list(map(protect, blocks))
    if derivative is None:
        _check_agreement(function, blocks, positions)
        return _evaluate(_trace(function, blocks, positions, upstream))
    slopes = derivative(*blocks)
    if not isinstance(slopes, tuple | list) or len(slopes) != len(blocks):
        raise InvalidArgumentError(
            f"pairwise: `derivative` must return a tuple of {len(blocks)}, with an array or None "
            "for each argument of the function, the two sets of points included"
        )
    return [_contract(slopes[at], at, blocks[at], upstream) for at in positions]


def _name_argument(position: int) -> str:
    return "the points" if position < 2 else f"params[{position - 2}]"


def _contract(slope: Any, position: int, block: np.ndarray, upstream: np.ndarray) -> np.ndarray:
    shape = (*upstream.shape, *(block.shape[1:] if position < 2 else block.shape))
    if slope is None or np.shape(slope) != shape:
        found = None if slope is None else f"shape {np.shape(slope)}"
        raise InvalidArgumentError(
            f"pairwise: `derivative` returned {found} for {_name_argument(position)}, whose "
            f"gradient is wanted; return an array of shape {shape}"
        )
    kept = ("i", "j", "")[min(position, 2)]
    share = np.einsum(f"ij,ij...->{kept}...", upstream, np.conjugate(slope))
    return share if block.dtype.kind == "c" else share.real


def _trace(
    function: Function,
    blocks: Sequence[np.ndarray],
    positions: Sequence[int],
    upstream: np.ndarray | None = None,
) -> list[Node]:
    """Return the graphs of the gradients or, with no `upstream`, that of the function's value."""
    wanted = {at: Parameter(Argument(blocks[at].shape, blocks[at].dtype)) for at in positions}
    arguments = [Tensor(wanted[at]) if at in wanted else each for at, each in enumerate(blocks)]
    try:
        result = function(*arguments)
        found = [traced := result._node if isinstance(result, Tensor) else constant(result)]
        if upstream is not None:
            traced = _guard_roots(cast(traced, np.result_type(traced.dtype, upstream.dtype)))
            found = gradients(traced, list(wanted.values()), constant(upstream), allow_unused=True)
    except Exception as error:
        needs_value = str(error).startswith("compile:")
        reason = "it turns a tensor into a number or an array" if needs_value else repr(error)
        raise _describe_untraceable(positions, reason) from error
    for at, parameter in wanted.items():
        parameter.data.value = blocks[at]
    return found


def _check_agreement(
    function: Function, blocks: Sequence[np.ndarray], positions: Sequence[int]
) -> None:
    """Raise if tensors give another value than arrays, as `+=` on a shared name would."""
    sample = [x[:: 1 + len(x) // _CHECKED_POINTS] if at < 2 else x for at, x in enumerate(blocks)]
    (traced,), plain = _evaluate(_trace(function, sample, positions)), function(*sample)
    coarsest = max(np.finfo(x.dtype).eps for x in (*sample, traced + 0.0) if x.dtype.kind in "fc")
    if (abs(traced - plain * 1.0) > coarsest ** (1 / 3) * np.max(abs(plain))).any():
        reason = "it then gives other values, perhaps because it changes an array in place"
        raise _describe_untraceable(positions, reason)


def _describe_untraceable(positions: Sequence[int], reason: str) -> UnsupportedError:
    names = " and ".join(dict.fromkeys(map(_name_argument, positions)))
    return UnsupportedError(
        f"grad: the function given to pairwise cannot be traced with tensors for {names}: "
        f"{reason}. Use only operators and NumPy's functions on those, or pass derivative="
    )


def _guard_roots(traced: Node) -> Node:
    """Give the roots of a matrix a slope of zero at zero, where a distance's would be NaN."""
    made: dict[Node, Node] = {}
    for each in ancestors([traced]):
        made[each] = root = each.rewire(made.__getitem__)
        if not isinstance(root, Elementwise) or root.ndim < 2:
            continue
        exponent = root.operands[-1] if root.name == "power" else None
        is_root = isinstance(exponent, Node) or (isinstance(exponent, float) and 0 < exponent < 1)
        if is_root or root.name in ("sqrt", "cbrt", "hypot"):
            is_zero = ufunc(np.equal, root, 0)
            if isinstance(exponent, Node):
                is_zero = ufunc(np.logical_and, is_zero, ufunc(np.less, exponent, 1))
            away = root.rewire(lambda operand, is_zero=is_zero: where(is_zero, 1, operand))  # type: ignore[misc]
            made[each] = where(is_zero, 0, away)
    return made[traced]


def _evaluate(outputs: Sequence[Node]) -> list[np.ndarray]:
    """Compute a small graph node by node, which is quicker than planning it."""
    order, values = list(ancestors(outputs)), dict[Node, np.ndarray]()
    readers = Counter([*outputs, *(operand for each in order for operand in each.inputs)])
    for each in order:
        values[each] = _evaluate_node(each, values)
        for operand in each.inputs:
            readers[operand] -= 1
            if not readers[operand]:
                del values[operand]
    return [values[each] for each in outputs]


def _evaluate_node(each: Node, values: dict[Node, np.ndarray]) -> np.ndarray:
    region = whole(each.shape)
    if any(x.sparse for x in (each, *each.inputs)):
        raise UnsupportedError(
            "grad: the function given to pairwise uses a sparse matrix; pass derivative="
        )
    match each:
        case Leaf() if each.data.is_resident:
            return each.source.read(region)
        case Fused() if each.size:
            return each.apply(region, [values[x][index(r)] for x, r in each.needs(region)], None)
        case Reduce() if each.reduction == SUM:
            return values[each.operand].sum(each.axes, each.dtype, keepdims=True)
        case SumOfSquares():
            rule, data = each.reduction, values[each.operand]
            result = np.empty(each.shape, each.dtype).squeeze(each.axes)
            rule.absorb_axes(state := rule.start(result.shape, data.dtype), data, each.axes)
            rule.finish(state, result)
            return result.reshape(each.shape)
        case MatMul():
            return values[each.a] @ values[each.b]
    alone = Tensor(each.rewire(lambda operand: constant(values[operand])))
    return np.asarray(alone.compute(client=False, threads=1, progress=False))
