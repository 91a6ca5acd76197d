"""Matrix Market files, plain or gzipped, read as a stream of checked entries."""

from __future__ import annotations

import gzip
import io
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, TextIO

import numpy as np

from outcore.base.errors import FormatError
from outcore.base.units import KiB
from outcore.storage.files.location import Location
from outcore.storage.files.ranged_file import open_ranged, read_ahead
from outcore.storage.files.unchanged import OpenedFile
from outcore.storage.formats.matrix_market.header import (
    LONGEST_LINE,
    MatrixHeader,
    make_line_error,
    read_header,
)
from outcore.storage.formats.matrix_market.lines import BodyLines
from outcore.storage.source import DEFLATE_RATIO, Entries, Triplets
from outcore.storage.triplets.sort import joined, taken

# At worst a line of two characters becomes two triplets, with their temporaries.
_BYTES_PER_CHARACTER = 80
_SAMPLED_BYTES = 4 * KiB


class MatrixMarket(Entries):
    """A Matrix Market file. Opening it reads only the header."""

    location: Location

    def __init__(self, location: Location) -> None:
        self.location, self.label, self.file = location, str(location), OpenedFile.record(location)
        self.untracked = self.file.untracked
        self.overhead = 2 * read_ahead(location)
        self._gzipped = location.name.lower().endswith(".gz")
        self._most_characters = self.file.stat.size * (DEFLATE_RATIO if self._gzipped else 1)
        with self._open_text(range(self.file.stat.size)) as file:
            self.header = header = read_header(file, self.label, self._most_characters)
        self.shape, self.dtype, self.sparse = header.shape, header.dtype, header.coordinate
        self.listed = header.listed
        self.count = header.listed * (1 if header.symmetry == "general" else 2)

    def fingerprint(self) -> str:
        return repr((self.file.fingerprint(), self.header))

    def split(self, most: int) -> Sequence[tuple[range, int]]:
        """A part is the bytes of some whole lines, and the triangle that the file lists."""
        if self._gzipped or not self.sparse or not self.count:
            return ()
        size, body, edges = self.file.stat.size, _LineConverter(self.header), [0]
        if self.header.symmetry != "general":
            any(body.side for _ in self._read(body, range(size), 0))
        with open_ranged(self.location, size, _SAMPLED_BYTES) as file:
            lines = [file.readline(LONGEST_LINE)[-1:] for _ in range(self.header.size_line)]
            while (start := file.tell()) < size:
                # Lines are taken to be a little shorter than those here, or than the average.
                length = _SAMPLED_BYTES / max(1, file.read(_SAMPLED_BYTES).count(b"\n"))
                step = 0.85 * min(length, size / self.listed) * most * self.listed / self.count
                file.seek(min(start + int(step), size))
                lines.append(file.readline(LONGEST_LINE)[-1:])
                edges.append(file.tell())
        # Lines that are too long, or that end in a carriage return alone, are read in order.
        is_cut = set(lines[:-1]) == {b"\n"}
        return [(range(*pair), body.side) for pair in pairwise(edges)] if is_cut else ()

    def count_listed(self, batch: Triplets) -> int:
        is_general = self.header.symmetry == "general"
        return len(batch.rows) if is_general else int(np.sum(batch.rows >= batch.columns))

    def batches(self, memory: int, part: tuple[range, int] | None = None) -> Iterator[Triplets]:
        span, side = part or (range(self.file.stat.size), 0)
        body = _LineConverter(self.header, side)
        try:
            yield from self._read(body, span, memory)
        except FormatError:
            if span.start:  # Only a reader that starts at the top knows the line's number.
                for _ in self.batches(memory):
                    pass
            raise
        if not part and body.seen < self.header.listed:
            raise make_line_error(
                self.label,
                self.header.size_line,
                f"the size line calls for {self.header.listed} entries, and the file ends after "
                f"{body.seen}; correct the size line, or fetch the whole file",
            )

    def _read(self, body: _LineConverter, span: range, memory: int) -> Iterator[Triplets]:
        self.file.check()
        size = min(max(memory // _BYTES_PER_CHARACTER, 4 * KiB), 512 * KiB)
        number = self.header.size_line + 1
        with self.file.watch(), self._open_text(span) as file:
            if not span.start:
                read_header(file, self.label, self._most_characters)
            while text := file.read(size):
                rest = file.readline(LONGEST_LINE)
                if len(rest) == LONGEST_LINE:
                    problem = f"the line has over {LONGEST_LINE} characters; put one entry on each"
                    raise make_line_error(self.label, number + text.count("\n"), problem)
                text += rest
                yield body.convert(BodyLines(text, number, self.header, self.label))
                number += text.count("\n")

    @contextmanager
    def _open_text(self, span: range) -> Iterator[TextIO]:
        with open_ranged(self.location, span.stop) as raw:
            raw.seek(span.start)
            binary: Any = gzip.GzipFile(fileobj=raw, mode="rb") if self._gzipped else raw
            try:
                # Comments come in any encoding; a replaced byte in a number is refused later.
                with io.TextIOWrapper(binary, "utf-8-sig", errors="replace") as text:
                    yield text
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise FormatError(
                    f"{self.label} is not a whole gzip file ({error}); fetch it again, or drop "
                    "'.gz' from its name if it is plain text"
                ) from None


class _LineConverter:
    """Turns lines into triplets, keeping what the checks need to know of earlier lines."""

    def __init__(self, header: MatrixHeader, side: int = 0) -> None:
        self.header, self.seen = header, 0
        self.side = side  # It becomes 1 if the lower triangle is listed, and -1 if the upper is.

    def convert(self, lines: BodyLines) -> Triplets:
        header, records = self.header, lines.parse()
        if self.seen + len(records) > header.listed:
            raise lines.refuse(
                header.listed - self.seen,
                f"is one more than the {header.listed} entries that line {header.size_line} "
                "calls for; correct the size line",
            )
        if header.coordinate:
            rows, columns = (self._read_indices(records, axis, lines) for axis in (0, 1))
        else:
            rows, columns = self._locate_in_array(len(records))
        self.seen += len(records)
        listed = Triplets(rows, columns, self._read_values(records))
        if header.symmetry == "general":
            return listed
        self._check_triangle(listed, lines)
        return joined([listed, self._mirror(listed)])

    def _read_indices(self, records: np.ndarray, axis: int, lines: BodyLines) -> np.ndarray:
        name, size = self.header.names[axis], self.header.shape[axis]
        indices = records[name]
        _refuse_any(
            (indices < 1) | (indices > size),
            lines,
            f"has a {name} outside 1 to {size}; indices count from 1, up to the size on line "
            f"{self.header.size_line}",
        )
        return indices - 1

    def _locate_in_array(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The array format lists column after column, from the diagonal down if symmetric."""
        positions, height = np.arange(self.seen, self.seen + count), self.header.shape[0]
        if self.header.symmetry == "general":
            return np.divmod(positions, max(1, height))[::-1]
        # Counted from the end, the columns have 1, 2, 3, ... entries.
        back = self.header.listed - 1 - positions
        column = ((np.sqrt(8.0 * back + 1) - 1) / 2).astype(np.int64)
        column -= column * (column + 1) // 2 > back
        column += (column + 1) * (column + 2) // 2 <= back
        last_column = height - (2 if self.header.symmetry == "skew-symmetric" else 1)
        return height - 1 - (back - column * (column + 1) // 2), last_column - column

    def _read_values(self, records: np.ndarray) -> np.ndarray:
        if self.header.field == "pattern":
            return np.ones(len(records))
        if self.header.field != "complex":
            return records["value"].copy()
        values = np.empty(len(records), self.header.dtype)
        values.real, values.imag = records["real part"], records["imaginary part"]
        return values

    def _check_triangle(self, listed: Triplets, lines: BodyLines) -> None:
        symmetry, sides = self.header.symmetry, np.sign(listed.rows - listed.columns)
        remedy = "or write 'general' in the banner and list every entry"
        if not self.side and sides.any():
            self.side = int(sides[np.flatnonzero(sides)[0]])
        here, earlier = ("above", "below") if self.side > 0 else ("below", "above")
        _refuse_any(
            sides * self.side < 0,
            lines,
            f"is {here} the diagonal and earlier entries are {earlier} it, but a {symmetry} file "
            f"lists one triangle; remove the other, {remedy}",
        )
        if symmetry == "hermitian":
            problem = f"is on a Hermitian matrix's diagonal and is not real; correct it, {remedy}"
            _refuse_any((sides == 0) & (np.abs(listed.values.imag) > 0), lines, problem)
        if symmetry == "skew-symmetric":
            problem = f"is on a skew-symmetric matrix's diagonal and is not 0; remove it, {remedy}"
            _refuse_any((sides == 0) & (listed.values != 0), lines, problem)
            if self.header.field == "integer":
                problem = "has no negative in int64; write 'real' in the banner"
                _refuse_any(listed.values == np.iinfo(np.int64).min, lines, problem)

    def _mirror(self, listed: Triplets) -> Triplets:
        rows, columns, values = taken(listed, listed.rows != listed.columns)
        if self.header.symmetry == "skew-symmetric":
            values = -values
        elif self.header.symmetry == "hermitian":
            values = values.conj()
        return Triplets(columns, rows, values)


def _refuse_any(wrong: np.ndarray, lines: BodyLines, problem: str) -> None:
    if wrong.any():
        raise lines.refuse(int(wrong.argmax()), problem)
