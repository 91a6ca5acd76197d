"""A job's output: a destination, and the format in which it is written."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from outcore.base.errors import InvalidArgumentError, UnsupportedError
from outcore.graph.core.node import Node
from outcore.scheduling.identity.identify import digest
from outcore.storage.files.location import Location
from outcore.storage.formats.registry import Format, choose_output_format
from outcore.storage.formats.writers import Destination, Writer
from outcore.storage.formats.zarr.nodes import read_node
from outcore.storage.source import Data
from outcore.storage.tiles.layout import Tiles

_BUCKET = re.compile(r"(s3a?|gc?s|az|abfss?)://[^/]*")


@dataclass(frozen=True)
class Output(Destination):
    """What a job is to write. `output_for` makes one."""

    format: Format
    writer: Writer

    def finish(self, tiles: Tiles, notes: Mapping[str, Any], memory: int) -> Location:
        """Complete the output in the job's folder, and return where it is."""
        finished = self.writer.finish(self, tiles, notes, memory)
        if not self.writer.is_store:
            # Where the storage has no place for a mark, repeating the job needs overwrite=True.
            finished.write_mark(
                _mark(finished, notes["job"]["id"] + "".join(notes["job"]["samples"]))
            )
            finished.sync()  # These formats have no checksums to show what a power cut lost.
        return finished

    def is_marked(self, job: str) -> bool:
        """Whether `job` wrote this in a format that has no notes, and nothing has changed it."""
        mark = self.location.read_mark()
        return mark is not None and mark == _mark(self.location, job)

    def check_outside(self, inputs: Iterable[Data]) -> None:
        """Refuse to write inside an input. Replacing one, or joining its group, is allowed."""
        for data in inputs:
            if data.location is None:
                continue
            root, folder = data.location.resolve(), self.location.resolve()
            while folder.path.startswith(f"{root.path}/"):
                folder = folder.parent
                node = read_node(folder)
                if data.label == str(data.location) or (node and node.shape is not None):
                    raise InvalidArgumentError(
                        f"save: {self.location} is inside the input {data.label}, and inputs are "
                        "never written to; use another path"
                    )

    def check_report_outside(self, report: Location) -> None:
        """Refuse a report that would be written at or inside the output."""
        if f"{report.resolve().path}/".startswith(f"{self.location.resolve().path}/"):
            raise InvalidArgumentError(
                f"save: the report {report} would be written over the output; give another path"
            )


def _mark(file: Location, job: str) -> bytes:
    return digest(job, sorted(file.files().items()) if file.is_folder() else file.stat()).encode()


def output_for(root: Node, location: Location, name: str | None, key: str | None) -> Output:
    """Describe the output of `root` in the format `name`, and refuse one that cannot be written."""
    format = choose_output_format(location, name)
    writer = format.write
    assert writer is not None
    if not writer.is_store and not location.is_local:
        raise UnsupportedError(
            f"save: only Zarr can be written to a URL, and {location} is {format.name}"
        )
    if _BUCKET.fullmatch(str(location)):
        raise InvalidArgumentError(f"save: {location} is a whole bucket; add a name for the store")
    if key is not None and not (writer.is_store and str(key).replace("-", "_").isidentifier()):
        raise InvalidArgumentError(f"save: key is {key!r}; give a plain name, and only for Zarr")
    output = Output(location, key, root.shape, root.dtype, root.sparse, format, writer)
    writer.check(format.name, output)
    return output
