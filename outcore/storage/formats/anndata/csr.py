"""Writing AnnData's CSR group within a memory budget."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from outcore.base.dtypes import widen
from outcore.storage.files.location import Location
from outcore.storage.formats.exporting import entry_capacity, read_entries
from outcore.storage.source import Source
from outcore.storage.tiles.sparse import index_dtype
from outcore.storage.triplets.sort import sort_on_disk
from outcore.storage.triplets.spill import Spill, steps

_CHUNK = 2**18


def write_anndata_csr(
    source: Source, folder: Location, memory: int, version: Literal[2, 3] = 3
) -> None:
    """Write AnnData's CSR group, in Zarr of that `version`. A dense source's zeros are left out."""
    import zarr

    capacity = entry_capacity(source, memory, "AnnData's CSR group")
    chunk = min(capacity, _CHUNK)
    entries = read_entries(source, capacity)
    folder.make_folder()
    with sort_on_disk(
        entries, source.shape, widen(source.dtype), folder.path, capacity, source.label
    ) as spill:
        group = zarr.create_group(folder.path, zarr_format=version, overwrite=True)
        # SciPy copies both index arrays unless they have one type.
        width = index_dtype(max(*source.shape, spill.size))
        data = _create_vector(group, "data", spill.size, spill.dtype, chunk)
        indices = _create_vector(group, "indices", spill.size, width, chunk)
        for span in steps(range(spill.size), chunk):
            data[span.start : span.stop] = spill.values.read(span)
            indices[span.start : span.stop] = spill.columns.read(span)
        indptr = _create_vector(group, "indptr", source.shape[0] + 1, width, chunk)
        for rows in steps(range(source.shape[0] + 1), chunk):
            indptr[rows.start : rows.stop] = count_offsets(spill, rows, capacity)
    group.attrs.update(
        {
            "encoding-type": "csr_matrix",
            "encoding-version": "0.1.0",
            "shape": [int(size) for size in source.shape],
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


def count_offsets(spill: Spill, rows: range, capacity: int) -> np.ndarray:
    """Count the entries that come before each of `rows`."""
    entries = spill.row_span(rows)
    counts = np.zeros(len(rows), np.int64)
    for span in steps(entries, capacity):
        counts += np.bincount(spill.rows.read(span) - rows.start, minlength=len(rows))
    return entries.start + counts.cumsum() - counts
