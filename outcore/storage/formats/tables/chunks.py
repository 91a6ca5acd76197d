"""How a Parquet column chunk is stored, found without decoding any of it."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from outcore.storage.files.location import Location
from outcore.storage.formats.tables.names import import_arrow

_PAGE_HEADER_BYTES = 32
_NEXT_INTEGER_FIELD = 0x15  # In Thrift's compact protocol, this byte stands before such a field.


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
    """Return the bytes of a chunk's dictionary and first page, both packed and unpacked."""
    starts = {chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset}
    whole = chunk.total_uncompressed_size + chunk.total_compressed_size
    with file.ranges() as stream:
        headers = stream.read_many([(start, _PAGE_HEADER_BYTES) for start in sorted(starts)])
        # A page's header begins with its kind and its two sizes.
        fields = [list(islice(_read_integers(bytes(each)), 3)) for each in headers]
    return min(whole, sum(sum(each[1:]) if len(each) == 3 else whole for each in fields))


def _read_integers(data: bytes) -> Iterator[int]:
    """Yield the natural numbers in the first fields of a Thrift structure."""
    rest = iter(data)
    while next(rest, None) == _NEXT_INTEGER_FIELD:
        value = 0
        for at, byte in enumerate(rest):
            value |= (byte & 0x7F) << 7 * at
            if byte < 0x80:
                break
        yield value >> 1
