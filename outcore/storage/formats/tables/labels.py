"""The labels of rows: columns of text, dates or numbers that say which rows belong together."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

import numpy as np

from outcore.base.errors import UnsupportedError
from outcore.base.regions import Region, split
from outcore.storage.formats.tables.arrays import find_nulls, view_values
from outcore.storage.formats.tables.columns import BATCH_ROWS, LIBRARIES
from outcore.storage.formats.tables.label_types import (
    LabelPiece,
    LabelType,
    Ranked,
    choose_label_type,
)
from outcore.storage.formats.tables.names import import_arrow, release_arrow_memory
from outcore.storage.formats.tables.parquet import Table, count_batch_rows
from outcore.storage.source import Block, Source

_ROOMY_ROWS = 2**19


class Labels(Source):
    """One label for each row. It is no tensor, and its dtype is only for the plan's estimates."""

    names: list[str]
    types: list[LabelType]
    dtype = np.dtype("int64")

    def read(self, region: Region, out: np.ndarray | None = None) -> Block:
        raise AssertionError("labels are read with read_pieces")

    @abstractmethod
    def read_pieces(self, rows: range, most: int, row_bytes: int) -> Iterator[list[LabelPiece]]:
        """Yield `rows` in order, with a piece of at most `most` rows for each column.

        Pieces are shorter if the labels of a row, which may take `row_bytes`, are long.
        """


class VectorLabels(Labels):
    """The elements of a vector."""

    def __init__(self, vector: Source) -> None:
        self.vector, self.shape, self.label = vector, vector.shape, vector.label
        self.location, self.untracked, self.libraries = (
            vector.location,
            vector.untracked,
            vector.libraries,
        )
        self.names, self.types = ["labels"], [LabelType(vector.dtype)]

    def fingerprint(self) -> str:
        return self.vector.fingerprint()

    @property
    def overhead(self) -> int:
        return self.vector.overhead

    def read_pieces(self, rows: range, most: int, row_bytes: int) -> Iterator[list[LabelPiece]]:
        return ([LabelPiece(self.vector.read((part,)))] for part in split(rows, most))


class TableLabels(Labels):
    """Some columns of a table. Ordered categories sort as text unless it `keeps_order`."""

    libraries = LIBRARIES

    def __init__(self, table: Table, keeps_order: bool = True) -> None:
        self.table, self.location, self.label = table, table.location, table.label
        self.untracked, self.shape, self.names = table.untracked, (table.rows,), table.names
        columns, self.keeps_order = range(len(self.names)), keeps_order
        self._choose_int96_unit(
            [n for n in columns if any(p.columns[n].is_int96 for p in table.parts)]
        )
        self.types = list(map(self._choose_type, columns))

    def _choose_int96_unit(self, columns: list[int]) -> None:
        """Arrow reads Spark's timestamps as nanoseconds, in which distant dates wrap around."""
        self.table.int96_unit, rows, most = "us", range(self.table.rows), 0
        for column in columns:
            for _, (array,) in self.table.read(range(column, column + 1), rows, BATCH_ROWS):
                if getattr(array.type, "unit", None) == "us" and array.null_count < len(array):
                    nulls = find_nulls(array)
                    sizes = abs(view_values(array, np.int64))
                    most = max(most, int(sizes.max(initial=0, where=nulls is None or ~nulls)))
        self.table.int96_unit = "ns" if most < 2**63 // 1000 else "us"

    def _choose_type(self, column: int) -> LabelType:
        arrow, columns = import_arrow(), [part.columns[column] for part in self.table.parts]
        int96 = arrow.timestamp(self.table.int96_unit)
        kinds = {int96 if each.is_int96 else each.type for each in columns} - {arrow.null()}
        where = f"{self.label}: column {self.names[column]!r}"
        chosen = choose_label_type(kinds, where)
        if self.keeps_order and chosen.dtype.kind == "T" and any(x.is_ordered for x in columns):
            return Ranked(self._list_categories(column, where))
        return chosen

    def _list_categories(self, column: int, where: str) -> list[str]:
        order: TopologicalSorter[str] = TopologicalSorter()
        for row in self.table.list_first_rows():
            for _, (array,) in self.table.read(range(column, column + 1), row, 1):
                is_coded = import_arrow().types.is_dictionary(array.type)
                categories = array.dictionary.to_pylist() if is_coded else []
                for category in categories:
                    order.add(category)
                for earlier, later in pairwise(categories):
                    order.add(later, earlier)
        try:
            return list(order.static_order())
        except CycleError:
            raise UnsupportedError(f"{where} {Ranked.DISORDER}") from None

    def fingerprint(self) -> str:
        return f"{self.table.fingerprint()} {self.keeps_order}"

    @property
    def overhead(self) -> int:
        # Arrow also builds a hash table of a column's dictionary.
        return 2 * len(self.names) * self.table.decoding_bytes + self.table.batch_bytes

    def read_pieces(self, rows: range, most: int, row_bytes: int) -> Iterator[list[LabelPiece]]:
        plain_rows = min(most, BATCH_ROWS, count_batch_rows(row_bytes))
        columns, is_plain = range(len(self.names)), False
        for _, arrays in self.table.read(columns, rows, plain_rows, most):
            pieces = []
            for name, kind, array in zip(self.names, self.types, arrays, strict=True):
                try:
                    pieces.append(kind.convert(array))
                except OverflowError as error:
                    raise UnsupportedError(f"{self.label}: column {name!r} {error}") from None
            yield pieces
            is_plain |= any(each.codes is None for each in pieces)
        # Arrow would keep its buffers while the keys are ordered. That matters if those are many,
        # or if the budget is so tight that the chunks are short.
        if is_plain or most < _ROOMY_ROWS:
            release_arrow_memory()
