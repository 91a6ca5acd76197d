"""Other libraries' lazy objects, which `np.asarray` would load whole, outside any budget."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

from outcore.base.errors import UnsupportedError
from outcore.base.sparse_arrays import is_sparse
from outcore.base.units import MiB

MOST_LOADED = 4 * MiB  # An array in a file is simply loaded if it is no larger than this.
_CHUNK_BYTES = 16 * MiB
# Arrays in memory have one of these attributes, and handles to arrays in files have none.
_SIGNS_OF_MEMORY = "__array_ufunc__", "__array_interface__", "__dlpack__", "__buffer__"


def unwrap_lazy(value: Any, op: str) -> Any:
    """Return a Dask array for a lazy object, or refuse it. Return anything else as it is."""
    if isinstance(value, np.ndarray | np.generic | memoryview | int | float | complex) or is_sparse(
        value
    ):
        return value
    if is_dask_array(value) or hasattr(value, "_as_operand"):
        return value
    if isinstance(value, list | tuple):
        _check_list(value, op)
        return value
    if (xarray := sys.modules.get("xarray")) is not None:
        if isinstance(value, xarray.Dataset):
            raise UnsupportedError(f"{op}: a Dataset is not a tensor; pass one of its variables")
        if isinstance(value, xarray.DataArray | xarray.Variable):
            return unwrap_lazy(_unwrap_variable(getattr(value, "variable", value)), op)
    if hasattr(type(value), "to_dask_array"):
        return value.to_dask_array(lengths=True)  # This counts the rows, a partition at a time.
    if _is_large_handle(value):
        raise UnsupportedError(
            f"{op}: this {type(value).__name__} of shape {value.shape} would be loaded whole; open "
            "its file with oc.open, or wrap it with dask.array.from_array. If it fits in memory, "
            "call np.asarray on it first"
        )
    return value


def is_dask_array(value: Any) -> bool:
    """Whether `value` is a Dask array. This does not import dask.array, which is slow."""
    return (module := sys.modules.get("dask.array")) is not None and isinstance(value, module.Array)


def _unwrap_variable(variable: Any) -> Any:
    if variable.chunks is not None or variable.nbytes <= MOST_LOADED:
        return variable.data
    # Two views of an array in memory overlap, but two reads from a file do not.
    first, second = (variable[(slice(1),) * variable.ndim].data for _ in range(2))
    if not isinstance(first, np.ndarray) or np.may_share_memory(first, second):
        return variable.data
    from dask.array.core import normalize_chunks

    preferred = variable.encoding.get("preferred_chunks", {})
    stored = tuple(preferred.get(dim, size) for dim, size in variable.sizes.items())
    chunks = normalize_chunks("auto", variable.shape, _CHUNK_BYTES, variable.dtype, stored)
    return variable.chunk(dict(zip(variable.dims, chunks, strict=True))).data


def _count_bytes(value: Any) -> float:
    return math.prod(value.shape) * getattr(getattr(value, "dtype", None), "itemsize", 8)


def _is_large_handle(value: Any) -> bool:
    if not isinstance(getattr(value, "shape", None), tuple) or not hasattr(value, "__getitem__"):
        return False
    is_in_memory = any(hasattr(value, sign) for sign in _SIGNS_OF_MEMORY)
    is_deferred = hasattr(type(value), "compute")
    return (is_deferred or not is_in_memory) and _count_bytes(value) > MOST_LOADED


def _check_list(items: Any, op: str) -> None:
    """Refuse a list of large lazy arrays. Its items must all have one shape, so one is enough."""
    count = 1
    for _ in range(64):  # No array has more axes, and a list may contain itself.
        if isinstance(items, list | tuple) and items:
            count, items = count * len(items), items[0]
    first = None if isinstance(items, list | tuple) else unwrap_lazy(items, op)
    if is_dask_array(first) and count * _count_bytes(first) > MOST_LOADED:
        raise UnsupportedError(
            f"{op}: a list of lazy arrays would be loaded whole; join them with dask.array.stack"
        )
