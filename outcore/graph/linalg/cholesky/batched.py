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
from outcore.graph.core.reads import Bound, Reads
from outcore.graph.linalg.checks import blocks as triangles
from outcore.graph.linalg.cholesky.checks import (
    Checks,
    describe_bad_pivot,
    find_bad_pivot,
    find_floors,
    find_singular,
)
from outcore.kernels.dense import products as dense_products
from outcore.kernels.dense import small_cholesky, triangular
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout

# Loading the compiled kernel pays only for at least this many matrices.
_COMPILED_FROM = 2000


def not_positive_definite(
    op: str, batch: Coord, row: int, share: float, dtype: np.dtype
) -> NotPositiveDefiniteError:
    """Return the error for the pivot of a `row` of the matrix at index `batch`."""
    which = f"the matrix at batch index {batch}" if batch else "the matrix"
    return describe_bad_pivot(op, which, f"pivot {row + 1} (counting from 1)", share, dtype)


@node
class BatchedCholesky(Stage):
    """Each tile holds the factors of `batch_tile` whole matrices."""

    a: Node
    batch_tile: Shape
    strict: bool
    checks: Checks
    name = "cholesky"

    def __post_init__(self) -> None:
        shape = self.a.shape
        self.set_layout(Layout(Grid.regular(shape, (*self.batch_tile, *shape[-2:])), self.a.dtype))
        self.exhaustive = self.strict
        self._floors = find_floors(np.arange(shape[-1]), self.dtype)
        self._refuses_singular = self.strict and not self.checks.allow_singular
        self._floors *= self._refuses_singular
        many = math.prod(shape[:-2]) >= _COMPILED_FROM
        self.compiled = many and shape[-1] <= small_cholesky.LARGEST

    def reads(self, coord: Coord) -> Reads:
        region = self.layout.grid.region(coord)
        return Read(self.a, region), Bound(self.a, region, 0)  # A failed matrix is read again.

    def work(self, coord: Coord) -> Work:
        flops = volume(self.layout.grid.region(coord)) * self.shape[-1] / 3
        return Work(flops * (4 if self.dtype.kind == "c" else 1), max(1, 200 / self.shape[-1]))

    def working_bytes(self) -> int:
        tile = whole(self.layout.grid.tile)
        vectors = 8 * self.tile_bytes // self.shape[-1]  # These are for `find_singular`.
        if self.compiled:
            return footprint(self.a, tile) + self.tile_bytes + vectors
        packing = dense_products.packing_bytes(self.tile_bytes)
        return footprint(self.a, tile, into=True) + packing + vectors

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        region = self.layout.grid.region(coord)
        a = next(reader) if self.compiled else reader.take(out)
        self._check_triangles(a)
        if self.compiled and self._refuses_singular:
            # Nearly every batch has only large pivots, and is then spared the estimate below.
            large = np.full_like(self._floors, np.finfo(self.dtype).eps ** (1 / 3))
            if not self._factor_compiled(a, out, large).any():
                return out
        diagonal = a.diagonal(0, -2, -1).copy()
        pivots = (
            self._factor_compiled(a, out, self._floors) if self.compiled else self._factor_each(a)
        )
        if self.strict and pivots.any():
            first = np.unravel_index(np.flatnonzero(pivots)[0], pivots.shape)
            batch = tuple(span[int(at)] for span, at in zip(region, first, strict=False))
            raise self._explain_failure(reader, batch, int(pivots[first]))
        if self._refuses_singular and (found := find_singular(out, diagonal)):
            batch = tuple(span[at] for span, at in zip(region, found[0], strict=False))
            raise not_positive_definite(self.checks.op, batch, *found[1:], self.dtype)
        return out

    def _check_triangles(self, a: np.ndarray) -> None:
        checks, size = self.checks, self.shape[-1]
        if checks.extent == "nothing":
            return
        if checks.form:
            triangles.check_hermitian(checks.op, checks.form, a, range(size), size)
        else:
            triangles.refuse_upper_only(a)
            triangles.warn_if_asymmetric(a)

    def _explain_failure(self, reader: Reader, batch: Coord, pivot: int) -> Exception:
        """Factor one matrix again, since a failed one is filled with NaN."""
        region = (*(range(at, at + 1) for at in batch), *whole(self.shape[-2:]))
        a = np.array(reader.read(self.a, region)[(0,) * len(batch)], order="C")
        diagonal, failed = a.diagonal().copy(), triangular.factor(a)
        # The compiled loop rounds differently, so a pivot on the very edge may pass this time.
        row, share = find_bad_pivot(a.diagonal(), diagonal, failed, self._floors) or (pivot - 1, 0)
        return not_positive_definite(self.checks.op, batch, row, share, self.dtype)

    def _factor_each(self, a: np.ndarray) -> np.ndarray:
        least = self._floors * a.diagonal(0, -2, -1).real
        pivots = triangular.factor_each(a)
        is_small = np.square(a.diagonal(0, -2, -1).real) < least
        return np.where(is_small.any(-1), is_small.argmax(-1) + 1, pivots)

    def _factor_compiled(self, a: np.ndarray, out: np.ndarray, floors: np.ndarray) -> np.ndarray:
        stack = (-1, *out.shape[-2:])
        target = out if out.flags.c_contiguous else np.empty(out.shape, out.dtype)
        pivots = small_cholesky.factor_batch(a.reshape(stack), target.reshape(stack), floors)
        if target is not out:
            out[...] = target
        return pivots.reshape(out.shape[:-2])
