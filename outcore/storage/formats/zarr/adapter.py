"""Read-only access for zarr to `ZarrFiles`. Importing this module imports zarr.

zarr's own ZipStore cannot open a URL, and checks no CRC when it reads a part of a shard.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any, NoReturn

import zarr
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store

from outcore.storage.formats.zarr.files import ZarrFiles


def open_array(files: ZarrFiles, key: str, version: Any) -> Any:
    """Open the array at `key` with zarr."""
    return zarr.open_array(_ReadOnlyStore(files), path=key, mode="r", zarr_format=version)


class _ReadOnlyStore(Store):
    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, files: ZarrFiles) -> None:
        super().__init__(read_only=True)
        self.files = files

    def __eq__(self, other: object) -> bool:
        return self is other

    def __repr__(self) -> str:
        return str(self.files.location)

    async def get(self, key: str, prototype: Any, byte_range: ByteRequest | None = None) -> Any:
        data = await asyncio.to_thread(self.files.read, key, _as_slice(byte_range))
        return None if data is None else prototype.buffer.from_bytes(data)

    async def get_partial_values(
        self, prototype: Any, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Any]:
        return [await self.get(key, prototype, part) for key, part in key_ranges]

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(f"{self} is open only to read chunks")

    exists = set = delete = list = list_prefix = list_dir = _refuse


def _as_slice(request: ByteRequest | None) -> slice:
    if request is None:
        return slice(None)
    if isinstance(request, RangeByteRequest):
        return slice(request.start, request.end)
    return slice(
        request.offset if isinstance(request, OffsetByteRequest) else -request.suffix, None
    )


class NamedArrays(_ReadOnlyStore):
    """Lists only the arrays `names`, so that nothing else in a group disturbs xarray."""

    supports_listing = True

    def __init__(self, files: ZarrFiles, names: Sequence[str]) -> None:
        super().__init__(files)
        self.names = names

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:  # type: ignore[override]
        for name in self.names:
            yield name
