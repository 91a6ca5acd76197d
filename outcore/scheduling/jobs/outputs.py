"""The formats that a job can write, each made in the job's folder and then moved into place."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from outcore.base.dtypes import BFLOAT16
from outcore.base.errors import InvalidArgumentError, UnsupportedError
from outcore.graph.array.views import dense
from outcore.graph.core.lowering import Planner
from outcore.graph.core.materialize import in_row_order
from outcore.graph.core.node import Node, Stage
from outcore.scheduling.jobs.identity import digest
from outcore.scheduling.planning.lower import own_stage
from outcore.storage.files.local import LocalLocation
from outcore.storage.files.location import Location
from outcore.storage.formats import exporting
from outcore.storage.formats.matrix_market.read import MatrixMarket
from outcore.storage.formats.npy import npy_header, open_flat, open_npy
from outcore.storage.formats.registry import open_data
from outcore.storage.source import Data
from outcore.storage.tiles import metadata
from outcore.storage.tiles.flat import FlatTiles
from outcore.storage.tiles.layout import Tiles
from outcore.storage.tiles.store import METADATA, TileStore

FORMATS = ("zarr", "npy", "bin", "mtx", "anndata")
_SUFFIXES = {".npy": "npy", ".bin": "bin", ".mtx": "mtx", ".mtx.gz": "mtx"}
_READ_ONLY_SUFFIXES = (".npz", ".h5ad", ".h5", ".hdf5", ".hdf", ".mm", ".zip", ".gz", ".csv")
_BUCKET = re.compile(r"(s3a?|gc?s|az|abfss?)://[^/]*")
_MARK = "user.outcore.job"


@dataclass(frozen=True)
class Output:
    location: Location
    format: str
    key: str | None  # the array's name, if the store is a group

    @property
    def array(self) -> Location:
        return self.location / self.key if self.key else self.location

    def stage(self, planner: Planner, root: Node) -> Stage:
        flat = self.format in ("npy", "bin")
        return in_row_order(planner, dense(root)) if flat else own_stage(planner, root)

    def place(self, folder: Location, stage: Stage, job: str) -> Tiles:
        if self.format not in ("npy", "bin"):
            return metadata.new_store(folder / self.key if self.key else folder, stage.layout, job)
        assert isinstance(folder, LocalLocation)
        header = npy_header(stage.shape, stage.dtype) if self.format == "npy" else b""
        return FlatTiles(folder, stage.layout, header)

    def finish(self, place: Tiles, notes: Mapping[str, Any], memory: int) -> Location:
        """Complete the output, and say where it is."""
        if isinstance(place, FlatTiles):
            return _marked(place.file, notes["job"]["id"])
        assert isinstance(place, TileStore)
        place.sweep()
        store = metadata.finish(place, notes)
        if self.key:
            group = {"zarr_format": 3, "node_type": "group", "attributes": {}}
            store.location.parent.put(METADATA, [json.dumps(group).encode()])
        if self.format == "zarr":
            return store.location.parent if self.key else store.location
        export = store.location.with_suffix("-export")
        assert isinstance(export, LocalLocation)
        export.remove()
        if self.format == "anndata":
            exporting.write_anndata_csr(store, export, memory)
            return _marked(export, notes["job"]["id"])
        compress = self.location.name.lower().endswith(".gz")
        exporting.write_matrix_market(store, export, memory, compress)
        return _marked(export, notes["job"]["id"])

    def open(self, root: Node) -> Data:
        if self.format == "bin":
            return open_flat(self.location, root.dtype, root.shape)
        if self.format == "mtx":
            return MatrixMarket(self.location)
        return (
            open_npy(self.location) if self.format == "npy" else open_data(self.location, self.key)
        )

    def is_marked(self, job: str) -> bool:
        """Whether this is in a format that has no notes, and untouched since `job` wrote it."""
        if isinstance(self.location, LocalLocation):
            with suppress(OSError, AttributeError):
                return os.getxattr(self.location.path, _MARK) == _mark(self.location, job)
        return False


def _mark(file: LocalLocation, job: str) -> bytes:
    return digest(job, sorted(file.files().items()) if file.is_folder() else file.stat()).encode()


def _marked(file: LocalLocation, job: str) -> LocalLocation:
    # Where files have no extended attributes, repeating the job needs overwrite=True.
    with suppress(OSError, AttributeError):
        os.setxattr(file.path, _MARK, _mark(file, job))
    file.sync()  # these formats have no checksums to show what a power cut lost
    return file


def output_for(root: Node, location: Location, format: str | None, key: str | None) -> Output:
    name = location.name.lower()
    named = next((kind for suffix, kind in _SUFFIXES.items() if name.endswith(suffix)), None)
    if format is None and named is None and name.endswith(_READ_ONLY_SUFFIXES):
        raise UnsupportedError(
            f"save: outcore does not write {location.name}; use .zarr, .npy, .bin, .mtx or .mtx.gz"
        )
    format = format or named or "zarr"
    if format not in FORMATS:
        raise InvalidArgumentError(f"save: format is {format!r}; use one of {', '.join(FORMATS)}")
    if format != "zarr" and not isinstance(location, LocalLocation):
        raise UnsupportedError(
            f"save: only Zarr can be written to a URL, and {location} is {format}"
        )
    if _BUCKET.fullmatch(str(location)):
        raise InvalidArgumentError(f"save: {location} is a whole bucket; add a name for the store")
    if key is not None and (format != "zarr" or not str(key).replace("-", "_").isidentifier()):
        raise InvalidArgumentError(f"save: key is {key!r}; give a plain name, and only for Zarr")
    if format in ("mtx", "anndata") and root.ndim != 2:
        raise InvalidArgumentError(
            f"save: {format} holds a matrix, and the shape is {root.shape}; save to .zarr"
        )
    if format in ("npy", "bin") and root.sparse:
        raise InvalidArgumentError(f"save: {format} is dense; call .todense(), or save to .zarr")
    if format == "npy" and root.dtype == BFLOAT16:
        raise UnsupportedError("save: .npy cannot record bfloat16; save to .zarr or .bin")
    return Output(location, format, key)
