"""Writing a Matrix Market file within a memory budget."""

from __future__ import annotations

import gzip
from collections.abc import Iterator
from contextlib import nullcontext

import numpy as np

from outcore.base.dtypes import widen
from outcore.base.regions import split
from outcore.base.version import __version__
from outcore.storage.files.location import Location
from outcore.storage.formats import exporting
from outcore.storage.tiles.store import TileStore

_FIELDS = {"f": "real", "c": "complex"}
_LINES_AT_ONCE = 8192


def write_matrix_market(
    store: TileStore, path: Location, memory: int, compress: bool, sparse: bool
) -> None:
    """Write the coordinate format if the store stands for a `sparse` matrix, else an array."""
    capacity, dtype = exporting.count_capacity(store, memory), widen(store.dtype)
    field = "unsigned-integer" if dtype == np.uint64 else _FIELDS.get(dtype.kind, "integer")
    layout = "coordinate" if sparse else "array"
    sizes = (*store.shape, exporting.count_entries(store, capacity)) if sparse else store.shape
    with (
        open(path.path, "wb") as raw,
        # With no name or time in the header, the same matrix gives the same bytes.
        gzip.GzipFile("", "wb", 4, raw, mtime=0) if compress else nullcontext(raw) as file,
    ):
        file.write(
            f"%%MatrixMarket matrix {layout} {field} general\n"
            f"% Written by outcore {__version__}\n{' '.join(map(str, sizes))}\n".encode()
        )
        for fields in _read_fields(store, capacity, sparse):
            for span in split(range(len(fields[0])), min(capacity // 16, _LINES_AT_ONCE)):
                file.write(_format_lines(*(each[span.start : span.stop] for each in fields)))


def _read_fields(store: TileStore, capacity: int, sparse: bool) -> Iterator[list[np.ndarray]]:
    """Yield some values in the format's order, followed by any rows and columns, counted from 1."""
    if sparse:
        for (rows, columns), block in exporting.read_sparse_rows(store, capacity):
            own = np.arange(rows.start + 1, rows.stop + 1).repeat(np.diff(block.indptr))
            yield [block.data, own, block.indices + np.int64(columns.start + 1)]
    else:
        for _, block in exporting.read_dense_rows(store, capacity, transposes=True):
            yield [block.reshape(-1)]


def _format_lines(values: np.ndarray, *indices: np.ndarray) -> bytes:
    fields = list(indices)
    if values.dtype.kind == "c":
        fields += [values.real, values.imag]
    else:
        fields.append(values.view(np.uint8) if values.dtype == bool else values)
    # A Python float prints as the shortest text that reads back as the same float64.
    line = " ".join(["%r"] * len(fields)) + "\n"
    numbers = zip(*(field.tolist() for field in fields), strict=True)
    return "".join(map(line.__mod__, numbers)).encode()
