"""Writing SciPy's sparse .npz within a memory budget."""

from __future__ import annotations

import shutil
import tempfile
import zipfile
from typing import IO

import numpy as np

from outcore.storage.files.location import Location
from outcore.storage.formats.exporting import count_capacity, describe_csr, read_csr
from outcore.storage.formats.numpy.npy import npy_header
from outcore.storage.tiles.shards import as_bytes
from outcore.storage.tiles.store import TileStore


def write_sparse_npz(store: TileStore, path: Location, memory: int) -> None:
    """Write a matrix as `scipy.sparse.save_npz` writes an uncompressed CSR array."""
    capacity = count_capacity(store, memory)
    vectors = describe_csr(store, capacity)
    with (
        zipfile.ZipFile(path.path, "w") as archive,
        # An archive takes one member at a time, so the later ones wait in nameless files.
        tempfile.TemporaryFile(dir=path.parent.path) as indices,
        tempfile.TemporaryFile(dir=path.parent.path) as indptr,
    ):

        def create(name: str) -> IO[bytes]:
            return archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True)

        with create("data") as data:
            files: dict[str, IO[bytes]] = {"data": data, "indices": indices, "indptr": indptr}
            for name, (size, dtype) in vectors.items():
                files[name].write(npy_header((size,), dtype))
            for name, part in read_csr(store, capacity):
                files[name].write(as_bytes(part.astype(vectors[name][1], copy=False)).data)
        for name in ("indices", "indptr"):
            files[name].seek(0)
            with create(name) as member:
                shutil.copyfileobj(files[name], member)
        for name, value in {"format": b"csr", "shape": store.shape, "_is_array": True}.items():
            with create(name) as member:
                np.save(member, np.array(value))
