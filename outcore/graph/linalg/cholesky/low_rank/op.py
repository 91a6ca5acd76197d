"""The ops on a low-rank factor."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from outcore.base.errors import BudgetError
from outcore.base.regions import ceil_div
from outcore.graph.array.elementwise import REAL, Function, adjoint, elementwise, ufunc
from outcore.graph.array.views import unit_axes
from outcore.graph.core import cost
from outcore.graph.core.leaves import constant
from outcore.graph.core.lowering import MOST_TILES, Planner, check_tile_count
from outcore.graph.core.node import Node, node
from outcore.graph.linalg.checks.scan import Checked, scan_triangles
from outcore.graph.linalg.cholesky import shuffle
from outcore.graph.linalg.cholesky.checks import Checks
from outcore.graph.linalg.cholesky.low_rank import accuracy, kernel_matrices
from outcore.graph.linalg.cholesky.low_rank.batches import LowRankBatches
from outcore.graph.linalg.cholesky.low_rank.factorization import (
    LowRankInputs,
    LowRankTiles,
    Sharing,
)
from outcore.graph.linalg.cholesky.low_rank.ranks import assume_ranks, estimate_ranks
from outcore.graph.linalg.cholesky.low_rank.records import Tiling, find_structure
from outcore.graph.linalg.cholesky.low_rank.sweeps import LowRankSweep
from outcore.graph.linalg.cholesky.low_rank.views import ExpandedTiles, InverseDiagonal
from outcore.graph.linalg.cholesky.parts import FactorOp, FactorPart, FactorSweeps, LogDetSum
from outcore.graph.linalg.matrices import Diagonal
from outcore.graph.reductions.op import reduce
from outcore.kernels.reductions.declared import MAX, MIN, Reduction

# The best edge grows as the square root of the size. The largest fits a worker of 512 MiB.
_LEAST_WANTED_EDGE, _MOST_WANTED_EDGE = 1024, 2560
# With twice as many tiles a side, a run would have more than `MOST_TILES`.
_MOST_ROWS = 1024 * _MOST_WANTED_EDGE
# Smaller tiles would fit any budget, but hardly compress.
_LEAST_EDGE = 64
_WIDEST_INVERSE = 512
_MOST_SHARING, _MOST_KEPT_BYTES = 16, 2**27
_SCALES = Function("scales", accuracy.find_scales, cost.TRANSCENDENTAL, temporary_bytes=32)


def factor_to_tolerance(
    a: Node, ordering: str | Node, tolerance: float, checks: Checks
) -> LowRankCholesky:
    """Return the factor of a dense matrix. Only one with `find_points` can take a permutation."""
    if a.shape[0] > _MOST_ROWS:
        raise BudgetError(
            f"cho_factor: the matrix has {a.shape[0]:,} rows, and a factor with a tolerance has at "
            f"most {_MOST_ROWS:,}, whatever the memory. Factor a subset of the points, or solve "
            "with scipy.sparse.linalg.cg(a, b)"
        )
    points = kernel_matrices.find_points(a)
    order = kernel_matrices.PointOrder(points) if points and ordering == "auto" else ordering
    matrix = kernel_matrices.reorder(a, order) if isinstance(order, Node) else a
    plain = kernel_matrices.remove_nuggets(matrix)
    # A matrix that is made from points has both triangles, so its tiles need no transposing.
    above = plain if isinstance(order, Node) else adjoint(plain)
    users = order if isinstance(order, Node) else None
    return LowRankCholesky(a, matrix, above, users, tolerance, checks)


@node
class LowRankCholesky(FactorOp):
    """The factor of `a`, which is not empty. `matrix` is `a` in the given `order`.

    Above its diagonal, `above` has the adjoint of the lower triangle of `matrix`. Its own diagonal
    lacks any nugget.
    """

    a: Node
    matrix: Node
    above: Node
    order: Node | None
    tolerance: float
    checks: Checks
    name = "cho_factor"

    def __post_init__(self) -> None:
        self.shape, self.dtype = self.a.shape, self.a.dtype

    @property
    def evaluated(self) -> tuple[Node, ...]:
        return self.matrix, self.above

    def lower(self, planner: Planner) -> Node:
        size = self.shape[0]
        users = self.order or constant(np.arange(size, dtype=np.int64)).lower(planner)
        order = kernel_matrices.load_small(planner, users)
        diagonal, plain = (
            elementwise(REAL, Diagonal(each).lower(planner)) for each in (self.matrix, self.above)
        )
        largest = _reduce_to_number(planner, diagonal, MAX)
        scales, added = elementwise(_SCALES, diagonal, largest), ufunc(np.subtract, diagonal, plain)
        scaled = ufunc(np.multiply, ufunc(np.multiply, added, scales), scales)
        nugget, checks = _reduce_to_number(planner, scaled, MIN), self.checks
        if checks.form and checks.extent != "nothing":
            is_sampled = checks.extent == "sample"
            # Every tile reads the nugget, and so waits for the scan.
            nugget = Checked(
                nugget, scan_triangles(planner, self.a, checks.op, checks.form, is_sampled)
            )
        given = LowRankInputs(self.matrix, self.above, diagonal, users, largest, nugget)
        smallest = planner.first_fitting(
            LowRankTiles(given, each, order, self.tolerance, checks, assume_ranks(each))
            for each in self._propose_tilings(planner)
        )
        tiling, spare = smallest.tiling, planner.memory - smallest.peak
        ranks = estimate_ranks(planner, given, tiling, self.tolerance)
        # Each column still gives every slot several tasks.
        count = max(1, min(_MOST_SHARING, tiling.count // (4 * planner.slots)))
        wanted = int(2 * tiling.edge * (tiling.edge / 4 + ranks.by_distance[1:].sum()))
        kept = min(spare, _MOST_KEPT_BYTES, 2 * wanted * self.dtype.itemsize)
        sharing = Sharing(count, kept if count > 1 else 0)
        return LowRankTiles(given, tiling, order, self.tolerance, checks, ranks, sharing)

    def _propose_tilings(self, planner: Planner) -> Iterator[Tiling]:
        """Yield ever finer tilings. The first depends on neither the cluster nor the budget."""
        size = self.shape[0]
        edge = planner.cap(min(_MOST_WANTED_EDGE, max(_LEAST_WANTED_EDGE, 12 * math.isqrt(size))))
        count = min(size, 2 ** (ceil_div(size, edge) - 1).bit_length())
        check_tile_count(self.name, self.shape, count * (count + 1) // 2)
        yield Tiling(size, count)
        while size // (count := 2 * count) >= _LEAST_EDGE and count**2 <= 2 * MOST_TILES:
            yield Tiling(size, count)


def _reduce_to_number(planner: Planner, vector: Node, reduction: Reduction) -> Node:
    return unit_axes(reduce(vector, reduction, keepdims=True).lower(planner), ())


class LowRankSweeps(FactorSweeps):
    """Sweeps with a low-rank factor."""

    batches = LowRankBatches

    def chain(self, planner: Planner, operand: Node) -> Node:
        tiling, groups = find_structure(self.factor)
        make = partial(LowRankSweep, self.factor, tiling, self.dtype, self.solves)
        adjoints = self.adjoints if self.solves else (None, *self.adjoints)
        return shuffle.chain_sweeps(planner, groups, operand, [partial(make, a) for a in adjoints])


class LowRankPart(FactorPart):
    """A part of a low-rank factor."""

    def lower(self, planner: Planner) -> Node:
        tiling, groups = find_structure(self.factor)
        if self.part == "lower":
            return planner.first_fitting([ExpandedTiles(self.factor, tiling)])
        if self.part == "permutation":
            return constant(groups.permutation, self.dtype).lower(planner)
        if self.part == "logdet":
            return LogDetSum(self.factor, tiling.diagonal_records)
        widest = planner.cap(min(tiling.edge, _WIDEST_INVERSE))
        inverse = planner.first_fitting(
            InverseDiagonal(self.factor, tiling, width)
            for width in shuffle.list_widths(widest, tiling.edge)
        )
        runs = groups._replace(starts=inverse.starts)
        return shuffle.gather_vector(planner, runs, inverse, np.arange(inverse.size), self.dtype)
