"""Writing a dense array in Zarr v2, for a group whose readers expect that version."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from outcore.base.regions import band, boxes, index, whole
from outcore.base.units import MiB
from outcore.storage.files.location import Location
from outcore.storage.source import Source

_CHUNK_BYTES = 4 * MiB


def write_version_2(
    source: Source, folder: Location, memory: int, attributes: Mapping[str, Any]
) -> None:
    """Copy `source`, a chunk at a time. Writing a chunk holds about four copies of it."""
    import zarr

    elements = max(1, min(_CHUNK_BYTES, memory // 6) // source.dtype.itemsize)
    chunk = band(source.shape, elements, source.grain)
    compressor: Any = {"id": "zstd", "level": 1, "checksum": True}
    array = zarr.create_array(
        folder.path,
        shape=source.shape,
        dtype=source.dtype,
        chunks=tuple(max(1, size) for size in chunk),
        compressors=compressor,
        fill_value=None,  # xarray would take any other value for a missing one.
        attributes=dict(attributes),
        zarr_format=2,
        config={"write_empty_chunks": True},
    )
    for region in boxes(whole(source.shape), chunk):
        array[index(region)] = source.read(region)
