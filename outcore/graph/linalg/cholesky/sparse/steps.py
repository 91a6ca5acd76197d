"""Which terms each task of a factorization subtracts.

Near the root each group waits for the one before it, so there a record is made by a chain of
partials. Its terms are numbered by their distance down the tree, and the most distant come first.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from outcore.graph.core.chain import Link, make_chain
from outcore.graph.linalg.cholesky.sparse.blocking import Blocking

# A partial is worth writing and reading back only if it takes this many flops for each entry.
_LEAST_PARTIAL_FLOPS = 2000
# Partials end at these distances. A few workers are kept busy by the last alone.
_DISTANCES = (96, 24, 8, 3)
_FEW_SLOTS = 4


class Update(NamedTuple):
    """The making of a record, or of one of its partials."""

    record: int
    link: Link
    flops: float  # These are counted for real numbers.


def find_terms(table: Blocking, step: Update) -> Iterator[tuple[int, int, range]]:
    """Yield each term of a step in order: its distance, its cell (j, k), and its cells (i, k)."""
    group, rows = table.get_group(step.record), table.find_rows(step.record)
    for source, top in table.find_sources(group):
        distance = table.depths[source] - table.depths[group]
        if distance in step.link.terms and (cells := table.find_cells(source, rows)):
            yield distance, top, cells


def find_awaited(table: Blocking, step: Update) -> list[int]:
    """Return the few records of other groups that stand for all those which a step reads.

    A record waits for its children's records of the same rows, and so for all its descendants'.
    """
    group, rows = table.get_group(step.record), table.find_rows(step.record)
    nearest = [group]
    for _ in range(step.link.terms.start):
        nearest = [child for each in nearest for child in table.children[each]]
    spans = ((at, table.find_rows(at)) for each in nearest for at in table.get_records(each))
    return [
        record
        for record, theirs in spans
        if group in theirs or (theirs.start < rows.stop and rows.start < theirs.stop)
    ]


def plan_steps(table: Blocking, slots: int) -> tuple[list[Update], list[Update]]:
    """Return the steps that make partials, and the step that finishes each record."""
    flops = np.add.reduceat(table.cell_flops.astype(np.float64), table.record_cells[:-1])
    whole = Link(range(1, len(table.groups)), None)
    finals = [Update(at, whole, flops[at].item()) for at in table.records]
    subtrees = np.add.reduceat(flops, table.first_records[:-1])
    for group in np.flatnonzero(table.parents >= 0).tolist():
        subtrees[table.parents[group]] += subtrees[group]
    # Smaller subtrees are many enough to run side by side.
    crowded = np.flatnonzero((subtrees > 0.75 * flops.sum() / slots) & (slots > 1))
    distances = _DISTANCES if slots > _FEW_SLOTS else _DISTANCES[-1:]
    partials: list[Update] = []
    for group in crowded.tolist():
        for record in table.get_records(group):
            *early, finals[record] = _split(table, finals[record], distances, len(partials))
            partials += early
    return partials, finals


def _split(table: Blocking, step: Update, cuts: tuple[int, ...], first: int) -> list[Update]:
    """Cut `step` into a chain, at those of `cuts` that pay. Its partials count from `first`."""
    entries = table.count_entries(table.get_cells(step.record))
    # These weights are the flops if each group is one panel. They share out the exact total.
    weights = np.zeros(max(cuts) + 1)
    weights[0] = entries * table.widths[table.get_group(step.record)]
    for distance, top, cells in find_terms(table, step):
        products = table.count_entries(range(top, top + 1)) * table.count_entries(cells)
        weights[min(distance, max(cuts))] += 2 * products / table.widths[table.cell_groups[top]]
    weights *= step.flops / weights.sum()
    parts, rest = {}, step.link.terms
    for cut in cuts:
        if (flops := float(weights[cut : rest.stop].sum())) > _LEAST_PARTIAL_FLOPS * entries:
            parts[range(cut, rest.stop)], rest = flops, range(1, cut)
    links, shares = make_chain([*parts, rest], first), [*parts.values()]
    shares.append(step.flops - sum(shares))
    return [Update(step.record, *each) for each in zip(links, shares, strict=True)]
