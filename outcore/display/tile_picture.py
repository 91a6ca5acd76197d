"""The geometry of a picture of a tensor's tiles, from its metadata."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from outcore.base.pattern import Pattern
from outcore.base.regions import Grid, Shape, ceil_div

_LONG_SIDE, _SHORT_SIDE = 130, 22
_MOST_CELLS_A_SIDE = 26


class TilePicture(NamedTuple):
    """The shapes that a template draws."""

    width: int
    height: int
    rows: str
    columns: str
    lines: str  # This is an SVG path.
    shades: dict[float, str]  # Each opacity has an SVG path.
    is_tiled: bool
    is_batch: bool


def tile_picture(shape: Shape, grid: Grid | None, pattern: Pattern | None) -> TilePicture:
    """Draw the last two axes, which `grid` and `pattern` cover. A vector is drawn as one row."""
    rows, columns = (1, *shape)[-2:]
    cells = _coarsen(grid or Grid.regular((rows, columns), (rows, columns)))
    # The square root keeps a thin matrix visible, and still thin.
    height, width = (
        max(_SHORT_SIDE, round(_LONG_SIDE * math.sqrt(size / max(rows, columns))))
        for size in (rows, columns)
    )
    ys, xs = cells.edges(0) / rows * height, cells.edges(1) / columns * width
    lines = [f"M0 {y:.4g}H{width}" for y in ys[1:-1]] + [f"M{x:.4g} 0V{height}" for x in xs[1:-1]]
    shades: dict[float, str] = defaultdict(str)
    if pattern is None:
        shades[0.55 if grid else 0.15] = f"M0 0H{width}V{height}H0z"
    else:
        for i, j, opacity in _shade(pattern, cells):
            shades[opacity] += (
                f"M{xs[j]:.4g} {ys[i]:.4g}H{xs[j + 1]:.4g}V{ys[i + 1]:.4g}H{xs[j]:.4g}z"
            )
    labels = f"{rows:,}" if len(shape) > 1 else "", f"{columns:,}"
    return TilePicture(width, height, *labels, "".join(lines), shades, bool(grid), len(shape) > 2)


def _coarsen(grid: Grid) -> Grid:
    starts = (each[:: ceil_div(len(each), _MOST_CELLS_A_SIDE)] for each in grid.starts)
    return Grid(grid.shape, tuple(starts))


def _shade(pattern: Pattern, cells: Grid) -> list[tuple[int, int, float]]:
    """List the cells that may hold non-zeros, and make the denser ones darker."""
    counts = pattern.regrid(cells).counts.tocoo()
    heights, widths = (np.diff(cells.edges(axis)).astype(float) for axis in (0, 1))
    density = counts.data / (heights[counts.row] * widths[counts.col])
    opacities = np.round(0.2 + 0.4 * np.sqrt(density / density.max(initial=0)), 1)
    return list(zip(counts.row.tolist(), counts.col.tolist(), opacities.tolist(), strict=True))
