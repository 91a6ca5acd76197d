"""The matrix in the calling process: loading it, checking its triangles, and reordering it."""

from __future__ import annotations

from operator import attrgetter

import numpy as np
import scipy.sparse as sp

from outcore.base.errors import InvalidArgumentError
from outcore.base.regions import whole
from outcore.base.warning import warn
from outcore.graph.core.lowering import Planner
from outcore.graph.core.materialize import fused_behind
from outcore.graph.core.node import Node, Stage
from outcore.graph.core.reader import Reader


def load_lower_triangle(planner: Planner, a: Node) -> sp.csr_array:
    """Return the lower triangle of a lowered matrix. Zeros that it stores are kept."""
    stages = [each for each in fused_behind(a) if isinstance(each, Stage)]
    if a.sparse and all(each.resident for each in stages):
        matrix = sp.csr_array(Reader(attrgetter("resident")).read(a, whole(a.shape)))
    else:
        matrix = sp.csr_array(planner.probe(a))
    rows = np.repeat(np.arange(a.shape[0], dtype=np.int32), np.diff(matrix.indptr))
    lower = _select(matrix, matrix.indices <= rows)
    if matrix.data[matrix.indices > rows].any():
        if not matrix.data[matrix.indices < rows].any():
            raise InvalidArgumentError(
                "cho_factor: the matrix has entries above its diagonal and none below it, but the "
                "lower triangle is the one that is used; pass a.conj().T"
            )
        _warn_if_different(lower, _select(matrix, matrix.indices >= rows))
    return lower


def _select(matrix: sp.csr_array, is_kept: np.ndarray) -> sp.csr_array:
    kept = np.flatnonzero(is_kept)
    offsets = np.searchsorted(kept, matrix.indptr).astype(matrix.indptr.dtype)
    return sp.csr_array((matrix.data[kept], matrix.indices[kept], offsets), shape=matrix.shape)


@np.errstate(all="ignore")
def _warn_if_different(lower: sp.csr_array, upper: sp.csr_array) -> None:
    gaps, scales = (lower - upper.T.conj()).tocoo(), np.sqrt(abs(lower.diagonal()))
    # The tolerance is generous, because a matrix may have been printed on its way here.
    tolerance = 1e-5 if np.finfo(lower.dtype).bits == 64 else 2e-3
    differing = np.flatnonzero(abs(gaps.data) > tolerance * scales[gaps.row] * scales[gaps.col])
    if differing.size:
        warn(
            "cho_factor: only the lower triangle is used, and the upper triangle differs from it, "
            f"first at [{gaps.col[differing[0]]}, {gaps.row[differing[0]]}]. If rows were replaced "
            "for boundary conditions, clear their columns too. If the lower one is right, pass "
            "oc.tril(a)"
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
