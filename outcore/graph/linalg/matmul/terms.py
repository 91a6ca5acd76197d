"""Which parts of two operands meet in a tile of their product."""

from __future__ import annotations

from outcore.base.pattern import Pattern
from outcore.base.regions import Region, meet, volume
from outcore.graph.core.node import Node


def inner_spans(a: Pattern | None, b: Pattern | None, region: Region, inner: range) -> list[range]:
    """List the inner ranges where neither operand is empty. None crosses the edge of a tile."""
    spans = [inner] if inner else []
    for pattern, outer in ((a, region[-2]), (b and b.T, region[-1])):
        if pattern is not None:
            positions = sorted({k for _, k in pattern.occupied((outer, inner))})
            spans = _intersect(spans, [pattern.grid.span(1, k) for k in positions])
    return spans


def inner_runs(a: Pattern | None, b: Pattern | None, region: Region, inner: range) -> list[range]:
    """Return `inner_spans` with those that touch joined, which is far fewer for a triangle."""
    runs = [inner] if inner else []
    for pattern, outer in ((a, region[-2]), (b and b.T, region[-1])):
        if pattern is not None:
            runs = _intersect(runs, pattern.list_runs(outer))
    return runs


def _intersect(a: list[range], b: list[range]) -> list[range]:
    shared, i, j = [], 0, 0
    while i < len(a) and j < len(b):
        if both := meet(a[i], b[j]):
            shared.append(both)
        i, j = (i + 1, j) if a[i].stop <= b[j].stop else (i, j + 1)
    return shared


def list_occupied_rows(x: Node, rows: range, inner: range, transposed: bool = False) -> list[range]:
    """Cut `rows` so that each part of a sparse operand lies in one of its non-empty tiles."""
    if not x.sparse or x.pattern is None:
        return [rows]
    pattern = x.pattern.T if transposed else x.pattern
    return [meet(rows, pattern.grid.span(0, i)) for i, _ in pattern.occupied((rows, inner))]


def estimate_density(x: Node, region: Region) -> float:
    """Return the share of entries in the tiles that `region` touches, which is never zero."""
    if not x.sparse or x.pattern is None:
        return 1
    grid = x.pattern.grid
    tiles = tuple(
        range(grid.span(axis, at[0]).start, grid.span(axis, at[-1]).stop)
        for axis, at in enumerate(grid.touching(region))
    )
    return max(1, x.pattern.bound(tiles)) / volume(tiles)
