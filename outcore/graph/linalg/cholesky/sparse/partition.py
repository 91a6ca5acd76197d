"""Cutting an analysed factor into panels, groups, cells and records of a given size."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from outcore.base.pattern import MAX_SPARSE_EDGE, balanced_starts, count_overlaps
from outcore.graph.linalg.cholesky.sparse.analysis import Analysis, get_adjacency
from outcore.graph.linalg.cholesky.sparse.blocking import Blocking
from outcore.graph.linalg.cholesky.sparse.matrix import invert_permutation

# A column costs a solve as much memory as this many entries, which limits a group's columns.
_COLUMN_WEIGHT = 8


class Partition(NamedTuple):
    """The table of cells, and the long vectors that it points into."""

    blocking: Blocking
    indexes: np.ndarray
    fronts: np.ndarray


class _Panels(NamedTuple):
    columns: np.ndarray  # These are the first columns, and then the number of columns.
    starts: np.ndarray  # A panel's rows are `rows[start:stop]`, and begin with its own columns.
    stops: np.ndarray
    rows: np.ndarray


def partition(graph: sp.csr_array, analysis: Analysis, entries: int) -> Partition:
    """Cut the factor into records of at most about `entries` entries."""
    from outcore.kernels.supernodal import grouping

    panels = _cut_panels(graph, analysis, find_widest_panel(entries))
    widths, heights = np.diff(panels.columns), panels.stops - panels.starts
    first_below = panels.rows[np.minimum(panels.starts + widths, panels.stops - 1)]
    parent = np.where(heights > widths, _label(panels.columns)[first_below], -1)
    weights = (heights + _COLUMN_WEIGHT) * widths + heights
    group_panels = grouping.group_panels(parent, weights, entries)
    group_columns = panels.columns[group_panels]
    group_of, count = _label(group_columns), len(group_panels) - 1

    blocks = grouping.cut_rows(panels.rows, panels.starts, panels.stops, group_of)
    keys = group_of[panels.columns[blocks[:, 0]]] * count + group_of[panels.rows[blocks[:, 1]]]
    order = np.argsort(keys, kind="stable")
    (panel, starts, stops), keys = blocks[order].T.copy(), keys[order]
    cell_blocks = np.flatnonzero(np.diff(keys, prepend=-1, append=-1))
    cell_groups, cell_rows = np.divmod(keys[cell_blocks[:-1]], count)
    group_cells = np.searchsorted(cell_groups, range(count + 1))
    value_starts = _accumulate((stops - starts) * widths[panel])[cell_blocks]
    index_starts = _accumulate(stops - starts + 4)[cell_blocks] + 5 * np.arange(len(cell_blocks))
    index = grouping.write_indexes(
        cell_blocks, panels.columns[panel], widths[panel], starts, stops, panels.rows
    )

    # Each panel's rows in each group, and those of them that lie below its square.
    touched = sp.csr_array((stops - starts, (panel, keys % count)), shape=(len(widths), count))
    own = sp.csr_array((widths, (np.arange(len(widths)), _label(group_panels))), touched.shape)
    flops = _count_flops(touched - own, own, widths)[cell_rows, cell_groups]
    # A tile of L has only the rows of one group, so the rows in other groups do not count.
    tallest = np.repeat(np.maximum.reduceat(touched.data, touched.indptr[:-1]), widths)
    band_columns = _cut_within(group_columns, _accumulate(tallest), max(1, entries // 8))
    tiles = sp.coo_array(touched.T @ count_overlaps(panels.columns, band_columns))
    fronts, parents = _find_fronts(index, index_starts, group_cells, group_columns)
    table = Blocking(
        group_columns=group_columns,
        group_cells=group_cells,
        front_starts=_accumulate(np.array(list(map(len, fronts)))),
        parents=parents,
        widths=np.maximum.reduceat(widths, group_panels[:-1]),
        cell_rows=cell_rows,
        cell_flops=flops.astype(np.int64),
        index_starts=index_starts,
        value_starts=value_starts,
        record_cells=_cut_within(group_cells, value_starts, entries),
        band_columns=band_columns,
        tile_rows=tiles.row.astype(np.int64),
        tile_bands=tiles.col.astype(np.int64),
        tile_entries=tiles.data,
    )
    return Partition(table, index, np.concatenate(fronts))


def find_widest_panel(entries: int) -> int:
    """A record of a wide supernode is then four times as tall as wide, and so reads little."""
    return max(1, math.isqrt(entries // 4))


def _accumulate(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def _label(starts: np.ndarray) -> np.ndarray:
    """Return, for each position, the number of the run that it lies in."""
    return np.repeat(np.arange(len(starts) - 1), np.diff(starts))


def _cut_panels(graph: sp.csr_array, analysis: Analysis, widest: int) -> _Panels:
    """Find the supernodes' rows, and cut the supernodes that are too wide evenly."""
    from outcore.kernels.supernodal import symbolic

    order, firsts = analysis.permutation, analysis.supernodes
    owner, widths, lasts = _label(firsts), np.diff(firsts), firsts[1:] - 1
    starts = _accumulate(widths + analysis.counts[lasts] - 1)
    parent = np.append(owner, -1)[analysis.parent[lasts]]
    ordered = *get_adjacency(graph), order, invert_permutation(order)
    rows = symbolic.supernode_rows(*ordered, owner, parent, starts)
    pieces = -(-widths // widest)
    supernode = _label(before := _accumulate(pieces))
    skipped = (np.arange(before[-1]) - before[supernode]) * widths[supernode] // pieces[supernode]
    columns = np.append(firsts[supernode] + skipped, len(order))
    return _Panels(columns, starts[supernode] + skipped, starts[supernode + 1], rows)


def _count_flops(below: sp.csr_array, own: sp.csr_array, widths: np.ndarray) -> sp.csr_array:
    """Return the flops that go into cell (i, j), for every i from j on."""
    weighted = sp.diags_array(widths.astype(np.float64))
    updates, squares = below.T @ weighted @ below, own.T @ weighted @ own
    halves = sp.diags_array(updates.diagonal())  # A diagonal cell needs only one triangle.
    return sp.csr_array(2 * updates - halves + below.T @ weighted @ own + squares / 3)


def _cut_within(outer: np.ndarray, cumulative: np.ndarray, most: int) -> np.ndarray:
    """Cut each run of `outer` into runs that, single items aside, hold at most `most`."""
    cuts = [
        first + at
        for first, last in pairwise(outer.tolist())
        for at in balanced_starts(cumulative[first : last + 1], most, MAX_SPARSE_EDGE)
    ]
    return np.array([*cuts, outer[-1]], np.int64)


def _find_fronts(
    index: np.ndarray, index_starts: np.ndarray, group_cells: np.ndarray, group_columns: np.ndarray
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return each group's front and its parent."""
    parents = np.full(len(group_cells) - 1, -1)
    fronts: list[np.ndarray] = []
    inherited: list[list[np.ndarray]] = [[index[:0]] for _ in parents]
    for group, (first, last) in enumerate(pairwise(group_cells.tolist())):
        spans = pairwise(index_starts[first + 1 : last + 1].tolist())
        own = [index[start + index[start + 3] : stop] for start, stop in spans]
        rows = np.sort(np.concatenate([*own, *inherited[group]]))
        rows = rows[np.searchsorted(rows, group_columns[group + 1]) :]
        fronts.append(rows[np.diff(rows, prepend=-1) > 0])
        if rows.size:
            parents[group] = np.searchsorted(group_columns, rows[0], side="right") - 1
            inherited[parents[group]].append(fronts[-1])
    return fronts, parents


def choose_record_entries(
    analysis: Analysis, dtype: np.dtype, memory: int, edge: int | None
) -> int:
    """Return the first size to try. With 96 MiB a task or more, only the pattern decides it."""
    for_parallelism = max(2**18, analysis.nonzeros // 12)
    entries = min(
        2**25 // dtype.itemsize, for_parallelism, max(2**10, memory // (3 * dtype.itemsize))
    )
    entries = 2 ** (entries.bit_length() - 1)
    return min(entries, 4 * edge**2) if edge else entries
