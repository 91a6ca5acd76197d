"""Keeping a gradient sparse while it is known to be zero off the entries of a sparse matrix.

That is so for the dense operand in `sparse * dense`, and for the element-wise ops before it.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from outcore.base.dtypes import HALVES
from outcore.graph.array.elementwise import Elementwise
from outcore.graph.array.support import find_support
from outcore.graph.array.views import Broadcast, ToDense, Transpose, dense, transpose, undo_dense
from outcore.graph.core.node import Node
from outcore.graph.custom.ops import Pairwise
from outcore.graph.linalg.matmul.op import MatMul
from outcore.graph.selection.sampling.ops import Sample

_TAKE_SPARSE = Broadcast | ToDense | Transpose | MatMul | Pairwise | Sample


def pull_back_sparsely(
    op: Node,
    upstream: Node,
    positions: Sequence[int],
    wanted: Collection[Node],
    on_path: Collection[Node],
) -> list[Node | None]:
    """Do as `op.gradients` does, with an `upstream` and results that may be sparse."""
    shares = op.gradients(upstream if isinstance(op, _TAKE_SPARSE) else dense(upstream), positions)
    if isinstance(op, MatMul) and upstream.sparse:
        return list(map(_arrange_product, shares))
    carriers = [_find_carrier(op, upstream, op.inputs[at]) for at in positions]
    # A sample's operand stays zero elsewhere only if no wanted tensor can add an entry.
    if isinstance(op, Sample) and op.support.matrix not in on_path:
        carriers = [None if any(each.sparse for each in wanted) else op.matrix]
    return [share and _confine(share, x) for share, x in zip(shares, carriers, strict=True)]


def _arrange_product(share: Node | None) -> Node:
    """Return a dense product, with its sparse side first so that entries add to whole rows."""
    assert isinstance(share, MatMul)
    a, b, rule = share.a, share.b, share.rule
    if a.sparse:
        return replace(share, pinned_sparse=False)
    swapped = rule.with_hints(rule.b_is_sparse, rule.a_is_sparse)
    return transpose(MatMul(transpose(b), transpose(a), swapped))


def _find_carrier(op: Node, upstream: Node, operand: Node) -> Node | None:
    """Return a sparse matrix off whose entries the gradient for `operand` is zero, if any."""
    if not isinstance(op, Elementwise):
        return None
    if len(op.carriers) == 1 and operand not in op.carriers:
        return op.carriers[0]
    return upstream if upstream.sparse else None


def _confine(share: Node, carrier: Node | None) -> Node:
    if carrier is None or (share := undo_dense(share)).sparse or share.dtype in HALVES:
        return share
    return Sample(find_support(carrier).make_node(), share)
