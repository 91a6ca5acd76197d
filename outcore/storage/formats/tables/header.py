"""Finding the header of a delimited text file, and with it the delimiter."""

from __future__ import annotations

import csv
import gzip
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from outcore.base.errors import FormatError
from outcore.base.units import MiB
from outcore.storage.files.location import Location
from outcore.storage.formats.tables.names import fold_name

DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 100
_MOST_BYTES = MiB


class Header(NamedTuple):
    """The names of the columns, and the bytes of the file that come before its first row."""

    names: list[str]
    delimiter: str
    size: int


@contextmanager
def open_text(file: Location) -> Iterator[Any]:
    """Open a file as bytes, which are decompressed if its name ends in .gz."""
    with file.open() as stream:
        try:
            yield gzip.GzipFile(fileobj=stream) if file.name.lower().endswith(".gz") else stream
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise FormatError(f"{file} is not sound gzip ({error}); fetch it again") from None


def find_header(file: Location, wanted: Sequence[str] | None) -> Header:
    """Return the first line that names the wanted columns, or else the likeliest line."""
    with open_text(file) as stream:
        start = stream.read(_MOST_BYTES)
    if b"\0" in start[:4096]:
        raise FormatError(f"{file} is UTF-16, or is not text; save it as CSV in UTF-8")
    lines = start.splitlines(keepends=True)[:_MOST_TITLE_LINES]
    headers = [each for delimiter in DELIMITERS for each in _split_lines(lines, delimiter)]
    if not headers:
        raise FormatError(f"{file} has no header; give a table whose first line names its columns")
    folded = set(map(fold_name, wanted or ()))

    def rank(header: Header) -> tuple[Any, ...]:
        names = list(map(fold_name, filter(None, header.names)))
        # A title has one cell, which may be a column's name too.
        is_wide = len(names) > 1 and bool(folded) and not header.names[0].isdigit()
        found = len(folded.intersection(names))
        return found, found > 0 and is_wide, -header.size, len(names)

    return max(headers, key=rank)


def _split_lines(lines: Sequence[bytes], delimiter: str) -> Iterator[Header]:
    texts = (line.decode("utf-8-sig", "replace") for line in lines)
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True)
    with suppress(csv.Error):  # A stray quote makes a cell of all that follows it.
        for cells in reader:
            names = [cell.strip() for cell in cells]
            if "".join(names).strip(DELIMITERS):
                # NumPy and public edge lists write the header as a comment.
                names[0] = names[0].removeprefix("# ")
                yield Header(names, delimiter, sum(map(len, lines[: reader.line_num])))
