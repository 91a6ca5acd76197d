"""A table's columns of numbers, as a vector or a matrix."""

from __future__ import annotations

from typing import Any

import numpy as np

from outcore.base import buffers
from outcore.base.errors import InvalidArgumentError, UnsupportedError
from outcore.base.regions import Region, Shape, extent, index
from outcore.storage.formats.tables.arrays import (
    FLOAT64,
    find_dtype,
    find_nulls,
    find_rounded,
    view_values,
)
from outcore.storage.formats.tables.cell_types import AS_LABELS, explain_rounding, find_rounded_text
from outcore.storage.formats.tables.names import import_arrow
from outcore.storage.formats.tables.parquet import Table
from outcore.storage.source import Source

BATCH_ROWS = 2**16
_BATCH_ELEMENTS = 2**18
LIBRARIES = ("pyarrow.parquet",)


class Columns(Source):
    """With `decodes`, integers and booleans are read as float64, so that a null can be NaN.

    If it is `exact`, an integer that float64 would round is an error.
    """

    libraries = LIBRARIES

    def __init__(
        self, table: Table, is_vector: bool, decodes: bool = False, exact: bool = True
    ) -> None:
        self.exact = exact
        self.table, self.location, self.label = table, table.location, table.label
        self.untracked, width = table.untracked, len(table.names)
        self.shape = (table.rows,) if is_vector else (table.rows, width)
        self.dtype = np.result_type(*map(self._find_column_dtype, range(width)))
        if decodes and self.dtype.kind != "f":
            self.dtype = FLOAT64
        self._batch_rows = min(BATCH_ROWS, max(2**8, _BATCH_ELEMENTS >> (width - 1).bit_length()))

    def _find_column_dtype(self, column: int) -> np.dtype:
        dtypes = []
        for kind in self.table.list_types(column):
            if (dtype := find_dtype(kind)) is None:
                raise UnsupportedError(
                    f"{self.label}: column {self.table.names[column]!r} holds {kind}, not "
                    f"numbers; {AS_LABELS}"
                )
            dtypes.append(dtype)
        return np.result_type(*dtypes or [FLOAT64])

    def fingerprint(self) -> str:
        return self.table.fingerprint()

    @property
    def grain(self) -> Shape:
        return (max(1, min(self._batch_rows, self.shape[0])), *self.shape[1:])

    @property
    def is_read_ahead(self) -> bool:
        # Arrow's allocator keeps tens of MiB for each thread. The system reads a disk ahead anyway.
        return not self.table.location.is_local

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
        nulls = find_nulls(array)
        if array.null_count < len(array):
            values, rounded = array, None
            if types.is_decimal(array.type):
                # Arrow's direct conversion is not always the nearest float, and that of text is.
                values = (texts := array.cast("string")).cast("float64")
                rounded = find_rounded_text(texts, values) if self.exact else None
            out[...] = stored = view_values(values, find_dtype(values.type))
            if self.exact and self.dtype.kind == "f" and stored.dtype.kind in "iu":
                rounded = find_rounded(stored, nulls)
            if rounded is not None:
                place = f"{self.label}: column {self.table.names[column]!r} in row {rows[rounded]}"
                raise explain_rounding(place, array[rounded].as_py())
        if nulls is None:
            return
        if self.dtype.kind != "f":
            raise InvalidArgumentError(
                f"{self.label}: column {self.table.names[column]!r} is null in row "
                f"{rows[int(nulls.argmax())]}, and {self.dtype.name} has no NaN; read it as "
                "float64 with oc.open(..., decode=True) or --skipna, or fill the nulls"
            )
        out[nulls] = np.nan
