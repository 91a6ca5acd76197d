"""Importing columns of CSV or TSV files into Parquet, a block at a time.

Every cell is first read as text. Each column then takes the first of a few types that all its
cells fit, and the import starts again if a late cell rules out the type that it began with.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

from outcore.base.errors import FormatError
from outcore.base.units import MiB
from outcore.storage.files.location import Location
from outcore.storage.files.unchanged import OpenedFile
from outcore.storage.formats.tables.header import DELIMITERS, Header, find_header, open_text
from outcore.storage.formats.tables.names import find_columns, import_arrow
from outcore.storage.formats.tables.parquet import Table

NUMBER_TYPES = "int64", "uint64", "float64", "bool"
LABEL_TYPES = "int64", "string"
_MISSING_NUMBERS = "", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None"
_BLOCK_BYTES = MiB // 2
_PART_BYTES = 4 * MiB


class _MisfitError(Exception):
    """The first cell that does not fit the type which was tried for its column."""

    def __init__(self, column: int, place: str, cell: str) -> None:
        self.column, self.place, self.cell = column, place, cell


def import_text(
    files: Sequence[OpenedFile], wanted: Sequence[str] | None, types: Sequence[str], to: Location
) -> Table:
    """Copy columns into the folder `to`. `types` are those to try for each column, in order."""
    headers = [find_header(file.location, wanted) for file in files]
    first = headers[0].names
    names = [first[at] for at in find_columns(files[0].location, first, wanted)]
    distinct = list(dict.fromkeys(names))
    tried, misfits = [0] * len(distinct), dict[tuple[int, str], _MisfitError]()
    while True:
        to.remove()
        to.make_folder()
        schema = import_arrow().schema(
            list(zip(distinct, (types[at] for at in tried), strict=True))
        )
        batches = (
            batch
            for file, header in zip(files, headers, strict=True)
            for batch in _convert_file(file, header, schema, "string" in types)
        )
        try:
            parts = _write_parts(batches, schema, to)
        except _MisfitError as misfit:
            column = misfit.column
            misfits[column, types[tried[column]]] = misfit
            tried[column] += 1
            # Only a large integer is worth a pass over the file as uint64.
            if "uint64" in types[tried[column] :][:1] and not misfit.cell.lstrip("+").isdigit():
                tried[column] += 1
            if tried[column] == len(types):
                raise _explain(misfits.get((column, "float64"), misfit), misfit) from None
        else:
            import_arrow().default_memory_pool().release_unused()
            return Table(to, parts, names, files)


def _explain(misfit: _MisfitError, last: _MisfitError) -> FormatError:
    if misfit.cell.lower() in ("true", "false") and last.cell in _MISSING_NUMBERS:
        return FormatError(
            f"{last.place} is missing, and a column of true and false has no NaN; fill the cell, "
            "or write the column as 1 and 0"
        )
    remedy = "mend the cell or, to use the column as labels, call oc.group_ids"
    if re.fullmatch(r"[-+]?[\d.' \xa0]*,[\d,.]+([eE][-+]?\d+)?", misfit.cell):
        remedy = (
            "its comma may be a decimal comma or may separate thousands, so write numbers with a "
            "decimal point and no other separator"
        )
    return FormatError(f"{misfit.place} is {misfit.cell[:80]!r}, which is not a number; {remedy}")


def _write_parts(batches: Iterator[Any], schema: Any, folder: Location) -> list[Location]:
    arrow, parts, held = import_arrow(), list[Location](), list[Any]()

    def flush() -> None:
        stream = arrow.BufferOutputStream()
        texts = [field.name for field in schema if field.type == "string"]
        table = arrow.Table.from_batches(held, schema)
        options = {"use_dictionary": texts, "compression": None, "write_page_checksum": True}
        import_arrow(".parquet").write_table(table, stream, **options)
        parts.append(folder / f"{len(parts)}.parquet")
        folder.put(parts[-1].name, [memoryview(stream.getvalue())])
        held.clear()

    for batch in batches:
        held.append(batch)
        if sum(each.nbytes for each in held) >= _PART_BYTES:
            flush()
    flush()
    return parts


def _convert_file(file: OpenedFile, header: Header, schema: Any, are_labels: bool) -> Iterator[Any]:
    arrow, compute, done = import_arrow(), import_arrow(".compute"), 0
    positions = find_columns(file.location, header.names, schema.names)
    convert = _convert_labels if are_labels else _convert_numbers
    with file.watch():
        for batch in _read_cells(file.location, header):
            arrays = []
            for column, (at, field) in enumerate(zip(positions, schema, strict=True)):
                try:
                    cells = compute.utf8_trim_whitespace(batch.column(at).cast("string"))
                except arrow.ArrowInvalid:
                    raise FormatError(
                        f"{file.location}: column {field.name!r} is not UTF-8; save it as CSV in "
                        "UTF-8"
                    ) from None
                if (array := convert(cells, field.type)) is None:
                    row = _find_misfit(cells, partial(convert, kind=field.type))
                    place = f"{file.location}: {field.name!r} in data row {done + row + 1}"
                    raise _MisfitError(column, place, cells[row].as_py())
                arrays.append(array)
            done += batch.num_rows
            yield arrow.record_batch(arrays, schema=schema)


def _find_misfit(cells: Any, convert: Callable[[Any], Any]) -> int:
    return bisect_left(range(len(cells)), True, key=lambda at: convert(cells[: at + 1]) is None)


def _try_cast(cells: Any, kind: Any) -> Any:
    try:
        return cells.cast(kind)
    except import_arrow().ArrowInvalid:
        return None


def _convert_numbers(cells: Any, kind: Any) -> Any:
    arrow, compute = import_arrow(), import_arrow(".compute")
    if arrow.types.is_floating(kind):
        cells = compute.if_else(compute.is_in(cells, arrow.array(_MISSING_NUMBERS)), None, cells)
    elif arrow.types.is_integer(kind):
        # Arrow refuses a plus sign, and takes hexadecimal, in which large numbers turn negative.
        if compute.starts_with(cells, "+").true_count:
            cells = compute.replace_substring_regex(cells, r"^\+(\d)", r"\1")
        if compute.ascii_is_decimal(compute.ascii_ltrim(cells, "-")).false_count:
            return None
    return _try_cast(cells, kind)


def _convert_labels(cells: Any, kind: Any) -> Any:
    """Labels are integers only if that loses nothing of how they were typed, unlike 007 or +1."""
    compute = import_arrow(".compute")
    cells = compute.if_else(compute.equal(cells, ""), None, cells)
    array = _try_cast(cells, kind)
    return array if array is not None and array.cast("string").equals(cells) else None


def _read_cells(file: Location, header: Header) -> Iterator[Any]:
    """Yield batches of every column as bytes, without the rows that are blank in all of them."""
    arrow, csv, ragged = import_arrow(), import_arrow(".csv"), list[Any]()
    names = [str(at) for at in range(len(header.names))]

    def judge(row: Any) -> str:
        if not row.text.strip(f'{DELIMITERS} "\r'):
            return "skip"
        ragged.append(row)
        return "error"

    options = {
        "read_options": csv.ReadOptions(
            use_threads=False, block_size=_BLOCK_BYTES, column_names=names
        ),
        "parse_options": csv.ParseOptions(
            delimiter=header.delimiter, newlines_in_values=True, invalid_row_handler=judge
        ),
        "convert_options": csv.ConvertOptions(column_types=dict.fromkeys(names, arrow.binary())),
    }
    with open_text(file) as stream:
        stream.read(header.size)
        last = b""
        try:
            with csv.open_csv(stream, **options) as batches:
                for batch in batches:
                    last = batch.columns[-1][-1].as_py() if batch.num_rows else last
                    _check_unnamed(file, header, batch)
                    yield _drop_blank_rows(batch)
        except arrow.ArrowInvalid as error:
            if ragged:
                raise _explain_ragged(file, ragged[0]) from None
            if "Empty CSV file" not in str(error):
                raise FormatError(f"{file}: {error}; check its quotes and line ends") from None
    # Arrow lets the end of the file close a quote, which makes one cell of all the later rows.
    if re.search(rb"[\r\n].*" + re.escape(header.delimiter.encode()) + rb"|[\r\n]\Z", last):
        raise FormatError(f"{file}: the quote before {last[:40]!r} is never closed; close it")


def _explain_ragged(file: Location, row: Any) -> FormatError:
    remedy = "give every row a cell for each column"
    if row.actual_columns > row.expected_columns:
        remedy = "write numbers with a decimal point, not a decimal comma, and quote other commas"
    return FormatError(
        f"{file}: the row {row.text[:80]!r} has {row.actual_columns} cells, and the header has "
        f"{row.expected_columns}; {remedy}"
    )


def _find_blanks(cells: Any) -> Any:
    compute = import_arrow(".compute")
    return compute.equal(compute.ascii_trim_whitespace(cells.view("string")), "")


def _check_unnamed(file: Location, header: Header, batch: Any) -> None:
    """A header that ends in a delimiter has room for the cell that a decimal comma splits off."""
    if not header.names[-1] and _find_blanks(batch.columns[-1]).false_count:
        raise FormatError(
            f"{file}: a row has more cells than the header has names; name the last column, or "
            "write numbers with a decimal point, not a decimal comma"
        )


def _drop_blank_rows(batch: Any) -> Any:
    compute = import_arrow(".compute")
    if not _find_blanks(batch.column(0)).true_count:
        return batch
    return batch.filter(compute.invert(reduce(compute.and_, map(_find_blanks, batch.columns))))
