"""The steps by which integer sums and products give the true result or raise."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from outcore.base.dtypes import promote
from outcore.base.regions import Region
from outcore.graph.array.elementwise import CAST, Elementwise, Function, cast, elementwise, ufunc
from outcore.graph.core import cost
from outcore.graph.core.node import Node
from outcore.kernels import integers as kernels
from outcore.kernels.reductions import state
from outcore.kernels.reductions.declared import PROD, SUM, Reduction
from outcore.kernels.reductions.finishers import first_plane
from outcore.kernels.reductions.wrapping import CheckedProduct, CheckedSum
from outcore.storage.source import Block

_NARROW = Function("narrow", kernels.narrow, 2 * cost.SIMPLE)
_MULTIPLY = Function(
    "multiply", kernels.multiply_exactly, 2 * cost.SIMPLE, temporary_bytes=17, uses_out=True
)


class _ExactProduct(Elementwise):
    """Two sparse operands go to the kernel too, where `Elementwise` would hand them to SciPy."""

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        if self.sparse and all(each.sparse for each in self.inputs):
            return kernels.multiply_exactly(*blocks)
        return super().apply(region, blocks, out)


def convert_exactly(x: Node, dtype: np.dtype, op: str) -> Node:
    """Do as `cast` does, but raise in the name of `op` if an integer would wrap around."""
    if dtype.kind not in "iu" or np.can_cast(x.dtype, dtype):
        return cast(x, dtype)
    real = x if x.dtype.kind in "iu" else cast(x, np.dtype("float64"))
    return elementwise(_NARROW, real, dtype=dtype, op=op)


def multiply_exactly(a: Node, b: Node, op: str) -> Node:
    """Multiply element by element, and raise if an integer would wrap around."""
    if (dtype := promote(a.dtype, b.dtype)).kind not in "iu":
        return ufunc(np.multiply, a, b)
    wide = kernels.widen_integer(dtype)
    product = elementwise(_MULTIPLY, cast(a, wide), cast(b, wide))
    return convert_exactly(_ExactProduct(**product.arguments()), dtype, op)


def check_wrapping(
    reduction: Reduction, x: Node, count: int, dtype: np.dtype, op: str
) -> Reduction | CheckedProduct:
    """Return `reduction`, with a check if `count` elements of `x` can give more than `dtype`."""
    if dtype.kind not in "iu" or reduction not in (SUM, PROD):
        return reduction
    largest = _bound_elements(x)
    if reduction == PROD:
        return CheckedProduct(op) if largest > 1 else PROD
    if largest * count <= np.iinfo(dtype).max:
        return SUM
    accumulator = state.total if largest * count < 2**63 else state.unwrapped_total
    return CheckedSum("sum", accumulator, first_plane, op=op)


def _bound_elements(x: Node) -> int:
    """Bound the absolute values in `x` by its dtype, or by the one that it was widened from."""
    while (
        isinstance(x, Elementwise)
        and x.function == CAST
        and np.can_cast(x.inputs[0].dtype, x.dtype)
    ):
        x = x.inputs[0]
    return 1 if x.dtype.kind == "b" else max(np.iinfo(x.dtype).max, -np.iinfo(x.dtype).min)
