"""Some columns of Parquet files, of which any rows can be read.

A row group can be decoded only from its start. So each thread keeps its place in the last few
that it left unfinished, and reading one in consecutive pieces decodes it once.
"""

from __future__ import annotations

import threading
import uuid
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from outcore.base.errors import FormatError
from outcore.base.regions import meet, shift
from outcore.base.units import MiB
from outcore.storage.files.location import Location
from outcore.storage.files.unchanged import OpenedFile
from outcore.storage.formats.tables.cell_types import infer_labels
from outcore.storage.formats.tables.chunks import FEW_ROWS, describe_chunks, measure_pages
from outcore.storage.formats.tables.names import (
    explain_absent,
    import_arrow,
    read_partition,
    release_arrow_memory,
)
from outcore.storage.formats.tables.parquet_file import (
    Column,
    Version,
    describe_columns,
    name_damage,
    open_reader,
    read_footer,
)

_MOST_CURSORS = 4
# A column that is being decoded holds its dictionary, and a page before and after decompression.
# This is enough for the pages of most writers. DuckDB's may have 100 MB, and are measured.
_USUAL_DECODING_BYTES = 4 * MiB
# Text that takes fewer bytes a row than this is mostly stored as positions in a dictionary.
_CODED_BYTES = 5
_TEXT_BATCH_BYTES = MiB
_threads = threading.local()
# These hold large pages between reads. Opening another cursor on the same columns closes one.
_idle_cursors: weakref.WeakKeyDictionary[_Cursor, object] = weakref.WeakKeyDictionary()
_idle_lock = threading.Lock()


class TableFile(NamedTuple):
    """One file, and the wanted columns."""

    file: OpenedFile
    columns: list[Column]


class _Cursor:
    """A place in one row group, and the batch that starts there."""

    def __init__(self, batches: Iterator[Any]) -> None:
        self.batches, self.start, self.batch = batches, 0, next(batches)

    def close(self) -> None:
        self.batches, self.batch = iter(()), None

    def read(self, rows: range) -> Iterator[Any]:
        while True:
            held = range(self.start, self.start + self.batch.num_rows)
            if part := meet(held, rows):
                yield self.batch.slice(part.start - held.start, len(part))
            if held.stop >= rows.stop:
                return
            self.start, self.batch = held.stop, None
            self.batch = next(self.batches)


def count_batch_rows(row_bytes: int) -> int:
    """Return how many rows of text to decode at once. It is a power of two, as tiles are."""
    return 1 << max(1, _TEXT_BATCH_BYTES // max(1, row_bytes)).bit_length() - 1


def _is_coded(chunk: Any) -> bool:
    """Whether a chunk is text that is best read with its dictionary."""
    return (
        chunk.physical_type == "BYTE_ARRAY"
        and chunk.total_uncompressed_size < _CODED_BYTES * chunk.num_values
        and not any(encoding.startswith("DELTA") for encoding in chunk.encodings)
    )


class Table:
    """The `wanted` columns of `files`, whose rows follow one another.

    A table that was imported has the text files as its `origins`.
    """

    int96_unit = "ns"

    def __init__(
        self,
        location: Location,
        files: Sequence[Location],
        wanted: Sequence[str] | None,
        origins: Sequence[OpenedFile] = (),
    ) -> None:
        self.location, self._opening = location, uuid.uuid4().hex
        self.parts: list[TableFile] = []
        groups: list[tuple[int, int, int]] = []
        found: dict[int, str] = {}
        self.page_bytes = 0
        for file in map(OpenedFile.record, files):
            with name_damage(file):
                footer = read_footer(Version(file, self._opening))
                names, columns = zip(*describe_columns(file.location, footer, wanted), strict=True)
                sizes = [footer.row_group(at).num_rows for at in range(footer.num_row_groups)]
            if min(sizes, default=0) < 0 or sum(sizes) != footer.num_rows:
                raise FormatError(f"{file.location}: its counts of rows disagree; write it again")
            groups += [(len(self.parts), at, size) for at, size in enumerate(sizes) if size]
            found = {at: name for at, name in enumerate(names) if name is not None} | found
            self.parts.append(TableFile(file, list(columns)))
            self._measure_pages(self.parts[-1], footer)
        for at, name in enumerate(wanted or ()):
            if at not in found:
                known = [*footer.schema.to_arrow_schema().names, *read_partition(file.location)]
                raise explain_absent(file.location, known, name)
            self._type_partition(at)
        self.names = [found[at] for at in range(len(found))]
        self.origins = list(origins) or [part.file for part in self.parts]
        first, more = self.origins[0].location, len(self.origins) - 1
        self.label = f"{first} and {more} more" if more else str(first)
        self._groups = np.array(groups, np.int64).reshape(-1, 3)
        self._edges = np.concatenate([[0], self._groups[:, 2].cumsum()])
        self.rows = int(self._edges[-1])

    def _measure_pages(self, part: TableFile, footer: Any) -> None:
        """Note the largest pages, going by each column's largest chunk."""
        groups = [footer.row_group(at) for at in range(footer.num_row_groups)]
        most = max((each.total_byte_size for each in groups), default=0)
        if 2 * most <= _USUAL_DECODING_BYTES:
            return
        fullest = [each.total_byte_size for each in groups].index(most)
        names = [each.name for each in part.columns if each.name is not None]
        with name_damage(part.file):
            described = [
                describe_chunks(footer, part.file.stat.size, at, names)
                for at, group in enumerate(groups)
                if at == fullest or group.num_rows > FEW_ROWS
            ]
            for name in described[0]:
                chunks = (each[name] for each in described)
                chunk = max(chunks, key=lambda each: each.total_uncompressed_size)
                if 2 * chunk.total_uncompressed_size > max(_USUAL_DECODING_BYTES, self.page_bytes):
                    self.page_bytes = max(self.page_bytes, measure_pages(part.file.location, chunk))

    def _type_partition(self, column: int) -> None:
        """Turn the texts in the names of folders into values of one type."""
        parts = [part for part in self.parts if part.columns[column].given is not None]
        if parts:
            values = infer_labels([part.columns[column].given for part in parts])
            for at, part in enumerate(parts):
                part.columns[column] = Column(
                    None, values.type, import_arrow().repeat(values[at], 1)
                )

    @property
    def untracked(self) -> str | None:
        return next((file.untracked for file in self.origins if file.untracked), None)

    def fingerprint(self) -> str:
        """A text that changes when a file does, or when other columns are chosen."""
        files = [(str(file.location), file.fingerprint(), file.sample) for file in self.origins]
        return xxhash.xxh3_128_hexdigest(repr((files, self.names)).encode())

    def list_types(self, column: int) -> set[Any]:
        """Return the types that a column has in the files. A file of nulls alone has none."""
        return {part.columns[column].type for part in self.parts} - {import_arrow().null()}

    def has_nulls(self) -> bool:
        """Whether any column has a null. This reads them, as statistics may be absent."""
        pieces = self.read(range(len(self.names)), range(self.rows), 2**14)
        return any(array.null_count for _, arrays in pieces for array in arrays)

    @property
    def decoding_bytes(self) -> int:
        """What decoding one column holds besides its batch."""
        usual = min(_USUAL_DECODING_BYTES, 32 * int(self._groups[:, 2].max(initial=0)))
        return max(usual, self.page_bytes * 5 // 4)

    @property
    def batch_bytes(self) -> int:
        """What a batch of labels holds, with what Arrow's allocator keeps for its thread."""
        return min(16 * MiB, 128 * int(self._groups[:, 2].max(initial=0)))

    def list_first_rows(self) -> list[range]:
        """Return the first row of each file that has any."""
        firsts = np.unique(self._groups[:, 0], return_index=True)[1]
        return [range(start, start + 1) for start in self._edges[firsts].tolist()]

    def read(
        self, columns: range, rows: range, batch_rows: int, coded_rows: int = 0
    ) -> Iterator[tuple[range, list[Any]]]:
        """Yield consecutive pieces of `rows`, each with an Arrow array for each of `columns`.

        With `coded_rows`, text that is stored with a dictionary keeps it, in batches of that size.
        """
        first, last = self._edges.searchsorted([rows.start, rows.stop - 1], "right") - 1
        for at in range(first, last + 1) if rows else ():
            (number, group, size), start = self._groups[at].tolist(), int(self._edges[at])
            part, own = self.parts[number], meet(rows, range(start, start + size))
            stored = (part.columns[n].name for n in columns)
            names = tuple(dict.fromkeys(name for name in stored if name is not None))
            kept = vars(_threads).setdefault("cursors", {})
            # The cursor is taken out while it is in use, so one that fails is never used again.
            key = self._opening, at, names, batch_rows, coded_rows, self.int96_unit
            cursor = kept.pop(key, None)
            if coded_rows:  # Labels are read alone and in order, and their dictionaries are large.
                kept.clear()
            if cursor is not None:
                with _idle_lock:
                    _idle_cursors.pop(cursor, None)
            with name_damage(part.file):
                if cursor is None or cursor.batch is None or cursor.start > own.start - start:
                    cursor = None  # Its pages must go before others are read.
                    cursor = self._open_cursor(part, group, names, batch_rows, coded_rows)
                for batch in cursor.read(shift(own, -start)):
                    piece, own = own[: batch.num_rows], own[batch.num_rows :]
                    yield piece, [_pick_column(part, batch, column) for column in columns]
                    del batch
            if rows.stop < start + size:
                kept[key] = cursor
                if self.page_bytes > _USUAL_DECODING_BYTES:
                    with _idle_lock:
                        _idle_cursors[cursor] = self._opening, names
                if len(kept) > _MOST_CURSORS:
                    del kept[next(iter(kept))]

    def _open_cursor(
        self, part: TableFile, group: int, names: Sequence[Any], batch_rows: int, coded_rows: int
    ) -> _Cursor:
        part.file.check()
        version = Version(part.file, self._opening)
        if self.page_bytes > _USUAL_DECODING_BYTES:
            _close_idle_cursor((self._opening, names))
        size, coded = batch_rows, []
        if coded_rows:
            footer = read_footer(version)
            chunks = describe_chunks(footer, part.file.stat.size, group, names)
            coded = [name for name, chunk in chunks.items() if _is_coded(chunk)]
            stored = sum(chunk.total_uncompressed_size for chunk in chunks.values())
            size = min(size, count_batch_rows(stored // footer.row_group(group).num_rows))
            size = coded_rows if len(coded) == len(names) and coded else size
        reader = open_reader(version, coded, self.int96_unit)
        return _Cursor(reader.iter_batches(size, [group], list(names), use_threads=False))


def _close_idle_cursor(owner: object) -> None:
    """Keep the large pages in memory to those of the reads that run at once."""
    with _idle_lock:
        if idle := next((each for each, its in _idle_cursors.items() if its == owner), None):
            del _idle_cursors[idle]
            idle.close()
    release_arrow_memory()


def _pick_column(part: TableFile, batch: Any, at: int) -> Any:
    column, arrow = part.columns[at], import_arrow()
    if column.name is not None:
        return batch.column(column.name)
    if column.given is None:
        return arrow.nulls(batch.num_rows)
    return arrow.repeat(column.given[0], batch.num_rows)
