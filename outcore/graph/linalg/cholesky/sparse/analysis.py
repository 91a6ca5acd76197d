"""Ordering a matrix and finding its supernodes. The result depends only on the pattern."""

from __future__ import annotations

import math
from subprocess import CalledProcessError
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from outcore.base.errors import JobStoppedError
from outcore.base.extras import require
from outcore.graph.core.lowering import Planner
from outcore.graph.linalg.cholesky.sparse.matrix import invert_permutation
from outcore.kernels.supernodal import metis
from outcore.storage.formats.in_memory.arrays import hash_arrays

# The given order is kept unless dissection saves more than this share of the flops.
_LEAST_SAVING = 0.05
# A factor with at most this many entries for each of the matrix's cannot get much smaller.
_SLIGHT_FILL = 1.5
# METIS is done with so few entries in a millisecond or two, far sooner than a child starts.
_MOST_ORDERED_HERE = 2**12


class Analysis(NamedTuple):
    """Row `permutation[j]` of the matrix is row j of the factor, to which the rest refer."""

    permutation: np.ndarray
    parent: np.ndarray  # This is the elimination tree.
    counts: np.ndarray  # These are the non-zeros in each column.
    supernodes: np.ndarray  # These are their first columns, and then the number of columns.

    @property
    def nonzeros(self) -> int:
        return int(self.counts.sum())

    @property
    def flops(self) -> float:
        """The flops for a real matrix when no zero is stored, as CHOLMOD counts them."""
        return float(np.square(self.counts, dtype=np.float64).sum())


def find_analysis(planner: Planner, graph: sp.csr_array, ordering: str | np.ndarray) -> Analysis:
    """Return the analysis, which is kept for any matrix with this pattern and pinned in a job."""
    given = ordering if isinstance(ordering, str) else hash_arrays(ordering)
    key = "cho_factor", hash_arrays(*get_adjacency(graph)), given
    return Analysis(
        **planner.analysis(key, lambda: analyse(graph, ordering)._asdict(), of_op=False)
    )


def get_adjacency(graph: sp.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Return the graph's offsets and neighbours, in the dtypes for which loops are compiled."""
    return graph.indptr.astype(np.int64, copy=False), graph.indices.astype(np.int32, copy=False)


def analyse(graph: sp.csr_array, ordering: str | np.ndarray) -> Analysis:
    """Analyse the graph in the order "auto", "natural" or a permutation."""
    if not isinstance(ordering, str):
        return _analyse_order(graph, ordering.astype(np.int32))
    size = graph.shape[0]
    given = _analyse_order(graph, np.arange(size, dtype=np.int32))
    if ordering == "natural" or given.nonzeros <= _SLIGHT_FILL * (size + graph.nnz // 2):
        return given
    dissected = _analyse_order(graph, dissect(graph), may_reorder=True)
    return dissected if dissected.flops < (1 - _LEAST_SAVING) * given.flops else given


def _analyse_order(graph: sp.csr_array, order: np.ndarray, may_reorder: bool = False) -> Analysis:
    from outcore.kernels.supernodal import symbolic

    ordered = *get_adjacency(graph), order, invert_permutation(order)
    parent = symbolic.etree(*ordered)
    post = symbolic.postorder(parent, np.arange(len(order), dtype=np.int32))
    counts = symbolic.column_counts(*ordered, parent, post)
    if may_reorder:
        # A postorder has the same fill. The fullest child comes last, so it can join its parent.
        post = symbolic.postorder(parent, np.argsort(counts, kind="stable").astype(np.int32))
        renamed = np.append(invert_permutation(post), np.int32(-1))
        order, parent, counts = order[post], renamed[parent[post]], counts[post]
    return Analysis(order, parent, counts, symbolic.relaxed_supernodes(parent, counts))


def _run_metis(offsets: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    if len(neighbours) <= _MOST_ORDERED_HERE:
        return np.asarray(metis.dissect_here(offsets, neighbours))
    try:
        return np.asarray(metis.dissect_in_child(offsets, neighbours))
    except CalledProcessError as error:
        said = error.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise JobStoppedError(
            f"cho_factor: the process that runs METIS ended with status {error.returncode} "
            f"({said or 'it may have run out of memory'}); run it again, or give an `ordering`"
        ) from None


def dissect(graph: sp.csr_array) -> np.ndarray:
    """Return a nested dissection order. Lone vertices come first, and nearly dense rows last."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    pymetis = require("pymetis", "metis", 'cho_factor: ordering="auto"')
    is_dense = np.diff(graph.indptr) > 10 * math.sqrt(graph.shape[0])
    is_inner = ~is_dense & (graph @ ~is_dense)
    inner = np.flatnonzero(is_inner)
    if inner.size:
        graph = graph if is_inner.all() else graph[inner][:, inner]
        # METIS mostly waits for memory, and runs much faster when neighbours have close numbers.
        near = reverse_cuthill_mckee(graph, symmetric_mode=True)
        graph = graph[near][:, near]
        vectors = (each.astype(pymetis.zero_copy_dtype()) for each in (graph.indptr, graph.indices))
        inner = inner[near[_run_metis(*vectors)]]
    parts = np.flatnonzero(~is_dense & ~is_inner), inner, np.flatnonzero(is_dense)
    return np.concatenate(parts).astype(np.int32)
