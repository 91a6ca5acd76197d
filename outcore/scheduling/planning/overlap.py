"""Sharing out spare memory, so that tasks can read ahead and commit while they compute.

Overlap uses only what the tiles leave free. It therefore changes neither a tiling nor a result.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from outcore.graph.core.node import Stage


class Overlap(NamedTuple):
    """The bytes that a task may hold besides its own peak."""

    ahead: int = 0  # This is for blocks that are read before they are needed.
    behind: int = 0  # This is for a tile that is committed while the next is computed.


class TaskMemory(NamedTuple):
    """`room` is what the tasks of one process may hold together, their overlap included."""

    room: int
    overlaps: Mapping[Stage, Overlap] = {}

    def overlap_of(self, stage: Stage) -> Overlap:
        return self.overlaps.get(stage, Overlap())
