"""The geometry of a plan's diagram: stages from left to right, each after those that it reads."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from outcore.scheduling.planning.summary import StagePlan

# A box's width and height, and the distances from one to the next.
_LABELLED, _SMALL = (128, 38, 150, 52), (12, 12, 22, 18)
_MOST_LABELLED = 9  # With more boxes along either axis, none has a label.
_SMALL_COLUMNS = 40  # A longer chain carries on below.


class StageDiagram(NamedTuple):
    """The boxes and edges that a template draws."""

    width: int
    height: int
    box: tuple[int, int]
    corners: list[tuple[int, int]]
    edges: str  # This is an SVG path.
    is_labelled: bool


def stage_diagram(stages: Sequence[StagePlan]) -> StageDiagram:
    """Lay out the stages of a plan."""
    places = _place_stages(stages)
    is_labelled = all(max(place) < _MOST_LABELLED for place in places)
    width, height, across, down = _LABELLED if is_labelled else _SMALL
    lanes = 1 + max((lane for _, lane in places), default=0)
    if lanes > _MOST_LABELLED:  # Many stages side by side are packed in order instead.
        places, lanes = [(position, 0) for position in range(len(stages))], 1
    corners = [
        (depth % _SMALL_COLUMNS * across, (depth // _SMALL_COLUMNS * lanes + lane) * down)
        for depth, lane in places
    ]
    edges = []
    for position, (x, y) in enumerate(corners):
        for from_x, from_y in (corners[at] for at in stages[position].inputs if at < position):
            start, end = (from_x + width, from_y + height // 2), (x, y + height // 2)
            # An edge that skips a column runs in the gap below the boxes.
            low = max(from_y, y) + (height + down) // 2
            edges.append(
                _draw_edge(start, end, across - width, low if x - from_x > across else None)
            )
    right, bottom = (max((corner[axis] for corner in corners), default=0) for axis in (0, 1))
    size = right + width + 4, bottom + down + 4
    return StageDiagram(*size, (width, height), corners, "".join(edges), is_labelled)


def _place_stages(stages: Sequence[StagePlan]) -> list[tuple[int, int]]:
    """Give each stage a column, and a lane in that column."""
    places: list[tuple[int, int]] = []
    filled: Counter[int] = Counter()
    for position, stage in enumerate(stages):
        # A factor and its partials read each other.
        depth = max((places[at][0] + 1 for at in stage.inputs if at < position), default=0)
        places.append((depth, filled[depth]))
        filled[depth] += 1
    return places


def _draw_edge(start: tuple[int, int], end: tuple[int, int], gap: int, low: int | None) -> str:
    def bend(x: int, y: int, to_y: int) -> str:
        return f"C{x + gap // 2} {y} {x + gap // 2} {to_y} {x + gap} {to_y}"

    (x, y), (to_x, to_y) = start, end
    if to_x < x:  # An edge to the next line is drawn as two loose ends.
        return f"M{x} {y}h{gap // 2}M{to_x} {to_y}h-2"
    if low is None:
        return f"M{x} {y}{bend(x, y, to_y)}"
    return f"M{x} {y}{bend(x, y, low)}H{to_x - gap}{bend(to_x - gap, low, to_y)}"
