"""The arrays of distinct labels that `group_ids` returns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from outcore.base.errors import FormatError, InvalidArgumentError, UnsupportedError
from outcore.kernels.labels.keys import decode
from outcore.storage.formats.tables.arrays import find_nulls
from outcore.storage.formats.tables.label_types import TEXT, choose_label_type, view_scalars
from outcore.storage.formats.tables.labels import Labels
from outcore.storage.formats.tables.names import import_arrow


def choose_label_dtype(labels: Labels, widths: Sequence[int], is_structured: bool) -> np.dtype:
    """Return the dtype of the distinct labels. A structured array can hold only fixed-size text."""
    if not is_structured:
        return labels.types[0].dtype
    if len(set(labels.names)) < len(labels.names):
        raise InvalidArgumentError(f"group_ids: key names a column twice: {labels.names}")
    dtypes = (
        f"U{kind.count_characters(width)}" if kind.dtype == TEXT else kind.dtype
        for kind, width in zip(labels.types, widths, strict=True)
    )
    return np.dtype(list(zip(labels.names, dtypes, strict=True)))


def gather_labels(
    labels: Labels, widths: Sequence[int], count: int, parts: Iterator[Any], is_structured: bool
) -> np.ndarray:
    """Decode `count` labels from flat `parts` of keys."""
    result, done = np.empty(count, choose_label_dtype(labels, widths, is_structured)), 0
    for part in parts:
        columns = np.hsplit(part.reshape(-1, sum(widths)), np.cumsum(widths)[:-1])
        for name, kind, keys in zip(labels.names, labels.types, columns, strict=True):
            try:
                decoded = kind.restore(decode(keys, kind.stored))
            except (TypeError, UnicodeError):
                raise FormatError(
                    f"{labels.label}: {name!r} is not UTF-8; write it again"
                ) from None
            (result[name] if is_structured else result)[done : done + len(keys)] = decoded
        done += len(columns[0])
    return result


def is_arrow(source: Any) -> bool:
    """Whether this is a column of Arrow or Polars, or one of pandas that Arrow holds."""
    if hasattr(source, "isna"):
        return hasattr(getattr(source, "dtype", None), "pyarrow_dtype")
    return hasattr(source, "__arrow_c_stream__") or hasattr(source, "__arrow_c_array__")


def as_arrow(source: Any) -> Any:
    """Return a column of Arrow, Polars or pandas as one Arrow array, with no string views."""
    arrow = import_arrow()
    if hasattr(source, "isna") or hasattr(source, "__arrow_c_array__"):
        column = arrow.array(source)
    else:
        column = arrow.chunked_array(source)
    column = column.combine_chunks() if isinstance(column, arrow.ChunkedArray) else column
    if arrow.types.is_dictionary(column.type):
        # pandas reads no unsigned codes.
        codes, categories = column.indices.cast("int32"), as_arrow(column.dictionary)
        return arrow.DictionaryArray.from_arrays(codes, categories, ordered=column.type.ordered)
    name = str(column.type)
    return column.cast(f"large_{name[:6]}") if name in ("string_view", "binary_view") else column


def group_in_memory(source: Any, keeps_order: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids and the distinct labels of a list, an array or a column of a data frame."""
    if is_arrow(source):
        return _group_arrow(as_arrow(source), keeps_order)
    if keeps_order and getattr(getattr(source, "dtype", None), "ordered", False):
        ids, used = _group_values(np.ma.masked_less(getattr(source, "array", source).codes, 0))
        return ids, _narrow(np.asarray(source.dtype.categories)[used])
    return _group_values(source)


def _group_arrow(column: Any, keeps_order: bool) -> tuple[np.ndarray, np.ndarray]:
    if import_arrow().types.is_dictionary(column.type):
        if keeps_order and column.type.ordered:
            ids, used = _group_arrow(column.indices, keeps_order)
            return ids, _convert_arrow(column.dictionary)[used]
        column = column.dictionary_decode()
    values, nulls = _convert_arrow(column), find_nulls(column)
    is_missing = np.zeros(len(values), bool) if nulls is None else nulls
    if values.dtype.kind in "fMm":
        is_missing = is_missing | np.isnan(values)
    ids, distinct = _number(values[~is_missing], is_missing)
    return ids, distinct.view(values.dtype) if values.dtype.kind in "Mm" else distinct.astype(
        values.dtype
    )


def _convert_arrow(column: Any) -> np.ndarray:
    """Return an Arrow array's labels, with anything at its nulls."""
    kinds = {column.type} - {import_arrow().null()}
    dtype = choose_label_type(kinds, "group_ids: the column").dtype
    if column.null_count == len(column):
        return np.zeros(len(column), dtype)
    return np.array(column.to_pylist(), dtype) if dtype.kind in "OT" else view_scalars(column)


def _group_values(source: Any) -> tuple[np.ndarray, np.ndarray]:
    # NumPy would turn a NaN or a number among text into text.
    values = np.array(source, object) if isinstance(source, list | tuple) else np.asarray(source)
    if values.ndim != 1:
        raise InvalidArgumentError(
            f"group_ids: the labels have shape {values.shape}; give a vector"
        )
    is_missing = np.zeros(len(values), bool) | np.ma.getmask(source)
    if hasattr(source, "isna"):
        is_missing |= np.asarray(source.isna())
    elif values.dtype.kind in "OT":
        is_missing |= np.array([_is_missing(each) for each in values.tolist()], bool)
    elif values.dtype.kind in "fcMm":
        is_missing |= np.isnan(values)
    # With its gaps, a pandas column of integers would be rounded to floats.
    present = np.asarray(source[~is_missing]) if hasattr(source, "isna") else values[~is_missing]
    ids, distinct = _number(present, is_missing)
    return ids, _narrow(distinct)


def _is_missing(label: Any) -> bool:
    # pandas' NA is neither equal to itself nor unequal.
    is_equal = label == label
    return label is None or not (is_equal is True or is_equal is np.True_)


def _number(present: np.ndarray, is_missing: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    try:
        distinct, positions = np.unique(present, return_inverse=True)
    except TypeError as error:
        raise UnsupportedError(f"group_ids: {error}; give labels of one kind") from None
    ids = np.full(len(is_missing), -1, np.int32 if len(distinct) < 2**31 else np.int64)
    ids[~is_missing] = positions
    return ids, distinct


def _narrow(distinct: np.ndarray) -> np.ndarray:
    """Give Python's objects a dtype of NumPy's, unless that would round or cut any."""
    if distinct.dtype.kind == "O":
        labels = distinct.tolist()
        if labels and all(isinstance(each, str) for each in labels):
            return distinct.astype(TEXT)
        if all(map(np.isscalar, labels)) and (narrowed := np.array(labels)).tolist() == labels:
            return narrowed
        if all(isinstance(each, np.datetime64 | np.timedelta64) for each in labels):
            return np.array(labels)
    return distinct.astype(TEXT) if distinct.dtype.kind == "U" else distinct
