"""A job's output: a destination, and the format in which it is written."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from outcore.base.dtypes import BFLOAT16
from outcore.base.errors import InvalidArgumentError, UnsupportedError
from outcore.graph.core.node import Node
from outcore.scheduling.identity.identify import digest
from outcore.storage.files.location import Location
from outcore.storage.formats.annotations import Annotations, is_plain_name
from outcore.storage.formats.registry import ANNDATA, ZARR, ZARR_2, Format, choose_output_format
from outcore.storage.formats.tables.write import Headings
from outcore.storage.formats.writers import Destination, Writer
from outcore.storage.formats.zarr.nodes import is_in_anndata, read_enclosing, read_node
from outcore.storage.source import Data
from outcore.storage.tiles.layout import Tiles

_BUCKET = re.compile(r"(s3a?|gc?s|az|abfss?)://[^/]*")


@dataclass(frozen=True)
class Output(Destination):
    """What a job is to write. `output_for` makes one."""

    format: Format
    writer: Writer

    @property
    def settings(self) -> tuple[Any, ...]:
        """What a job's identity records of its output."""
        if self.headings:
            return self.format.name, self.headings.fingerprint()
        # An annotated array is the same whether it was saved with its group or joined one.
        return self.format.name, self.annotations.fingerprint() if self.annotations else self.key

    def finish(self, tiles: Tiles, notes: Mapping[str, Any], memory: int) -> Location:
        """Complete the output in the job's folder, and return where it is."""
        finished = self.writer.finish(self, tiles, notes, memory)
        if not self.writer.is_store:
            # Where the storage has no place for a mark, repeating the job needs overwrite=True.
            array = finished / self.key if self.key else finished
            job = notes["job"]
            array.write_mark(f"{_seal(array, job['id'])} {job['outcore']}".encode())
            finished.sync()  # These formats have no checksums to show what a power cut lost.
        return finished

    def read_mark(self, job: str) -> tuple[str | None, bool]:
        """For a format that has no notes: which version wrote it, and is it `job`'s, unchanged?"""
        if (mark := self.array.read_mark()) is None:
            return None, False
        seal, _, version = mark.decode(errors="replace").partition(" ")
        return version or "an earlier one", seal == _seal(self.array, job)

    def check_outside(self, inputs: Iterable[Data]) -> None:
        """Refuse to write inside an input. Replacing one, or joining its group, is allowed."""
        for data in inputs:
            for place in data.searched:
                if _would_find(place, self.location):
                    raise InvalidArgumentError(
                        f"save: {self.location} is inside the input {place}, and would be read as "
                        "a part of it next time; use another path"
                    )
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


def _would_find(searched: Location, output: Location) -> bool:
    """Whether `output` is in a folder of files that is read whole, or matches a pattern."""
    for place, found in [(searched, output), (searched.resolve(), output.resolve())]:
        if str(found).startswith(f"{place}/"):
            return read_node(place) is None  # A Zarr group's members are opened by name.
        if set(str(place)) & set("*?") and _matches(str(place).split("/"), str(found).split("/")):
            return not searched.exists()
    return False


def _matches(pattern: Sequence[str], path: Sequence[str]) -> bool:
    """Whether the levels of a pattern match those of a path, or of a folder above it."""
    if not pattern or not path:
        return not pattern
    if pattern[0] == "**":
        return _matches(pattern[1:], path) or _matches(pattern, path[1:])
    return fnmatchcase(path[0], pattern[0]) and _matches(pattern[1:], path[1:])


def check_report_outside(report: Location, output: Location) -> None:
    """Refuse a report that would be written at or inside the output."""
    if f"{report.resolve().path}/".startswith(f"{output.resolve().path}/"):
        raise InvalidArgumentError(
            f"save: the report {report} would be written over the output; give another path"
        )


def _seal(file: Location, job: str) -> str:
    return digest(job, sorted(file.files().items()) if file.is_folder() else file.stat())


def output_for(
    root: Node,
    location: Location,
    name: str | None,
    key: str | None,
    annotations: Annotations = Annotations(),  # noqa: B008
    is_plain: bool = True,
    headings: Headings | None = None,
) -> Output:
    """Describe the output of `root` in the format `name`, and refuse one that cannot be written.

    A tensor that is not plain has notes, and so is always written as outcore's own store.
    """
    format = choose_output_format(location, name)
    if format is ZARR and is_plain and root.dtype != BFLOAT16:
        format = _suit_group(root, location, key, annotations)
    writer = format.write
    assert writer is not None
    if not writer.is_store and not location.is_local:
        raise UnsupportedError(
            f"save: only outcore's own Zarr can be written to a URL, and {location} would be "
            f"{format.name}"
        )
    if _BUCKET.fullmatch(str(location)):
        raise InvalidArgumentError(f"save: {location} is a whole bucket; add a name for the store")
    takes_key = writer.is_store or annotations.is_anndata
    if key is not None and not (takes_key and is_plain_name(key)):
        raise InvalidArgumentError(f"save: key is {key!r}; give a plain name, and only for Zarr")
    tensor = root.shape, root.dtype, root.sparse
    output = Output(
        location, key, *tensor, format, writer, annotations=annotations, headings=headings
    )
    writer.check(format.name, output)
    return output


def _suit_group(
    root: Node, location: Location, key: str | None, annotations: Annotations
) -> Format:
    """Choose the kind of Zarr that the readers of the group around an output understand."""
    if root.sparse:
        is_element = annotations.is_anndata or (
            not annotations and key is None and is_in_anndata(location)
        )
        return ANNDATA if is_element else ZARR
    parent = None if key else next(iter(read_enclosing(location.resolve())), None)
    return ZARR_2 if parent and parent.version == 2 else ZARR
