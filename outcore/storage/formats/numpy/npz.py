"""Sparse matrices in SciPy's and pydata/sparse's .npz files, and np.savez's plain arrays."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from outcore.base.dtypes import as_dtype
from outcore.base.errors import FormatError
from outcore.base.regions import Region, Shape, index
from outcore.base.units import KiB
from outcore.storage.files.archive import Archive
from outcore.storage.files.location import Location
from outcore.storage.files.ranged_file import read_ahead
from outcore.storage.files.unchanged import OpenedFile
from outcore.storage.formats.compressed import (
    Compressed,
    Coordinates,
    Diagonals,
    StoredVector,
    Take,
)
from outcore.storage.formats.flat import view_flat
from outcore.storage.formats.groups import make_key_error
from outcore.storage.formats.numpy.npy import read_npy_header
from outcore.storage.source import DEFLATE_RATIO, Data, Source

_PIECE = 256 * KiB


class Member(StoredVector):
    """The elements of one .npy member, in the order in which they are stored."""

    def __init__(self, archive: Archive, key: str) -> None:
        self.archive, self.name, self.label = archive, f"{key}.npy", f"{archive.location}[{key!r}]"
        self.untracked = archive.file.untracked
        if self.name not in archive.members:
            raise FormatError(f"{archive.location} lacks the array {key!r}; write it again")
        with archive.open(self.name) as file:
            self.shape, self.fortran, self.dtype = read_npy_header(file, self.label)
            self.start = file.tell()
        if self.dtype.hasobject:
            raise FormatError(
                f"{self.label} holds pickled objects, which outcore never loads; save numbers"
            )
        self.size, self.overhead = math.prod(self.shape), 2 * read_ahead(archive.location)
        self.grain = 1 if archive.is_stored(self.name) else self.size
        held = min(archive.members[self.name].file_size, DEFLATE_RATIO * archive.file.stat.size)
        if self.start + self.size * self.dtype.itemsize > held:
            raise FormatError(
                f"{self.label} claims shape {self.shape}, which its {held} bytes cannot hold; "
                "write it again"
            )

    def fingerprint(self) -> str:
        checksum = self.archive.members[self.name].CRC
        return repr((self.archive.file.fingerprint(), self.name, checksum))

    def verify(self) -> None:
        self.archive.verify(self.name)

    @contextmanager
    def reading(self, first: int = 0, skipped: int = 0) -> Iterator[Take]:
        """The elements are counted from the end of those that are `skipped`."""
        self.archive.file.check()
        start = self.start + (skipped + first) * self.dtype.itemsize
        with self.archive.open(self.name, start, is_checked=not first) as file:

            def take(count: int) -> np.ndarray:
                out = np.empty(count * self.dtype.itemsize, np.uint8)
                for first in range(0, out.size, _PIECE):
                    piece = out[first : first + _PIECE]
                    if file.readinto(piece.data) != piece.size:
                        raise EOFError(f"{self.name} is cut short")
                return out.view(self.dtype)

            yield take
        self.archive.file.check()

    def load(self) -> np.ndarray:
        with self.reading() as take:
            return take(self.size).reshape(self.shape, order="F" if self.fortran else "C")

    def load_list(self) -> list[Any]:
        """The elements of a member that describes the matrix, such as its shape."""
        if self.size * self.dtype.itemsize > KiB:
            raise FormatError(f"{self.label} has shape {self.shape}, and must be a few values")
        return self.load().ravel().tolist()


class _CoordinateRow(StoredVector):
    """One row of a member of shape (2, entries)."""

    def __init__(self, member: Member, row: int) -> None:
        if len(member.shape) != 2 or member.shape[0] != 2:
            raise FormatError(
                f"{member.label} has shape {member.shape}, and a matrix needs (2, entries); "
                "reshape the array to two dimensions and write it again"
            )
        self.member, self.row, self.label = member, row, f"{member.label}[{row}]"
        self.size, self.dtype, self.overhead = member.shape[1], member.dtype, member.overhead
        self.grain = member.grain

    def fingerprint(self) -> str:
        return self.member.fingerprint()

    def verify(self) -> None:
        self.member.verify()

    @contextmanager
    def reading(self, first: int = 0) -> Iterator[Take]:
        if self.member.fortran:
            with self.member.reading(2 * first) as take:
                yield lambda count: take(2 * count)[self.row :: 2]
        else:
            with self.member.reading(first, self.row * self.size) as take:
                yield take


@dataclass(eq=False)
class _DeflatedArray(Source):
    """A compressed member can only be read from its start, so it is one chunk."""

    member: Member

    def __post_init__(self) -> None:
        self.location, self.label = self.member.archive.location, self.member.label
        self.untracked = self.member.untracked
        self.shape, self.dtype = self.member.shape, as_dtype(self.member.dtype, self.label)

    @property
    def grain(self) -> Shape:
        return tuple(max(1, size) for size in self.shape)

    @property
    def overhead(self) -> int:
        return self.member.size * self.dtype.itemsize + self.member.overhead + 4 * _PIECE

    def fingerprint(self) -> str:
        return self.member.fingerprint()

    def read(self, region: Region, out: np.ndarray | None = None) -> np.ndarray:
        part = self.member.load()[index(region)]
        if out is None:
            return part.astype(self.dtype)
        out[...] = part
        return out


def open_npz(location: Location, key: str | None) -> Data:
    """Open the sparse matrix in a .npz file, or the plain array that `key` names."""
    archive = Archive(OpenedFile.record(location))
    keys = [name.removesuffix(".npy") for name in archive.members if name.endswith(".npy")]
    if key is None and {"data", "shape"} <= set(keys) and {"format", "fill_value"} & set(keys):
        return _open_sparse(archive, keys)
    if key is None and len(keys) == 1:
        key = keys[0]
    if key is None or key not in keys:
        raise make_key_error(location, key, keys)
    member = Member(archive, key)
    if not archive.is_stored(member.name):
        return _DeflatedArray(member)
    offset = archive.offset(member.name) + member.start
    flat = view_flat(archive.file, member.dtype, member.shape, offset, member.fortran)
    flat.verify = partial(archive.verify, member.name)
    return flat


def _open_sparse(archive: Archive, keys: list[str]) -> Data:
    location, label = archive.location, str(archive.location)
    shape, values = tuple(Member(archive, "shape").load_list()), Member(archive, "data")
    if not all(isinstance(size, int) for size in shape):
        raise FormatError(f"{label}: the shape {shape} is not whole numbers; write it again")
    if "fill_value" in keys and (fill := Member(archive, "fill_value").load_list()) != [0]:
        raise FormatError(
            f"{label} has the fill value {fill}, and sparse data is zero where nothing is "
            "stored; write it with a fill value of 0"
        )
    layout = _read_layout(archive, keys)
    if layout == "coo" and "coords" in keys:
        rows, columns = (_CoordinateRow(Member(archive, "coords"), row) for row in (0, 1))
        return Coordinates(location, label, shape, values, rows, columns)
    if layout == "coo":
        return Coordinates(location, label, shape, values, *_open_members(archive, "row", "col"))
    if layout == "dia":
        offsets = Member(archive, "offsets")
        if values.shape[:-1] != offsets.shape:
            raise FormatError(f"{label} does not have one offset a diagonal; write it again")
        diagonals = Diagonals(location, label, shape, values, offsets)
        diagonals.fortran = values.fortran
        return diagonals
    if layout in ("csr", "csc") or (layout == "bsr" and not values.fortran):
        indices, offsets = _open_members(archive, "indices", "indptr")
        block = values.shape[1:] if layout == "bsr" else (1, 1)
        axis = int(layout == "csc")
        return Compressed(location, label, shape, values, indices, offsets, axis, block)
    raise FormatError(f"{label}: outcore cannot read this {layout!r} layout; save it as CSR")


def _open_members(archive: Archive, *keys: str) -> list[Member]:
    return [Member(archive, key) for key in keys]


def _read_layout(archive: Archive, keys: list[str]) -> str:
    if "format" in keys:
        names = Member(archive, "format").load_list()
        name = "".join(n.decode("latin-1") if isinstance(n, bytes) else str(n) for n in names)
        if name != "gcxs":
            return name
    if "coords" in keys:
        return "coo"
    return "csc" if Member(archive, "compressed_axes").load_list() == [1] else "csr"
