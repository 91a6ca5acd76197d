"""What the calling process holds for a sparse factorization, outside the budget."""

from __future__ import annotations

import numpy as np
import psutil

from outcore.base.allocation import find_memory_limit
from outcore.base.errors import BudgetError
from outcore.base.process import process_memory
from outcore.base.units import format_bytes
from outcore.graph.linalg.cholesky.sparse.analysis import Analysis
from outcore.graph.linalg.cholesky.sparse.partition import find_widest_panel


def estimate_analysis(rows: int, entries: int, dtype: np.dtype) -> int:
    """Return the bytes to order a matrix with so many `entries` off its diagonal, METIS's too."""
    return 150 * rows + (104 + 2 * dtype.itemsize) * entries


def estimate_partition(analysis: Analysis, entries: int) -> int:
    """Return the bytes to cut a factor into records of so many `entries`, and to plan its tasks."""
    firsts = analysis.supernodes
    widths = np.diff(firsts).astype(np.float64)
    below, pieces = (
        analysis.counts[firsts[1:] - 1] - 1,
        np.ceil(widths / find_widest_panel(entries)),
    )
    heights = below + widths * (pieces + 1) / (2 * pieces)  # This is the mean over the panels.
    groups = float(pieces @ np.minimum(1, 1.5 * heights * widths / pieces / entries)) + 1
    blocks = float(pieces @ np.minimum(groups, 1 + np.sqrt(heights)))
    rows = float(pieces @ heights) + groups * float((below + widths).max()) / 2
    cells, records = min(blocks, groups**2 / 2), groups + analysis.nonzeros / entries
    # The planner may compare two partitions, and so hold both, and try finer ones in between.
    return int(2.5 * (8 * rows + 60 * blocks + 400 * cells + 4000 * records))


def require_memory(op: str, size: int) -> None:
    """Raise unless this process can grow by `size` bytes."""
    free = min(psutil.virtual_memory().available, find_memory_limit() - process_memory())
    if size > free:
        raise BudgetError(
            f"{op}: analysing the matrix takes about {format_bytes(size)} in the calling process, "
            f"outside the budget, and {format_bytes(max(0, free))} is free. Give that process more "
            "memory, or solve with scipy.sparse.linalg.cg(a, b), which needs no factor"
        )
