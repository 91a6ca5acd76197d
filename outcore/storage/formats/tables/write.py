"""Writing a vector or a matrix as Parquet or CSV, after any columns of labels."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from outcore.base.errors import InvalidArgumentError, UnsupportedError
from outcore.base.regions import ceil_div, split, whole
from outcore.storage.files.location import Location
from outcore.storage.formats.tables.header import NOT_TEXT
from outcore.storage.formats.tables.label_types import get_recorded_type
from outcore.storage.formats.tables.names import import_arrow
from outcore.storage.source import Source

_MOST_GROUP_ROWS = 2**20
_LABEL_ROWS = 2**16
_TEXT_CELLS = 2**16
_ISO_DATE = r"^\d{4}-\d\d-\d\d([ T][\d:.]+)?$"


class LabelColumn(NamedTuple):
    """A label for each row or, with `ids`, the labels that those stand for."""

    labels: Any  # This is a NumPy or an Arrow array.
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
            digest.update(
                repr((convert_labels(labels[:0]).type, ids and ids.fingerprint())).encode()
            )
            for start in range(0, len(labels), _LABEL_ROWS):
                column = convert_labels(labels[start : start + _LABEL_ROWS])
                for each in (column, *([column.dictionary] if _is_coded(column) else [])):
                    digest.update(import_arrow().record_batch([each], ["labels"]).serialize())
        return digest.hexdigest()


def convert_labels(labels: Any) -> Any:
    """Return labels as an Arrow array, of the type that their dtype records if it does."""
    arrow = import_arrow()
    if isinstance(labels, arrow.Array):
        return labels
    kind = arrow.string() if labels.dtype.kind in "STU" else None
    recorded = get_recorded_type(labels.dtype)
    try:
        if recorded is not None and labels.dtype.kind in "Mm":
            counts = arrow.array(labels.view(np.int64), mask=np.isnat(labels))
            return counts.cast(f"int{recorded.bit_width}").view(recorded)
        if isinstance(recorded, arrow.UuidType):
            storage = [None if each is None else each.bytes for each in labels]
            return recorded.wrap_array(arrow.array(storage, recorded.storage_type))
        if labels.dtype.kind == "O" and not recorded:
            # Arrow would cut pandas' timestamps to microseconds.
            fine = (each for each in labels if getattr(each, "nanosecond", 0) > 0)
            kind = next((arrow.timestamp("ns", each.tz) for each in fine), None)
        column = arrow.array(labels, recorded or kind, from_pandas=True)
    except (arrow.ArrowException, OverflowError) as error:
        if labels.dtype.kind != "T":
            raise UnsupportedError(f"save: {error}; give labels of one kind") from None
        column = arrow.array(labels.astype(object), kind)  # Older versions need this slow way.
    return column.combine_chunks() if isinstance(column, arrow.ChunkedArray) else column


def _is_coded(labels: Any) -> bool:
    return import_arrow().types.is_dictionary(labels.type)


def _convert_for_text(labels: Any) -> Any:
    """Put an apostrophe before the text that a spreadsheet would not leave as it is."""
    arrow, compute = import_arrow(), import_arrow(".compute")
    labels = labels.dictionary_decode() if _is_coded(labels) else labels
    if isinstance(labels.type, arrow.UuidType):
        return arrow.array([each and str(each) for each in labels.to_pylist()], arrow.string())
    if "string" not in str(labels.type) and "binary" not in str(labels.type):
        return labels
    try:
        labels = labels.cast("string")
    except arrow.ArrowException:
        raise UnsupportedError(
            "save: the labels are not all UTF-8 text; save to .parquet"
        ) from None
    is_date = compute.match_substring_regex(labels, _ISO_DATE)
    is_at_risk = compute.and_not(compute.match_substring_regex(labels, f"^{NOT_TEXT}"), is_date)
    return compute.if_else(is_at_risk, compute.binary_join_element_wise("'", labels, ""), labels)


def _list_batches(source: Source, headings: Headings, memory: int, is_text: bool) -> Iterator[Any]:
    arrow, count = import_arrow(), len(headings.names)
    row_bytes = 4 * count * source.dtype.itemsize + sum(
        32 if ids else 128 for _, ids in headings.labels.values()
    )
    step = min(_MOST_GROUP_ROWS, 1 << max(1, memory // row_bytes).bit_length() - 1)

    def convert(labels: Any) -> Any:
        return _convert_for_text(convert_labels(labels)) if is_text else convert_labels(labels)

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
        "use_dictionary": [
            name for name, each in headings.labels.items() if each.ids or _is_coded(batch[name])
        ],
        "compression": dict.fromkeys(labels, "snappy") | dict.fromkeys(headings.names, "none"),
        "write_statistics": False,
        "store_schema": False,
    }
    schema = batch.schema
    with import_arrow(".parquet").ParquetWriter(file.path, schema, **options) as writer:
        while batch is not None:
            writer.write_batch(batch)
            batch = next(batches, None)
        # Only Arrow's schema holds zones. It must not show the dictionaries that merely save time.
        for at, (labels, _) in enumerate(headings.labels.values()):
            schema = schema.set(at, schema.field(at).with_type(convert_labels(labels[:0]).type))
        writer.add_key_value_metadata({"ARROW:schema": base64.b64encode(schema.serialize())})


def write_text(
    source: Source, headings: Headings, file: Location, memory: int, delimiter: str
) -> None:
    """Write delimited text in UTF-8."""
    csv = import_arrow(".csv")
    with open(file.path, "wb") as stream:
        for batch in _list_batches(source, headings, memory, is_text=True):
            names = _convert_for_text(import_arrow().array(batch.schema.names)).to_pylist()
            for start in range(0, len(batch) or 1, step := ceil_div(_TEXT_CELLS, len(names))):
                text, part = io.BytesIO(), batch.slice(start, step).rename_columns(names)
                options = csv.WriteOptions(include_header=not stream.tell(), delimiter=delimiter)
                csv.write_csv(part, text, options)
                stream.write(_respell_nan(text.getvalue()))


def _respell_nan(text: bytes) -> bytes:
    """Polars takes Arrow's nan for text, and every program reads NaN. All text is in quotes."""
    if b"nan" not in text:
        return text
    parts = text.split(b'"')
    parts[::2] = [each.replace(b"nan", b"NaN") for each in parts[::2]]
    return b'"'.join(parts)
