"""Quantizing all the tensors of a model, as one stage whose tiles are the parts of its file."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from outcore.base import buffers
from outcore.base.errors import InvalidArgumentError
from outcore.base.regions import Coord, Grid, Region, Shape, ceil_div, round_up, split, whole
from outcore.base.units import MiB
from outcore.graph.core import cost
from outcore.graph.core.footprint import footprint
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Node, Read, Stage, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Bound, Reads
from outcore.storage.formats.weights.safetensors_writing import TALLY, Part, PartsLayout
from outcore.storage.source import Block

BYTE = np.dtype("uint8")
_LARGEST_PART = 32 * MiB
_PIECE_BYTES = MiB  # This much is read at once, so that it is quantized while in the cache.


class Recipe(NamedTuple):
    """What is done with one tensor, which is given as a matrix or, to be copied, as bytes."""

    name: str
    groups: Shape | None = None  # This box shares a scale. It is within a row, or within a column.
    peaks: int | None = None  # These are the groups' magnitudes, if that takes a pass of its own.


@node
class QuantizedModel(Node):
    """The parts of a model. Until it is lowered, its shape only counts the tensors."""

    tensors: tuple[Node, ...]
    peaks: tuple[Node, ...]
    recipes: tuple[Recipe, ...]
    name, dtype, compiled = "quantize", BYTE, True

    def __post_init__(self) -> None:
        self.shape = (len(self.tensors),)

    def lower(self, planner: Planner) -> Node:
        sizes = (_LARGEST_PART >> halvings for halvings in range(10))
        return planner.first_fitting(
            ModelParts(self.tensors, self.peaks, self.recipes, size, planner.max_tile)
            for size in sizes
        )


@node
class ModelParts(Stage):
    """Each tile holds up to `part_bytes` of one tensor, in whole rows."""

    tensors: tuple[Node, ...]
    peaks: tuple[Node, ...]
    recipes: tuple[Recipe, ...]
    part_bytes: int
    max_rows: int | None
    name, compiled, is_packed = "quantize", True, True

    def __post_init__(self) -> None:
        self._parts = [part for at in range(len(self.tensors)) for part in self._cut(at)]
        *starts, size = accumulate((part.size for part in self._parts), initial=0)
        self.set_layout(PartsLayout(Grid((size,), (tuple(starts),)), BYTE, parts=self._parts))

    def _count_rows(self, at: int, elements: int) -> int:
        """Return about how many rows hold `elements`, without cutting a group that is measured."""
        x, (_, groups, peaks) = self.tensors[at], self.recipes[at]
        unit = groups[0] if groups and peaks is None else 1
        rows = elements // math.prod(x.shape[1:])
        rows = min(rows, self.max_rows or rows) if groups else rows
        return min(round_up(max(1, rows), unit), round_up(x.shape[0], unit))

    def _cut(self, at: int) -> Iterator[Part]:
        x, (_, groups, peaks) = self.tensors[at], self.recipes[at]
        for rows in split(range(x.shape[0]), self._count_rows(at, self.part_bytes)):
            if groups is None:
                yield Part(at, rows)
                continue
            width = 4 * ceil_div(x.shape[1], groups[1])
            first, last = rows.start // groups[0], ceil_div(rows.stop, groups[0])
            scales = range(first * width, last * width)
            elements = range(rows.start * x.shape[1], rows.stop * x.shape[1])
            yield Part(at, elements, range(0) if peaks is not None and rows.start else scales)

    def _find_region(self, part: Part) -> Region:
        x = self.tensors[part.tensor]
        width = math.prod(x.shape[1:])
        return range(part.elements.start // width, part.elements.stop // width), *whole(x.shape[1:])

    def _count_piece_rows(self, at: int) -> int:
        x, (_, groups, peaks) = self.tensors[at], self.recipes[at]
        if groups and groups[0] > 1 and peaks is None:
            return groups[0]
        return self._count_rows(at, min(_PIECE_BYTES, self.part_bytes) // x.dtype.itemsize)

    def reads(self, coord: Coord) -> Reads:
        part = self._parts[coord[0]]
        x, region = self.tensors[part.tensor], self._find_region(part)
        if (at := self.recipes[part.tensor].peaks) is not None:
            yield Read(self.peaks[at], whole(self.peaks[at].shape))
        height = len(region[0]) if part.scales is None else self._count_piece_rows(part.tensor)
        rows = (region[0][at : at + height] for at in range(0, len(region[0]), max(1, height)))
        yield Bound(x, region, listed=(Read(x, (each, *region[1:])) for each in rows))

    def work(self, coord: Coord) -> Work:
        return Work(cost.SIMPLE * len(self._parts[coord[0]].elements))

    def working_bytes(self) -> int:
        def measure(at: int, x: Node) -> int:
            if (groups := self.recipes[at].groups) is None:
                return footprint(x, whole((min(x.size, self.part_bytes),)), into=True)
            rows = min(x.shape[0], self._count_piece_rows(at))
            widened = (8 * rows + 64) * x.shape[1] if groups[0] > 1 else 0
            return footprint(x, whole((rows, x.shape[1]))) + widened

        return max(measure(at, x) for at, x in enumerate(self.tensors))

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        part = self._parts[coord[0]]
        x, recipe = self.tensors[part.tensor], self.recipes[part.tensor]
        if part.scales is None:
            return reader.take(out) if out.size else out
        assert recipe.groups is not None
        tally, start = out[:TALLY].view(np.float64), TALLY + len(part.scales)
        tally[:] = 0
        steps = (
            out[TALLY:start].view(np.float32).reshape(-1, ceil_div(x.shape[1], recipe.groups[1]))
        )
        codes, peaks = out[start:].view(np.int8).reshape(-1, x.shape[1]), None
        if recipe.peaks is not None:
            peaks = next(reader)
            steps = steps if len(steps) else np.empty((1, x.shape[1]), np.float32)
        height = self._count_piece_rows(part.tensor)
        for at in range(0, len(codes), height):
            own_steps = steps[at // recipe.groups[0] :] if peaks is None else steps
            _quantize(recipe, next(reader), peaks, codes[at : at + height], own_steps, tally)
        return out


def _quantize(
    recipe: Recipe, values: np.ndarray, peaks: Any, codes: np.ndarray, steps: np.ndarray, tally: Any
) -> None:
    from outcore.kernels.quantized import symmetric

    assert recipe.groups is not None
    if recipe.groups[0] == 1 and peaks is None:
        loop = symmetric.make_row_quantizer(values.dtype.name)
        data = np.ascontiguousarray(values).view(BYTE)
        has_codes = loop(data, recipe.groups[1], codes, steps, tally)
    else:
        widened = buffers.empty(values.shape, np.float32)
        widened[...] = values
        peaks = abs(widened).max(0) if peaks is None else np.ascontiguousarray(peaks)
        if has_codes := (peaks <= symmetric.LARGEST_VALUE).all():
            symmetric.quantize_columns(widened, peaks, codes, steps[0], tally)
    if not has_codes:
        raise InvalidArgumentError(
            f"quantize: {recipe.name!r} holds NaN or a value beyond ±1e38, for which there is no "
            f"code; pass --keep {recipe.name} to copy it as it is"
        )
