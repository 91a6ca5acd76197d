"""Keeping candidates that are slow for no gain away from the planner."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from outcore.graph.core.lowering import AnyStage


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
