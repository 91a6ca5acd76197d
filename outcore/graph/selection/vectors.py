"""What the ways of taking elements all do with vectors of indices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from outcore.graph.core.leaves import Upload, constant
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Node

INDICES_IN_A_SLAB = 2**11
# `split_shuffle` holds this much for each index.
SPLITTING_BYTES = 40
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
        return Upload(lowered.operand, replace(lowered.layout, slab=(INDICES_IN_A_SLAB,)))
    return lowered


def split_shuffle(indices: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `first` and `second`, with `first[second] == indices`, that both read few spans.

    The sorted indices are cut into bands at `starts`, and `first` lists each band in the order of
    the result. So a band comes from one span of the source, and gives one span to each part of the
    result.
    """
    bands = np.empty(len(indices), np.min_scalar_type(len(starts)))
    sizes = np.diff(starts, append=len(indices))
    bands[np.argsort(indices, kind="stable")] = np.repeat(
        np.arange(len(starts), dtype=bands.dtype), sizes
    )
    order, second = np.argsort(bands, kind="stable"), np.empty(len(indices), np.int32)
    second[order] = np.arange(len(indices), dtype=np.int32)
    return indices[order], second
