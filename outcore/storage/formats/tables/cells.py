"""Reading some columns of delimited text as cells of text, a block of rows at a time."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

from outcore.base.errors import FormatError
from outcore.storage.files.location import Location
from outcore.storage.formats.tables.arrays import make_texts, set_null
from outcore.storage.formats.tables.header import DELIMITERS, NOT_TEXT, Header
from outcore.storage.formats.tables.names import import_arrow
from outcore.storage.formats.tables.quoting import QUOTED, TextRows, quote


class ParsedRows(NamedTuple):
    """The rows of a block, with an Arrow array for each chosen column."""

    columns: list[Any]
    rows: int
    skipped: int  # This many rows were blank, and are left out.


class CellReader:
    """`blank_rows` is "skip", "keep" or None, which refuses a row that has only blank cells."""

    def __init__(
        self, file: Location, header: Header, positions: Sequence[int], blank_rows: str | None
    ) -> None:
        self.file, self.header, self.positions = file, header, positions
        self.blank_rows, self.width = blank_rows, len(header.names)
        self._names = list(map(str, range(self.width)))
        blank = '[ \t]*+(?:"[ \t]*+")?[ \t]*+'.replace(header.delimiter, "")
        row = f"(?:{blank}[{header.delimiter}]){{{self.width - 1}}}{blank}"
        if self.width == 1:  # Alone in a line, "" is how pandas writes NaN, and is no spacer.
            row = "[ \t]*+"
        self._blank_line = re.compile(rf"(?:\A|\n|\r(?!\n))(?!\Z)({row})(?![^\r\n])")

    def read(self, block: TextRows) -> ParsedRows:
        """Parse a block. A bare cell that is empty, or that marks a null, is null."""
        header, last = self.header, self.width - 1
        nulls = ["", r"\N", *["NA"] * header.quotes_text]
        arrays = self._parse(block, sorted({0, last, *self.positions}), nulls)
        # A header that ends in a delimiter has room for the cell that a decimal comma splits off.
        if not header.names[last] and _find_blanks(arrays[last]).false_count:
            raise FormatError(
                f"{self.file}: a row has more cells than the header has names; name the last "
                "column, or write numbers with a decimal point, not a decimal comma"
            )
        columns, rows = [self._decode(arrays[at], at) for at in self.positions], len(arrays[0])
        may_be_blank = all(_find_blanks(arrays[at]).true_count for at in (0, last))
        if self.blank_rows == "keep" or not may_be_blank:
            return ParsedRows(columns, rows, 0)
        if not (found := self._blank_line.search(block.text)):
            return ParsedRows(columns, rows, 0)
        compute, every = import_arrow(".compute"), self._parse(block, range(self.width), [""])
        is_blank = reduce(compute.and_, map(_find_blanks, every.values()))
        if self.width == 1:
            is_blank = compute.and_kleene(is_blank, _is_not_empty_text(every[0]))
        if is_blank.true_count and self.blank_rows is None:
            raise FormatError(
                f"{self.file}: line {block.find_line(found.start(1))} is blank, and may be a "
                "spacer or a row of missing values; remove it or write NA in it, or pass "
                "blank_rows='skip' or blank_rows='keep' to both oc.open and oc.group_ids"
            )
        is_kept = compute.invert(is_blank)
        return ParsedRows(
            [x.filter(is_kept) for x in columns], is_kept.true_count, is_blank.true_count
        )

    def _parse(self, block: TextRows, positions: Sequence[int], nulls: list[str]) -> dict[int, Any]:
        arrow, csv, ragged = import_arrow(), import_arrow(".csv"), list[Any]()
        names, data = [self._names[at] for at in positions], block.text.encode("latin-1")

        def judge(row: Any) -> str:
            if not row.text.strip(f'{DELIMITERS} "\r'):
                return "skip"
            ragged.append(row)
            return "error"

        reading = csv.ReadOptions(
            use_threads=False, block_size=len(data) + 1, column_names=self._names
        )
        parsing = csv.ParseOptions(
            delimiter=self.header.delimiter,
            newlines_in_values=True,
            ignore_empty_lines=self.width > 1,
            invalid_row_handler=judge,
        )
        converting = csv.ConvertOptions(
            column_types=dict.fromkeys(names, arrow.binary()),
            include_columns=names,
            null_values=nulls,
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        )
        try:
            table = csv.read_csv(arrow.BufferReader(data), reading, parsing, converting)
        except arrow.ArrowInvalid as error:
            if ragged:
                raise self._explain_ragged(ragged[0]) from None
            raise FormatError(f"{self.file}: {error}; check its quotes and line ends") from None
        return dict(zip(positions, map(_join_chunks, table.columns), strict=True))

    def _decode(self, cells: Any, position: int) -> Any:
        arrow = import_arrow()
        try:
            return cells.cast("string")
        except arrow.ArrowInvalid:
            raise FormatError(
                f"{self.file}: column {self.header.names[position]!r} is not UTF-8; save it as "
                "CSV in UTF-8"
            ) from None

    def _explain_ragged(self, row: Any) -> FormatError:
        remedy = "give every row a cell for each column"
        if row.actual_columns > row.expected_columns:
            remedy = (
                "name every column, also one of row names, write numbers with a decimal point, "
                "not a decimal comma, and quote the cells that hold a delimiter"
            )
        return FormatError(
            f"{self.file}: the row {row.text[:80]!r} has {row.actual_columns} cells, and the "
            f"header has {row.expected_columns}; {remedy}"
        )


def _join_chunks(column: Any) -> Any:
    if column.num_chunks == 1:
        return column.chunk(0)
    return import_arrow().concat_arrays([import_arrow().nulls(0, column.type), *column.chunks])


def _find_blanks(cells: Any) -> Any:
    compute = import_arrow(".compute")
    return compute.is_in(
        compute.ascii_trim_whitespace(cells.view("string")), make_texts(["", None])
    )


def _is_not_empty_text(cells: Any) -> Any:
    compute = import_arrow(".compute")
    return compute.invert(compute.is_in(cells.view("string"), make_texts([""])))


def tidy_labels(cells: Any, header: Header, block: TextRows, trims: bool) -> tuple[Any, bool]:
    """Return labels as their writer meant them, and whether spaces stand around a bare one."""
    compute, trimmed = import_arrow(".compute"), trim(cells)
    is_padded = False
    if not trimmed.equals(cells):
        padded = compute.unique(cells.filter(compute.not_equal(cells, trimmed))).to_pylist()
        quoted = set(QUOTED.findall(block.text))
        bare = [x for x in padded if quote(x.encode().decode("latin-1")) not in quoted]
        if trims or header.is_padded:
            cells = compute.if_else(compute.is_in(cells, make_texts(bare)), trimmed, cells)
        else:
            is_padded = bool(bare)
    if trims or header.is_padded or header.quotes_all or len(header.names) == 1:
        cells = set_null(cells, compute.equal(cells, make_texts([""])[0]))
    if header.quotes_text and compute.starts_with(cells, "'").true_count:
        cells = compute.replace_substring_regex(cells, f"^'({NOT_TEXT})", r"\1")
    return cells, is_padded


def trim(cells: Any) -> Any:
    """Return cells without the spaces around them."""
    return import_arrow(".compute").utf8_trim_whitespace(cells)
