"""Choosing a Cholesky factorization's tiles, working out its fill, and cutting its updates."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from outcore.base.pattern import Pattern
from outcore.base.regions import Grid, ceil_div
from outcore.graph.array.views import dense
from outcore.graph.core import cost
from outcore.graph.core.lowering import SLAB_EDGE, Planner
from outcore.graph.core.materialize import fused_behind, store_if_cheaper
from outcore.graph.core.node import Node, Stage
from outcore.graph.linalg.checks.scan import TriangleScan, scan_triangles
from outcore.graph.linalg.cholesky.checks import Checks
from outcore.graph.linalg.cholesky.symbolic import fine_pattern
from outcore.graph.linalg.cholesky.tiled import CholeskyTiles, TiledFactorization
from outcore.storage.tiles.dense import slab_shape
from outcore.storage.tiles.layout import Layout

# With more tiles a side than this, planning and scheduling cost more than they gain.
_MOST_TILES = 160
_SPARSE_EDGES = (2048, 1024, 512, 256, 128, 64)


def tiled_cholesky(planner: Planner, a: Node, strict: bool, checks: Checks) -> CholeskyTiles:
    """Return the stage that factors `a`, in the quickest tiles that fit the budget."""
    size = a.shape[-1]
    zeros = fine_pattern(planner, a, planner.cap(_SPARSE_EDGES[-1]), checks.extent != "nothing")
    tilings = list(
        _propose_dense_tilings(planner, a)
        if zeros is None
        else _propose_sparse_tilings(planner, a, zeros)
    )
    ranked = sorted(tilings, key=lambda tiling: tiling[0])

    def factorization(operand: Node, pattern: Pattern, cuts: list[list[int]]) -> TiledFactorization:
        edge = pattern.grid.tile[0]
        depth = SLAB_EDGE // 2 if zeros is not None and edge <= 512 else SLAB_EDGE
        # A store's slabs divide its tiles, and a read that cut through them would fetch more.
        depth = (
            slab_shape(Layout(pattern.grid, a.dtype, slab=(depth, depth)))[-1]
            if edge < size
            else min(edge, depth)
        )
        return TiledFactorization(operand, pattern, depth, cuts, strict, checks)

    def fits(operand: Node, edge: int) -> bool:
        one_tile = Pattern.filled(Grid.regular((size, size), (edge, edge)), _corner(size, edge))
        return factorization(operand, one_tile, [[]]).factor.peak <= planner.memory

    operand = dense(a)
    _, edge, fill = next((t for t in ranked if fits(operand, t[1])), tilings[-1])
    if not a.sparse:
        operand = store_if_cheaper(planner, operand, 1, (*(1,) * (a.ndim - 2), edge, edge))
        _, edge, fill = next((t for t in ranked if fits(operand, t[1])), tilings[-1])
    count = ceil_div(size, edge)
    if count > 2**12 and fill is None:
        planner.refuse(
            f"cholesky of size {size}", (size // 2**12 + SLAB_EDGE) ** 2 * 2 * a.dtype.itemsize
        )
    if fill is None:
        planner.check_tasks("cholesky", a.shape, count * (count + 1) // 2)
    grid = Grid.regular((size, size), (edge, edge))
    pattern = Pattern.filled(grid, np.tri(count, dtype=bool) if fill is None else fill)
    slots = planner.slots / math.prod(a.shape[:-2])
    full = pattern.counts.nnz == count * (count + 1) // 2
    worth_cutting = full and cost.seconds(count * edge**3) > 0.05
    cuts = [_choose_cuts(j, count, slots) if worth_cutting else [] for j in range(count)]
    shared = _add_scan(planner, factorization(operand, pattern, cuts), a)
    is_narrow_band = pattern.counts.nnz < 4 * count and not full
    return (_group_tiles(planner, shared) if is_narrow_band else shared).factor


def _add_scan(planner: Planner, shared: TiledFactorization, a: Node) -> TiledFactorization:
    """Add what looks beyond the diagonal tiles of `a`, where the checks call for that."""
    checks = shared.checks
    if checks.form and checks.extent != "nothing":
        is_sampled = checks.extent == "sample"
        return replace(
            shared, scan=scan_triangles(planner, shared.a, checks.op, checks.form, is_sampled)
        )
    if checks.extent != "whole" or a.sparse:
        return shared
    # Waiting for the upper triangle of another op's result would have it computed for nothing.
    if any(isinstance(each, Stage) and each.supplied is None for each in fused_behind(a)):
        return shared
    edge = min(shared.depth, shared.grid.tile[-1] // 4 + 1)
    search = TriangleScan(a, checks.op, "hermitian or lower", shared.grid.tile[:-2], edge)
    searching = replace(shared, search=search)
    return searching if searching.factor.peak <= planner.memory else shared


def _group_tiles(planner: Planner, shared: TiledFactorization) -> TiledFactorization:
    """A narrow band is one chain of small tiles, which a task for each would only slow down."""
    factor, edge = shared.factor, shared.grid.tile[-1]
    quick = cost.tiles_per_task(cost.seconds(edge**3, 0, factor.tile_bytes))
    count = min(quick, ceil_div(factor.tile_count, 4))  # With fewer tasks, no progress would show.
    spare = planner.memory - factor.working_bytes() - 2 * factor.tile_bytes
    recent = max(0, min(12, count - 1, spare // factor.tile_bytes))
    return replace(shared, tiles_per_task=count, recent_tiles=recent)


def _corner(size: int, edge: int) -> sp.coo_array:
    return sp.coo_array(([1], ([0], [0])), shape=(ceil_div(size, edge),) * 2)


# A candidate is its estimated seconds, its tile edge and its fill.
Candidate = tuple[float, int, sp.sparray | None]


def _estimate_seconds(planner: Planner, a: Node, edge: int, below: np.ndarray) -> float:
    """The time for a factor with `below[j]` tiles under the diagonal in column `j`."""
    matrices, tile_bytes = math.prod(a.shape[:-2]), edge * edge * a.dtype.itemsize
    tile_bytes *= cost.SHARED_STORE_SLOWNESS if planner.slots > cost.MOST_LOCAL_SLOTS else 1
    count = len(below)
    cube = (a.shape[-1] / count) ** 3  # This is the mean, as the last tile may be smaller.
    tiles, updates = (below + 1).sum(), (below * (below + 1)).sum()
    # Cutting a tile out of a sparse store costs about as much as the task's own overhead.
    overhead, solves = 2 if a.sparse else 1, int(np.count_nonzero(below))
    work = cost.seconds(cube * (updates + count / 3), tile_bytes * updates, 0, overhead * tiles)
    chain = cost.seconds(cube * (count / 3 + 2 * solves), tasks=overhead * (count + solves))
    spread = matrices * (work + cost.seconds(written=tiles * tile_bytes)) / planner.slots
    # Partials keep the workers busy, the better the further apart the two bounds are.
    shorter, longer = sorted((spread, chain))
    return longer + shorter**2 / longer * (1 - 1 / planner.slots) / 2


def _propose_dense_tilings(planner: Planner, a: Node) -> Iterator[Candidate]:
    for edge in planner.edges(a.shape[-1]):
        count = ceil_div(a.shape[-1], edge)
        time = _estimate_seconds(planner, a, edge, np.arange(min(count, 2**13), dtype=float))
        yield time * max(1, count / _MOST_TILES) ** 4, edge, None


def _propose_sparse_tilings(planner: Planner, a: Node, zeros: Pattern) -> Iterator[Candidate]:
    size, best = a.shape[-1], math.inf
    for edge in dict.fromkeys(planner.cap(min(size, edge)) for edge in _SPARSE_EDGES):
        fill = _find_fill(zeros.regrid(Grid.regular((size, size), (edge, edge))).counts)
        time = _estimate_seconds(planner, a, edge, np.diff(fill.indptr) - 1.0)
        yield time, edge, fill
        if time > 1.5 * best and 4 * edge * edge * a.dtype.itemsize < planner.memory:
            return
        best = min(best, time)


def _find_fill(occupied: sp.csr_array) -> sp.csc_array:
    """Symbolic factorization over tiles: a column hands its rows on to the first of them."""
    lower, count = sp.tril(occupied, format="csc"), occupied.shape[0]
    columns = [
        {j, *rows.tolist()} for j, rows in enumerate(np.split(lower.indices, lower.indptr[1:-1]))
    ]
    for j, rows in enumerate(columns):
        if below := rows - {j}:
            columns[min(below)] |= below
    offsets = np.cumsum([0, *map(len, columns)])
    indices = np.concatenate([sorted(rows) for rows in columns])
    return sp.csc_array((np.ones(len(indices), bool), indices, offsets), shape=(count, count))


def _choose_cuts(j: int, count: int, slots: float) -> list[int]:
    """Where to cut the update of column `j` so that `slots` workers never wait for it.

    Time is in units of a tile's edge cubed. With every worker busy a column is finished each
    `period`. The last link of a tile, with its diagonal tile's, must fit in one period; a link
    that ends `lead` columns back has `lead` periods.
    """
    if slots <= 1:
        return []
    period = 0.75 * j * (2 * (count - j) - 1) / slots
    cuts, lead = [], max(1, int(period / 3))
    while lead < j - 1:
        cuts.append(j - lead)
        lead += max(3 * lead, int(lead * period / 2))
    return cuts[::-1]
