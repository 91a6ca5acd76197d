"""A tensor as text and as HTML, from metadata alone."""

from __future__ import annotations

import math
import os
from contextlib import suppress

from outcore.base.regions import Grid
from outcore.base.traversal import ancestors
from outcore.base.units import format_bytes
from outcore.display import wording
from outcore.display.rendering import render
from outcore.display.tile_picture import tile_picture
from outcore.graph.core.leaves import Constant
from outcore.graph.core.node import Node
from outcore.storage.formats.chunked import ChunkedArray
from outcore.storage.formats.derived import Decoded
from outcore.storage.tiles.layout import Tiles

_MOST_FILES = 3


def tensor_text(kind: str, node: Node) -> str:
    """Describe a tensor as text. `kind` is the name of its class."""
    dtype = f"sparse {node.dtype.name}" if node.sparse else node.dtype.name
    return f"<{kind} {node.shape} {dtype}, {_describe_size(node)}, {describe_source(node)}>"


def tensor_html(kind: str, node: Node) -> str:
    """Describe a tensor as HTML, with a picture of its tiles."""
    facts = {
        "shape": wording.dimensions(node.shape),
        "dtype": node.dtype.name + ", sparse" * node.sparse,
        "size": _describe_size(node),
        "source": describe_source(node),
    }
    picture = None
    if node.ndim and node.size:
        grid, facts["tiles"] = _describe_tiles(node)
        if grid is not None:
            grid = Grid((1, *grid.shape)[-2:], (range(1), *grid.starts)[-2:])
        picture = tile_picture(node.shape, grid, node.pattern)
    return render("tensor.html", kind=kind, facts=facts, picture=picture)


def _describe_size(node: Node) -> str:
    dense = format_bytes(node.size * node.dtype.itemsize)
    if not node.sparse:
        return dense
    if node.pattern is None:
        return f"{dense} if dense"
    at_most = "" if isinstance(node, Constant) else "at most "
    return f"{at_most}{wording.counted(node.pattern.total, 'non-zero')}"


def describe_source(node: Node) -> str:
    """Say which file a node reads, or which op it is."""
    if isinstance(node, Constant):
        return f"from {wording.printable(_shorten(node.data.label))}"
    constants = (each.data for each in ancestors([node]) if isinstance(each, Constant))
    files = list(dict.fromkeys(data.location.name for data in constants if data.location))
    if len(files) > _MOST_FILES:
        files[_MOST_FILES - 1 :] = [f"{len(files) - _MOST_FILES + 1} more files"]
    while node.name == "reshape" and not isinstance(node.inputs[0], Constant):
        node = node.inputs[0]  # Many ops end by dropping an axis.
    return wording.printable(f"lazy {node.name}" + f" of {', '.join(files)}" * bool(files))


def _shorten(label: str) -> str:
    with suppress(OSError):  # The working folder may be gone.
        return label.removeprefix(os.getcwd() + os.sep)
    return label


def _describe_tiles(node: Node) -> tuple[Grid | None, str]:
    data = node.data if isinstance(node, Constant) else None
    if isinstance(data, Tiles):
        grid = data.layout.grid
    elif node.pattern is not None:
        grid = node.pattern.grid
    elif isinstance(data.stored if isinstance(data, Decoded) else data, ChunkedArray):
        grid = Grid.regular(node.shape, node.grain)
    else:
        return None, "chosen when a run is planned"
    text = f"{wording.dimensions(grid.counts)}, each up to {wording.dimensions(grid.tile)}"
    if math.prod(grid.counts) == 1:
        text = "one"
    elif node.pattern is not None:
        zero = 1 - node.pattern.counts.nnz / math.prod(node.pattern.grid.counts)
        text += f"; {math.floor(100 * zero)}% are zero" * bool(zero)
    return grid, text
