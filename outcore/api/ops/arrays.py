"""Selecting and joining, users' own tile functions, and gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from outcore.api.core.conversion import TensorLike, as_node, as_nodes
from outcore.api.core.function_trials import check_pairwise, make_map_blocks, try_on
from outcore.api.numpy_functions import values
from outcore.api.ops.tracing import pull_back
from outcore.api.tensor import Tensor
from outcore.base.dtypes import as_dtype
from outcore.base.errors import InvalidArgumentError, UnsupportedError
from outcore.graph.array import elementwise, rearrange
from outcore.graph.array.views import dense
from outcore.graph.custom.ops import Pairwise, make_up_arguments
from outcore.graph.gradients.autodiff import gradients

# Every block of `pairwise` reads all its parameters.
_MOST_PARAMETERS = 2**20


def where(condition: TensorLike, x: TensorLike, y: TensorLike) -> Tensor:
    """`x` where `condition` holds and `y` elsewhere, broadcast as in NumPy.

    >>> oc.where([True, False], 1.0, [5.0, 6.0]).compute()
    array([1., 6.])
    """
    return Tensor(values.where(condition, x, y)._node)


def clip(x: TensorLike, min: TensorLike = None, max: TensorLike = None) -> Tensor:
    """`x` limited to a range, either end of which may be None.

    >>> oc.clip([-2, 0, 2], -1, 1).compute()
    array([-1,  0,  1])
    """
    return Tensor(values.clip(x, min, max)._node)


def relu(x: TensorLike) -> Tensor:
    """`maximum(x, 0)`. As in TensorFlow, its gradient is hinted sparse to `sparse_matmul`'s.

    >>> oc.relu([-1.0, 2.0]).compute()
    array([0., 2.])
    """
    return Tensor(elementwise.elementwise(elementwise.RELU, as_node(x, "relu")))


def concatenate(tensors: Sequence[TensorLike], axis: int = 0) -> Tensor:
    """Join tensors along an axis, without copying them.

    >>> oc.concatenate([[1, 2], [3]]).compute()
    array([1, 2, 3])
    """
    return Tensor(rearrange.concatenate(as_nodes("concatenate", *tensors), axis))


def pairwise(
    function: Callable[..., Any],
    x: TensorLike,
    y: TensorLike = None,
    params: Sequence[TensorLike] = (),
    *,
    dtype: Any = None,
    derivative: Callable[..., Any] | None = None,
) -> Tensor:
    """The matrix of `function` over the rows of `x` and of `y`, which defaults to `x`.

    `function(a, b, *params)` gets `m` rows of `x` and `n` rows of `y`, and returns an `m` by `n`
    array. Tiles are made when they are needed, so the matrix is not stored. `function` is tried on
    made-up points, to find its `dtype` and to refuse it if an entry depends on a third point.

    `oc.grad` reaches `params` and the points by calling `function` with tensors for those that it
    wants. If that cannot work, give `derivative(a, b, *params)`. For each of its arguments it
    returns None, or an array of shape `(m, n, ...)` that ends in a point's or a parameter's shape.

    >>> scale = oc.asarray(2.0)
    >>> k = oc.pairwise(lambda a, b, s: s * abs(a[:, None] - b), [0.0, 3.0], params=[scale])
    >>> oc.compute(k, *oc.grad(k.sum(), [scale]))
    (array([[0., 6.],
           [6., 0.]]), array(6.))
    """
    op = "pairwise"
    if not isinstance(params, tuple | list):
        raise UnsupportedError(
            f"{op}: params is a {type(params).__name__}; give a tuple, with one item for each "
            "argument of the function after the points"
        )
    if derivative is not None and not callable(derivative):
        raise UnsupportedError(f"{op}: derivative is {derivative!r}; give a function")
    operands = left, right, *given = list(
        map(dense, as_nodes(op, x, x if y is None else y, *params))
    )
    if not left.ndim or not right.ndim:
        raise InvalidArgumentError(f"{op}: a scalar is no set of points; give one point a row")
    if (size := sum(each.size for each in given)) > _MOST_PARAMETERS:
        raise InvalidArgumentError(
            f"{op}: params holds {size:,} numbers, and the limit is {_MOST_PARAMETERS:,}; make "
            "what belongs to a point a column of the points"
        )
    if dtype is None:
        dtype = np.asarray(try_on(op, function, make_up_arguments(operands))).dtype
    dtype = as_dtype(dtype, op)
    check_pairwise(function, operands)
    return Tensor(Pairwise(function, left, right, dtype, tuple(given), derivative, pull_back))


def map_blocks(
    function: Callable[..., Any],
    *tensors: TensorLike,
    dtype: Any = None,
    whole_axes: int | Sequence[int] = (),
    shape: int | Sequence[int] | None = None,
) -> Tensor:
    """Apply `function` to matching blocks of `tensors`. It returns the result's block.

    outcore chooses the blocks, so the result must not depend on where they are cut; those axes
    along which it does go in `whole_axes`. Blocks are read-only, and pydata/sparse arrays if the
    tensor is sparse. In that case, or without `dtype`, `function` is tried on made-up blocks, and
    refused if their cuts change its values.

    `shape` is the result's, and by default that of `tensors`. It may differ from theirs in the
    whole axes, or drop them, and the result is then dense.

    >>> oc.map_blocks(np.sort, [[2, 1], [4, 3]], whole_axes=1).compute()
    array([[1, 2],
           [3, 4]])
    >>> oc.map_blocks(lambda b: np.median(b, 1), [[2, 1], [4, 3]], whole_axes=1, shape=2).compute()
    array([1.5, 3.5])
    """
    return Tensor(make_map_blocks(function, tensors, dtype, whole_axes, shape))


def grad(
    y: Tensor, xs: Sequence[Tensor], upstream: TensorLike = None, *, allow_unused: bool = False
) -> list[Tensor]:
    """The lazy gradient of `(y * upstream).sum()` with respect to each of `xs`.

    It flows through `persist` and `oc.save` for as long as the tensors that they returned are in
    use, and reads their stored values. A tensor that `y` was not computed from is an error, or gets
    zeros with `allow_unused`. A user's function must not capture a tensor that depends on `xs`;
    `pairwise` takes such tensors in `params`.

    >>> x = oc.asarray([1.0, 2.0])
    >>> oc.grad((x * x).sum(), [x])[0].compute()
    array([2., 4.])
    """
    xs = [xs] if isinstance(xs, Tensor) else list(xs)
    if not all(isinstance(each, Tensor) for each in (y, *xs)):
        raise UnsupportedError(
            "grad: y and xs must be tensors; wrap each array with oc.asarray before you use it"
        )
    seed = None if upstream is None else as_node(upstream, "grad")
    found = gradients(as_node(y, "grad"), as_nodes("grad", *xs), seed, allow_unused)
    return [Tensor(each) for each in found]
