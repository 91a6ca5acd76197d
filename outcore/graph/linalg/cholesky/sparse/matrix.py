"""The matrix in the calling process: loading it, checking its triangles, and reordering it."""

from __future__ import annotations

from operator import attrgetter

import numpy as np
import scipy.sparse as sp

from outcore.base.errors import NotPositiveDefiniteError
from outcore.base.regions import whole
from outcore.graph.core.lowering import Planner
from outcore.graph.core.materialize import fused_behind
from outcore.graph.core.node import Node, Stage
from outcore.graph.core.reader import Reader
from outcore.graph.linalg.checks import blocks as triangles
from outcore.graph.linalg.cholesky.checks import Checks


def load_lower_triangle(planner: Planner, a: Node, checks: Checks) -> sp.csr_array:
    """Return the lower triangle of a lowered matrix. Zeros that it stores are kept."""
    stages = [each for each in fused_behind(a) if isinstance(each, Stage)]
    if a.sparse and all(each.resident for each in stages):
        matrix = sp.csr_array(Reader(attrgetter("resident")).read(a, whole(a.shape)))
    else:
        matrix = sp.csr_array(planner.probe(a))
    rows = np.repeat(np.arange(a.shape[0], dtype=np.int32), np.diff(matrix.indptr))
    lower = _select(matrix, matrix.indices <= rows)
    if checks.extent != "nothing":
        _check_symmetry(checks, lower, _select(matrix, matrix.indices >= rows))
    return lower


def _select(matrix: sp.csr_array, is_kept: np.ndarray) -> sp.csr_array:
    kept = np.flatnonzero(is_kept)
    offsets = np.searchsorted(kept, matrix.indptr).astype(matrix.indptr.dtype)
    return sp.csr_array((matrix.data[kept], matrix.indices[kept], offsets), shape=matrix.shape)


@np.errstate(all="ignore")
def _check_symmetry(checks: Checks, lower: sp.csr_array, upper: sp.csr_array) -> None:
    assert checks.form is not None
    tolerance, diagonal = triangles.choose_tolerance(checks.form, lower.dtype), lower.diagonal()
    gaps, scales = (lower - upper.T.conj()).tocoo(), np.sqrt(abs(diagonal))
    differing = np.flatnonzero(abs(gaps.data) > tolerance * scales[gaps.row] * scales[gaps.col])
    if differing.size:
        size, first = len(diagonal), differing[0]
        above = triangles.has_entries_above(upper) or triangles.has_complex_diagonal(
            diagonal, tolerance
        )
        position = int(gaps.col[first]) * size + int(gaps.row[first])
        found = triangles.Findings(above=bool(above), mismatch=1 + position)
        triangles.enforce(checks.op, checks.form, found, size)


@np.errstate(all="ignore")
def refuse_laplacian(op: str, lower: sp.csr_array, graph: sp.csr_array) -> None:
    """Raise if the rows of a connected part all sum to zero.

    The pivots would not always show it: with uneven weights, the rounding errors of heavy rows can
    look like a sound pivot of a light one.
    """
    from scipy.sparse.csgraph import connected_components

    ones, diagonal = np.ones(lower.shape[0]), lower.diagonal().real
    sums = abs(lower @ ones + (ones @ lower).conj() - diagonal)
    noise = (4 + np.diff(graph.indptr)) * np.finfo(lower.dtype).eps * diagonal
    is_balanced = (sums <= noise) & (diagonal > 0) & (diagonal < np.inf)
    if not is_balanced.any():
        return
    # The graph is symmetric, and SciPy would copy it to find weak components.
    parts = connected_components(graph, connection="strong")[1]
    if (floating := np.bincount(parts, ~is_balanced)[parts] == 0).any():
        raise NotPositiveDefiniteError(
            f"{op}: the matrix is singular to working precision: row {floating.argmax()} (counting "
            "from 0) and all that are connected to it sum to zero, as in a Laplacian. Fix one "
            "unknown of each connected part, or add to the diagonal"
        )


def build_graph(lower: sp.csr_array) -> sp.csr_array:
    """Return the symmetric pattern of the entries off the diagonal."""
    rows = np.repeat(np.arange(lower.shape[0], dtype=np.int32), np.diff(lower.indptr))
    half = sp.csr_array((lower.indices != rows, lower.indices, lower.indptr), shape=lower.shape)
    return sp.csr_array(half + half.T)


def invert_permutation(order: np.ndarray) -> np.ndarray:
    """Return the position of each number in `order`."""
    place = np.empty(len(order), np.int32)
    place[order] = np.arange(len(order), dtype=np.int32)
    return place


def permute(lower: sp.csr_array, order: np.ndarray) -> sp.csc_array:
    """Return the lower triangle of A[order][:, order]."""
    place = invert_permutation(order)
    rows, columns = np.repeat(place, np.diff(lower.indptr)), place[lower.indices]
    data = lower.data
    if data.dtype.kind == "c":
        data = np.where(rows < columns, data.conj(), data)
    positions = np.maximum(rows, columns), np.minimum(rows, columns)
    return sp.csc_array((data, positions), shape=lower.shape)
