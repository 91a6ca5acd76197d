"""Which terms each task of a factorization subtracts.

Near the root each group waits for the one before it, which would leave workers idle. So there a
record is made in steps: partials take the terms of distant descendants, and can start early. Terms
are always subtracted from the most distant to the nearest, so the bits are the same either way.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from outcore.graph.linalg.cholesky.sparse.blocking import Blocking

# A partial is worth writing and reading back only if it takes this many flops for each entry.
_LEAST_PARTIAL_FLOPS = 2000
# Partials end at these distances. A few workers are kept busy by the last alone.
_DISTANCES = (96, 24, 8, 3)
_FEW_SLOTS = 4


class Step(NamedTuple):
    """The making of a record, or of one of its partials."""

    record: int
    distances: range  # It subtracts the terms of the groups that lie this far down the tree.
    start: int | None  # It starts from this partial, or else from the matrix.
    flops: float  # These are counted for real numbers.


def find_terms(table: Blocking, step: Step) -> Iterator[tuple[int, int, range]]:
    """Yield each term of a step in order: its distance, its cell (j, k), and its cells (i, k)."""
    group, rows = table.get_group(step.record), table.find_rows(step.record)
    for source, top in table.find_sources(group):
        distance = table.depths[source] - table.depths[group]
        if distance in step.distances and (cells := table.find_cells(source, rows)):
            yield distance, top, cells


def find_awaited(table: Blocking, step: Step) -> list[int]:
    """Return the few records of other groups that stand for all those which a step reads.

    A record waits for its children's records of the same rows, and so for all its descendants'.
    """
    group, rows = table.get_group(step.record), table.find_rows(step.record)
    nearest = [group]
    for _ in range(step.distances.start):
        nearest = [child for each in nearest for child in table.children[each]]
    spans = ((at, table.find_rows(at)) for each in nearest for at in table.get_records(each))
    return [
        record
        for record, theirs in spans
        if group in theirs or (theirs.start < rows.stop and rows.start < theirs.stop)
    ]


def plan_steps(table: Blocking, slots: int) -> tuple[list[Step], list[Step]]:
    """Return the steps that make partials, and the step that finishes each record."""
    flops = np.add.reduceat(table.cell_flops.astype(np.float64), table.record_cells[:-1])
    finals = [Step(at, range(1, len(table.groups)), None, flops[at].item()) for at in table.records]
    subtrees = np.add.reduceat(flops, table.first_records[:-1])
    for group in np.flatnonzero(table.parents >= 0).tolist():
        subtrees[table.parents[group]] += subtrees[group]
    # Smaller subtrees are many enough to run side by side.
    crowded = np.flatnonzero((subtrees > 0.75 * flops.sum() / slots) & (slots > 1))
    distances = _DISTANCES if slots > _FEW_SLOTS else _DISTANCES[-1:]
    partials: list[Step] = []
    for group in crowded.tolist():
        for record in table.get_records(group):
            finals[record] = _split_step(table, finals[record], distances, partials)
    return partials, finals


def _split_step(table: Blocking, step: Step, cuts: tuple[int, ...], partials: list[Step]) -> Step:
    """Add the partials of `step` to the list, and return what is left of it."""
    entries = table.count_entries(table.get_cells(step.record))
    # These weights are the flops if each group is one panel. They share out the exact total.
    weights = np.zeros(max(cuts) + 1)
    weights[0] = entries * table.widths[table.get_group(step.record)]
    for distance, top, cells in find_terms(table, step):
        products = table.count_entries(range(top, top + 1)) * table.count_entries(cells)
        weights[min(distance, max(cuts))] += 2 * products / table.widths[table.cell_groups[top]]
    weights *= step.flops / weights.sum()
    for cut in cuts:
        if (
            flops := float(weights[cut : step.distances.stop].sum())
        ) > _LEAST_PARTIAL_FLOPS * entries:
            partials.append(step._replace(distances=range(cut, step.distances.stop), flops=flops))
            step = Step(step.record, range(1, cut), len(partials) - 1, step.flops - flops)
    return step
