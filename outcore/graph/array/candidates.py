"""Offering the planner only those sizes of a task that are not needlessly slow."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from outcore.base.regions import Shape, band
from outcore.graph.core.lowering import AnyStage, Planner


def list_aligned_pieces(planner: Planner, shape: Shape, elements: int, grain: Shape) -> list[Shape]:
    """List ever smaller boxes of whole grains, starting at about `elements` in size."""
    sizes = (elements >> halvings for halvings in range(max(1, elements.bit_length() - 12)))
    return list(dict.fromkeys(tuple(map(planner.cap, band(shape, n, grain))) for n in sizes))


def drop_futile(stages: Iterable[AnyStage]) -> Iterator[AnyStage]:
    """Yield ever smaller `stages` until one needs at most a quarter more memory than the smallest.

    Part of a task's memory is fixed, such as a chunk of its input. Once that part dominates,
    smaller pieces save almost nothing and read the chunk many times, so fewer threads are faster.
    """
    remaining = iter(stages)
    yield (first := next(remaining))
    rest = list(remaining)
    enough = 1.25 * min(stage.peak for stage in (first, *rest))
    for previous, stage in zip((first, *rest), rest, strict=False):
        if previous.peak <= enough:
            return
        yield stage
