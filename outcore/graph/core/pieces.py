"""Choosing the pieces in which a large region is read."""

from __future__ import annotations

import math

from outcore.base.regions import Shape
from outcore.graph.core.lowering import Planner

_SHORT_SLAB_ELEMENTS = 2**14


def takes_slow_pieces(planner: Planner) -> bool:
    """Whether an op should end its candidates with pieces so small that they are slow.

    Otherwise it is quicker to run fewer tasks at once, which leaves each of them more memory.
    """
    return planner.slots == 1


def shorten_slab(tile: Shape) -> Shape | None:
    """Return a short slab for a narrow tile that is read a few rows at a time, or else None."""
    # A slab must divide its tile. Below this height, the nearest divisor could be tiny.
    width, least = math.prod(tile[1:]), math.isqrt(tile[0]) + 1
    fits = width * least <= _SHORT_SLAB_ELEMENTS
    return (_SHORT_SLAB_ELEMENTS // width, *tile[1:]) if fits else None
