"""How each format's output is made from a job's tiles."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from outcore.base.dtypes import BFLOAT16
from outcore.base.errors import InvalidArgumentError, UnsupportedError
from outcore.base.regions import Shape
from outcore.storage.files.location import Location
from outcore.storage.formats.anndata import write_anndata_csr
from outcore.storage.formats.matrix_market.write import write_matrix_market
from outcore.storage.formats.npy import npy_header
from outcore.storage.formats.npz_writing import write_sparse_npz
from outcore.storage.formats.zarr.joining import Appearance
from outcore.storage.formats.zarr.nodes import read_node
from outcore.storage.tiles import metadata
from outcore.storage.tiles.flat import FlatTiles
from outcore.storage.tiles.layout import Layout, Tiles
from outcore.storage.tiles.store import METADATA, TileStore


@dataclass(frozen=True)
class Destination:
    """Where a tensor is to be saved, and what kind of tensor it is."""

    location: Location
    key: str | None  # This names the array, if the output is a group around it.
    shape: Shape
    dtype: np.dtype
    sparse: bool

    @property
    def array(self) -> Location:
        """The location of the array itself."""
        return self.location / self.key if self.key else self.location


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
        metadata.finish(tiles, notes)
        if not to.key:
            return tiles.location
        group = {"zarr_format": 3, "node_type": "group", "attributes": {}}
        tiles.location.parent.put(METADATA, [json.dumps(group).encode()])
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
        return tiles.file


class _MatrixWriter(Writer):
    """Converts a finished store to a format that lists a matrix's entries."""

    keeps_dtype = False

    def check(self, name: str, to: Destination) -> None:
        if len(to.shape) != 2:
            raise InvalidArgumentError(
                f"save: {name} holds a matrix, and the shape is {to.shape}; save to .zarr"
            )

    def finish(
        self, to: Destination, tiles: TileStore, notes: Mapping[str, Any], memory: int
    ) -> Location:
        export = tiles.location.with_suffix("-export")
        export.remove()
        self._export(to, metadata.finish(tiles, notes), export, memory)
        return export

    @abstractmethod
    def _export(self, to: Destination, store: TileStore, export: Location, memory: int) -> None: ...


class MatrixMarketWriter(_MatrixWriter):
    """Writes Matrix Market text, compressed if the name ends in .gz."""

    def _export(self, to: Destination, store: TileStore, export: Location, memory: int) -> None:
        write_matrix_market(store, export, memory, to.location.name.lower().endswith(".gz"))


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
        return Appearance.CSR

    def _export(self, to: Destination, store: TileStore, export: Location, memory: int) -> None:
        group = read_node(to.location.resolve().parent)
        write_anndata_csr(store, export, memory, group.version if group else 3)
