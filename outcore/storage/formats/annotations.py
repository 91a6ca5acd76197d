"""What is saved beside an array for xarray or AnnData to read."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from outcore.base.errors import InvalidArgumentError, OutputExistsError
from outcore.base.extras import require
from outcore.base.regions import Shape
from outcore.storage.files.location import ZARR_METADATA_NAMES, Location
from outcore.storage.formats.labels import open_zarr_dataset
from outcore.storage.formats.zarr.files import FolderFiles
from outcore.storage.formats.zarr.nodes import NO_MEMBERS, ZarrNode, read_node, update_consolidated

_GROUP = {"zarr_format": 3, "node_type": "group", "attributes": {}}


@dataclass(frozen=True)
class Annotations:
    """An array's dimensions and attributes, and the other members of its group."""

    dims: tuple[str, ...] | None = None
    attrs: Mapping[str, Any] = field(default_factory=dict)
    files: Mapping[str, bytes] = field(default_factory=dict)  # Their names start in the group.
    is_anndata: bool = False

    def __bool__(self) -> bool:
        return bool(self.dims is not None or self.attrs or self.files)

    @property
    def members(self) -> list[str]:
        return sorted({name.partition("/")[0] for name in self.files if "/" in name})

    def fingerprint(self) -> str:
        """A text that changes when any of this does."""
        files = [(name, xxhash.xxh3_64_hexdigest(self.files[name])) for name in sorted(self.files)]
        return repr((self.dims, json.dumps(self.attrs, sort_keys=True), files))

    def write_group(self, folder: Location, key: str) -> None:
        """Make `folder`, which holds the finished array `key`, a group with all its members."""
        # xarray warns of a group that has no consolidated metadata.
        extra = {"consolidated_metadata": NO_MEMBERS} if self.dims is not None else {}
        document = (
            self.files["zarr.json"] if self.is_anndata else json.dumps(_GROUP | extra).encode()
        )
        folder.put("zarr.json", [document])
        update_consolidated(folder / key)
        self.add_members(folder)

    def add_members(self, group: Location) -> None:
        """Write the members that a group lacks. The metadata of each comes after its chunks."""
        for member in self.members:
            if read_node(group / member) is None:
                names = [name for name in self.files if name.startswith(f"{member}/")]
                for name in sorted(
                    names, key=lambda name: name.endswith(tuple(ZARR_METADATA_NAMES))
                ):
                    group.put(name, [self.files[name]])
                update_consolidated(group / member)


def check_attributes(attrs: Any) -> dict[str, Any]:
    """Return a user's attributes as they will read back from JSON."""
    try:
        plain = json.loads(json.dumps(dict(attrs), default=lambda value: value.tolist()))
    except (TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InvalidArgumentError(
            f"save: attrs cannot be written as JSON ({error}); give a dict of texts, numbers and "
            "lists"
        ) from None
    plain.pop("outcore", None)  # xarray shows this record of a store among its attributes.
    return plain


def annotate_for_xarray(
    shape: Shape, name: str, labels: Mapping[str, Any], group: ZarrNode | None
) -> Annotations:
    """Check `dims`, `coords` and `attrs` for the array `name`, which may join a `group`."""
    xarray = require("xarray", "netcdf", "save with dims or coords")
    try:
        array = xarray.DataArray(np.broadcast_to(0, shape), labels["coords"], labels["dims"])
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(
            f"save: dims and coords do not describe the shape {shape}: {error}"
        ) from None
    names = [*array.dims, *array.coords]
    if len(set(array.dims)) < len(shape) or name in names or not all(map(_is_plain_name, names)):
        raise InvalidArgumentError(
            f"save: the dimensions and coordinates of {name!r} are named {names}; give each a "
            "plain name of its own"
        )
    coordinates = array.coords.to_dataset().drop_encoding()
    if group is not None:
        _check_coordinates(coordinates, group)
    attrs = check_attributes(labels["attrs"] or {})
    if others := [each for each in array.coords if each not in array.dims]:
        attrs["coordinates"] = " ".join(others)
    return Annotations(array.dims, attrs, _encode_coordinates(coordinates, group))


def _is_plain_name(name: Any) -> bool:
    return isinstance(name, str) and name.replace("-", "_").isidentifier()


def _check_coordinates(coordinates: Any, group: ZarrNode) -> None:
    stored = open_zarr_dataset(FolderFiles(group.location))
    for name in coordinates.variables.keys() & group.read_members().keys():
        if name not in stored.variables or not stored.variables[name].equals(
            coordinates[name].variable
        ):
            raise OutputExistsError(
                f"save: {group.location} has other values for the coordinate {name!r}; leave it "
                "out of coords to share the group's, or give it another name"
            )


def _encode_coordinates(coordinates: Any, group: ZarrNode | None) -> dict[str, bytes]:
    from zarr.storage import MemoryStore

    # Zarr v3 has no settled form for texts of a fixed width.
    texts = {k: v.astype(object) for k, v in coordinates.variables.items() if v.dtype.kind == "U"}
    files: dict[str, Any] = {}
    coordinates.assign_coords(texts).to_zarr(
        MemoryStore(files), zarr_format=group.version if group else 3, consolidated=False
    )
    return {name: content.to_bytes() for name, content in files.items() if "/" in name}


def annotate_for_anndata(shape: Shape, obs: Any, var: Any) -> Annotations:
    """Check the tables of a new AnnData whose X has this `shape`. Either may be None."""
    anndata = require("anndata", "anndata", "save with obs or var")
    import zarr

    files: dict[str, Any] = {}
    try:
        if len(shape) != 2:
            raise ValueError("X must be a matrix")
        tables = [
            {"obs_names" if axis == 0 else "var_names": np.arange(size).astype(str)}
            if table is None
            else table.copy()
            for axis, (table, size) in enumerate(zip((obs, var), shape, strict=True))
        ]
        cells = anndata.AnnData(obs=tables[0], var=tables[1])
        if cells.shape != shape:
            raise ValueError(f"they have {cells.n_obs} and {cells.n_vars} rows")
        anndata.io.write_elem(zarr.create_group(zarr.storage.MemoryStore(files)), "/", cells)
    except (TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise InvalidArgumentError(
            f"save: obs and var do not describe the shape {shape} ({error}); give data frames "
            "with a row for each row and for each column"
        ) from None
    return Annotations(files={k: v.to_bytes() for k, v in files.items()}, is_anndata=True)
