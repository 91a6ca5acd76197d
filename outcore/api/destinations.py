"""Turning the arguments of `save` into the output of a job."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from outcore.api.tables import describe_headings
from outcore.base.dtypes import BFLOAT16
from outcore.base.errors import InvalidArgumentError
from outcore.graph.core.node import Node
from outcore.scheduling.jobs.outputs import Output, output_for
from outcore.scheduling.session import Session
from outcore.storage.files.location import Location
from outcore.storage.formats.annotations import (
    Annotations,
    annotate_for_anndata,
    annotate_for_xarray,
    check_attributes,
)
from outcore.storage.formats.registry import TABLES, ZARR, choose_output_format
from outcore.storage.formats.zarr.nodes import ZarrNode, read_node

LABEL_NAMES = "dims", "coords", "attrs", "obs", "var"
_DEFAULT_KEY = "values"


def describe_destination(
    session: Session,
    root: Node,
    location: Location,
    format: str | None,
    key: Any,
    labels: Mapping[str, Any],
) -> Output:
    """Describe the output of `root`. `labels` has a value, or None, for each of `LABEL_NAMES`."""
    given = [name for name in LABEL_NAMES if labels.get(name) is not None]
    chosen = choose_output_format(location, format)
    if chosen in TABLES:
        if others := [name for name in given if name != "coords"]:
            raise InvalidArgumentError(f"save: a table has no place for {others[0]}; save to .zarr")
        headings = describe_headings(root, key, labels.get("coords"), session)
        return output_for(root, location, format, None, headings=headings)
    if not given:
        return output_for(root, location, format, key)
    if {"obs", "var"} & set(given):
        if key is not None or given[0] in LABEL_NAMES[:3] or chosen.name not in ("zarr", "anndata"):
            raise InvalidArgumentError(
                "save: obs and var make a new AnnData in Zarr; give a path that ends in .zarr, "
                "and no key, dims, coords or attrs"
            )
        tables = annotate_for_anndata(root.shape, labels["obs"], labels["var"])
        _check_plain(root, "AnnData", takes_sparse=True)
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
    location, key, group = _place_variable(location, key)
    annotations = annotate_for_xarray(root.shape, key or location.name, labels, group)
    return output_for(root, location, format, key, annotations)


def _check_plain(root: Node, reader: str, takes_sparse: bool) -> None:
    if root.dtype == BFLOAT16:
        raise InvalidArgumentError(f'save: {reader} cannot read bfloat16; use .astype("float32")')
    if root.sparse and not takes_sparse:
        raise InvalidArgumentError(f"save: {reader} cannot read a sparse store; use .todense()")


def _place_variable(
    location: Location, key: str | None
) -> tuple[Location, str | None, ZarrNode | None]:
    """Return the path and key of a variable, and the group that it joins if there is one."""
    parent, found = read_node(location.parent), read_node(location)
    if key is None and parent and not parent.is_tensor and (found is None or found.is_tensor):
        return location, None, parent
    key = key or _DEFAULT_KEY
    if found is None or found.is_tensor or found.is_saved_around(key):
        return location, key, None
    return location / key, None, found
