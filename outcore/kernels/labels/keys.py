"""Turning labels into keys and back, and numbering and ordering keys.

A number is one word. Text is its UTF-8 bytes, big-endian and padded with zeros, so that it sorts
by code point.
"""

import numpy as np

from outcore.base import buffers

_SIGN = np.uint64(2**63)


def encode_numbers(values: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the keys of numbers or dates, and which of them are NaN or NaT."""
    kind = values.dtype.kind
    if kind in "ub":
        return values.astype(np.uint64)[:, None], None
    if kind in "iMm":
        keys = values.astype(np.int64).view(np.uint64) ^ _SIGN
        return keys[:, None], None if kind == "i" else np.isnat(values)
    floats = values.astype(np.float64) + 0.0  # This makes -0.0 the same label as 0.0.
    flips = (floats.view(np.int64) >> 63).view(np.uint64) | _SIGN
    return (floats.view(np.uint64) ^ flips)[:, None], np.isnan(floats)


def encode_text(text: np.ndarray, edges: np.ndarray, width: int) -> np.ndarray:
    """Return the keys of the strings between `edges`. None may be longer than `width` words."""
    from outcore.kernels.labels import loops

    padded = buffers.empty((len(text) + 8 * width,), np.uint8)
    padded[: len(text)] = text
    keys = buffers.empty((len(edges) - 1, width), np.uint64)
    loops.make_packer(loops.choose_width(keys))(padded, edges, keys)
    return keys


def decode(keys: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return the labels that the keys of one column stand for."""
    if dtype.kind == "T":
        return keys.astype(">u8", order="C").view(f"S{8 * keys.shape[1]}")[:, 0].astype(dtype)
    words = keys[:, 0]
    if dtype.kind in "ub":
        return words.astype(dtype)
    if dtype.kind in "iMm":
        return (words ^ _SIGN).view(np.int64).astype(dtype)
    return np.where(words >= _SIGN, words ^ _SIGN, ~words).view(np.float64).astype(dtype)


class Numbering:
    """Numbers up to `capacity` distinct keys, in the order in which they first come."""

    def __init__(self, capacity: int, width: int) -> None:
        self._kept = buffers.empty((max(1, capacity), width), np.uint64)
        self._slots = buffers.empty((1 << (2 * capacity).bit_length(),), np.int32)
        self.clear()

    def clear(self) -> None:
        """Forget the keys."""
        self._slots[...], self._count = 0, 0

    @staticmethod
    def count_bytes(capacity: int, width: int) -> int:
        """Return the memory that a numbering takes."""
        return (8 * width + 16) * capacity

    @property
    def keys(self) -> np.ndarray:
        """The distinct keys so far."""
        return self._kept[: self._count]

    def add(self, keys: np.ndarray, codes: np.ndarray) -> bool:
        """Write each key's number into `codes`. Return False if the keys are too many."""
        from outcore.kernels.labels import loops

        insert = loops.make_inserter(loops.choose_width(keys))
        self._count = insert(
            np.ascontiguousarray(keys), self._slots, self._kept, self._count, codes
        )
        return self._count >= 0


def sort_keys(keys: np.ndarray) -> np.ndarray:
    """Return the order of distinct keys."""
    if len(keys) < 2:
        return np.arange(len(keys))
    # Most often the 64 bits after those that all keys share decide, and those sort quickly.
    differences = [int(np.bitwise_or.reduce(x) ^ np.bitwise_and.reduce(x)) for x in keys.T]
    first = next(at for at, bits in enumerate(differences) if bits)
    leading, shared = keys[:, first], 64 - differences[first].bit_length()
    if shared and first + 1 < keys.shape[1]:
        leading = leading << np.uint64(shared)
        leading |= keys[:, first + 1] >> np.uint64(64 - shared)
    order = np.argsort(leading)
    leading = leading[order]
    return np.lexsort(keys.T[first:][::-1]) if (leading[1:] == leading[:-1]).any() else order


def partition_keys(
    keys: np.ndarray, splitters: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the keys in the order of their buckets, where each has gone, and the pieces' edges.

    The places have one more element, for a missing label, which is the number of keys.
    """
    from outcore.kernels.labels import loops

    # A pool would hold these while the next labels are decoded, which is when Arrow takes the most.
    out, places = np.empty(keys.shape, np.uint64), np.empty(len(keys) + 1, np.int32)
    edges, places[-1] = np.zeros(len(splitters) + 1, np.int64), len(keys)
    loops.make_partitioner(loops.choose_width(keys))(keys, splitters, out, places, edges)
    return out, places, edges


def translate(codes: np.ndarray, table: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Fill and return `out` with `table[codes]`. The codes are known to fit."""
    from outcore.kernels.labels import loops

    loops.translate(codes, table, out)
    return out


def find_used(codes: np.ndarray, count: int) -> np.ndarray | None:
    """Return which of `count` codes occur besides -1, or None if another one does."""
    from outcore.kernels.labels import loops

    is_used = np.zeros(count + 1, bool)
    return is_used[1:] if loops.mark_used(codes, is_used) else None
