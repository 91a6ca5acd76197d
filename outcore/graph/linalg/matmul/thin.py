"""Products of a large matrix and a few vectors, which should take little longer than its read.

The matrix is taken in the order in which it is stored, in pieces that stay in the cache.
"""

from __future__ import annotations

from collections.abc import Iterator

from outcore.base.regions import Shape, round_up
from outcore.graph.core.lowering import Planner
from outcore.graph.core.materialize import is_light
from outcore.graph.core.needs import CACHED_BYTES, band_as_stored
from outcore.graph.core.node import Node
from outcore.graph.linalg.matmul.broadcasts import refine_small_operands
from outcore.graph.linalg.matmul.rule import ProductRule, symmetry

MOST_VECTORS = 32
_MOST_PIECES = 32  # A task takes up to this many, unless its tile would be too short.


def find_long_axis(a: Node, b: Node, rule: ProductRule) -> int | None:
    """Return the axis of `a @ b` that the large matrix gives, or None if it is no thin product."""
    if rule.measured or any(x.ndim > 2 or x.sparse or x.pattern for x in (a, b)):
        return None
    axis = int(b.shape[1] > a.shape[0])
    matrix, is_thin = (a, b)[axis], min(a.shape[0], b.shape[1]) <= MOST_VECTORS
    is_large = matrix.size * matrix.dtype.itemsize > CACHED_BYTES
    return axis if is_thin and is_large and is_light(matrix) and not symmetry(a, b, rule) else None


def measure_piece(matrix: Node, axis: int, depth: int) -> int:
    """Return how far a piece of a slab of this depth reaches along the long `axis`."""
    grain, fitting = matrix.grain[axis], CACHED_BYTES // matrix.dtype.itemsize // depth
    return fitting if fitting >= matrix.shape[axis] else grain * max(1, fitting // grain)


def _choose_depth(planner: Planner, matrix: Node, axis: int, vectors: int) -> int:
    # Each piece also passes over a part of the vectors and of the result, which must be smaller.
    least = (8 * vectors, 16 * vectors)[:: -1 if axis else 1]
    grain = tuple(map(round_up, least, matrix.grain))
    elements = CACHED_BYTES // matrix.dtype.itemsize
    return planner.cap(band_as_stored(matrix, matrix.shape, elements, grain)[1 - axis])


def _refetches(matrix: Node, vectors: Node, axis: int, depth: int) -> bool:
    """Whether slabs of this depth would fetch the vectors' chunks too often."""
    times = min(vectors.grain[axis], vectors.shape[axis]) / depth
    return times > 1 and times * vectors.size > matrix.size / 16


def propose_thin_tiling(
    planner: Planner, a: Node, b: Node, rule: ProductRule
) -> Iterator[tuple[Shape, int]]:
    """Yield a tile and the depth of its slabs, if the product is thin."""
    if (axis := find_long_axis(a, b, rule)) is None:
        return
    matrix, vectors = (b, a) if axis else (a, b)
    count, elements = vectors.shape[1 - axis], CACHED_BYTES // matrix.dtype.itemsize
    depth = _choose_depth(planner, matrix, axis, count)
    if _refetches(matrix, vectors, axis, depth):
        return
    each_task = min(matrix.size // (2 * planner.slots), _MOST_PIECES * elements)
    wanted = max(128 * count, min(each_task // a.shape[1], elements // count) + 1)
    length = round_up(wanted, measure_piece(matrix, axis, depth))
    tile = planner.cap(min(length, matrix.shape[axis])), planner.cap(count)
    yield tile[:: -1 if axis else 1], depth


def refine_vectors(planner: Planner, a: Node, b: Node, rule: ProductRule) -> tuple[Node, Node]:
    """Return the operands, with stored vectors in small slabs if the product takes thin ones."""
    if (axis := find_long_axis(a, b, rule)) is None:
        return a, b
    matrix, vectors = (b, a) if axis else (a, b)
    depth = _choose_depth(planner, matrix, axis, vectors.shape[1 - axis])
    if _refetches(matrix, vectors, axis, depth):
        (vectors,) = refine_small_operands(planner, [vectors], matrix)
    return (vectors, matrix) if axis else (matrix, vectors)
