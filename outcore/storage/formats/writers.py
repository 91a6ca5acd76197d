"""How each format's output is made from a job's tiles."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from outcore.base.dtypes import BFLOAT16
from outcore.base.errors import InvalidArgumentError, UnsupportedError
from outcore.base.regions import Shape
from outcore.storage.files.location import Location
from outcore.storage.formats.anndata.csr import write_anndata_csr
from outcore.storage.formats.annotations import Annotations
from outcore.storage.formats.exporting import thin_slabs
from outcore.storage.formats.matrix_market.write import write_matrix_market
from outcore.storage.formats.numpy.npy import npy_header
from outcore.storage.formats.numpy.npz_writing import write_sparse_npz
from outcore.storage.formats.packing import encode_fill_value
from outcore.storage.formats.tables.names import import_arrow
from outcore.storage.formats.tables.write import Headings, write_parquet, write_text
from outcore.storage.formats.zarr.joining import Appearance
from outcore.storage.formats.zarr.nodes import is_in_anndata, read_node
from outcore.storage.formats.zarr.version_2 import write_version_2
from outcore.storage.tiles import metadata
from outcore.storage.tiles.flat import FlatTiles
from outcore.storage.tiles.layout import Layout, Tiles
from outcore.storage.tiles.store import TileStore


@dataclass(frozen=True)
class Destination:
    """Where a tensor is to be saved, and what kind of tensor it is."""

    location: Location
    key: str | None  # This names the array, if the output is a group around it.
    shape: Shape
    dtype: np.dtype
    sparse: bool
    annotations: Annotations = field(default_factory=Annotations, kw_only=True)
    headings: Headings | None = field(default=None, kw_only=True)  # Only a table has them.

    @property
    def array(self) -> Location:
        """The location of the array itself."""
        return self.location / self.key if self.key else self.location

    @property
    def dims(self) -> tuple[str, ...]:
        """The names by which xarray knows the axes."""
        return self.annotations.dims or tuple(f"dim_{axis}" for axis in range(len(self.shape)))

    def describe_dense(self) -> dict[str, Any]:
        """Return the attributes of a dense array, with those that an AnnData around it wants."""
        is_element = self.annotations.is_anndata or is_in_anndata(self.location)
        encoding = {"encoding-type": "array", "encoding-version": "0.2.0"} if is_element else {}
        return {**self.annotations.attrs, **encoding}


class Writer(ABC):
    """The steps of writing one format. The output is made in the job's folder, and then moved."""

    is_store = False  # Only outcore's own store takes notes, a key and a URL.
    in_row_order = False  # If true, each tile must be a band of whole rows.
    keeps_dtype = True

    def check(self, name: str, to: Destination) -> None:  # noqa: B027
        """Refuse a tensor that the format `name` cannot hold."""

    def appearance(self, to: Destination) -> Appearance:
        """Say what a program that reads Zarr sees in the output."""
        return Appearance.FILE

    def place(self, to: Destination, folder: Location, layout: Layout, stamp: str) -> Tiles:
        """Return the place, in `folder`, to which tasks write the result's tiles."""
        return metadata.new_store(folder / to.key if to.key else folder, layout, stamp)

    @abstractmethod
    def finish(
        self, to: Destination, tiles: Any, notes: Mapping[str, Any], memory: int
    ) -> Location:
        """Complete the output from the `tiles` that `place` gave, and return where it is."""


class StoreWriter(Writer):
    """Writes outcore's Zarr store, whose chunks are the tiles themselves."""

    is_store = True

    def appearance(self, to: Destination) -> Appearance:
        if to.sparse or to.dtype == BFLOAT16:
            return Appearance.BYTES
        return Appearance.GROUP if to.key else Appearance.ARRAY

    def finish(
        self, to: Destination, tiles: TileStore, notes: Mapping[str, Any], memory: int
    ) -> Location:
        tiles.sweep()
        if to.key and to.annotations.dims is not None:
            notes = {**notes, "group": to.annotations.members}
        attributes = encode_fill_value(to.describe_dense(), to.dtype)
        metadata.finish(tiles, notes, to.annotations.dims, attributes)
        if not to.key:
            return tiles.location
        to.annotations.write_group(tiles.location.parent)
        return tiles.location.parent


@dataclass(frozen=True)
class FlatWriter(Writer):
    """Writes the elements in row order, after a .npy header or none."""

    has_header: bool
    in_row_order = True

    def check(self, name: str, to: Destination) -> None:
        if to.sparse:
            raise InvalidArgumentError(f"save: {name} is dense; call .todense(), or save to .zarr")
        if self.has_header and to.dtype == BFLOAT16:
            raise UnsupportedError("save: .npy cannot record bfloat16; save to .zarr or .bin")

    def place(self, to: Destination, folder: Location, layout: Layout, stamp: str) -> Tiles:
        return FlatTiles(folder, layout, npy_header(to.shape, to.dtype) if self.has_header else b"")

    def finish(
        self, to: Destination, tiles: FlatTiles, notes: Mapping[str, Any], memory: int
    ) -> Location:
        tiles.assemble()
        return tiles.file


class _ExportWriter(Writer):
    """Converts a finished store to another format."""

    def finish(
        self, to: Destination, tiles: TileStore, notes: Mapping[str, Any], memory: int
    ) -> Location:
        export = tiles.location.with_suffix("-export")
        export.remove()
        self._export(to, metadata.finish(tiles, notes), export, memory)
        return export

    @abstractmethod
    def _export(self, to: Destination, store: TileStore, export: Location, memory: int) -> None: ...


class Version2Writer(_ExportWriter):
    """Writes a dense array in Zarr v2."""

    def appearance(self, to: Destination) -> Appearance:
        return Appearance.VERSION_2

    def _export(self, to: Destination, store: TileStore, export: Location, memory: int) -> None:
        write_version_2(store, export, memory, to.describe_dense() | {"_ARRAY_DIMENSIONS": to.dims})


@dataclass(frozen=True)
class TableWriter(_ExportWriter):
    """Writes Parquet or, with a `delimiter`, text."""

    delimiter: str | None = None

    def check(self, name: str, to: Destination) -> None:
        import_arrow()
        if to.sparse:
            raise InvalidArgumentError(f"save: {name} is dense; call .todense(), or save to .zarr")
        if to.dtype.kind not in "biuf" or to.dtype == BFLOAT16 or to.dtype == "float16":
            raise UnsupportedError(
                f"save: {name} cannot hold {to.dtype.name}; use astype, or save to .zarr"
            )

    def _export(self, to: Destination, store: TileStore, export: Location, memory: int) -> None:
        assert to.headings is not None
        if self.delimiter:
            write_text(store, to.headings, export, memory, self.delimiter)
        else:
            write_parquet(store, to.headings, export, memory)


class _MatrixWriter(_ExportWriter):
    """Writes a format that lists a matrix's entries."""

    keeps_dtype = False

    def check(self, name: str, to: Destination) -> None:
        if len(to.shape) != 2:
            raise InvalidArgumentError(
                f"save: {name} holds a matrix, and the shape is {to.shape}; save to .zarr"
            )

    def place(self, to: Destination, folder: Location, layout: Layout, stamp: str) -> Tiles:
        # Of these formats only Matrix Market takes a dense matrix, and lists it by columns.
        return super().place(to, folder, thin_slabs(layout, by_columns=not to.sparse), stamp)


class MatrixMarketWriter(_MatrixWriter):
    """Writes Matrix Market text, compressed if the name ends in .gz."""

    def _export(self, to: Destination, store: TileStore, export: Location, memory: int) -> None:
        is_compressed = to.location.name.lower().endswith(".gz")
        write_matrix_market(store, export, memory, is_compressed, to.sparse)


class NpzWriter(_MatrixWriter):
    """Writes a sparse matrix as SciPy does."""

    def check(self, name: str, to: Destination) -> None:
        if not to.sparse:
            raise UnsupportedError(
                f"save: outcore does not write a dense tensor to {to.location.name}; use .npy"
            )

    def _export(self, to: Destination, store: TileStore, export: Location, memory: int) -> None:
        write_sparse_npz(store, export, memory)


class AnnDataWriter(_MatrixWriter):
    """Writes AnnData's CSR group, in the same version of Zarr as the group that it joins."""

    def appearance(self, to: Destination) -> Appearance:
        return Appearance.GROUP if to.key else Appearance.CSR

    def _export(self, to: Destination, store: TileStore, export: Location, memory: int) -> None:
        if to.key:
            write_anndata_csr(store, export / to.key, memory)
            to.annotations.write_group(export)
        else:
            group = read_node(to.location.resolve().parent)
            write_anndata_csr(store, export, memory, group.version if group else 3)
