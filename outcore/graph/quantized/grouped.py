"""Quantized ops with one range for each group of elements.

A group is a box of the shape `groups`, and the bounds have one element for each such box.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from outcore.base import buffers
from outcore.base.errors import InvalidArgumentError
from outcore.base.regions import Region, Shape, ceil_div, extent, volume
from outcore.graph.array.elementwise import Elementwise, Function
from outcore.graph.array.indexing import getitem
from outcore.graph.array.rearrange import concatenate, reshape
from outcore.graph.array.views import Needs, dense
from outcore.graph.core import cost
from outcore.graph.core.node import Fused, Node, node
from outcore.graph.quantized.ops import FLOAT32, Quantized, refuse_nan
from outcore.graph.reductions.op import reduce
from outcore.kernels.quantized import grouped as kernels
from outcore.kernels.quantized.ops import check_dequantize, quantize_range
from outcore.kernels.reductions.declared import Reduction
from outcore.storage.source import Block

RANGE_BYTES = 64  # Working out the scaling of one range takes this much in temporaries.
_BOUND = Function("quantized_range", kernels.pick_bound, 8 * cost.SIMPLE, RANGE_BYTES)


def shape_groups(shape: Shape, axis: int | None, block_size: int | None) -> Shape:
    """Return the box that shares a range: all of `shape`, a slice, or a block along `axis`."""
    if block_size is None:
        return tuple(1 if at == axis else max(1, size) for at, size in enumerate(shape))
    return tuple(block_size if at == axis else 1 for at in range(len(shape)))


def count_groups(shape: Shape, axis: int | None, block_size: int | None) -> Shape:
    """Return the shape of the bounds, with as many axes as `shape`."""
    if block_size is None:
        return tuple(size if at == axis else 1 for at, size in enumerate(shape))
    return tuple(map(ceil_div, shape, shape_groups(shape, axis, block_size)))


def find_groups(region: Region, groups: Shape) -> Region:
    """Return the region of the bounds that the elements of `region` use."""
    pairs = zip(region, groups, strict=True)
    return tuple(range(span.start // size, ceil_div(span.stop, size)) for span, size in pairs)


def reduce_groups(x: Node, reduction: Reduction, axis: int, block_size: int | None) -> Node:
    """Reduce each slice along `axis`, or each block. The result has the shape of the bounds."""
    if not x.size:
        raise InvalidArgumentError(f"quantize: shape {x.shape} is empty; give both bounds")
    if block_size is None:
        return reduce(x, reduction, [at for at in range(x.ndim) if at != axis], keepdims=True)
    count, rest = divmod(x.shape[axis], block_size)
    full, last = (
        getitem(dense(x), (*[slice(None)] * axis, part))
        for part in (slice(count * block_size), slice(count * block_size, None))
    )
    shape = *x.shape[:axis], count, block_size, *x.shape[axis + 1 :]
    parts = [reduce(reshape(full, shape), reduction, axis + 1)] if count else []
    parts += [reduce(last, reduction, axis, keepdims=True)] if rest else []
    return concatenate(parts, axis) if len(parts) > 1 else parts[0]


@node
class _Grouped(Fused):
    operand: Node
    low: Node
    high: Node
    groups: Shape
    dtype: np.dtype
    options: tuple[tuple[str, Any], ...]
    cost = 3 * cost.SIMPLE
    compiled = True

    def __post_init__(self) -> None:
        self.shape = self.operand.shape

    @property
    def grain(self) -> Shape:
        return self.operand.grain

    def needs(self, region: Region) -> Needs:
        bounds = find_groups(region, self.groups)
        return [(self.operand, region), (self.low, bounds), (self.high, bounds)]

    def working_bytes(self, region: Region) -> int:
        # A region that is not aligned with the blocks touches one more of them.
        counts = [
            min(ceil_div(len(span) - 1, size) + 1, most)
            for span, size, most in zip(region, self.groups, self.low.shape, strict=True)
        ]
        has_blocks = any(1 < size < n for size, n in zip(self.groups, self.shape, strict=True))
        spread = 24 * volume(region) * has_blocks + 24 * min(volume(region), 2**16)
        return self.block_bytes(region) + spread + RANGE_BYTES * int(np.prod(counts))

    def _spread(self, terms: Sequence[np.ndarray], region: Region) -> tuple[np.ndarray, ...]:
        """Repeat each block's terms, so that they broadcast against the elements."""
        spans = zip(region, find_groups(region, self.groups), self.groups, strict=True)
        for axis, (span, blocks, size) in enumerate(spans):
            if 1 < len(blocks) < len(span):
                edges = np.arange(blocks.start, blocks.stop + 1) * size
                counts = np.diff(edges.clip(span.start, span.stop))
                terms = [each.repeat(counts, axis) if each.ndim else each for each in terms]
        return tuple(terms)


@node
class GroupedQuantize(_Grouped):
    """The codes of `operand`."""

    refuses_nan: bool = False
    name = "quantize"
    quantizes = True

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        (values, low, high), options = blocks, dict(self.options)
        scaling = self._spread(kernels.find_scaling(low, high, **options), region)
        if self.refuses_nan:
            refuse_nan(values)
        out = buffers.empty(extent(region), self.dtype) if out is None else out
        kernels.encode(values, scaling, out, options["mode"], options["round_mode"])
        return out


@node
class GroupedDequantize(_Grouped):
    """The values that the codes in `operand` stand for."""

    name = "dequantize"

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        codes, low, high = blocks
        line = kernels.find_line(low, high, codes.dtype, **dict(self.options))
        out = buffers.empty(extent(region), self.dtype) if out is None else out
        kernels.decode(codes, self._spread(line, region), out)
        return out


def quantize(
    x: Node, low: Node, high: Node, groups: Shape, refuses_nan: bool, **options: Any
) -> Quantized:
    """Return the codes of float32 `x`, and their ranges. `options` are those of the kernel."""
    quantize_range(0, 1, **options)  # This checks the options.
    settings = tuple(options.items())
    bounds = (Elementwise(_BOUND, (low, high), FLOAT32, (*settings, ("which", i))) for i in (0, 1))
    codes = GroupedQuantize(dense(x), low, high, groups, options["dtype"], settings, refuses_nan)
    return Quantized(codes, *bounds)


def dequantize(x: Quantized, groups: Shape, mode: str, narrow_range: bool, dtype: np.dtype) -> Node:
    """Return the real values that the codes stand for."""
    check_dequantize(x.codes.dtype, mode, dtype)
    options = ("mode", mode), ("narrow_range", bool(narrow_range))
    return GroupedDequantize(dense(x.codes), x.low, x.high, groups, dtype, options)
