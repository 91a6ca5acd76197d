"""Chains of partial sums, for factorizations whose tiles subtract a long sum of earlier tiles.

One task for the whole sum could start only after the last of its terms, and other workers would
wait meanwhile. So the sum is cut into links. Each link but the last stores a *partial*, from which
the next one starts. The early links can run early, and only the last lies on the critical path.
Terms are subtracted in one order throughout, whereas the parts of a `Fold` run side by side.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple


class Link(NamedTuple):
    """One task's part of a sum."""

    terms: range
    start: int | None  # It starts from the partial of this number, or else from the matrix.


def make_chain(parts: Iterable[range], first: int = 0) -> list[Link]:
    """Return the links that subtract `parts` in turn. Their partials are numbered from `first`."""
    return [Link(terms, first + at - 1 if at else None) for at, terms in enumerate(parts)]
