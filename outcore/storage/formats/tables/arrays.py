"""Moving data between Arrow and NumPy.

Arrow's own conversions import pandas, which would take 50 MiB of each process's budget.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from outcore.storage.formats.tables.names import import_arrow

FLOAT64 = np.dtype("float64")


def find_dtype(kind: Any) -> np.dtype | None:
    """Return the dtype of an Arrow type of numbers or booleans."""
    types = import_arrow().types
    if types.is_decimal(kind):
        return FLOAT64
    if types.is_boolean(kind):
        return np.dtype(bool)
    for is_kind, letter in (
        (types.is_floating, "f"),
        (types.is_signed_integer, "i"),
        (types.is_unsigned_integer, "u"),
    ):
        if is_kind(kind):
            return np.dtype(f"{letter}{kind.bit_width // 8}")
    return None


def _view_bits(array: Any, buffer: int) -> np.ndarray:
    packed = np.frombuffer(array.buffers()[buffer], np.uint8)[array.offset // 8 :]
    skipped = array.offset % 8
    return np.unpackbits(packed, count=skipped + len(array), bitorder="little")[skipped:].view(bool)


def view_values(array: Any, dtype: Any) -> np.ndarray:
    """Return the values of an Arrow array, with anything at its nulls."""
    if np.dtype(dtype).kind == "b":
        return _view_bits(array, 1)
    return np.frombuffer(array.buffers()[1], dtype, array.offset + len(array))[array.offset :]


def find_nulls(array: Any) -> np.ndarray | None:
    """Return where an Arrow array is null, or None if it is nowhere."""
    if array.null_count == len(array):
        return np.ones(len(array), bool)
    return ~_view_bits(array, 0) if array.null_count else None


def make_texts(texts: Sequence[str | None]) -> Any:
    """Return an Arrow array of text."""
    arrow, parts = import_arrow(), [(each or "").encode(errors="replace") for each in texts]
    valid = np.packbits(np.array([each is not None for each in texts], bool), bitorder="little")
    edges = np.cumsum([0, *map(len, parts)], dtype=np.int32)
    buffers = list(map(arrow.py_buffer, (valid, edges, b"".join(parts))))
    return arrow.Array.from_buffers(arrow.string(), len(parts), buffers)


def set_null(array: Any, where: Any) -> Any:
    """Return an Arrow array with nulls `where` another is true."""
    if not where.true_count:
        return array
    return import_arrow(".compute").if_else(where, import_arrow().nulls(1, array.type)[0], array)


def find_rounded(integers: np.ndarray, nulls: np.ndarray | None) -> int | None:
    """Return the position of the first integer that float64 cannot hold, if there is one."""
    if integers.itemsize < 8 or max(-int(integers.min()), int(integers.max())) <= 2**53:
        return None
    # Without its trailing zero bits, an integer must fit the 53 bits of a float.
    sizes = abs(integers).view(np.uint64)
    is_rounded = (sizes >> np.uint64(53)) >= np.maximum(sizes & -sizes, np.uint64(1))
    if nulls is not None:
        is_rounded &= ~nulls
    return int(is_rounded.argmax()) if is_rounded.any() else None
