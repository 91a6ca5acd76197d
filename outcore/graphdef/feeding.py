"""The tensors that a caller gives a graph."""

from __future__ import annotations

import numpy as np

from outcore.api.core.conversion import TensorLike, as_node
from outcore.api.tensor import Tensor
from outcore.base.dtypes import INEXACT, as_dtype
from outcore.base.errors import InvalidArgumentError, UnsupportedError
from outcore.graph.core.leaves import value_of
from outcore.graphdef.attributes import Attributes
from outcore.graphdef.schema import Message

PLACEHOLDERS = ("Placeholder", "PlaceholderV2")


def feed(node: Message, value: TensorLike) -> Tensor:
    """Convert a value that replaces an output of `node`, and check it against a placeholder."""
    tensor = Tensor(as_node(value, "the input")).todense()
    if node.op not in PLACEHOLDERS:
        return tensor
    attributes = Attributes(node)
    dtype = as_dtype(attributes.get("dtype", "type"), node.op)
    if type(value) in (list, tuple, int, float, complex):
        tensor = _retype(tensor, dtype)
    if tensor.dtype != dtype:
        raise UnsupportedError(f"the input is {tensor.dtype}; convert it to {dtype}")
    shape = attributes.get("shape", "shape", None)
    if shape is not None and not _fits(tensor.shape, shape):
        raise InvalidArgumentError(
            f"the input has shape {tensor.shape}; give shape {shape}, where -1 is any size"
        )
    return tensor


def _retype(numbers: Tensor, dtype: np.dtype) -> Tensor:
    """Python's numbers have no dtype, so they take the placeholder's if it can hold them."""
    array = value_of(numbers._node)
    assert array is not None
    if array.dtype.kind == "c" and dtype.kind != "c":
        return numbers
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    holds = dtype in INEXACT or (converted == array).all()
    return Tensor(as_node(converted, "the input")) if holds else numbers


def _fits(shape: tuple[int, ...], pattern: tuple[int, ...]) -> bool:
    sizes = zip(shape, pattern, strict=False)
    return len(shape) == len(pattern) and all(wanted in (-1, size) for size, wanted in sizes)
