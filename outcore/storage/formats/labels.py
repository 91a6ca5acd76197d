"""The attributes, dimensions and coordinates that a file gives an array."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from outcore.base.errors import InvalidArgumentError
from outcore.base.extras import require
from outcore.base.warning import warn
from outcore.storage.formats.derived import Decoded
from outcore.storage.formats.groups import child_key
from outcore.storage.formats.hdf5 import netcdf
from outcore.storage.formats.hdf5.datasets import Hdf5Dataset
from outcore.storage.formats.packing import RANGE_NAMES, Coding, decode_fill_value
from outcore.storage.formats.zarr.array import ZarrArray, ZarrGroups
from outcore.storage.formats.zarr.files import FolderFiles, ZarrFiles
from outcore.storage.formats.zarr.nodes import read_node
from outcore.storage.source import Data, Source
from outcore.storage.tiles.store import TileStore

# The libraries keep their own records in these attributes.
_INTERNAL = {
    *("outcore", "_ARRAY_DIMENSIONS", "DIMENSION_LIST", "REFERENCE_LIST", "CLASS", "NAME"),
    *("_Netcdf4Coordinates", "_Netcdf4Dimid", "_nc3_strict", "coordinates"),
}


class XarrayLabels(NamedTuple):
    """The arguments of an `xarray.DataArray`, besides its values."""

    coords: Any = None
    dims: Any = None
    name: str | None = None
    attrs: Mapping[str, Any] = {}


def read_attributes(data: Data) -> dict[str, Any]:
    """Read an array's attributes. Those that decoding has used up are left out."""
    if isinstance(data, Decoded):
        used = data.coding.attributes
        return {k: v for k, v in read_attributes(data.stored).items() if k not in used}
    found: Mapping[str, Any] = {}
    if isinstance(data, netcdf.ClassicVariable):
        with netcdf.open_dataset(data.location, decode_cf=False) as dataset:
            variable = dataset.variables[data.key]  # xarray uses up its mark of booleans anyway.
            found = variable.attrs | ({"dtype": "bool"} if variable.dtype == bool else {})
    elif isinstance(data, Hdf5Dataset | ZarrArray):
        found = data.read_attributes()
    elif isinstance(data, TileStore) and (node := read_node(data.location)):
        found = decode_fill_value(node.attributes)
    return {name: value for name, value in found.items() if name not in _INTERNAL}


def decode(data: Data, as_floats: bool = False) -> Data:
    """Return `data` scaled and masked as its attributes say.

    NetCDF's plain integers become floats only with `as_floats`. Without it, a gap is an error.
    """
    attributes, is_ours = read_attributes(data), isinstance(data, TileStore)
    if is_ours:  # Such a range came with an input's attributes, and results may well leave it.
        attributes = {name: value for name, value in attributes.items() if name not in RANGE_NAMES}
    is_netcdf = isinstance(data, netcdf.ClassicVariable | Hdf5Dataset) and data.is_netcdf
    coding = Coding(data.label, data.dtype, attributes, is_netcdf, as_floats)
    if coding.changes_nothing and (is_ours or not coding.attributes):
        return data
    if not isinstance(data, Source) or data.sparse or data.notes.keys() & {"factor", "quantized"}:
        raise InvalidArgumentError(
            f"open: {data.label} has {' and '.join(coding.attributes)}, which apply only to a "
            "plain dense array; pass decode=False for the stored numbers"
        )
    return Decoded(data, coding)


def read_labels(data: Data) -> XarrayLabels:
    """Read all that xarray would know of an array. The coordinates are loaded."""
    attrs, stored = read_attributes(data), data.stored if isinstance(data, Decoded) else data
    is_netcdf = isinstance(stored, Hdf5Dataset) and "DIMENSION_LIST" in stored.read_attributes()
    if isinstance(stored, netcdf.ClassicVariable | Hdf5Dataset):
        group, _, name = stored.key.rpartition("/")
        if is_netcdf or isinstance(stored, netcdf.ClassicVariable):
            with netcdf.open_dataset(stored.location, group, decode_times=False) as dataset:
                return _load_labels(dataset[name.removeprefix("_nc4_non_coord_")], attrs)
    if isinstance(stored, ZarrArray) and stored.key:
        return _read_zarr_labels(stored.files, stored.key, attrs)
    if isinstance(stored, ZarrArray | TileStore) and stored.location and not stored.sparse:
        node, parent = read_node(stored.location), stored.location.parent
        if node and read_node(parent):
            return _read_zarr_labels(FolderFiles(parent), stored.location.name, attrs)
        return XarrayLabels(dims=(node and node.dimensions) or None, attrs=attrs)
    return XarrayLabels(attrs=attrs)


def _read_zarr_labels(files: ZarrFiles, key: str, attrs: Mapping[str, Any]) -> XarrayLabels:
    group, _, name = key.rpartition("/")
    # A server that cannot list the group still gives the coordinates that the array names.
    item = ZarrGroups(files).find(key)
    names = [name, *(item.list_coordinates() if item else ())]
    dataset = open_zarr_dataset(files, group, names, decode_times=False)
    return (
        _load_labels(dataset[name], attrs)
        if name in dataset.variables
        else XarrayLabels(attrs=attrs)
    )


def open_zarr_dataset(
    files: ZarrFiles, group: str = "", known: Sequence[str] = (), **decoding: Any
) -> Any:
    """Open, lazily, those listed or `known` arrays of a Zarr group whose dimensions have names."""
    xarray = require("xarray", "netcdf", f"Reading the coordinates in {files.location}")
    from outcore.storage.formats.zarr.adapter import NamedArrays

    groups = ZarrGroups(files)
    names = sorted({*groups.children(group), *known})
    items = {name: groups.find(child_key(group, name)) for name in names}
    named = {name: item for name, item in items.items() if item and item.dimensions}
    # A coordinate that is one number has no dimensions, and is found by the arrays that name it.
    scalars = {name for item in named.values() for name in item.list_coordinates()}
    scalars |= {name for name in known if (item := items[name]) and item.is_scalar}
    store = NamedArrays(files, [n for n, item in items.items() if item and n in {*named, *scalars}])
    return xarray.open_zarr(
        store, group or None, chunks=None, consolidated=False, decode_timedelta=False, **decoding
    )


def _load_labels(variable: Any, attrs: Mapping[str, Any]) -> XarrayLabels:
    import xarray

    coordinates = variable.coords.to_dataset().load()
    try:
        coordinates = xarray.decode_cf(coordinates, decode_timedelta=False)
    except ValueError:
        warn(
            f"to_xarray: xarray cannot decode the times of {variable.name}, so they stay numbers; "
            "give it dates with assign_coords"
        )
    return XarrayLabels(coordinates.coords, variable.dims, variable.name, attrs)
