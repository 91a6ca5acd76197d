"""HDF5 datasets, and with them .h5ad files."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import Any

from outcore.base.dtypes import as_dtype
from outcore.base.errors import FormatError, MissingExtraError, MissingFileError
from outcore.base.extras import require
from outcore.base.regions import band
from outcore.base.units import KiB, MiB
from outcore.storage.files.location import Location
from outcore.storage.files.ranged_file import open_ranged, read_ahead
from outcore.storage.files.unchanged import OpenedFile
from outcore.storage.formats.chunked import ChunkedArray
from outcore.storage.formats.groups import Hierarchy, Item, child_key, label_of
from outcore.storage.formats.hdf5_parts import Parts
from outcore.storage.source import Data, check_shape


@contextmanager
def _open_file(location: Location, size: int) -> Iterator[Any]:
    h5py = require("h5py", "hdf5", f"Opening {location}")
    with ExitStack() as stack:
        local = location.is_local
        handle = location.path if local else stack.enter_context(open_ranged(location, size))
        try:
            # Whole chunks are read once each, so a chunk cache would only take memory.
            yield stack.enter_context(h5py.File(handle, "r", rdcc_nbytes=0))
        except (OSError, RuntimeError, KeyError) as error:
            # An OSError from the system has a number or a subclass, and one from HDF5 has neither.
            if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
                raise
            raise FormatError(
                f"{location} cannot be read as HDF5 ({error}); check that the file is complete"
            ) from None


class Hdf5Dataset(ChunkedArray):
    """A dataset, whose file is opened anew for each read."""

    location: Location

    def __init__(self, file: OpenedFile, key: str, opened: Any) -> None:
        self.file, self.location, self.key = file, file.location, key
        self.label, dataset = label_of(file.location, key), opened[key]
        if dataset.shape is None:
            raise FormatError(f"{self.label} is a dataset with no shape; choose another key")
        self.shape, self.dtype = dataset.shape, as_dtype(dataset.dtype, self.label)
        check_shape(self.shape, self.dtype, self.label)
        self.chunk = dataset.chunks or band(self.shape, KiB // self.dtype.itemsize)
        if dataset.chunks is None:
            self.chunks_at_once = 2**11
        self.bookkeeping = MiB + 2 * read_ahead(file.location)
        self.parts = Parts(dataset, opened, self.label, file.location.is_local)
        self.doubt = file.doubt or self.parts.doubt

    def fingerprint(self) -> str:
        return repr((self.file.fingerprint(), self.key, *self.parts.fingerprint()))

    def count_written(self) -> int:
        with self._open_checked() as dataset:
            if dataset.chunks:
                return dataset.id.get_num_chunks() * math.prod(dataset.chunks)
            return dataset.size if dataset.is_virtual or dataset.id.get_storage_size() else 0

    @contextmanager
    def _open_checked(self) -> Iterator[Any]:
        self.file.check()
        self.parts.check()
        try:
            with _open_file(self.location, self.file.stat.size) as opened:
                self.parts.load_filters()
                yield opened[self.key]
        except FormatError:
            self.file.check()
            self.parts.check()
            if missing := self.parts.load_filters():
                raise MissingExtraError(
                    f"{self.label} is compressed with HDF5 filter {missing[0]}, which h5py lacks. "
                    "For Zstd, Blosc, LZ4 and the like, run `pip install hdf5plugin` here and on "
                    "every worker; for other filters, set HDF5_PLUGIN_PATH"
                ) from None
            raise


class _Hdf5Groups(Hierarchy):
    def __init__(self, file: OpenedFile, opened: Any) -> None:
        self.location, self.file, self.opened = file.location, file, opened

    def find(self, key: str) -> Item | None:
        import h5py

        try:
            found = self.opened.get(key or "/")
        except RuntimeError:  # The links form a cycle, and so lead to nothing.
            return None
        if not isinstance(found, h5py.Dataset | h5py.Group):
            return None
        return Item(isinstance(found, h5py.Dataset), found.attrs)

    def children(self, key: str) -> list[str]:
        return [name for name in self.opened[key or "/"] if isinstance(name, str)]

    def open_array(self, key: str) -> Hdf5Dataset:
        return Hdf5Dataset(self.file, key, self.opened)

    def explain_absence(self, key: str) -> None:
        import h5py

        for path in accumulate(key.split("/"), child_key):
            link = self.opened.get(path, getlink=True)
            if isinstance(link, h5py.ExternalLink) and self.find(path) is None:
                raise MissingFileError(
                    f"{label_of(self.location, path)} is a link to {link.path!r} in "
                    f"{link.filename}, which cannot be opened; restore that file"
                )
            if (item := self.find(path)) is None or item.is_array:
                return


def open_hdf5(location: Location, key: str | None) -> Data:
    """Open the dataset or the sparse group that `key` names in an HDF5 file."""
    file = OpenedFile.record(location)
    with _open_file(location, file.stat.size) as opened:
        return _Hdf5Groups(file, opened).open(key)
