"""Imports with exact limits, whose tasks run one after another on the calling thread."""

from outcore.graph.importing.run import import_entries
from outcore.scheduling.running.task import make_tiles
from outcore.storage.files.locate import locate


def import_to(path, entries, memory, most, max_tile=None, before=lambda stage: None):
    def fill(stage, store):
        before(stage)
        store.prepare()
        make_tiles(stage, list(stage.tiles()), {stage: store})

    return import_entries(entries, locate(path), "job", memory, most, max_tile, fill)
