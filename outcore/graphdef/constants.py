"""The value of a Const node."""

from __future__ import annotations

import math

import numpy as np

from outcore.api.ops.arrays import concatenate
from outcore.api.sources import asarray
from outcore.api.tensor import Tensor
from outcore.base.dtypes import HALVES, as_dtype
from outcore.base.errors import FormatError
from outcore.graph.core.leaves import Full
from outcore.graphdef.attributes import check_nothing_dropped, dtype_name, shape_of
from outcore.graphdef.schema import Message
from outcore.storage.source import check_shape

# Each dtype maps to the list that holds it and its entries' type.
# Smaller integers are in int_val.
_LISTS = {
    "float16": ("half_val", "uint16"),
    "bfloat16": ("half_val", "uint16"),
    "float32": ("float_val", "float32"),
    "float64": ("double_val", "float64"),
    "complex64": ("scomplex_val", "float32"),
    "complex128": ("dcomplex_val", "float64"),
    "int64": ("int64_val", "int64"),
    "uint32": ("uint32_val", "uint32"),
    "uint64": ("uint64_val", "uint64"),
    "bool": ("bool_val", "bool"),
}
# Repeats beyond this many elements stay lazy, since a few bytes can claim any shape.
_MOST_REPEATED = 4096


def decode_tensor(proto: Message) -> Tensor:
    """Decode a TensorProto. As in TensorFlow, a short list repeats its last value."""
    dtype, shape = as_dtype(dtype_name(proto.dtype), "Const"), shape_of(proto.tensor_shape)
    check_nothing_dropped(proto)
    if shape is None or min(shape, default=0) < 0:
        raise FormatError(f"the value's shape is {shape or 'unknown'}; give every size")
    check_shape(shape, dtype, "the value")
    size = math.prod(shape)
    field, entry = _LISTS.get(dtype.name, ("int_val", dtype.name))
    held = [each.name for each, _ in proto.ListFields() if each.name.endswith(("_val", "_content"))]
    if held == ["tensor_content"]:
        return asarray(_decode_bytes(proto.tensor_content, dtype, size).reshape(shape))
    if held not in ([], [field]):
        raise FormatError(
            f"the {dtype.name} value is in {' and '.join(held)}; put it in {field} or in "
            "tensor_content alone"
        )
    values = _decode_list(getattr(proto, field), field, entry, dtype)
    if len(values) > size:
        raise FormatError(f"{field} has {len(values)} values for shape {shape}; repair one of them")
    if len(values) == size and size:
        return asarray(values.reshape(shape))
    last, repeats = values[-1] if len(values) else dtype.type(0), size - len(values)
    if 0 < repeats <= _MOST_REPEATED:
        return asarray(np.concatenate([values, np.full(repeats, last, dtype)]).reshape(shape))
    if len(values) < 2:
        return Tensor(Full(shape, dtype, last))
    return concatenate([values, Tensor(Full((repeats,), dtype, last))]).reshape(shape)


def _decode_bytes(content: bytes, dtype: np.dtype, size: int) -> np.ndarray:
    if len(content) != size * dtype.itemsize:
        raise FormatError(
            f"tensor_content has {len(content)} bytes, and {size} elements of {dtype.name} take "
            f"{size * dtype.itemsize}; export the graph again"
        )
    return np.frombuffer(content, dtype)


def _decode_list(listed: Message, field: str, entry: str, dtype: np.dtype) -> np.ndarray:
    try:
        entries = np.fromiter(listed, entry, len(listed))
    except OverflowError as error:
        raise FormatError(f"{field} does not fit {dtype.name} ({error}); repair it") from None
    if dtype.kind == "c" and len(entries) % 2:
        raise FormatError(f"{field} has {len(entries)} entries; give real and imaginary pairs")
    return entries.view(dtype) if dtype.kind == "c" or dtype in HALVES else entries
