"""The arrays of distinct labels that `group_ids` returns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from outcore.base.errors import FormatError, InvalidArgumentError, UnsupportedError
from outcore.kernels.labels.keys import decode
from outcore.storage.formats.tables.labels import TEXT, Labels


def choose_label_dtype(labels: Labels, widths: Sequence[int], is_structured: bool) -> np.dtype:
    """Return the dtype of the distinct labels. A structured array can hold only fixed-size text."""
    if not is_structured:
        return labels.dtypes[0]
    if len(set(labels.names)) < len(labels.names):
        raise InvalidArgumentError(f"group_ids: key names a column twice: {labels.names}")
    columns = zip(labels.names, labels.dtypes, widths, strict=True)
    return np.dtype([(name, f"U{8 * n}" if each == TEXT else each) for name, each, n in columns])


def gather_labels(
    labels: Labels, widths: Sequence[int], count: int, parts: Iterator[Any], is_structured: bool
) -> np.ndarray:
    """Decode `count` labels from flat `parts` of keys."""
    result, done = np.empty(count, choose_label_dtype(labels, widths, is_structured)), 0
    for part in parts:
        columns = np.hsplit(part.reshape(-1, sum(widths)), np.cumsum(widths)[:-1])
        for name, dtype, keys in zip(labels.names, labels.dtypes, columns, strict=True):
            try:
                decoded = decode(keys, dtype)
            except (TypeError, UnicodeError):
                raise FormatError(
                    f"{labels.label}: {name!r} is not UTF-8; write it again"
                ) from None
            (result[name] if is_structured else result)[done : done + len(keys)] = decoded
        done += len(columns[0])
    return result


def group_in_memory(source: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids and the distinct labels of a list, an array or a pandas column."""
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
        is_missing |= np.array([each is None or each != each for each in values.tolist()], bool)
    elif values.dtype.kind in "fcMm":
        is_missing |= np.isnan(values)
    # With its gaps, a pandas column of integers would be rounded to floats.
    present = np.asarray(source[~is_missing]) if hasattr(source, "isna") else values[~is_missing]
    try:
        distinct, positions = np.unique(present, return_inverse=True)
    except TypeError as error:
        raise UnsupportedError(f"group_ids: {error}; give labels of one kind") from None
    ids = np.full(len(values), -1, np.int32 if len(distinct) < 2**31 else np.int64)
    ids[~is_missing] = positions
    if distinct.dtype.kind == "O":
        narrowed = np.array(distinct.tolist())
        # Large integers would be rounded if NumPy chose floats for them.
        if narrowed.dtype.kind != "f" or narrowed.tolist() == distinct.tolist():
            distinct = narrowed
    return ids, distinct.astype(TEXT) if distinct.dtype.kind == "U" else distinct
