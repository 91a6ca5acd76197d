"""One tile as one file: a Zarr v3 shard whose slabs can each be read and verified alone.

    slab, crc32c | slab, crc32c | ... | stamp | index of (offset, length) | crc32c

The stamp sits in bytes that Zarr readers skip. It ties the file to its job and position, so a
valid tile in the wrong place is caught too.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import xxhash
from fastcrc import crc32

from outcore.base import buffers
from outcore.storage.files.location import RangeReader

_MAGIC = b"outcore1"
_STAMP_SIZE = len(_MAGIC) + 16
CRC_SIZE = 4
_ABSENT = 2**64 - 1


class DamagedShardError(Exception):
    """It says what is wrong with a shard. The store adds which shard it is."""


def stamp_for(identity: str) -> bytes:
    """Return the stamp of the tile that `identity` names."""
    return _MAGIC + xxhash.xxh3_128_digest(identity.encode())


def checksum(data: np.ndarray) -> bytes:
    """Return the CRC-32C of a vector of bytes."""
    # iSCSI's CRC is CRC-32C. Zarr's own library for it holds the GIL, and is a third as fast.
    return crc32.iscsi(data.data).to_bytes(CRC_SIZE, "little")


def checksum_of(pieces: Iterable[np.ndarray]) -> bytes:
    """Return the `checksum` of the pieces joined."""
    value = 0
    for piece in pieces:
        value = crc32.iscsi(piece.data, value)
    return value.to_bytes(CRC_SIZE, "little")


def as_bytes(array: np.ndarray) -> np.ndarray:
    """View `array` as a vector of bytes, after copying it if it is not contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def shard_size(slabs: int, slab_bytes: int, slots: int) -> int:
    """Return the size of a shard's file, if `slabs` of its `slots` are filled."""
    return slabs * (slab_bytes + CRC_SIZE) + _STAMP_SIZE + 16 * slots + CRC_SIZE


def encode(slabs: Iterable[tuple[int, np.ndarray]], slots: int, stamp: bytes) -> Iterator[Any]:
    """Yield the buffers of a shard that holds each (slot, slab)."""
    table = np.full((slots, 2), _ABSENT, "<u8")
    offset = 0
    for slot, slab in slabs:
        data = as_bytes(slab)
        crc = checksum(data)
        yield data.data
        yield crc
        table[slot] = offset, data.size + CRC_SIZE
        offset += data.size + CRC_SIZE
    yield stamp + table.tobytes() + checksum(as_bytes(table))


def verify_checksum(data: np.ndarray, size: int, what: str) -> np.ndarray:
    """Return `data` without its trailing checksum, which must match."""
    return _verify(data[:size], data[size:], data.size == size + CRC_SIZE, what)


def _verify(data: np.ndarray, crc: np.ndarray, is_whole: bool, what: str) -> np.ndarray:
    if not is_whole:
        raise DamagedShardError(f"{what} is cut short")
    if checksum(data) != crc.tobytes():
        raise DamagedShardError(f"{what} fails its checksum")
    return data


def read_index(file: RangeReader, slots: int, stamp: bytes) -> list[int]:
    """Return where each slab starts, and check that the file is the tile that `stamp` names."""
    size = _STAMP_SIZE + 16 * slots + CRC_SIZE
    tail = file.read(-size, size)
    table = verify_checksum(tail[_STAMP_SIZE:], 16 * slots, "its index")
    if tail[:_STAMP_SIZE].tobytes() != stamp:
        raise DamagedShardError("it is not the tile that outcore wrote in this place")
    return table.view("<u8")[::2].tolist()


class Shard:
    """An open shard."""

    def __init__(self, file: RangeReader, offsets: list[int], slab_bytes: int) -> None:
        self.file, self.offsets, self.slab_bytes = file, offsets, slab_bytes

    def stored_slots(self) -> list[int]:
        """List the slots that hold a slab."""
        return [slot for slot, offset in enumerate(self.offsets) if offset != _ABSENT]

    def slabs(
        self, slots: Sequence[int], targets: Sequence[np.ndarray | None] = ()
    ) -> Iterator[np.ndarray]:
        """Yield each slab's verified bytes. Without a target, they last only until the next."""
        if any(self.offsets[slot] == _ABSENT for slot in slots):
            raise DamagedShardError("it lacks a slab")
        targets, crc = targets or [None] * len(slots), np.empty(CRC_SIZE, np.uint8)
        spare = buffers.empty((self.slab_bytes * any(each is None for each in targets),), np.uint8)
        requests = [
            (self.offsets[slot], (spare if target is None else target, crc))
            for slot, target in zip(slots, targets, strict=True)
        ]
        filled = self.file.fill(requests)
        for slot, (_, (data, _)), is_whole in zip(slots, requests, filled, strict=True):
            yield _verify(data, crc, is_whole, f"slab {slot}")
