"""Rewriting an op graph into a cheaper one with the same values, just before it is lowered.

A job's identity is that of the graph as the user wrote it, so these rewrites never change it.
Gradients are taken from the user's graph too, so the nodes made here need none.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from outcore.base.dtypes import LINALG
from outcore.base.traversal import ancestors
from outcore.graph.array.elementwise import Elementwise, ufunc
from outcore.graph.array.indexing import getitem
from outcore.graph.array.rearrange import Reshape, group_axes, reshape
from outcore.graph.array.views import UnitAxes, matrix_transpose
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Node
from outcore.graph.linalg.matmul.op import MatMul
from outcore.graph.linalg.matmul.rule import ProductRule
from outcore.graph.linalg.matrices import Diagonal
from outcore.graph.one_pass.grouping import list_shared_inputs, share_bands
from outcore.graph.reductions.op import Reduce, reduce
from outcore.graph.reductions.shared_pass import share_passes
from outcore.graph.selection.stacking import stack_groups
from outcore.kernels.reductions.declared import SUM


def rewrite(planner: Planner, outputs: Sequence[Node]) -> Sequence[Node]:
    """Return nodes with the values of `outputs` that need fewer passes and copies."""
    outputs = _replace(outputs, _multiply_along_diagonals(outputs))
    for find in (_reduce_first, _fuse_reshapes, share_passes):
        outputs = _replace(outputs, find(list(ancestors(outputs))))
    for shared in list_shared_inputs(list(ancestors(outputs))):
        outputs = _replace(outputs, share_bands(planner, outputs, shared))
    return outputs


def stack_statistics(outputs: Sequence[Node]) -> Sequence[Node]:
    """Give each stack of groups one pass. It leaves far fewer nodes, so it should come first."""
    return _replace(outputs, stack_groups(list(ancestors(outputs))))


def _replace(outputs: Sequence[Node], replacements: Mapping[Node, Node]) -> Sequence[Node]:
    """Rebuild a graph with `replacements`, whose own inputs may be nodes that are replaced."""
    if not replacements:
        return outputs
    rebuilt: dict[Node, Node] = {}
    for each in ancestors(outputs, lambda each: replacements.get(each, each).inputs):
        rebuilt[each] = replacements.get(each, each).rewire(rebuilt.__getitem__)
    return [rebuilt[each] for each in outputs]


def _multiply_along_diagonals(outputs: Sequence[Node]) -> dict[Node, Node]:
    """Work out only the main diagonal of a product, if nothing else is wanted of it."""
    order, replacements = list(ancestors(outputs)), dict[Node, Node]()
    uses = Counter([*outputs, *(operand for each in order for operand in each.inputs)])
    for each in order:
        if isinstance(each, Diagonal) and isinstance(p := each.operand, MatMul) and not each.k:
            is_plain = p.dtype in LINALG and p.rule == ProductRule() and p.a.size and p.b.size
            if is_plain and uses[p] == 1 and not (p.a.sparse or p.b.sparse or p.sparse):
                key = ..., slice(each.shape[-1]), slice(None)
                rows, columns = (getitem(x, key) for x in (p.a, matrix_transpose(p.b)))
                replacements[each] = reduce(ufunc(np.multiply, rows, columns), SUM, -1)
    return replacements


def _reduce_first(order: Sequence[Node]) -> dict[Node, Node]:
    """Reduce before a reshape where that is the same, as in `x.reshape(len(x), -1).sum(1)`."""
    replacements: dict[Node, Node] = {}
    for each in order:
        if isinstance(each, Reduce) and isinstance(each.operand, Reshape) and each.operand.size:
            x, shape, axes = each.operand.operand, each.operand.shape, list[int]()
            for old, new in group_axes(x.shape, shape):
                if math.prod(each.shape[new]) == 1:
                    axes += range(x.ndim)[old]
                elif each.shape[new] != shape[new]:
                    break  # Only some of the axes that came from these are reduced.
            else:
                if axes:
                    reduced = Reduce(x, each.reduction, tuple(axes), each.dtype)
                    replacements[each] = reshape(reduced, each.shape)
    return replacements


def _fuse_reshapes(order: Sequence[Node]) -> dict[Node, Node]:
    """Fuse the reshapes that are only reduced or stored, and so are read in whole grains.

    Other ops may read across the runs that a reshape is made of, so they get a stored copy.
    """
    read_anyhow: set[Node] = set()
    for each in reversed(order):
        passes_on = isinstance(each, Elementwise | UnitAxes) and each not in read_anyhow
        if not passes_on and not isinstance(each, Reduce):
            read_anyhow.update(each.inputs)
    return {
        each: Reshape(each.operand, each.shape, is_stored=False)
        for each in order
        if isinstance(each, Reshape) and each not in read_anyhow
    }
