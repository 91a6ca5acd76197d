"""The largest and smallest elements of a tensor."""

from __future__ import annotations

from outcore.api.core.conversion import TensorLike, as_integer, as_node, is_flag
from outcore.api.tensor import Tensor
from outcore.base.errors import InvalidArgumentError
from outcore.graph.reductions import topk as ranking


def topk(x: TensorLike, k: int, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` largest or smallest elements along `axis`, best first, and their indices.

    A tie goes to the lower index. NaN ranks above every number, as in `np.sort`. The zeros of a
    sparse matrix count, and both results are dense. The axis may have any length, but `k` elements
    must fit a task. Compute both results in one call, and `x` is read once.

    >>> oc.compute(*oc.topk([3.0, 7.0, 1.0, 7.0], 3))
    (array([7., 7., 3.]), array([1, 3, 0]))
    """
    if not is_flag(largest):
        raise InvalidArgumentError(f"topk: largest is {largest!r}; give True or False")
    k, axis = as_integer(k, "topk", "k", 0), as_integer(axis, "topk", "axis")
    values, indices = ranking.topk(as_node(x, "topk"), k, axis, bool(largest))
    return Tensor(values), Tensor(indices)
