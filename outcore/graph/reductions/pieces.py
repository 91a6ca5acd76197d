"""The pieces in which a reduction takes an operand that is costly to make."""

from __future__ import annotations

import math
from collections.abc import Iterable

from outcore.base.regions import Shape, band
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Node

# A larger batch is taken in small pieces, which leaves it all the memory that it can get.
_LARGEST_WHOLE_BATCH = 2**22
_SMALL_PIECE, _LEAST_PIECE = 2**17, 2**10


def find_unit(x: Node, piece: Shape) -> Shape:
    """Return the box that a task finishes before the next. A streamed batch is made only once."""
    return band(x.shape, 1, x.grain) if x.streamed else piece


def adapt_pieces(planner: Planner, x: Node, usual: Iterable[Shape]) -> Iterable[Shape]:
    """Return ever smaller pieces for `x`, given the `usual` ones for data that is only read."""
    if x.streamed:
        size = math.prod(batch := band(x.shape, 1, x.grain))
        size = size if size <= _LARGEST_WHOLE_BATCH else _SMALL_PIECE
        halvings = range(max(1, (size // _LEAST_PIECE).bit_length()))
        return (band(batch, size >> each) for each in halvings)
    if not x.is_opaque or planner.slots == 1:
        return usual
    # A user's function may take any time, so every slot gets pieces, however few the elements.
    *larger, smallest = usual
    return [*(each for each in larger if 8 * planner.slots * math.prod(each) <= x.size), smallest]
