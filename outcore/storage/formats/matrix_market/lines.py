"""A run of lines from the body of a Matrix Market file, and the numbers on them.

`np.loadtxt` parses them: it is strict, exact for 64-bit integers, and costs no import.
"""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from typing import Any

import numpy as np

from outcore.base.errors import FormatError
from outcore.storage.formats.matrix_market.header import MatrixHeader, make_line_error, quote

_COMMENT = re.compile(r"^[ \t]*%.*", re.MULTILINE)
_DECIMAL = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,3})?")
# Older versions of NumPy read an integer such as 1.5 or 2**63 through a float.
_TRUNCATES_INTEGERS = np.lib.NumpyVersion(np.__version__) < "2.4.0"


@dataclass
class BodyLines:
    """Whole lines of a file's body. Comments are blanked, so that the lines keep their numbers."""

    text: str
    first: int  # This is the number of the first line in the file.
    header: MatrixHeader
    label: str

    def __post_init__(self) -> None:
        if "%" in self.text:
            self.text = _COMMENT.sub("", self.text)

    def parse(self) -> np.ndarray:
        """Return one record for each line that is not blank."""
        record = self.header.record
        if not self.text or self.text.isspace():
            return np.empty(0, record)
        try:
            records = _parse(self.text, record)
        except ValueError:
            records = self._parse_slowly()
        self._check_overflow(records)
        return records

    def refuse(self, entry: int, problem: str) -> FormatError:
        """The error for the line of the `entry`-th record."""
        number, line = next(islice(self._number_lines(), entry, None))
        return make_line_error(self.label, number, f"{quote(line)} {problem}")

    def _number_lines(self) -> Iterator[tuple[int, str]]:
        lines = enumerate(io.StringIO(self.text), self.first)
        return ((number, line) for number, line in lines if not line.isspace())

    def _parse_slowly(self) -> np.ndarray:
        """Accept whole numbers such as R's `1e+05`, or else name the first bad line."""
        try:
            return _parse(self.text, self.header.record, exponents_in_integers=True)
        except ValueError:
            pass
        for entry, (_, line) in enumerate(self._number_lines()):
            try:
                _parse(line, self.header.record, exponents_in_integers=True)
            except ValueError:
                raise self.refuse(entry, self._diagnose(line)) from None
        raise AssertionError("every line parses alone")

    def _diagnose(self, line: str) -> str:
        words, names = line.split(), self.header.names
        if "," in line:
            return "has a comma; write decimals with a point, and put spaces between numbers"
        if len(words) != len(names):
            return (
                f"has {len(words)} fields, and the banner calls for {len(names)} "
                f"({', '.join(names)}); correct the line or the banner"
            )
        for word, name in zip(words, names, strict=True):
            dtype = self.header.record[name]
            try:
                _parse(word, np.dtype([(name, dtype)]), exponents_in_integers=True)
            except ValueError:
                kind = "a number" if dtype.kind == "f" else f"a whole number that fits {dtype}"
                other = name == "value" and dtype.kind != "f"
                remedy = "correct it, or write 'real' in the banner" if other else "correct it"
                return f"has the {name} {quote(word)}, which is not {kind}; {remedy}"
        return "is not an entry; correct it"

    def _check_overflow(self, records: np.ndarray) -> None:
        infinities = sum(np.isinf(records[name]) for name in self.header.names)
        if np.any(infinities) and np.sum(infinities) != self.text.lower().count("inf"):
            for entry, (_, line) in enumerate(self._number_lines()):
                if np.asarray(infinities)[entry] != line.lower().count("inf"):
                    raise self.refuse(entry, "is too large for float64; correct it or write 'inf'")


def _parse(text: str, record: np.dtype, exponents_in_integers: bool = False) -> np.ndarray:
    converters: Any = None
    if exponents_in_integers:
        converters = {i: _parse_whole for i in range(len(record.descr)) if record[i].kind != "f"}
    elif _TRUNCATES_INTEGERS and (count := sum(record[n].kind != "f" for n in record.names or ())):
        plain = rf"[ \t]*$|(?:[ \t]*[+-]?[0-9]{{1,18}}(?!\S)){{{count}}}"  # Integers come first.
        if re.search(rf"^(?!{plain})", text, re.MULTILINE):
            raise ValueError("an integer needs the strict parser")
    # Fortran writes 1.5D+02. No other number has a D, so nothing wrong becomes readable.
    file = io.StringIO(text.replace("D", "e").replace("d", "e"))
    return np.loadtxt(file, record, comments=None, converters=converters, ndmin=1)


def _parse_whole(word: str) -> int:
    if not _DECIMAL.fullmatch(word) or (number := Decimal(word)) != int(number):
        raise ValueError(word)
    return int(number)
