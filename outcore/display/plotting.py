"""A heat map or sparsity pattern of a matrix of any size."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from outcore.base.errors import InvalidArgumentError
from outcore.base.extras import require
from outcore.display.wording import dimensions
from outcore.graph.array.thumbnail import Thumbnail
from outcore.graph.core.node import Node
from outcore.scheduling.computing import compute
from outcore.scheduling.session import Session

_MOST_STRETCH = 4  # A thinner matrix is not drawn to scale.


def plot(session: Session, node: Node, ax: Any, size: int) -> Any:
    """Draw a matrix on `ax`, or on new axes, and return the axes."""
    if node.ndim != 2 or not node.size:
        raise InvalidArgumentError(
            f"plot: expected a matrix with elements, got shape {node.shape}; index or reshape it"
        )
    if isinstance(size, bool) or not isinstance(size, int | np.integer) or size < 1:
        raise InvalidArgumentError(f"plot: size is {size!r}; give a positive integer")
    pyplot = require("matplotlib.pyplot", "plot", "Tensor.plot")
    thumbnail = Thumbnail(node, int(size), node.sparse)
    (means,) = compute(session, [thumbnail])
    ax = ax or pyplot.subplots(layout="constrained")[1]

    (rows, columns), cell = node.shape, thumbnail.cells.tile
    bottom, right = np.multiply(means.shape, cell) - 0.5
    image = ax.imshow(
        np.ma.masked_equal(means, 0) if node.sparse else means,
        extent=(-0.5, right, bottom, -0.5),
        aspect="equal" if max(node.shape) <= _MOST_STRETCH * min(node.shape) else "auto",
        **_colouring(means, node.sparse),
    )
    ax.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5))
    ax.set_title(f"{dimensions(node.shape)} {'sparse ' * node.sparse}{node.dtype.name}")
    ax.locator_params(integer=True, nbins=5)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(pyplot.matplotlib.ticker.EngFormatter(sep=""))
    ax.figure.colorbar(image, ax=ax, label=_legend(node, cell), shrink=0.85)
    return ax


def _colouring(means: np.ndarray, sparse: bool) -> dict[str, Any]:
    finite = means[np.isfinite(means)]
    low, high = finite.min(initial=0), finite.max(initial=0)
    if sparse:
        # The scale starts well below the emptiest cell, so that a lone entry is not white.
        high = high or 1.0
        least = finite[finite > 0].min(initial=high)
        scale = {"norm": "log", "vmin": least / max(10, math.sqrt(high / least)), "vmax": high}
        return {"cmap": "Blues", "interpolation_stage": "rgba", **scale}
    if low < 0 < high:
        return {"cmap": "RdBu_r", "vmin": -max(-low, high), "vmax": max(-low, high)}
    return {"cmap": "viridis"}


def _legend(node: Node, cell: tuple[int, ...]) -> str:
    blocks = f" in blocks of {dimensions(cell)}" * (cell != (1, 1))
    if node.sparse:
        return f"share of non-zeros{blocks}"
    return "mean " * bool(blocks) + ("magnitude" if node.dtype.kind == "c" else "value") + blocks
