"""What a factorization requires of its matrix, and what it says of a pivot that will not do."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from outcore.base.errors import NotPositiveDefiniteError
from outcore.base.regions import Coord
from outcore.graph.core.node import Node
from outcore.graph.linalg.checks.blocks import Form
from outcore.graph.linalg.checks.structure import find_symmetry, find_triangles
from outcore.kernels.dense import triangular


@dataclass(frozen=True)
class Checks:
    """`op` names the user's call. A matrix with no `form` is used as its lower triangle says."""

    op: str = "cholesky"
    form: Form | None = None
    # This is how much of the matrix has to be looked at. "sample" includes its diagonal tiles.
    extent: Literal["nothing", "sample", "whole"] = "nothing"
    allow_singular: bool = False


def choose_checks(op: str, a: Node, form: Form | None, allow_singular: bool = False) -> Checks:
    """Return the checks that `a` needs, which are fewer the more its construction shows."""
    symmetry, is_strict = find_symmetry(a), form == "hermitian"
    is_meant = not is_strict and find_triangles(a) == {"lower"}
    if symmetry == "certain" or is_meant:
        return Checks(op, form, "nothing", allow_singular)
    is_sampled = symmetry == "if kernels are" and not is_strict
    return Checks(op, form, "sample" if is_sampled else "whole", allow_singular)


def find_floors(rows: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return the least share of its diagonal entry that the pivot of each of `rows` must keep.

    A pivot that should be zero holds the rounding errors of all the columns before it.
    """
    eps = np.finfo(dtype).eps
    return np.minimum((4 * rows + 64) * eps, 4 * math.sqrt(eps)).astype(eps.dtype)


@np.errstate(all="ignore")
def find_bad_pivot(
    roots: np.ndarray, diagonal: np.ndarray, failed: int, floors: np.ndarray | float
) -> tuple[int, float] | None:
    """Return the first pivot that will not do, and its share of the matrix's `diagonal`.

    `roots` is the factor's diagonal. LAPACK `failed` at that pivot, counting from 1, or it is 0.
    """
    count = failed - 1 if failed else len(roots)
    shares = np.square(roots.real[:count] / np.sqrt(diagonal.real[:count]))
    if (small := np.flatnonzero(shares <= np.broadcast_to(floors, roots.shape)[:count])).size:
        return int(small[0]), float(shares[small[0]])
    if not failed:
        return None
    pivot = roots.real[count]  # LAPACK leaves it there, with no root taken.
    if not np.isfinite(pivot) or not np.isfinite(diagonal[count]):
        return count, math.nan
    # After a pivot that has lost most of its digits, the size of a later one says nothing.
    is_noise = diagonal.real[count] > 0 and shares.min(initial=1) < np.finfo(pivot).eps ** 0.5
    share = pivot / abs(diagonal.real[count]) if pivot and not is_noise else 0
    return count, float(share)


@np.errstate(all="ignore")
def find_singular(
    factors: np.ndarray, diagonal: np.ndarray, before: int = 0
) -> tuple[Coord, int, float] | None:
    """Find a factor in a stack whose matrix is singular although no pivot is tiny.

    Return its index, the row that depends most on the others, and the least eigenvalue of the
    matrix scaled by its `diagonal`, from one step of inverse iteration. A diagonal tile may have
    other rows `before` it. The null vector is then spread over those too, which magnifies the
    tile's eigenvalue.
    """
    size, eps, scales = factors.shape[-1], np.finfo(factors.dtype).eps, np.sqrt(diagonal.real)
    if not (factors.diagonal(0, -2, -1).real < 0.7 * scales).any():
        return None
    # A sine of the squares is no likely matrix's eigenvector, and is the same in every process.
    x = (scales * np.sin(np.arange(1.0, size + 1) ** 2)).astype(factors.dtype)[..., np.newaxis]
    triangular.solve_stack(factors, x, lower=True)
    x = x.conj() / abs(x).max(-2, keepdims=True)
    squares = np.square(abs(x[..., 0])).sum(-1)
    triangular.solve_stack(factors.mT, x, lower=False)
    weights = np.square(abs(x[..., 0]) * scales)
    limit = min(8 * eps * (1 + before / size), 4 * math.sqrt(eps))
    if (squares / weights.sum(-1) > limit).all():  # An overflow or a NaN counts as singular.
        return None
    weights = np.nan_to_num(weights, nan=np.inf)
    least = np.nan_to_num(squares / weights.sum(-1))
    at = tuple(map(int, np.unravel_index((least <= limit).argmax(), least.shape)))
    return at, int(weights[at].argmax()), float(least[at])


def describe_bad_pivot(
    op: str, matrix: str, pivot: str, share: float, dtype: np.dtype
) -> NotPositiveDefiniteError:
    """Return the error for the `pivot` of a `matrix`, which is that `share` of its diagonal."""
    start, eps = f"{op}: {matrix} is not positive definite: {pivot}", np.finfo(dtype).eps
    if math.isnan(share):
        return NotPositiveDefiniteError(
            f"{start} is not a finite number. Look for a NaN or an infinity in its lower triangle"
        )
    if share < -math.sqrt(eps):
        return NotPositiveDefiniteError(
            f"{start} is negative by more than rounding explains, so the matrix is indefinite and "
            "has no Cholesky factor. To solve with it, use scipy.sparse.linalg.minres(a, b)"
        )
    wider = "use float64, or " if eps > 1e-10 else ""
    can_allow = share > 0 and op in ("cholesky", "cho_factor")
    allow = ". To draw samples from it, pass allow_singular=True" if can_allow else ""
    return NotPositiveDefiniteError(
        f"{start} is {share:.2g} times its diagonal entry, so the matrix is singular to working "
        "precision. If it is a Laplacian, fix one unknown of each connected part; otherwise "
        f"{wider}add to its diagonal{allow}"
    )


def describe_bad_row(op: str, row: int, share: float, dtype: np.dtype) -> NotPositiveDefiniteError:
    """Return the error for the pivot of the user's `row`, in a matrix that may be reordered."""
    pivot = f"the pivot of row {row} (counting from 0)"
    return describe_bad_pivot(op, "the matrix", pivot, share, dtype)
