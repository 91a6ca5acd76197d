"""Small pictures of the state of each stage's tiles."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from outcore.base.regions import Shape, ceil_div
from outcore.graph.core.records import RecordStage, TreePlaces
from outcore.scheduling.running.progress import Progress, TileState

MOST_CELLS_A_SIDE = 64
MOST_STAGES = 12
_TREE_HEIGHT = 32

# A cell that stands for several tiles shows the last of these that any of them is in.
_ORDER = [TileState.ZERO, TileState.RESUMED, TileState.DONE, TileState.WAITING, TileState.RUNNING]
_LETTERS = np.frombuffer(b".sdwr", np.uint8)
_PRECEDENCE = np.argsort(_ORDER).astype(np.uint8)


class TileMaps:
    """The maps of one run's stages."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._cells: dict[int, tuple[Shape, np.ndarray, np.ndarray]] = {}

    def current(self) -> list[dict[str, Any]]:
        """Draw the running stages, then those that wait, and then the last to have ended."""
        urgency = {}
        for position in range(len(self._progress.plan.stages)):
            states = self._progress.tile_states(position)[2]
            if states.size:
                rank = max(int(_PRECEDENCE[states].max()), _ORDER.index(TileState.DONE))
                is_over = _ORDER[rank] == TileState.DONE
                urgency[position] = rank, position if is_over else -position
        shown = sorted(urgency, key=urgency.__getitem__)[-MOST_STAGES:]
        return [self._map(position) for position in sorted(shown)]

    def _map(self, position: int) -> dict[str, Any]:
        counts, coords, states = self._progress.tile_states(position)
        if position not in self._cells:
            made = self._progress.get_stage(position)
            if isinstance(made, RecordStage) and (tree := made.place_in_tree()):
                self._cells[position] = _assign_tree_cells(tree, coords[:, 0])
            elif isinstance(made, RecordStage) and (places := made.place_in_grid()) is not None:
                cut = _assign_cells(tuple(places.max(0) + 1), places[coords[:, 0]])
                self._cells[position] = *cut, np.arange(len(coords))
            else:
                self._cells[position] = *_assign_cells(counts, coords), np.arange(len(coords))
        shape, cells, owners = self._cells[position]
        shown = np.zeros(math.prod(shape), np.uint8)
        np.maximum.at(shown, cells, _PRECEDENCE[states[owners]])
        tally = np.bincount(states, minlength=len(TileState)).tolist()
        tally[TileState.ZERO] = math.prod(counts) - len(states)
        stage, made = self._progress.plan.stages[position], self._progress.get_stage(position)
        is_grid = isinstance(made, RecordStage) and made.place_in_grid() is not None
        return {
            "number": position + 1,
            "name": stage.name,
            "shape": stage.shape,
            "grid": counts,
            "planned_seconds": stage.seconds,
            "tiles": {state.name.lower(): tally[state] for state in TileState},
            "map": [row.tobytes().decode() for row in _LETTERS[shown].reshape(shape)],
            **(
                _shade_by_rank(self._progress.tile_ranks(position), shape, cells) if is_grid else {}
            ),
        }


def _shade_by_rank(ranks: np.ndarray, shape: Shape, cells: np.ndarray) -> dict[str, Any]:
    """Give each cell a digit, which grows with the logarithm of its highest rank."""
    if (highest := int(ranks.max())) < 0:
        return {}
    shades = np.zeros(math.prod(shape), np.uint8)
    digits = np.round(9 * np.log1p(np.maximum(ranks, 0)) / math.log1p(max(1, highest)))
    np.maximum.at(shades, cells, digits.astype(np.uint8))
    return {
        "shades": [row.tobytes().decode() for row in (shades + ord("0")).reshape(shape)],
        "median_rank": round(np.median(ranks[ranks >= 0])),
    }


def _assign_cells(counts: Shape, coords: np.ndarray) -> tuple[Shape, np.ndarray]:
    """Give the map's shape and each tile's cell. A line is wrapped, and a batch is stacked."""
    total, long_axes = math.prod(counts), [count for count in counts if count > 1]
    width = long_axes[-1] if len(long_axes) > 1 else math.isqrt(total - 1) + 1
    height = ceil_div(total, width)
    flat = np.ravel_multi_index(tuple(coords.T), counts) if counts else np.zeros(1, int)
    down, across = ceil_div(height, MOST_CELLS_A_SIDE), ceil_div(width, MOST_CELLS_A_SIDE)
    shape = ceil_div(height, down), ceil_div(width, across)
    return shape, flat // width // down * shape[1] + flat % width // across


def _assign_tree_cells(
    tree: TreePlaces, records: np.ndarray
) -> tuple[Shape, np.ndarray, np.ndarray]:
    """Give the shape of a tree's map, its cells, and for each the position of its record."""
    levels, width = int(tree.levels.max()) + 1, MOST_CELLS_A_SIDE
    height = min(_TREE_HEIGHT, levels)
    thickness = min(4, _TREE_HEIGHT // height)
    cells, owners = [], []
    for position, (level, start, stop) in enumerate(zip(*(v[records] for v in tree), strict=True)):
        top, left = level * height // levels * thickness, min(width - 1, round(start * width))
        columns = range(left, max(left + 1, round(stop * width)))
        own = [row * width + column for row in range(top, top + thickness) for column in columns]
        cells += own
        owners += [position] * len(own)
    return (height * thickness, width), np.array(cells), np.array(owners)
