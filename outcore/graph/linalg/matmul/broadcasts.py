"""Small stages that are broadcast over a large operand, such as the means of its columns."""

from __future__ import annotations

import math
from collections.abc import Sequence

from outcore.base.regions import Grid, band
from outcore.graph.core.lowering import Planner
from outcore.graph.core.materialize import Materialize, fused_behind
from outcore.graph.core.node import Fused, Node, Stage
from outcore.storage.tiles.layout import Layout

_LARGE_ELEMENTS = 2**28
_SLAB_ELEMENTS = 2**8
_TILE_ELEMENTS = 2**16


def refine_small_operands(
    planner: Planner, operands: Sequence[Node], beside: Node | None = None
) -> list[Node]:
    """Return `operands`, with the small stages inside very large ones copied into small slabs.

    Each band of the expression fetches a whole slab of such a stage, which may be as large as the
    band itself. The same holds if the operands are read `beside` the bands of a very large one.
    """
    refined: dict[Node, Node] = {}
    for operand in operands:
        size = (beside or operand).size
        if beside is None:  # An operand of a far larger product is read many times over.
            size = max(size, min(16 * size, operands[0].shape[-2] * operands[1].shape[-1] // 4))
        is_large = size >= _LARGE_ELEMENTS
        for each in fused_behind(operand) if is_large and not operand.streamed else ():
            if each in refined:
                continue
            if isinstance(each, Fused):
                refined[each] = each.rewire(lambda x: refined.get(x, x))
            elif _is_small_and_coarse(each, size):
                tile = tuple(map(planner.cap, band(each.shape, _TILE_ELEMENTS)))
                grid, slab = Grid.regular(each.shape, tile), band(tile, _SLAB_ELEMENTS)
                copy = Materialize(each, Layout(grid, each.dtype, slab=slab))
                refined[each] = copy if copy.peak <= planner.memory else each
    return [refined.get(operand, operand) for operand in operands]


def _is_small_and_coarse(target: Node, beside: int) -> bool:
    if not isinstance(target, Stage) or target.sparse or target.layout.fields:
        return False
    return 1024 * target.size <= beside and math.prod(target.grain) > 8 * _SLAB_ELEMENTS
