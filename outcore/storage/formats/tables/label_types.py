"""How labels of each Arrow type become numbers or text that sort as they do, and come back."""

from __future__ import annotations

import uuid
from collections.abc import Collection
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from outcore.base.errors import UnsupportedError
from outcore.storage.formats.tables.arrays import (
    find_dtype,
    find_nulls,
    find_rounded,
    make_texts,
    view_values,
)
from outcore.storage.formats.tables.names import import_arrow

TEXT = np.dtypes.StringDType()
# Where a dtype says less than the Arrow type, such as no zone, its metadata holds that for `save`.
_ARROW_TYPE = "arrow_type"


class LabelPiece(NamedTuple):
    """Consecutive rows of one column."""

    values: np.ndarray  # These are numbers or dates or, with `edges`, the bytes of UTF-8 text.
    edges: np.ndarray | None = None
    codes: np.ndarray | None = None  # With these, row `i` has the value at position `codes[i]`.
    nulls: np.ndarray | None = None  # This marks the rows that have no label.


def get_recorded_type(dtype: np.dtype) -> Any:
    """Return the Arrow type in a dtype's metadata, or None."""
    return dtype.metadata.get(_ARROW_TYPE) if dtype.metadata else None


def find_label_dtype(kind: Any) -> np.dtype | None:
    """Return the dtype for labels of an Arrow type, or None if it cannot be a label's."""
    arrow, recorded = import_arrow(), {_ARROW_TYPE: kind}
    types, name = arrow.types, str(kind)
    if name in ("string", "large_string", "string_view"):
        return TEXT
    if name in ("binary", "large_binary", "binary_view") or types.is_fixed_size_binary(kind):
        return np.dtype(object, metadata={_ARROW_TYPE: arrow.binary()})
    if types.is_decimal(kind) or isinstance(kind, arrow.UuidType):
        return np.dtype(object, metadata=recorded)
    if types.is_date(kind):
        return np.dtype("M8[D]" if types.is_date32(kind) else "M8[ms]")
    if types.is_timestamp(kind):
        moments = f"M8[{kind.unit}]"
        return np.dtype(moments, metadata=recorded) if kind.tz else np.dtype(moments)
    if types.is_time(kind) or types.is_duration(kind):
        return np.dtype(f"m8[{kind.unit}]", metadata=recorded)
    return find_dtype(kind)


def choose_label_type(kinds: Collection[Any], where: str) -> LabelType:
    """Return the type that holds the labels of a column, which has `kinds` in its files."""
    found = list(map(find_label_dtype, kinds))
    dtypes = [each for each in found if each is not None] or [TEXT]
    letters = {each.kind for each in dtypes}
    recorded = set(map(get_recorded_type, dtypes))
    if not any(each is None for each in found):
        if letters <= set("iuf") and (common := np.result_type(*dtypes)).kind in letters:
            return LabelType(common)
        if letters == {"O"} and len(recorded) == 1:
            return _Bytes(dtypes[0])
        if len(letters) == 1 and len(recorded) == 1:
            is_plain = recorded == {None}
            return LabelType(np.result_type(*dtypes) if is_plain else dtypes[0])
        if letters == {"M"} and None not in recorded:
            zones, unit = {x.tz for x in kinds}, np.datetime_data(np.result_type(*dtypes))[0]
            zoned = import_arrow().timestamp(unit, zones.pop() if len(zones) == 1 else "UTC")
            return LabelType(np.dtype(f"M8[{unit}]", metadata={_ARROW_TYPE: zoned}))
    raise UnsupportedError(
        f"{where} holds {' and '.join(sorted(map(str, kinds)))}; give labels that are single "
        "values, of one type in all the files"
    )


class LabelType:
    """Numbers, dates or text. The labels have `dtype`, and are compared as `stored`."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = self.stored = dtype

    def convert(self, array: Any) -> LabelPiece:
        """Convert an Arrow array. An OverflowError says what the column has that does not fit."""
        nulls = find_nulls(array)
        if array.null_count == len(array):
            blank = LabelPiece(np.zeros(1, self.stored))
            if self.stored == TEXT:
                blank = LabelPiece(np.zeros(0, np.uint8), np.zeros(2, np.int32))
            return blank._replace(codes=np.zeros(len(array), np.int32), nulls=nulls)
        if import_arrow().types.is_dictionary(array.type):
            codes = view_values(array.indices, find_dtype(array.type.index_type))
            return self.convert(array.dictionary)._replace(codes=codes, nulls=nulls)
        return self._convert_plain(array, nulls)._replace(nulls=nulls)

    def _convert_plain(self, array: Any, nulls: np.ndarray | None) -> LabelPiece:
        if self.dtype == TEXT:
            return _view_text(array)
        return LabelPiece(_widen(view_scalars(array), self.dtype, nulls))

    def restore(self, stored: np.ndarray) -> np.ndarray:
        """Return the labels that converted values stand for."""
        return stored

    def count_characters(self, width: int) -> int:
        """Return the length of the longest text, if keys take `width` words."""
        return 8 * width


def view_scalars(array: Any) -> np.ndarray:
    """Return an Arrow array's numbers, dates or times, with anything at its nulls."""
    dtype = find_label_dtype(array.type)
    assert dtype is not None
    is_narrow = dtype.kind in "Mm" and array.type.bit_width == 32
    return view_values(array, np.int32).astype(dtype) if is_narrow else view_values(array, dtype)


def _view_text(array: Any) -> LabelPiece:
    if str(array.type) not in ("string", "binary", "large_string"):
        array = array.cast("large_binary")
    _, offsets, text = array.buffers()
    width = np.int64 if str(array.type).startswith("large") else np.int32
    edges = np.frombuffer(offsets, width, array.offset + len(array) + 1)[array.offset :]
    values = np.frombuffer(text or b"", np.uint8)[edges[0] : edges[-1]]
    return LabelPiece(values, edges - edges[0] if edges[0] else edges)


def _widen(values: np.ndarray, dtype: np.dtype, nulls: np.ndarray | None) -> np.ndarray:
    """Convert to the files' common dtype. NumPy lets a date wrap around in a finer unit."""
    if dtype.kind == "M" and values.dtype != dtype:
        values = values if nulls is None else np.where(nulls, np.zeros((), values.dtype), values)
        step = np.ones(1, np.int64).view(values.dtype).astype(dtype).view(np.int64).item()
        if (is_outside := abs(values.view(np.int64)) > (2**63 - 1) // step).any():
            raise OverflowError(
                f"has {values[is_outside][0]}, which does not fit {dtype}; write all the files "
                "with one unit of time"
            )
    is_mixed = dtype.kind == "f" and values.dtype.kind in "iu"
    if is_mixed and (at := find_rounded(values, nulls)) is not None:
        raise OverflowError(
            f"has {values[at]}, which the floats of its other files cannot hold; write all the "
            "files with integers"
        )
    return values.astype(dtype, copy=False)


class _Bytes(LabelType):
    """Binary labels, UUIDs and decimals. They are compared in hexadecimal, which has no NUL."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype, self.stored, self._kind = dtype, TEXT, get_recorded_type(dtype)

    def _convert_plain(self, array: Any, nulls: np.ndarray | None) -> LabelPiece:
        array = getattr(array, "storage", array)
        if import_arrow().types.is_decimal(array.type):
            size = array.type.byte_width
            # With its highest byte first and its sign flipped, a decimal sorts as its bytes do.
            values = view_values(array, (np.uint8, size))[:, ::-1].copy()
            values[:, 0] ^= 0x80
            edges = size * np.arange(len(array) + 1)
        else:
            values, edges = _view_text(array)[:2]
        return LabelPiece(np.frombuffer(values.data.hex().encode(), np.uint8), 2 * edges)

    def restore(self, stored: np.ndarray) -> np.ndarray:
        kind, texts = self._kind, stored.tolist()
        if import_arrow().types.is_decimal(kind):
            zero = 1 << kind.bit_width - 1
            labels: Any = (Decimal(f"{int(each, 16) - zero}e{-kind.scale}") for each in texts)
        else:
            labels = map(bytes.fromhex if kind == "binary" else uuid.UUID, texts)
        return np.fromiter(labels, object, len(texts))


class Ranked(LabelType):
    """Ordered categories, which are compared by their positions."""

    DISORDER = "has categories that are not in one order; sort them with compare='text' (--compare)"

    def __init__(self, categories: list[str]) -> None:
        self.dtype, self.stored, self._categories = TEXT, np.dtype("int32"), make_texts(categories)
        self._longest = max(map(len, categories), default=1)

    def _convert_plain(self, array: Any, nulls: np.ndarray | None) -> LabelPiece:
        ranks = import_arrow(".compute").index_in(array.cast("string"), self._categories)
        if ranks.null_count > array.null_count:
            raise OverflowError(self.DISORDER)
        return LabelPiece(view_values(ranks, np.int32))

    def restore(self, stored: np.ndarray) -> np.ndarray:
        return np.array(self._categories.to_pylist(), TEXT)[stored]

    def count_characters(self, width: int) -> int:
        return max(1, self._longest)
