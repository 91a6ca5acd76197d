"""The ops on a sparse factor."""

from __future__ import annotations

import gc
import math
from functools import partial

import numpy as np
import scipy.sparse as sp

from outcore.base.dtypes import LINALG, check_dtype
from outcore.base.errors import InvalidArgumentError
from outcore.base.units import format_bytes
from outcore.graph.core.leaves import Constant, constant
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Node, node
from outcore.graph.linalg.cholesky import shuffle
from outcore.graph.linalg.cholesky.checks import Checks
from outcore.graph.linalg.cholesky.parts import FactorOp, FactorPart, FactorSweeps, LogDetSum
from outcore.graph.linalg.cholesky.sparse import analysis as analyses
from outcore.graph.linalg.cholesky.sparse import caller_memory, matrix
from outcore.graph.linalg.cholesky.sparse.batches import SparseBatches
from outcore.graph.linalg.cholesky.sparse.factorization import (
    SparseFactorization,
    SparseInputs,
    SupernodalFactor,
)
from outcore.graph.linalg.cholesky.sparse.inverse import SelectedInverse
from outcore.graph.linalg.cholesky.sparse.partition import choose_record_entries, partition
from outcore.graph.linalg.cholesky.sparse.records import find_structure
from outcore.graph.linalg.cholesky.sparse.sweeps import SparseSweep
from outcore.graph.linalg.cholesky.sparse.views import LowerTiles
from outcore.storage.formats.in_memory.arrays import MemoryArray

# Smaller records would fit any budget, but be too many.
_LEAST_RECORD_ENTRIES = 2**12
_COLLECTED_BYTES = 2**25


@node
class SparseCholesky(FactorOp):
    """The factor of a matrix that is not empty. `ordering` is "auto", "natural" or a constant."""

    a: Node
    ordering: str | Node
    checks: Checks
    name = "cho_factor"

    def __post_init__(self) -> None:
        check_dtype(self.name, "the matrix", self.a.dtype, LINALG)
        if self.a.shape[0] >= 2**31:
            raise InvalidArgumentError(
                f"{self.name}: the matrix has {self.a.shape[0]:,} rows; give fewer than 2**31"
            )
        self.shape, self.dtype = self.a.shape, self.a.dtype

    def lower(self, planner: Planner) -> Node:
        assert self.a.pattern is not None
        size, estimate = self.shape[0], partial(caller_memory.estimate_analysis, dtype=self.dtype)
        # The pattern is only a bound, so this first check is lenient.
        caller_memory.require_memory(self.checks.op, estimate(size, self.a.pattern.total // 4))
        lower = matrix.load_lower_triangle(planner, self.a, self.checks)
        graph = matrix.build_graph(lower)
        caller_memory.require_memory(self.checks.op, estimate(size, graph.nnz))
        if not self.checks.allow_singular:
            matrix.refuse_laplacian(self.checks.op, lower, graph)
        analysis = analyses.find_analysis(planner, graph, self._read_ordering(planner))
        permuted = matrix.permute(lower, analysis.permutation)
        largest = choose_record_entries(analysis, self.dtype, planner.memory, planner.max_tile)
        sizes = [
            largest >> at for at in range(4) if not at or largest >> at >= _LEAST_RECORD_ENTRIES
        ]
        least = math.inf
        for entries in sizes:
            stage = _build_stage(planner, graph, analysis, permuted, self.checks, entries)
            if stage.peak <= planner.memory:
                return stage
            # Finer records have a longer table. Once that outweighs their saving, it gets worse.
            if stage.peak >= least:
                break
            least = stage.peak
            del stage
        planner.refuse(self.name, int(least))

    def _read_ordering(self, planner: Planner) -> str | np.ndarray:
        if isinstance(self.ordering, str):
            return self.ordering
        found = planner.peek(self.ordering, [(range(self.shape[0]),)])
        assert found is not None
        return found[0]


def _build_stage(
    planner: Planner,
    graph: sp.csr_array,
    analysis: analyses.Analysis,
    permuted: sp.csc_array,
    checks: Checks,
    entries: int,
) -> SupernodalFactor:
    held = caller_memory.estimate_partition(analysis, entries)
    if held > _COLLECTED_BYTES:
        gc.collect()  # Stages refer to themselves, so those of earlier tries are still there.
    caller_memory.require_memory(checks.op, held)
    held += caller_memory.estimate_analysis(graph.shape[0], graph.nnz, permuted.dtype)
    blocking, index, fronts = partition(graph, analysis, entries)
    columns = np.repeat(np.arange(blocking.size, dtype=np.int32), np.diff(permuted.indptr))
    triplets = permuted.indices.astype(np.int32, copy=False), columns, permuted.data
    arrays = *triplets, permuted.diagonal().real, analysis.permutation, fronts, index
    vectors = SparseInputs(*(Constant(MemoryArray(each)).lower(planner) for each in arrays))
    shared = SparseFactorization(blocking, vectors, permuted.indptr[blocking.group_columns], checks)
    flops = analysis.flops * (4 if permuted.dtype.kind == "c" else 1)
    summary = (
        f"The factor has {analysis.nonzeros:,} non-zeros, which need {flops:.4g} flops, and is "
        f"stored as {blocking.value_starts[-1]:,} entries. Its analysis takes about "
        f"{format_bytes(held)} in the calling process, outside the budget."
    )
    return SupernodalFactor(shared, analysis.permutation, planner.slots, summary)


class SparseSweeps(FactorSweeps):
    """Sweeps with a sparse factor."""

    batches = SparseBatches

    def chain(self, planner: Planner, operand: Node) -> Node:
        structure = find_structure(self.factor)
        make = partial(SparseSweep, self.factor, structure.blocking, self.dtype, self.solves)
        sweeps = [partial(make, adjoint) for adjoint in self.adjoints]
        return shuffle.chain_sweeps(planner, structure.groups, operand, sweeps)


class SparsePart(FactorPart):
    """A part of a sparse factor."""

    has_sparse_lower = True

    def lower(self, planner: Planner) -> Node:
        blocking, permutation = structure = find_structure(self.factor)
        firsts = blocking.first_records[:-1]
        if self.part == "lower":
            return planner.first_fitting([LowerTiles(self.factor, blocking)])
        if self.part == "permutation":
            return constant(permutation, self.dtype).lower(planner)
        if self.part == "logdet":
            return LogDetSum(self.factor, firsts)
        inverse = planner.first_fitting([SelectedInverse(self.factor, blocking)])
        return shuffle.gather_vector(planner, structure.groups, inverse, firsts, self.dtype)
