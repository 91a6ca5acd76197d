"""How a Parquet column chunk is stored, found without decoding any of it."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

from outcore.base.units import KiB
from outcore.storage.files.location import Location
from outcore.storage.formats.tables.names import import_arrow

FEW_ROWS = 2**18  # So many 64-bit numbers make a page of the usual size.
_PAGE_HEADER_BYTES = 16 * KiB  # A header may hold the page's least and greatest text.
_DICTIONARY_PAGE = 2
_BOOLEANS, _BINARY, _STRUCTURE = (1, 2), 8, 12  # These are Thrift's codes for types.


class _Unreadable(io.RawIOBase):
    """A stand-in for a file, which stops the reader at its first read."""

    def __init__(self, size: int) -> None:
        self.size, self.was_read = size, False

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return 0

    def tell(self) -> int:
        return self.size

    def read(self, size: int | None = -1) -> bytes:
        self.was_read = True
        raise EOFError


def describe_chunks(footer: Any, size: int, group: int, names: Sequence[str]) -> dict[str, Any]:
    """Return the metadata of some columns in a row group, of a file that has `size` bytes."""
    leaves = {footer.schema.column(at).path: at for at in range(footer.num_columns)}
    stream, chunks = _Unreadable(size), {}
    options = {"metadata": footer, "pre_buffer": False, "buffer_size": 1}
    reader = import_arrow(".parquet").ParquetFile(stream, **options)
    for name in filter(leaves.__contains__, names):
        # pyarrow aborts the process when asked for a damaged chunk's metadata. Its reader raises.
        try:
            stream.was_read = False
            next(reader.iter_batches(1, [group], [name], use_threads=False))
        except Exception:
            if not stream.was_read:
                raise
        chunks[name] = footer.row_group(group).column(leaves[name])
    return chunks


def measure_pages(file: Location, chunk: Any) -> int:
    """Return the bytes of a chunk's dictionary and largest page, both packed and unpacked."""
    whole = chunk.total_uncompressed_size + chunk.total_compressed_size
    start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
    at, dictionary, largest = start, 0, 0
    with file.ranges() as stream:
        while at < start + chunk.total_compressed_size:
            data = io.BytesIO(stream.read(at, _PAGE_HEADER_BYTES).data)
            try:
                kind, unpacked, packed, rows = _read_page_header(data)
            except (LookupError, TypeError, RecursionError):
                return whole
            if kind == _DICTIONARY_PAGE:
                dictionary = unpacked + packed
            else:
                largest = max(largest, unpacked + packed)
                # The usual writers have many small pages, which are not worth a request each.
                if rows <= FEW_ROWS:
                    break
            at += data.tell() + max(0, packed)
    return min(whole, dictionary + largest)


def _read_page_header(data: io.BytesIO) -> tuple[int, int, int, int]:
    """Return a page's kind, its unpacked and packed sizes, and its number of values."""
    fields = _read_structure(data)
    details = fields.get(5) or fields.get(7) or fields[8]
    return fields[1], fields[2], fields[3], details[1]


def _read_structure(data: io.BytesIO) -> dict[int, Any]:
    """Read the integers and inner structures of one in Thrift's compact protocol, by number."""
    fields: dict[int, Any] = {}
    number = 0
    while head := data.read(1)[0]:
        number, kind = number + (head >> 4), head & 0x0F
        if kind == _STRUCTURE:
            fields[number] = _read_structure(data)
        elif kind == _BINARY:
            data.read(min(_read_varint(data), _PAGE_HEADER_BYTES))
        elif kind not in _BOOLEANS:
            fields[number] = _read_varint(data) >> 1
    return fields


def _read_varint(data: io.BytesIO) -> int:
    value = shift = 0
    while (byte := data.read(1)[0]) & 0x80:
        value, shift = value | (byte & 0x7F) << shift, shift + 7
    return value | byte << shift
