"""What the tests of whole models share."""

from types import SimpleNamespace

import pytest

import outcore as oc
from outcore.scheduling.running import threads

collect_ignore = ["transformers_side.py"]


@pytest.fixture
def tasks(monkeypatch):
    """Counts the tasks that are `made`, and stops a job once that reaches the `limit`."""
    state, make_tiles = SimpleNamespace(made=0, limit=None), threads.make_tiles

    def count(*arguments):
        if state.made == state.limit:
            raise oc.JobStoppedError("stopped")
        state.made += 1
        return make_tiles(*arguments)

    monkeypatch.setattr(threads, "make_tiles", count)
    return state
