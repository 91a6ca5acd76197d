"""HDF5 datasets, and with them .h5ad files."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from outcore.base.dtypes import as_dtype
from outcore.base.errors import FormatError, OutcoreError
from outcore.base.extras import require
from outcore.base.regions import band
from outcore.base.units import KiB, MiB
from outcore.storage.files.local import LocalLocation
from outcore.storage.files.location import Location, Stat
from outcore.storage.files.ranged_file import open_ranged, read_ahead
from outcore.storage.files.unchanged import check_unchanged
from outcore.storage.formats.chunked import ChunkedArray
from outcore.storage.formats.groups import Hierarchy, Node, label_of
from outcore.storage.source import Data


@contextmanager
def _open_file(location: Location, size: int) -> Iterator[Any]:
    h5py = require("h5py", "hdf5", f"Opening {location}")
    with ExitStack() as stack:
        local = isinstance(location, LocalLocation)
        handle = location.path if local else stack.enter_context(open_ranged(location, size))
        try:
            # Whole chunks are read once each, so a chunk cache would only take memory.
            yield stack.enter_context(h5py.File(handle, "r", rdcc_nbytes=0))
        except OSError as error:
            # HDF5's own complaints are plain OSErrors; the system's have a number or a subclass.
            if isinstance(error, OutcoreError) or error.errno or type(error) is not OSError:
                raise
            raise FormatError(
                f"{location} cannot be read as HDF5 ({error}); check that the file is complete"
            ) from None


class Hdf5Dataset(ChunkedArray):
    location: Location

    def __init__(self, location: Location, stat: Stat, key: str, dataset: Any) -> None:
        self.location, self.stat, self.key = location, stat, key
        self.label = label_of(location, key)
        if dataset.shape is None:
            raise FormatError(f"{self.label} is a dataset with no shape; choose another key")
        self.shape, self.dtype = dataset.shape, as_dtype(dataset.dtype, self.label)
        self.chunk = dataset.chunks or band(self.shape, KiB // self.dtype.itemsize)
        if dataset.chunks is None:
            self.chunks_at_once = 2**11
        self.bookkeeping = MiB + 2 * read_ahead(location)

    def fingerprint(self) -> str:
        check_unchanged(self.location, self.stat)
        return repr((tuple(self.stat), self.key))

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        check_unchanged(self.location, self.stat)
        with _open_file(self.location, self.stat.size) as file:
            yield file[self.key]


class _Hdf5Groups(Hierarchy):
    def __init__(self, location: Location, stat: Stat, file: Any) -> None:
        self.location, self.file, self.stat = location, file, stat

    def node(self, key: str) -> Node | None:
        import h5py

        found = self.file.get(key or "/")
        if not isinstance(found, h5py.Dataset | h5py.Group):
            return None
        return Node(isinstance(found, h5py.Dataset), found.attrs)

    def children(self, key: str) -> list[str]:
        return list(self.file[key or "/"])

    def array(self, key: str) -> Hdf5Dataset:
        return Hdf5Dataset(self.location, self.stat, key, self.file[key])


def open_hdf5(location: Location, key: str | None) -> Data:
    stat = location.stat()
    with _open_file(location, stat.size) as file:
        return _Hdf5Groups(location, stat, file).open(key)
