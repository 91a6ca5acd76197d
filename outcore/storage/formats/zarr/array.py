"""Zarr v2 and v3 arrays and groups that other programs wrote."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
import xxhash

from outcore.base import buffers
from outcore.base.dtypes import BFLOAT16, as_dtype
from outcore.base.errors import (
    FormatError,
    IntegrityError,
    InvalidArgumentError,
    OutcoreError,
    UnsupportedError,
)
from outcore.base.regions import Region, extent
from outcore.base.units import MiB
from outcore.storage.files.location import JOB_SUFFIX
from outcore.storage.files.unchanged import make_change_error
from outcore.storage.formats.chunked import ChunkedArray
from outcore.storage.formats.groups import Hierarchy, Item, child_key, label_of
from outcore.storage.formats.packing import decode_fill_value
from outcore.storage.formats.zarr.files import FolderFiles, ZarrFiles
from outcore.storage.formats.zarr.nodes import ZarrNode, parse_node
from outcore.storage.formats.zarr.plain_chunks import PlainChunks
from outcore.storage.source import Data, check_shape
from outcore.storage.tiles.metadata import find_record, parse_document


class ZarrArray(ChunkedArray):
    """An array that zarr decodes. Its chunks may change between runs, but not its metadata."""

    def __init__(self, files: ZarrFiles, key: str) -> None:
        self.files, self.key, self.location = files, key, files.location
        self.label = label_of(files.location, key)
        self._version = 2 if files.read(child_key(key, "zarr.json")) is None else 3
        self._digest = self._hash_metadata()
        with self._translate_errors(FormatError, "is not an array that zarr can read"):
            array = self._open()
            self.shape, self.chunk = tuple(array.shape), tuple(max(1, n) for n in array.chunks)
            shard, record = array.shards or self.chunk, find_record(array.attrs)
            if 0 in (*shard, *array.chunks) and 0 not in self.shape:
                raise ValueError("its chunks are empty")
            is_local_folder = isinstance(files, FolderFiles) and files.location.is_local
            folder = files.location / key if key else files.location
            self._plain = PlainChunks.describe(folder, array) if is_local_folder else None
        self.dtype, self._per_file = as_dtype(array.dtype, self.label), math.prod(shard)
        check_shape(self.shape, self.dtype, self.label)
        # A shard's index has 16 bytes for each of its chunks, and is decoded into a copy.
        self.bookkeeping = MiB + 48 * math.prod(shard) // math.prod(self.chunk)
        if record and (record.get("sparse") or "fields" in record):
            raise FormatError(
                f"{self.label} is a zipped or re-chunked copy of a sparse outcore store, whose "
                "bytes are not the matrix's elements; unzip it, or open the original"
            )
        if record and record.get("dtype") == "bfloat16" and self.dtype == "u2":
            self.dtype, self._plain = as_dtype(BFLOAT16, self.label), None

    def read(self, region: Region, out: np.ndarray | None = None) -> np.ndarray:
        if self._plain is None:
            return super().read(region, out)
        out = buffers.empty(extent(region), self.dtype) if out is None else out
        with self._decoding():
            self._plain.read(region, out)
        return out

    def fingerprint(self) -> str:
        self._check_unchanged()
        return xxhash.xxh3_128_hexdigest(f"{self._digest}{self.files.versions(self.key)}".encode())

    @cached_property
    def untracked(self) -> str | None:  # type: ignore[override]
        return self.files.find_untracked(self.key)

    def read_attributes(self) -> dict[str, Any]:
        """Read the attributes, with the `_FillValue` that xarray would find."""
        with self._open_checked() as array:
            attributes, fill = dict(array.attrs), array.metadata.fill_value
        # In this version of Zarr, xarray masks the array's own fill value.
        if self._version == 2 and "_ARRAY_DIMENSIONS" in attributes and fill is not None:
            attributes["_FillValue"] = fill
        return decode_fill_value(attributes)

    def count_written(self) -> int:
        return self.files.count_files(self.key) * self._per_file

    def _hash_metadata(self) -> str:
        names = ("zarr.json",) if self._version == 3 else (".zarray", ".zattrs")
        documents = (self.files.read(child_key(self.key, name)) or b"" for name in names)
        return xxhash.xxh3_128_hexdigest(b"\0".join(documents))

    def _check_unchanged(self) -> None:
        self.files.check_unchanged()
        if self._hash_metadata() != self._digest:
            raise make_change_error(self.label)

    def _open(self) -> Any:
        from outcore.storage.formats.zarr.adapter import open_array

        return open_array(self.files, self.key, self._version)

    @contextmanager
    def _open_checked(self) -> Iterator[Any]:
        with self._decoding():
            yield self._open()

    def _decoding(self) -> AbstractContextManager[None]:
        self._check_unchanged()
        return self._translate_errors(IntegrityError, "has a chunk that cannot be decoded")

    def _decode(self, stored: np.ndarray) -> np.ndarray:
        if self.dtype == BFLOAT16:
            return stored.astype(np.uint16, copy=False).view(self.dtype)
        return stored

    @contextmanager
    def _translate_errors(self, kind: type[OutcoreError], problem: str) -> Iterator[None]:
        try:
            yield
        except (OutcoreError, OSError, MemoryError):
            raise
        except Exception as error:  # Each codec raises its own types.
            raise kind(f"{self.label} {problem} ({error}); restore it or write it again") from None


def _list_keys(mapping: Any) -> list[str]:
    return list(mapping) if isinstance(mapping, dict) else []


class ZarrGroups(Hierarchy):
    """Each item's own metadata is read, since a consolidated copy can be stale."""

    def __init__(self, files: ZarrFiles) -> None:
        self.files, self.location = files, files.location

    def find(self, key: str) -> Item | None:
        if (node := self._read_node(key)) is None:
            return None
        names = [name for name in node.dimensions if isinstance(name, str)]
        return Item(node.is_array, node.attributes, names, node.is_named_scalar)

    def children(self, key: str) -> list[str]:
        names = [name for name in self.files.children(key) if not name.endswith(JOB_SUFFIX)]
        return names or self._list_consolidated(key)

    def _list_consolidated(self, key: str) -> list[str]:
        """Find the names below `key` in the root's consolidated metadata, as a web server needs."""
        root = self._read_document("", "zarr.json")
        holder = (
            root.get("consolidated_metadata") if root else self._read_document("", ".zmetadata")
        )
        paths = holder.get("metadata") if isinstance(holder, dict) else None
        prefix = child_key(key, "")
        below = (path[len(prefix) :] for path in _list_keys(paths) if path.startswith(prefix))
        return sorted({name.partition("/")[0] for name in below if not name.startswith(".")})

    def explain_absence(self, key: str) -> None:
        if key == "X" and not self.location.is_local and not self.children(""):
            raise InvalidArgumentError(
                f"{self.location} needs a key, and cannot be listed; give an array's name"
            )

    def open_array(self, key: str) -> ZarrArray:
        if (node := self._read_node(key)) and node.dtype == "bfloat16":
            raise UnsupportedError(
                f"{label_of(self.location, key)} has the dtype bfloat16, which the zarr library "
                "cannot read; convert it to float32 with the program that wrote it"
            )
        return ZarrArray(self.files, key)

    def _read_node(self, key: str) -> ZarrNode | None:
        return parse_node(self.location, partial(self._read_document, key))

    def _read_document(self, key: str, name: str) -> dict[str, Any] | None:
        data = self.files.read(child_key(key, name))
        where = f"{self.location}/{child_key(key, name)}"
        return None if data is None else parse_document(data, where, FormatError)


def open_zarr(files: ZarrFiles, key: str | None) -> Data:
    """Open the array or the sparse group that `key` names in a Zarr hierarchy."""
    groups = ZarrGroups(files)
    if groups.find("") is None and not (key and groups.find(key)):
        raise FormatError(
            f"{files.location} has no zarr.json, .zarray or .zgroup, so it is unfinished or is "
            "not Zarr; finish the job that writes it, or check the path"
        )
    return groups.open(key)
