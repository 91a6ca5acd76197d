"""Finding the header of a delimited text file, and with it the delimiter."""

from __future__ import annotations

import gzip
import io
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import NamedTuple, TextIO

from outcore.base.errors import FormatError
from outcore.storage.files.location import Location
from outcore.storage.formats.tables.names import (
    TEXT_SUFFIXES,
    explain_absent,
    fold_name,
    read_partition,
)

DELIMITERS = ",;\t|"
_MONTH = (
    "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|"
    "oct(ober)?|nov(ember)?|dec(ember)?"
)
# A spreadsheet would run such text, or make it a number or a date. It is written after an
# apostrophe, which reading takes off.
NOT_TEXT = (
    r"'*([=+\-@\t\r]|(?i:true|false)$|[\s$(.]*\d[\d\s.,:/%)eE+\-]*$"
    rf"|(?i:\d+[ /-]?({_MONTH})[\d ,/-]*|({_MONTH})[ /-]?\d[\d ,/-]*|\d[\d:]* ?[ap]m)$)"
)
_MOST_TITLE_LINES = 100
_BYTE_ORDER_MARK = "\xef\xbb\xbf"
_OPEN_QUOTE = re.compile(rf'(?:^|[{DELIMITERS}]) *"[^"]*+(?:""[^"]*+)*\Z')
_QUOTED_WORDS = re.compile(r'"[^"]*"( "[^"]*")+')


class Header(NamedTuple):
    """The names of the columns, where the rows start, and how they are written."""

    names: list[str]
    delimiter: str
    size: int  # This many bytes come before the first row.
    lines: int  # So do this many lines.
    is_padded: bool  # Spaces stand around the cells.
    quotes_text: bool  # The writer quotes all text, so a bare NA is a null.
    quotes_all: bool  # It quotes numbers and nulls too.


class _Line(NamedTuple):
    text: str
    size: int
    number: int

    def split(self, delimiter: str) -> list[str]:
        """Return the cells as they are typed, with their quotes."""
        cell = rf'[{delimiter}]((?: *"[^"]*+(?:""[^"]*+)*")?[^{delimiter}]*)'
        return re.findall(cell, delimiter + self.text)

    def list_names(self, delimiter: str) -> list[str]:
        names = list(map(_read_name, self.split(delimiter)))
        # NumPy and public edge lists write the header as a comment.
        return [names[0].removeprefix("# "), *names[1:]]

    def count_cells(self, delimiter: str) -> int:
        """Count the cells up to the last that is not blank."""
        return max((at for at, each in enumerate(self.list_names(delimiter), 1) if each), default=0)


def _is_quoted(cell: str) -> bool:
    return len(cell) > 1 and cell[0] == cell[-1] == '"'


def _read_name(cell: str) -> str:
    if not _is_quoted(cell := cell.strip()):
        return cell
    return re.sub(f"^'(?={NOT_TEXT})", "", cell[1:-1].replace('""', '"')).strip()


@contextmanager
def open_text(file: Location) -> Iterator[TextIO]:
    """Open a file with a character for each byte. It is decompressed if its name ends in .gz."""
    with file.open() as stream:
        try:
            raw = gzip.GzipFile(fileobj=stream) if file.name.lower().endswith(".gz") else stream
            yield io.TextIOWrapper(raw, "latin-1", newline="")
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise FormatError(f"{file} is not sound gzip ({error}); fetch it again") from None


def read_line(file: Location, stream: TextIO, most: int) -> str:
    """Read a line, which must be shorter than `most` bytes."""
    if len(line := stream.readline(most)) == most:
        raise FormatError(
            f"{file} has a line of over {most:,} bytes; check its line ends, or raise the memory "
            "budget"
        )
    return line


def _read_lines(file: Location, stream: TextIO, most: int) -> Iterator[_Line]:
    """Yield the lines that are not blank. A quoted cell may carry one over several."""
    size = number = 0
    while text := read_line(file, stream, most):
        number += 1
        for _ in range(_MOST_TITLE_LINES):
            is_open = text.count('"') % 2 and _OPEN_QUOTE.search(text.lstrip(_BYTE_ORDER_MARK))
            if not is_open or not (more := read_line(file, stream, most)):
                break
            text, number = text + more, number + 1
        size += len(text)
        decoded = text.encode("latin-1").decode("utf-8-sig", "replace").rstrip("\r\n")
        if decoded.strip(f'{DELIMITERS} "'):
            yield _Line(decoded, size, number)


def _check_is_text(file: Location, start: str) -> None:
    if start.startswith(("\xff\xfe", "\xfe\xff")) or start[1:4:2] == "\0\0":
        raise FormatError(f"{file} is UTF-16; save it as CSV in UTF-8")
    if "\0" in start and not file.name.lower().endswith(TEXT_SUFFIXES):
        raise explain_other_format(file)


def explain_other_format(place: Location) -> FormatError:
    """Return the error for something that was taken for a table."""
    return FormatError(
        f"{place} is not a Parquet or CSV table. For labels in an array, pass oc.open(path, key) "
        "to group_ids; for AnnData's, pass a column such as "
        "anndata.read_h5ad(path, backed='r').obs[name], or anndata.read_zarr(path).obs[name]"
    )


def find_header(file: Location, wanted: Sequence[str] | None, most: int) -> Header | None:
    """Return the first line that holds the wanted names, or None if the file is empty.

    The lines above it must be comments or narrower than it. Otherwise it could be a row of data.
    """
    given = set(map(fold_name, read_partition(file)))
    needed = [name for name in wanted or () if fold_name(name) not in given]
    with open_text(file) as stream:
        _check_is_text(file, stream.read(4096))
    with open_text(file) as stream:
        lines, above = _read_lines(file, stream, most), list[_Line]()
        for line in islice(lines, _MOST_TITLE_LINES + 1):
            if delimiter := _choose_delimiter(file, line, needed):
                break
            above.append(line)
        else:
            if not above:
                return None
            raise _explain_no_header(file, above, needed)
        following = next(lines, None)
        if following and needed and line.count_cells(delimiter) == 1:
            # A title may be a column's name too.
            for later in islice(chain([following], lines), _MOST_TITLE_LINES):
                other = _choose_delimiter(file, later, needed)
                if other and later.count_cells(other) > 1:
                    if later is not following:
                        raise _explain_two_headers(file, line, later)
                    line, delimiter, following = later, other, next(lines, None)
                    break
    for title in above:
        is_comment = title.text.startswith("#")
        if not is_comment and title.count_cells(delimiter) >= line.count_cells(delimiter):
            raise _explain_two_headers(file, title, line)
    return _describe(file, line, delimiter, following)


def _list_delimiters(file: Location, line: _Line) -> str:
    if _QUOTED_WORDS.fullmatch(line.text):  # R's write.table writes this by default.
        return " "
    usual = "\t" if ".tsv" in file.name.lower() else ","
    return usual + DELIMITERS.replace(usual, "")


def _choose_delimiter(file: Location, line: _Line, needed: Sequence[str]) -> str | None:
    """Return the delimiter that cuts the most cells from a line, with the needed names."""
    folded, widths = set(map(fold_name, needed)), {}
    for delimiter in _list_delimiters(file, line):
        names = line.list_names(delimiter)
        if folded.issubset(map(fold_name, names)):
            widths[delimiter] = len(names)
    return max(widths, key=widths.__getitem__, default=None)


def _explain_no_header(file: Location, lines: list[_Line], needed: Sequence[str]) -> Exception:
    folded = set(map(fold_name, needed))
    splits = [line.list_names(each) for line in lines for each in _list_delimiters(file, line)]
    names = max(splits, key=lambda each: (len(folded & set(map(fold_name, each))), len(each)))
    present = set(map(fold_name, names))
    return explain_absent(file, names, next(x for x in needed if fold_name(x) not in present))


def _explain_two_headers(file: Location, first: _Line, second: _Line) -> FormatError:
    return FormatError(
        f"{file}: the header could be line {first.number}, {first.text[:80]!r}, or line "
        f"{second.number}, {second.text[:80]!r}; use the names in the real header, and remove any "
        "lines above it"
    )


def _describe(file: Location, line: _Line, delimiter: str, row: _Line | None) -> Header:
    cells = line.split(delimiter)
    quotes_text = all(map(_is_quoted, cells))
    if row and quotes_text and len(cells) == 1 and re.match(r'"[^"]*" \S', row.text):
        delimiter = " "  # R has written one column, beside the names of its rows.
    names, first = line.list_names(delimiter), row.split(delimiter) if row else []
    # R's write.table gives the names of rows no heading. A decimal comma also adds a cell.
    has_extra = len(first) == len(cells) + 1 and quotes_text and _is_quoted(first[0])
    if has_extra and first[-1].strip() and (delimiter != "," or first[0] == '"1"'):
        names = ["", *names]
    is_padded = any(cell != cell.strip(" ") for cell in cells)
    quotes_all = quotes_text and all(map(_is_quoted, first))
    return Header(names, delimiter, line.size, line.number, is_padded, quotes_text, quotes_all)
