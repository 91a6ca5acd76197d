"""Converting what users pass into nodes, and computed blocks into what users get."""

from __future__ import annotations

import operator
import os
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import scipy.sparse as sp

from outcore.api.core.lazy_inputs import is_dask_array, unwrap_lazy
from outcore.base.dtypes import as_dtype
from outcore.base.errors import InvalidArgumentError, InvalidIndexError, UnsupportedError
from outcore.base.redaction import without_secrets
from outcore.base.regions import Shape
from outcore.base.sparse_arrays import from_user, is_sparse, to_pydata
from outcore.graph.array.rearrange import concatenate
from outcore.graph.array.views import dense, unit_axes
from outcore.graph.core.leaves import Constant
from outcore.graph.core.node import Node
from outcore.graph.gradients.origins import Detached
from outcore.graph.selection.gaps import IdsWithGaps
from outcore.scheduling.dask_export import find_exported
from outcore.storage.formats.flat import open_memmap
from outcore.storage.formats.in_memory.arrays import MemoryArray, MemorySparse
from outcore.storage.formats.in_memory.dask import wrap_dask
from outcore.storage.source import Block

TensorLike = Any  # A Tensor, a number, a list, or a NumPy, SciPy, pydata, Dask or xarray array.


def as_node(value: TensorLike, op: str) -> Node:
    """The node for whatever a user passed to `op`. Nothing large is loaded or copied."""
    if hasattr(value, "_as_operand"):
        return value._as_operand(op)
    if isinstance(value, str | os.PathLike) or type(value).__module__.startswith(("zarr", "h5py")):
        shown = without_secrets(repr(value), None)
        raise UnsupportedError(f"{op}: {shown} is not a tensor; open its file with oc.open")
    if isinstance(value, list | tuple) and _holds_tensor(value):
        return _stack(value, op)
    if hasattr(value := unwrap_lazy(value, op), "_as_operand"):  # A DataArray held this tensor.
        return value._as_operand(op)
    if is_dask_array(value):
        data, lineages = wrap_dask(value), find_exported(value)
        return Detached(data, lineages) if lineages else Constant(data)
    if (matrix := from_user(value, op)) is not None:
        return unit_axes(Constant(MemorySparse(matrix)), tuple(map(int, value.shape)))
    if np.ma.isMaskedArray(value):
        raise UnsupportedError(f"{op}: a masked array is not a tensor; call .filled() on it first")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InvalidArgumentError(f"{op}: {error}") from None
    as_dtype(array.dtype, op)
    return Constant((open_memmap(array) if array.size else None) or MemoryArray(array))


def _holds_tensor(items: Sequence[Any]) -> bool:
    """Whether nested lists hold a tensor. The search ends where no array has more axes."""
    for _ in range(64):
        kinds = set(map(type, items))
        if any(hasattr(kind, "_as_operand") for kind in kinds):
            return True
        if not any(issubclass(kind, list | tuple) for kind in kinds):
            break
        lists = {id(each): each for each in items if isinstance(each, list | tuple)}
        items = list(chain.from_iterable(lists.values()))
    return False


def _stack(value: Any, op: str) -> Node:
    """The node for nested lists that hold tensors, through which gradients reach those."""
    if hasattr(value, "_as_operand"):
        return dense(value._node)
    if not isinstance(value, list | tuple) or not _holds_tensor(value):
        return as_node(value, op)
    parts = [_stack(each, op) for each in value]
    if len(shapes := {each.shape for each in parts}) > 1:
        raise InvalidArgumentError(f"{op}: a list has items of shapes {shapes}; make them alike")
    return concatenate([unit_axes(each, (1, *each.shape)) for each in parts], 0)


def as_operand(value: TensorLike, op: str) -> Node | complex:
    """A Python number stays one, so that it takes the dtype of the tensor that it meets."""
    return value if type(value) in (bool, int, float, complex) else as_node(value, op)


def as_operands(op: str, *values: TensorLike) -> list[Any]:
    """Beside a sparse tensor, NumPy's scalars stay numbers too, to tell whether zeros stay zero."""
    operands = [as_operand(each, op) for each in values]
    if op in ("multiply", "divide") or not any(getattr(x, "sparse", False) for x in operands):
        return operands
    return [v if isinstance(v, np.generic) else x for v, x in zip(values, operands, strict=True)]


def as_nodes(op: str, *values: TensorLike) -> list[Node]:
    """An array that is passed twice becomes one node, so that `x.T @ x` is seen as symmetric."""
    nodes = {id(value): as_node(value, op) for value in values}
    return [nodes[id(value)] for value in values]


def as_index_array(value: Any) -> np.ndarray:
    """Return indices or a mask as a NumPy array. A tensor is computed now, for its shape's sake."""
    is_lazy = hasattr(value, "_as_operand") or is_dask_array(value)
    marks_missing = hasattr(value, "_marks_missing") or isinstance(value, IdsWithGaps)
    value = value.compute() if is_lazy else value
    if np.ma.is_masked(value):
        raise UnsupportedError("an index is a masked array; call .filled() on it first")
    array = np.asarray(value.todense() if is_sparse(value) else value)
    if not array.size and isinstance(value, list | tuple):
        return array.astype(np.intp)
    if array.dtype.kind not in "biu":
        raise InvalidIndexError(
            f"an index is an array of {array.dtype}; give integers, or booleans for a mask"
        )
    return array.view(IdsWithGaps) if marks_missing and array.min(initial=0) < 0 else array


def as_key(key: Any) -> list[Any]:
    """Return the items of an index expression, in which all that has an axis is a NumPy array."""
    items = key if isinstance(key, tuple) else (key,)
    return [
        as_index_array(item)
        if isinstance(item, list | tuple) or np.ndim(item)
        else _as_scalar(item)
        for item in items
    ]


def _as_scalar(item: Any) -> Any:
    if hasattr(item, "_marks_missing") or isinstance(item, IdsWithGaps):
        item = as_index_array(item)
    return item[()] if isinstance(item, np.ndarray) and type(item) is not IdsWithGaps else item


def as_integer(value: Any, op: str, what: str, least: int | None = None) -> int:
    """Check that the argument called `what` is an integer, and no smaller than `least`."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or (least is not None and number < least):
        wanted = "an integer" if least is None else f"an integer from {least} up"
        raise InvalidArgumentError(f"{op}: {what} is {value!r}; give {wanted}")
    if abs(number) >= 2**62:
        raise InvalidArgumentError(f"{op}: {what} is {number}; give one within ±2**62")
    return number


def is_flag(value: object) -> bool:
    """Whether this is a boolean. Newer versions of SciPy give one as an array with no axes."""
    return isinstance(value[()] if isinstance(value, np.ndarray) else value, bool | np.bool_)


def as_shape(sizes: Any, op: str, least: int = 0) -> Shape:
    """Check a shape, which may be given as one size."""
    sizes = sizes if np.iterable(sizes) else (sizes,)
    return tuple(as_integer(size, op, "a size in the shape", least) for size in sizes)


def to_user(block: Block) -> Any:
    """A computed block as users get it: a NumPy array, or a pydata array if it is sparse."""
    return to_pydata(block) if sp.issparse(block) else block
