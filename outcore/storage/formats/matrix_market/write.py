"""Writing a Matrix Market file within a memory budget."""

from __future__ import annotations

import gzip
from collections.abc import Iterator
from contextlib import nullcontext

import numpy as np

from outcore.base.dtypes import widen
from outcore.base.version import __version__
from outcore.storage.files.location import Location
from outcore.storage.formats.exporting import (
    entry_capacity,
    place_entries,
    read_dense_blocks,
    read_entries,
)
from outcore.storage.source import Source, Triplets
from outcore.storage.triplets.sort import sort_on_disk
from outcore.storage.triplets.spill import steps

_FIELDS = {"f": "real", "c": "complex"}
_LINES_AT_ONCE = 8192


def write_matrix_market(
    source: Source, path: Location, memory: int, compress: bool, sparse: bool = False
) -> None:
    """Write the coordinate format if the source is or stands for a `sparse` one, else an array."""
    sparse = sparse or source.sparse
    capacity = entry_capacity(source, memory, "Matrix Market")
    dtype = widen(source.dtype)
    field = "unsigned-integer" if dtype == np.uint64 else _FIELDS.get(dtype.kind, "integer")
    layout = "coordinate" if sparse else "array"
    entries = (read_entries if sparse else _read_transpose)(source, capacity)
    shape = source.shape if sparse else source.shape[::-1]
    with (
        sort_on_disk(entries, shape, dtype, path.parent.path, capacity, source.label) as spill,
        open(path.path, "wb") as raw,
        # With no name or time in the header, the same matrix gives the same bytes.
        gzip.GzipFile("", "wb", 4, raw, mtime=0) if compress else nullcontext(raw) as file,
    ):
        sizes = (*source.shape, spill.size) if sparse else source.shape
        file.write(
            f"%%MatrixMarket matrix {layout} {field} general\n"
            f"% Written by outcore {__version__}\n{' '.join(map(str, sizes))}\n".encode()
        )
        for span in steps(range(spill.size), min(capacity // 4, _LINES_AT_ONCE)):
            file.write(_format_lines(spill.read(span), sparse))


def _format_lines(triplets: Triplets, with_indices: bool) -> bytes:
    rows, columns, values = triplets
    fields = [rows + 1, columns + 1] if with_indices else []
    if values.dtype.kind == "c":
        fields += [values.real, values.imag]
    else:
        fields.append(values.view(np.uint8) if values.dtype == bool else values)
    # A Python float prints as the shortest text that reads back as the same float64.
    line = " ".join(["%r"] * len(fields)) + "\n"
    numbers = zip(*(field.tolist() for field in fields), strict=True)
    return "".join(map(line.__mod__, numbers)).encode()


def _read_transpose(source: Source, capacity: int) -> Iterator[Triplets]:
    """Yield every element of the transpose, as the array format lists them by columns."""
    for region, block in read_dense_blocks(source, capacity):
        rows, columns = np.indices(block.shape[::-1]).reshape(2, -1)
        yield place_entries(region[::-1], rows, columns, block.ravel(order="F"))
