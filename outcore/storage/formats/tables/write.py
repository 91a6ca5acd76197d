"""Writing a vector or a matrix as Parquet or CSV, after any columns of labels."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from outcore.base.errors import InvalidArgumentError, UnsupportedError
from outcore.base.regions import split, whole
from outcore.storage.files.location import Location
from outcore.storage.formats.tables.names import import_arrow
from outcore.storage.source import Source

_MOST_GROUP_ROWS = 2**20
_LABEL_ROWS = 2**16
# A spreadsheet would run the first kind of text, and turn the others into numbers or dates.
_MONTH = (
    "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|"
    "oct(ober)?|nov(ember)?|dec(ember)?"
)
_NOT_TEXT = (
    r"^([=+\-@\t\r']|(?i:true|false)$|[\s$(.]*\d[\d\s.,:/%)eE+\-]*$"
    rf"|(?i:\d+[ /-]?({_MONTH})[\d ,/-]*|({_MONTH})[ /-]?\d[\d ,/-]*|\d[\d:]* ?[ap]m)$)"
)
_ISO_DATE = r"^\d{4}-\d\d-\d\d([ T][\d:.]+)?$"


class LabelColumn(NamedTuple):
    """A label for each row or, with `ids`, the labels that those stand for."""

    labels: np.ndarray
    ids: Source | None = None


@dataclass(frozen=True)
class Headings:
    """The names of a tensor's columns in a table, and the columns of labels before them."""

    names: tuple[str, ...]
    labels: Mapping[str, LabelColumn]

    def fingerprint(self) -> str:
        """A text that changes when any of this does."""
        digest = xxhash.xxh3_128(repr((self.names, list(self.labels))).encode())
        for labels, ids in self.labels.values():
            digest.update(repr((labels.dtype, ids and ids.fingerprint())).encode())
            for start in range(0, len(labels), _LABEL_ROWS):
                column = convert_labels(labels[start : start + _LABEL_ROWS])
                digest.update(str(column.type).encode())
                digest.update(import_arrow().record_batch([column], ["labels"]).serialize())
        return digest.hexdigest()


def convert_labels(labels: np.ndarray) -> Any:
    """Return labels as an Arrow array."""
    arrow = import_arrow()
    kind = arrow.string() if labels.dtype.kind in "STU" else None
    try:
        column = arrow.array(labels, kind, from_pandas=True)
    except (arrow.ArrowException, OverflowError) as error:
        if labels.dtype.kind != "T":
            raise UnsupportedError(f"save: {error}; give labels of one kind") from None
        column = arrow.array(labels.astype(object), kind)  # Older versions need this slow way.
    return column.combine_chunks() if isinstance(column, arrow.ChunkedArray) else column


def _protect_text(labels: Any) -> Any:
    """Put an apostrophe before the text that a spreadsheet would not leave as it is."""
    compute = import_arrow(".compute")
    if labels.type != "string":
        return labels
    is_date = compute.match_substring_regex(labels, _ISO_DATE)
    is_at_risk = compute.and_not(compute.match_substring_regex(labels, _NOT_TEXT), is_date)
    return compute.if_else(is_at_risk, compute.binary_join_element_wise("'", labels, ""), labels)


def protect_names(names: Sequence[str]) -> list[str]:
    """Return the names of columns as a text file's header has them."""
    return _protect_text(import_arrow().array(names)).to_pylist()


def _list_batches(source: Source, headings: Headings, memory: int, is_text: bool) -> Iterator[Any]:
    arrow, count = import_arrow(), len(headings.names)
    row_bytes = 4 * count * source.dtype.itemsize + sum(
        32 if ids else 128 for _, ids in headings.labels.values()
    )
    step = min(_MOST_GROUP_ROWS, 1 << max(1, memory // row_bytes).bit_length() - 1)

    def convert(labels: np.ndarray) -> Any:
        return _protect_text(convert_labels(labels)) if is_text else convert_labels(labels)

    tables = {name: convert(labels) for name, (labels, ids) in headings.labels.items() if ids}
    for rows in split(range(source.shape[0]), step) or [range(0)]:
        arrays = []
        for name, (labels, ids) in headings.labels.items():
            if ids is None:
                arrays.append(convert(labels[rows.start : rows.stop]))
                continue
            codes = ids.read((rows,)) if rows else np.zeros(0, ids.dtype)
            if codes.max(initial=-1) >= len(labels):
                raise InvalidArgumentError(
                    f"save: coords[{name!r}] has the id {codes.max()} and {len(labels)} labels; "
                    "give the labels that came with the ids"
                )
            codes = arrow.array(codes, mask=codes < 0 if codes.min(initial=0) < 0 else None)
            # Parquet stores a short dictionary as it is, which spares hashing every row's text.
            if not is_text and tables[name].type == "string" and 0 < len(labels) <= step // 8:
                arrays.append(arrow.DictionaryArray.from_arrays(codes, tables[name], safe=False))
            else:
                arrays.append(tables[name].take(codes))
        block = source.read((rows, *whole(source.shape[1:]))) if rows else np.zeros(0, source.dtype)
        arrays += [arrow.array(np.ascontiguousarray(each)) for each in block.reshape(-1, count).T]
        yield arrow.record_batch(arrays, names=[*headings.labels, *headings.names])


def write_parquet(source: Source, headings: Headings, file: Location, memory: int) -> None:
    """Write one row group at a time. Labels are compressed, and results seldom repay that."""
    batches = _list_batches(source, headings, memory, is_text=False)
    batch, labels = next(batches), list(headings.labels)
    options = {
        "use_dictionary": [name for name, each in headings.labels.items() if each.ids],
        "compression": dict.fromkeys(labels, "snappy") | dict.fromkeys(headings.names, "none"),
        "write_statistics": False,
        "store_schema": False,
    }
    with import_arrow(".parquet").ParquetWriter(file.path, batch.schema, **options) as writer:
        while batch is not None:
            writer.write_batch(batch)
            batch = next(batches, None)


def write_text(
    source: Source, headings: Headings, file: Location, memory: int, delimiter: str
) -> None:
    """Write delimited text in UTF-8."""
    csv = import_arrow(".csv")
    with open(file.path, "wb") as stream:
        for at, batch in enumerate(_list_batches(source, headings, memory, is_text=True)):
            names = protect_names(batch.schema.names)
            options = csv.WriteOptions(include_header=not at, delimiter=delimiter)
            csv.write_csv(batch.rename_columns(names), stream, options)
