"""A sample of sorted ids, from which a tile of segments tells roughly where its rows are."""

from __future__ import annotations

from bisect import bisect_left
from typing import NamedTuple


class Borders(NamedTuple):
    """The `ids` at each multiple of `step` rows, and in the last of all the `rows`."""

    step: int
    rows: int
    ids: list[int]

    def find_possible(self, segments: range) -> range:
        """Return the rows outside which none belongs to `segments`."""
        first, last = self._count_below(segments.start), self._count_below(segments.stop)
        return range(self.rows)[max(0, first - 1) * self.step : last * self.step]

    def find_certain(self, segments: range) -> range:
        """Return rows that all belong to `segments`. It starts where their first border is."""
        first, last = self._count_below(segments.start), self._count_below(segments.stop)
        return range(first * self.step, min(self.rows, (last - 1) * self.step + 1))

    def find_likely(self, segments: range) -> range:
        """Return the rows of `segments` if the ids rise evenly from each border to the next."""
        return range(self._guess_start(segments.start), self._guess_start(segments.stop))

    def _count_below(self, segment: int) -> int:
        return bisect_left(self.ids, segment)

    def _guess_start(self, segment: int) -> int:
        after = self._count_below(segment)
        if after in (0, len(self.ids)):
            return self.rows if after else 0
        stretch = range(self.rows)[(after - 1) * self.step : after * self.step]
        low, high = self.ids[after - 1 : after + 1]
        return stretch.start + len(stretch) * (segment - low) // (high - low + 1)
