"""The dtypes in which NumPy's linear algebra works."""

import numpy as np

from outcore.base.dtypes import widen
from outcore.base.errors import InvalidArgumentError
from outcore.graph.array.elementwise import cast
from outcore.graph.array.reduce import FLOAT64
from outcore.graph.core.node import Node


def find_float_dtype(*operands: Node) -> np.dtype:
    """Return the dtype in which NumPy's linear algebra gives results for these operands."""
    return np.result_type(*(FLOAT64 if x.dtype.kind in "biu" else widen(x.dtype) for x in operands))


def as_float_matrix(x: Node, op: str) -> Node:
    """Check that `x` is one matrix, and convert it to a type that LAPACK takes."""
    if x.ndim != 2:
        raise InvalidArgumentError(f"{op}: expected one matrix, got shape {x.shape}; reshape it")
    return cast(x, find_float_dtype(x))
