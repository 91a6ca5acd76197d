"""The numeric factorization. It is left-looking, so each tile is compressed once.

L(j, j)  = chol(A(j, j) - Σ L(j, k) L(j, k)ᴴ)
L(i, j)ᴴ = L(j, j)⁻¹ compress(A(i, j)ᴴ - Σ L(j, k) L(i, k)ᴴ)

See Boukaram, Zampini, Turkiyyah and Keyes (2021). Every entry of A is evaluated, because a sample
of entries can miss the few that matter. The arithmetic is done on A with its diagonal scaled to one
size, and the records hold the factor of A itself.
"""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import numpy as np

from outcore.base import buffers
from outcore.base.regions import Coord, extent, index, split
from outcore.base.units import format_bytes
from outcore.graph.core.footprint import count_slab_bytes, footprint
from outcore.graph.core.node import Node, Read, Waits, Work
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Bound, Pieces, Reads, get_fields
from outcore.graph.core.records import RecordStage
from outcore.graph.core.stream import ReadAhead
from outcore.graph.linalg.checks.blocks import check_hermitian
from outcore.graph.linalg.cholesky.checks import (
    Checks,
    describe_bad_row,
    find_bad_pivot,
    find_floors,
)
from outcore.graph.linalg.cholesky.low_rank import accuracy, updates
from outcore.graph.linalg.cholesky.low_rank.records import (
    KeptRow,
    TileReader,
    Tiling,
    pack_diagonal,
)
from outcore.graph.linalg.cholesky.shuffle import Groups
from outcore.kernels.dense import low_rank, triangular
from outcore.kernels.dense.products import packing_bytes
from outcore.storage.formats.in_memory.arrays import hash_arrays
from outcore.storage.source import Block

# A tile of the matrix is read in parts of this size, which bounds a user's function's temporaries.
_PART_ELEMENTS = 2**21
# Compressing a typical tile makes and drops temporaries with about this many rows in all.
_HEAP_ROWS = 512


class LowRankInputs(NamedTuple):
    """Lowered nodes, all in the factor's order."""

    matrix: Node
    above: Node  # Its tile (j, i) is A(i, j)ᴴ, for the tiles below the diagonal.
    diagonal: Node
    users: Node
    largest: Node  # This is the largest entry on the diagonal.
    nugget: Node  # This is the least that was added to an entry on the scaled diagonal.


class Ranks(NamedTuple):
    """The rank to expect at each distance from the diagonal, and where that comes from."""

    by_distance: np.ndarray
    source: str


class Sharing(NamedTuple):
    """A task makes this many `tiles` down a column, and keeps so many bytes of what all read."""

    tiles: int = 1
    kept_bytes: int = 0


# The tiles of one task share a `ReadAhead`, and with it a row.
_kept_rows: weakref.WeakKeyDictionary[ReadAhead, KeptRow] = weakref.WeakKeyDictionary()


class LowRankTiles(RecordStage):
    """The records of the factor."""

    name = "cho_factor"
    exhaustive = estimated = True

    def __init__(
        self,
        given: LowRankInputs,
        tiling: Tiling,
        order: np.ndarray,
        tolerance: float,
        checks: Checks,
        ranks: Ranks,
        sharing: Sharing = Sharing(),  # noqa: B008
    ) -> None:
        self.tiles_per_task, self.kept_bytes = sharing
        self.given, self.tiling, self.tolerance, self.ranks = given, tiling, tolerance, ranks
        self.checks = checks
        self.inputs = tuple(dict.fromkeys(given))
        self.groups, self.arrangement = Groups(order, np.array(tiling.starts)), hash_arrays(order)
        dtype, diagonal = given.matrix.dtype, tiling.diagonal_records
        dtypes, bounds = tiling.describe_fields(dtype)
        thin = 2 * tiling.edge * ranks.by_distance[tiling.places[:, 0] - tiling.places[:, 1]]
        entries = np.minimum(thin.astype(np.int64), bounds[:, -1])
        entries[diagonal] = bounds[diagonal, -1]
        self.set_fields(dtypes, bounds, dtype, entries * dtype.itemsize)

    def __getstate__(self) -> dict[str, Any]:
        # Only planning needs the permutation, which is too long to be sent with a task.
        return {name: value for name, value in vars(self).items() if name != "groups"}

    def tiles(self) -> list[Coord]:
        return [(at,) for at in np.argsort(self.tiling.places[:, 1], kind="stable").tolist()]

    def place_in_grid(self) -> np.ndarray:
        return self.tiling.places

    def reads(self, coord: Coord) -> Reads:
        (i, j), given, tiling = self.tiling.places[coord[0]].tolist(), self.given, self.tiling
        spans = tiling.get_span(j), tiling.get_span(i)
        yield Pieces(given.matrix if i == j else given.above, spans, (self._part_rows, tiling.size))
        yield from (Read(given.largest, ()), Read(given.nugget, ()))
        yield from (Read(each, (span,)) for each in given[2:4] for span in spans)
        yield Bound(given.diagonal, spans[:1], 0)  # The last pivot's check reads it again.
        # Ranks decide which tiles of row j are needed, and some of those are cached.
        pivots = range(tiling.find_record(j, 0), tiling.find_record(j, j) + (i != j))
        kept = min(
            1, self.kept_bytes / max(1, get_fields(self).likely_bytes[index((pivots,))].sum())
        )
        yield Bound(self, (pivots,), 1 - kept + kept / self.tiles_per_task)
        if i != j:
            listed = (read for k in range(j) for read in tiling.list_reads(self, i, k))
            yield Bound(self, (range(coord[0] - j, coord[0]),), listed=listed)

    def work(self, coord: Coord) -> Work:
        (i, j), edge = self.tiling.places[coord[0]].tolist(), self.tiling.edge
        ranks = self.ranks.by_distance
        own, pivot = ranks[i : i - j : -1], ranks[j:0:-1]
        if i == j:
            flops = edge**2 * (own.sum() + edge / 3)
        else:
            samples = min(ranks[i - j], self.tiling.most_rank / 2) + 16
            pending = np.minimum(own, pivot)[np.minimum(own, pivot) < edge].sum()
            flops = 2 * edge * (own @ pivot) + edge**2 * ranks[i - j]
            flops += 4 * edge * samples * (edge + pending)
        # Thin products run at about half the speed of square ones.
        slowness = 1 if ranks[i - j] >= edge else 2
        return Work(float(flops) * (4 if self.dtype.kind == "c" else 1), slowness)

    def waits_for(self, coord: Coord) -> Waits:
        # Each tile waits for the one to its left, and so for its whole row.
        i, j = self.tiling.places[coord[0]].tolist()
        awaited = [(i, j - 1)] * (j > 0) + [(j, j)] * (i > j)
        return Waits(self, [(self.tiling.find_record(*place),) for place in awaited])

    def working_bytes(self) -> int:
        tiling, edge, given = self.tiling, self.tiling.edge, self.given
        part = (range(min(edge, self._part_rows)), range(edge))
        reading = max(footprint(each, part, into=True) for each in given[:2])
        reading += 2 * sum(footprint(each, (range(edge),)) for each in given[2:4]) + edge**2
        # A record's bound covers the dense tile. The rest is counted in rows of a tile.
        copies = 2 if self.dtype.kind == "c" else 1
        sampling = 6 * min(low_rank.WIDEST_BLOCK, max(32, tiling.most_rank))
        thin = (3 + copies) * tiling.most_rank + max(sampling, 2 * copies * tiling.depth)
        thin += 2 * max(tiling.most_rank, tiling.depth)  # These are scaled copies of what is read.
        held = max(2 * updates.count_pending_rows(tiling), edge)
        row = edge * self.dtype.itemsize
        sundry = count_slab_bytes(self) + packing_bytes(row * tiling.depth)
        return held * row + max(reading, thin * row) + sundry + self.kept_bytes

    @property
    def _part_rows(self) -> int:
        return max(1, _PART_ELEMENTS // self.tiling.edge)

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        i, j = self.tiling.places[coord[0]].tolist()
        spans = self.tiling.get_span(j), self.tiling.get_span(i)
        tile = buffers.empty(extent(spans), self.dtype)
        for rows in split(spans[0], self._part_rows):
            reader.take(tile[index((rows,), spans[:1])])
        largest, nugget = next(reader), float(next(reader))
        tolerance = self.tolerance * float(largest)
        error, shift = accuracy.choose_accuracy(tolerance, nugget, self.tiling.count)
        diagonals, users = ([next(reader), next(reader)] for _ in range(2))
        if not nugget > 0 and not self.checks.allow_singular:
            accuracy.refuse_duplicates(tile, diagonals, users)
        found = {
            k: accuracy.find_scales(d, largest) for k, d in zip((j, i), diagonals, strict=True)
        }
        scales = {k: each for k, each in found.items() if (each != 1).any()}
        if scales:
            tile *= found[j][:, None]
            tile *= found[i]
        buffers.keep_heap(_HEAP_ROWS * self.tiling.edge * self.dtype.itemsize)
        if reader.ahead not in _kept_rows or _kept_rows[reader.ahead].row != j:
            _kept_rows[reader.ahead] = KeptRow(j, self.kept_bytes)
        source = TileReader(reader, self.tiling, self, _kept_rows[reader.ahead], scales)
        if i != j:
            return self._make_record(**self._compress(tile, source, i, j, error, scales.get(i)))
        self._factor_diagonal(tile, source, j, users[0], shift, tolerance)
        if scales:
            tile /= found[j][:, None]
        logdet = 2 * np.log(tile.diagonal().real.astype(np.float64)).sum(keepdims=True)
        packed = pack_diagonal(self.tiling, j, tile)
        return self._make_record(logdet=logdet, users=np.array(users[0]), dense=packed)

    def _make_record(self, **fields: np.ndarray) -> Block:
        return {
            name: np.empty(0, dtype) for name, dtype in get_fields(self).dtypes.items()
        } | fields

    @np.errstate(all="ignore")
    def _factor_diagonal(
        self,
        tile: np.ndarray,
        source: TileReader,
        j: int,
        users: np.ndarray,
        shift: float,
        tolerance: float,
    ) -> None:
        checks, diagonal = self.checks, tile.diagonal().real.copy()
        if checks.form and checks.extent == "sample":
            check_hermitian(checks.op, checks.form, tile, users, self.tiling.size)  # type: ignore[arg-type]
        if (rows := np.flatnonzero(~(diagonal > 0))).size:
            raise describe_bad_row(
                checks.op, users[rows[0]], np.sign(diagonal[rows[0]]), self.dtype
            )
        # An infinite or NaN shift comes from another tile's diagonal, and that tile names the row.
        tile[np.diag_indices(len(tile))] += shift if np.isfinite(shift) else 0
        updates.update_diagonal(tile, source, j)
        failed = triangular.factor(tile)
        floors = find_floors(np.array(self.tiling.get_span(j)), self.dtype)
        is_compressed = self.tiling.count > 1 and np.isfinite(tolerance)
        least = np.maximum(floors, 4 * tolerance / diagonal) if is_compressed else floors
        if is_compressed and shift and j == self.tiling.count - 1 and not failed:
            unscaled = source.reader.read(self.given.diagonal, (self.tiling.get_span(j),))[-1]
            shifts = self.tiling.size * shift / unscaled
            least[-1] = max(least[-1], accuracy.find_last_floor(tile, diagonal, shifts))
        if bad := find_bad_pivot(
            tile.diagonal(), diagonal, failed, 0 if checks.allow_singular else least
        ):
            at, share = bad
            if share > floors[at]:
                raise accuracy.describe_small_pivot(users[at], share, self.tolerance)
            raise describe_bad_row(checks.op, users[at], share, self.dtype)

    def _compress(
        self,
        dense: np.ndarray,
        source: TileReader,
        i: int,
        j: int,
        error: float,
        scales: np.ndarray | None,
    ) -> dict[str, np.ndarray]:
        """Return the field `thin` or `dense` of tile (i, j), given the scaled A(i, j)ᴴ.

        A quarter of the error goes to the terms. The basis and the truncation take half each, but
        what they drop is orthogonal, and so comes to less than three quarters.
        """
        tile = updates.Remainder(dense, updates.count_pending_rows(self.tiling))
        updates.update_below(tile, source, i, j, error / 4)
        most, seed = self.tiling.most_rank, self.tiling.find_record(i, j)
        basis = low_rank.find_row_basis(
            tile.multiply_left, dense.shape, self.dtype, error / 2, most, seed
        )
        if basis is None:
            source.divide(tile.flush(), j)
            if scales is not None:
                dense /= scales
            return {"dense": dense.reshape(-1)}
        image = tile.multiply_right(triangular.adjoint(basis))
        weights, rows = low_rank.truncate(image, basis, error / 2)
        if weights.size:
            source.divide(weights, j)
        rows = rows if scales is None else rows / scales
        return {"thin": np.concatenate([weights, rows], axis=None)}

    def find_rank(self, coord: Coord, block: Block) -> int:
        i, j = self.tiling.places[coord[0]].tolist()
        height, width = self.tiling.get_height(i), self.tiling.get_height(j)
        return width if len(block["dense"]) else len(block["thin"]) // (height + width)

    def remark(self, bytes_read: int) -> str | None:
        if self.tiling.count == 1:
            return None
        ranks = self.ranks.by_distance[1:]
        mean = np.average(ranks, weights=np.arange(len(ranks), 0, -1))
        size = format_bytes(int(get_fields(self).likely_bytes.sum()))
        most = format_bytes(self.tiling.size**2 * self.dtype.itemsize // 2)
        return (
            f"The factor's tiles have {self.tiling.edge:,} rows. Their ranks are "
            f"{self.ranks.source}: about {mean:.0f} on average, for {size} in all, where a dense "
            f"factor takes {most}. Time and disk depend on the ranks, and memory does not."
        )
