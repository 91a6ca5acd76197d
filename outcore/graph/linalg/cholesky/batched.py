"""Cholesky factors of stacks of small matrices, many to a task."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from outcore.base.errors import NotPositiveDefiniteError
from outcore.base.regions import Coord, Grid, Shape, volume, whole
from outcore.graph.core.footprint import footprint
from outcore.graph.core.node import Node, Read, Stage, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.linalg.triangles import warn_if_asymmetric
from outcore.kernels.dense import products as dense_products
from outcore.kernels.dense import small_cholesky, triangular
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout

# Loading the compiled kernel pays only for at least this many matrices.
_COMPILED_FROM = 2000


def not_positive_definite(batch: Coord, pivot: int) -> NotPositiveDefiniteError:
    """Return the error for a bad pivot, counted from 1, in the matrix at index `batch`."""
    which = f"the matrix at batch index {batch}" if batch else "the matrix"
    return NotPositiveDefiniteError(
        f"cholesky: {which} is not positive definite: pivot {pivot} (counting from 1) is not a "
        "positive, finite number. Check its lower triangle, use float64, or add to its diagonal"
    )


@node
class BatchedCholesky(Stage):
    """Each tile holds the factors of `batch_tile` whole matrices."""

    a: Node
    batch_tile: Shape
    strict: bool
    name = "cholesky"

    def __post_init__(self) -> None:
        shape = self.a.shape
        self.set_layout(Layout(Grid.regular(shape, (*self.batch_tile, *shape[-2:])), self.a.dtype))
        self.exhaustive = self.strict
        many = math.prod(shape[:-2]) >= _COMPILED_FROM
        self.compiled = many and shape[-1] <= small_cholesky.LARGEST

    def work(self, coord: Coord) -> Work:
        region = self.layout.grid.region(coord)
        flops = volume(region) * self.shape[-1] / 3 * (4 if self.dtype.kind == "c" else 1)
        return Work(flops, [Read(self.a, region)], max(1, 200 / self.shape[-1]))

    def working_bytes(self) -> int:
        tile = whole(self.layout.grid.tile)
        if self.compiled:
            return footprint(self.a, tile) + self.tile_bytes
        return footprint(self.a, tile, into=True) + dense_products.packing_bytes(self.tile_bytes)

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        region = self.layout.grid.region(coord)
        a = reader.read(self.a, region) if self.compiled else reader.read_into(self.a, region, out)
        if self.strict:
            warn_if_asymmetric(a)
        pivots = self._factor_compiled(a, out) if self.compiled else triangular.factor_each(a)
        if self.strict and pivots.any():
            first = np.unravel_index(np.flatnonzero(pivots)[0], pivots.shape)
            batch = tuple(span[int(at)] for span, at in zip(region, first, strict=False))
            raise not_positive_definite(batch, int(pivots[first]))
        return out

    @staticmethod
    def _factor_compiled(a: np.ndarray, out: np.ndarray) -> np.ndarray:
        stack = (-1, *out.shape[-2:])
        target = out if out.flags.c_contiguous else np.empty(out.shape, out.dtype)
        pivots = small_cholesky.factor_batch(a.reshape(stack), target.reshape(stack))
        if target is not out:
            out[...] = target
        return pivots.reshape(out.shape[:-2])
