"""Pointing from `cholesky`, which keeps a sparse matrix's order, to `cho_factor`."""

from __future__ import annotations

import numpy as np

from outcore.base.units import format_bytes
from outcore.base.warning import warn
from outcore.graph.core.node import Node, Stage

# Less work than this takes a few minutes at most, which is not worth a warning.
_LEAST_FLOPS = 1e13
# A reordered mesh's factor has fewer entries than this for each of the matrix's.
_LEAST_FILL = 300


def warn_of_heavy_fill(a: Node, factor: Stage) -> None:
    """Warn if the tiled `factor` of the lowered matrix `a` is slow, and is nearly all fill."""
    if not a.sparse or a.pattern is None or factor.pattern is None:
        return
    edge, tiles = factor.pattern.grid.tile[0], factor.pattern.counts
    flops = np.square(np.bincount(tiles.indices), dtype=float).sum() * edge**3
    entries = tiles.nnz * edge**2
    if flops >= _LEAST_FLOPS and entries >= _LEAST_FILL * a.pattern.total:
        warn(
            "cholesky: in the given order, the factor of this sparse matrix fills in to about "
            f"{format_bytes(entries * a.dtype.itemsize)}. oc.cho_factor (outcore factor) reorders "
            "the rows, and is likely to need far less time and disk"
        )
