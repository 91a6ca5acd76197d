"""A table's columns of numbers, as a vector or a matrix."""

from __future__ import annotations

from typing import Any

import numpy as np

from outcore.base import buffers
from outcore.base.errors import InvalidArgumentError, UnsupportedError
from outcore.base.regions import Region, Shape, extent, index
from outcore.storage.formats.tables.names import import_arrow
from outcore.storage.formats.tables.parquet import Table
from outcore.storage.source import Source

BATCH_ROWS = 2**16
_BATCH_ELEMENTS = 2**18
_FLOAT64 = np.dtype("float64")
LIBRARIES = ("pyarrow.parquet",)


def find_dtype(kind: Any) -> np.dtype | None:
    """Return the dtype of an Arrow type of numbers or booleans."""
    types = import_arrow().types
    if types.is_decimal(kind):
        return _FLOAT64
    if types.is_boolean(kind):
        return np.dtype(bool)
    for is_kind, letter in (
        (types.is_floating, "f"),
        (types.is_signed_integer, "i"),
        (types.is_unsigned_integer, "u"),
    ):
        if is_kind(kind):
            return np.dtype(f"{letter}{kind.bit_width // 8}")
    return None


def view_bits(array: Any, buffer: int) -> np.ndarray:
    """Return one of an Arrow array's bitmaps as booleans."""
    packed = np.frombuffer(array.buffers()[buffer], np.uint8)[array.offset // 8 :]
    skipped = array.offset % 8
    return np.unpackbits(packed, count=skipped + len(array), bitorder="little")[skipped:].view(bool)


def view_values(array: Any, dtype: Any) -> np.ndarray:
    """Return the values of an Arrow array, with anything at its nulls.

    Arrow's own conversion imports pandas, which would take 50 MiB of each worker's budget.
    """
    if np.dtype(dtype).kind == "b":
        return view_bits(array, 1)
    return np.frombuffer(array.buffers()[1], dtype, array.offset + len(array))[array.offset :]


def find_nulls(array: Any) -> np.ndarray | None:
    """Return where an Arrow array is null, or None if it is nowhere."""
    if array.null_count == len(array):
        return np.ones(len(array), bool)
    return ~view_bits(array, 0) if array.null_count else None


class Columns(Source):
    """With `decodes`, integers and booleans are read as float64, so that a null can be NaN."""

    libraries = LIBRARIES

    def __init__(self, table: Table, is_vector: bool, decodes: bool = False) -> None:
        self.table, self.location, self.label = table, table.location, table.label
        self.doubt, width = table.doubt, len(table.names)
        self.shape = (table.rows,) if is_vector else (table.rows, width)
        self.dtype = np.result_type(*map(self._find_column_dtype, range(width)))
        if decodes and self.dtype.kind != "f":
            self.dtype = _FLOAT64
        self._batch_rows = min(BATCH_ROWS, max(2**8, _BATCH_ELEMENTS >> (width - 1).bit_length()))

    def _find_column_dtype(self, column: int) -> np.dtype:
        dtypes = []
        for kind in self.table.list_types(column):
            if (dtype := find_dtype(kind)) is None:
                raise UnsupportedError(
                    f"{self.label}: column {self.table.names[column]!r} holds {kind}, not "
                    "numbers; to use it as labels, call oc.group_ids"
                )
            dtypes.append(dtype)
        return np.result_type(*dtypes or [_FLOAT64])

    def fingerprint(self) -> str:
        return self.table.fingerprint()

    @property
    def grain(self) -> Shape:
        return (max(1, min(self._batch_rows, self.shape[0])), *self.shape[1:])

    def working_bytes(self, region: Region) -> int:
        width = len(region[1]) if len(region) > 1 else 1
        return width * (self.table.decoding_bytes + 24 * self.grain[0])

    @property
    def overhead(self) -> int:
        return self.working_bytes(tuple(map(range, self.shape)))

    def read(self, region: Region, out: np.ndarray | None = None) -> np.ndarray:
        out = buffers.empty(extent(region), self.dtype) if out is None else out
        matrix, columns = (out, region[1]) if len(region) > 1 else (out[:, None], range(1))
        for rows, arrays in self.table.read(columns, region[0], self._batch_rows):
            part = matrix[index((rows,), region[:1])]
            for at, array in enumerate(arrays):
                self._copy(array, part[:, at], columns[at], rows)
        return out

    def _copy(self, array: Any, out: np.ndarray, column: int, rows: range) -> None:
        types = import_arrow().types
        if types.is_dictionary(array.type):
            array = array.dictionary_decode()
        if types.is_decimal(array.type):
            # Arrow's direct conversion is not always the nearest float, and that through text is.
            array = array.cast("string").cast("float64")
        if array.null_count < len(array):
            out[...] = view_values(array, find_dtype(array.type))
        if (nulls := find_nulls(array)) is None:
            return
        if self.dtype.kind != "f":
            raise InvalidArgumentError(
                f"{self.label}: column {self.table.names[column]!r} is null in row "
                f"{rows[int(nulls.argmax())]}, and {self.dtype.name} has no NaN; read it as "
                "float64 with oc.open(..., decode=True), or fill the nulls"
            )
        out[nulls] = np.nan
