"""Some columns of Parquet files, of which any rows can be read.

A row group can be decoded only from its start. So each thread keeps its place in the last few
that it left unfinished, and reading one in consecutive pieces decodes it once.
"""

from __future__ import annotations

import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import xxhash

from outcore.base.errors import FormatError, OutcoreError
from outcore.base.regions import meet, shift
from outcore.base.units import KiB, MiB
from outcore.storage.files.location import Location
from outcore.storage.files.ranged_file import open_ranged
from outcore.storage.files.unchanged import OpenedFile
from outcore.storage.formats.tables.names import find_columns, import_arrow, read_partition

_MOST_CURSORS = 4
_BUFFER_BYTES = 256 * KiB
# A column that is being decoded holds its dictionary, and a page before and after decompression.
_DECODING_BYTES = 4 * MiB
# Text that takes fewer bytes a row than this is mostly stored as positions in a dictionary.
_CODED_BYTES = 5
_threads = threading.local()


class Part(NamedTuple):
    """One file, and each column's name and type. A value that a folder gives has no name."""

    file: OpenedFile
    names: tuple[str | None, ...]
    types: tuple[Any, ...]
    given: tuple[str | None, ...]


class _Cursor:
    """A place in one row group, and the batch that starts there."""

    def __init__(self, batches: Iterator[Any]) -> None:
        self.batches, self.start, self.batch = batches, 0, next(batches)

    def read(self, rows: range) -> Iterator[Any]:
        while True:
            held = range(self.start, self.start + self.batch.num_rows)
            if part := meet(held, rows):
                yield self.batch.slice(part.start - held.start, len(part))
            if held.stop >= rows.stop:
                return
            self.start, self.batch = held.stop, None
            self.batch = next(self.batches)


_NOT_DAMAGE = OutcoreError, MemoryError, ConnectionError, PermissionError


@contextmanager
def _name_damage(file: OpenedFile) -> Iterator[None]:
    try:
        yield
    except (import_arrow().ArrowException, OSError, StopIteration, UnicodeError) as error:
        file.check()
        if isinstance(error, _NOT_DAMAGE) or getattr(error, "errno", None):
            raise
        cause = str(error).strip() or "rows are missing"
        raise FormatError(
            f"{file.location} is not sound Parquet ({cause}); write it again"
        ) from None


def _open_bytes(file: OpenedFile) -> Any:
    if file.location.is_local:
        return import_arrow().OSFile(file.location.path)
    return open_ranged(file.location, file.stat.size)


class _Version:
    """A file, as the key of what is kept about it. A remote location cannot be hashed."""

    def __init__(self, file: OpenedFile, opening: str) -> None:
        self.file, self._key = file, (file.location.path, opening)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Version) and self._key == other._key


@lru_cache(maxsize=2)
def _read_footer(version: _Version) -> Any:
    with _open_bytes(version.file) as stream:
        return import_arrow(".parquet").read_metadata(stream)


def _open_reader(version: _Version, coded: list[str]) -> Any:
    return import_arrow(".parquet").ParquetFile(
        _open_bytes(version.file),
        metadata=_read_footer(version),
        read_dictionary=coded,
        buffer_size=_BUFFER_BYTES,
        pre_buffer=False,
        page_checksum_verification=True,
    )


@lru_cache(maxsize=16)
def _list_coded(version: _Version, names: tuple[str, ...]) -> list[str]:
    """List the columns of text that are best read with their dictionaries, going by one group."""
    footer = _read_footer(version)
    leaves = map(footer.schema.column, range(footer.num_columns))
    texts = {
        leaf.path: at
        for at, leaf in enumerate(leaves)
        if leaf.path in names and leaf.physical_type == "BYTE_ARRAY"
    }
    if not texts:
        return []
    group = next(at for at in range(footer.num_row_groups) if footer.row_group(at).num_rows)
    # pyarrow aborts the process when asked for a damaged chunk's size. Reading a row raises first.
    next(_open_reader(version, []).iter_batches(1, [group], list(texts), use_threads=False))
    chunks = {name: footer.row_group(group).column(at) for name, at in texts.items()}
    return [
        name
        for name, chunk in chunks.items()
        if chunk.total_uncompressed_size < _CODED_BYTES * chunk.num_values
    ]


class Table:
    """The `wanted` columns of `files`, whose rows follow one another.

    A table that was imported has the text files as its `origins`, and a `lease` on its scratch.
    """

    lease: object = None

    def __init__(
        self,
        location: Location,
        files: Sequence[Location],
        wanted: Sequence[str] | None,
        origins: Sequence[OpenedFile] = (),
    ) -> None:
        self.location, self._opening = location, uuid.uuid4().hex
        self.parts: list[Part] = []
        groups: list[tuple[int, int, int]] = []
        for file in map(OpenedFile.record, files):
            with _name_damage(file):
                footer = _read_footer(_Version(file, self._opening))
                schema = footer.schema.to_arrow_schema()
                sizes = [footer.row_group(at).num_rows for at in range(footer.num_row_groups)]
            if min(sizes, default=0) < 0 or sum(sizes) != footer.num_rows:
                raise FormatError(f"{file.location}: its counts of rows disagree; write it again")
            groups += [(len(self.parts), at, size) for at, size in enumerate(sizes) if size]
            self._add_part(file, schema, wanted)
        self.origins = list(origins) or [part.file for part in self.parts]
        first, more = self.origins[0].location, len(self.origins) - 1
        self.label = f"{first} and {more} more" if more else str(first)
        self._groups = np.array(groups, np.int64).reshape(-1, 3)
        self._edges = np.concatenate([[0], self._groups[:, 2].cumsum()])
        self.rows = int(self._edges[-1])

    def _add_part(self, file: OpenedFile, schema: Any, wanted: Sequence[str] | None) -> None:
        partition = read_partition(file.location) if wanted else {}
        names = [*schema.names, *(name for name in partition if name not in schema.names)]
        columns: list[tuple[str | None, Any, str | None]] = []
        found = find_columns(file.location, names, wanted)
        for at in found:
            if at < len(schema):
                kind = schema.types[at]
                is_coded = import_arrow().types.is_dictionary(kind)
                columns.append((names[at], kind.value_type if is_coded else kind, None))
            else:
                columns.append((None, import_arrow().string(), partition[names[at]]))
        self.parts.append(Part(file, *zip(*columns, strict=True)))
        if len(self.parts) == 1:
            self.names = [names[at] for at in found]

    @property
    def doubt(self) -> str | None:
        return next((file.doubt for file in self.origins if file.doubt), None)

    def fingerprint(self) -> str:
        """A text that changes when a file does, or when other columns are chosen."""
        files = [(str(file.location), file.fingerprint(), file.sample) for file in self.origins]
        return xxhash.xxh3_128_hexdigest(repr((files, self.names)).encode())

    def list_types(self, column: int) -> set[Any]:
        """Return the types that a column has in the files. A file of nulls alone has none."""
        return {part.types[column] for part in self.parts} - {import_arrow().null()}

    def has_nulls(self) -> bool:
        """Whether any column has a null. This reads them, as statistics may be absent."""
        pieces = self.read(range(len(self.names)), range(self.rows), 2**14)
        return any(array.null_count for _, arrays in pieces for array in arrays)

    @property
    def decoding_bytes(self) -> int:
        """What decoding one column holds besides its batch."""
        return min(_DECODING_BYTES, 32 * int(self._groups[:, 2].max(initial=0)))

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
            names = tuple(
                dict.fromkeys(part.names[n] for n in columns if part.names[n] is not None)
            )
            kept = vars(_threads).setdefault("cursors", {})
            # The cursor is taken out while it is in use, so one that fails is never used again.
            cursor = kept.pop(key := (self._opening, at, names, batch_rows, coded_rows), None)
            with _name_damage(part.file):
                if cursor is None or cursor.start > own.start - start:
                    cursor = self._open_cursor(part, group, names, batch_rows, coded_rows)
                for batch in cursor.read(shift(own, -start)):
                    piece, own = own[: batch.num_rows], own[batch.num_rows :]
                    yield piece, [_pick_column(part, batch, column) for column in columns]
                    del batch
            if rows.stop < start + size:
                kept[key] = cursor
                if len(kept) > _MOST_CURSORS:
                    del kept[next(iter(kept))]

    def _open_cursor(
        self, part: Part, group: int, names: Sequence[Any], batch_rows: int, coded_rows: int
    ) -> _Cursor:
        part.file.check()
        version = _Version(part.file, self._opening)
        coded = _list_coded(version, tuple(names)) if coded_rows else []
        size = coded_rows if len(coded) == len(names) and coded else batch_rows
        reader = _open_reader(version, coded)
        return _Cursor(reader.iter_batches(size, [group], list(names), use_threads=False))


def _pick_column(part: Part, batch: Any, column: int) -> Any:
    if (name := part.names[column]) is not None:
        return batch.column(name)
    arrow = import_arrow()
    return arrow.repeat(arrow.scalar(part.given[column], arrow.string()), batch.num_rows)
