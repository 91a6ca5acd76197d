"""Judging the triangle that an op does not use, in blocks that a task has at hand."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import scipy.sparse as sp

from outcore.base.errors import InvalidArgumentError, SingularMatrixError
from outcore.base.regions import Region, band, index, split, whole
from outcore.base.warning import warn
from outcore.storage.source import Block

# "lower" allows nothing above the diagonal, and "triangular" nothing on one side of it.
# "hermitian" wants the triangles to agree, and "hermitian or lower" also takes an empty upper one.
Form = Literal["lower", "triangular", "hermitian", "hermitian or lower"]

# Only this many elements of a stack can give a warning, since they all come from one program.
_SAMPLED_ELEMENTS = 2**14
SUMMARY_LENGTH = 5
# Sparse entries are summarized this many at a time, which keeps the temporaries small.
_SUMMED_AT_ONCE = 2**12
_ASYMMETRIC = (
    "cholesky: only the lower triangle is used, and the upper triangle differs from it. If rows "
    "were replaced for boundary conditions, clear their columns too. If the lower one is right, "
    "pass oc.tril(a)"
)
_GENERAL = "scipy.sparse.linalg.gmres(a, b), or call .compute() first if it fits in memory"


class Findings(NamedTuple):
    """What a part of a matrix shows. Those of several parts merge by their maximum."""

    below: int = False
    above: int = False
    mismatch: int = 0  # This is 1 + the flat position of an entry that differs from its mirror.


class TriangleError(InvalidArgumentError):
    """A matrix whose unused triangle holds entries that should count."""

    is_final = True


def enforce(op: str, form: Form, found: Findings, size: int) -> None:
    """Raise if what was `found` in a matrix of `size` rows rules out its `form`."""
    row, column = divmod(int(found.mismatch) - 1, size)
    place = f"[{row}, {column}] differs from the conjugate of [{column}, {row}]"
    if form == "hermitian" and found.mismatch:
        raise TriangleError(
            f"{op}: a matrix of this size must be symmetric and positive definite, and this one is "
            f"not symmetric: {place}. To solve with it, use {_GENERAL}"
        )
    if form == "hermitian or lower" and found.mismatch and found.above:
        raise TriangleError(
            f"{op}: the matrix is not symmetric: {place}. If the lower triangle is meant, "
            "pass oc.tril(a), and if the upper one is, oc.triu(a) with lower=False. If rows were "
            "replaced for boundary conditions, clear their columns too"
        )
    if form == "triangular" and found.above and found.below:
        raise TriangleError(
            f"{op}: expected a Cholesky factor, but both triangles hold entries. For the matrix "
            "itself, pass oc.cho_factor(a); for the result of SciPy's cho_factor, the whole pair"
        )
    if form == "lower" and found.above and op == "solve_triangular":
        raise TriangleError(
            f"{op}: the matrix has entries above its diagonal, so say which triangle is meant: "
            "pass lower=False for the upper one, or lower=True for the lower one"
        )
    if form == "lower" and found.above:
        raise TriangleError(
            f"{op}: expected a lower Cholesky factor, but there are entries above the diagonal. "
            "For the matrix itself, pass oc.cho_factor(a). For an upper factor, as SciPy's is by "
            "default, pass the pair (factor, False); if only the lower triangle counts, "
            "(factor, True)"
        )


def describe_upper_only() -> TriangleError:
    """Return `cholesky`'s error for a matrix whose entries are all in the triangle it ignores."""
    return TriangleError(
        "cholesky: the triangle that is used is empty, and the other is not. If only the other one "
        "is stored, pass a.conj().mT; if only the diagonal is meant, oc.tril(oc.triu(a))"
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


def choose_tolerance(form: Form, dtype: np.dtype) -> float:
    """Return how far an entry may be from its mirror, relative to their two diagonal entries."""
    if form == "hermitian":  # NumPy's functions use both triangles, so only rounding is allowed.
        return 1000 * float(np.finfo(dtype).eps)
    # Both are generous, because a matrix may have been inverted or printed on its way here.
    return 1e-5 if np.finfo(dtype).bits == 64 else 2e-3


def has_entries_above(block: Block, k: int = 0) -> np.ndarray:
    """Whether each matrix holds anything but 0 and NaN above diagonal `k`."""
    if sp.issparse(block):
        entries = block.tocoo()
        values = entries.data[entries.col.astype(np.int64) - entries.row > k]
        return np.asarray(((values != 0) & (values == values)).any())
    found, size = np.zeros(block.shape[:-2], bool), block.shape[-2]
    for rows in split(range(size), max(256, size // 32)):
        first = max(0, rows.start + k)
        strip = block[..., rows.start : rows.stop, first:]
        if (is_set := strip != 0).any():
            is_set &= strip == strip
            found |= np.triu(is_set, rows.start + k - first + 1).any(axis=(-2, -1))
    return found


@np.errstate(all="ignore")
def find_mismatch(
    upper: np.ndarray, mirror: np.ndarray, diagonals: Sequence[np.ndarray], tolerance: float
) -> tuple[int, int] | None:
    """Return a place at which two blocks differ, given the diagonal in their rows and columns."""
    for rows in split(range(upper.shape[-2]), 64):
        part = slice(rows.start, rows.stop)
        gaps = abs(upper[..., part, :] - mirror[..., part, :])
        # The scale is each row's and column's own, so that large entries hide no small mistake.
        gaps /= np.sqrt(abs(diagonals[0][..., part, None]))
        gaps /= np.sqrt(abs(diagonals[1][..., None, :]))
        if (differs := gaps > tolerance).any():
            *_, row, column = np.unravel_index(differs.argmax(), differs.shape)
            return rows.start + int(row), int(column)
    return None


def has_complex_diagonal(diagonal: np.ndarray, tolerance: float) -> bool:
    """Whether a diagonal is not real, which storing only one triangle does not explain."""
    if diagonal.dtype.kind != "c":
        return False
    return bool((2 * abs(diagonal.imag) > tolerance * abs(diagonal)).any())


def check_hermitian(op: str, form: Form, block: np.ndarray, rows: Sequence[int], size: int) -> None:
    """Raise unless a block on the diagonal, which has the matrix's `rows`, suits the `form`."""
    tolerance, diagonal = choose_tolerance(form, block.dtype), block.diagonal(0, -2, -1)
    if not _is_asymmetric(block, tolerance / 4, True).any():
        return
    above = bool(has_entries_above(block).any()) or has_complex_diagonal(diagonal, tolerance)
    if not above and form != "hermitian":
        return
    # Conjugating the whole block would copy it.
    for span in split(range(block.shape[-1]), 64):
        part = slice(span.start, span.stop)
        strips = block[..., part, :], block[..., part].mT.conj()
        if place := find_mismatch(*strips, (diagonal[..., part], diagonal), tolerance):
            position = int(rows[span[place[0]]]) * size + int(rows[place[1]])
            enforce(op, form, Findings(above=above, mismatch=1 + position), size)


def refuse_upper_only(block: np.ndarray) -> None:
    """Raise if one of some whole matrices has all its entries in the upper triangle."""
    if block.shape[-1] < 2 or block[..., 1, 0].all():
        return
    tolerance = choose_tolerance("hermitian or lower", block.dtype)
    is_empty = ~has_entries_above(block.mT)
    if is_empty.any() and (is_empty & _is_asymmetric(block, tolerance)).any():
        raise describe_upper_only()


def warn_if_asymmetric(block: Block) -> None:
    """Warn if a matrix that is about to be factored stores an upper triangle of its own."""
    block = _sample(block)
    differs = _is_asymmetric(block, choose_tolerance("hermitian or lower", block.dtype))
    if differs.any() and (differs & has_entries_above(block)).any():
        warn(_ASYMMETRIC)


def summarize_triangles(entries: sp.coo_array, region: Region) -> np.ndarray:
    """Reduce a `region` of a sparse matrix to the numbers that `judge_summaries` needs."""
    summaries = np.array([[0, 0, 0, 0, np.inf]] * (1 + entries.nnz // _SUMMED_AT_ONCE))
    for summary, start in zip(summaries, range(0, entries.nnz, _SUMMED_AT_ONCE), strict=False):
        part = slice(start, start + _SUMMED_AT_ONCE)
        rows = entries.row[part].astype(np.int64) + region[0].start
        columns = entries.col[part].astype(np.int64) + region[1].start
        summary[:] = _summarize(rows, columns, entries.data[part])
    return _merge(summaries)


def _merge(summaries: np.ndarray) -> np.ndarray:
    gap, largest, above, below, least = summaries.T
    return np.array([gap.sum(), largest.max(), above.sum(), below.sum(), least.min()])


def _summarize(rows: np.ndarray, columns: np.ndarray, values: np.ndarray) -> list[float]:
    """Give a weighted sum, the largest off the diagonal, each side's count, and the least on it.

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
    counts = ((sizes[sides == side] > 0).sum() for side in (-1, 1))
    return [gap, sizes[sides != 0].max(initial=0), *counts, sizes[sides == 0].min(initial=np.inf)]


@np.errstate(all="ignore")
def judge_summaries(summaries: np.ndarray, dtype: np.dtype) -> None:
    """Judge `cholesky`'s matrix from a row of `summarize_triangles` for each of its parts."""
    gap, largest, above, below, least = _merge(summaries)
    # Entries that are all tiny beside the diagonal may be nothing but rounding errors.
    tolerance = choose_tolerance("hermitian or lower", dtype)
    if above and not below and largest > tolerance * least:
        raise describe_upper_only()
    if above and tolerance * max(largest * np.sqrt(above + below), least) < abs(gap) < np.inf:
        warn(_ASYMMETRIC)


def _sample(block: Block) -> Block:
    if block.ndim == 2:
        return block
    matrices = max(1, _SAMPLED_ELEMENTS // block.shape[-1] ** 2)
    return block[index(whole(band(block.shape[:-2], matrices)), whole(block.shape[:-2]))]


@np.errstate(all="ignore")
def _is_asymmetric(block: Block, tolerance: float, if_not_finite: bool = False) -> np.ndarray:
    """Whether each matrix differs from its adjoint, relative to its diagonal.

    Comparing A v with Aᴴ v for one random v takes no copy, and runs at the speed of memory.
    """
    is_sparse = sp.issparse(block)
    scales = abs(block.diagonal() if is_sparse else block.diagonal(0, -2, -1))[..., None] ** -0.5
    draws = np.random.default_rng(0).uniform(-1, 1, (block.shape[-1], 1))
    v = (scales * (draws + np.sign(draws))).astype(block.dtype)
    gaps = abs(block @ v - ((block.T if is_sparse else block.mT) @ v).conj()) * scales
    differs = np.where(np.isfinite(gaps), gaps > tolerance, if_not_finite)
    return np.asarray(differs.any(axis=(-2, -1)))
