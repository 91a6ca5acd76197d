"""The banner and the size line of a Matrix Market file."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TextIO

import numpy as np

from outcore.base.errors import FormatError
from outcore.storage.source import check_matrix_shape

LONGEST_LINE = 2**20

_EXAMPLE = "%%MatrixMarket matrix coordinate real general"
_DTYPES = {
    "real": "float64",
    "double": "float64",
    "integer": "int64",
    "unsigned-integer": "uint64",
    "complex": "complex128",
    "pattern": "float64",
}
_WORDS = {
    "object": ("matrix",),
    "format": ("coordinate", "array"),
    "field": tuple(_DTYPES),
    "symmetry": ("general", "symmetric", "skew-symmetric", "hermitian"),
}


@dataclass(frozen=True)
class MatrixHeader:
    """What a file declares."""

    coordinate: bool
    field: str
    symmetry: str
    shape: tuple[int, int]
    listed: int  # The file lists this many entries, before any are mirrored.
    size_line: int

    @property
    def dtype(self) -> np.dtype:
        """The type of the matrix's elements."""
        return np.dtype(_DTYPES[self.field])

    @property
    def record(self) -> np.dtype:
        """The numbers on an entry's line."""
        indices = [("row", "int64"), ("column", "int64")] if self.coordinate else []
        values = {
            "pattern": [],
            "complex": [("real part", "float64"), ("imaginary part", "float64")],
        }.get(self.field, [("value", _DTYPES[self.field])])
        return np.dtype(indices + values)

    @property
    def names(self) -> tuple[str, ...]:
        """What the numbers on an entry's line are called."""
        return self.record.names or ()


def make_line_error(label: str, line: int, problem: str) -> FormatError:
    """The error for a problem on one line of a file."""
    return FormatError(f"{label}, line {line}: {problem}")


def quote(text: str) -> str:
    """Quote text for a message, shortened if it is long."""
    text = text.strip()
    return repr(text if len(text) <= 60 else text[:57] + "...")


def read_header(file: TextIO, label: str, most_characters: int) -> MatrixHeader:
    """Read through the size line. `most_characters` bounds the length of the whole text."""
    number, line = _read_line(file, label, 0, comments=False)
    layout, field, symmetry = _parse_banner(line, label, number)
    number, line = _read_line(file, label, number, comments=True)
    wanted = ["rows", "columns", "entries"][: 3 if layout == "coordinate" else 2]
    words = line.split()
    if len(words) != len(wanted) or not all(re.fullmatch(r"\+?[0-9]{1,40}", w) for w in words):
        found = quote(line) if line else "the end of the file"
        raise make_line_error(
            label,
            number,
            f"expected the size line '{' '.join(wanted)}' in whole numbers, found {found}",
        )
    rows, columns, *listed = map(int, words)
    check_matrix_shape((rows, columns), f"{label}, line {number}")
    if symmetry != "general" and rows != columns:
        raise make_line_error(
            label,
            number,
            f"a {symmetry} matrix is square, and this one is {rows} x {columns}; correct the "
            "size, or write 'general' in the banner",
        )
    triangle = rows * (rows - 1 if symmetry == "skew-symmetric" else rows + 1) // 2
    count = listed[0] if listed else rows * columns if symmetry == "general" else triangle
    header = MatrixHeader(layout == "coordinate", field, symmetry, (rows, columns), count, number)
    if 2 * len(header.names) * count > most_characters:
        raise make_line_error(
            label,
            number,
            f"the size line {quote(line)} calls for {count} entries, more than a file of this "
            "size can hold; correct it, or fetch the whole file",
        )
    return header


def _read_line(file: TextIO, label: str, number: int, comments: bool) -> tuple[int, str]:
    """Skip blank lines, and comments if asked to. At the end of the file, the line is empty."""
    while True:
        number, line = number + 1, file.readline(LONGEST_LINE)
        if comments and len(line) == LONGEST_LINE:
            raise make_line_error(
                label, number, f"the line has over {LONGEST_LINE} characters; split it"
            )
        if not line.isspace() and not (comments and line.lstrip().startswith("%")):
            return number, line


def _parse_banner(line: str, label: str, number: int) -> tuple[str, str, str]:
    words = line.lower().lstrip().lstrip("%").split()
    if not line.lstrip().startswith("%") or words[:1] != ["matrixmarket"] or len(words) != 5:
        found = quote(line) if line else "an empty file"
        raise make_line_error(
            label,
            number,
            f"expected a banner such as '{_EXAMPLE}', found {found}; a Matrix Market file is "
            "ASCII or UTF-8 text that starts with one",
        )
    for word, (what, allowed) in zip(words[1:], _WORDS.items(), strict=True):
        if word not in allowed:
            raise make_line_error(
                label,
                number,
                f"the banner's {what} is {quote(word)}; use one of {', '.join(allowed)}",
            )
    layout, field, symmetry = words[2:]
    if (layout, field) == ("array", "pattern"):
        raise make_line_error(label, number, "an array has no 'pattern' form; write 'coordinate'")
    if symmetry == "skew-symmetric" and field in ("pattern", "unsigned-integer"):
        raise make_line_error(
            label, number, f"'{field}' values have no sign to be skew-symmetric; write 'integer'"
        )
    return layout, field, symmetry
