"""Matrix products: their shape rule, their gradient, and which stage computes them."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from outcore.base.dtypes import promote, widen
from outcore.base.errors import InvalidArgumentError
from outcore.base.regions import Shape
from outcore.graph.array.elementwise import RELU_GRAD, Elementwise, adjoint, cast
from outcore.graph.array.views import broadcast_shape, dense, unit_axes
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Node, node
from outcore.graph.linalg.matmul.rule import ProductRule
from outcore.graph.linalg.matmul.streaming import multiply_streamed, stream_product
from outcore.graph.linalg.matmul.tiling import dense_product


@node
class MatMul(Node):
    """The product of two matrices, or of two stacks of them, with one dtype.

    A sparse one is replaced by `settle_sparsity`, so only dense ones are lowered.
    """

    a: Node
    b: Node
    rule: ProductRule
    pinned_sparse: bool | None = None  # None leaves the choice to the planner.

    def __post_init__(self) -> None:
        a, b, self.name = self.a, self.b, self.rule.name
        if a.shape[-1] != b.shape[-2]:
            raise InvalidArgumentError(
                f"{self.name}: cannot multiply shapes {a.shape} and {b.shape}: the inner sizes "
                f"{a.shape[-1]} and {b.shape[-2]} differ; check the transposes"
            )
        batch = broadcast_shape(self.name, a.shape[:-2], b.shape[:-2])
        self.shape, self.dtype = (*batch, a.shape[-2], b.shape[-1]), a.dtype
        self.sparse = a.sparse and b.sparse if self.pinned_sparse is None else self.pinned_sparse
        self.compiled = a.sparse or b.sparse  # So a refusal need not wait for an import.
        self.reads_once = not self.compiled  # A sparse matrix is slow to cut to another's batches.

    def lower(self, planner: Planner) -> Node:
        if self.size and (self.a.streamed or self.b.streamed):
            return multiply_streamed(planner, self.a, self.b, self.rule, self.shape)
        return dense_product(planner, self.a, self.b, self.rule)

    def stream(self, planner: Planner, grain: Shape) -> Iterable[Node]:
        if not self.reads_once and (self.a.streamed or self.b.streamed):
            return ()
        return stream_product(planner, self.a, self.b, self.rule, self.shape, grain)

    def gradient(self, upstream: Node, position: int) -> Node:
        rule = self.rule
        # TensorFlow's Relu rule: the upstream gradient is hinted sparse by what produced it.
        relu = isinstance(upstream, Elementwise) and upstream.function == RELU_GRAD
        hinted = rule.measured and relu
        if position == 0:
            return matmul(upstream, adjoint(self.b), rule.with_hints(hinted, rule.b_is_sparse))
        return matmul(adjoint(self.a), upstream, rule.with_hints(rule.a_is_sparse, hinted))


def matmul(a: Node, b: Node, rule: ProductRule | None = None, sparse: bool | None = None) -> Node:
    """Multiply vectors, matrices or batches as NumPy does. `sparse` pins the result's kind."""
    rule = rule or ProductRule()
    if not a.ndim or not b.ndim:
        raise InvalidArgumentError(
            f"{rule.name}: got shapes {a.shape} and {b.shape}; multiply by a scalar with *"
        )
    if sparse is not None and not isinstance(sparse, bool | np.bool_):
        raise InvalidArgumentError(f"{rule.name}: sparse is {sparse!r}; give True, False or None")
    if sparse and (a.ndim, b.ndim) != (2, 2):
        raise InvalidArgumentError(
            f"{rule.name}: only a product of two matrices can be sparse, and the shapes are "
            f"{a.shape} and {b.shape}; leave out sparse=True"
        )
    if max(a.ndim, b.ndim) > 2:
        a, b = dense(a), dense(b)
    dtype = promote(a.dtype, b.dtype)
    if a.sparse or b.sparse or sparse:
        dtype = widen(dtype)
    left = cast(unit_axes(a, (1, *a.shape)) if a.ndim == 1 else a, dtype)
    right = cast(unit_axes(b, (*b.shape, 1)) if b.ndim == 1 else b, dtype)
    product = MatMul(left, right, rule, None if sparse is None else bool(sparse))
    *batch, rows, columns = product.shape
    return unit_axes(product, (*batch, *[rows][: a.ndim - 1], *[columns][: b.ndim - 1]))


def sparse_matmul(
    a: Node, b: Node, a_is_sparse: bool, b_is_sparse: bool, sparse: bool | None = None
) -> Node:
    """Multiply as TensorFlow's SparseMatMul, which finds and skips the zeros of dense operands."""
    dtype = np.result_type(widen(a.dtype), widen(b.dtype))
    rule = ProductRule("sparse_matmul", True, bool(a_is_sparse), bool(b_is_sparse))
    return matmul(cast(a, dtype), cast(b, dtype), rule, sparse)


def structured_matmul(a: Node, b: Node) -> Node:
    """Multiply inside another op, where tiles that are known to be zero may be left unread."""
    return matmul(a, b, ProductRule(trusts_patterns=True))
