"""Reading a chunk of labels as its keys, and a code for each row that says which is its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from outcore.base import buffers
from outcore.base.errors import FormatError, InvalidArgumentError
from outcore.base.regions import ceil_div, split
from outcore.kernels.labels.keys import (
    Numbering,
    encode_numbers,
    encode_text,
    find_used,
    translate,
)
from outcore.storage.formats.tables.label_types import LabelPiece
from outcore.storage.formats.tables.labels import Labels

LONGEST_LABEL = 1024
_PROBED_KEYS = 2**14


class NarrowKeysError(Exception):
    """A column has a label that needs keys of other `widths`."""

    def __init__(self, widths: tuple[int, ...]) -> None:
        self.widths = widths


class Coded(NamedTuple):
    """Row `i` has the key `keys[codes[i]]`, or no label if that code is -1. Every key is used."""

    keys: np.ndarray
    codes: np.ndarray


def read_coded(labels: Labels, rows: range, widths: tuple[int, ...], most: int) -> Coded:
    """Read `rows`, decoding at most `most` at once. Each column takes its `widths` words."""
    counter, count, done = np.zeros(0, np.int32), 0, 0
    for pieces in labels.read_pieces(rows, most, 8 * sum(widths)):
        needed = tuple(map(max, widths, (_measure(labels, *each) for each in enumerate(pieces))))
        if needed != widths:
            raise NarrowKeysError(needed)
        own, own_codes = _join_columns(labels, pieces, widths)
        if own_codes is not None and len(own_codes) == len(rows) and _is_dictionary(pieces):
            return Coded(own, own_codes)
        if not done:
            keys = buffers.empty((len(rows), sum(widths)), np.uint64)
            codes = buffers.empty((len(rows),), np.int32)
        size = len(own if own_codes is None else own_codes)
        keys[count : count + len(own)] = own
        if len(counter) < len(own):
            counter = np.arange(len(own), dtype=np.int32)
        part = codes[done : done + size]
        np.add(counter[:size] if own_codes is None else own_codes, count, out=part)
        if own_codes is not None:
            part[own_codes < 0] = -1
        count, done = count + len(own), done + size
    return _merge_equal(Coded(keys[:count], codes))


def _is_dictionary(pieces: Sequence[LabelPiece]) -> bool:
    return len(pieces) == 1 and pieces[0].codes is not None


def _measure(labels: Labels, column: int, piece: LabelPiece) -> int:
    """Return the words that a piece's longest label takes."""
    if piece.edges is None:
        return 1
    sizes = buffers.empty((len(piece.edges) - 1,), piece.edges.dtype)
    longest = int(np.subtract(piece.edges[1:], piece.edges[:-1], out=sizes).max(initial=0))
    where = f"column {labels.names[column]!r}"
    if longest > LONGEST_LABEL:
        raise InvalidArgumentError(
            f"group_ids: {where} of {labels.label} has a label of {longest:,} bytes, and the "
            f"limit is {LONGEST_LABEL:,}; group by a shorter column"
        )
    if not piece.values.min(initial=1):
        raise InvalidArgumentError(
            f"group_ids: {where} of {labels.label} has a label with a NUL character; remove those"
        )
    return ceil_div(longest, 8)


def _join_columns(
    labels: Labels, pieces: Sequence[LabelPiece], widths: Sequence[int]
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the keys that are used and the rows' codes, which are None if row `i` has key `i`."""
    columns = [_encode(*each) for each in zip(pieces, widths, strict=True)]
    if len(columns) == 1:
        keys, codes = columns[0]
    else:
        keys = np.hstack([own if codes is None else own[codes] for own, codes in columns])
        gaps = [codes < 0 for _, codes in columns if codes is not None]
        codes = _drop_rows(None, np.logical_or.reduce(gaps) if gaps else None)
    if codes is None:
        return keys, None
    if (is_used := find_used(codes, len(keys))) is None:
        raise FormatError(f"{labels.label}: a label is outside its dictionary; write it again")
    if is_used.all():
        return keys, codes
    numbers = np.append(is_used.cumsum() - 1, -1).astype(np.int32)
    return keys[is_used], translate(codes, numbers, buffers.empty(codes.shape, np.int32))


def _encode(piece: LabelPiece, width: int) -> tuple[np.ndarray, np.ndarray | None]:
    codes = None if piece.codes is None else np.require(piece.codes, np.int32, ["C", "A"])
    codes = _drop_rows(codes, piece.nulls)
    if piece.edges is not None:
        return encode_text(piece.values, piece.edges, width), codes
    keys, gaps = encode_numbers(piece.values)
    return keys, _drop_rows(codes, gaps if gaps is None or codes is None else gaps[codes])


def _drop_rows(codes: np.ndarray | None, gaps: np.ndarray | None) -> np.ndarray | None:
    if gaps is None or not gaps.any():
        return codes
    return np.where(gaps, -1, np.arange(len(gaps), dtype=np.int32) if codes is None else codes)


def _merge_equal(coded: Coded) -> Coded:
    """Keep each key once, unless a sample shows that few would go.

    To save memory, numbering starts anew if more than about half of the rows are distinct.
    """
    keys, codes = coded
    numbers = buffers.empty((len(keys) + 1,), np.int32)
    if len(keys) > 4 * _PROBED_KEYS:
        # Neighbours are sampled together, because equal labels often come in runs.
        blocks = keys[: len(keys) // 64 * 64].reshape(-1, 64, keys.shape[1])
        sample = blocks[:: len(keys) // _PROBED_KEYS].reshape(-1, keys.shape[1])
        probe = Numbering(len(sample), keys.shape[1])
        probe.add(sample, numbers)
        if len(probe.keys) > 0.99 * len(sample):
            return coded
    capacity, count, numbers[-1] = min(len(keys), count_merged_keys(len(codes))), 0, -1
    numbering = Numbering(capacity, keys.shape[1])
    for span in split(range(len(keys)), _PROBED_KEYS):
        if len(numbering.keys) + len(span) > capacity:
            keys[count : count + len(numbering.keys)] = numbering.keys
            count += len(numbering.keys)
            numbering.clear()
        part = slice(span.start, span.stop)
        numbering.add(keys[part], numbers[part])
        numbers[part] += count
    keys[count : count + len(numbering.keys)] = numbering.keys
    return Coded(keys[: count + len(numbering.keys)], translate(codes, numbers, codes))


def count_merged_keys(rows: int) -> int:
    """Return how many distinct keys `read_coded` tells apart at once."""
    return min(rows, max(5 * _PROBED_KEYS, rows // 2))
