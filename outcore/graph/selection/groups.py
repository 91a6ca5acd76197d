"""Groups of rows that are known while planning, and the runs in which their rows are read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from outcore.graph.core.node import check_field


@dataclass(frozen=True, eq=False)
class Groups:
    """Group `i` has the ascending `rows[offsets[i] : offsets[i + 1]]`. Each row is in one group."""

    digest: str  # This stands for the two vectors in a node's identity.
    rows: Any = check_field(None)  # noqa: RUF009
    offsets: Any = check_field(None)  # noqa: RUF009

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def list_rows(self, groups: range) -> np.ndarray:
        """Return the rows of some groups, one group after another."""
        return self.rows[self.offsets[groups.start] : self.offsets[groups.stop]]

    def find_runs(self, groups: range, span: range, gap: int, step: int) -> np.ndarray:
        """Return the start and the stop of each run that holds rows of `groups` within `span`.

        A run skips fewer than `gap` rows at a time, and crosses no multiple of `step`.
        """
        rows = self.list_rows(groups)
        rows = np.sort(rows[(rows >= span.start) & (rows < span.stop)])
        if not len(rows):
            return np.empty((0, 2), int)
        cuts = np.flatnonzero((np.diff(rows) > gap) | (np.diff(rows // step) > 0))
        return np.stack([rows[np.append(0, cuts + 1)], rows[np.append(cuts, -1)] + 1], 1)

    def locate(self, groups: range, runs: list[range]) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each of `groups` that has rows in `runs`, and their places in the joined runs."""
        rows, starts = self.list_rows(groups), np.array([run.start for run in runs])
        inside = np.flatnonzero((rows >= runs[0].start) & (rows < runs[-1].stop))
        shifts = starts - np.cumsum([0, *map(len, runs[:-1])])
        places = rows[inside] - shifts[starts.searchsorted(rows[inside], "right") - 1]
        cuts = inside.searchsorted(
            self.offsets[groups.start : groups.stop + 1] - self.offsets[groups.start]
        )
        for at in np.flatnonzero(np.diff(cuts)).tolist():
            yield groups[at], places[cuts[at] : cuts[at + 1]]


def join_runs(runs: np.ndarray, most: int) -> Iterator[list[range]]:
    """Yield as many runs at a time as have `most` rows together."""
    batch, size = list[range](), 0
    for start, stop in runs.tolist():
        if batch and size + stop - start > most:
            yield batch
            batch, size = [], 0
        batch.append(range(start, stop))
        size += stop - start
    yield from [batch] if batch else []
