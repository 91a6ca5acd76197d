"""The labels of rows: columns of text, dates or numbers that say which rows belong together."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from outcore.base.errors import UnsupportedError
from outcore.base.regions import Region, split
from outcore.storage.formats.tables.columns import (
    BATCH_ROWS,
    LIBRARIES,
    find_dtype,
    find_nulls,
    view_values,
)
from outcore.storage.formats.tables.names import import_arrow
from outcore.storage.formats.tables.parquet import Table
from outcore.storage.source import Block, Source

TEXT = np.dtypes.StringDType()


class LabelPiece(NamedTuple):
    """Consecutive rows of one column."""

    values: np.ndarray  # These are numbers or dates or, with `edges`, the bytes of UTF-8 text.
    edges: np.ndarray | None = None
    codes: np.ndarray | None = None  # With these, row `i` has the value at position `codes[i]`.
    nulls: np.ndarray | None = None  # This marks the rows that have no label.


class Labels(Source):
    """One label for each row. It is no tensor, and its dtype is only for the plan's estimates."""

    names: list[str]
    dtypes: list[np.dtype]
    dtype = np.dtype("int64")

    def read(self, region: Region, out: np.ndarray | None = None) -> Block:
        raise AssertionError("labels are read with read_pieces")

    @abstractmethod
    def read_pieces(self, rows: range, most: int) -> Iterator[list[LabelPiece]]:
        """Yield `rows` in order, with a piece of at most `most` rows for each column."""


class VectorLabels(Labels):
    """The elements of a vector."""

    def __init__(self, vector: Source) -> None:
        self.vector, self.shape, self.label = vector, vector.shape, vector.label
        self.location, self.doubt, self.libraries = vector.location, vector.doubt, vector.libraries
        self.names, self.dtypes = ["labels"], [vector.dtype]

    def fingerprint(self) -> str:
        return self.vector.fingerprint()

    @property
    def overhead(self) -> int:
        return self.vector.overhead

    def read_pieces(self, rows: range, most: int) -> Iterator[list[LabelPiece]]:
        return ([LabelPiece(self.vector.read((part,)))] for part in split(rows, most))


class TableLabels(Labels):
    """Some columns of a table."""

    libraries = LIBRARIES

    def __init__(self, table: Table) -> None:
        self.table, self.location, self.label = table, table.location, table.label
        self.doubt, self.shape, self.names = table.doubt, (table.rows,), table.names
        self.dtypes = list(map(self._find_column_dtype, range(len(self.names))))

    def _find_column_dtype(self, column: int) -> np.dtype:
        kinds = self.table.list_types(column)
        dtypes = {_find_label_dtype(kind) for kind in kinds} or {TEXT}
        letters = {"?" if each is None else each.kind for each in dtypes}
        if "?" in letters or len(letters) > 1:
            raise UnsupportedError(
                f"{self.label}: column {self.names[column]!r} holds "
                f"{' and '.join(sorted(map(str, kinds)))}; labels must be one of text, integers, "
                "floats, booleans or dates"
            )
        return np.result_type(*dtypes)

    def fingerprint(self) -> str:
        return self.table.fingerprint()

    @property
    def overhead(self) -> int:
        # Arrow also builds a hash table of a column's dictionary.
        return 2 * len(self.names) * self.table.decoding_bytes

    def read_pieces(self, rows: range, most: int) -> Iterator[list[LabelPiece]]:
        columns, is_plain = range(len(self.names)), False
        for _, arrays in self.table.read(columns, rows, min(most, BATCH_ROWS), most):
            try:
                pieces = list(map(_convert, arrays, self.dtypes))
            except OverflowError as error:
                raise UnsupportedError(
                    f"{self.label}: {error}; write all the files with one unit of time"
                ) from None
            yield pieces
            is_plain |= any(each.codes is None for each in pieces)
        if is_plain:  # Arrow would keep its buffers while the keys, which are many, are ordered.
            import_arrow().default_memory_pool().release_unused()


def _find_label_dtype(kind: Any) -> np.dtype | None:
    types = import_arrow().types
    if types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind):
        return TEXT
    if types.is_date(kind):
        return np.dtype("M8[D]" if types.is_date32(kind) else "M8[ms]")
    if types.is_timestamp(kind):
        return np.dtype(f"M8[{kind.unit}]")
    return None if types.is_decimal(kind) else find_dtype(kind)


def _widen(values: np.ndarray, dtype: np.dtype, nulls: np.ndarray | None) -> np.ndarray:
    """Convert to the files' common dtype. NumPy lets a date wrap around in a finer unit."""
    if dtype.kind == "M" and values.dtype != dtype:
        values = values if nulls is None else np.where(nulls, np.zeros((), values.dtype), values)
        step = np.ones(1, np.int64).view(values.dtype).astype(dtype).view(np.int64).item()
        if (is_outside := abs(values.view(np.int64)) > (2**63 - 1) // step).any():
            raise OverflowError(f"the label {values[is_outside][0]} does not fit {dtype}")
    return values.astype(dtype, copy=False)


def _convert(array: Any, dtype: np.dtype) -> LabelPiece:
    types, nulls = import_arrow().types, find_nulls(array)
    if array.null_count == len(array):
        blank = LabelPiece(np.zeros(1, dtype))
        if dtype == TEXT:
            blank = LabelPiece(np.zeros(0, np.uint8), np.zeros(2, np.int32))
        return blank._replace(codes=np.zeros(len(array), np.int32), nulls=nulls)
    if types.is_dictionary(array.type):
        codes = view_values(array.indices, find_dtype(array.type.index_type))
        return _convert(array.dictionary, dtype)._replace(codes=codes, nulls=nulls)
    if dtype != TEXT:
        own = _find_label_dtype(array.type)
        stored = view_values(array, np.int32 if types.is_date32(array.type) else own)
        return LabelPiece(_widen(stored.astype(own, copy=False), dtype, nulls), nulls=nulls)
    if types.is_string_view(array.type):
        array = array.cast("large_string")
    _, offsets, text = array.buffers()
    width = np.int32 if types.is_string(array.type) else np.int64
    edges = np.frombuffer(offsets, width, array.offset + len(array) + 1)[array.offset :]
    values = np.frombuffer(text or b"", np.uint8)[edges[0] : edges[-1]]
    return LabelPiece(values, edges - edges[0] if edges[0] else edges, nulls=nulls)
