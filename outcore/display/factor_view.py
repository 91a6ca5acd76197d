"""A Cholesky factor as text and as HTML. Neither orders or factors anything."""

from __future__ import annotations

from outcore.base.regions import Shape
from outcore.base.units import format_bytes
from outcore.display import wording
from outcore.display.rendering import render
from outcore.display.tensor_view import describe_source, tensor_html
from outcore.display.tile_picture import tile_picture
from outcore.graph.core.leaves import Constant
from outcore.graph.core.node import Node
from outcore.graph.linalg.cholesky.sparse.records import read_blocking


def factor_text(node: Node, shape: Shape, sparse: bool) -> str:
    """Describe a factor as text."""
    matrix = f"{'sparse' if sparse else 'dense'} {wording.dimensions(shape)} {node.dtype.name}"
    return f"<Factor of a {matrix} matrix, {describe_source(node)}>"


def factor_html(node: Node, shape: Shape, sparse: bool) -> str:
    """Describe a factor as HTML, with the pattern of L if that is known."""
    if not sparse:
        return tensor_html("Factor", node)
    facts = {
        "shape": wording.dimensions(shape),
        "dtype": f"{node.dtype.name}, sparse",
        "source": describe_source(node),
    }
    if not isinstance(node, Constant):
        facts["pattern"] = "shown once it is saved or persisted"
        return render("tensor.html", kind="Factor", facts=facts, picture=None)
    table = read_blocking(node.data)
    entries, pattern = int(table.value_starts[-1]), table.find_pattern()
    facts["size"] = f"{entries:,} entries, {format_bytes(entries * node.dtype.itemsize)}"
    picture = tile_picture(shape, pattern.grid, pattern)
    return render("tensor.html", kind="Factor", facts=facts, picture=picture)
