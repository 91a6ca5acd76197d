"""Writing a quantized model as one safetensors file, whose parts are the tiles of a job.

A tile is a row of bytes. A part of a quantized tensor holds `TALLY`, then its scales, then its
codes. The tally goes beside the tile's marker, and the rest straight to its places in the file.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from outcore.base.errors import IntegrityError, InvalidArgumentError
from outcore.base.regions import Coord, Shape, round_up
from outcore.storage.files.location import Location
from outcore.storage.formats.weights import safetensors
from outcore.storage.formats.writers import Destination, Writer
from outcore.storage.source import Block
from outcore.storage.tiles import shards
from outcore.storage.tiles.flat import FlatTiles
from outcore.storage.tiles.layout import Layout, Tiles

# These float64 are the sum of the squared errors, that of the squared values, and the worst error.
TALLY = 24
_NUMBER_BYTES = 24  # No float64 takes more as JSON.


class Written(NamedTuple):
    """One tensor of the input, as the output has it. With an `axis`, it is quantized."""

    name: str
    kind: str
    shape: Shape
    size: int  # These are its bytes in the output, without its scales.
    axis: int | None = None
    block_size: int | None = None


class Part(NamedTuple):
    """The bytes of one tensor's elements, and of its scales, that a tile holds."""

    tensor: int
    elements: range
    scales: range | None = None  # A tensor that is only copied has none, and no tally.

    @property
    def size(self) -> int:
        return len(self.elements) + (0 if self.scales is None else TALLY + len(self.scales))


@dataclass(frozen=True, eq=False)
class PartsLayout(Layout):
    """A layout that says what each tile holds."""

    parts: Sequence[Part] = ()


@dataclass(frozen=True)
class ModelWriter(Writer):
    """Writes `tensors`, with the input's `metadata` and a record of the quantization."""

    tensors: tuple[Written, ...]
    metadata: Mapping[str, str]

    @cached_property
    def table(self) -> dict[str, dict[str, Any]]:
        """The header's entries. Wider elements come first, so that every tensor is aligned."""
        stored = list(self.tensors)
        for name, _, shape, _, axis, block_size in self.tensors:
            if axis is not None:
                counts = safetensors.shape_scales(shape, axis, block_size)
                scales = name + safetensors.SCALE_SUFFIX
                stored.append(Written(scales, "F32", counts, 4 * math.prod(counts)))
        table, end = dict[str, dict[str, Any]](), 0
        for each in sorted(stored, key=lambda each: -(each.size // max(1, math.prod(each.shape)))):
            if each.name in table:
                raise InvalidArgumentError(
                    f"quantize: the model has a tensor {each.name!r}, and the scales need that "
                    f"name; pass --keep {each.name.removesuffix(safetensors.SCALE_SUFFIX)}"
                )
            span = [end, end := end + each.size]
            table[each.name] = {"dtype": each.kind, "shape": each.shape, "data_offsets": span}
        return table

    def _encode_header(self, tallies: np.ndarray) -> bytes:
        codings = {
            each.name: {
                "axis": each.axis,
                "block_size": each.block_size,
                "error": math.sqrt(squares / total) if total else 0.0,
                "largest_error": largest,
            }
            for each, (squares, total, largest) in zip(self.tensors, tallies.tolist(), strict=True)
            if each.axis is not None
        }
        notes = json.dumps({"format": safetensors.FORMAT_VERSION, "tensors": codings})
        metadata = {**self.metadata, safetensors.NOTES: notes}
        return json.dumps({safetensors.METADATA: metadata, **self.table}).encode()

    def make_header(self, tallies: np.ndarray | None = None) -> bytes:
        """Return all that precedes the elements. Its length does not depend on the `tallies`."""
        blank = self._encode_header(np.zeros((len(self.tensors), 3)))
        length = round_up(len(blank) + 2 * _NUMBER_BYTES * len(self.tensors) + 8, 64) - 8
        text = blank if tallies is None else self._encode_header(tallies)
        return length.to_bytes(8, "little") + text.ljust(length)

    def place(self, to: Destination, folder: Location, layout: Layout, stamp: str) -> Tiles:
        assert isinstance(layout, PartsLayout)
        return ModelTiles(folder, layout, self, folder / "data")

    def finish(
        self, to: Destination, tiles: Any, notes: Mapping[str, Any], memory: int
    ) -> Location:
        tiles.assemble()
        tallies = np.zeros((len(self.tensors), 3))
        for position, part in enumerate(tiles.parts):
            if part.scales is not None:
                tally, total = tiles.read_tally((position,)), tallies[part.tensor]
                total[:] = *(total[:2] + tally[:2]), max(total[2], tally[2])
        with open(tiles.file.path, "r+b") as file:
            file.write(self.make_header(tallies))
        return tiles.file


class ModelTiles(FlatTiles):
    """The parts of a model, which are written into `file`."""

    def __init__(
        self, location: Location, layout: PartsLayout, writer: ModelWriter, file: Location
    ) -> None:
        super().__init__(location, layout, writer.make_header())
        self.file = file
        self.parts, self.names = layout.parts, [each.name for each in writer.tensors]
        self.spans = {name: each["data_offsets"] for name, each in writer.table.items()}

    def prepare(self) -> None:
        self.file.parent.make_folder()
        super().prepare()

    def measure_file(self) -> int:
        return len(self.header) + max(stop for _, stop in self.spans.values())

    def _runs(self, coord: Coord) -> Iterator[range]:
        tensor, elements, scales = self.parts[coord[0]]
        for suffix, span in (safetensors.SCALE_SUFFIX, scales), ("", elements):
            if span:
                start = len(self.header) + self.spans[self.names[tensor] + suffix][0]
                yield range(start + span.start, start + span.stop)

    def write(self, coord: Coord, block: Block) -> None:
        if self.parts[coord[0]].scales is not None:
            tally, block = block[:TALLY], block[TALLY:]
            self.location.put(f"{coord[0]}.tally", [tally, shards.checksum(tally)])
        super().write(coord, block)

    def read_tally(self, coord: Coord) -> np.ndarray:
        """Return the tally of a committed part of a quantized tensor."""
        place = self.location / f"{coord[0]}.tally"
        data = place.read_bytes() if place.exists() else b""
        tally = np.frombuffer(data[:TALLY], np.uint8)
        if data[TALLY:] != shards.checksum(tally):
            raise IntegrityError(f"{place} is damaged; run the job again to repair it")
        return tally.view(np.float64)

    def check(self, coord: Coord) -> None:
        super().check(coord)
        if self.parts[coord[0]].scales is not None:
            self.read_tally(coord)
