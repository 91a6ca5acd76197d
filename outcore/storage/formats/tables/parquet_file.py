"""Opening one Parquet file, and what its footer says of its columns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

from outcore.base.errors import FormatError, OutcoreError
from outcore.base.units import KiB, MiB
from outcore.storage.files.location import Location
from outcore.storage.files.ranged_file import open_ranged
from outcore.storage.files.unchanged import OpenedFile
from outcore.storage.formats.tables.names import (
    find_columns,
    import_arrow,
    read_partition,
)


class Column(NamedTuple):
    """A column of one file. If it is not stored there, it has no name, and one `given` value."""

    name: str | None
    type: Any
    given: Any = None
    is_ordered: bool = False  # Its dictionary lists categories in their order.
    is_int96: bool = False


_NOT_DAMAGE = OutcoreError, MemoryError, ConnectionError, PermissionError


@contextmanager
def name_damage(file: OpenedFile) -> Iterator[None]:
    """Turn Arrow's errors about the file's contents into a FormatError."""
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
    # Arrow's own buffer stops at the end of a column. One of ours would fetch the next columns.
    return open_ranged(file.location, file.stat.size, buffer=1)


class Version(NamedTuple):
    """A file as one table opened it, which is the key of what is kept about it."""

    file: OpenedFile
    opening: str


@lru_cache(maxsize=2)
def read_footer(version: Version) -> Any:
    """Read a file's metadata."""
    with _open_bytes(version.file) as stream:
        return import_arrow(".parquet").read_metadata(stream)


def open_reader(version: Version, coded: list[str], int96_unit: str) -> Any:
    """Open a file, whose `coded` columns are read with their dictionaries."""
    return import_arrow(".parquet").ParquetFile(
        _open_bytes(version.file),
        metadata=read_footer(version),
        read_dictionary=coded,
        buffer_size=256 * KiB if version.file.location.is_local else MiB,
        pre_buffer=False,
        coerce_int96_timestamp_unit=int96_unit,
        page_checksum_verification=True,
    )


def describe_columns(
    file: Location, footer: Any, wanted: Sequence[str] | None
) -> Iterator[tuple[str | None, Column]]:
    """Yield each wanted column's own name, which is None if the file lacks it, and the column."""
    arrow, schema = import_arrow(), footer.schema.to_arrow_schema()
    partition, stored = read_partition(file) if wanted else {}, schema.names
    names = [*stored, *(name for name in partition if name not in stored)]
    leaves = map(footer.schema.column, range(footer.num_columns))
    logical = {leaf.path: leaf for leaf in leaves}
    for at in find_columns(file, names, wanted):
        if at is None:
            yield None, Column(None, arrow.null())
        elif at >= len(stored):
            yield names[at], Column(None, arrow.null(), partition[names[at]])
        else:
            kind, leaf = schema.field(at).type, logical.get(names[at])
            is_int96 = leaf is not None and leaf.physical_type == "INT96"
            if leaf is not None and leaf.logical_type.type == "UUID":
                kind = arrow.uuid()
            if arrow.types.is_dictionary(kind):
                yield names[at], Column(names[at], kind.value_type, None, kind.ordered)
            else:
                yield names[at], Column(names[at], kind, None, False, is_int96)
