"""A Cholesky factor as text and as HTML. Neither orders or factors anything."""

from __future__ import annotations

from typing import Any

import scipy.sparse as sp

from outcore.base.pattern import Pattern
from outcore.base.regions import Shape
from outcore.base.units import format_bytes
from outcore.display import wording
from outcore.display.rendering import render
from outcore.display.tensor_view import describe_source, tensor_html
from outcore.display.tile_picture import tile_picture
from outcore.graph.core.leaves import Constant
from outcore.graph.core.node import Node
from outcore.graph.linalg.cholesky.low_rank.records import read_tiling
from outcore.graph.linalg.cholesky.sparse.records import read_blocking


def factor_text(node: Node, shape: Shape, kind: str) -> str:
    """Describe a factor as text. Its `kind` is "dense", "sparse" or "low-rank"."""
    matrix = f"{wording.dimensions(shape)} {node.dtype.name} matrix"
    what = f"{matrix} in low-rank tiles" if kind == "low-rank" else f"{kind} {matrix}"
    return f"<Factor of a {what}, {describe_source(node)}>"


def factor_html(node: Node, shape: Shape, kind: str) -> str:
    """Describe a factor as HTML, with the pattern or the ranks of L if those are known."""
    if kind == "dense":
        return tensor_html("Factor", node)
    facts = {
        "shape": wording.dimensions(shape),
        "dtype": f"{node.dtype.name}, {kind}",
        "source": describe_source(node),
    }
    if not isinstance(node, Constant):
        facts["pattern"] = "shown once it is saved or persisted"
        return render("tensor.html", kind="Factor", facts=facts, picture=None)
    entries, pattern = (_measure_sparse if kind == "sparse" else _measure_low_rank)(node.data)
    facts["size"] = f"{entries:,} entries, {format_bytes(entries * node.dtype.itemsize)}"
    picture = tile_picture(shape, pattern.grid, pattern)
    return render("tensor.html", kind="Factor", facts=facts, picture=picture)


def _measure_sparse(store: Any) -> tuple[int, Pattern]:
    table = read_blocking(store)
    return int(table.value_starts[-1]), table.find_pattern()


def _measure_low_rank(store: Any) -> tuple[int, Pattern]:
    """Count each tile's stored entries as its non-zeros, so that higher ranks are darker."""
    tiling, entries = read_tiling(store), store.fields.likely_bytes // store.dtype.itemsize
    counts = sp.coo_array((entries, tuple(tiling.places.T)), tiling.grid.counts)
    return int(entries.sum()), Pattern.of(tiling.grid, counts)
