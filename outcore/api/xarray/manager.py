"""Letting xarray compute and write the variables that hold tensors.

xarray gives every Dask collection to its manager for Dask arrays, and refuses a second manager
that claims one. So when it first meets a tensor, that manager is replaced by a subclass, which
treats Dask's own arrays as before.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import dask

from outcore.api.core.conversion import to_user
from outcore.api.core.options import new_session
from outcore.api.xarray.guard import guard_writers, to_guarded_dask
from outcore.base.regions import band, boxes, index, whole
from outcore.base.units import MiB
from outcore.scheduling import computing
from outcore.storage.source import Source

_WRITTEN_BYTES = 8 * MiB


def _copy_out(source: Source, target: Any, region: tuple[slice, ...] | None) -> None:
    """Write whole chunks of the target in turn. Parallel writers could spoil a shared chunk."""
    chunk = getattr(target, "shards", None) or getattr(target, "chunks", None)
    box = band(source.shape, _WRITTEN_BYTES // source.dtype.itemsize, chunk)
    spans = [range(size)[part] for size, part in zip(target.shape, region or (), strict=False)]
    for part in boxes(whole(source.shape), box):
        cuts = index(part)[:-1]
        places = [span[cut] for span, cut in zip(spans, cuts, strict=False)]
        place = tuple(slice(each.start, each.stop, each.step) for each in places) or cuts
        target[place or ...] = source.read(part)


def _store_tensors(tensors: list[Any], targets: list[Any], regions: list[Any]) -> None:
    nodes = [each.todense()._node for each in tensors]
    sources = computing.persist(new_session("to_zarr", {}), nodes)
    for source, target, region in zip(sources, targets, regions, strict=True):
        _copy_out(source, target, region)


class NoticingXarray:
    """Wraps `__array_function__`, for which xarray looks on every array that it is given.

    A DataArray may be written straight away, and must be guarded by then.
    """

    def __init__(self, tensor_type: type, method: Callable[..., Any]) -> None:
        self._tensor_type, self._method = tensor_type, method

    def __get__(self, tensor: Any, owner: type | None = None) -> Any:
        if tensor is not None and "xarray" in sys.modules:
            extend_dask_manager(self._tensor_type)
        return self._method.__get__(tensor, owner)


def _keep_from_flox(tensor_type: type) -> None:
    """If flox is installed, xarray's `groupby` gives it any chunked array. It takes only Dask's."""
    from xarray.core import _aggregations

    suits_flox = _aggregations.contains_only_chunked_or_numpy

    def check(obj: Any) -> bool:
        variables = obj.variables.values() if hasattr(type(obj), "variables") else [obj.variable]
        return suits_flox(obj) and not any(isinstance(x._data, tensor_type) for x in variables)

    _aggregations.contains_only_chunked_or_numpy = check


@cache
def extend_dask_manager(tensor_type: type) -> None:
    """Make xarray's manager for Dask arrays take instances of `tensor_type` too."""
    from xarray.namedarray.parallelcompat import list_chunkmanagers

    guard_writers(tensor_type)
    _keep_from_flox(tensor_type)
    managers = list_chunkmanagers()
    base: Any = type(managers["dask"])

    def convert(values: Any) -> list[Any]:
        return [to_guarded_dask(each) if isinstance(each, tensor_type) else each for each in values]

    class Manager(base):
        def compute(self, *data: Any, **keywords: Any) -> tuple[Any, ...]:
            if keywords or not all(isinstance(each, tensor_type) for each in data):
                return super().compute(*data, **keywords)
            values = computing.compute(new_session("compute", {}), [x._node for x in data])
            return tuple(map(to_user, values))

        def store(self, sources: Any, targets: Any, **keywords: Any) -> Any:
            is_ours = (
                [isinstance(each, tensor_type) for each in sources] if type(sources) is list else []
            )
            if not any(is_ours):
                return super().store(sources, targets, **keywords)
            lists = sources, targets, keywords.get("regions") or [None] * len(sources)
            ours, theirs = (
                [
                    [x for x, kind in zip(each, is_ours, strict=True) if kind is side]
                    for each in lists
                ]
                for side in (True, False)
            )
            rest = theirs[0] and super().store(*theirs[:2], **keywords | {"regions": theirs[2]})
            if keywords.get("compute", True):
                return _store_tensors(*ours)
            return [dask.delayed(partial(_store_tensors, *ours), pure=False)(), rest]

        def rechunk(self, data: Any, chunks: Any, **keywords: Any) -> Any:
            return super().rechunk(*convert([data]), chunks, **keywords)

        def apply_gufunc(self, *arguments: Any, **keywords: Any) -> Any:
            return super().apply_gufunc(*convert(arguments), **keywords)

        def map_blocks(self, *arguments: Any, **keywords: Any) -> Any:
            return super().map_blocks(*convert(arguments), **keywords)

    managers["dask"] = Manager()
