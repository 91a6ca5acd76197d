"""The support of a sparse expression: the earliest matrix whose entries include all of its own."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from outcore.base.pattern import Pattern
from outcore.graph.array.views import Transpose, transpose
from outcore.graph.core.node import Node
from outcore.kernels.stored_entries import LOOKUP_BYTES


class Support(NamedTuple):
    """The positions of the stored entries of a sparse `matrix`, or of its transpose."""

    matrix: Node
    is_transposed: bool = False

    @property
    def T(self) -> Support:
        return Support(self.matrix, not self.is_transposed)

    def make_node(self) -> Node:
        """Return a sparse matrix that has these entries."""
        return transpose(self.matrix) if self.is_transposed else self.matrix


def find_support(x: Node) -> Support:
    """Return the support of a sparse `x`. A node that inherits one names it as its `support`."""
    is_transposed = False
    while isinstance(x, Transpose):
        x, is_transposed = x.operand, not is_transposed
    support = getattr(x, "support", None) or Support(x)
    return support.T if is_transposed else support


def unite_patterns(matrices: Sequence[Node]) -> Pattern | None:
    """Bound the entries that any of `matrices` has. Those that share a support count once."""
    patterns = [*{find_support(each): each.pattern for each in matrices}.values()]
    return reduce(operator.add, patterns) if all(patterns) else None


def count_foreign_bytes(target: Node) -> int:
    """Return what operands with another support add to any one tile of a sparse `target`."""
    assert target.pattern is not None
    grid, support = target.pattern.grid, find_support(target)
    # Such an operand has other tiles, so it is also joined from several.
    return sum(
        x.pattern.regrid(grid).most * (LOOKUP_BYTES + 4 * (8 + x.dtype.itemsize))
        for x in target.inputs
        if x.sparse and x.pattern and find_support(x) != support
    )
