"""Noticing that the triangle which an op ignores was probably meant to count.

Each check is given what a task has read anyway: a square block on the diagonal, a stack of them, or
the entries of a sparse matrix.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp

from outcore.base.errors import SingularMatrixError
from outcore.base.regions import Region, Shape, band, index, split, whole
from outcore.base.warning import warn
from outcore.graph.core.node import Fused, Node, node
from outcore.storage.source import Block

# Only this many elements of a stack are judged, since its matrices all come from one program.
_SAMPLED_ELEMENTS = 2**14
# A leading corner of this size is enough to recognise the result of SciPy's cho_factor.
_CORNER = 32
SUMMARY_LENGTH = 4
# Sparse entries are summarized this many at a time, which keeps the temporaries small.
_SUMMED_AT_ONCE = 2**12
_ASYMMETRIC = (
    "cholesky: only the lower triangle is used, and the upper triangle differs from it. If only "
    "the upper one is stored, pass a.conj().mT. If rows were replaced for boundary conditions, "
    "clear their columns too. If the lower one is right, pass oc.tril(a)"
)


def check_pivots(op: str, block: np.ndarray, region: Region) -> None:
    """Raise if `block`, which is the matrix's `region`, has a zero on its diagonal."""
    pivots = block.diagonal(0, -2, -1)
    if pivots.all():
        return
    first = np.argwhere(pivots == 0)[0]
    *batch, row = (span[int(at)] for span, at in zip(region, first, strict=False))
    which = f"the matrix at batch index {tuple(batch)}" if batch else "the matrix"
    raise SingularMatrixError(
        f"{op}: {which} is singular: its diagonal is zero in row {row} (counting from 0). "
        "Remove that row and column, or add to the diagonal"
    )


def warn_if_asymmetric(block: Block) -> None:
    """Warn if a matrix that is about to be factored stores an upper triangle of its own."""
    block = _sample(block)
    differs = _is_asymmetric(block)
    if differs.any() and (differs & _has_entries_above(block)).any():
        warn(_ASYMMETRIC)


def summarize_triangles(entries: sp.coo_array, region: Region) -> np.ndarray:
    """Reduce a `region` of a sparse matrix to the numbers that `warn_if_summaries_differ` needs."""
    summaries = np.array([[0, 0, 0, np.inf]] * (1 + entries.nnz // _SUMMED_AT_ONCE))
    for summary, start in zip(summaries, range(0, entries.nnz, _SUMMED_AT_ONCE), strict=False):
        part = slice(start, start + _SUMMED_AT_ONCE)
        rows = entries.row[part].astype(np.int64) + region[0].start
        columns = entries.col[part].astype(np.int64) + region[1].start
        summary[:] = _summarize(rows, columns, entries.data[part])
    return _merge(summaries)


def _merge(summaries: np.ndarray) -> np.ndarray:
    return np.append(summaries[:, :-1].sum(axis=0), summaries[:, -1].min())


def _summarize(rows: np.ndarray, columns: np.ndarray, values: np.ndarray) -> list[float]:
    """Give a weighted sum, the squares off the diagonal, the count above it, and the least on it.

    An entry and its mirror image get opposite weights, so they cancel wherever each of them lies.
    """
    sides = np.sign(rows - columns).astype(np.int8)
    mixed = np.maximum(rows, columns) * 2654435761 + np.minimum(rows, columns)
    mixed *= mixed + 40503  # This wraps around, and leaves the upper bits as good as random.
    weights = (mixed >> 40) / 2.0**23
    weights += np.sign(weights)
    gap = (weights * sides) @ values.real
    if values.dtype.kind == "c":
        gap += (weights * weights * abs(sides)) @ values.imag
    sizes = abs(values).astype(np.float64, copy=False)
    squares = np.square(sizes[sides != 0]).sum()
    return [gap, squares, (sizes[sides < 0] > 0).sum(), sizes[sides == 0].min(initial=np.inf)]


@np.errstate(all="ignore")
def warn_if_summaries_differ(summaries: np.ndarray, dtype: np.dtype) -> None:
    """As `warn_if_asymmetric`, from a row of `summarize_triangles` for each part of the matrix."""
    gap, squares, above, least = _merge(summaries)
    # Entries that are all tiny beside the diagonal may be nothing but rounding errors.
    scale = max(np.sqrt(squares), least)
    if above and np.isfinite(gap) and abs(gap) > _tolerance(dtype) * scale:
        warn(_ASYMMETRIC)


def warn_if_wrong_triangle(op: str, block: np.ndarray) -> None:
    """Warn if `op` uses the lower triangle of `block` and the values are in the upper one."""
    block = _sample(block)
    if op == "solve_triangular":
        if _is_upper(block):
            warn(
                f"{op}: the triangle that is used is zero off the diagonal, and the other is not; "
                "pass lower=False for an upper triangular matrix, and lower=True for a lower one"
            )
    elif not _has_entries_above(block).any():
        return
    elif _is_upper(block) or (_is_packed_factor(block.mT) and not _is_packed_factor(block)):
        warn(
            f"{op}: the factor seems to be an upper one, as SciPy's is by default, but its lower "
            "triangle is used; pass factor.conj().mT, or ask SciPy for lower=True"
        )
    else:
        _warn_if_unfactored(op, block)


def _warn_if_unfactored(op: str, block: np.ndarray) -> None:
    if (
        _has_entries_above(block).any()
        and np.isfinite(block).all()
        and not _is_asymmetric(block).any()
        and not _is_packed_factor(block)
    ):
        warn(
            f"{op}: the argument is a full symmetric matrix, but is used as a Cholesky factor; "
            "pass oc.cholesky(a) in place of a"
        )


@node
class InspectedFactor(Fused):
    """`logdet`'s argument. Reading a block on its diagonal warns if it is not a factor."""

    operand: Node
    name = "logdet"

    def __post_init__(self) -> None:
        x = self.operand
        self.shape, self.dtype, self.sparse, self.pattern = x.shape, x.dtype, x.sparse, x.pattern

    @property
    def grain(self) -> Shape:
        return self.operand.grain

    def needs(self, region: Region) -> Sequence[tuple[Node, Region]]:
        return [(self.operand, region)]

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        if region[-2] == region[-1] and _has_entries_above(block := _sample(blocks[0])).any():
            values = block.toarray() if self.sparse else block
            dtype = np.result_type(np.float32, values.dtype if values.dtype.kind != "V" else "f4")
            _warn_if_unfactored(self.name, values.astype(dtype, copy=False))
        return blocks[0]


def _sample(block: Block) -> Block:
    if block.ndim == 2:
        return block
    matrices = max(1, _SAMPLED_ELEMENTS // block.shape[-1] ** 2)
    return block[index(whole(band(block.shape[:-2], matrices)), whole(block.shape[:-2]))]


def _has_entries_above(block: Block) -> np.ndarray:
    """Whether each matrix holds anything but 0 and NaN above its diagonal."""
    found, size = np.zeros(block.shape[:-2], bool), block.shape[-1]
    for rows in split(range(size), max(256, size // 32)):
        if sp.issparse(block):
            found |= sp.triu(block[rows.start : rows.stop], rows.start + 1).count_nonzero() > 0
        else:
            strip = block[..., rows.start : rows.stop, rows.start :]
            found |= np.triu((strip != 0) & (strip == strip), 1).any(axis=(-2, -1))
    return found


def _is_upper(block: np.ndarray) -> bool:
    """Whether the stack has entries above its diagonals, and none below them."""
    if block.diagonal(-1, -2, -1).any() or _has_entries_above(block.mT).any():
        return False
    return bool(_has_entries_above(block).any())


def _tolerance(dtype: np.dtype) -> float:
    # Both are generous, because a matrix may have been inverted or printed on its way here.
    return 1e-5 if np.finfo(dtype).bits == 64 else 2e-3


@np.errstate(all="ignore")
def _is_asymmetric(block: Block) -> np.ndarray:
    """Whether each matrix differs from its adjoint, relative to its diagonal. NaN does not count.

    Comparing A v with Aᴴ v for one random v takes no copy, and runs at the speed of memory.
    """
    is_sparse = sp.issparse(block)
    scales = abs(block.diagonal() if is_sparse else block.diagonal(0, -2, -1))[..., None] ** -0.5
    draws = np.random.default_rng(0).uniform(-1, 1, (block.shape[-1], 1))
    v = (scales * (draws + np.sign(draws))).astype(block.dtype)
    gaps = abs(block @ v - ((block.T if is_sparse else block.mT) @ v).conj()) * scales
    return np.asarray((np.isfinite(gaps) & (gaps > _tolerance(block.dtype))).any(axis=(-2, -1)))


@np.errstate(all="ignore")
def _is_packed_factor(block: np.ndarray) -> bool:
    """Whether a lower factor has its own matrix above the diagonal, as cho_factor leaves it."""
    start = int(np.argmax(np.tril(block != 0, -1).reshape(-1, block.shape[-1]).any(axis=0)))
    corner = block[..., start : start + _CORNER, start : start + _CORNER]
    lower = np.tril(corner)
    gap = abs(np.triu(lower @ lower.mT.conj() - corner, 1)).max()
    return bool(gap < _tolerance(block.dtype) * abs(np.triu(corner, 1)).max())
