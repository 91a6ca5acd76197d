"""Keeping xarray from writing over a file that a lazy tensor has yet to read.

xarray empties its target before it asks for any value, and offers no hook before that. So its
writing functions are wrapped, and do as before for data that holds no tensor.
"""

from __future__ import annotations

import inspect
import os
import weakref
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

from outcore.api.core.lazy_inputs import is_dask_array
from outcore.base.errors import InvalidArgumentError
from outcore.scheduling.identity.identify import inputs_of
from outcore.storage.files.locate import locate
from outcore.storage.files.location import Location

_WRITERS = "to_netcdf", "to_zarr", "_datatree_to_netcdf", "_datatree_to_zarr"
_read_by_layer: dict[str, list[Location]] = {}


def guard_writers(tensor_type: type) -> None:
    """Make xarray refuse to write over the inputs of any instance of `tensor_type`."""
    from xarray.backends import writers

    for name in _WRITERS:
        setattr(writers, name, _guard(getattr(writers, name), name, tensor_type))


def to_guarded_dask(tensor: Any) -> Any:
    """Return a tensor as a Dask array, whose inputs are guarded as long as a graph holds it."""
    array = tensor.to_dask()
    _read_by_layer[array.name] = _list_inputs(tensor)
    weakref.finalize(array.dask.layers[array.name], _read_by_layer.pop, array.name, None)
    return array


def _guard(write: Callable[..., Any], name: str, tensor_type: type) -> Callable[..., Any]:
    method, signature = name.removeprefix("_datatree_"), inspect.signature(write)

    @wraps(write)
    def guarded(*arguments: Any, **keywords: Any) -> Any:
        given = signature.bind(*arguments, **keywords).arguments
        dataset, target, *_ = *given.values(), None
        # Zarr's other modes keep the chunks, and a tensor is computed before any is written.
        if method == "to_netcdf" or given.get("mode") == "w":
            group = given.get("group") if method == "to_zarr" else None
            _check_spared(method, _find_inputs(dataset, tensor_type), target, group)
        return write(*arguments, **keywords)

    return guarded


def _check_spared(method: str, inputs: Iterator[Location], target: Any, group: str | None) -> None:
    if not isinstance(target, str | os.PathLike):  # One of zarr's or fsspec's stores has a path.
        target = getattr(target, "root", None) or getattr(target, "path", None)
    for place in inputs if target else ():
        written = _compare_as(locate(target)) if "://" in str(target) or place.is_local else target
        written = "/".join([str(written), *filter(None, (group or "").split("/"))])
        if f"{_compare_as(place)}/".startswith(f"{written}/"):
            raise InvalidArgumentError(
                f"{method}: the data is still to be read from {locate(target)}, which xarray would "
                "spoil first; write to another path, or call .load() before"
            )


def _compare_as(location: Location) -> str:
    return str(location.resolve()).rpartition("://")[2]


def _find_inputs(dataset: Any, tensor_type: type) -> Iterator[Location]:
    for node in dataset.subtree if hasattr(type(dataset), "subtree") else [dataset]:
        for data in (variable._data for variable in node.variables.values()):
            if isinstance(data, tensor_type):
                yield from _list_inputs(data)
            elif is_dask_array(data):
                yield from (p for name in data.dask.layers for p in _read_by_layer.get(name, ()))


def _list_inputs(tensor: Any) -> list[Location]:
    stored = (getattr(data, "stored", data) for data in inputs_of([tensor._node]))
    found = ((each.location, getattr(each, "key", None)) for each in stored if each.location)
    return [location / key if key else location for location, key in found]
