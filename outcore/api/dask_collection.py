"""Dask's collection protocol, for `dask.compute(tensor)`."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import dask.threaded

from outcore.graph.core.node import Node
from outcore.scheduling.identity.snapshot import Snapshot


class _LazyGraph(Mapping[Any, Any]):
    """A Dask graph that is built on first use, since xarray often only checks that one exists."""

    def __init__(self, owner: DaskCollection) -> None:
        self._owner = owner

    @cached_property
    def _graph(self) -> dict[Any, Any]:
        return dict(self._owner._collection.__dask_graph__())

    def __getitem__(self, key: Any) -> Any:
        return self._graph[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._graph)

    def __len__(self) -> int:
        return len(self._graph)


class DaskCollection:
    """A base of `Tensor`, which answers Dask with the array that `to_dask` gives."""

    to_dask: Any
    _node: Node

    @cached_property
    def _export(self) -> tuple[Snapshot, Any]:
        return Snapshot([self._node]), self.to_dask()

    @property
    def _collection(self) -> Any:
        return self._export[1]

    def __dask_graph__(self) -> Any:
        if "xarray" in sys.modules:
            from outcore.api.xarray.manager import extend_dask_manager

            extend_dask_manager(DaskCollection)
        return _LazyGraph(self)

    def __dask_keys__(self) -> Any:
        # Dask asks for the keys before it reads the graph, so this is where a call begins.
        if "_export" in vars(self) and self._export[0].has_changed():
            del self._export
        return self._collection.__dask_keys__()

    def __dask_layers__(self) -> Any:
        return self._collection.__dask_layers__()

    def __dask_tokenize__(self) -> Any:
        return self._collection.name

    def __dask_postcompute__(self) -> Any:
        return self._collection.__dask_postcompute__()

    def __dask_postpersist__(self) -> Any:
        return self._collection.__dask_postpersist__()

    __dask_optimize__ = None
    __dask_scheduler__ = staticmethod(dask.threaded.get)
