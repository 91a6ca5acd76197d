"""Writing SciPy's sparse .npz within a memory budget."""

from __future__ import annotations

import zipfile
from collections.abc import Iterable

import numpy as np

from outcore.base.dtypes import widen
from outcore.base.regions import Shape
from outcore.storage.files.location import Location
from outcore.storage.formats.anndata.csr import count_offsets
from outcore.storage.formats.exporting import entry_capacity, read_entries
from outcore.storage.formats.numpy.npy import npy_header
from outcore.storage.source import Source
from outcore.storage.tiles.sparse import index_dtype
from outcore.storage.triplets.sort import sort_on_disk
from outcore.storage.triplets.spill import steps


def write_sparse_npz(source: Source, path: Location, memory: int) -> None:
    """Write a source as `scipy.sparse.save_npz` writes an uncompressed CSR array."""
    capacity, shape = entry_capacity(source, memory, "A .npz file"), source.shape
    entries, dtype = read_entries(source, capacity), widen(source.dtype)
    with (
        sort_on_disk(entries, shape, dtype, path.parent.path, capacity, source.label) as spill,
        zipfile.ZipFile(path.path, "w") as archive,
    ):

        def write(name: str, sizes: Shape, kind: np.dtype, parts: Iterable[np.ndarray]) -> None:
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                member.write(npy_header(sizes, kind))
                for part in parts:
                    member.write(part.astype(kind, copy=False).tobytes())

        # SciPy copies both index arrays unless they have one type.
        width, spans = index_dtype(max(*shape, spill.size)), [*steps(range(spill.size), capacity)]
        write("data", (spill.size,), dtype, map(spill.values.read, spans))
        write("indices", (spill.size,), width, map(spill.columns.read, spans))
        bands = steps(range(shape[0] + 1), capacity)
        write("indptr", (shape[0] + 1,), width, (count_offsets(spill, b, capacity) for b in bands))
        for name, value in {"format": b"csr", "shape": shape, "_is_array": True}.items():
            array = np.array(value)
            write(name, array.shape, array.dtype, [array])
