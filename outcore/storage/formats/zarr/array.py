"""Zarr v2 and v3 arrays and groups that other programs wrote."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import xxhash

from outcore.base.dtypes import BFLOAT16, as_dtype
from outcore.base.errors import FormatError, IntegrityError, OutcoreError
from outcore.base.units import MiB
from outcore.storage.files.unchanged import changed
from outcore.storage.formats.chunked import ChunkedArray
from outcore.storage.formats.groups import Hierarchy, Node, child_key, label_of
from outcore.storage.formats.zarr.files import ZarrFiles
from outcore.storage.source import Data


class ZarrArray(ChunkedArray):
    def __init__(self, files: ZarrFiles, key: str) -> None:
        self.files, self.key, self.location = files, key, files.location
        self.label = label_of(files.location, key)
        self._version = 2 if files.read(child_key(key, "zarr.json")) is None else 3
        self._digest = self._metadata_digest()
        with self._library_errors(FormatError, "is not an array that zarr can read"):
            array = self._open()
            self.shape, self.chunk = tuple(array.shape), tuple(max(1, n) for n in array.chunks)
            shard = array.shards or self.chunk
        self.dtype = as_dtype(array.dtype, self.label)
        # A shard's index has 16 bytes for each of its chunks, and is decoded into a copy.
        self.bookkeeping = MiB + 48 * math.prod(shard) // math.prod(self.chunk)
        record = array.attrs.get("outcore")
        if isinstance(record, dict) and record.get("sparse"):
            raise FormatError(
                f"{self.label} is a zipped or re-chunked copy of a sparse outcore store, whose "
                "bytes are not the matrix's elements; unzip it, or open the original"
            )
        if isinstance(record, dict) and record.get("dtype") == "bfloat16" and self.dtype == "u2":
            self.dtype = BFLOAT16

    def fingerprint(self) -> str:
        self._check_unchanged()
        return xxhash.xxh3_128_hexdigest(f"{self._digest}{self.files.versions(self.key)}".encode())

    def _metadata_digest(self) -> str:
        names = ("zarr.json",) if self._version == 3 else (".zarray", ".zattrs")
        documents = (self.files.read(child_key(self.key, name)) or b"" for name in names)
        return xxhash.xxh3_128_hexdigest(b"\0".join(documents))

    def _check_unchanged(self) -> None:
        self.files.check_unchanged()
        if self._metadata_digest() != self._digest:
            raise changed(self.label)

    def _open(self) -> Any:
        from outcore.storage.formats.zarr.adapter import open_array

        return open_array(self.files, self.key, self._version)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        self._check_unchanged()
        with self._library_errors(IntegrityError, "has a chunk that cannot be decoded"):
            yield self._open()

    def _decoded(self, stored: np.ndarray) -> np.ndarray:
        if self.dtype == BFLOAT16:
            return stored.astype(np.uint16, copy=False).view(BFLOAT16)
        return stored

    @contextmanager
    def _library_errors(self, kind: type[OutcoreError], problem: str) -> Iterator[None]:
        try:
            yield
        except (OutcoreError, OSError, MemoryError):
            raise
        except Exception as error:  # each codec raises its own types
            raise kind(f"{self.label} {problem} ({error}); restore it or write it again") from None


class _ZarrGroups(Hierarchy):
    """Reads each node's own metadata: a consolidated copy can be stale, or too new for zarr."""

    def __init__(self, files: ZarrFiles) -> None:
        self.files, self.location = files, files.location

    def node(self, key: str) -> Node | None:
        if (document := self._document(key, "zarr.json")) is not None:
            return Node(document.get("node_type") == "array", document.get("attributes") or {})
        for name in (".zarray", ".zgroup"):
            if self._document(key, name) is not None:
                return Node(name == ".zarray", self._document(key, ".zattrs") or {})
        return None

    def children(self, key: str) -> list[str]:
        return self.files.children(key)

    def array(self, key: str) -> ZarrArray:
        return ZarrArray(self.files, key)

    def _document(self, key: str, name: str) -> dict[str, Any] | None:
        data = self.files.read(child_key(key, name))
        try:
            return None if data is None else dict(json.loads(data))
        except (ValueError, TypeError) as error:
            raise FormatError(
                f"{self.location}: {child_key(key, name)} is not Zarr metadata ({error}); "
                "restore it"
            ) from None


def open_zarr(files: ZarrFiles, key: str | None) -> Data:
    groups = _ZarrGroups(files)
    if groups.node("") is None and not (key and groups.node(key)):
        raise FormatError(
            f"{files.location} has no zarr.json, .zarray or .zgroup, so it is unfinished or is "
            "not Zarr; finish the job that writes it, or check the path"
        )
    return groups.open(key)
