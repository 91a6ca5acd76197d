"""The gradient for a matrix, given that for its factor, where only a likelihood used the factor.

Going back through the factor takes seven factorizations' flops. But `logdet` gives a multiple of
the inverse, which takes two, and `cho_solve` gives a product of thin matrices, which takes none.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from functools import reduce as fold_left
from itertools import combinations

import numpy as np

from outcore.base.regions import Region
from outcore.graph.array.elementwise import Elementwise, adjoint, ufunc
from outcore.graph.array.indexing import getitem
from outcore.graph.array.rearrange import concatenate
from outcore.graph.array.views import Needs
from outcore.graph.core import cost
from outcore.graph.core.node import Fused, Node, node
from outcore.graph.linalg.cholesky.op import LogDetGradient, cho_inverse, differentiate_factor
from outcore.graph.linalg.matmul.op import MatMul, matmul
from outcore.graph.linalg.matmul.rule import unwrap
from outcore.graph.linalg.matrices import Diagonal, Tril
from outcore.graph.linalg.solve import Solve
from outcore.storage.source import Block

_MOST_FUSED_COLUMNS = 16

_add_up = partial(fold_left, partial(ufunc, np.add))


def differentiate_matrix(factor: Node, upstream: Node) -> Node:
    """Return the gradient for the matrix whose factor, lazy or stored, is `factor`."""
    terms = _list_terms(upstream)
    own = [t for t in terms if isinstance(t, LogDetGradient) and t.argument_id == id(factor)]
    shares = [_differentiate_logdet(factor, term) for term in own]
    rest = [term for term in terms if term not in own]
    thin = {at: pair for at, term in enumerate(rest) if (pair := _match_thin(factor, term))}
    paired: set[int] = set()
    for (first, (u, z)), (second, (x, w)) in combinations(thin.items(), 2):
        if not {first, second} & paired and _are_alike(u.rhs, w) and _are_alike(x.rhs, z):
            paired |= {first, second}
            shares.append(_multiply_thin(u, x))
    return _add_up(shares) if len(paired) == len(rest) else differentiate_factor(factor, upstream)


def _list_terms(total: Node) -> list[Node]:
    """Undo the sum that `grad` makes, in which each further term is added on the right."""
    terms = []
    while isinstance(total, Elementwise) and total.name == "add" and len(total.inputs) == 2:
        if any(each.shape != total.shape for each in total.inputs):
            break
        total, term = total.inputs
        terms.append(term)
    return [total, *terms]


def _differentiate_logdet(factor: Node, term: LogDetGradient) -> Node:
    # Each element on the diagonal is 2 g / L[i, i], where g is the gradient for the logarithm.
    doubled = getitem(ufunc(np.multiply, Diagonal(factor), term.operand), np.s_[..., :1, None])
    return ufunc(np.multiply, ufunc(np.multiply, doubled, 0.5), cho_inverse(factor))


@node
class _ThinProduct(Fused):
    """`left` times the adjoint of `right`. They have so few columns that it is never stored."""

    left: Node
    right: Node
    name = "outer"
    cost = cost.SIMPLE

    def __post_init__(self) -> None:
        self.shape, self.dtype = (self.left.shape[0],) * 2, self.left.dtype

    def needs(self, region: Region) -> Needs:
        columns = range(self.left.shape[1])
        return [(self.left, (region[0], columns)), (self.right, (region[1], columns))]

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        return blocks[0] @ blocks[1].conj().T

    def gradient(self, upstream: Node, position: int) -> Node:
        return matmul(adjoint(upstream), self.left) if position else matmul(upstream, self.right)


def _multiply_thin(u: Node, x: Node) -> Node:
    """Return -(u xᴴ + x uᴴ) / 2."""
    left, right = ufunc(np.multiply, concatenate([u, x], 1), -0.5), concatenate([x, u], 1)
    if u.shape[1] <= _MOST_FUSED_COLUMNS:
        return _ThinProduct(left, right)
    return matmul(left, adjoint(right))


def _undo_adjoint(x: Node) -> Node | None:
    base, is_transposed, is_conjugated = unwrap(x)
    return base if is_transposed and (is_conjugated or x.dtype.kind != "c") else None


def _match_thin(factor: Node, term: Node) -> tuple[Solve, Node] | None:
    """If `term` is tril(-u vᴴ), and u is a solution with the adjoint of `factor`, return both.

    The two solves in `cho_solve` give tril(-L⁻ᴴ w zᴴ) and tril(-L⁻ᴴ z wᴴ). With u = L⁻ᴴ w and
    x = L⁻ᴴ z, together they give the matrix the gradient -(u xᴴ + x uᴴ) / 2.
    """
    triangle, is_upper, is_conjugated = unwrap(term)
    if is_upper or not isinstance(triangle, Tril) or triangle.k or term.ndim != 2:
        return None
    negated, is_transposed, is_conjugated_too = unwrap(triangle.operand)
    if not isinstance(negated, Elementwise) or negated.name != "negative":
        return None
    is_adjoint_or_plain = term.dtype.kind != "c" or is_transposed == (
        is_conjugated ^ is_conjugated_too
    )
    if not is_adjoint_or_plain or not isinstance(product := negated.inputs[0], MatMul):
        return None
    u, v = (product.a, _undo_adjoint(product.b))[:: -1 if is_transposed else 1]
    is_solution = (
        isinstance(u, Solve) and not u.lower_triangle and _undo_adjoint(u.matrix) is factor
    )
    return (u, v) if is_solution and v is not None else None  # type: ignore[return-value]


def _are_alike(a: Node, b: Node) -> bool:
    """`grad` makes a solve's solution once for each of its two inputs."""
    if not isinstance(a, Solve) or not isinstance(b, Solve):
        return a is b
    is_same_matrix = unwrap(a.matrix) == unwrap(b.matrix) and a.lower_triangle == b.lower_triangle
    return is_same_matrix and a.rhs is b.rhs
