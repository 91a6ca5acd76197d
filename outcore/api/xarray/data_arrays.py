"""Saving an `xarray.DataArray` with its labels, in the form that each output has for them."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from outcore.base.errors import InvalidArgumentError
from outcore.storage.files.location import Location
from outcore.storage.formats.anndata.tables import TABLES, read_row_names
from outcore.storage.formats.packing import RANGE_NAMES
from outcore.storage.formats.zarr.joining import list_anndata_tables


def as_labelled(value: Any) -> Any:
    """Return `value` if it is a DataArray that has more to it than its values, or else None."""
    xarray = sys.modules.get("xarray")
    if xarray is None or not isinstance(value, xarray.DataArray):
        return None
    has_names = value.dims != tuple(f"dim_{axis}" for axis in range(value.ndim))
    return value if has_names or value.coords or value.attrs else None


def label_variable(array: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return `dims`, `coords` and `attrs`: those that are `given`, and else the array's own."""
    dims, coords, attrs = (given.get(name) for name in ("dims", "coords", "attrs"))
    dims = array.dims if dims is None else (dims,) if isinstance(dims, str) else tuple(dims)
    if set(dims) == set(array.dims) and dims != array.dims:
        raise InvalidArgumentError(
            f"save: dims is {dims}, and the DataArray has {array.dims}; call its transpose"
        )
    if isinstance(coords, Mapping | None):
        renamed = dict(zip(array.dims, dims, strict=False))
        own = {
            renamed.get(name, name): ([renamed.get(d, d) for d in each.dims], each.data, each.attrs)
            for name, each in array.coords.variables.items()
        }
        coords = own | dict(coords or {})
    if attrs is None:
        # The range of a packed variable is that of its codes, and the values are no longer those.
        is_unpacked = array.encoding.keys() & {"scale_factor", "add_offset"}
        attrs = {k: v for k, v in array.attrs.items() if not (is_unpacked and k in RANGE_NAMES)}
    return {"dims": dims, "coords": coords, "attrs": attrs}


def label_table(array: Any, key: Any, coords: Any) -> tuple[Any, Any]:
    """Return the names of a table's columns, and its columns of labels, unless they are given."""
    if key is None and array.ndim == 2 and array.dims[1] in array.indexes:
        key = list(map(str, array.indexes[array.dims[1]]))
    elif key is None and isinstance(array.name, str) and array.name not in array.coords:
        key = array.name
    if coords is None:
        rows = {name: each for name, each in array.coords.items() if each.dims == array.dims[:1]}
        # The levels of a stacked dimension are coordinates of their own.
        stacked = {
            name for name in array.dims if getattr(array.indexes.get(name), "nlevels", 1) > 1
        }
        coords = {name: each.values for name, each in rows.items() if name not in stacked}
    return key, coords


def check_anndata_names(array: Any, location: Location, given: Mapping[str, Any]) -> None:
    """Refuse an array whose rows or columns are named otherwise than the AnnData's."""
    is_new = any(given.get(name) is not None for name in TABLES)
    tables = [given.get(name) for name in TABLES] if is_new else list_anndata_tables(location)
    for dim, table in zip(array.dims, tables, strict=False):
        if dim not in array.indexes or array.indexes[dim].inferred_type != "string":
            continue
        names = (
            read_row_names(table) if isinstance(table, Location) else getattr(table, "index", [])
        )
        if not np.array_equal(array.indexes[dim], names):
            raise InvalidArgumentError(
                f"save: the AnnData does not have the names of the coordinate {dim!r}, in its "
                "order; match them with .sel, or give obs= and var= that have them"
            )
