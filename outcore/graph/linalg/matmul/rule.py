"""Which terms of a product exist, and how its operands are related."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from outcore.graph.array.elementwise import Elementwise
from outcore.graph.array.views import Transpose
from outcore.graph.core.node import Node

Symmetry = Literal["symmetric", "hermitian"]


@dataclass(frozen=True)
class ProductRule:
    """How a product treats its operands' zeros, and the name under which it is shown."""

    name: str = "matmul"
    measured: bool = False  # If it is true, dense slabs are examined for zeros.
    a_is_sparse: bool = False
    b_is_sparse: bool = False
    trusts_patterns: bool = False  # If it is true, known zeros of dense operands cancel a NaN.
    wraps: bool = False  # If it is false, an integer result that does not fit is an error.

    def with_hints(self, a_is_sparse: bool, b_is_sparse: bool) -> ProductRule:
        """Return the same rule with other hints about which operands are mostly zero."""
        return replace(self, a_is_sparse=a_is_sparse, b_is_sparse=b_is_sparse)

    @property
    def skips_zeros_of(self) -> Literal["a", "b"] | None:
        """The dense operand whose zeros cancel even a NaN, as TensorFlow has it."""
        return "a" if self.a_is_sparse else "b" if self.b_is_sparse else None

    def ignores_zero_tiles(self, operand: Node, side: str) -> bool:
        """Whether the operand's empty tiles add nothing, whatever they are multiplied by."""
        trusted = operand.sparse or self.trusts_patterns or self.skips_zeros_of == side
        return trusted and operand.pattern is not None


def symmetry(a: Node, b: Node, rule: ProductRule) -> Symmetry | None:
    """Whether `a @ b` is a matrix times its own transpose or adjoint."""
    (left, *left_changes), (right, *right_changes) = unwrap(a), unwrap(b)
    # A hint treats NaN on its two sides differently, which can make the result unsymmetric.
    if left is not right or left_changes[0] == right_changes[0] or rule.skips_zeros_of:
        return None
    return "symmetric" if left_changes[1] == right_changes[1] else "hermitian"


def rewrap(view: Node, base: Node) -> Node:
    """Apply the transposes and conjugates of `view` to another `base`."""
    if unwrap(view)[0] is view:
        return base
    operand = rewrap(view.inputs[0], base)
    return view.rewire(lambda _: operand)


def unwrap(x: Node) -> tuple[Node, bool, bool]:
    """Return what is under transposes and conjugates, and whether each was applied."""
    transposed = conjugated = False
    while True:
        if isinstance(x, Transpose) and x.axes == (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2):
            x, transposed = x.operand, not transposed
        elif isinstance(x, Elementwise) and x.name == "conjugate":
            x, conjugated = x.inputs[0], not conjugated
        else:
            return x, transposed, conjugated
