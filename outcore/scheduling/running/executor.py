"""What a run asks of the place where its tasks run: this process's threads, or a cluster."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from outcore.base.regions import Coord
from outcore.base.retrying import retry
from outcore.graph.core.node import Stage
from outcore.scheduling.planning.budget import Budget
from outcore.scheduling.planning.overlap import TaskMemory
from outcore.scheduling.planning.schedule import Schedule
from outcore.scheduling.planning.summary import PlanData
from outcore.scheduling.running.progress import Progress
from outcore.storage.files.location import Location
from outcore.storage.tiles.layout import Tiles

# This runs every step, and leaves results that are kept in memory in this process. It takes the
# plan's own places, or those that `renew_place` gives for the id of the run's progress.
Runner = Callable[[Mapping[Stage, Tiles], Progress], None]


class Executor(ABC):
    """Runs plans. It calls `checkpoint` now and then, which raises if the run is to stop."""

    def __init__(self, budget: Budget, checkpoint: Callable[[], None]) -> None:
        self.budget, self.checkpoint = budget, checkpoint

    @abstractmethod
    def bind(self, schedule: Schedule, memory: TaskMemory, plan: PlanData) -> Runner:
        """Do the work that all runs of one plan share, and return the function that runs it."""

    @abstractmethod
    def check_visible(self, inputs: Collection[Location], marks: Collection[Location]) -> None:
        """Raise unless tasks can see the inputs, and the files that mark this run's folders."""

    def load_libraries(self, names: Collection[str]) -> None:  # noqa: B027
        """Import modules wherever tasks run, so that `budget` leaves room for them."""

    def find_sound_tiles(self, place: Tiles, coords: Collection[Coord]) -> set[Coord]:
        """Those of `coords` that pass their checksums."""
        sound: set[Coord] = set()
        pool = ThreadPoolExecutor(self.budget.threads)
        try:
            for found in pool.map(partial(select_sound, place), zip(sorted(coords))):
                self.checkpoint()
                sound.update(found)
        finally:
            pool.shutdown(cancel_futures=True)
        return sound

    def discard_unsound(self, place: Tiles) -> set[Coord]:
        """Discard the committed tiles that fail their checksums, and return the others."""
        committed = place.committed()
        sound = self.find_sound_tiles(place, committed)
        for coord in committed - sound:
            place.discard(coord)
        return sound


def select_sound(place: Tiles, coords: Sequence[Coord]) -> list[Coord]:
    """Read each tile whole, and keep those that pass their checksums."""
    return [coord for coord in coords if retry(place.is_sound, coord)]
