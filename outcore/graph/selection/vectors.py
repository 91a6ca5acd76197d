"""What the ways of taking elements all do with vectors of indices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from outcore.graph.core.leaves import Upload, constant
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Node

_INDICES_IN_A_SLAB = 2**11
# The driver goes through a long vector in chunks of this length, to need no second one.
CHUNK_LENGTH = 2**18


def replace_at(items: Sequence[Any], axis: int, item: Any) -> tuple[Any, ...]:
    """Return a shape or a region with another `item` at `axis`."""
    return (*items[:axis], item, *items[axis + 1 :])


def is_sorted(indices: np.ndarray) -> bool:
    """Whether no index is below the one before it."""
    return all(gaps.min() >= 0 for _, gaps in list_gaps(indices))


def list_gaps(indices: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield `np.diff(indices)` in chunks, each after the position at which it starts."""
    for start in range(0, len(indices) - 1, CHUNK_LENGTH):
        yield start, np.diff(indices[start : start + CHUNK_LENGTH + 1])


def supply(planner: Planner, indices: np.ndarray) -> Node:
    """Return a lowered node from which tasks read a few indices at a time."""
    planner.hold("take", indices)
    lowered = constant(indices).lower(planner)
    if isinstance(lowered, Upload):
        return Upload(lowered.operand, replace(lowered.layout, slab=(_INDICES_IN_A_SLAB,)))
    return lowered
