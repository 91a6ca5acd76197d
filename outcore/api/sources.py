"""Where tensors come from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, TypeVar, Unpack, overload

import numpy as np

from outcore.api.core.conversion import TensorLike, as_integer, as_node, as_shape
from outcore.api.factor.factor import Factor
from outcore.api.factor.stores import open_factor
from outcore.api.quantized.tensor import QuantizedTensor, with_stored_range
from outcore.api.tables.files import open_columns
from outcore.api.tables.segment_ids import SegmentIds
from outcore.api.tensor import Tensor
from outcore.api.xarray.combining import combine_by_coordinates
from outcore.base.dtypes import QUANTIZED, as_dtype
from outcore.base.errors import InvalidArgumentError, UnsupportedError
from outcore.graph.core.leaves import Constant, Full
from outcore.graph.linalg.matrices import DiagonalMatrix, diagonal_shape
from outcore.scheduling.disks import name_io_errors
from outcore.scheduling.options import resolve
from outcore.storage.files.locate import locate, locate_all, locate_given
from outcore.storage.formats.numpy.npy import open_flat
from outcore.storage.formats.registry import open_data
from outcore.storage.formats.tables.files import is_table
from outcore.storage.formats.weights import tensorflow_package
from outcore.storage.source import Data

_Kind = TypeVar("_Kind", bound=Tensor | Factor)


def asarray(x: TensorLike, dtype: Any = None) -> Tensor:
    """Wrap a NumPy, SciPy, pydata/sparse, Dask or xarray array without copying it.

    An `np.memmap` is read from its file, a tile at a time. Lazy arrays stay lazy.

    >>> oc.asarray([[1, 2], [3, 4]], "float32").shape
    (2, 2)
    """
    tensor = x if isinstance(x, Tensor) else Tensor(as_node(x, "asarray"))
    return tensor if dtype is None else tensor.astype(dtype)


class _OpenOptions(TypedDict, total=False):
    decode: bool | None
    blank_rows: str | None
    exact: bool
    storage_options: Mapping[str, Any] | None


@overload
def open(path: Any, key: Any = ..., **options: Unpack[_OpenOptions]) -> Tensor: ...
@overload
def open(
    path: Any, key: Any = ..., *, kind: type[_Kind], **options: Unpack[_OpenOptions]
) -> _Kind: ...
def open(
    path: Any,
    key: Any = None,
    *,
    kind: type | None = None,
    decode: bool | None = None,
    blank_rows: str | None = None,
    exact: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> Tensor | Factor:
    """Open Zarr, .npy, Matrix Market, .npz, HDF5, AnnData, NetCDF, MATLAB or safetensors data.

    Only metadata is read. `key` names one array among several, and `path` may be an fsspec URL.
    A list of paths, or a pattern such as "sst/*.nc", is joined along the files' coordinates.
    A saved `Factor` or `QuantizedTensor` opens as one. Give its class as `kind` to tell an editor
    so, and to make anything else an error.

    In a Parquet, CSV or TSV table, `key` is a column, or a list of columns for a matrix. A folder,
    a list or a pattern gives the files' rows in turn. Text is imported at once, into scratch. A
    row of blank cells is an error unless `blank_rows` is "skip" or "keep". So is an integer that
    float64 would round, unless `exact` is False.

    Packed values are scaled and missing ones become NaN, as the CF conventions say, unless `decode`
    is False. Plain integers of NetCDF or of a table may have gaps only if it is True.

    >>> np.save("a.npy", np.arange(3))
    >>> oc.open("a.npy").compute()
    array([0, 1, 2])
    """
    if decode not in (None, True, False):
        raise InvalidArgumentError(f"open: decode is {decode!r}; give True or False")
    if kind not in (None, Tensor, QuantizedTensor, Factor):
        raise InvalidArgumentError(f"open: kind is {kind!r}; give oc.Factor or a class of tensor")
    with name_io_errors():
        locations = locate_all(path, storage_options, "open")
        if is_table(locations, key):
            options = resolve("open", {"storage_options": storage_options, "client": False})
            columns = open_columns(path, key, bool(decode), options, blank_rows, exact)
            opened: Tensor | Factor = Tensor(Constant(columns))
        elif blank_rows is not None:
            raise InvalidArgumentError(f"open: {locations[0]} is no table; leave out blank_rows")
        else:
            arrays = [open_data(each, key, decode) for each in locations]
            arrays[0].searched = locate_given(path, storage_options)
            opened = _wrap_arrays(arrays, list(map(str, locations)))
    if kind and not isinstance(opened, kind):
        raise InvalidArgumentError(
            f"open: {locations[0]} holds no {kind.__name__}; check the path, or leave out kind"
        )
    return opened


def _wrap_arrays(arrays: Sequence[Data], names: Sequence[str]) -> Tensor | Factor:
    if len(arrays) > 1:
        parts = [Tensor(Constant(each)).to_xarray() for each in arrays]
        node, labels = combine_by_coordinates(parts, names)
        tensor = Tensor(node)
        tensor._labels = labels
        return tensor
    stored, notes = Constant(arrays[0]), arrays[0].notes
    if notes.get("segment_ids"):
        return SegmentIds(stored)
    return open_factor(stored) if "factor" in notes else with_stored_range(stored, notes)


def immutable_const(
    path: Any,
    dtype: Any,
    shape: Any,
    offset: int = 0,
    *,
    order: str = "C",
    package: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Tensor:
    """A file of bare elements from byte `offset`, as `ndarray.tofile` writes them.

    The file is read a tile at a time and never written to. `dtype` may name a byte order. If
    `path` is one of TensorFlow's `memmapped_package://` regions, `package` is its file.

    >>> np.arange(4, dtype=">i2").tofile("a.bin")
    >>> oc.immutable_const("a.bin", ">i2", (2, 2), order="F").compute()
    array([[0, 2],
           [1, 3]], dtype=int16)
    """
    op = "immutable_const"
    if str(path).startswith(tensorflow_package.PREFIX) != (package is not None):
        raise UnsupportedError(
            f"{op}: the path is {path} and package is {package}; give a file alone, or a "
            f"{tensorflow_package.PREFIX} region with the file of its package"
        )
    if order not in ("C", "F"):
        raise InvalidArgumentError(f"{op}: order is {order!r}; use 'C' or 'F'")
    native = as_dtype(dtype, op)
    stored = native if isinstance(dtype, str) and dtype in QUANTIZED else np.dtype(dtype)
    location = locate(path if package is None else package, storage_options, op)
    layout = stored, as_shape(shape, op), as_integer(offset, op, "offset", 0), order == "F"
    with name_io_errors():
        if package is None:
            return Tensor(Constant(open_flat(location, *layout)))
        return Tensor(Constant(tensorflow_package.open_package(location).view(str(path), *layout)))


def eye(
    rows: int,
    columns: int | None = None,
    k: int = 0,
    dtype: Any = "float64",
    *,
    sparse: bool = False,
) -> Tensor:
    """Ones on diagonal `k`. It takes no memory, and its zero tiles cost nothing.

    >>> oc.eye(2, 3, k=1).compute()
    array([[0., 1., 0.],
           [0., 0., 1.]])
    """
    shape, k = (
        as_shape((rows, rows if columns is None else columns), "eye"),
        as_integer(k, "eye", "k"),
    )
    ones = Full(diagonal_shape(shape, k), as_dtype(dtype, "eye"), 1)
    return Tensor(DiagonalMatrix(ones, shape, k, bool(sparse)))
