"""Checks that a task reads what its stage declares, all of it and no more."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from outcore.base.regions import overlap, volume
from outcore.graph.core.reads import FieldRead, list_streamed
from outcore.graph.core.traffic import plan_reads
from outcore.scheduling.running import task


class BoundedReader:
    """A task's reader, which refuses a read that the planner did not cost."""

    def __init__(self, reader, planned):
        self._reader, self._planned = reader, planned

    def __getattr__(self, name):
        return getattr(self._reader, name)

    def __iter__(self):
        return self

    def __next__(self):
        return next(self._reader)

    def check(self, node, region):
        bounds = (read.region for read in self._planned if read.node is node)
        covered = sum(volume(overlap(bound, region)) for bound in bounds)
        assert covered >= volume(region), f"{region} of {node} is not declared"

    def check_each(self, reads):
        for read in list_streamed(reads):
            node, at = read[:2]
            self.check(node, (range(at, at + 1),) if isinstance(read, FieldRead) else at)
            yield read

    def stream(self, reads):
        return self._reader.stream(self.check_each(reads))

    def read(self, node, region):
        self.check(node, region)
        return self._reader.read(node, region)


@contextmanager
def check_declarations():
    """Fail any task that reads beyond its stage's `reads`, or leaves one of them untaken."""
    make = task._Task._make

    def make_checked(self, coord, reader):
        def stream(reads):
            bounded = BoundedReader(reader, plan_reads(self.stage, coord))
            streams.append(BoundedReader(bounded.stream(reads), bounded._planned))
            return streams[-1]

        streams = []
        is_made = make(self, coord, SimpleNamespace(stream=stream))
        assert not any(True for each in streams for _ in each.regions()), self.stage
        return is_made

    with patch.object(task._Task, "_make", make_checked):
        yield
