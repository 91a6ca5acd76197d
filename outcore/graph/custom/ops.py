"""Users' own tile functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from outcore.base import buffers
from outcore.base.dtypes import INEXACT, SUPPORTED
from outcore.base.errors import InvalidArgumentError
from outcore.base.regions import Grid, Region, Shape, band, boxes, extent, index, volume, whole
from outcore.base.sparse_arrays import from_user, to_pydata
from outcore.graph.array.views import Needs, broadcast_shape, unbroadcast
from outcore.graph.core import cost
from outcore.graph.core.lowering import Planner
from outcore.graph.core.materialize import Materialize, materialize
from outcore.graph.core.node import Fused, Node, check_field, node
from outcore.graph.custom.pairwise_gradient import differentiate_pairwise
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout
from outcore.storage.tiles.sparse import csr_bytes

# A user's function is assumed to allocate this many blocks of its result's size.
_TEMPORARIES = 6
_MOST_BROADCAST = 16
_CACHED_ELEMENTS = 2**15


def _check_dense(op: str, block: Any, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Return what a user's function returned, as an array of the declared shape and dtype."""
    if np.ma.is_masked(block):
        raise InvalidArgumentError(
            f"{op}: the function returned masked elements, and a tensor has no mask; call "
            ".filled(np.nan) on its result"
        )
    block = np.asarray(block.todense() if hasattr(block, "todense") else block)
    if block.shape != shape:
        advice = (
            "return a row for each of the first points and a column for each of the second"
            if op == "pairwise"
            else "keep the block's shape, or give shape= and name what changes in whole_axes="
        )
        raise InvalidArgumentError(
            f"{op}: the function returned shape {block.shape}, where {shape} was due; {advice}"
        )
    if not np.can_cast(block.dtype, dtype, "same_kind"):
        advice = (
            f"pass dtype='{block.dtype.name}'" if block.dtype in SUPPORTED else "return numbers"
        )
        raise InvalidArgumentError(
            f"{op}: the function returned {block.dtype.name}, where {dtype.name} was due; {advice}"
        )
    return _cast_faithfully(op, block, dtype)


def _cast_faithfully(op: str, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Cast `values` to `dtype`. A float may be rounded, but no value is truncated or wrapped."""
    if values.dtype == dtype:
        return values
    drops_imaginary = values.dtype.kind == "c" and dtype.kind != "c"
    with np.errstate(invalid="ignore"):
        result = (values.real if drops_imaginary else values).astype(dtype)
    lost = (drops_imaginary and values.imag != 0) if dtype in INEXACT else result != values
    if np.any(lost):
        raise InvalidArgumentError(
            f"{op}: the function returned {values[lost][0]}, which {dtype.name} cannot hold; "
            f"pass dtype='{values.dtype.name}'"
        )
    return result


def protect(block: Block) -> Any:
    """A block may be shared with other readers, so a user's function must not change it."""
    if sp.issparse(block):
        return to_pydata(block.copy())
    view = block.view()
    view.flags.writeable = False
    return view


@node
class Pairwise(Fused):
    """The matrix of a user's function over the rows of `x` and the rows of `y`."""

    function: Callable[..., Any]
    x: Node
    y: Node
    dtype: np.dtype
    params: tuple[Node, ...] = ()
    derivative: Callable[..., Any] | None = check_field(None)
    # Tracing needs the user's tensors, which are a layer above. So this is `api/ops/tracing.py`'s.
    pull_back: Any = check_field(None)
    name, is_opaque = "pairwise", True

    def __post_init__(self) -> None:
        self.shape = (self.x.shape[0], self.y.shape[0])
        self._features = self.x.size // max(1, self.shape[0])
        self.cost = cost.TRANSCENDENTAL + 2 * self._features

    @property
    def grain(self) -> Shape:
        return (64, 64)

    def needs(self, region: Region) -> Needs:
        pairs = zip((self.x, self.y), region, strict=True)
        needs = [(points, (span, *whole(points.shape[1:]))) for points, span in pairs]
        return [*needs, *((each, whole(each.shape)) for each in self.params)]

    def working_bytes(self, region: Region) -> int:
        # Subtracting points by broadcasting takes a block for each feature. With many features,
        # the function is assumed to use a matrix product instead.
        return 8 * volume(region) * (_TEMPORARIES + 2 * min(self._features, _MOST_BROADCAST))

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        (x, y, *params), shape = map(protect, blocks), extent(region)
        if self._features > _MOST_BROADCAST or volume(region) <= 2 * _CACHED_ELEMENTS:
            if self._features <= _MOST_BROADCAST and volume(region) > _CACHED_ELEMENTS // 4:
                buffers.keep_heap(self.working_bytes(region) * 3 // 4)
            return _check_dense(self.name, self.function(x, y, *params), shape, self.dtype)
        # The function runs several times as fast if its temporaries stay in the cache.
        width = min(shape[1], max(512, _CACHED_ELEMENTS // shape[0]))
        box = _CACHED_ELEMENTS // width, width
        buffers.keep_heap(self.working_bytes(whole(box)))
        out = buffers.empty(shape, self.dtype) if out is None else out
        for part in boxes(whole(shape), box):
            block = self.function(x[index(part[:1])], y[index(part[1:])], *params)
            out[index(part)] = _check_dense(self.name, block, extent(part), self.dtype)
            del block
        return out

    def gradients(self, upstream: Node, positions: Sequence[int]) -> Sequence[Node | None]:
        samples = make_up_arguments(self.inputs)
        with np.errstate(all="ignore"):
            try:
                ones = np.ones_like(self.function(*samples), upstream.dtype)
            except Exception:  # The function rejects made-up values, so only real blocks can tell.
                pass
            else:
                self.pull_back(self.function, self.derivative, samples, ones, positions)
        return differentiate_pairwise(self, upstream, positions)


def make_up_arguments(operands: Sequence[Node]) -> list[np.ndarray]:
    """Return ones for a few points on each side and for the parameters, to try a function on."""
    shapes = [(2 + at, *x.shape[1:]) if at < 2 else x.shape for at, x in enumerate(operands)]
    return [np.ones(shape, x.dtype) for shape, x in zip(shapes, operands, strict=True)]


@node
class MapBlocks(Fused):
    """A user's function, applied to matching blocks of `operands`."""

    function: Callable[..., Any]
    operands: tuple[Node, ...]
    dtype: np.dtype
    whole_axes: tuple[int, ...]
    sparse_result: bool
    sparse_blocks: tuple[bool, ...]  # The function expects sparse blocks of these operands.
    unit: Shape | None  # If it is given, blocks are cut at its multiples.
    name = "map_blocks"
    cost = cost.TRANSCENDENTAL

    def __post_init__(self) -> None:
        self.shape = broadcast_shape(self.name, *(each.shape for each in self.operands))
        first = self.operands[0]
        self.sparse = self.sparse_result and first.sparse and first.shape == self.shape
        self.pattern = first.pattern if self.sparse else None
        self.compiled = any(self.sparse_blocks)  # Importing pydata/sparse loads Numba.

    @property
    def grain(self) -> Shape:
        sizes = enumerate(zip(self.shape, self.unit or (1,) * self.ndim, strict=True))
        return tuple(max(1, n) if a in self.whole_axes else unit for a, (n, unit) in sizes)

    def _widen(self, region: Region) -> Region:
        return tuple(
            range(self.shape[a]) if a in self.whole_axes else s for a, s in enumerate(region)
        )

    def needs(self, region: Region) -> Needs:
        return [(each, unbroadcast(self._widen(region), each.shape)) for each in self.operands]

    def working_bytes(self, region: Region) -> int:
        itemsize = max(each.dtype.itemsize for each in (self, *self.operands))
        return (
            _TEMPORARIES * self.block_bytes(self._widen(region)) * itemsize // self.dtype.itemsize
        )

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        block, given = self.function(*map(protect, blocks)), self._widen(region)
        if not self.sparse:
            return _check_dense(self.name, block, extent(given), self.dtype)[index(region, given)]
        matrix = from_user(block, self.name)
        if matrix is None or matrix.shape != extent(given) or matrix.nnz > blocks[0].nnz:
            raise InvalidArgumentError(
                "map_blocks: for a sparse result the function must return a sparse block of the "
                "same shape with no more entries; call .todense() on the input otherwise"
            )
        self._check_places(matrix, given)
        part = matrix[index(region, given)[:2]]
        values = _cast_faithfully(self.name, part.data, self.dtype)
        return sp.csr_array((values, part.indices, part.indptr), shape=part.shape)

    def _check_places(self, matrix: sp.csr_array, given: Region) -> None:
        """Tiles are planned from the operand's entries, so one that moves away could be lost."""
        assert self.pattern is not None
        grid = self.pattern.grid
        if volume(grid.touching(given)) == 1:
            return
        places = zip(matrix.tocoo().coords, given, strict=True)
        tiles = tuple(
            np.searchsorted(grid.edges(axis) - span.start, at, "right") - 1
            for axis, (at, span) in enumerate(places)
        )
        counts = sp.csr_array((np.ones(matrix.nnz, np.int64), tiles), shape=grid.counts)
        if (counts > self.pattern.counts).nnz:
            raise InvalidArgumentError(
                "map_blocks: the function moved entries of a sparse block to other places; keep "
                "each entry where it is, or call .todense() on the input"
            )

    def lower(self, planner: Planner) -> Node:
        # Storing the result runs the function once for each element, however often it is read.
        is_in_rows = min(self.whole_axes, default=self.ndim) + len(self.whole_axes) == self.ndim
        if self.sparse or is_in_rows:
            return materialize(planner, self)
        return self._store_in_lines(planner)

    def _store_in_lines(self, planner: Planner) -> Node:
        """Cut only the axes that are not whole, as finely as the budget needs."""
        # The result may be far smaller than the operands, so the largest of them sizes the tiles.
        x = max(self.operands, key=lambda each: each.size)
        size = max(each.block_bytes(whole(each.shape)) for each in (self, *self.operands))
        lines = tuple(1 if a in self.whole_axes else n for a, n in enumerate(self.shape))
        most = max(1, planner.streaming_elements(size, 1) * math.prod(lines) // max(1, size))
        depth = self.size // max(1, math.prod(lines))

        def propose() -> Iterator[Materialize]:
            chunk = band(lines, 1, (1,) * (self.ndim - x.ndim) + x.grain)
            # Tiles of whole chunks may be too few to keep the slots busy.
            is_shared = math.prod(lines) >= planner.slots * math.prod(chunk)
            for unit in (chunk, None) if is_shared else (None,):
                fused, sizes = replace(self, unit=unit), range(most.bit_length())
                for tile in dict.fromkeys(
                    band(self.shape, (most >> n) * depth, fused.grain) for n in sizes
                ):
                    grid = Grid.regular(self.shape, tuple(map(planner.cap, tile)))
                    yield Materialize(fused, Layout(grid, self.dtype))

        return planner.first_fitting(propose())


@node
class MapAlongAxes(MapBlocks):
    """A user's function that gives the whole axes new `sizes`, and a dense result.

    A size of None stands for an axis that the function drops, and that this node keeps with size 1.
    """

    sizes: tuple[int | None, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._given = self.shape
        self.shape = self._put_on_whole_axes(
            self.shape, [1 if n is None else n for n in self.sizes]
        )

    def _put_on_whole_axes(self, items: Sequence[Any], others: Sequence[Any]) -> tuple[Any, ...]:
        placed = dict(zip(self.whole_axes, others, strict=True))
        return tuple(placed.get(axis, item) for axis, item in enumerate(items))

    def find_returned_shape(self, shape: Shape) -> Shape:
        """Return the shape that the function must return for blocks that broadcast to `shape`."""
        return tuple(n for n in self._put_on_whole_axes(shape, self.sizes) if n is not None)

    def needs(self, region: Region) -> Needs:
        given = self._put_on_whole_axes(region, [range(self._given[a]) for a in self.whole_axes])
        return [(each, unbroadcast(given, each.shape)) for each in self.operands]

    def working_bytes(self, region: Region) -> int:
        given = (_bound_block_bytes(*need) for need in self.needs(region))
        return _TEMPORARIES * max(self.block_bytes(self._widen(region)), *given)

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        block, made = self.function(*map(protect, blocks)), self._widen(region)
        block = _check_dense(self.name, block, self.find_returned_shape(extent(made)), self.dtype)
        return block.reshape(extent(made))[index(region, made)]

    def lower(self, planner: Planner) -> Node:
        return self._store_in_lines(planner)


def _bound_block_bytes(x: Node, region: Region) -> int:
    """Return the most bytes of any block of `x` that is as large as `region`."""
    if not x.sparse or x.pattern is None or not volume(region):
        return x.block_bytes(region)
    entries = volume(region)
    for axis, span in enumerate(region):
        edges = x.pattern.grid.edges(axis)
        before = np.append(0, x.pattern.counts.sum(1 - axis).cumsum())
        reached = np.minimum(edges.searchsorted(edges[1:] - 1 + len(span)), len(edges) - 1)
        entries = min(entries, int((before[reached] - before[:-1]).max()))
    return csr_bytes(extent(region), entries, x.dtype)
