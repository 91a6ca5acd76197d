"""Turning the arguments of `save` into the output of a job."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from outcore.api.tables.files import describe_headings
from outcore.api.xarray.data_arrays import check_anndata_names, label_table, label_variable
from outcore.base.dtypes import BFLOAT16
from outcore.base.errors import InvalidArgumentError
from outcore.graph.core.node import Node
from outcore.scheduling.jobs.outputs import Output, output_for
from outcore.scheduling.session import Session
from outcore.storage.files.location import Location
from outcore.storage.formats.anndata.tables import annotate_for_anndata, holds_tables
from outcore.storage.formats.annotations import (
    Annotations,
    annotate_for_xarray,
    check_attributes,
    is_plain_name,
)
from outcore.storage.formats.registry import TABLES, ZARR, choose_output_format
from outcore.storage.formats.zarr.nodes import ZarrNode, is_in_anndata, read_node

LABEL_NAMES = "dims", "coords", "attrs", "obs", "var"
_DEFAULT_KEY = "values"


def describe_destination(
    session: Session,
    root: Node,
    location: Location,
    format: str | None,
    key: Any,
    labels: Mapping[str, Any],
    array: Any = None,
) -> Output:
    """Describe the output of `root`, which may be the values of the labelled DataArray `array`.

    `labels` has a value, or None, for each of `LABEL_NAMES`.
    """
    given = [name for name in LABEL_NAMES if labels.get(name) is not None]
    chosen = choose_output_format(location, format)
    if chosen in TABLES:
        if others := [name for name in given if name != "coords"]:
            raise InvalidArgumentError(f"save: a table has no place for {others[0]}; save to .zarr")
        coords = labels.get("coords")
        key, coords = (key, coords) if array is None else label_table(array, key, coords)
        headings = describe_headings(root, key, coords, session)
        return output_for(root, location, format, None, headings=headings)
    is_new_anndata = bool({"obs", "var"} & set(given))
    if array is not None and (is_new_anndata or is_in_anndata(location)):
        check_anndata_names(array, location, labels)
    elif array is not None and chosen is ZARR:
        labels, given = label_variable(array, labels), list(LABEL_NAMES[:3])
    if not given:
        return output_for(root, location, format, key)
    if is_new_anndata:
        if key is not None or given[0] in LABEL_NAMES[:3] or chosen.name not in ("zarr", "anndata"):
            raise InvalidArgumentError(
                "save: obs and var make a new AnnData in Zarr; give a path that ends in .zarr, "
                "and no key, dims, coords or attrs"
            )
        tables = annotate_for_anndata(root.shape, labels.get("obs"), labels.get("var"))
        _check_plain(root, "AnnData", takes_sparse=True)
        if holds_tables(location, tables):  # Only X is new, so all that was added later can stay.
            return output_for(root, location / "X", format, None, tables)
        return output_for(root, location, format, "X", tables)
    if chosen is not ZARR:
        raise InvalidArgumentError(
            f"save: {chosen.name} has no place for {given[0]}; save to .zarr"
        )
    if given == ["attrs"]:
        return output_for(
            root, location, format, key, Annotations(None, check_attributes(labels["attrs"]))
        )
    _check_plain(root, "xarray", takes_sparse=False)
    output_for(root, location, format, key)  # This checks the key before it is used in a path.
    location, key, group = _place_variable(location, key, _choose_name(array))
    annotations = annotate_for_xarray(root.shape, key or location.name, labels, group)
    return output_for(root, location, format, key, annotations)


def _check_plain(root: Node, reader: str, takes_sparse: bool) -> None:
    if root.dtype == BFLOAT16:
        raise InvalidArgumentError(f'save: {reader} cannot read bfloat16; use .astype("float32")')
    if root.sparse and not takes_sparse:
        raise InvalidArgumentError(f"save: {reader} cannot read a sparse store; use .todense()")


def _choose_name(array: Any) -> str:
    name = None if array is None or array.name in (*array.dims, *array.coords) else array.name
    return name if isinstance(name, str) and is_plain_name(name) else _DEFAULT_KEY


def _place_variable(
    location: Location, key: str | None, default_key: str
) -> tuple[Location, str | None, ZarrNode | None]:
    """Return the path and key of a variable, and the group that it joins if there is one."""
    parent, found = read_node(location.parent), read_node(location)
    if key is None and parent and not parent.is_tensor and (found is None or found.is_tensor):
        return location, None, parent
    key = key or default_key
    if found is None or found.is_tensor or found.is_saved_around(key):
        return location, key, None
    return location / key, None, found
