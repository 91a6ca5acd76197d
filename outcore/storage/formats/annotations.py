"""What is saved beside an array for xarray or AnnData to read."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from outcore.base.errors import InvalidArgumentError, OutputExistsError
from outcore.base.extras import require
from outcore.base.regions import Shape
from outcore.storage.files.location import PARTIAL_SUFFIX, ZARR_METADATA_NAMES, Location
from outcore.storage.formats.labels import open_zarr_dataset
from outcore.storage.formats.zarr.consolidated import describe_consolidated
from outcore.storage.formats.zarr.files import FolderFiles
from outcore.storage.formats.zarr.nodes import ZarrNode, read_node

_GROUP = {"zarr_format": 3, "node_type": "group", "attributes": {}}


@dataclass(frozen=True)
class Annotations:
    """An array's dimensions and attributes, and the other members of its group."""

    dims: tuple[str, ...] | None = None
    attrs: Mapping[str, Any] = field(default_factory=dict)
    files: Mapping[str, bytes] = field(default_factory=dict)  # Their names start in the group.
    is_anndata: bool = False
    numbered: tuple[str, ...] = ()  # These tables of an AnnData were not given.
    coordinates: Any = field(default=None, compare=False)  # This is what xarray's `files` hold.

    def __bool__(self) -> bool:
        return bool(self.dims is not None or self.attrs or self.files)

    @property
    def members(self) -> list[str]:
        return sorted({name.partition("/")[0] for name in self.files if "/" in name})

    def fingerprint(self) -> str:
        """A text that changes when any of this does."""
        files = [(name, xxhash.xxh3_64_hexdigest(self.files[name])) for name in sorted(self.files)]
        return repr((self.dims, json.dumps(self.attrs, sort_keys=True), files))

    def write_group(self, folder: Location) -> None:
        """Make `folder`, which holds the finished array, a group with all its members."""
        self._add_members(folder)
        document = json.loads(self.files["zarr.json"]) if self.is_anndata else _GROUP
        if self.dims is not None:  # xarray warns of a group that has no consolidated metadata.
            document = describe_consolidated(ZarrNode(folder, {"zarr.json": document}))
        folder.put("zarr.json", [json.dumps(document, indent=1).encode()])

    def join(self, folder: Location) -> None:
        """Add the members that a group lacks. Its own coordinates must agree with these."""
        if self.coordinates is not None and (group := read_node(folder)):
            _check_coordinates(self.coordinates, group)
        self._add_members(folder)

    def _add_members(self, group: Location) -> None:
        for member in self.members:
            if read_node(group / member) is not None:
                continue
            for name in (group / member).files():  # A killed save may have begun it.
                if name.endswith(PARTIAL_SUFFIX):
                    (group / member / name).remove()
            # The outermost metadata comes last, so that no reader finds a member incomplete.
            names = [name for name in self.files if name.startswith(f"{member}/")]
            for name in sorted(names, key=lambda n: (n.endswith(ZARR_METADATA_NAMES), -len(n))):
                group.put(name, [self.files[name]])


def check_attributes(attrs: Any, where: str = "attrs") -> dict[str, Any]:
    """Return a user's attributes as they will read back from JSON."""
    try:
        plain = json.loads(json.dumps(dict(attrs), default=lambda value: value.tolist()))
    except (TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InvalidArgumentError(
            f"save: {where} cannot be written as JSON ({error}); give a dict of texts, numbers and "
            "lists"
        ) from None
    plain.pop("outcore", None)  # xarray shows this record of a store among its attributes.
    for name, value in list(plain.items()):
        if name in ("_FillValue", "missing_value") and value != value:
            del plain[name]  # It says only that NaN is missing, as every reader assumes.
            continue
        try:
            json.dumps(value, allow_nan=False)
        except ValueError:
            raise InvalidArgumentError(
                f"save: {where}[{name!r}] is {value}, and JSON has no NaN or infinity; leave it "
                "out, or give it as text"
            ) from None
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
    if len(set(array.dims)) < len(shape) or name in names or not all(map(is_plain_name, names)):
        raise InvalidArgumentError(
            f"save: the dimensions and coordinates of {name!r} are named {names}; give each a "
            "plain name of its own"
        )
    coordinates = array.coords.to_dataset().drop_encoding()
    for each, variable in coordinates.variables.items():
        variable.attrs = check_attributes(variable.attrs, f"coords[{each!r}].attrs")
    if group is not None:
        _check_coordinates(coordinates, group)
    attrs = check_attributes(labels["attrs"] or {})
    if others := [each for each in array.coords if each not in array.dims]:
        attrs["coordinates"] = " ".join(others)
    files = _encode_coordinates(coordinates, group)
    return Annotations(array.dims, attrs, files, coordinates=coordinates if files else None)


def is_plain_name(name: Any) -> bool:
    """Whether a member of a group can have this name, on any storage."""
    return isinstance(name, str) and bool(re.fullmatch(r"(?!__)\w[\w-]*", name))


def _check_coordinates(coordinates: Any, group: ZarrNode) -> None:
    stored = open_zarr_dataset(FolderFiles(group.location), known=list(coordinates.variables))
    for name in coordinates.variables.keys() & group.read_members().keys():
        if name not in stored.variables or not stored.variables[name].equals(
            coordinates.variables[name]
        ):
            raise OutputExistsError(
                f"save: {group.location} has other values for the coordinate {name!r}, or has "
                "them in another order; put the array in the group's order, as with "
                "reindex_like, or rename the coordinate"
            )


def _encode_coordinates(coordinates: Any, group: ZarrNode | None) -> dict[str, bytes]:
    from zarr.storage import MemoryStore

    # Zarr v3 has no settled form for texts of a fixed width.
    texts = {k: v.astype(object) for k, v in coordinates.variables.items() if v.dtype.kind == "U"}
    files: dict[str, Any] = {}
    try:
        coordinates.assign_coords(texts).to_zarr(
            MemoryStore(files), zarr_format=group.version if group else 3, consolidated=False
        )
    except (NotImplementedError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"save: xarray cannot write the coordinates: {error}") from None
    return {name: content.to_bytes() for name, content in files.items() if "/" in name}
