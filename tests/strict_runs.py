"""Runs on threads that expose a missing edge: every read is checked, and tasks are shuffled."""

import copy
import pickle
import random
from contextlib import contextmanager
from unittest.mock import patch

from outcore.graph.core import cost
from outcore.scheduling.planning.schedule import Schedule
from outcore.scheduling.running import threads
from outcore.scheduling.running.programs import pickle_stage


class Dependencies:
    """For each step of a schedule, all the steps that are sure to end before it starts."""

    def __init__(self, schedule):
        self.schedule, self.before, self.makers, self.releases = schedule, [], {}, {}
        for step in schedule.steps:
            bits = 0
            for other in step.after:
                bits |= self.before[other.position] | 1 << other.position
            self.before.append(bits)
            if step.kind == "release":
                self.releases[step.stage] = step.position
            self.makers.update({(step.stage, coord): step.position for coord in step.coords})

    def waits(self, position, other):
        return self.before[position] >> other & 1

    def check(self, position, stage, region):
        reader = self.schedule.steps[position]
        for coord in stage.layout.tiles(region):
            maker = self.makers.get((stage, coord))
            if maker is None:
                is_safe = stage in self.schedule.supplied or coord in self.schedule.done[stage]
            else:
                is_safe = maker == position or self.waits(position, maker)
            assert is_safe, (
                f"{reader.stage} reads tile {coord} of {stage}, and does not wait for it"
            )
        release = self.releases.get(stage)
        assert release is None or self.waits(release, position), f"{stage} may be freed too early"


class CheckedPlace:
    def __init__(self, place, check):
        self._place, self._check = place, check

    def __getattr__(self, name):
        return getattr(self._place, name)

    def read(self, region, out=None):
        self._check(region)
        return self._place.read(region, out)

    def read_fields(self, position, *rest):
        self._check((range(position, position + 1),))
        return self._place.read_fields(position, *rest)


class CheckedPlaces:
    def __init__(self, dependencies, places, position):
        self._dependencies, self._places, self._position = dependencies, places, position

    def __iter__(self):
        return iter(self._places)

    def __getitem__(self, stage):
        def check(region):
            self._dependencies.check(self._position, stage, region)

        return CheckedPlace(self._places[stage], check)


@contextmanager
def check_reads():
    """Fail any task that reads a tile which the graph does not make it wait for."""
    start, perform = threads.ThreadedRun.__init__, threads.ThreadedRun.perform

    def start_checked(run, schedule, *rest):
        start(run, schedule, *rest)
        run.dependencies = Dependencies(schedule)

    def perform_checked(run, step, *rest):
        checked = copy.copy(run)
        checked.places = CheckedPlaces(run.dependencies, run.places, step.position)
        perform(checked, step, *rest)

    with patch.multiple(threads.ThreadedRun, __init__=start_checked, perform=perform_checked):
        yield


@contextmanager
def shuffle_tasks(seed):
    """Run ready tasks in a random order, however little work they are."""

    def priorities(schedule):
        return random.Random(seed).sample(range(len(schedule.steps)), len(schedule.steps))

    with (
        patch.object(Schedule, "priorities", property(priorities)),
        patch.object(threads, "_THREADS_FROM_SECONDS", -1),
    ):
        yield


@contextmanager
def cheapen_tasks(factor):
    """Plan as if a task cost less, so that small data is split and stored as large data is."""
    with patch.object(cost, "TASK_SECONDS", cost.TASK_SECONDS / factor):
        yield


@contextmanager
def send_stages():
    """Give each task its stage as a worker gets it, with only the layouts of the other stages."""
    make_tiles, sent = threads.make_tiles, {}

    def make_sent_tiles(stage, coords, places, *rest):
        planned = list(places)
        if (key := (stage, *planned)) not in sent:  # A probe may share a stage with the main run.
            sent[key] = pickle.loads(pickle_stage((stage, planned), stage, planned))
        received, stand_ins = sent[key]
        own = {new: places[old] for new, old in zip(stand_ins, planned, strict=True)}
        return make_tiles(received, coords, own, *rest)

    with patch.object(threads, "make_tiles", make_sent_tiles):
        yield


@contextmanager
def run_strictly(seed):
    """Shuffle the tasks, send their stages, and for every other seed plan as for larger data."""
    with shuffle_tasks(seed), send_stages(), cheapen_tasks(200 if seed % 2 else 1):
        yield
