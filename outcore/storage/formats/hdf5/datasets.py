"""HDF5 datasets, and with them .h5ad files."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import Any

import numpy as np

from outcore.base import buffers
from outcore.base.dtypes import as_dtype
from outcore.base.errors import FormatError, MissingExtraError, MissingFileError
from outcore.base.extras import require
from outcore.base.regions import Region, Shape, band, extent
from outcore.base.units import KiB, MiB
from outcore.storage.files.location import Location
from outcore.storage.files.ranged_file import open_ranged, read_ahead
from outcore.storage.files.unchanged import OpenedFile
from outcore.storage.formats.chunked import ChunkedArray
from outcore.storage.formats.flat import LOCAL, FlatFile, view_flat
from outcore.storage.formats.groups import Hierarchy, Item, child_key, label_of
from outcore.storage.formats.hdf5.parts import Parts
from outcore.storage.formats.hdf5.plain_chunks import ChunkOffsets
from outcore.storage.source import Data, check_shape

_TEN_X = "barcodes", "data", "indices", "indptr", "shape"


@contextmanager
def open_file(location: Location, size: int) -> Iterator[Any]:
    """Open a file of `size` bytes with h5py, and turn HDF5's errors into outcore's."""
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
    """A dataset, whose file h5py opens anew for each read, unless it is uncompressed."""

    location: Location

    def __init__(self, file: OpenedFile, key: str, opened: Any) -> None:
        self.file, self.location, self.key = file, file.location, key
        self.label, dataset = label_of(file.location, key), opened[key]
        if dataset.shape is None:
            raise FormatError(f"{self.label} is a dataset with no shape; choose another key")
        self.shape, self.dtype = dataset.shape, as_dtype(self._choose_dtype(dataset), self.label)
        check_shape(self.shape, self.dtype, self.label)
        self.chunk = dataset.chunks or band(self.shape, KiB // self.dtype.itemsize)
        if dataset.chunks is None:
            self.chunks_at_once = 2**11
        self.bookkeeping = MiB + 2 * read_ahead(file.location)
        self.parts = Parts(dataset, opened, self.label, file.location.is_local)
        self.untracked = file.untracked or self.parts.untracked
        self.is_netcdf = "_NCProperties" in opened.attrs
        self._plain = self._find_plain(dataset, opened)

    def _find_plain(self, dataset: Any, opened: Any) -> FlatFile | ChunkOffsets | None:
        """Find where uncompressed values lie, since h5py reads on one thread at a time."""
        from h5py import h5t

        stored, offset = dataset.dtype, dataset.id.get_offset()
        is_here = self.location.is_local and dataset.file.filename == opened.filename
        # NumPy has no dtype for some of HDF5's numbers, such as those with padding bits.
        is_plain = stored.kind in "iuf" and dataset.id.get_type() == h5t.py_create(stored)
        if not is_here or not is_plain or self.untracked or stored.newbyteorder("=") != self.dtype:
            return None
        if dataset.chunks:
            return ChunkOffsets.describe(self.file, dataset)
        is_whole = offset is not None and 0 < dataset.id.get_storage_size() == dataset.nbytes
        return view_flat(self.file, stored, self.shape, offset) if is_whole else None

    @property
    def _chunk_offsets(self) -> ChunkOffsets | None:
        is_whole = isinstance(self._plain, ChunkOffsets) and self._plain.shape == self.shape
        return self._plain if is_whole else None  # type: ignore[return-value]

    @property
    def grain(self) -> Shape:
        return self._chunk_offsets.grain if self._chunk_offsets else self.chunk

    @property
    def overhead(self) -> int:
        return LOCAL.window if self._chunk_offsets else super().overhead

    def read(self, region: Region, out: np.ndarray | None = None) -> np.ndarray:
        if self._plain is None or self._plain.shape != self.shape:
            return super().read(region, out)
        return self._plain.read(
            region, buffers.empty(extent(region), self.dtype) if out is None else out
        )

    def _choose_dtype(self, dataset: Any) -> Any:
        return dataset.dtype

    def read_attributes(self) -> dict[str, Any]:
        """Read the attributes. Texts and single numbers come as NetCDF's libraries give them."""
        self.file.check()
        with open_file(self.location, self.file.stat.size) as opened:
            attributes = opened[self.key].attrs
            return {name: _read_attribute(attributes, name) for name in attributes}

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
            with open_file(self.location, self.file.stat.size) as opened:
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


def _read_attribute(attributes: Any, name: str) -> Any:
    try:
        value = attributes[name]
    except (OSError, TypeError):  # h5py cannot read every type that HDF5 has.
        return None
    if isinstance(value, np.ndarray) and value.shape == (1,):
        value = value[0]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


class Hdf5Field(Hdf5Dataset):
    """One field of a dataset of records. AnnData before 0.7 kept obsm and its tables so."""

    def __init__(self, file: OpenedFile, key: str, field: str, opened: Any) -> None:
        self.field = field
        super().__init__(file, key, opened)
        records, inner = opened[key].dtype, opened[key].dtype[field].shape
        self.label = label_of(file.location, child_key(key, field))
        self.shape, self.chunk = (*self.shape, *inner), (*self.chunk, *inner)
        self.bookkeeping += 3 * math.prod(opened[key].chunks or ()) * records.itemsize

    def _choose_dtype(self, dataset: Any) -> Any:
        return dataset.dtype[self.field].base

    def read_attributes(self) -> dict[str, Any]:
        return {}

    def fingerprint(self) -> str:
        return repr((super().fingerprint(), self.field))

    def _select(self, array: Any, cuts: tuple[Any, ...]) -> Any:
        return array.fields(self.field)[cuts[: array.ndim]][(..., *cuts[array.ndim :])]


class Hdf5Groups(Hierarchy):
    """The groups of an open file. A dataset of records counts as a group of its fields."""

    def __init__(self, file: OpenedFile, opened: Any) -> None:
        self.location, self.file, self.opened = file.location, file, opened

    def find(self, key: str) -> Item | None:
        import h5py

        try:
            found = self.opened.get(key or "/")
        except RuntimeError:  # The links form a cycle, and so lead to nothing.
            return None
        if isinstance(found, h5py.Dataset):
            return Item(found.dtype.names is None, found.attrs)
        if not isinstance(found, h5py.Group):
            return Item(True, {}) if self._is_field(key) else None
        if all(name in found for name in _TEN_X) and found["shape"].shape == (2,):
            # Cell Ranger's CSC matrix of genes by cells is the CSR matrix of cells by genes.
            return Item(False, {"encoding-type": "csr_matrix", "shape": found["shape"][:][::-1]})
        return Item(False, found.attrs)

    def _is_field(self, key: str) -> bool:
        parent, _, name = key.rpartition("/")
        return bool(parent) and name in _list_fields(self.opened.get(parent))

    def children(self, key: str) -> list[str]:
        found = self.opened[key or "/"]
        return [name for name in _list_fields(found) or found if isinstance(name, str)]

    def open(self, key: str | None) -> Data:
        old_key = (key or "").replace("raw/", "raw.", 1)  # AnnData before 0.7 had no group `raw`.
        return super().open(old_key if key and not self.find(key) and self.find(old_key) else key)

    def open_array(self, key: str) -> Hdf5Dataset:
        if self._is_field(key):
            parent, _, field = key.rpartition("/")
            return Hdf5Field(self.file, parent, field, self.opened)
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
            if self.find(path) is None or hasattr(self.opened.get(path), "dtype"):
                return


def _list_fields(found: Any) -> tuple[str, ...]:
    return getattr(getattr(found, "dtype", None), "names", None) or ()


def open_hdf5(location: Location, key: str | None) -> Data:
    """Open the dataset or the sparse group that `key` names in an HDF5 file."""
    file = OpenedFile.record(location)
    with open_file(location, file.stat.size) as opened:
        return Hdf5Groups(file, opened).open(key)
