"""Choosing the type of a column of text cells: the first of a few that all its cells fit."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from outcore.base.errors import FormatError
from outcore.storage.formats.tables.arrays import make_texts, set_null, view_values
from outcore.storage.formats.tables.cells import trim
from outcore.storage.formats.tables.names import import_arrow

MISSING = "", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", r"\N"
AS_LABELS = "to use it as labels, give it to oc.group_ids or, in a shell, to --by"
# Labels such as 007, +1 and 12e3 are more likely codes than numbers.
# Stata writes .5, Fortran 2., R Inf and Java Infinity.
_WHOLE = r"(0|[1-9]\d*)"
_NUMBER = rf"^-?(inf|Inf(inity)?|({_WHOLE}\.\d*|\.\d+)([eE][-+]?\d+)?|{_WHOLE}([eE][-+]\d+)?)$"

# A conversion gives None if a cell does not fit.
Conversion = Callable[[Any], Any]
# This says where the cell in a given row is, for a message.
Place = Callable[[int], str]


def _try_cast(cells: Any, kind: str) -> Any:
    try:
        return cells.cast(kind)
    except import_arrow().ArrowInvalid:
        return None


def _drop_missing(cells: Any, marks: Sequence[str] = MISSING) -> Any:
    return set_null(cells, import_arrow(".compute").is_in(cells, make_texts(marks)))


def _convert_integers(cells: Any, kind: str) -> Any:
    compute = import_arrow(".compute")
    # Arrow refuses a plus sign, and takes hexadecimal, in which large numbers turn negative.
    if compute.starts_with(cells, "+").true_count:
        cells = compute.replace_substring_regex(cells, r"^\+(\d)", r"\1")
    if compute.ascii_is_decimal(compute.ascii_ltrim(cells, "-")).true_count < len(cells):
        return None
    return _try_cast(cells, kind)


def _convert_floats(cells: Any) -> Any:
    return _try_cast(_drop_missing(cells), "float64")


def _convert_flags(cells: Any) -> Any:
    return None if cells.null_count else _try_cast(cells, "bool")


def _convert_flags_with_gaps(cells: Any) -> Any:
    flags = _try_cast(_drop_missing(cells), "bool")
    return None if flags is None else flags.cast("float64")


def find_rounded_text(cells: Any, floats: Any) -> int | None:
    """Return the first row whose text is an integer, and whose float is another."""
    if not len(floats) or not (abs(view_values(floats, np.float64)) >= 2**53).any():
        return None
    compute = import_arrow(".compute")
    is_long = compute.match_substring_regex(cells, r"^[-+]?\d{16,1000}$")
    for row in compute.indices_nonzero(is_long).to_pylist():
        if int(cells[row].as_py()) != floats[row].as_py():
            return row
    return None


class NumberCells:
    """A column of numbers. Unless it is `exact`, float64 may round its integers."""

    step = 0  # This counts the types that have been ruled out.

    def __init__(self, exact: bool, dtype: str | None = None) -> None:
        integers = (partial(_convert_integers, kind=kind) for kind in ("int64", "uint64"))
        self.conversions: list[Conversion] = [*integers, _convert_floats]
        self.conversions += _convert_flags, _convert_flags_with_gaps
        if dtype:
            self.conversions = [partial(_try_cast, kind=dtype), *self.conversions]
        self.exact, self._misfit = exact and not dtype, ("", "")

    def convert(self, cells: Any, place: Place) -> Any:
        """Return the cells in the first type that no cell has ruled out."""
        cells = trim(cells)
        while (array := (conversion := self.conversions[self.step])(cells)) is None:
            if conversion in (_convert_floats, _convert_flags_with_gaps):
                row = bisect_left(
                    range(len(cells)), True, key=lambda at: conversion(cells[: at + 1]) is None
                )
                if conversion is _convert_flags_with_gaps:
                    raise _explain_misfit(*self._misfit, cells[row].as_py())
                self._misfit = place(row), cells[row].as_py()
            self.step += 1
        is_judged = self.exact and conversion is _convert_floats
        if is_judged and (rounded := find_rounded_text(cells, array)) is not None:
            raise explain_rounding(place(rounded), cells[rounded].as_py())
        return array


def explain_rounding(place: str, value: object) -> FormatError:
    """Return the error for an integer that has to be read as a float, which cannot hold it."""
    return FormatError(
        f"{place} is {value}, which float64 would round, and no integer dtype holds all that is "
        "read with it; allow that with oc.open(..., exact=False) or --dtype float64, or, "
        + AS_LABELS
    )


def _explain_misfit(place: str, cell: str, other: str) -> FormatError:
    remedy = f"repair the cell or, {AS_LABELS}"
    if cell.lower() in ("true", "false"):
        remedy = f"its column also has {other[:80]!r}, so {remedy}"
    elif re.fullmatch(r"[-+]?[\d.' \xa0]*,[\d,.]+([eE][-+]?\d+)?", cell):
        remedy = (
            "its comma may be a decimal comma or may separate thousands, so write numbers with a "
            "decimal point and no other separator"
        )
    return FormatError(f"{place} is {cell[:80]!r}, which is not a number; {remedy}")


def _convert_integer_labels(cells: Any, kind: str) -> Any:
    array = _try_cast(cells, kind)
    return array if array is not None and array.cast("string").equals(cells) else None


def _convert_float_labels(cells: Any) -> Any:
    compute = import_arrow(".compute")
    if compute.match_substring_regex(cells, _NUMBER).false_count:
        return None
    # Two labels with more digits than a float has could become one.
    if compute.match_substring_regex(cells, r"^-?[0.]*[1-9](\.?\d){18,}$").true_count:
        return None
    array = cells.cast("float64")
    return array if find_rounded_text(cells, array) is None else None


class LabelCells:
    """A column of labels, which are numbers if that loses nothing, and otherwise text."""

    def __init__(self, is_text: bool = False) -> None:
        integers = (partial(_convert_integer_labels, kind=kind) for kind in ("int64", "uint64"))
        self.conversions: list[Conversion] = [*integers, _convert_float_labels]
        self.step = len(self.conversions) * is_text
        self._has_number, self._has_mark = False, False
        self._places: set[int] = set()
        self._zero_ended: str | None = None

    def convert(self, cells: Any, place: Place) -> Any:
        """Return the cells in the first type that no cell has ruled out."""
        if self.step < len(self.conversions):
            numbers = _drop_missing(trim(cells), (*MISSING, "nan", "NaN"))
            self._has_number |= numbers.null_count < len(numbers)
            marks = cells.filter(numbers.is_null()).drop_null()
            self._has_mark |= _drop_missing(trim(marks), [""]).null_count < len(marks)
        for conversion in self.conversions[self.step :]:
            if (array := conversion(numbers)) is not None:
                if conversion is _convert_float_labels:
                    self._note_decimals(numbers, place)
                return array
            self.step += 1
        return cells

    def settle(self) -> None:
        """Call this after the last cell. With no number beside it, `NA` is a label."""
        if self._has_mark and not self._has_number:
            self.step = len(self.conversions)

    def _note_decimals(self, cells: Any, place: Place) -> None:
        compute = import_arrow(".compute")
        fractions = compute.extract_regex(cells, r"\.(?P<digits>\d*[1-9]\d*)$").flatten()[0]
        self._places.update(
            compute.unique(compute.binary_length(fractions)).drop_null().to_pylist()
        )
        ends_in_zero = compute.ends_with(fractions, "0")
        if self._zero_ended is None and ends_in_zero.true_count:
            row = compute.indices_nonzero(ends_in_zero)[0].as_py()
            self._zero_ended = f"{place(row)} is {cells[row].as_py()}"

    @property
    def ambiguity(self) -> str | None:
        """Name a cell such as 1.10, whose last zero matters if the column is not of numbers."""
        is_float = self.step == len(self.conversions) - 1
        return self._zero_ended if is_float and len(self._places) > 1 else None


def infer_labels(texts: Sequence[str | None]) -> Any:
    """Return a few labels as an Arrow array, in the type that they would have in a text file."""
    cells, column = make_texts(texts), LabelCells()
    column.convert(cells, str)
    column.settle()
    return cells if column.ambiguity else column.convert(cells, str)
