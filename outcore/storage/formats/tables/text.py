"""Importing columns of CSV or TSV files into Parquet, a block at a time.

If a late cell changes the type of its column, the rest is read only to settle every column's
type, and the import then starts again.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from outcore.base.errors import FormatError, InvalidArgumentError
from outcore.base.regions import split
from outcore.base.units import KiB, MiB
from outcore.storage.files.location import Location
from outcore.storage.files.unchanged import OpenedFile
from outcore.storage.formats.tables.arrays import make_texts
from outcore.storage.formats.tables.cell_types import MISSING, LabelCells, NumberCells
from outcore.storage.formats.tables.cells import CellReader, tidy_labels
from outcore.storage.formats.tables.columns import Columns
from outcore.storage.formats.tables.header import Header, find_header
from outcore.storage.formats.tables.names import (
    explain_absent,
    find_columns,
    import_arrow,
    read_partition,
    release_arrow_memory,
)
from outcore.storage.formats.tables.parquet import Table
from outcore.storage.formats.tables.quoting import read_blocks

_BLOCK_BYTES = MiB // 2
_BLOCK_BYTES_PER_COLUMN = 8 * KiB
_PART_BYTES = 4 * MiB
# Parsing holds several copies of a block, and an offset for each of its cells.
_BLOCK_COPIES = 16
_TOTAL = re.compile(r'(?i)[\s",;|]*(grand |sub)?(totals?|sum):?"? *[,;\t|]')


class Reading(NamedTuple):
    """How the user asks for a table to be read. `oc.open` and `oc.group_ids` explain these."""

    are_labels: bool = False
    blank_rows: str | None = None
    exact: bool = True
    compare: str | None = None
    saved_dtype: str | None = None  # outcore wrote the file, from a tensor of this dtype.


class TextTable(Table):
    """The Parquet files that an import wrote, and what it noticed."""

    lease: object = None  # This keeps their scratch.
    skipped = 0  # This many blank rows were left out.
    has_padded_labels = False  # Spaces stand around a label that has no quotes.
    reading = Reading()

    def fingerprint(self) -> str:
        return f"{super().fingerprint()} {self.reading.blank_rows} {self.reading.compare}"


def import_text(
    files: Sequence[OpenedFile],
    wanted: Sequence[str] | None,
    reading: Reading,
    to: Location,
    memory: int,
) -> TextTable:
    """Copy columns into the folder `to`, with buffers that take up to `memory` bytes."""
    return _TextImport(files, wanted, reading, memory).run(to)


class _TextImport:
    def __init__(
        self,
        files: Sequence[OpenedFile],
        wanted: Sequence[str] | None,
        reading: Reading,
        memory: int,
    ) -> None:
        self.files, self.reading, self.is_named = files, reading, wanted is not None
        self.most = max(memory // _BLOCK_COPIES, 64 * KiB)
        headers = ((file, find_header(file.location, wanted, self.most)) for file in files)
        self.headers = [(file, header) for file, header in headers if header]
        if not self.headers:
            raise FormatError(
                f"{files[0].location} has no header; give a table whose first line names its "
                "columns"
            )
        file, header = self.headers[0]
        names = _list_names(file, header, self.is_named)
        self.names = [names[at] for at in _find_all(file, names, wanted)]
        self.distinct = list(dict.fromkeys(self.names))
        if not self.is_named:
            self._check_is_name(file, names[0])
        self.columns: list[Any] = [
            LabelCells(reading.compare == "text")
            if reading.are_labels
            else NumberCells(reading.exact, reading.saved_dtype)
            for _ in self.distinct
        ]
        # Each column of a block has a fixed cost, which larger blocks spread over more rows.
        self.block_bytes = min(
            self.most, max(_BLOCK_BYTES, _BLOCK_BYTES_PER_COLUMN * len(self.distinct))
        )

    def _check_is_name(self, file: OpenedFile, name: str) -> None:
        is_number = re.fullmatch(r"(?i)[-+]?([\d.][\d.,e+-]*|inf|nan|true|false)", name)
        if is_number or name in MISSING:
            raise _explain_unnamed(file, name)

    def run(self, to: Location) -> TextTable:
        while (parts := self._try_pass(to)) is None:
            pass
        release_arrow_memory()
        table = TextTable(to, parts, self.names, self.files)
        table.skipped, table.has_padded_labels = self.skipped, self.has_padded_labels
        table.reading = self.reading
        if self.reading.are_labels:
            self._check_labels(table)
        elif not self.reading.saved_dtype:
            for file, rows in self.totals:
                _check_total(file, table, rows)
        return table

    def _try_pass(self, to: Location) -> list[Location] | None:
        """Write the parts and return them, unless a type changes after the first rows."""
        self.skipped, self.has_padded_labels = 0, False
        self.totals: list[tuple[OpenedFile, range]] = []
        writer, steps = _PartWriter(to, min(_PART_BYTES, 2 * self.most)), None
        for arrays in self._read_files():
            steps = steps or self._list_steps()
            if steps == self._list_steps():
                writer.add(import_arrow().record_batch(arrays, names=self.distinct))
        for column in self.columns if self.reading.are_labels else ():
            column.settle()
        if steps is None:
            arrays = [column.convert(make_texts([]), str) for column in self.columns]
            writer.add(import_arrow().record_batch(arrays, names=self.distinct))
        return writer.finish() if steps in (None, self._list_steps()) else None

    def _list_steps(self) -> list[int]:
        return [column.step for column in self.columns]

    def _read_files(self) -> Iterator[list[Any]]:
        self.rows = 0
        for file, header in self.headers:
            with file.watch():
                yield from self._read_file(file, header)

    def _read_file(self, file: OpenedFile, header: Header) -> Iterator[list[Any]]:
        reading, first, width, last = self.reading, self.rows, len(header.names), ""
        names = _list_names(file, header, self.is_named)
        positions = _find_all(file, names, self.distinct)
        own = [at for at in positions if at < width]
        # A blank row has no label, so grouping gives the same result whichever it is.
        default = "skip" if reading.are_labels and width > 1 else None
        reader = CellReader(file.location, header, own, reading.blank_rows or default)
        for block in read_blocks(file.location, header, self.block_bytes, self.most):
            cells, arrays = reader.read(block), []
            self.skipped += cells.skipped
            if not cells.rows:
                continue
            parsed = iter(cells.columns)
            for name, at, column in zip(self.distinct, positions, self.columns, strict=True):
                if at >= width:
                    text = make_texts([read_partition(file.location)[names[at]]])
                    texts = import_arrow().repeat(text[0], cells.rows)
                elif reading.are_labels:
                    trims = reading.compare == "value"
                    texts, is_padded = tidy_labels(next(parsed), header, block, trims)
                    self.has_padded_labels |= is_padded
                else:
                    texts = next(parsed)
                place = partial(_name_cell, file, name, self.rows - first)
                arrays.append(column.convert(texts, place))
            self.rows, last = self.rows + cells.rows, block.text
            yield arrays
        last = last.rstrip(' \t\r\n,;|"')
        if _TOTAL.match(last, max(last.rfind("\n"), last.rfind("\r")) + 1):
            self.totals.append((file, range(first, self.rows)))

    def _check_labels(self, table: Table) -> None:
        if not self.is_named and import_arrow().string() in table.list_types(0):
            raise _explain_unnamed(self.headers[0][0], self.names[0])
        for column in self.columns:
            if column.ambiguity and self.reading.compare is None:
                raise FormatError(
                    f"{column.ambiguity}, whose last zero matters only if the labels are not "
                    "numbers; pass compare='value' or compare='text' (--compare)"
                )


def _list_names(file: OpenedFile, header: Header, has_partition: bool) -> list[str]:
    given = read_partition(file.location) if has_partition else {}
    return [*header.names, *(name for name in given if name not in header.names)]


def _find_all(file: OpenedFile, names: Sequence[str], wanted: Sequence[str] | None) -> list[int]:
    positions = find_columns(file.location, names, wanted)
    if wanted and None in positions:
        raise explain_absent(file.location, names, wanted[positions.index(None)])
    return [at for at in positions if at is not None]


def _name_cell(file: OpenedFile, column: str, before: int, row: int) -> str:
    return f"{file.location}: {column!r} in data row {before + row + 1}"


def _explain_unnamed(file: OpenedFile, name: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{file.location}: its first line, {name[:80]!r}, may be a header or a value; pass it as "
        "key (--key) if it is the header, or else add a header"
    )


def _check_total(file: OpenedFile, table: Table, rows: range) -> None:
    """Refuse a last row that is called a total, if it is the sum of the rows above it."""
    source = Columns(table, is_vector=False, exact=False)
    columns = range(source.shape[1])
    parts = split(rows[:-1], source.grain[0])
    sums = sum(np.nansum(source.read((part, columns)), 0, np.float64) for part in parts)
    total = source.read((rows[-1:], columns))[0]
    # A spreadsheet adds its numbers before it rounds them for display.
    if len(rows) > 2 and (np.isclose(total, sums, 1e-2, 0) & (total != 0)).any():
        raise FormatError(
            f"{file.location}: its last row is the total of the others, so they would be counted "
            "twice; remove that row or, if it is data, give it another name"
        )


class _PartWriter:
    def __init__(self, folder: Location, size: int) -> None:
        folder.remove()
        folder.make_folder()
        self.folder, self.size, self.parts, self.held = folder, size, list[Location](), list[Any]()

    def add(self, batch: Any) -> None:
        if sum(each.nbytes for each in self.held) >= self.size:
            self.finish()
        self.held.append(batch)

    def finish(self) -> list[Location]:
        """Write the rows that are held, and return all the parts."""
        arrow = import_arrow()
        table, stream = arrow.Table.from_batches(self.held), arrow.BufferOutputStream()
        texts = [field.name for field in table.schema if field.type == "string"]
        options = {"use_dictionary": texts, "compression": None, "write_page_checksum": True}
        import_arrow(".parquet").write_table(table, stream, write_statistics=False, **options)
        self.parts.append(self.folder / f"{len(self.parts)}.parquet")
        self.folder.put(self.parts[-1].name, [memoryview(stream.getvalue())])
        self.held.clear()
        return self.parts
