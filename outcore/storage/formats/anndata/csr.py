"""Writing AnnData's CSR group within a memory budget."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from outcore.storage.files.location import Location
from outcore.storage.formats.exporting import count_capacity, describe_csr, read_csr
from outcore.storage.tiles.store import TileStore

_CHUNK = 2**18


def write_anndata_csr(
    store: TileStore, folder: Location, memory: int, version: Literal[2, 3] = 3
) -> None:
    """Write AnnData's CSR group, in Zarr of that `version`. A dense store's zeros are left out."""
    import zarr

    capacity = count_capacity(store, memory)
    chunk, vectors = min(capacity // 2, _CHUNK), describe_csr(store, capacity)
    group = zarr.create_group(folder.path, zarr_format=version, overwrite=True)
    arrays = {name: _create_vector(group, name, *each, chunk) for name, each in vectors.items()}
    held = {name: np.empty(0, array.dtype) for name, array in arrays.items()}
    written = dict.fromkeys(arrays, 0)
    for name, part in read_csr(store, capacity):
        array, start = arrays[name], written[name]
        part = np.concatenate([held[name], part], dtype=array.dtype)
        # Only whole chunks are written, so that none is read back and compressed again.
        ready = len(part) if start + len(part) == array.size else len(part) // chunk * chunk
        if ready:
            array[start : start + ready] = part[:ready]
        held[name], written[name] = part[ready:].copy(), start + ready
    group.attrs.update(
        {
            "encoding-type": "csr_matrix",
            "encoding-version": "0.1.0",
            "shape": [int(size) for size in store.shape],
        }
    )


def _create_vector(group: Any, name: str, size: int, dtype: np.dtype, chunk: int) -> Any:
    from zarr.codecs import Crc32cCodec, ZstdCodec

    version_2 = {"id": "zstd", "level": 1, "checksum": True}
    version_3 = [ZstdCodec(level=1), Crc32cCodec()]
    return group.create_array(
        name,
        shape=(size,),
        dtype=dtype,
        chunks=(max(1, min(size, chunk)),),
        compressors=version_2 if group.metadata.zarr_format == 2 else version_3,
        config={"write_empty_chunks": True},
    )
